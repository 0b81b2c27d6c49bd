"""The page that tells whether a model is worth it."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial

from coverfit.evaluation.evaluation import loss_words
from coverfit.promise.certificate import sentence
from coverfit.report.comparison_plots import METHODS_HEIGHT, checked, plot_costs, plot_methods
from coverfit.report.naming import naming_rows, said
from coverfit.report.page_parts import Banner, Section, detailed, plain_units, title_of, with_unit
from coverfit.report.rendering import picture, write_page
from coverfit.studies.comparison import OURS, Comparison, Contest
from coverfit.wording import counted, percent

EVIDENCE = "The evidence is estimated: losses are measured on the test rows, and gaps allow for chance."


def write_comparison(
    comparison: Comparison,
    path: str | os.PathLike[str],
    *,
    title: str | None = None,
    unit: str | None = None,
    row_name: str = "row",
    source: str | None = None,
) -> None:
    """Write the result of `coverfit.compare` as one self-contained HTML page.

    The keywords are those of `write_report`.
    """
    comparison = replace(checked(comparison), promise=with_unit(comparison.promise, unit))
    with naming_rows(row_name, [unit, comparison.target, *comparison.promise.by]):
        bound = title_of(comparison.promise, comparison.target)
        rows = said(counted(comparison.fitted_rows + comparison.test_rows, "row"))
        write_page(
            path,
            "comparison.html",
            title=title or f"{bound}, compared",
            promise=sentence(comparison.promise),
            about={
                "Data": ": ".join(filter(None, [source, rows])),
                "Model": f"{bound[0].lower()}{bound[1:]}, at the least {loss_words(comparison.loss_name)}",
            },
            banner=_banner(comparison),
            sections=_sections(comparison),
        )


def _sections(comparison: Comparison) -> list[Section]:
    sections = [_methods(comparison, contest) for contest in detailed(comparison.promised)]
    if len(comparison.contests) > 1:
        sections.append(_costs(comparison))
    elif comparison.skipped:
        sections.append(Section("What each share costs", " ".join(comparison.left_out)))
    return sections


def _banner(comparison: Comparison) -> Banner:
    contests = comparison.promised
    winners = {contest.winner for contest in contests}
    tone = "good" if winners == {OURS} else "open" if winners <= {OURS, None} else "bad"
    # The table of costs shows other shares too.
    lost = [
        f"At {percent(share)}, which is not promised. {comparison.conclusion(contest)}"
        for share, contest in comparison.contests.items()
        if contest not in contests and contest.winner not in (OURS, None)
    ]
    if len(contests) == 1:
        headline, rest = comparison.outcome(contests[0])
        if lost and tone == "good":
            tone, headline = "open", f"{headline} at {percent(contests[0].share)}, but not at every share"
        return Banner(tone, headline, [f"At equal coverage, {rest}", *lost, comparison.setting], EVIDENCE)
    undecided = "coverfit wins at some shares" if OURS in winners else "No clear winner"
    headline = {"good": "coverfit wins", "bad": "A simpler method wins at some share"}.get(tone, undecided)
    lines = [f"At {percent(one.share)}. {comparison.conclusion(one)}" for one in detailed(contests)]
    return Banner(tone, headline, [*lines, *lost, comparison.setting], EVIDENCE)


def _methods(comparison: Comparison, contest: Contest) -> Section:
    draw = partial(plot_methods, comparison, share=contest.share)
    caption = "A gap is within chance when the whisker crosses coverfit's dashed line."
    return Section(
        f"Loss at {percent(contest.share)}",
        f"{comparison.heading(contest)}. Less is better.{plain_units(comparison.promise, 'Losses')}",
        picture("Each method's loss", draw, METHODS_HEIGHT),
        " ".join([caption, *comparison.notes(contest)]),
        comparison.methods_table(contest),
    )


def _costs(comparison: Comparison) -> Section:
    first, last = (comparison.contests[end(comparison.contests)] for end in (min, max))
    measure = "width" if comparison.promise.side == "both" else "room"
    amount, (header, *rows) = comparison.promise.grid.amount, comparison.costs_table()
    rooms = (amount(contest.ours.room) for contest in comparison.contests.values())
    return Section(
        "What each share costs",
        f"coverfit's typical {measure} goes from {amount(first.ours.room)} at {percent(first.share)} "
        f"to {amount(last.ours.room)} at {percent(last.share)}.",
        picture("Each method's loss at each share", partial(plot_costs, comparison)),
        " ".join(comparison.costs_notes()),
        [header, *([row[0], room, *row[2:]] for row, room in zip(rows, rooms, strict=True))],
    )
