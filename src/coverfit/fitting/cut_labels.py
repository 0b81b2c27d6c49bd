"""Labels that are cut short: learning from them, and finding them when the user has said nothing."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from coverfit.errors import CoverfitError, InfeasibleError, TooFewRowsError
from coverfit.fitting.examination import quick_predictions
from coverfit.frames.observed import Observed
from coverfit.learners.folds import shuffled_places
from coverfit.learners.task import Sample, Task
from coverfit.promise.censoring import completed
from coverfit.promise.promise import Promise
from coverfit.tables.dates import DAY
from coverfit.tables.hashing import column_bits
from coverfit.tables.table import Column
from coverfit.wording import counted, percent, setting

ROUNDS = 4
TELLING = 0.15  # a cut tells of its label once this share of like labels would lie below it
QUICK = {"num_leaves": 24, "min_data_in_leaf": 10, "max_bin": 127, "learning_rate": 0.15, "lambda_l2": 3.0}
SPREAD = {"num_leaves": 6, "min_data_in_leaf": 60, "max_bin": 31, "learning_rate": 0.15, "objective": "gamma"}
FEWEST_CELL_ROWS = 30
MOST_CELLS = 50
MOST_CAPS = 200  # columns that are tried as a cap
MATURE = 0.985  # a period is mature once this share of its outcomes has had the time to come in
# Microseconds in the units that a label may give a duration in.
DURATION_UNITS = {"seconds": 1e6, "minutes": 6e7, "hours": 3.6e9, "days": DAY, "weeks": 7 * DAY}


def labels_to_learn(
    sample: Sample, labels: np.ndarray, censored: np.ndarray, task: Task
) -> tuple[np.ndarray, np.ndarray]:
    """The labels, with each cut one drawn from what small cross-fitted trees expect beyond it.

    Also returns the rows worth learning from. A cut far below the expected label says nothing, and its draw
    would only teach the learner the small trees' mistakes.
    """
    positive = bool(labels.min() > 0 and np.mean(labels) > 1.1 * np.median(labels)) or task.scale.logarithmic
    given = np.log(labels) if positive else labels
    units = np.arange(len(sample)) if sample.clusters is None else sample.clusters
    folds = shuffled_places(units, np.random.default_rng(task.seed)) % 3
    droppable = censored & (np.count_nonzero(~censored) >= FEWEST_CELL_ROWS)
    values, telling = completed(given, censored, sample.weights).values, ~droppable

    def out_of_fold(rows: Sample, settings: dict[str, Any], rounds: int) -> np.ndarray:
        found = np.full(len(rows), rows.labels[telling].mean())
        for held in (folds == fold for fold in range(3)):
            if held.any() and (learns := telling & ~held).any():
                found[held] = quick_predictions(rows[learns], rows.features[held], settings, rounds)
        return found

    for done in range(ROUNDS):
        task.progress("Completing cut labels", done / ROUNDS)
        centres = out_of_fold(
            replace(sample, labels=values), QUICK, int(np.clip(np.sqrt(len(sample)), 20, 120))
        )
        errors = np.abs(values - centres)
        unit = max(float(errors[telling].mean()), 1e-12)
        spreads = unit * out_of_fold(
            replace(sample.with_numbers(centres), labels=errors / unit + 0.01), SPREAD, 20
        )
        scores = (given - centres) / spreads
        whole = completed(scores, censored, sample.weights).values
        values, telling = centres + spreads * whole, ~droppable | (scores > np.quantile(whole, TELLING))
    return np.where(censored, np.exp(values) if positive else values, labels), np.flatnonzero(telling)


def check_showable(promise: Promise, observed: Observed) -> None:
    """Refuse a share that reaches into labels of which the rows say nothing."""
    if observed.censored is None or not observed.cut_labels or promise.side == "lower":
        return
    weights = np.ones(len(observed)) if observed.weights is None else observed.weights
    partitions = [np.zeros(len(observed), np.int64)]
    for column in list(observed.table.columns.values())[:MOST_CAPS]:
        values, codes = np.unique(column_bits(column), return_inverse=True)
        if len(values) <= MOST_CELLS or column.name in promise.by:
            partitions.append(codes)
    hidden = 0.0
    for codes in partitions:
        largest = np.full(codes.max() + 1, -np.inf)
        np.maximum.at(largest, codes[~observed.censored], observed.labels[~observed.censored])
        beyond = (
            observed.censored
            & (observed.labels >= largest[codes])
            & ((np.bincount(codes) >= FEWEST_CELL_ROWS)[codes] | (codes.max() == 0))
        )
        hidden = max(hidden, float(np.average(beyond, weights=weights)))
    if 1 - hidden < promise.shares[-1]:
        raise too_much_cut(promise, 1 - hidden)


def too_much_cut(promise: Promise, highest: float) -> InfeasibleError:
    return InfeasibleError(
        "So many labels are cut short that these rows can show a share of at most "
        f"{math.floor(highest * 100)}%, and not {percent(promise.shares[-1])}: no uncut label tells how far "
        "the rest would go. Promise less, or give rows that were cut later."
    )


def check_uncapped(observed: Observed) -> None:
    """Refuse labels that pile up on another column, which they never exceed."""
    labels = observed.labels
    for column in observed.table.columns.values():
        if (
            column.kind != "number"
            or (room := column.floats() - labels)[:MOST_CAPS].min() < 0
            or (room < 0).any()
        ):
            continue
        at_cap = (room == 0) & (labels > labels.min())
        step = np.min(room, where=room > 0, initial=np.inf)
        piled = (
            max(10, 0.02 * len(labels), 2 * np.count_nonzero(room == step))
            < at_cap.sum()
            < 0.95 * len(labels)
        )
        if piled and len(np.unique(labels[at_cap])) >= 3:
            raise CoverfitError(
                f"The label never exceeds {column.name!r}, and equals it in {at_cap.sum():,} of "
                f"{len(labels):,} rows. If it is cut short there, as sales are by stock, a bound would cover "
                f"far less of the real label: mark those rows with {setting('censored')}. If it is whole, "
                "say so by marking none."
            )


class Immature(NamedTuple):
    """The latest rows, whose slow outcomes have not come in yet."""

    rows: np.ndarray  # a mask
    finding: str


def immature_period(times: Column, labels: np.ndarray) -> Immature | None:
    """Found where the label is a duration from the row's time, and all of them end by one moment."""
    if labels.min() < 0 or len(labels) < 100:
        return None
    starts, usual = times.floats(), float(np.median(labels))
    early = np.sort(labels[starts <= np.quantile(starts, 0.3)])

    def evidence(unit: float) -> float:
        """The rows that should have outlasted the latest end. Without such a moment that is about one."""
        ends = starts + labels * unit
        allowed = (ends.max() - starts) / unit
        crowded = np.count_nonzero(ends >= ends.max() - usual * unit / 2) >= 5
        if not crowded or allowed.min() > usual or np.ptp(ends) < 2 * usual * unit:
            return 0.0
        return float(np.sum(1 - np.searchsorted(early, allowed, side="right") / len(early)))

    units = DURATION_UNITS if times.kind == "date" else {"steps": 1.0}
    name = max(units, key=lambda name: evidence(units[name]))
    if evidence(units[name]) < 15:
        return None
    allowed, enough = (
        (np.max(starts + labels * units[name]) - starts) / units[name],
        np.quantile(early, MATURE),
    )
    if (rows := allowed < enough).mean() > 0.8 or allowed.max() < 1.25 * enough:
        raise TooFewRowsError(
            f"The labels look like {name} from {times.name!r}, and all end by one moment, so the slow "
            "outcomes are still missing. Too few rows are old enough to have them. Give a longer history."
        )
    first = str(times[np.flatnonzero(rows)[[starts[rows].argmin()]]].texts()[0])
    return Immature(
        rows,
        f"The {counted(int(rows.sum()), 'row')} from {first[:16] if times.kind == 'date' else first} on are "
        f"left out as immature: their labels are {name} from "
        f"{times.name!r}, and their slow outcomes have not come in yet.",
    )
