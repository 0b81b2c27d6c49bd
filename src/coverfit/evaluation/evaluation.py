"""How a model's bounds fared on rows with known outcomes, in figures and in plain sentences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from coverfit.evaluation.coverage import Coverage, measure_name
from coverfit.evaluation.notebook import Block, promise_html
from coverfit.evaluation.periods import Periods
from coverfit.evaluation.verdict import Verdict
from coverfit.promise.order import quantile
from coverfit.promise.promise import Promise
from coverfit.wording import amount, counted, percent, share_text

MOST_DETAILED = 3  # with more shares, each gets a single line


@dataclass(frozen=True)
class Misses:
    """How far the missed outcomes lie beyond their bounds, in the label's units."""

    above: int  # rows whose outcome is too high
    below: int
    median: float
    mean: float
    ninth_decile: float  # one miss in ten is larger
    largest: float

    @classmethod
    def of(cls, distances: np.ndarray, weights: np.ndarray) -> Misses | None:
        """`distances` of the missed rows, negative below the bound. None if there are none."""
        if not len(distances):
            return None
        sizes = np.abs(distances)
        return cls(
            above=int((distances > 0).sum()),
            below=int((distances < 0).sum()),
            median=median(sizes, weights),
            mean=float(np.average(sizes, weights=weights)),
            ninth_decile=float(quantile(sizes, 0.9, weights=weights)[0]),
            largest=float(sizes.max()),
        )


@dataclass(frozen=True)
class ShareResult:
    share: float  # a promised count appears as its share of the training rows
    overall: Coverage
    usual: float  # what slices are held against: the overall coverage, or a promise for new rows if lower
    loss: float | None
    room: float | None  # an interval's median width, or a bound's median distance from what it covers
    misses: Misses | None
    groups: dict[str, tuple[Coverage, ...]]  # for each `by` column
    periods: tuple[Coverage, ...]
    slices: tuple[Coverage, ...]

    @property
    def weak_slices(self) -> tuple[Coverage, ...]:
        """The slices that lie further below the usual coverage than chance explains."""
        return tuple(found for found in self.slices if found.high < self.usual)


def median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(quantile(values, 0.5, weights=weights)[0])


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """With one share, each property is a plain value. With several, it is a tuple over them, ascending."""

    promise: Promise
    statement: str  # the promise in words
    results: tuple[ShareResult, ...]
    timeline: Periods | None
    bounds: np.ndarray  # (rows, ends, shares)
    labels: np.ndarray
    weights: np.ndarray | None
    censored: int = 0  # the rows whose labels were cut short, and are completed in `labels`
    target: str | None = None
    loss_name: str | None = None
    promised_groups: frozenset[tuple[str, str]] = frozenset()  # `(column, group)`, with a promise of its own
    verdict: Verdict | None = None  # what `check` says of the same rows; a training count has none

    @property
    def rows(self) -> int:
        return len(self.labels)

    @property
    def covered(self) -> Any:
        return self._each([result.overall.covered for result in self.results])

    @property
    def coverage(self) -> Any:
        """The covered share of the rows, or of their weight. Under a fill rate, that of their demand."""
        return self._each([result.overall.coverage for result in self.results])

    @property
    def coverage_range(self) -> Any:
        """`(low, high)` for the coverage of many rows like these, with 95% confidence."""
        return self._each([(result.overall.low, result.overall.high) for result in self.results])

    @property
    def loss(self) -> Any:
        """The mean loss of the bounds as they are. None if a user's own loss was not loaded."""
        return self._each([result.loss for result in self.results])

    @property
    def groups(self) -> dict[str, tuple[Coverage, ...]] | Any:
        return self._each([result.groups for result in self.results])

    @property
    def periods(self) -> tuple[Coverage, ...] | Any:
        return self._each([result.periods for result in self.results])

    @property
    def slices(self) -> tuple[Coverage, ...] | Any:
        return self._each([result.slices for result in self.results])

    @property
    def misses(self) -> Misses | Any:
        return self._each([result.misses for result in self.results])

    def to_dict(self) -> dict[str, Any]:
        """Everything but the rows themselves, ready for JSON. `results` has an entry for each share."""
        return {
            "promise": self.statement,
            "verdict": self.verdict and self.verdict.to_dict(),
            "holds_on": self.promise.holds_on,
            "side": self.promise.side,
            "fill_rate": self.promise.fill_rate,
            "target": self.target,
            "rows": self.rows,
            "censored": self.censored,
            "weighted": self.weights is not None,
            "loss_name": self.loss_name,
            "time": self.timeline and {"column": self.timeline.column, "unit": self.timeline.unit},
            "results": [self._plain(result) for result in self.results],
        }

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        width = 5 if self.promise.holds_on == "new" else 4
        figures = ["Met in full", "Demand met"] if self.promise.fill_rate else ["Covered", "Share"]
        header = ["", "Rows", *figures, "Allowing for chance"][:width]

        def block(result: ShareResult) -> Block:
            tables: list[tuple[str, Sequence[Coverage]]] = [
                (f"By {column}, weakest first", sorted(groups, key=lambda group: group.coverage))
                for column, groups in result.groups.items()
            ]
            tables += [("Over time", result.periods), ("Weakest slices found by search", result.slices)]
            cells = [(title, [header, *(_cells(part)[:width] for part in rows)]) for title, rows in tables]
            title = f"For {percent(result.share)}" if len(self.results) > 1 else ""
            return Block(title, findings(self, result), [table for table in cells if table[1][1:]])

        verdict = [("", line) for line in str(self.verdict or "").splitlines()]
        return promise_html(self.statement, [Block("", verdict, []), *map(block, self.results)])

    def _plain(self, result: ShareResult) -> dict[str, Any]:
        overall, promised = result.overall, self.promised_groups
        return {
            "share": result.share,
            **{name: getattr(overall, name) for name in ("covered", "coverage", "low", "high")},
            "loss": result.loss,
            "room": result.room,
            "misses": result.misses and asdict(result.misses),
            "groups": {
                column: [asdict(one) | {"promised": (column, one.name) in promised} for one in groups]
                for column, groups in result.groups.items()
            },
            "periods": [asdict(period) for period in result.periods],
            "slices": [asdict(one) | {"weak": one in result.weak_slices} for one in result.slices],
        }

    @staticmethod
    def _each(values: list[Any]) -> Any:
        return values[0] if len(values) == 1 else tuple(values)


