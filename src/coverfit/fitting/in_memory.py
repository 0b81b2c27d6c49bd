"""Fit a table that is in memory: split, learn, calibrate."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from coverfit.errors import CoverfitError
from coverfit.fitting.history import History
from coverfit.fitting.ledger import times_of
from coverfit.fitting.model import Model, loss_in_own_units
from coverfit.fitting.observed import Observed
from coverfit.fitting.predictor import Predictor
from coverfit.fitting.regressor import fit_base
from coverfit.fitting.settings import Settings
from coverfit.fitting.split import calibration_rows
from coverfit.learners.choose import fit_shape
from coverfit.learners.scaling import LabelScale
from coverfit.learners.task import Progress, Sample, Task
from coverfit.promise.calibration import Calibration, calibrate
from coverfit.promise.rows import Rows
from coverfit.tables.columns import as_text, require_columns
from coverfit.tables.encoding import Encoder, time_values
from coverfit.tables.groups import Groups


class Fit(NamedTuple):
    model: Model
    calibration: Calibration
    counted: Observed  # the rows that the promise was counted on


def fit_in_memory(settings: Settings, given: Observed, held_out: Observed | None, progress: Progress) -> Fit:
    settings.check_rows_given(weights=given.weights is not None, calibration=held_out is not None)
    if held_out is not None and _uneven(given.weights) and held_out.weights is None:
        raise CoverfitError(
            "Weighted rows need weighted calibration rows: calibration=(X, y, sample_weight)."
        )
    parts = [given] if held_out is None else [given, held_out]
    promise = settings.promise_for(
        min(float(part.labels.min()) for part in parts), weighted=_uneven(parts[-1].weights)
    )
    groups = _groups(parts, promise.by)
    fitted, counted = _split(settings, given, held_out, groups)
    sizes = [len(names) for names in groups.names]
    rows = Rows(
        np.zeros((len(counted), *promise.shape)),
        counted.labels,
        groups.codes(counted.table.frame),
        counted.weights,
    )
    # Whatever makes the count impossible shows already without a model, and so before any training.
    shares = calibrate(promise, [rows], sizes).targets.shares

    scale = LabelScale.fit(fitted.labels, promise.logarithmic)
    loss = loss_in_own_units(settings.loss, promise.side, shares, scale.spread, fitted.labels)
    if _uneven(fitted.weights) and not loss.rowwise:
        raise CoverfitError(
            f"The loss {loss.name} gives no value per row, so it cannot be weighted. Make it do so."
        )
    task = Task(
        promise=promise,
        shares=shares,
        loss=scale.loss(loss, promise, shares, fitted.labels),
        seed=settings.seed,
        device=settings.device_for(len(fitted)),
        progress=progress,
        solver=settings.solver,
    )
    predictor = _learn(settings, fitted, counted, groups, scale, task)

    progress("Counting", 0)
    rows = rows._replace(bounds=predictor.raw(counted.table))
    calibration = calibrate(
        promise, [rows], sizes, loss=loss.on_arrays, epsilon=predictor.precision(counted.table)
    )
    history = None
    if settings.time is not None and promise.holds_on == "new":
        times = times_of(predictor.encoder, counted.table.frame, settings.time)
        history = History.start(calibration, rows, times)
    return Fit(Model(promise, shares, predictor, groups, calibration.offsets, history), calibration, counted)


def _groups(parts: list[Observed], by: tuple[str, ...]) -> Groups:
    frames = [part.table.frame for part in parts]
    for frame in frames:
        require_columns(frame.columns, by)
    names = [frame.select(as_text(frame[column]) for column in by) for frame in frames]
    return Groups.fit(names[0].vstack(names[1]) if names[1:] else names[0], by)


def _split(
    settings: Settings, given: Observed, held_out: Observed | None, groups: Groups
) -> tuple[Observed, Observed]:
    """The rows to fit, in time order if there is one, and the rows to count."""
    times = None if settings.time is None else time_values(given.table.frame, settings.time)
    if times is not None:
        order = np.argsort(times, kind="stable")
        given, times = given[order], times[order]
    if settings.promise.holds_on == "training":
        return given, given
    if held_out is None:
        if given.weights is not None:
            settings.promise.check_weights(equal=not _uneven(given.weights))
        chosen = calibration_rows(settings, groups.codes(given.table.frame), given.weights, times)
        return given[np.flatnonzero(~chosen)], given[np.flatnonzero(chosen)]
    require_columns(held_out.table.frame.columns, given.table.frame.columns, "The calibration data")
    _check_apart(given, held_out)
    if times is not None and time_values(held_out.table.frame, str(settings.time)).min() < times[-1]:
        raise CoverfitError(
            f"Some calibration rows are earlier by {settings.time!r} than fitted rows, so the model would "
            "know their future. Give the latest rows for calibration."
        )
    return given, held_out


def _check_apart(given: Observed, held_out: Observed) -> None:
    """Refuse calibration rows that repeat fitted ones far more often than those repeat each other."""
    columns = given.table.frame.columns
    fitted, held = (
        pl.DataFrame(
            [part.table.frame.select(columns).hash_rows(), pl.Series("label", part.labels)]
        ).hash_rows()
        for part in (given, held_out)
    )
    repeated = held.is_in(fitted.implode()).to_numpy()
    if repeated.sum() > 3 and repeated.mean() > 2 * fitted.is_duplicated().to_numpy().mean() + 0.1:
        raise CoverfitError(
            f"{repeated.sum():,} of the {len(held):,} calibration rows are among the rows to fit, so their "
            "count would say nothing about new rows. Split the rows into two parts."
        )


def _learn(
    settings: Settings, fitted: Observed, counted: Observed, groups: Groups, scale: LabelScale, task: Task
) -> Predictor:
    frame = fitted.table.frame
    encoder = Encoder.fit(frame, settings.time)
    weights = fitted.weights
    sample = Sample(
        features=encoder.transform(frame),
        labels=scale.scaled(fitted.labels),
        groups=groups.codes(frame),
        weights=weights / weights.mean() if weights is not None and _uneven(weights) else None,
        times=None
        if settings.time is None
        else np.unique(time_values(frame, settings.time), return_inverse=True)[1],
    )
    if not settings.builds_on_regressor:
        return Predictor(encoder, scale, fit_shape(settings.learner, sample, task))
    base, rows, guesses = fit_base(
        settings.learner, replace(fitted, weights=sample.weights), sample, task, counted.table
    )
    return Predictor(encoder, scale, fit_shape("auto", sample[rows], task, scale.guess(guesses)), base)


def _uneven(weights: np.ndarray | None) -> bool:
    return weights is not None and bool(weights.min() < weights.max())
