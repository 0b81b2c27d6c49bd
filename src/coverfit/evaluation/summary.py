"""An evaluation in plain sentences, shared by the terminal, the notebook and the report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from coverfit.evaluation.coverage import Coverage
from coverfit.evaluation.numbers import amount, share_text
from coverfit.evaluation.results import ShareResult
from coverfit.promise.terms import percent
from coverfit.promise.wording import sentence

if TYPE_CHECKING:
    from coverfit.evaluation.evaluation import Evaluation

MOST_DETAILED = 3  # with more shares, each gets a single line


def summary(evaluation: Evaluation) -> str:
    lines = [f"Promise: {sentence(evaluation.promise)}"]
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
    found = [("Covered", covered_text(evaluation, result))]
    if cost := cost_text(evaluation, result):
        found.append(("Cost", cost))
    found.append(("Misses", misses_text(evaluation, result)))
    found += [(f"By {column}", spread_text(groups)) for column, groups in result.groups.items()]
    if timeline := evaluation.timeline:
        found.append((f"By {timeline.unit} of {timeline.column}", spread_text(result.periods)))
    if result.misses:
        found.append(("Weakest slice", slices_text(result)))
    return found


def covered_text(evaluation: Evaluation, result: ShareResult) -> str:
    overall = result.overall
    counted = f"{overall.covered:,} of {rows_text(overall.rows)}"
    counted += f", {share_text(overall.coverage)}" + (
        "" if evaluation.weights is None else " of their weight"
    )
    if evaluation.promise.holds_on == "training":
        return f"{counted}. The promise is about the training rows only."
    return f"{counted}. Allowing for chance, {range_text(overall)}."


def cost_text(evaluation: Evaluation, result: ShareResult) -> str:
    parts = []
    if result.room is not None and evaluation.promise.side == "both":
        parts.append(f"The interval is typically {amount(result.room)} wide.")
    elif result.room is not None:
        where = "above" if evaluation.promise.side == "upper" else "below"
        parts.append(f"Where it covers, the bound is typically {amount(result.room)} {where} the outcome.")
    if result.loss is not None:
        parts.append(f"The mean {loss_words(str(evaluation.loss_name))} is {amount(result.loss)}.")
    return " ".join(parts)


def misses_text(evaluation: Evaluation, result: ShareResult) -> str:
    misses = result.misses
    if misses is None:
        return "None."
    count = misses.above + misses.below
    where = f" ({misses.above:,} above, {misses.below:,} below)" if evaluation.promise.side == "both" else ""
    if count == 1:
        return f"1 row{where}, by {amount(misses.largest)}."
    tail = f" one in ten by over {amount(misses.ninth_decile)}," if count >= 20 else ""
    sizes = f"typically by {amount(misses.median)},{tail} at worst by {amount(misses.largest)}"
    return f"{count:,} rows{where}: {sizes}."


def spread_text(parts: Sequence[Coverage]) -> str:
    lowest, highest = (choose(parts, key=lambda part: part.coverage) for choose in (min, max))
    if lowest.coverage == highest.coverage:
        return f"{share_text(lowest.coverage)} throughout."
    return f"From {_with_name(lowest)} to {_with_name(highest)}."


def slices_text(result: ShareResult) -> str:
    if not result.slices:
        return "None found."
    weakest = result.slices[0]
    text = f"{share_text(weakest.coverage)} covered of the {weakest.rows:,} rows where {weakest.name}."
    return text if result.weak_slices else f"{text} A search could find that by chance."


def loss_words(name: str) -> str:
    return name if name in ("width", "padding") else f"{name} loss"


def rows_text(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"


def range_text(part: Coverage) -> str:
    return " to ".join(share_text(end, part.high - part.low) for end in (part.low, part.high))


def _with_name(part: Coverage) -> str:
    return f"{share_text(part.coverage)} ({part.name}, {rows_text(part.rows)})"
