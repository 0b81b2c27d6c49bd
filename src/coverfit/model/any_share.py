"""Bounds for any share from one fit. Each row's path passes through its promised bounds."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from coverfit.errors import RowsWarning
from coverfit.model.model import Model
from coverfit.promise.arguments import is_listed
from coverfit.promise.arrays import NUMPY
from coverfit.promise.bounds import finish_ends, finished, targets_of
from coverfit.promise.paths import Paths
from coverfit.promise.promise import Promise, listed_shares
from coverfit.promise.rows import Rows
from coverfit.wording import percent


def promise_at(model: Model, cover: Any) -> Promise:
    """The model's promise, with the shares that a user has asked for in place of its own, if any."""
    if cover is None:
        return model.promise
    shares = listed_shares(cover)
    listed = tuple(shares) if is_listed(cover) else None
    return replace(model.promise, shares=tuple(sorted(shares)), listed=listed, count=None, fill_rate=False)


def needs_paths(model: Model, promise: Promise) -> bool:
    return promise is not model.promise and not set(promise.shares) <= set(_promised(model))


def bounds_at(model: Model, rows: Rows, promise: Promise) -> np.ndarray:
    """Final bounds `(rows, ends, shares)` for a `promise_at`. An export traces this.

    A share's bound does not depend on which others are asked for with it.
    """
    own, promised = finished(model.promise, rows, model.offsets).bounds, _promised(model)
    if promise is model.promise:
        return own
    paths = paths_of(model, rows, model.counted_scores().errors.unit) if needs_paths(model, promise) else None
    bounds = []
    for share in promise.shares:
        place = int(np.searchsorted(promised, share))
        if paths is None or share in promised:
            bounds.append(own[:, :, place])
            continue
        positions = model.counted_scores().needs.positions(model.promise, model.groups.sizes, share)[0]
        outward = paths.at(positions.of_rows(rows.groups)[:, 0])
        moved = [sign * outward[:, end] for end, sign in enumerate(promise.signs)]
        found = finish_ends(
            promise.on(rows), rows.bounds[:, :, 0], moved, own[:, :, place - 1] if place else None
        )
        if place < len(promised):  # a larger promised share covers this one too
            ends = enumerate(promise.signs)
            found = np.stack(
                [NUMPY.outermost(-sign, found[:, end], own[:, end, place]) for end, sign in ends], 1
            )
        bounds.append(found)
    return np.stack(bounds, 2)


def warn_of_small_groups(model: Model, rows: Rows, promise: Promise) -> None:
    """Groups that can keep the promised share may have too few counted rows for another."""
    if not model.groups.by or not needs_paths(model, promise):
        return
    assert rows.groups is not None
    share = max(set(promise.shares) - set(_promised(model)))
    own = model.counted_scores().needs.positions(model.promise, model.groups.sizes, share)[1]
    for name, has_own, codes in zip(model.groups.by, own, rows.groups.T, strict=True):
        if small := np.count_nonzero(~np.r_[has_own, True][codes]):
            topic = f"have a value of {name!r} with too few rows for its own promise at {percent(share)}."
            warnings.warn(RowsWarning(int(small), len(codes), topic), stacklevel=4)


def paths_of(model: Model, rows: Rows, unit: float) -> Paths:
    """Through the promised bounds and the learner's rungs. Without rungs, a path only moves the offset."""
    assert rows.spans is not None
    signs, rungs = np.array(model.promise.signs), model.predictor.rungs
    offsets, knots = model.offsets.of_rows(rows.groups), dict[float, Any]()
    for index, share in enumerate(model.shares):
        outward = signs * rows.bounds[:, :, index] + offsets[:, index, None]
        knots[share] = np.maximum(outward, knots[model.shares[index - 1]]) if index else outward
    below = [share for share in reversed(rungs) if share < model.shares[0]]
    for share in [
        *below,
        *(share for share in rungs if share not in below),
    ]:  # from the promised ones outward
        found = (
            knots[model.shares[model.nearest_share(share)]] + signs * rows.spans[:, :, 1 + rungs.index(share)]
        )
        if smaller := [each for each in knots if each < share]:
            found = np.maximum(found, knots[max(smaller)])
        if larger := [each for each in knots if each > share]:
            found = np.minimum(found, knots[min(larger)])
        knots[share] = found
    shares = sorted(knots)
    return Paths(
        scipy.special.ndtri(shares),
        np.stack([knots[share] for share in shares], 2),
        unit * rows.spans[:, :, 0],
    )


def needed_positions(model: Model, rows: Rows, unit: float) -> np.ndarray:
    """The least position on its path that covers each row."""
    targets = targets_of(model.promise.on(rows), rows.bounds[:, :, 0], rows.labels)
    return paths_of(model, rows, unit).reaching(np.column_stack(targets) * model.promise.signs).max(1)


def _promised(model: Model) -> tuple[float, ...]:
    """The shares of rows that the model was counted for."""
    return () if model.promise.fill_rate else model.promise.shares
