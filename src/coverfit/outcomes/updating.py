"""Follow new outcomes, which come batch by batch, so that each counts once and at its latest value."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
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
from coverfit.errors import CoverfitError, CoverfitWarning, RowsWarning
from coverfit.frames.observed import Observed
from coverfit.model.model import Model
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.tables.hashing import column_bits, hashed, name_marks, number_bits
from coverfit.tables.table import require_columns
from coverfit.wording import listed, setting


def updated(model: Model, batches: Iterable[Any]) -> Model:
    """The model after the outcomes that it has not counted yet, or that have changed. Batches may overlap."""
    check_updatable(model.promise, model.roles.time)
    assert model.history is not None
    history, parts = model.history, list(observed_batches(model, batches))
    if not parts:
        return model
    model.promise.check_labels(min(float(part.labels.min()) for part in parts))
    outcomes, once = _outcomes(model, parts)
    matched = history.ledger.match(outcomes)
    if early := int((matched == TOO_EARLY).sum()):
        warnings.warn(
            f"{early:,} of {len(matched):,} rows are left out as too early by {model.roles.time!r}: they are "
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
    rows, matched = _rows(model, parts, once[needed]), matched[needed]
    again = history.rolled_back(start)
    for update in range(start.update + 1, history.current.update + 1):
        again = again.after(model.promise, rows.take(matched == update))
    if start is not history.current and not _alike(again.current, history.current):
        model = model.following(history := again)
    if (new := matched == NEW).any():
        ledger = history.ledger.with_update(outcomes.take(needed[new]))
        model = model.following(replace(history, ledger=ledger)).after(rows.take(new))
    return model


def _outcomes(model: Model, parts: Sequence[Observed]) -> tuple[Outcomes, np.ndarray]:
    """Each outcome once, and its position among the rows of all parts. Of one ID's rows, the last counts."""
    found, keys = [], []
    for part in parts:
        require_columns(part.table.names, model.roles.row_id)
        if any(part.table.column(name).missing.any() for name in model.roles.row_id):
            raise CoverfitError(
                f"Some rows have no {listed(model.roles.row_id)}, the {setting('row_id')} of this model. "
                "Give each outcome one."
            )
        times = model.encoder.times(part.table, str(model.roles.time)).floats()
        features = hashed(
            column_bits(part.table.column(column.name).as_kind(column.kind))
            for column in model.encoder.fitted
            if column.name != model.roles.time and column.kind != "empty"
        )
        features = np.broadcast_to(features, times.shape)
        ids = name_marks(part.table, model.roles.row_id) if model.roles.row_id else None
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
                f"are left out, since a later row has their {listed(model.roles.row_id)} with another "
                f"time or label. If they are others, fit with a {setting('row_id')} that tells them apart.",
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


def _rows(model: Model, parts: Sequence[Observed], positions: np.ndarray) -> Rows:
    """The rows at these ascending positions."""
    starts = np.cumsum([0, *map(len, parts)])
    chosen = [
        part[positions[(positions >= start) & (positions < start + len(part))] - start]
        for part, start in zip(parts, starts, strict=False)
    ]
    return Rows.joined([part.outcomes(model) for part in chosen if len(part)])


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


def observed_batches(model: Model, batches: Iterable[Any]) -> Iterator[Observed]:
    """Each of a user's batches that has any weight."""
    for given in batches:
        batch = Observed.for_model(model, given)
        if model.promise.weighted and batch.weights is None:
            warnings.warn(
                "The promise is about weight, but these rows have no weights and so count equally. "
                f"Give them with {setting('sample_weight')}.",
                CoverfitWarning,
                stacklevel=5,
            )
        if len(batch):
            yield batch
