"""What unfamiliar rows need, as whole blocks of neighbours show when they are held out.

A model that has seen a row's neighbours predicts it too well. How much too well shows in how alike the
neighbours' errors are once it has seen none of them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from scipy.cluster import hierarchy
from scipy.special import ndtri
from scipy.stats import rankdata

from coverfit.adjustments.novelty import Novelty, Unfamiliar, faded
from coverfit.fitting.examination import (
    MOST_COLUMNS,
    MOST_ROWS,
    normal_scores,
    small_predictions,
    small_sample,
)
from coverfit.fitting.gaps import Held, Needs
from coverfit.fitting.neighbours import correlation, metrics_of, ranks_of
from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.boosters import quick_predictions
from coverfit.learners.task import Sample
from coverfit.promise.order import spread_of
from coverfit.tables.sparse import WHOLE_ROW

FEWEST_ROWS = 40
MOST_CELLS = 4_000_000  # among which neighbours are sought
MOST_HELD = 5_000
MOST_BLOCKED = 1_500  # rows, besides the neighbours of the first
GRIDS = 32
FOLDS = 4  # and twice as many for few blocks
FEWEST_BLOCKS = 12
# Chosen on `benchmarks.unlike_rows` and `benchmarks.promise`.
RAMPS = ((0.2, 0.5), (0.3, 0.6), (0.4, 0.7), (0.5, 0.8), (0.6, 0.9))
NOVEL = RAMPS[-1][0]
BUDGET = 0.12  # the part by which the room may raise the counted rows' squared errors, unless they need it
BLOCKS_AS_SUBJECTS = 40
CAUTION = 1.05  # a fitted model errs more on new blocks than the small one does
LEAST_STRETCH = 0.01  # below which the room is not worth a larger file and a slower prediction
SUBJECT_STRETCH, FEWEST_SUBJECTS = 0.2, 20  # from which shared names are called subjects


def unfamiliar_of(
    held: Held, fitted: Observed, known: list[Observed], fixed: Collection[str], seed: int
) -> Iterator[list[Unfamiliar]]:
    """For each kind of neighbour, an adjustment for each set of `known` rows: first those of the models.

    The neighbours are learned from the `fitted` rows. `fixed` columns have no say.
    """
    model, random = held[0][0], np.random.default_rng(seed)
    encoder, coded = model.encoder, {each.name for each in model.encoder.fitted if each.values}
    read = {WHOLE_ROW, *coded, *(each.name for each in encoder.fitted if each.parts and each.kind != "text")}
    columns = [name for name in fitted.table.columns if name in read and name not in fixed][:MOST_COLUMNS]
    if not columns or len(fitted) < FEWEST_ROWS:
        return
    rows = fitted[random.permutation(len(fitted))[: MOST_CELLS // len(columns)]]
    inputs, labels = model.inputs(rows.table), model.promise.link.to_raw(rows.labels)
    values = np.column_stack(list(map(inputs.column, columns)))
    ranks, whole = ranks_of(columns, values), (np.floor(values) == values).all(0, where=~np.isnan(values))
    points = inputs.in_pieces(ranks, values)
    scores = normal_scores(labels)
    rough = _rough_errors(small_sample(encoder, rows.table, scores))
    for axes, names, nearest in metrics_of(points, whole, np.stack([rough, scores])):
        if not (kept := axes.any(1) & (names | (np.array(columns) != WHOLE_ROW))).any():
            continue
        shifts, multipliers = random.random((2, GRIDS, axes.shape[1]))
        novelty = Novelty(ranks[kept], axes[kept], shifts, np.ceil(multipliers * 2**30), np.zeros(0))
        pairs = np.r_[: len(nearest), nearest]
        used, places = np.unique(np.r_[pairs, : min(len(rows), MOST_BLOCKED)], return_inverse=True)
        sample = small_sample(encoder, rows.table[used], labels[used])
        errors, novel = _block_errors(novelty, values[used][:, kept], sample, random)
        alike = correlation(*normal_scores(errors)[places[: len(pairs)]].reshape(2, -1))
        # The model cannot tell rare categories apart, so it knows no subject by one.
        rare = (names & np.isin(columns, list(coded)))[kept]
        tables = [novelty.ranks.values(model.inputs(each.table)) for each in known]
        novelties = [novelty.knowing(each[each[:, rare].all(1)]) for each in tables]
        subjects = len(np.unique(points[:, names], axis=0)) if names.any() else 0
        # Few subjects understate how much new ones differ, about as Student's law says.
        caution = CAUTION + 4 / (subjects or BLOCKS_AS_SUBJECTS)
        found = _measured(held, novelties, errors[novel], alike, caution)
        if (stretch := found.full[-1]) > LEAST_STRETCH:
            subjects *= bool(stretch > SUBJECT_STRETCH and subjects >= FEWEST_SUBJECTS)
            yield [replace(found, novelty=each, subjects=subjects) for each in novelties]


def _rough_errors(sample: Sample) -> np.ndarray:
    """From a line and a few stumps, which are too coarse to learn any one subject."""
    features = replace(sample.features, categories=sample.features.categories[:, :0], cardinalities=())
    scores = rankdata(Scaler.standard(features.numbers).scaled(features.numbers), axis=0) / (len(sample) + 1)
    design = np.column_stack([np.ones(len(sample)), ndtri(scores)])
    gram = design.T @ design + 0.01 * len(sample) * np.eye(design.shape[1])
    left = sample.labels - design @ np.linalg.solve(gram, design.T @ sample.labels)
    fitted = replace(sample, features=features, labels=left)[:MOST_ROWS]
    settings = {"num_leaves": 3, "min_data_in_leaf": len(fitted) // 10, "max_bin": 15, "learning_rate": 0.4}
    return normal_scores(left - quick_predictions(fitted, features, settings, 20))


def _block_errors(
    novelty: Novelty, values: np.ndarray, sample: Sample, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A small model's errors with blocks held out, and which rows that made unfamiliar.

    The blocks are Ward's clusters: the smallest that leave most rows without a neighbour.
    """
    tree = hierarchy.ward(novelty.ranks(values) @ novelty.axes)
    errors, scores = np.empty((2, len(values)))
    for blocks in np.unique(np.maximum(len(values) // np.array([8, 25, 80, len(values)]), FEWEST_BLOCKS))[
        ::-1
    ]:
        codes = hierarchy.fcluster(tree, blocks, "maxclust") - 1
        codes = codes if codes.any() else np.arange(len(codes))
        fold_of = random.permutation(codes.max() + 1)[codes] % (FOLDS if codes.max() > 50 else 2 * FOLDS)
        folds = [fold_of == fold for fold in np.unique(fold_of)]
        for held in folds:
            scores[held] = novelty.knowing(values[~held]).of_values(values[held])
        if np.median(scores) > NOVEL:
            break
    for held in folds:
        errors[held] = sample.labels[held] - small_predictions(sample[~held], sample.features[held])
    # From few subjects, the small model can learn worse than nothing.
    errors *= min(1.15 * spread_of(sample.labels) / (spread_of(errors) or 1), 1) or 1
    return errors, scores >= min(np.median(scores), NOVEL)


def _measured(
    held: Held, novelties: list[Novelty], errors: np.ndarray, alike: float, caution: float
) -> Unfamiliar:
    """The room that the blocks' `errors` ask for, as far as the unfamiliar counted rows bear it out."""
    model, held = held[0][0], [(each, rows[:: len(rows) // MOST_HELD + 1]) for each, rows in held]
    scores = np.concatenate(
        [novelty(each.inputs(rows.table)) for novelty, (each, rows) in zip(novelties, held, strict=False)]
    )
    raw = np.concatenate([each.raw(rows.table) for each, rows in held])
    rows = Observed.joined([rows for _, rows in held])
    own, apart = model.promise.link.to_raw(rows.labels) - raw[:, :, 0].mean(1), spread_of(errors)
    usual = max(spread_of(own[scores <= max(np.median(scores), NOVEL)]), 1e-3 * apart, 1e-300)
    # The fitted model may beat the small one everywhere. It loses only the part that neighbours share.
    alike = float(np.clip(alike, 0, 0.999))
    extra = caution * max(min(apart, usual / (1 - alike), np.hypot(usual, alike**0.5 * apart)) - usual, 0)
    sizes = np.outer(errors, model.promise.signs).max(1)
    asked = extra * np.r_[np.quantile(sizes, model.shares).clip(0) / (apart or 1), 1 / usual]

    def is_cheap(ramp: tuple[float, float], part: float = 1.0) -> bool:
        return bool(np.mean((1 + part * asked[-1] * faded(scores, ramp)) ** 2) <= 1 + BUDGET)

    ramp = next(filter(is_cheap, RAMPS), RAMPS[-1])
    full = asked * max(part for part in np.linspace(0, 1, 101) if is_cheap(ramp, part))
    novel, found = faded(scores, ramp), Needs.of(model, raw, rows)
    if 0 < novel.mean() < 1:
        units = np.r_[np.ones(len(model.shares)), usual]
        with np.errstate(invalid="ignore"):  # where a limit decides, offsets are infinite
            theirs = np.array([found.summary(novel), found.at_most(novel, usual + extra)])
            shown, most = np.nan_to_num((theirs - found.summary(1 - novel)) / units, posinf=0, neginf=0)
        # Even a model that copies the nearest row errs only √2 times as much as the best.
        least = np.minimum(shown * novel.sum() / (novel.sum() + 10), 1.6 * asked)
        full = np.maximum(np.clip(most, full, asked), least)
    return Unfamiliar(novelties[0], ramp, full, max(float(np.mean(novel > 0)), 0.01))
