"""What the labels' sizes ask of a fit, and the certificate's sentences about it."""

from __future__ import annotations

import numpy as np

from coverfit.fitting.settings import Settings
from coverfit.fitting.sparse import fit_encoder
from coverfit.frames.observed import Observed
from coverfit.learners.knee import find_knee, may_span_scales
from coverfit.learners.taming import wild_labels
from coverfit.promise.bounds import to_raw
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.encoding import Features
from coverfit.tables.sparse import SparseTable
from coverfit.tables.wild_values import are_wild
from coverfit.wording import amount, in_full, join

MOST_ROWS = 20_000
RESTING = 0.01


def knee_for(settings: Settings, fitted: Observed) -> float | None:
    """The promise's knee. A line, a module and a training count stay in the label's own units."""
    flexible = settings.builds_on_regressor or settings.learner in ("auto", "trees", "network")
    promise = settings.promise
    if not flexible or settings.solver != "auto" or promise.holds_on == "training" or promise.logarithmic:
        return None
    if isinstance(fitted.table, SparseTable) or not may_span_scales(fitted.labels):
        return None
    some = fitted[:: len(fitted) // MOST_ROWS + 1]
    return find_knee(_features(settings, some), some.labels)


def spares_resting_rows(settings: Settings, promise: Promise) -> bool:
    """Whether the share must also hold among the rows whose bounds do not rest on the lower limit.

    Pinball loss asks for each row's own quantile. Rows that the limit covers for free, such as solar output
    at night, would otherwise hand all their misses to the others.
    """
    pinball = isinstance(settings.loss, str) and settings.loss == "pinball"
    return pinball and promise.holds_on == "new" and settings.time is None and promise.limits[0] > -np.inf


def off_the_limit(promise: Promise, spread: float, rows: Rows) -> Rows:
    """The rows whose highest raw bound is clearly above the limit. `spread` is the model's `label_spread`."""
    kept = rows.bounds[:, -1, -1] > to_raw(promise, promise.limits[0] + RESTING * (promise.knee or spread))
    return rows.take(kept)


def label_findings(settings: Settings, promise: Promise, given: Observed) -> list[str]:
    findings = []
    if spares_resting_rows(settings, promise) and np.mean(given.labels <= promise.limits[0]) > RESTING:
        findings.append(
            f"Many labels lie on the limit of {in_full(promise.limits[0])}. The share is also kept among "
            "the rows whose bound is above it, so more rows may be covered in all."
        )
    if promise.knee is not None:
        findings.append(
            f"The noise grows with the label, so offsets move bounds above {amount(promise.knee)} in "
            "proportion to their size."
        )
    return findings


def wild_findings(settings: Settings, promise: Promise, given: Observed) -> tuple[list[str], tuple[str, ...]]:
    """What the certificate keeps, and the sentence that names the rows, which no file may hold."""
    values = to_raw(promise, given.labels)
    if not are_wild(values).any() or not len(
        rows := np.flatnonzero(wild_labels(_features(settings, given), values))
    ):
        return [], ()
    named = [in_full(float(label)) for label in given.labels[rows]]
    if given.table.source is not None:  # a sample of streamed rows does not know their places
        places = rows if given.table.positions is None else given.table.positions[rows]
        named = [f"{label} in row {place}" for label, place in zip(named, places, strict=True)]
        named[0] += " (counting from 0)"
    found = f"Wild labels: {len(rows):,}. They are counted as they are, but do not shape the bound."
    return [found], (f"Mend them if they are mistakes: {join(named)}.",)


def _features(settings: Settings, rows: Observed) -> Features:
    return fit_encoder(settings.features(rows.table), None, settings.time).transform(rows.table)
