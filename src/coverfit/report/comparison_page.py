"""The page that tells whether a model is worth it."""

from __future__ import annotations

import os
from functools import partial

from coverfit.errors import CoverfitError
from coverfit.promise.certificate import sentence
from coverfit.report.comparison_plots import METHODS_HEIGHT, plot_costs, plot_methods
from coverfit.report.page_parts import Banner, Section, detailed, title_of
from coverfit.report.rendering import picture, write_page
from coverfit.studies.comparison import OURS, Comparison, Contest
from coverfit.wording import amount, percent


def write_comparison(comparison: Comparison, path: str | os.PathLike[str]) -> None:
    """Write the result of `coverfit.compare` as one self-contained HTML page."""
    if not isinstance(comparison, Comparison):
        raise CoverfitError(f"Pass the result of coverfit.compare; got {type(comparison).__name__}.")
    contests = detailed(comparison.promised)
    sections = [_methods(comparison, contest) for contest in contests]
    if len(comparison.contests) > 1:
        sections.append(_costs(comparison))
    elif comparison.skipped:
        sections.append(Section("What each share costs", " ".join(comparison.left_out)))
    write_page(
        path,
        "comparison.html",
        title=f"{title_of(comparison.promise, comparison.target)}, compared",
        promise=sentence(comparison.promise),
        banner=_banner(comparison),
        sections=sections,
    )


def _banner(comparison: Comparison) -> Banner:
    contests = comparison.promised
    winners = {contest.winner for contest in contests}
    tone = "good" if winners == {OURS} else "open" if winners <= {OURS, None} else "bad"
    if len(contests) == 1:
        headline, rest = comparison.outcome(contests[0])
        return Banner(tone, headline, [f"At equal coverage, {rest}", comparison.setting])
    headline = {"good": "coverfit wins", "bad": "A simpler method wins at some share"}.get(
        tone, "coverfit wins at some shares" if OURS in winners else "No clear winner"
    )
    lines = [f"At {percent(one.share)}. {comparison.conclusion(one)}" for one in detailed(contests)]
    return Banner(tone, headline, [*lines, comparison.setting])


def _methods(comparison: Comparison, contest: Contest) -> Section:
    draw = partial(plot_methods, comparison, share=contest.share)
    caption = "A gap is within chance when the whisker crosses coverfit's dashed line."
    return Section(
        f"Loss at {percent(contest.share)}",
        f"{comparison.heading(contest)}. Less is better.",
        picture("Each method's loss", draw, METHODS_HEIGHT),
        " ".join([caption, *comparison.notes(contest)]),
        comparison.methods_table(contest),
    )


def _costs(comparison: Comparison) -> Section:
    first, last = (comparison.contests[end(comparison.contests)] for end in (min, max))
    measure = "width" if comparison.promise.side == "both" else "room"
    return Section(
        "What each share costs",
        f"coverfit's typical {measure} goes from {amount(first.ours.room)} at {percent(first.share)} "
        f"to {amount(last.ours.room)} at {percent(last.share)}.",
        picture("Each method's loss at each share", partial(plot_costs, comparison)),
        " ".join(comparison.costs_notes()),
        comparison.costs_table(),
    )
