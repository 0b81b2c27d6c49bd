"""LightGBM boosters: cross-fitting, and their model text.

LightGBM releases the GIL, so folds run side by side in Python threads. Its own threads are used only where
cores are left over on a large table, and only on Linux: elsewhere they can crash beside PyTorch's.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from scipy.stats import rankdata

from coverfit.graphs.formulas.forest import Forest
from coverfit.graphs.formulas.predictions import Centres
from coverfit.learners.blend import best_blend
from coverfit.learners.folds import Fold, in_row_order
from coverfit.learners.task import Sample, Task
from coverfit.promise.link import Link
from coverfit.tables.encoding import Features
from coverfit.tables.summaries import middle
from coverfit.threads import cores, side_by_side

QUIET_SETTINGS: dict[str, Any] = {"num_threads": 1, "verbosity": -1, "force_col_wise": True}
COMMON_SETTINGS = QUIET_SETTINGS | {
    "feature_pre_filter": False,
    "min_data_in_bin": 1,
    "min_data_per_group": 10,
    "cat_smooth": 20,
    "max_cat_threshold": 16,
}
PATIENCE = 15
ROWS_PER_THREAD = 10_000
WIDE = 200  # number columns; with more, and more of them than rows, trees read only screened ones
_UNREAD = ("tree_sizes", "objective", "split_gain", "leaf_weight", "leaf_count", "internal_")
CENTRE_SETTINGS = {
    "objective": "l2",
    "min_data_in_leaf": 5,
    "lambda_l2": 3.0,
    "feature_fraction": 0.85,
    "feature_fraction_bynode": 0.5,
    "max_bin": 511,
}
SOFTNESS = 2.0  # the scale of asinh, in mean absolute deviations
LEAVES = 40
PILOT_SETTINGS = {"num_leaves": LEAVES, "learning_rate": 0.2}
PILOT_ROUNDS, MOST_PILOT_ROWS = 60, 100_000


def fit_centres(
    sample: Sample, folds: list[Fold], task: Task, rounds: int, rate: float, starts: np.ndarray | None = None
) -> tuple[Centres, np.ndarray]:
    """Trees for each row's centre. Also returns the out-of-fold predictions, `(held rows,)`.

    With `starts`, `(folds, rows)`, each fold's trees learn, and predict, only what its start leaves over.
    """
    scale = SOFTNESS * float(np.abs(sample.labels - np.median(sample.labels)).mean()) or 1.0
    left = sample.labels - (np.zeros((len(folds), 1)) if starts is None else starts)
    median = middle(left[-1])
    # A round costs a pass over the rows, so large data spend the same leaves on fewer and deeper trees.
    depth = float(np.clip(np.sqrt(len(sample) / 25_000), 1, 3))
    size = {"num_iterations": int(rounds / depth), "num_leaves": int(LEAVES * depth), "learning_rate": rate}
    targets = Link("asinh", scale, median).to_raw(left)
    forest, scores = cross_fit(sample, targets, folds, task, CENTRE_SETTINGS | size, "Growing trees")
    centres = Centres(forest, median, scale)
    return centres, centres.as_labels(scores)


def beside_trees(sample: Sample, folds: list[Fold]) -> Callable[[np.ndarray], float]:
    """Gives the share that predictions `(folds, rows)` earn in a blend with a quick booster, on one fold."""
    member = max(place for place, fold in enumerate(folds) if len(fold.held))
    settings, rows = fitted_to_size(CENTRE_SETTINGS | PILOT_SETTINGS, len(sample)), folds[member].held
    fitted, held = sample[folds[member].fitted].thinned(MOST_PILOT_ROWS), sample[rows]
    guesses = quick_predictions(fitted, held.features, settings, PILOT_ROUNDS)
    return lambda rival: float(best_blend(np.column_stack([rival[member, rows], guesses]), held)[0])


def cross_fit(
    sample: Sample, targets: np.ndarray, folds: list[Fold], task: Task, settings: dict[str, Any], stage: str
) -> tuple[Forest, np.ndarray]:
    """One booster for each fold. Also returns the out-of-fold scores.

    `targets`, `(folds, rows)`, stand in for the labels. All are cut at the round that is best on all held
    rows, since a round chosen for each fold would flatter its scores.
    """
    settings = fitted_to_size(settings, len(sample)) | {"num_threads": _threads(len(sample), len(folds))}
    shared = None if is_wide(sample) else as_dataset(sample, settings)

    def fit(member: int, rounds: int = settings["num_iterations"]) -> _Grown:
        fold, table, features, columns = folds[member], shared, sample.features, None
        if table is None:
            numbers = _screened(features.numbers[fold.fitted], targets[member, fold.fitted])
            columns = np.r_[numbers, features.numbers.shape[1] + np.arange(len(features.cardinalities))]
            features = replace(features, numbers=features.numbers[:, numbers])
            table = as_dataset(replace(sample, features=features), settings)
        fitted, *held = (
            table.subset(rows).construct().set_label(targets[member, rows])  # type: ignore[arg-type]
            for rows in (fold.fitted, fold.held)
            if len(rows)
        )
        booster = lightgbm.Booster(settings | {"seed": (task.seed + member) % 2**31}, fitted)
        losses: list[float] = []
        for each in held:
            booster.add_valid(each, "held")
        for _ in range(rounds):
            booster.update()
            losses += [len(fold.held) * found[2] for found in booster.eval_valid()]
            if losses and len(losses) - np.argmin(losses) > PATIENCE:
                break
        return _Grown(booster, losses, as_matrix(features[fold.held]), columns)

    members = [member for member, fold in enumerate(folds) if len(fold.held)]
    grown = side_by_side(fit, members, lambda done: task.progress(stage, done))
    longest = max(len(each.losses) for each in grown)
    curve = np.sum([np.pad(each.losses, (0, longest - len(each.losses)), "edge") for each in grown], 0)
    rounds = int(curve.argmin()) + 1
    if len(members) < len(folds):  # the end of a forward chain has nothing later to stop on
        grown.append(fit(len(members), rounds))
    texts, scores = zip(*side_by_side(lambda each: each.cut(rounds), grown), strict=True)
    forest = Forest([text for text, fold in zip(texts, folds, strict=True) if fold.kept])
    return forest, in_row_order(folds, list(scores))


class _Grown(NamedTuple):
    booster: lightgbm.Booster
    losses: list[float]  # on the held rows, after each round
    held: np.ndarray
    columns: np.ndarray | None  # those that it read, if not all

    def cut(self, rounds: int) -> tuple[str, np.ndarray]:
        """The model text and the held rows' scores, after at most so many rounds."""
        text, scores = compact_text(self.booster, rounds), np.empty(0)
        if len(self.held):
            scores = np.asarray(self.booster.predict(self.held, 0, rounds, raw_score=True, num_threads=1))
        return text if self.columns is None else _renumbered(text, self.columns), scores


