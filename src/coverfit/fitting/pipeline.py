"""The one path of a fit: examine the rows, split, learn, calibrate, recount."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from coverfit.errors import CoverfitError
from coverfit.evaluation.clustering import clustering_by_length
from coverfit.fitting.progress import progress_bar
from coverfit.fitting.scoring import loss_in_own_units
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import InMemory, Source, Split
from coverfit.frames.observed import Observed
from coverfit.learners.task import Progress, Task, scaled_loss
from coverfit.model.formulas.scalers import LabelScale
from coverfit.model.groups import Groups
from coverfit.model.hashing import column_bits, hashed, number_bits
from coverfit.model.history import History, Ledger
from coverfit.model.model import SET_ASIDE, Model, Predictor
from coverfit.model.table import require_columns
from coverfit.nn import processes
from coverfit.nn.losses import Loss
from coverfit.promise.bounds import covers, finish
from coverfit.promise.calibration import Calibration, calibrate
from coverfit.promise.certificate import Certificate, certify
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows
from coverfit.promise.tracking import Tracker


class Fit(NamedTuple):
    model: Model
    certificate: Certificate
    split: Split


def fit_in_memory(settings: Settings, given: Observed, held_out: Observed | None = None) -> Fit:
    with processes.apart(), progress_bar(settings.verbose) as progress:
        calibration = None if held_out is None else InMemory.of(held_out, settings)
        return fit_rows(settings, InMemory.of(given, settings), calibration, progress)


def fit_rows(settings: Settings, given: Source, held_out: Source | None, progress: Progress) -> Fit:
    """`held_out` holds the calibration rows, if the user gave them. Every process of a group calls this."""
    _examine(settings, given, held_out)
    survey = given.survey if held_out is None else given.survey + held_out.survey
    promise = settings.promise_for(survey.lowest_label, weighted=(held_out or given).survey.uneven)
    groups = Groups.of(survey.groups)
    if held_out is not None or promise.holds_on == "training":
        split = Split(given, held_out or given)
    else:
        split = given.split(settings, groups)

    # Whatever makes the count impossible shows already without a model, and so before any training.
    with split.counted.rows("Checking", lambda table: np.zeros((len(table), *promise.shape)), groups) as rows:
        shares = calibrate(promise, rows, groups.sizes, reduce=processes.reducer()).targets.shares

    with _training_mode():
        task, loss = _task(settings, promise, shares, split.fitted, progress)
        predictor = split.fitted.learn(settings, task, groups, split.counted.sample.table)
        model, calibration = _calibrated(settings, task, loss, predictor, groups, split.counted)
        with split.counted.rows("Recounting", model.bounds, groups) as rows:
            findings = [SET_ASIDE] if predictor.own is not None and not predictor.graph.reads_own else []
            certificate = certify(
                calibration,
                rows,
                groups.names,
                time=settings.time,
                findings=findings,
                reduce=processes.reducer(),
            )
    return Fit(replace(model, target=given.sample.target, named=given.sample.named), certificate, split)


def _calibrated(
    settings: Settings, task: Task, loss: Loss, predictor: Predictor, groups: Groups, counted: Source
) -> tuple[Model, Calibration]:
    task.progress("Counting", 0)
    sample, history = counted.sample, None
    epsilon = predictor.precision(sample.table)
    with counted.rows("Counting", predictor.raw, groups) as rows:
        calibration = calibrate(
            task.promise, rows, groups.sizes, loss=loss.on_arrays, epsilon=epsilon, reduce=processes.reducer()
        )
        if settings.time is not None and task.promise.holds_on == "new":
            history = _history(
                calibration, next(iter(rows)), predictor.encoder.times(sample.table, settings.time).floats()
            )
    model = Model(
        task.promise,
        task.shares,
        predictor,
        groups,
        calibration.offsets,
        label_spread=task.scale.spread,
        listed_shares=settings.listed_shares,
        time=settings.time,
        history=history,
    )
    return model, calibration


def _examine(settings: Settings, given: Source, held_out: Source | None) -> None:
    """Refuse rows that cannot give the promise."""
    settings.check_rows_given(weights=given.survey.has_weights, calibration=held_out is not None)
    if held_out is None:
        if given.survey.has_weights:
            settings.promise.check_weights(equal=not given.survey.uneven)
        return
    if given.survey.uneven and not held_out.survey.has_weights:
        raise CoverfitError(
            "Weighted rows need weighted calibration rows: calibration=(X, y, sample_weight)."
        )
    require_columns(held_out.sample.table.names, given.sample.table.names, "The calibration data")
    _check_apart(given, held_out)
    fitted_times, held_times = settings.times(given.sample.table), settings.times(held_out.sample.table)
    if fitted_times is not None and held_times is not None and held_times.min() < fitted_times.max():
        raise CoverfitError(
            f"Some calibration rows are earlier by {settings.time!r} than fitted rows, so the model would "
            "know their future. Give the latest rows for calibration."
        )


def _check_apart(given: Source, held_out: Source) -> None:
    """Refuse calibration rows that repeat fitted ones far more often than those repeat each other."""
    kinds = {
        name: column.kind for name, column in given.sample.table.columns.items() if column.kind != "empty"
    }

    def marks(batch: Observed) -> np.ndarray:
        columns = (column_bits(batch.table.column(name).as_kind(kind)) for name, kind in kinds.items())
        return hashed(chain(columns, [number_bits(batch.labels)]))

    fitted, held = marks(given.sample), marks(held_out.sample)
    sought = np.union1d(fitted, held)
    occurrences = np.zeros(len(sought))
    for found in map(marks, given.batches()):
        np.add.at(occurrences, np.searchsorted(sought, found[np.isin(found, sought)]), 1)
    occurrences = processes.reducer()(occurrences, "sum")
    repeated, doubled = (
        occurrences[np.searchsorted(sought, held)] > 0,
        occurrences[np.searchsorted(sought, fitted)] > 1,
    )
    if repeated.sum() > 3 and repeated.mean() > 2 * doubled.mean() + 0.1:
        raise CoverfitError(
            f"{repeated.sum():,} of the {len(held):,} calibration rows are among the rows to fit, so their "
            "count would say nothing about new rows. Split the rows into two parts."
        )


def _task(
    settings: Settings, promise: Promise, shares: tuple[float, ...], fitted: Source, progress: Progress
) -> tuple[Task, Loss]:
    """Also returns the loss in the label's own units."""
    labels = fitted.sample.labels
    scale = LabelScale.fit(labels, promise.logarithmic)
    loss = loss_in_own_units(settings.loss, promise.side, shares, scale.spread, labels)
    if fitted.survey.uneven and not loss.rowwise:
        raise CoverfitError(
            f"The loss {loss.name} gives no value per row, so it cannot be weighted. Make it do so."
        )
    device = settings.device_for(fitted.survey.rows)
    scaled = scaled_loss(scale, loss, promise, shares, labels)
    return Task(promise, shares, scaled, scale, settings.seed, device, progress, settings.solver), loss


def _history(calibration: Calibration, rows: Rows, times: np.ndarray) -> History:
    """From the calibration rows in time order, with their raw bounds."""
    promise = calibration.targets.promise
    bounds = finish(promise, rows.bounds, calibration.offsets.of_rows(rows.groups))
    clustering = clustering_by_length(~covers(promise, bounds, rows.labels))
    return History(Tracker.start(calibration, rows), Ledger.start(float(times.max())), clustering)


@contextmanager
def _training_mode() -> Iterator[None]:
    """Undo what a caller's own loop may have switched on."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
