"""The page that tells how a fitted model fares on outcomes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from coverfit.errors import CoverfitError
from coverfit.estimator import BoundRegressor
from coverfit.evaluation.evaluation import Evaluation, ShareResult, range_text
from coverfit.evaluation.verdict import Verdict
from coverfit.files import check_writable
from coverfit.report.banner import banner_of, weak_spots
from coverfit.report.naming import naming_rows, said
from coverfit.report.page_parts import detailed, title_of, with_unit
from coverfit.report.rendering import write_page
from coverfit.report.sections import columns_section, sections_of, shares_section
from coverfit.report.tradeoff import tradeoff_section
from coverfit.wording import counted, join, percent, share_text


def write_report(
    model: BoundRegressor,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    path: str | os.PathLike[str],
    censored: Any = None,
    title: str | None = None,
    unit: str | None = None,
    row_name: str = "row",
    source: str | None = None,
    model_name: str | None = None,
) -> Verdict | None:
    """Write one self-contained HTML page on how a fitted model fares on these outcomes.

    Returns the verdict that the page shows. A training count has none.

    Args:
        title: In place of one made from the target's name.
        unit: Of the labels, such as "days". Durations and sizes have their own.
        row_name: What a row is: "parcel", or with its plural, "person,people".
        source, model_name: What the page calls these outcomes and this model, such as their files.
    """
    if not isinstance(model, BoundRegressor):
        raise CoverfitError(f"write_report takes a fitted BoundRegressor first; got {type(model).__name__}.")
    check_writable(path)
    evaluation = model.evaluate(X, y, sample_weight, censored=censored)
    evaluation = replace(evaluation, promise=with_unit(evaluation.promise, unit))
    several = len(evaluation.results) > 1

    def part(result: ShareResult) -> tuple[Any, ...]:
        heading = percent(result.share) if several else ""
        return heading, _tiles(evaluation, result), list(sections_of(evaluation, result))

    with naming_rows(row_name, [unit, evaluation.target, *_names(model, evaluation)]):
        write_page(
            path,
            "report.html",
            title=title or title_of(evaluation.promise, evaluation.target),
            promise=evaluation.statement,
            about={
                "Data": ": ".join(filter(None, [source, said(_data(evaluation))])),
                "Model": ": ".join(filter(None, [model_name, _model(model, evaluation)])),
            },
            banner=banner_of(evaluation, model.certificate_),
            weak_spots=weak_spots(evaluation),
            overview=shares_section(evaluation) if several else None,
            shares=list(map(part, detailed(evaluation.results))),
            tradeoff=tradeoff_section(model),
            columns=columns_section(model),
            certificate=model.certificate_.details,
        )
    return evaluation.verdict


def _names(model: BoundRegressor, evaluation: Evaluation) -> Iterator[str | None]:
    """All of the user's own words that a page may show."""
    yield from model.model_.columns
    yield from (tally.group for tally in model.certificate_.groups)
    for column in model.encoder_.categorical:
        yield from column.values or ()
    for groups in evaluation.results[0].groups.values():
        yield from (group.name for group in groups)


def _data(evaluation: Evaluation) -> str:
    periods = evaluation.results[0].periods
    span = f", from {periods[0].name} to {periods[-1].name}" if periods else ""
    return counted(evaluation.rows, "row") + span


def _model(model: BoundRegressor, evaluation: Evaluation) -> str:
    bound = title_of(evaluation.promise, evaluation.target)
    updates = f", updated with {counted(model.outcomes_, 'outcome')}" if model.outcomes_ else ""
    return f"{bound[0].lower()}{bound[1:]}, from {join(model.encoder_.columns)}{updates}"


def _tiles(evaluation: Evaluation, result: ShareResult) -> list[tuple[str, str, str]]:
    """The headline figures: for each a name, a value and a remark."""
    overall, misses, side = result.overall, result.misses, evaluation.promise.side
    amount = evaluation.promise.grid.amount
    remark = f"{overall.covered:,} of {counted(overall.rows, 'row')}"
    covered = "Covered" if evaluation.weights is None else "Weight covered"
    if evaluation.promise.fill_rate:
        covered, remark = "Demand met", f"in {counted(overall.rows, 'row')}"
    if evaluation.promise.holds_on == "new":
        remark += f"; {range_text(overall)} allowing for chance"
    tiles = [(covered, share_text(overall.coverage), remark)]
    if result.room is not None and side == "both":
        tiles.append(("Typical width", amount(result.room), "from the lower end to the upper"))
    elif result.room is not None:
        tiles.append(("Typical room", amount(result.room), "between bound and outcome, where covered"))
    if misses is not None:
        tiles.append(("Typical miss", amount(misses.median), f"the worst is {amount(misses.largest)}"))
    return tiles
