"""What a fitted model does with new outcomes, which come batch by batch: check them, or follow them."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from coverfit.adjustments.history import Snapshot
from coverfit.adjustments.ledger import (
    CHANGED,
    MOST_REMEMBERED,
    NEW,
    SAME,
    TOO_EARLY,
    UNKNOWN,
    Outcomes,
    turns,
)
from coverfit.errors import CoverfitError, CoverfitWarning, RowsWarning, TooFewRowsError
from coverfit.evaluation.clustering import UNKNOWN_DAYS, day_clustering
from coverfit.evaluation.monitor import Monitor
from coverfit.evaluation.verdict import Verdict
from coverfit.fitting.cut_labels import immature_period
from coverfit.frames.observed import Observed
from coverfit.frames.tables import date_columns
from coverfit.model.model import Model
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.certificate import Certificate
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.dates import on_clock
from coverfit.tables.hashing import column_bits, hashed, name_marks, number_bits
from coverfit.tables.table import require_columns
from coverfit.wording import listed, setting

MOST_DATE_COLUMNS = 3
FEW_DAYS = 7
MOST_DAYS = 100_000


def verdict_on(model: Model, certificate: Certificate, batches: Iterable[Any]) -> Verdict:
    """Test the promise. `batches` is read once, and memory does not grow with its rows."""
    if model.promise.holds_on == "training":
        raise CoverfitError(
            f"A model with {setting('holds_on', 'training')} counts its own rows and promises nothing about "
            f"new ones, so there is no promise to check. Fit with {setting('holds_on', 'new')}."
        )
    monitor, history, seen, unseen, immature = Monitor(certificate), model.history, 0, 0, 0
    days: dict[str, Counter[float]] = defaultdict(Counter)
    for X, batch in _observed(model, batches):
        if history is None or model.time is None:
            # Without a time column, misses may still cluster along any dates, be they features or not.
            kept = slice(None) if batch.table.positions is None else batch.table.positions
            columns = [column[kept] for column in date_columns(X)[:MOST_DATE_COLUMNS]]
        else:
            columns = [model.encoder.times(batch.table, model.time)]
            with suppress(TooFewRowsError):
                if (period := immature_period(columns[0], batch.labels)) is not None:
                    immature += int(period.rows.sum())
                    batch, columns = batch[np.flatnonzero(~period.rows)], [columns[0][~period.rows]]
            seen += int(history.ledger.has_seen(columns[0].floats()).sum())
        rows = batch.rows(model.bounds(batch.table), model.groups)._replace(
            subjects=model.subjects_of(batch.table)
        )
        if history is not None and rows.censored is None:
            plain = rows._replace(bounds=model.raw(batch.table))
            rows = rows._replace(
                censored=history.piled_up(model.promise, plain, rows.bounds, model.clock(batch.table))[0]
            )
        unseen += 0 if rows.groups is None else int((rows.groups < 0).any(1).sum())
        monitor.add(
            with_whole_labels(model.promise, rows, raw=False)[0],
            {column.name: column.floats() for column in columns},
        )
        for column in columns:
            if len(days[column.name]) < MOST_DAYS:
                found, sizes = np.unique(
                    on_clock(column.values, column.zone).astype("datetime64[D]")
                    if column.kind == "date"
                    else column.values,
                    return_counts=True,
                )
                days[column.name].update(dict(zip(found.tolist(), sizes.tolist(), strict=True)))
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
        by_days = None if history.days is None else day_clustering(*history.days, shares, day_sizes[0])
        findings = monitor.findings(
            history.clustering,
            history.current.tracker.support if model.outcomes else None,
            by_days,
            spells=history.spells,
            corrected=history.current.correction is not None,
        )
        verdict = Verdict(findings, model.promise.confidence is None, seen, immature_rows=immature)
    promised = {str(tally.column) for tally in certificate.groups if not tally.pooled}
    untested = promised - {finding.column for finding in verdict.findings}
    return replace(verdict, unseen_group_rows=unseen, untested=tuple(sorted(untested)))


def updated(model: Model, batches: Iterable[Any]) -> Model:
    """The model after the outcomes that it has not counted yet, or that have changed. Batches may overlap."""
    check_updatable(model.promise, model.time)
    assert model.history is not None
    history, parts = model.history, [batch for _, batch in _observed(model, batches)]
    if not parts:
        return model
    model.promise.check_labels(min(float(part.labels.min()) for part in parts))
    outcomes, once = _outcomes(model, parts)
    matched = history.ledger.match(outcomes)
    if early := int((matched == TOO_EARLY).sum()):
        warnings.warn(
            f"{early:,} of {len(matched):,} rows are left out as too early by {model.time!r}: they are "
            f"no later than the rows of the fit, or older than the last {MOST_REMEMBERED:,} outcomes.",
            CoverfitWarning,
            stacklevel=4,
        )
    # Where all outcomes since a snapshot are given again, they are counted anew from there.
    start = next(
        (each for each in history.past if history.ledger.holds_all_after(each.update, matched)),
        history.current,
    )
    compared, oldest = history.ledger.compared(outcomes, matched), start is next(iter(history.past), None)
    _warn_of_skipped(np.where((matched > 0) & (matched <= start.update), compared, SAME), oldest=oldest)
    if (compared[matched > start.update] == SAME).all():
        start = history.current
    needed = np.flatnonzero((matched == NEW) | (matched > start.update))
    if not len(needed):
        return model
    rows, times = _rows(model, parts, once[needed])
    again = history.rolled_back(start)
    for update in range(start.update + 1, history.current.update + 1):
        again = again.after(
            model.promise, rows.take(matched[needed] == update), times[matched[needed] == update]
        )
    if start is not history.current and not _alike(again.current, history.current):
        history = again
    if (new := matched[needed] == NEW).any():
        ledger = history.ledger.with_update(outcomes.take(needed[new]))
        history = replace(history.after(model.promise, rows.take(new), times[new]), ledger=ledger)
    return (
        model
        if history is model.history
        else replace(model, offsets=history.current.tracker.offsets, history=history)
    )


def _outcomes(model: Model, parts: Sequence[Observed]) -> tuple[Outcomes, np.ndarray]:
    """Each outcome once, and its position among the rows of all parts. Of one ID's rows, the last counts."""
    found, keys = [], []
    for part in parts:
        require_columns(part.table.names, model.row_id)
        if any(part.table.column(name).missing.any() for name in model.row_id):
            raise CoverfitError(
                f"Some rows have no {listed(model.row_id)}, the {setting('row_id')} of this model. Give "
                "each outcome one."
            )
        times = model.encoder.times(part.table, str(model.time)).floats()
        features = hashed(
            column_bits(part.table.column(column.name).as_kind(column.kind))
            for column in model.encoder.fitted
            if column.name != model.time and column.kind != "empty"
        )
        features = np.broadcast_to(features, times.shape)
        ids = name_marks(part.table, model.row_id) if model.row_id else None
        found.append(Outcomes(times, part.labels, features, ids))
        # Equal rows of one part are different outcomes, and are told apart by their turn.
        whole = hashed([(times + 0.0).view(np.uint64), number_bits(part.labels), features])
        keys.append(hashed([whole, turns(whole).astype(np.uint64)]) if ids is None else ids)
    every = np.concatenate(keys)
    once = np.sort(len(every) - 1 - np.unique(every[::-1], return_index=True)[1])
    fields: Any = (None if each[0] is None else np.concatenate(each) for each in zip(*found, strict=True))
    given = Outcomes(*fields)
    kept = once[np.argsort(every[once])[np.searchsorted(np.sort(every[once]), every)]]
    differs = (given.times != given.times[kept]) | (
        number_bits(given.labels) != number_bits(given.labels[kept])
    )
    if dropped := int(differs.sum()):
        _warn(
            RowsWarning(
                dropped,
                len(every),
                f"are left out, since a later row has their {listed(model.row_id)} with another time or "
                f"label. If they are other outcomes, fit with a {setting('row_id')} that tells them apart.",
            )
        )
    return given.take(once), once


