"""A verdict on a fitted model, from outcomes that come batch by batch."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.evaluation.monitor import Monitor
from coverfit.evaluation.verdict import Verdict
from coverfit.fitting.ledger import times_of
from coverfit.fitting.model import Model
from coverfit.fitting.observed import Observed
from coverfit.promise.certificate import Certificate
from coverfit.promise.rows import Rows
from coverfit.tables.columns import as_kind

MOST_DATE_COLUMNS = 3
FEW_DAYS = 7 * 86_400e6  # microseconds


def verdict_on(model: Model, certificate: Certificate, batches: Iterable[Observed]) -> Verdict:
    """Test the promise. `batches` is read once, and memory does not grow with its rows."""
    if model.promise.holds_on == "training":
        raise CoverfitError(
            "A model with holds_on='training' counts its own rows and promises nothing about new ones, "
            "so there is no promise to check. Fit with holds_on='new'."
        )
    monitor, history, seen, unseen = Monitor(certificate), model.history, 0, 0
    for batch in batches:
        warn_if_unweighted(certificate, batch)
        frame = batch.table.frame
        codes = model.groups.codes(frame)
        unseen += int((codes < 0).any(1).sum())
        rows = Rows(model.bounds(batch.table), batch.labels, codes, batch.weights)
        if history is None or certificate.time is None:
            monitor.add(rows, _dates(frame))
        else:
            times = times_of(model.predictor.encoder, frame, certificate.time)
            seen += int(history.ledger.has_seen(times).sum())
            monitor.add(rows, {certificate.time: times})
    if history is None:
        spans = [line.high - line.low for name, line in monitor.timelines.items() if name is not None]
        verdict = Verdict(monitor.findings(), brief=min(spans, default=np.inf) < FEW_DAYS)
    else:
        support = history.tracker.support if model.outcomes else None
        verdict = Verdict(
            monitor.findings(history.clustering, support), model.promise.confidence is None, seen
        )
    promised = {str(tally.column) for tally in certificate.groups if not tally.pooled}
    untested = promised - {finding.column for finding in verdict.findings}
    return replace(verdict, unseen_group_rows=unseen, untested=tuple(sorted(untested)))


def warn_if_unweighted(certificate: Certificate, observed: Observed) -> None:
    if certificate.promise.weighted and observed.weights is None:
        warnings.warn(
            "The promise is about weight, but these rows have no weights and so count equally. "
            "Give them with sample_weight.",
            CoverfitWarning,
            stacklevel=4,
        )


def _dates(frame: pl.DataFrame) -> dict[str, np.ndarray]:
    """Without a time column, misses may still cluster along any dates, be they features or not."""
    found = {}
    for column in frame.iter_columns():
        if column.dtype == pl.String:
            with suppress(CoverfitError):
                as_kind(column.head(100), "date")  # most text is not dates, and fails here at no cost
                column = as_kind(column, "date")
        if column.dtype in (pl.Date, pl.Datetime):
            found[column.name] = column.dt.epoch("us").cast(pl.Float64).to_numpy()
        if len(found) == MOST_DATE_COLUMNS:
            break
    return found
