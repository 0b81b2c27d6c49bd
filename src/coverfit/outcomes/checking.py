"""Whether fresh outcomes, which come batch by batch, show a promise to be broken."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.evaluation.clustering import UNKNOWN_DAYS, day_clustering
from coverfit.evaluation.monitor import Monitor
from coverfit.evaluation.verdict import Verdict
from coverfit.fitting.cut_labels import immature_period
from coverfit.frames.observed import Observed
from coverfit.frames.tables import date_columns
from coverfit.model.model import Model
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.certificate import Certificate
from coverfit.promise.rows import Rows
from coverfit.tables.dates import on_clock
from coverfit.tables.table import Column
from coverfit.wording import setting

MOST_DATE_COLUMNS = 3
FEW_DAYS = 7
MOST_DAYS = 100_000


def judged(model: Model, outcomes: Rows) -> Rows:
    """For a model with a history: the outcomes with final bounds, and with cut labels found and completed."""
    assert model.history is not None
    marked = model.history.with_sold_out(model.promise, outcomes)[0]
    bounds = model.history.current.bounds(model.promise, outcomes)
    return with_whole_labels(model.promise, marked._replace(bounds=bounds), raw=False)[0]


def verdict_on(
    model: Model, certificate: Certificate, batches: Iterable[Observed], known: np.ndarray | None = None
) -> Verdict:
    """Test the promise. `batches` is read once, and memory does not grow with its rows.

    `known` are the bounds of a single batch, if the caller has them.
    """
    if model.promise.holds_on == "training":
        raise CoverfitError(
            f"A model with {setting('holds_on', 'training')} counts its own rows and promises nothing about "
            f"new ones, so there is no promise to check. Fit with {setting('holds_on', 'new')}."
        )
    monitor, history, seen, unseen, immature = Monitor(certificate), model.history, 0, 0, 0
    days: dict[str, Counter[float]] = defaultdict(Counter)
    for batch in batches:
        if history is None:
            # Without a time column, misses may still cluster along any dates, be they features or not.
            kept = slice(None) if batch.table.positions is None else batch.table.positions
            columns = [column[kept] for column in date_columns(batch.table.source.data)[:MOST_DATE_COLUMNS]]
            bounds = model.bounds(batch.table) if known is None else known
            rows = with_whole_labels(model.promise, batch.rows(bounds, model.groups), raw=False)[0]
        else:
            columns = [model.encoder.times(batch.table, history.column)]
            with suppress(TooFewRowsError):
                if (period := immature_period(columns[0], batch.labels)) is not None:
                    immature += int(period.rows.sum())
                    batch, columns = batch[np.flatnonzero(~period.rows)], [columns[0][~period.rows]]
            seen += int(history.ledger.has_seen(columns[0].floats()).sum())
            rows = judged(model, batch.outcomes(model))
        unseen += 0 if rows.groups is None else int((rows.groups < 0).any(1).sum())
        rows = rows._replace(subjects=model.subjects_of(batch.table))
        monitor.add(rows, {column.name: column.floats() for column in columns})
        for column in columns:
            if len(days[column.name]) < MOST_DAYS:
                days[column.name].update(_rows_by_day(column))
    if not monitor.rows:
        return Verdict(())
    shares, day_sizes = (
        np.array(model.promise.shares),
        [np.array(list(each.values())) for each in days.values()],
    )
    if history is None:
        brief = [sizes for sizes in day_sizes if len(sizes) < FEW_DAYS]
        by_days = day_clustering(UNKNOWN_DAYS, 0.0, shares, brief[0]) if brief else None
        verdict = Verdict(monitor.findings(by_days=by_days), brief=bool(brief))
    else:
        past = history.dependence
        findings = monitor.findings(
            past.clustering,
            history.current.tracker.effective_rows if model.outcomes else None,
            None if past.days is None else day_clustering(*past.days, shares, day_sizes[0]),
            history.current.correction is not None,
            past.persistent,
        )
        verdict = Verdict(findings, model.promise.confidence is None, seen, immature_rows=immature)
    promised = {str(tally.column) for tally in certificate.groups if not tally.pooled}
    untested = promised - {finding.column for finding in verdict.findings}
    return replace(verdict, unseen_group_rows=unseen, untested=tuple(sorted(untested)))


def _rows_by_day(column: Column) -> dict[float, int]:
    days = (
        on_clock(column.values, column.zone).astype("datetime64[D]")
        if column.kind == "date"
        else column.values
    )
    found, sizes = np.unique(days, return_counts=True)
    return dict(zip(found.tolist(), sizes.tolist(), strict=True))
