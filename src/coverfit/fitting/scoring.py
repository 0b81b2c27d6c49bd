"""A fitted model's loss on given rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from coverfit.fitting.model import Model, loss_in_own_units
from coverfit.fitting.observed import Observed
from coverfit.fitting.saving import AbsentLoss
from coverfit.nn.losses import Loss
from coverfit.promise.bounds import finish
from coverfit.promise.calibration import calibrate
from coverfit.promise.rows import Rows
from coverfit.promise.terms import Promise


def loss_of(model: Model, loss: Any, labels: np.ndarray) -> Loss:
    """The `loss` parameter of a fitted model, in the label's own units."""
    if isinstance(loss, AbsentLoss):
        raise loss.error()
    model.promise.check_labels(float(labels.min()))
    return loss_in_own_units(loss, model.promise.side, model.shares, model.predictor.scale.spread, labels)


def loss_at_equal_coverage(model: Model, loss: Any, observed: Observed) -> float:
    """The mean over rows and shares, after one shift for each share that makes it exact on these rows."""
    row_loss = loss_of(model, loss, observed.labels)
    offsets = model.offsets.of_rows(model.groups.codes(observed.table.frame))
    raw = model.predictor.raw(observed.table) + np.array(model.promise.signs)[:, None] * offsets[:, None]
    bounds = at_equal_coverage(model.promise, model.shares, raw, observed)
    return float(np.average(row_loss.on_arrays(bounds, observed.labels).mean(1), weights=observed.weights))


def at_equal_coverage(
    promise: Promise, shares: tuple[float, ...], raw: np.ndarray, observed: Observed
) -> np.ndarray:
    """Final bounds from `raw` ones, shifted so that they cover exactly `shares` of these rows.

    A limit that these labels overstep is dropped, since the share could then be out of reach.
    """
    low, high = promise.limits
    limits = (
        low if observed.labels.min() >= low else -np.inf,
        high if observed.labels.max() <= high else np.inf,
    )
    exact = replace(
        promise, shares=shares, count=None, holds_on="training", confidence=None, by=(), limits=limits
    )
    offsets = calibrate(exact, [Rows(raw, observed.labels, None, observed.weights)]).offsets
    return finish(exact, raw, offsets.of_rows(None))
