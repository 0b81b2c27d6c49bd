"""What the figures share: colours, axes, and text that is never read as a formula."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from coverfit.errors import CoverfitError
from coverfit.evaluation.evaluation import Evaluation
from coverfit.promise.promise import Promise
from coverfit.report.naming import said
from coverfit.wording import percent

# Blue and orange stay apart for colour-blind readers.
BLUE = "#1f66b3"
PALE_BLUE = "#dbe9f8"
ORANGE = "#d9580d"
GREY = "#7b8591"
INK = "#27313c"
WIDTH = 8.0  # inches
HEIGHT = 3.8
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
DASHED = (0, (4, 2))
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def prepared(ax: Axes | None, grid: str, height: float = HEIGHT) -> Axes:
    """`ax`, or those of a new figure, in the common style."""
    if ax is None:
        from matplotlib import pyplot  # only now, since a page needs no backend

        ax = pyplot.subplots(figsize=(WIDTH, height), layout="constrained")[1]
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.spines["bottom"].set_color(GREY)
    ax.tick_params(which="both", left=False, color=GREY)
    ax.grid(True, axis=grid, color=GREY, alpha=0.2, linewidth=0.8)  # type: ignore[arg-type]
    ax.set_axisbelow(True)
    return ax


def rows_height(rows: int, each: float = 0.29) -> float:
    """The inches for a figure with one line of marks for each of `rows`."""
    return 1.15 + each * rows


def legend(ax: Axes) -> None:
    """Above the axes, where it hides no data."""
    labels = ax.get_legend_handles_labels()[1]
    fitting = max(int(letters_across(ax) // (max(map(len, labels)) + 4)), 1)
    box = ax.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=fitting,
        frameon=False,
        borderpad=0,
        borderaxespad=0.7,
        handlelength=1.4,
        handletextpad=0.5,
        columnspacing=1.2,
    )
    for text in box.get_texts():
        text.set(**LITERAL)


def letters_across(ax: Axes) -> int:
    """About how many letters fit in the width of the axes."""
    return max(int(ax.bbox.width / ax.figure.dpi * 15), 12)


def clipped(text: str, most: int) -> str:
    """A user's text on one line, cut in the middle, since long names often differ only at an end."""
    text = _UNPRINTABLE.sub(" ", text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most - most // 2 - 1) :]}"


def wrapped(text: str, width: int, lines: int) -> str:
    return "\n".join(textwrap.wrap(clipped(text, 400), width, max_lines=lines, placeholder=" …"))


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    """One line for each name, the first on top."""
    ax.set_yticks(range(len(names)), names, **LITERAL)
    ax.set_ylim(len(names) - 0.4, -0.6)


def figures_at_right(ax: Axes, figures: Sequence[str]) -> None:
    for row, figure in enumerate(figures):
        ax.annotate(figure, (1, row), (8, 0), ("axes fraction", "data"), "offset points", va="center")


def only_text(ax: Axes, text: str) -> Axes:
    ax.text(0.5, 0.5, text, ha="center", transform=ax.transAxes)
    ax.set_axis_off()
    return ax


def percent_ticks(axis: Axis, most: int = 5) -> None:
    axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(lambda share, _: f"{100 * share:.6g}%" if 0 <= share < 1.0001 else "")


def date_ticks(axis: Axis, most: int) -> None:
    axis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=most))
    axis.set_major_formatter(dates.ConciseDateFormatter(locator))


def share_ticks(ax: Axes, shares: Sequence[float]) -> None:
    """For evenly spaced shares: as many of their names as fit."""
    named = range(0, len(shares), -(-len(shares) * 8 // letters_across(ax)))
    ax.set_xticks(named, [percent(shares[position]) for position in named])


def number_ticks(axis: Axis) -> None:
    axis.set_major_formatter(lambda value, _: f"{value:,.12g}".replace("-", "\N{MINUS SIGN}"))


def axis_unit(promise: Promise, typical: float) -> tuple[float, str]:
    """The size and name of a unit that suits values like `typical`. Plain numbers keep their own."""
    notation = promise.grid.notation
    if notation is None:
        return 1.0, promise.grid.unit
    names = ("B", "KB", "MB", "GB", "TB")
    if notation.kind == "duration":
        names = ("ms", "seconds", "minutes", "hours", "days")
    elif "i" in "".join(notation.units):
        names = ("B", "KiB", "MiB", "GiB", "TiB")
    units = [(notation.size_of(name) / notation.ticks, name) for name in names]
    return max((unit for unit in units if 2 * unit[0] <= typical), default=units[0])


def share_position(shares: Sequence[float], share: float | None) -> int:
    """Where `share` is among a model's. It may be left out when there is only one."""
    if share is None and len(shares) == 1:
        return 0
    if share not in shares:
        raise CoverfitError(f"Pass share= one of {', '.join(map(str, shares))}; got {share!r}.")
    return shares.index(share)


def shares_of(evaluation: Evaluation) -> list[float]:
    if not isinstance(evaluation, Evaluation):
        raise CoverfitError(f"Pass the result of model.evaluate(X, y); got {type(evaluation).__name__}.")
    return [result.share for result in evaluation.results]


def position_in(evaluation: Evaluation, share: float | None) -> int:
    return share_position(shares_of(evaluation), share)


def reference(evaluation: Evaluation, position: int) -> tuple[float, str]:
    """The coverage that parts are drawn against. A training count is no target for other rows."""
    result = evaluation.results[position]
    if evaluation.promise.holds_on == "training":
        return result.overall.coverage, said("all rows")
    return result.share, f"promise, {percent(result.share)}"
