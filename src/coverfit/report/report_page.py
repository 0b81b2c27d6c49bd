"""The page that tells how a fitted model fares on outcomes."""

from __future__ import annotations

import os
from itertools import chain
from typing import Any

from coverfit.errors import CoverfitError
from coverfit.estimator import BoundRegressor
from coverfit.evaluation.evaluation import Evaluation, ShareResult, range_text
from coverfit.evaluation.verdict import HEADLINES, Verdict
from coverfit.files import check_writable
from coverfit.promise.certificate import sentence
from coverfit.report.page_parts import MOST_DETAILED, Banner, detailed, title_of
from coverfit.report.rendering import write_page
from coverfit.report.sections import sections_of, shares_section
from coverfit.wording import amount, counted, percent, share_text

_TONES = {"holds": "good", "broken": "bad", "too few rows": "open"}


def write_report(
    model: BoundRegressor, X: Any, y: Any, sample_weight: Any = None, *, path: str | os.PathLike[str]
) -> Verdict | None:
    """Write one self-contained HTML page on how a fitted model fares on these outcomes.

    Returns the verdict that the page shows. A training count has none.
    """
    if not isinstance(model, BoundRegressor):
        raise CoverfitError(f"write_report takes a fitted BoundRegressor first; got {type(model).__name__}.")
    check_writable(path)
    evaluation = model.evaluate(X, y, sample_weight)
    verdict = model.check(X, y, sample_weight) if evaluation.promise.holds_on == "new" else None
    several = len(evaluation.results) > 1
    write_page(
        path,
        "report.html",
        title=title_of(evaluation.promise, evaluation.target),
        promise=sentence(evaluation.promise),
        banner=_banner(verdict, evaluation),
        overview=shares_section(evaluation) if several else None,
        shares=[
            (
                percent(result.share) if several else "",
                _tiles(evaluation, result),
                [*sections_of(evaluation, result)],
            )
            for result in detailed(evaluation.results)
        ],
        certificate=model.certificate_.details,
    )
    return verdict


def _banner(verdict: Verdict | None, evaluation: Evaluation) -> Banner:
    if verdict is None:
        text = (
            "This model counts its training rows and promises nothing about others, so there is no verdict."
        )
        return Banner("open", "A count, not a forecast", [text])
    counts = "the counts are under “Every share”" if len(verdict.overall) > MOST_DETAILED else ""
    # Each count reads better on a line of its own.
    text = ": ".join(filter(None, [verdict.shortfall, "\n".join(verdict.details(".\n", counts))]))
    lines = [line[:1].upper() + line[1:] for line in text.split("\n")]
    if verdict.status == "holds" and evaluation.promise.confidence is None and _looks_short(evaluation):
        lines.append(
            "Some ranges below end under the promise. The verdict also allows for the luck of the rows that "
            "calibrated the model. To guard against that luck, fit with a confidence such as 95%."
        )
    return Banner(_TONES[verdict.status], HEADLINES[verdict.status], lines)


def _looks_short(evaluation: Evaluation) -> bool:
    return any(
        part.high < result.share
        for result in evaluation.results
        for part in chain([result.overall], *result.groups.values())
    )


def _tiles(evaluation: Evaluation, result: ShareResult) -> list[tuple[str, str, str]]:
    """The headline figures: for each a name, a value and a remark."""
    overall, misses, side = result.overall, result.misses, evaluation.promise.side
    remark = f"{overall.covered:,} of {counted(overall.rows, 'row')}"
    if evaluation.promise.holds_on == "new":
        remark += f"; {range_text(overall)} allowing for chance"
    tiles = [
        ("Covered" if evaluation.weights is None else "Weight covered", share_text(overall.coverage), remark)
    ]
    if result.room is not None and side == "both":
        tiles.append(("Typical width", amount(result.room), "from the lower end to the upper"))
    elif result.room is not None:
        tiles.append(("Typical room", amount(result.room), "between bound and outcome, where covered"))
    if misses is not None:
        tiles.append(("Typical miss", amount(misses.median), f"the worst is {amount(misses.largest)}"))
    return tiles