def _warn_of_skipped(compared: np.ndarray, *, oldest: bool) -> None:
    """Name the rows that count for nothing, although they may not be what was counted.

    A growing file reaches back to the `oldest` state that is kept. Only a proven change is named then.
    """
    if rows := int(np.isin(compared, [CHANGED] if oldest else [CHANGED, UNKNOWN]).sum()):
        remedy = "fit again" if oldest else "give it with every outcome since"
        topic = f"were counted before, and are skipped even if revised. To take a revision in, {remedy}."
        _warn(RowsWarning(rows, len(compared), topic))


def _warn(warning: Warning) -> None:
    warnings.warn(warning, stacklevel=6)


def _rows(model: Model, parts: Sequence[Observed], positions: np.ndarray) -> tuple[Rows, np.ndarray]:
    """The rows at these ascending positions, with their uncorrected raw bounds, and their times."""
    starts = np.cumsum([0, *map(len, parts)])
    chosen = [
        part[positions[(positions >= start) & (positions < start + len(part))] - start]
        for part, start in zip(parts, starts, strict=False)
    ]
    chosen = [part for part in chosen if len(part)]
    rows = [part.rows(model.raw(part.table), model.groups) for part in chosen]
    return Rows.joined(rows), np.concatenate([model.clock(part.table) for part in chosen])


def _alike(first: Snapshot, second: Snapshot) -> bool:
    """Whether two states differ by no more than a trip through a text file does."""

    def numbers(snapshot: Snapshot) -> list[np.ndarray]:
        offsets = np.concatenate([levels.offset for levels in snapshot.tracker.cells])
        return (
            [offsets]
            if snapshot.correction is None
            else [offsets, snapshot.correction.products[..., 3], snapshot.correction.sizes]
        )

    return all(
        np.abs(one - other).max() <= 1e-7 * np.abs(other).max()
        for one, other in zip(numbers(first), numbers(second), strict=True)
    )


def check_updatable(promise: Promise, time: str | None) -> None:
    if promise.holds_on == "training":
        raise CoverfitError(
            f"A model with {setting('holds_on', 'training')} counts its own rows and promises nothing about "
            f"later ones, so it cannot follow outcomes. Fit with {setting('holds_on', 'new')}."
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
        batch = Observed.of_batch(given, model.columns, model.unread, notation=model.promise.notation)
        if model.promise.weighted and batch.weights is None:
            warnings.warn(
                "The promise is about weight, but these rows have no weights and so count equally. "
                f"Give them with {setting('sample_weight')}.",
                CoverfitWarning,
                stacklevel=5,
            )
        if len(batch):
            yield given[0], batch.blanked(model.encoder)
