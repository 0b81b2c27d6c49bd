"""What a fitted model does with new outcomes, which come batch by batch: check them, or follow them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.evaluation.monitor import Monitor
from coverfit.evaluation.verdict import Verdict
from coverfit.frames.observed import Observed
from coverfit.frames.tables import date_columns
from coverfit.model.dates import DAY
from coverfit.model.history import MOST_REMEMBERED, marks_of
from coverfit.model.model import Model
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.certificate import Certificate
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.wording import setting

MOST_DATE_COLUMNS = 3
FEW_DAYS = 7 * DAY


def verdict_on(model: Model, certificate: Certificate, batches: Iterable[Any]) -> Verdict:
    """Test the promise. `batches` is read once, and memory does not grow with its rows."""
    if model.promise.holds_on == "training":
        raise CoverfitError(
            f"A model with {setting('holds_on', 'training')} counts its own rows and promises nothing about "
            "new ones, "
            f"so there is no promise to check. Fit with {setting('holds_on', 'new')}."
        )
    monitor, history, seen, unseen = Monitor(certificate), model.history, 0, 0
    for X, batch in _observed(model, batches):
        rows = batch.rows(model.bounds(batch.table), model.groups)
        rows = rows._replace(subjects=model.subjects_of(batch.table), censored=batch.censored)
        rows = with_whole_labels(model.promise, rows, raw=False)[0]
        unseen += 0 if rows.groups is None else int((rows.groups < 0).any(1).sum())
        if history is None or model.time is None:
            # Without a time column, misses may still cluster along any dates, be they features or not.
            kept = slice(None) if batch.table.positions is None else batch.table.positions
            monitor.add(
                rows, {column.name: column.floats()[kept] for column in date_columns(X)[:MOST_DATE_COLUMNS]}
            )
        else:
            times = model.encoder.times(batch.table, model.time).floats()
            seen += int(history.ledger.has_seen(times).sum())
            monitor.add(rows, {model.time: times})
    if not monitor.rows:
        return Verdict(())
    if history is None:
        spans = [line.high - line.low for name, line in monitor.orders.items() if name]
        verdict = Verdict(monitor.findings(), brief=min(spans, default=np.inf) < FEW_DAYS)
    else:
        support = history.tracker.support if model.outcomes else None
        verdict = Verdict(
            monitor.findings(history.clustering, support), model.promise.confidence is None, seen
        )
    promised = {str(tally.column) for tally in certificate.groups if not tally.pooled}
    untested = promised - {finding.column for finding in verdict.findings}
    return replace(verdict, unseen_group_rows=unseen, untested=tuple(sorted(untested)))


def updated(model: Model, batches: Iterable[Any]) -> Model:
    """The model with its offsets moved by the outcomes that it has not counted yet. Batches may overlap."""
    check_updatable(model.promise, model.time)
    assert model.history is not None and model.time is not None
    history, parts = model.history, [batch for _, batch in _observed(model, batches)]
    if not parts:
        return model
    model.promise.check_labels(min(float(part.labels.min()) for part in parts))
    part_times = [model.encoder.times(part.table, model.time).floats() for part in parts]
    marks = [
        marks_of(model.encoder, part.table, part.labels, times)
        for part, times in zip(parts, part_times, strict=True)
    ]
    times = np.concatenate(part_times)
    ledger, new = history.ledger.admit(np.concatenate(marks), times)
    if early := int((times <= history.ledger.closed).sum()):
        warnings.warn(
            f"{early:,} of {len(times):,} rows are left out as too early by {model.time!r}: they are "
            f"no later than the rows of the fit, or older than the last {MOST_REMEMBERED:,} outcomes.",
            CoverfitWarning,
            stacklevel=4,
        )
    if not len(new):
        return model
    rows = Rows.joined([part.rows(model.raw(part.table), model.groups) for part in parts])
    tracker = history.tracker.after(model.promise, rows.take(new))
    return replace(model, offsets=tracker.offsets, history=replace(history, tracker=tracker, ledger=ledger))


def check_updatable(promise: Promise, time: str | None) -> None:
    if promise.holds_on == "training":
        raise CoverfitError(
            f"A model with {setting('holds_on', 'training')} counts its own rows and promises nothing about "
            "later ones, "
            f"so it cannot follow outcomes. Fit with {setting('holds_on', 'new')}."
        )
    if promise.confidence is not None:
        raise CoverfitError(
            f"{setting('confidence')} is a statement about fixed offsets, and updates would move them. "
            "Fit without it, or fit again on newer rows."
        )
    if time is None:
        raise CoverfitError(
            "Following outcomes needs the column that orders the rows, and this model has none. "
            f"Fit it with {setting('time')} set to that column."
        )


def _observed(model: Model, batches: Iterable[Any]) -> Iterator[tuple[Any, Observed]]:
    """Each batch that has any weight, with its `X` as it was given."""
    for given in batches:
        batch = Observed.of_batch(given, model.columns, model.unread)
        if model.promise.weighted and batch.weights is None:
            warnings.warn(
                "The promise is about weight, but these rows have no weights and so count equally. "
                f"Give them with {setting('sample_weight')}.",
                CoverfitWarning,
                stacklevel=5,
            )
        if len(batch):
            yield given[0], batch
