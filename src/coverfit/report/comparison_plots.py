"""The figures of a comparison: each method's loss, and what each share costs."""

from __future__ import annotations

from matplotlib.axes import Axes

from coverfit.errors import CoverfitError
from coverfit.evaluation.evaluation import loss_words
from coverfit.report import drawing
from coverfit.report.drawing import BLUE, GREY, LITERAL, ORANGE
from coverfit.studies.comparison import OURS, Comparison
from coverfit.wording import amount, percent

METHODS_HEIGHT = 2.3
_BASELINES = {"constant": (GREY, "s"), "shifted mean": ("#2a9078", "^"), "quantile": (ORANGE, "D")}


def plot_methods(comparison: Comparison, *, share: float | None = None, ax: Axes | None = None) -> Axes:
    """Each method's loss at equal coverage. A whisker that crosses coverfit's line is within chance."""
    shares = list(checked(comparison).contests)
    if share is None and len(comparison.promised) == 1:
        share = comparison.promised[0].share
    contest = comparison.contests[shares[drawing.share_position(shares, share)]]
    scores = sorted(contest.scores.values(), key=lambda score: score.loss)
    ax = drawing.prepared(ax, "x", METHODS_HEIGHT)
    colours = [BLUE if score.method == OURS else "#c3cad2" for score in scores]
    ax.barh(range(len(scores)), [score.loss for score in scores], 0.66, color=colours)
    ax.axvline(contest.ours.loss, color=BLUE, linestyle=drawing.DASHED, linewidth=1.2)
    for row, score in enumerate(scores):
        if score.method != OURS:
            reach = [[score.gap - score.gap_low], [score.gap_high - score.gap]]
            ax.errorbar(score.loss, row, xerr=reach, color=drawing.INK, capsize=3, linewidth=1.2)
    drawing.figures_at_right(ax, [amount(score.loss) for score in scores])
    if scores[0].loss > 0:
        ax.set_xlim(0, min(ax.get_xlim()[1], 1.5 * scores[-1].loss))
    drawing.name_rows(ax, [score.method for score in scores])
    ax.locator_params(axis="x", nbins=max(drawing.letters_across(ax) // 16, 2))
    drawing.number_ticks(ax.xaxis)
    ax.set_xlabel(f"{_measure(comparison)} at {percent(contest.share)}", **LITERAL)
    return ax


def plot_costs(comparison: Comparison, *, ax: Axes | None = None) -> Axes:
    """Each method's loss at each share, with the shares evenly spaced."""
    contests = list(checked(comparison).contests.values())
    ax = drawing.prepared(ax, "y")
    ours = [contest.ours.loss for contest in contests]
    ax.plot(ours, "o-", color=BLUE, linewidth=2.4, label=OURS, zorder=3)
    for method, (colour, marker) in _BASELINES.items():
        losses = [contest.scores[method].loss for contest in contests]
        ax.plot(losses, color=colour, marker=marker, markersize=4, linewidth=1.1, label=method)
    drawing.share_ticks(ax, list(comparison.contests))
    ax.set(xlim=(-0.3, len(contests) - 0.7), xlabel="Share covered")
    ax.set_ylim(bottom=min(0, ax.dataLim.y0 * 1.05))
    ax.set_ylabel(_measure(comparison), **LITERAL)
    drawing.number_ticks(ax.yaxis)
    drawing.legend(ax)
    return ax


def checked(comparison: Comparison) -> Comparison:
    if not isinstance(comparison, Comparison):
        raise CoverfitError(f"Pass the result of coverfit.compare; got {type(comparison).__name__}.")
    return comparison


def _measure(comparison: Comparison) -> str:
    return f"Mean {loss_words(drawing.clipped(comparison.loss_name, 16))}"