def _threads(rows: int, boosters: int) -> int:
    """For each of so many boosters that run side by side."""
    spare = cores() // boosters if sys.platform == "linux" else 1
    return max(min(spare, rows // ROWS_PER_THREAD), 1)


def is_wide(sample: Sample) -> bool:
    return sample.features.numbers.shape[1] > max(len(sample), WIDE)


def _screened(numbers: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Sure independence screening: the columns whose ranks follow the targets by slope, bend or gaps."""
    ranks = rankdata(np.nan_to_num(numbers, nan=np.inf), axis=0) / (len(numbers) + 1) - 0.5
    centred = targets - targets.mean()
    shapes = (ranks, np.abs(ranks), np.isnan(numbers))
    correlations = np.max([np.abs(centred @ shape) / (shape.std(0) + 1e-9) for shape in shapes], 0)
    return np.sort(np.argsort(-correlations, kind="stable")[: max(len(numbers), WIDE)])


def _renumbered(text: str, columns: np.ndarray) -> str:
    """The model text of a booster that was given only these `columns`, for the whole table."""
    return re.sub(
        r"(?<=\nsplit_feature=).+",
        lambda line: " ".join(str(columns[int(each)]) for each in line[0].split()),
        text,
    )


def fitted_to_size(settings: dict[str, Any], rows: int) -> dict[str, Any]:
    """Complete `settings`. Few rows need small leaves to be split at all, and fill only a few bins."""
    sizes = {
        "min_data_in_leaf": min(settings["min_data_in_leaf"], rows // 12 + 1),
        "max_bin": min(settings["max_bin"], max(rows // 10, 63)),
    }
    return COMMON_SETTINGS | settings | sizes


def as_dataset(
    sample: Sample, settings: dict[str, Any], reference: lightgbm.Dataset | None = None
) -> lightgbm.Dataset:
    first = sample.features.numbers.shape[1]
    texts = list(range(first, first + len(sample.features.cardinalities)))
    matrix = as_matrix(sample.features)
    return lightgbm.Dataset(
        matrix, sample.labels, reference, weight=sample.weights, categorical_feature=texts, params=settings
    ).construct()


def as_matrix(features: Features) -> np.ndarray:
    matrix = np.hstack([features.numbers, features.categories], dtype=np.float64)
    return matrix if matrix.shape[1] else np.zeros((len(features), 1))


def compact_text(booster: lightgbm.Booster, rounds: int | None = None) -> str:
    """The model text without what prediction never reads, and with leaves to five digits."""
    trees = booster.model_to_string(rounds).partition("end of trees")[0]
    lines = [line for line in trees.split("\n") if not line.startswith(_UNREAD)]
    for index, line in enumerate(lines):
        name, _, values = line.partition("=")
        if name == "leaf_value":
            lines[index] = "leaf_value=" + " ".join(f"{float(value):.5g}" for value in values.split())
    return "\n".join(lines) + "end of trees\n"


def quick_predictions(
    fitted: Sample, features: Features, settings: dict[str, Any], rounds: int
) -> np.ndarray:
    settings = QUIET_SETTINGS | settings | {"num_threads": _threads(len(fitted), 1)}
    booster = lightgbm.train(settings, as_dataset(fitted, settings), rounds)
    return np.asarray(booster.predict(as_matrix(features), num_threads=_threads(len(features), 1)))