def summary(evaluation: Evaluation) -> str:
    lines = [f"Promise: {evaluation.statement}", *str(evaluation.verdict or "").splitlines()]
    for result in evaluation.results:
        found = findings(evaluation, result)
        if len(evaluation.results) == 1:
            lines += [f"{topic}: {text}" for topic, text in found]
        elif len(evaluation.results) <= MOST_DETAILED:
            lines += [f"For {percent(result.share)}:", *(f"  {topic}: {text}" for topic, text in found)]
        else:
            lines.append(f"For {percent(result.share)}: {found[0][1]}")
    return "\n".join(lines)


def findings(evaluation: Evaluation, result: ShareResult) -> list[tuple[str, str]]:
    """Topics, each with a sentence or two. The count comes first."""
    found = [(measure_name(evaluation.promise), covered_text(evaluation, result))]
    if evaluation.censored:
        labels = counted(evaluation.censored, "label")
        found.append(("Cut short", f"{labels}, so these figures are estimates."))
    if cost := cost_text(evaluation, result):
        found.append(("Cost", cost))
    found.append(("Misses", misses_text(evaluation, result)))
    found += [(f"By {column}", spread_text(groups)) for column, groups in result.groups.items()]
    if timeline := evaluation.timeline:
        found.append((f"By {timeline.unit} of {timeline.column}", spread_text(result.periods)))
    if result.misses:
        found.append(("Weakest slice", slices_text(evaluation, result)))
    return found


def covered_text(evaluation: Evaluation, result: ShareResult) -> str:
    overall = result.overall
    count = f"{overall.covered:,} of {counted(overall.rows, 'row')}"
    count += f", {share_text(overall.coverage)}" + ("" if evaluation.weights is None else " of their weight")
    if evaluation.promise.fill_rate:
        if not evaluation.labels.any():
            return f"There is no demand in the {counted(overall.rows, 'row')}."
        weighted = "" if evaluation.weights is None else "weighted "
        count = f"{share_text(overall.coverage)} of the {weighted}demand in {counted(overall.rows, 'row')}"
    if evaluation.promise.holds_on == "training":
        return f"{count}. The promise is about the training rows only."
    return f"{count}. Allowing for chance, {range_text(overall)}."


def cost_text(evaluation: Evaluation, result: ShareResult) -> str:
    parts = []
    if result.room is not None and evaluation.promise.side == "both":
        parts.append(f"The interval is typically {evaluation.promise.grid.amount(result.room)} wide.")
    elif result.room is not None:
        where = "above" if evaluation.promise.side == "upper" else "below"
        room = evaluation.promise.grid.amount(result.room)
        parts.append(f"Where it covers, the bound is typically {room} {where} the outcome.")
    if result.loss is not None:
        parts.append(f"The mean {loss_words(str(evaluation.loss_name))} is {amount(result.loss)}.")
    return " ".join(parts)


def misses_text(evaluation: Evaluation, result: ShareResult) -> str:
    misses, size = result.misses, evaluation.promise.grid.amount
    if misses is None:
        return "None."
    count = misses.above + misses.below
    where = f" ({misses.above:,} above, {misses.below:,} below)" if evaluation.promise.side == "both" else ""
    if count == 1:
        return f"1 row{where}, by {size(misses.largest)}."
    tail = f" one in ten by over {size(misses.ninth_decile)}," if count >= 20 else ""
    sizes = f"typically by {size(misses.median)},{tail} at worst by {size(misses.largest)}"
    return f"{count:,} rows{where}: {sizes}."


def spread_text(parts: Sequence[Coverage]) -> str:
    lowest, highest = (choose(parts, key=lambda part: part.coverage) for choose in (min, max))
    if lowest.coverage == highest.coverage:
        return f"{share_text(lowest.coverage)} throughout."
    return f"From {_with_name(lowest)} to {_with_name(highest)}."


def slices_text(evaluation: Evaluation, result: ShareResult) -> str:
    if not result.slices:
        return "None found."
    weakest = result.slices[0]
    figure = "met of the demand in" if evaluation.promise.fill_rate else "covered of"
    text = f"{share_text(weakest.coverage)} {figure} the {weakest.rows:,} rows where {weakest.name}."
    if result.weak_slices:
        return f"{text} The promise is not about them alone."
    return f"{text} A search could find that by chance."


def loss_words(name: str) -> str:
    return name if name in ("width", "padding") else f"{name} loss"


def range_text(part: Coverage) -> str:
    return " to ".join(share_text(end, part.high - part.low) for end in (part.low, part.high))


def _with_name(part: Coverage) -> str:
    return f"{share_text(part.coverage)} ({part.name}, {counted(part.rows, 'row')})"


def _cells(part: Coverage) -> list[str]:
    return [part.name, f"{part.rows:,}", f"{part.covered:,}", share_text(part.coverage), range_text(part)]
