"""A promise and its counts in plain sentences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from coverfit.promise.terms import Promise, percent

_WHERE = {"upper": "at or below the bound", "lower": "at or above the bound", "both": "inside the interval"}
_MOST_NAMES = 8


def sentence(promise: Promise) -> str:
    """The promise alone. It always says which rows it is about."""
    where = _WHERE[promise.side]
    if promise.count is not None:
        return f"{promise.count:,} of the training rows lie {where}. This is a count, not a forecast."
    percents = [percent(share) for share in promise.shares]
    shares = (
        join(percents)
        if len(percents) <= _MOST_NAMES
        else f"{percents[0]}, {percents[1]}, ... and {percents[-1]}"
    )
    within = f", for each {join(promise.by, 'and each')}" if promise.by else ""
    weight = "the weight of " * promise.weighted
    if promise.holds_on == "training":
        return f"{shares} of {weight}the training rows lie {where}{within}. This is a count, not a forecast."
    rows = f"At least {shares} of {weight}new rows like the given ones"
    if promise.confidence is None:
        return f"{rows} can be expected to lie {where}{within}."
    return f"{rows} will lie {where}{within}, with {percent(promise.confidence)} confidence."


def describe(promise: Promise, tallies: Sequence[Any], time: str | None) -> str:
    """The promise, then its tallies and whatever qualifies them."""
    lines = [f"Promise: {sentence(promise)}"]
    kind = "training rows" if promise.holds_on == "training" else "calibration rows, kept out of training,"
    for tally in tallies:
        if tally.column is None:
            share = f" for {percent(tally.share)}" if len(promise.shares) > 1 else ""
            weight = "" if tally.weight_covered is None else f", {tally.weight_covered:.1%} of their weight"
            lines.append(
                f"Counted{share}: {tally.covered:,} of {tally.rows:,} {kind} are covered{weight} "
                f"({tally.required:,} required)."
            )
    for column in promise.by:
        groups = {tally.group: tally.pooled for tally in tallies if tally.column == column}
        pooled = [name for name, is_pooled in groups.items() if is_pooled]
        line = f"By {column}: {len(groups) - len(pooled):,} of {len(groups):,} have a promise of their own."
        lines.append(line + (f" Too few rows, so pooled and without one: {join(pooled)}." if pooled else ""))
    if limited := [tally for tally in tallies if tally.by_limit]:
        lines.append(f"A limit alone keeps the promise{_place(limited)}: enough labels lie at or beyond it.")
    if tied := [tally for tally in tallies if tally.tied]:
        lines.append(
            f"Ties decide the count{_place(tied)}: some rows are equal, or too close to tell apart, "
            "so it is the smallest one above the required count."
        )
    if time is not None and promise.holds_on == "new":
        lines.append(f"These are the latest rows by {time}. To outlast drift, the promise needs update.")
    return "\n".join(lines)


def join(names: Sequence[str], last: str = "and") -> str:
    """'a, b and c', cut short when there are many."""
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1:,} more"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {last} {names[-1]}"


def _place(tallies: Sequence[Any]) -> str:
    names = list(dict.fromkeys(f"{tally.column} {tally.group}" for tally in tallies if tally.column))
    return f" for {join(names)}" if names else ""
