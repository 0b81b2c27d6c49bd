"""The sections of a report: for each, a finding in words, a figure, how to read it, and the numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.axes import Axes

from coverfit.errors import CoverfitError
from coverfit.estimator import BoundRegressor
from coverfit.evaluation.coverage import Coverage, measure_name
from coverfit.evaluation.evaluation import (
    Evaluation,
    ShareResult,
    cost_text,
    misses_text,
    range_text,
    slices_text,
    spread_text,
)
from coverfit.report import coverage_plots, drawing, outcome_plots
from coverfit.report.page_parts import Section, plain_units, topic_of
from coverfit.report.rendering import picture
from coverfit.wording import percent, share_text

MOST_TABLE_ROWS = 500
MOST_RANKED, MOST_SHOWN = 500, 8  # columns


def sections_of(evaluation: Evaluation, result: ShareResult) -> Iterator[Section]:
    yield _bounds(evaluation, result)
    for column in result.groups:
        yield _groups(evaluation, result, column)
    if timeline := evaluation.timeline:
        draw = partial(coverage_plots.plot_periods, evaluation, share=result.share)
        yield Section(
            f"{topic_of(evaluation.promise)} by {timeline.unit}",
            spread_text(result.periods),
            picture(f"{topic_of(evaluation.promise)} over time", draw),
            f"The band shows {_ranges(evaluation)}." if _holds_on_new(evaluation) else "",
            _table(evaluation, timeline.unit.capitalize(), result.periods),
            "The numbers",
        )
    if result.misses:
        yield _slices(evaluation, result)
        has_unit = evaluation.promise.grid.unit or evaluation.promise.grid.notation
        draw = partial(outcome_plots.plot_misses, evaluation, share=result.share)
        yield Section(
            "How bad the misses are",
            misses_text(evaluation, result),
            picture("Missed rows by the size of the miss", draw, drawing.rows_height(6)),
            "" if has_unit else f"Sizes are in the units of {evaluation.target or 'the outcome'}.",
        )


def shares_section(evaluation: Evaluation) -> Section:
    overall = [result.overall for result in evaluation.results]
    header, *rows = _table(evaluation, "Share", overall)
    named = [[percent(result.share), *row[1:]] for result, row in zip(evaluation.results, rows, strict=True)]
    return Section(
        "Every share",
        f"The model gives {len(rows)} {_noun(evaluation)}s for each row, and they never cross.",
        picture("Coverage against each share", partial(coverage_plots.plot_shares, evaluation), 3.2),
        "A dot on the line covers exactly its share."
        + f" Bars show {_ranges(evaluation)}." * _holds_on_new(evaluation),
        [header, *named],
        "The numbers" if len(rows) > 8 else "",
    )


def columns_section(model: BoundRegressor) -> Section | None:
    """None where there is nothing to rank, or too much."""
    names = model.model_.columns
    if len(model.encoder_.columns) < 2 or len(names) > MOST_RANKED:
        return None
    try:
        shares = model.feature_importances_
    except CoverfitError:  # a user's own regressor may refuse the made-up rows
        return None
    ranked = sorted(zip(names, shares.tolist(), strict=True), key=lambda pair: -pair[1])
    if not (shown := [pair for pair in ranked[:MOST_SHOWN] if pair[1] >= 0.005]):
        return None
    return Section(
        "What the bound depends on",
        f"{shown[0][0]} moves it most.",
        picture("Each column's importance", partial(_plot_columns, shown), drawing.rows_height(len(shown))),
        "This describes the model, not what causes the outcome. Columns that move together share the credit.",
    )


def _plot_columns(shown: Sequence[tuple[str, float]], *, ax: Axes) -> Axes:
    names, shares = zip(*shown, strict=True)
    bars = drawing.prepared(ax, "x").barh(range(len(shown)), shares, 0.66, color=drawing.BLUE)
    ax.bar_label(bars, [f"{share:.0%}" for share in shares], padding=4)
    drawing.name_rows(ax, [drawing.clipped(name, drawing.letters_across(ax) // 3) for name in names])
    ax.set(xlim=(0, shares[0] * 1.25), xticks=[], xlabel="Share of all movement")
    return ax


def _bounds(evaluation: Evaluation, result: ShareResult) -> Section:
    drawn = outcome_plots.rows_drawn(evaluation)
    sample = f", for {drawn:,} evenly spaced rows of {evaluation.rows:,}" if drawn < evaluation.rows else ""
    draw = partial(outcome_plots.plot_bounds, evaluation, share=result.share)
    return Section(
        f"{_noun(evaluation).capitalize()}s against outcomes",
        cost_text(evaluation, result),
        picture("Each row's outcome beside its bound", draw),
        f"Each dot is a row's outcome{sample}. Dots in the blue area are covered. "
        + "The others are met up to the bound, and that part counts too. " * evaluation.promise.fill_rate
        + "Any that are off the scale show as triangles.",
    )


def _groups(evaluation: Evaluation, result: ShareResult, column: str) -> Section:
    groups = sorted(result.groups[column], key=lambda group: (group.coverage, -group.rows))
    caption = []
    if len(groups) > coverage_plots.MOST_NAMED:
        count = f"{len(groups):,} groups"
        caption.append(f"Each dot is one of {count}. Small ones scatter widely by chance alone.")
    elif _holds_on_new(evaluation):
        caption.append(f"Bars show {_ranges(evaluation)}.")
    if _holds_on_new(evaluation) and any(group.high < result.share for group in groups):
        caption.append(
            "A bar may end below the promise by chance. A group is marked broken only by the verdict, which "
            "also allows for the number of groups and the luck of calibration."
        )
    if any((column, group.name) not in evaluation.promised_groups for group in groups):
        caption.append("A hollow dot is a group that had too few rows in fitting for a promise of its own.")
    draw = partial(coverage_plots.plot_groups, evaluation, column, share=result.share)
    title = f"{topic_of(evaluation.promise)} by {column}"
    cut = f" for the {MOST_TABLE_ROWS} weakest" if len(groups) > MOST_TABLE_ROWS else ""
    return Section(
        title,
        spread_text(groups),
        picture(title, draw, coverage_plots.groups_height(len(groups))),
        " ".join(caption),
        _table(evaluation, column, groups[:MOST_TABLE_ROWS]),
        f"The numbers{cut}",
    )


def _slices(evaluation: Evaluation, result: ShareResult) -> Section:
    title, finding = "Where it is weakest", slices_text(evaluation, result)
    if not result.slices:
        return Section(title, finding)
    advice = " To make the promise hold in a slice, fit with a column that marks it as a group (by)."
    draw = partial(coverage_plots.plot_slices, evaluation, share=result.share)
    height = drawing.rows_height(len(result.slices), coverage_plots.SLICE_HEIGHT)
    return Section(
        title,
        finding,
        picture("The weakest slices of rows", draw, height),
        f"These slices come from a search over the features and the {_noun(evaluation)} itself. A search "
        "always finds something, so a slice is marked weak only if it stands out even so. The promise says "
        "nothing about slices, and they cannot break it."
        + advice * bool(result.weak_slices)
        + plain_units(evaluation.promise, "Bounds here"),
        _table(evaluation, "Rows where", result.slices),
        "The numbers",
    )


def _table(evaluation: Evaluation, first: str, parts: Sequence[Coverage]) -> list[list[str]]:
    rows = [[part.name, f"{part.rows:,}", share_text(part.coverage), range_text(part)] for part in parts]
    table = [[first, "Rows", measure_name(evaluation.promise), "Allowing for chance"], *rows]
    return table if _holds_on_new(evaluation) else [row[:-1] for row in table]


def _ranges(evaluation: Evaluation) -> str:
    figure = "fill rate" if evaluation.promise.fill_rate else "coverage"
    return f"where the {figure} of many such rows would lie, with 95% confidence"


def _holds_on_new(evaluation: Evaluation) -> bool:
    return evaluation.promise.holds_on == "new"


def _noun(evaluation: Evaluation) -> str:
    return "interval" if evaluation.promise.side == "both" else "bound"
