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

MOST_DATE_COLUMNS = 3
FEW_DAYS = 7 * 86_400e6  # microseconds
ISO_DAY = r"^(\d{4}-\d\d-\d\d)"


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
            monitor.add(rows, _dates(frame))
        else:
            times = times_of(model.predictor.encoder, frame, certificate.time)
            seen += int((times <= history.ledger.latest).sum())
            monitor.add(rows, {certificate.time: times})
    if history is None:
        spans = [line.high - line.low for name, line in monitor.timelines.items() if name is not None]
        return Verdict(monitor.findings(), brief=min(spans, default=np.inf) < FEW_DAYS)
    support = history.tracker.support if model.outcomes else None
    return Verdict(monitor.findings(history.clustering, support), model.promise.confidence is None, seen)


def _dates(frame: pl.DataFrame) -> dict[str, np.ndarray]:
    """Without a time column, misses may still cluster along any dates, be they features or not."""
    found = {}
    for column in frame.iter_columns():
        if column.dtype == pl.String and column.head(100).str.contains(ISO_DAY).any():
            column = column.str.extract(ISO_DAY).str.to_date("%Y-%m-%d", strict=False)
        if column.dtype in (pl.Date, pl.Datetime):
            found[column.name] = column.dt.epoch("us").cast(pl.Float64).to_numpy()
        if len(found) == MOST_DATE_COLUMNS:
            break
    return found
