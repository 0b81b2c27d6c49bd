"""What a count keeps of its rows, so that other shares need no new fit: their scores, and the tradeoff."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from coverfit.errors import InfeasibleError, TooFewRowsError
from coverfit.model.any_share import bounds_at, needed_positions, promise_at
from coverfit.model.distribution import places_of
from coverfit.model.model import Errors, Model, Scores
from coverfit.nn.losses import loss_in_own_units
from coverfit.promise.bounds import covers
from coverfit.promise.order import spread_of
from coverfit.promise.paths import CountedNeeds
from coverfit.promise.rows import Rows
from coverfit.storage.parameters import Absent
from coverfit.tables.wild_values import are_wild

MOST_ROWS = 200_000  # a random sample of more is as valid, and keeps the file small
MOST_PRICED_ROWS = 20_000
PRICED = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999)


def with_scores(model: Model, rows: Rows, loss: Any, heaviest: Any = ()) -> Model:
    """`model` has its offsets. `rows` are the counted ones, with spans, and with cut labels completed."""
    rows = _sampled(rows, MOST_ROWS)
    errors = model.promise.on(rows).link.to_raw(rows.labels) - rows.bounds[:, :, 0].mean(1)
    unit = max(spread_of(errors), 1e-9 * float(np.abs(rows.bounds).mean()), 1e-300)
    whole, least = bool((rows.labels % 1 == 0).all()), 0.0 if rows.labels.min() >= 0 else -np.inf
    kind = Errors(unit, float(np.median(model.offsets.of_rows(rows.groups)[:, 0])), whole, least)
    needs = CountedNeeds.of(needed_positions(model, rows, unit), rows, heaviest)
    scores = Scores(kind, needs, *places_of(model, rows, kind))
    tradeoff = _tradeoff(
        replace(model, scores=scores), _sampled(rows.take(~are_wild(errors)), MOST_PRICED_ROWS), loss
    )
    return replace(model, scores=replace(scores, tradeoff=tradeoff))


def _tradeoff(model: Model, rows: Rows, loss: Any) -> dict[str, list[float]]:
    """Wild labels are left out and the figures rounded, so that no label can be worked out from them."""
    promise, shares = model.promise, []
    loss = "padding" if promise.fill_rate else loss
    for share in sorted({*PRICED, *(() if promise.fill_rate else promise.shares)}):
        with suppress(TooFewRowsError, InfeasibleError):
            if promise.fill_rate or share not in promise.shares:
                model.counted_scores().needs.positions(promise, model.groups.sizes, share)
            shares.append(share)
    bounds = bounds_at(model, rows, promise_at(model, shares[-99:])) if shares else rows.bounds[:, :, :0]
    shares = shares[-99:]
    if promise.fill_rate or promise.count is not None:  # the promised bound has the share that it covers
        own = bounds_at(model, rows, promise)
        shares.append(
            round(float(np.average(covers(promise, own, rows.labels)[:, 0], weights=rows.weights)), 4)
        )
        order = np.argsort(shares, kind="stable")
        bounds, shares = np.concatenate([bounds, own], 2)[:, :, order], sorted(shares)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.average(values, 0, rows.weights)

    losses = np.full(len(shares), np.nan)
    if not isinstance(loss, Absent):
        row_loss = loss_in_own_units(loss, promise.side, tuple(shares), model.label_spread, rows.labels)
        losses = mean(row_loss.on_arrays(bounds, rows.labels))
    columns = {"loss": losses, "mean_bound": mean(bounds[:, -1])}
    if promise.side == "both":
        columns["mean_lower_bound"] = mean(bounds[:, 0])
    if rows.labels.min() >= 0 and rows.labels.any():
        columns["fill_rate"] = mean(np.clip(bounds[:, -1], 0, rows.labels[:, None])) / mean(rows.labels)
    return {"cover": shares} | {
        name: [float(f"{each:.5g}") for each in found] for name, found in columns.items()
    }


def _sampled(rows: Rows, most: int) -> Rows:
    count = len(rows.labels)
    return rows if count <= most else rows.take(np.random.default_rng(0).choice(count, most, replace=False))
