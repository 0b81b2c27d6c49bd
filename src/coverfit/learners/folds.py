"""Folds for cross-fitting, so that rows get predictions from models that never saw them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from coverfit.learners.task import Sample

FOLDS = 5
MOST_HELD = 20_000  # in a fold: on large data, later stages need no more


@dataclass(frozen=True)
class Fold:
    fitted: np.ndarray  # the rows that this fold's model learns from
    held: np.ndarray  # the rows that stop it, and that it predicts; no row is held by two folds
    kept: bool  # whether its model also predicts new rows


def make_folds(sample: Sample, seed: int) -> list[Fold]:
    """Random folds of whole subjects, or a forward chain when the rows have an order."""
    rows = np.arange(len(sample))
    if len(rows) == 1:
        return [Fold(rows, rows, kept=True)]
    if sample.times is not None and sample.times[0] != sample.times[-1]:
        return _forward_chain(sample.times)
    units = rows if sample.clusters is None or np.ptp(sample.clusters) == 0 else sample.clusters
    places = shuffled_places(units, np.random.default_rng(seed))
    size = int(places.max()) + 1
    count = min(FOLDS, size)
    fold_of = np.where(places < count * max(MOST_HELD * size / len(rows), 1), places % count, -1)
    return [Fold(rows[fold_of != fold], rows[fold_of == fold], kept=True) for fold in range(count)]


def shuffled_places(units: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each row, the place from 0 of its unit (a subject, or the row itself) in a random order."""
    distinct, codes = np.unique(units, return_inverse=True)
    return random.permutation(len(distinct))[codes]


def fold_numbers(sample: Sample, count: int, seed: int | list[int]) -> np.ndarray:
    """Each row's fold among `count` random ones, which keep subjects whole."""
    units = np.arange(len(sample)) if sample.clusters is None else sample.clusters
    return shuffled_places(units, np.random.default_rng(seed)) % count


def held_rows(folds: list[Fold]) -> np.ndarray:
    """The rows that have an out-of-fold prediction, ascending."""
    return np.sort(np.concatenate([fold.held for fold in folds]))


def in_row_order(folds: list[Fold], predictions: list[np.ndarray]) -> np.ndarray:
    """Join each fold's predictions for its held rows, in the order of `held_rows`."""
    return np.concatenate(predictions)[np.argsort(np.concatenate([fold.held for fold in folds]))]


def out_of_fold(folds: list[Fold], predictions: np.ndarray) -> np.ndarray:
    """Of each fold's predictions for all rows, `(folds, rows)`, those for its held ones."""
    return in_row_order(folds, [own[fold.held] for own, fold in zip(predictions, folds, strict=True)])


def _forward_chain(times: np.ndarray) -> list[Fold]:
    """Each block of the later rows is predicted from the rows before it. A last model learns from all."""
    rows = np.arange(len(times))
    changes = np.flatnonzero(times[1:] != times[:-1]) + 1
    wanted = np.linspace(0.4, 1, FOLDS)[:-1] * len(rows)
    cuts = np.unique(changes[np.searchsorted(changes, wanted).clip(max=len(changes) - 1)])
    ends = [*cuts[1:], len(rows)]
    chain = [
        Fold(rows[:cut], rows[cut : end : (end - cut) // MOST_HELD + 1], kept=False)
        for cut, end in zip(cuts, ends, strict=True)
    ]
    return [*chain, Fold(rows, rows[:0], kept=True)]


def latest_rows(times: np.ndarray, size: int) -> np.ndarray:
    """A mask for the latest `size` rows, and any that share a time with one of them."""
    return times >= np.partition(times, -size)[-size]
