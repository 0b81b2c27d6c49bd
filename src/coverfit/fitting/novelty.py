"""What unfamiliar rows need, as whole blocks of neighbours show when they are held out.

A model that has seen a row's neighbours predicts it too well. How much too well shows in how alike the
neighbours' errors are once it has seen none of them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy
from scipy.stats import beta, rankdata

from coverfit.adjustments.adjustment import NOTABLE, Inputs
from coverfit.adjustments.novelty import Novelty, Unfamiliar, faded
from coverfit.fitting.neighbours import Neighbours, neighbours_of, ranks_of
from coverfit.fitting.rooms import (
    MOST_COLUMNS,
    Held,
    held_out_errors,
    room_between,
    small_sample,
    standardised,
)
from coverfit.frames.observed import Observed
from coverfit.learners.folds import Fold, out_of_fold
from coverfit.learners.splines import fit_splines
from coverfit.learners.task import Sample
from coverfit.promise.link import Link
from coverfit.promise.order import spread_of
from coverfit.tables.encoding import Encoder
from coverfit.tables.sparse import WHOLE_ROW

FEWEST_ROWS = 40
MOST_CELLS = 1_000_000  # among which neighbours are sought
MOST_HELD = 2_000
MOST_BLOCKED = 1_000  # rows, besides the neighbours of the first
GRIDS = 32
FOLDS = 4
# Chosen on `benchmarks.unlike_rows` and `benchmarks.promise`.
BLOCK_ROWS, FEWEST_BLOCKS = 40, 12
BLOCKS_AS_SUBJECTS = 30
STARTS, RAMP = np.linspace(0.15, 0.6, 46), 0.3  # the novelty from which room fades in, and over how much
BUDGET = 0.06  # the part by which a room that doubles errors may widen counted rows that do not need it
URGENCY = 0.75  # the power of a larger stretch by which that budget grows
MOST_URGENT = 6.0  # the stretch beyond which it grows no more
SECOND_OPINION = 0.3  # the stretch from which splines are asked too
SMOOTH = 0.3  # they are believed if they have less than this part of the booster's errors
TRENDS = 1.2  # a subject's errors also share its own trends, which pairs of its rows do not show
CAUTION = 1.05  # a fitted model errs more on new blocks than the small one does
SUBJECT_STRETCH, FEWEST_SUBJECTS = 0.2, 20  # from which shared names are called subjects


class Unseen(NamedTuple):
    errors: np.ndarray  # of a small model, on blocks that it has not seen
    alike: float  # the part of their variance that neighbours share


class Blocks(NamedTuple):
    """One kind of neighbour, as the rows show it without a fitted model."""

    novelties: list[Novelty]  # one for each set of known rows
    rough: Unseen  # from a small booster
    smooth: Callable[[], Unseen]  # from splines
    subjects: int  # 0 unless shared values name the blocks


def unfamiliar_of(held: Held, kinds: list[Blocks]) -> Iterator[list[Unfamiliar]]:
    """For each kind of neighbour that needs room, an adjustment for each of its novelties."""
    held = held.thinned(MOST_HELD)
    for novelties, rough, smooth, subjects in kinds:
        found = _measured(held, novelties, *rough, subjects or BLOCKS_AS_SUBJECTS)
        # Neighbours also err alike where the booster is just too coarse for a smooth label.
        if found.full[-1] > SECOND_OPINION and spread_of((other := smooth()).errors) < SMOOTH * spread_of(
            rough.errors
        ):
            found = _measured(held, novelties, *other, subjects or BLOCKS_AS_SUBJECTS)
        if (stretch := found.full[-1]) > NOTABLE:  # less is not worth a larger file and a slower prediction
            subjects *= bool(stretch > SUBJECT_STRETCH and subjects >= FEWEST_SUBJECTS)
            yield [replace(found, novelty=each, subjects=subjects) for each in novelties]


def blocks_of(
    encoder: Encoder, link: Link, fitted: Observed, known: list[Observed], fixed: Collection[str], seed: int
) -> Iterator[Blocks]:
    """The neighbours are learned from the `fitted` rows. `fixed` columns have no say."""
    random, coded = np.random.default_rng(seed), {each.name for each in encoder.fitted if each.values}
    read = {WHOLE_ROW, *coded, *(each.name for each in encoder.fitted if each.parts and each.kind != "text")}
    columns = [name for name in fitted.table.columns if name in read and name not in fixed][:MOST_COLUMNS]
    if not columns or len(fitted) < FEWEST_ROWS:
        return
    # Unlike a permutation, this order stays as it is when a row is added.
    rows = fitted[np.argsort(random.random(len(fitted)))[: MOST_CELLS // len(columns)]]
    inputs, labels = Inputs((), encoder, None, rows.table), link.to_raw(rows.labels)
    values = np.column_stack(list(map(inputs.column, columns)))
    ranks, sample = ranks_of(columns, values), small_sample(encoder, rows.table, labels)
    points = inputs.in_pieces(ranks, values)
    whole = (np.floor(values) == values).all(0, where=~np.isnan(values))
    for neighbours in neighbours_of(points, labels, np.array(columns) != WHOLE_ROW, whole):
        axes, cells = neighbours.axes, neighbours.cells
        used = np.union1d(neighbours.pairs, np.arange(min(len(rows), MOST_BLOCKED)))
        blocks = _blocks(points[used] @ axes) if cells is None else _runs(cells[used])
        errors = held_out_errors(sample[used], blocks % FOLDS)
        # From few subjects, the small model can learn worse than nothing.
        errors *= min(1.15 * spread_of(labels) / (spread_of(errors) or 1), 1) or 1
        kept, (shifts, multipliers) = np.abs(axes).sum(1) > 0, random.random((2, GRIDS, axes.shape[1]))
        novelty = Novelty(ranks[kept], axes[kept], shifts, np.ceil(multipliers * 2**30), np.zeros(0))
        # The model cannot tell rare categories apart, so it knows no subject by one.
        rare = np.isin(columns, list(coded))[kept] & (cells is not None)
        tables = [novelty.ranks.values(Inputs((), encoder, None, each.table)) for each in known]
        novelties = [novelty.knowing(each[each[:, rare].all(1)]) for each in tables]
        subjects = 0 if cells is None else int(cells.max()) + 1
        smooth = partial(_smooth, sample, neighbours, used, blocks % FOLDS, seed)
        yield Blocks(novelties, Unseen(errors, neighbours.shared(used, errors)), smooth, subjects)


def _smooth(
    sample: Sample, neighbours: Neighbours, used: np.ndarray, fold_of: np.ndarray, seed: int
) -> Unseen:
    (sample, _, unit), rows = standardised(sample[used]), np.arange(len(used))
    folds = [Fold(rows[fold_of != each], rows[fold_of == each], kept=True) for each in np.unique(fold_of)]
    errors = unit * (sample.labels - out_of_fold(folds, fit_splines(sample, folds, seed)[1]))
    return Unseen(errors, neighbours.shared(used, errors))


def _runs(cells: np.ndarray) -> np.ndarray:
    """About the cells' own order, but a further lone row changes no other row's code."""
    return (rankdata(cells) / np.bincount(cells)[cells].mean()).astype(int)


def _blocks(places: np.ndarray) -> np.ndarray:
    """Ward's clusters. Those that lie side by side have successive codes."""
    count = max(len(places) // BLOCK_ROWS, FEWEST_BLOCKS)
    codes = hierarchy.fcluster(hierarchy.ward(places), count, "maxclust") - 1
    return codes if codes.any() else np.arange(len(codes))


def _measured(
    held: Held, novelties: list[Novelty], errors: np.ndarray, alike: float, blocks: int
) -> Unfamiliar:
    """The room that the blocks' `errors` ask for, as far as the unfamiliar counted rows bear it out."""
    model, parts = held.model, zip(novelties, held.parts, strict=False)
    scores = np.concatenate([novelty(each.inputs(rows.table)) for novelty, (each, rows) in parts])
    own, apart = model.promise.link.to_raw(held.rows.labels) - held.raw[:, :, 0].mean(1), spread_of(errors)
    usual = max(spread_of(own[scores <= max(np.median(scores), STARTS[-1])]), 1e-3 * apart, 1e-300)
    # The fitted model may beat the small one everywhere. It loses only the part that neighbours share.
    alike = float(np.clip(TRENDS * alike, 0, 0.999))
    extra = max(min(apart, usual / (1 - alike), np.hypot(usual, alike**0.5 * apart)) - usual, 0)
    extra *= CAUTION + 3 / blocks  # few subjects understate how much new ones differ, as in Student's law
    # One block would decide a plain quantile, so several are averaged, as by Harrell and Davis.
    counts = (blocks + 1) * np.array(model.shares)
    levels = beta.ppf(np.linspace(0.2, 0.8, 7)[:, None], counts, blocks + 1 - counts)
    reaches = np.quantile(np.outer(errors, model.promise.signs).max(1), levels).mean(0)
    asked = extra * np.r_[reaches.clip(0) / (apart or 1), 1 / usual]
    costs = np.array([asked[-1] * faded(scores, (start, start + RAMP)).mean() for start in STARTS])
    budget = BUDGET * np.clip(asked[-1], 1, MOST_URGENT) ** URGENCY
    start = STARTS[int(np.count_nonzero(costs[:-1] > budget))]
    full, novel = asked * budget / max(costs[-1], budget), faded(scores, ramp := (start, start + RAMP))
    if 0 < novel.mean() < 1:
        found = held.needs(held.raw)
        theirs = np.array([found.summary(novel), found.at_most(novel, usual + extra)])
        shown, most = room_between(found.summary(1 - novel), theirs, usual)
        # Even a model that copies the nearest row errs only √2 times as much as the best.
        least = np.minimum(shown * novel.sum() / (novel.sum() + 10), 1.6 * asked)
        full = np.maximum(np.clip(most, full, asked), least)
    return Unfamiliar(novelties[0], ramp, full, max(float(np.mean(novel > 0)), 0.01))
