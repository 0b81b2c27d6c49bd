"""What the labels' distribution asks of a fit: its link, a count above the lower limit, and findings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from coverfit.fitting.settings import Settings
from coverfit.fitting.sparse import fit_encoder
from coverfit.frames.observed import Observed
from coverfit.learners.growing_noise import asinh_scale, may_span_scales
from coverfit.learners.taming import wild_labels
from coverfit.model.model import Model
from coverfit.promise.arguments import is_word
from coverfit.promise.findings import FitFinding, GrowingNoise, LabelsOnLimit, WildLabels
from coverfit.promise.link import Link
from coverfit.promise.rows import Rows
from coverfit.tables.encoding import Features
from coverfit.tables.sparse import SparseTable
from coverfit.tables.wild_values import are_wild
from coverfit.wording import in_full

MOST_ROWS = 20_000
CLEARANCE = 0.01  # above the limit, in spreads of the labels
ON_LIMIT = 0.01  # the share of labels on the limit from which the certificate mentions it


def link_for(settings: Settings, fitted: Observed) -> Link:
    """asinh where the noise grows with the label. A line, a module and a training count keep their link."""
    promise, learning = settings.promise, settings.learning
    flexible = learning.builds_on_regressor or learning.learner in ("auto", "trees", "network")
    if not flexible or learning.solver != "auto" or promise.holds_on == "training" or promise.link.is_log:
        return promise.link
    if isinstance(fitted.table, SparseTable) or not may_span_scales(fitted.labels):
        return promise.link
    some = fitted[:: len(fitted) // MOST_ROWS + 1]
    scale = asinh_scale(_features(settings, some), some.labels)
    return promise.link if scale is None else Link("asinh", scale)


def spares_resting_rows(loss: Any, model: Model) -> bool:
    """Whether the share must also hold among the rows whose bounds do not rest on the lower limit.

    Pinball loss asks for each row's own quantile. Rows that the limit covers for free, such as solar output
    at night, would otherwise hand all their misses to the others.
    """
    limited = model.promise.holds_on == "new" and model.promise.grid.limits[0] > -np.inf
    return is_word(loss, "pinball") and limited and model.roles.time is None


def off_the_limit(model: Model, rows: Rows) -> Rows:
    """The rows whose highest raw bound is clearly above the limit."""
    link = model.promise.link
    clearance = CLEARANCE * (link.scale if link.kind == "asinh" else model.label_spread)
    return rows.take(rows.bounds[:, -1, -1] > link.to_raw(model.promise.grid.limits[0] + clearance))


def label_findings(settings: Settings, model: Model, given: Observed) -> Iterator[FitFinding]:
    link, limit = model.promise.link, model.promise.grid.limits[0]
    if spares_resting_rows(settings.learning.loss, model) and np.mean(given.labels <= limit) > ON_LIMIT:
        yield LabelsOnLimit(limit)
    if link.kind == "asinh":
        yield GrowingNoise(link.scale)
    values = link.to_raw(given.labels)
    wild = wild_labels(_features(settings, given), values) if are_wild(values).any() else ()
    if len(rows := np.flatnonzero(wild)):
        named = [in_full(float(label)) for label in given.labels[rows]]
        if given.table.source is not None:  # a sample of streamed rows does not know their places
            places = rows if given.table.positions is None else given.table.positions[rows]
            named = [f"{label} in row {place}" for label, place in zip(named, places, strict=True)]
            named[0] += " (counting from 0)"
        yield WildLabels(len(rows), tuple(named))


def _features(settings: Settings, rows: Observed) -> Features:
    return fit_encoder(settings.features(rows.table), None, settings.time).transform(rows.table)
