"""Columns with many values, such as product IDs, as random effects: each value's mean, shrunk by its noise.

This is cross-fitted target encoding with empirical Bayes shrinkage. Trees and embeddings waste the few rows
that each value has. A fitted row gets the effect that the other folds give its value, so a learner relies on
the effect only as far as it will hold for new rows.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from coverfit.graphs.formulas.surroundings import Effect, Effects
from coverfit.learners.boosters import is_wide, quick_predictions
from coverfit.learners.folds import Fold, fold_numbers
from coverfit.learners.ridge import fit_ridge
from coverfit.learners.task import Sample, Task
from coverfit.tables.encoding import FEWEST_ID_ROWS
from coverfit.threads import side_by_side

FEWEST_VALUES = 30
SPARSE_ROWS = 20  # where the typical row's value has fewer, learners get only the effect
MOST_COLUMNS = 20
FOLDS = 10
SWEEPS, MANY_ROWS = 4, 100_000  # more rows get half the sweeps
LEAST_GAIN = 0.005  # of the variance; a weaker effect mostly tells a learner which fold a row is in
COARSE_STEPS = 6  # between the quartiles of a number that has an effect
CLEAR = 3.0  # standard errors, by which neighbouring whole numbers must differ beyond noise to be IDs
ROUGH = 2.0  # times the noise, by which they must differ if their order matters too
# The trees that take the other columns out. They are too few and too coarse to learn rows by heart.
SETTINGS = {"learning_rate": 0.3, "num_leaves": 16, "min_data_in_leaf": 30, "max_bin": 63}
ROWS_PER_ROUND, MOST_ROUNDS, MOST_ROWS = 200, 60, 30_000


def fit_effects(sample: Sample, task: Task) -> tuple[Effects, Sample]:
    """Also returns the sample as the learner is to see it."""
    features = sample.features
    if task.promise.holds_on == "training" or not (candidates := _candidates(sample, task)):
        return Effects((), (), ()), sample
    hidden = [each.column for each in candidates if each.keys is None and _is_sparse(each.codes(features))]
    residuals = _residuals(sample, candidates)
    ids = [each for each in candidates if each.keys is None or _is_id(each, sample, residuals)][:MOST_COLUMNS]
    if not ids:  # as on most tables, whose whole numbers are amounts
        return Effects((), (), ()), sample
    if len(ids) < len(candidates):
        residuals = _residuals(sample, ids)
    found = _cross_fitted(ids, sample, residuals, task.seed)
    steps = np.zeros(features.numbers.shape[1])
    for each, _ in found:
        # Trees that can tell the values apart work a fold's labels out from the effect. A smooth curve
        # along the values is worth that risk.
        if each.keys is not None and _disorder(each, sample) > 1:
            steps[each.column] = float(f"{np.ptp(np.quantile(each.keys, [0.25, 0.75])) / COARSE_STEPS:.2g}")
    effects = Effects([each for each, _ in found], steps.tolist(), hidden)
    return effects, replace(sample, features=effects.joined(features, [own for _, own in found]))


def _cross_fitted(
    ids: list[Effect], sample: Sample, residuals: np.ndarray, seed: int
) -> list[tuple[Effect, np.ndarray]]:
    """The effects that hold out of fold, each with the entries `(rows, 2)` that other folds give the rows."""
    codes = [each.codes(sample.features).astype(np.int64) for each in ids]
    sizes, weights, fold_of = [len(each.table) for each in ids], sample.row_weights, _fold_of(sample, seed)
    # The last fit leaves no fold out.
    fits = side_by_side(
        lambda fold: _backfit(codes, sizes, residuals, weights * (fold_of != fold)), range(FOLDS + 1)
    )
    found, centred = [], residuals - np.average(residuals, weights=weights)
    for each, own, tables in zip(ids, codes, zip(*fits, strict=True), strict=True):
        entries = np.array(tables)[fold_of, own]
        if weights @ (centred - entries[:, 0]) ** 2 < (1 - LEAST_GAIN) * (weights @ centred**2):
            found.append((replace(each, table=tables[-1]), entries))
    return found


def _candidates(sample: Sample, task: Task) -> list[Effect]:
    """The columns that may be IDs, with tables that are still empty. Those with most values come first."""
    found = [
        Effect(column, None, np.empty((size, 2)))
        for column, size in enumerate(sample.features.cardinalities)
        if size > FEWEST_VALUES
    ]
    for column, values in enumerate(sample.features.numbers.T):
        ordered = task.monotone and task.monotone[column]
        if not ordered and (keys := _keys(values)) is not None:
            found.append(Effect(column, keys, np.empty((len(keys) + 1, 2))))
    return sorted(found, key=lambda each: -len(each.table))


def _residuals(sample: Sample, candidates: list[Effect]) -> np.ndarray:
    """What a line, and a few trees on the other columns, leave of the labels. Effects drown in those."""
    features, rows = sample.features, np.arange(len(sample))
    left = sample.labels - fit_ridge(sample, [Fold(rows[::2], rows[1::2], kept=True)])[0](features)
    rounds = min(len(sample) // ROWS_PER_ROUND, MOST_ROUNDS)
    if not rounds or is_wide(sample):
        return left
    others = replace(features, numbers=features.numbers.copy(), categories=features.categories.copy())
    for each in candidates:
        (others.categories if each.keys is None else others.numbers)[:, each.column] = 0
    fitted = replace(sample, features=others, labels=left).thinned(MOST_ROWS)
    return left - quick_predictions(fitted, others, SETTINGS, rounds)


def _backfit(
    codes: list[np.ndarray], sizes: list[int], residuals: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    """Each value's effect, and its shrinkage factor `rows / (rows + noise variance / effect variance)`."""
    tables = [np.zeros((size, 2)) for size in sizes]
    left = residuals - weights @ residuals / max(weights.sum(), 1e-12)
    known = [weights * (own > 0) for own in codes]
    totals = [np.bincount(*each) for each in zip(codes, known, sizes, strict=True)]
    freedoms = [
        max(int(np.count_nonzero(each) - np.count_nonzero(rows)), 1)
        for each, rows in zip(known, totals, strict=True)
    ]
    for _ in range(1 if len(codes) == 1 else SWEEPS if len(residuals) < MANY_ROWS else SWEEPS // 2):
        for own, table, counts, rows, freedom in zip(codes, tables, known, totals, freedoms, strict=True):
            weighted, before = counts * left, table[:, 0].copy()
            shifts = np.bincount(own, weighted, len(table)) / np.maximum(rows, 1e-12)
            means, noise = before + shifts, max(float(weighted @ left - rows @ shifts**2), 0.0) / freedom
            between = np.maximum(rows @ means**2 - np.count_nonzero(rows) * noise, 0) / (rows.sum() + 1e-12)
            table[:, 1] = rows * between / (rows * between + noise + 1e-12)
            table[:, 0] = table[:, 1] * means
            left -= (table[:, 0] - before)[own]
    return tables


def _fold_of(sample: Sample, seed: int) -> np.ndarray:
    """Whole subjects, or blocks of time, since new rows will differ from the fitted ones in that way."""
    if sample.clusters is None and sample.times is not None:
        return np.searchsorted(sample.times, sample.times) * FOLDS // len(sample)
    return fold_numbers(sample, FOLDS, [seed, FOLDS])


def _keys(values: np.ndarray) -> np.ndarray | None:
    """The repeated values of a column of whole numbers, if they are many."""
    values = values[np.isfinite(values)]
    if len(values) < FEWEST_VALUES * FEWEST_ID_ROWS or (values % 1).any():
        return None
    keys, rows = np.unique(values, return_counts=True)
    keys = keys[rows >= FEWEST_ID_ROWS]
    return keys if len(keys) >= FEWEST_VALUES else None


def _is_sparse(codes: np.ndarray) -> bool:
    return bool(np.median(np.bincount(codes)[codes[codes > 0]]) < SPARSE_ROWS)


def _is_id(effect: Effect, sample: Sample, residuals: np.ndarray) -> bool:
    """Whether whole numbers act as IDs: neighbours have unlike residuals."""
    codes = effect.codes(sample.features)
    sparse, codes, residuals = _is_sparse(codes), codes[codes > 0] - 1, residuals[codes > 0]
    rows = np.bincount(codes)
    means = np.bincount(codes, residuals) / rows
    variances = np.bincount(codes, (residuals - means[codes]) ** 2) / (rows - 1) / rows
    # Second differences leave a smooth curve out. Noise alone would give them six times a mean's variance,
    # and their mean square a relative variance of 3.9 over their number.
    roughness = np.mean(np.diff(means, 2) ** 2) / (6 * variances.mean() + 1e-300)
    if _disorder(effect, sample) > 1:
        return bool(roughness > 1 + CLEAR * np.sqrt(3.9 / len(means)))
    # Where the order matters, trees do better on the exact values, unless each has few rows.
    return sparse and roughness > ROUGH


def _disorder(effect: Effect, sample: Sample) -> float:
    """Von Neumann's ratio: 0 where the numbers' order gives the mean label, and 2 where it says nothing."""
    codes = effect.codes(sample.features)
    means = (np.bincount(codes, sample.labels) / np.maximum(np.bincount(codes), 1))[1:]
    return float(np.mean(np.diff(means) ** 2) / (means.var() + 1e-300))
