"""A verdict on a fitted model, from outcomes that come batch by batch."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError
from coverfit.evaluation.monitor import Monitor
from coverfit.evaluation.verdict import Verdict
from coverfit.fitting.ledger import times_of
from coverfit.fitting.model import Model
from coverfit.fitting.observed import Observed
from coverfit.promise.certificate import Certificate
from coverfit.promise.rows import Rows
from coverfit.promise.tracking import Tracker
from coverfit.tables.columns import as_kind

MOST_DATE_COLUMNS = 3


def verdict_on(model: Model, certificate: Certificate, batches: Iterable[Observed]) -> Verdict:
    """Test the promise. `batches` is read once, and memory does not grow with its rows."""
    if model.promise.holds_on == "training":
        raise CoverfitError(
            "A model with holds_on='training' counts its own rows and promises nothing about new ones, "
            "so there is no promise to check. Fit with holds_on='new'."
        )
    monitor, history, seen = Monitor(certificate), model.history, 0
    for batch in batches:
        frame = batch.table.frame
        rows = Rows(model.bounds(batch.table), batch.labels, model.groups.codes(frame), batch.weights)
        if history is None or certificate.time is None:
            monitor.add(rows, _dates(model, frame))
        else:
            times = times_of(model.predictor.encoder, frame, certificate.time)
            seen += int((times <= history.ledger.latest).sum())
            monitor.add(rows, {certificate.time: times})
    if history is None:
        return Verdict(monitor.findings())
    support = _support(history.tracker) if history.ledger.rows else None
    return Verdict(monitor.findings(history.clustering, support), model.promise.confidence is None, seen)


def _dates(model: Model, frame: pl.DataFrame) -> dict[str, np.ndarray]:
    """Without a time column, misses may still cluster along any dates, be they features or not."""
    names = [column.name for column in model.predictor.encoder.fitted if column.kind == "date"]
    names += [name for name, dtype in frame.schema.items() if dtype in (pl.Date, pl.Datetime)]
    return {
        name: as_kind(frame[name], "date").cast(pl.Datetime("us")).dt.epoch("us").cast(pl.Float64).to_numpy()
        for name in list(dict.fromkeys(names))[:MOST_DATE_COLUMNS]
    }


def _support(tracker: Tracker) -> np.ndarray:
    """`(cells, shares)` in the certificate's order: all rows, then each column's groups."""
    support = np.stack([cells.support for cells in tracker.cells], axis=1)
    return np.concatenate([support[-1:], *(part[:-1] for part in tracker.by_column(support))])
