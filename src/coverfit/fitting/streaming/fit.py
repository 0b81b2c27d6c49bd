"""Fit a source of any size: survey, train, calibrate and recount, each in a pass of bounded memory."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.fitting.model import Model, loss_in_own_units
from coverfit.fitting.observed import Observed, Table
from coverfit.fitting.predictor import Predictor
from coverfit.fitting.settings import Settings
from coverfit.fitting.split import calibration_size
from coverfit.fitting.streaming.checkpoint import Checkpoint
from coverfit.fitting.streaming.source import Source
from coverfit.fitting.streaming.spill import RowSpill
from coverfit.fitting.streaming.survey import Survey, groups_of
from coverfit.fitting.streaming.training import train_streaming
from coverfit.learners.direct import MOST_STOPPING_ROWS, STOPPING_SHARE
from coverfit.learners.plain_network import PlainNetworkShape
from coverfit.learners.scaling import LabelScale
from coverfit.learners.task import Progress, Sample, Task
from coverfit.nn import team
from coverfit.promise.calibration import calibrate
from coverfit.promise.certificate import Certificate, certify
from coverfit.promise.ranks import risk_per_count, rows_needed
from coverfit.tables.encoding import Encoder


def fit_streaming(
    settings: Settings, source: Source, held_out: Source | None, checkpoint: Checkpoint, progress: Progress
) -> tuple[Model, Certificate]:
    """Every process of a group calls this, and gets the same model.

    Rows split by their draws: the lowest calibrate, and the highest choose the best iterate.
    """
    if settings.time or settings.solver == "alternating" or settings.learner not in ("auto", "network"):
        raise CoverfitError(
            "Only the network streams or trains in several processes, with the implicit solver and in random "
            "order. Use learner='network', and leave out --time and solver='alternating'."
        )
    seed, by = settings.seed, settings.promise.by
    progress("Surveying", 0)
    surveys = [Survey.of(each, by, seed) for each in (source, held_out) if each is not None]
    survey = surveys[0]
    if survey.rows < source.rows:
        checkpoint.tell(
            f"Left out {source.rows - survey.rows:,} rows without a target or with a weight of 0."
        )
    settings.check_rows_given(weights=survey.sample.weights is not None, calibration=held_out is not None)
    if survey.sample.weights is not None:
        settings.promise.check_weights(equal=survey.even_weights)
    promise = settings.promise_for(
        min(each.lowest_label for each in surveys), weighted=not surveys[-1].even_weights
    )
    shares, groups = promise.shares_among(survey.rows), groups_of(surveys, by)
    sizes = [len(names) for names in groups.names]
    forecasts = promise.holds_on == "new"
    low = _calibration_share(settings, survey) if forecasts and held_out is None else 0.0
    sample, draws = survey.sample[np.flatnonzero(survey.draws >= low)], survey.draws[survey.draws >= low]
    if len(sample) < 2:
        raise TooFewRowsError("Too few rows are left to fit. Give more rows, or fit them in one process.")
    stopping_rows = max(min(int(STOPPING_SHARE * len(sample)), MOST_STOPPING_ROWS), 1)
    high = float(np.sort(draws)[-stopping_rows]) if forecasts else 1.0

    encoder, scale = Encoder.fit(sample.table.frame), LabelScale.fit(sample.labels, promise.logarithmic)
    loss = loss_in_own_units(settings.loss, promise.side, shares, scale.spread, sample.labels)
    scaled_loss = scale.loss(loss, promise, shares, sample.labels)
    task = Task(promise, shares, scaled_loss, seed, settings.device_for(source.rows), progress)
    unit = None if survey.even_weights or sample.weights is None else sample.weights.mean()

    def encoded(batch: Observed) -> Sample:
        frame, weights = batch.table.frame, None if unit is None else batch.weights / unit
        return Sample(encoder.transform(frame), scale.scaled(batch.labels), groups.codes(frame), weights)

    def reported(stage: str, batches: Iterable[Observed], share: float) -> Iterator[Observed]:
        done = 0
        for batch in batches:
            yield batch
            done += len(batch)
            progress(stage, min(done * team.size() / (share * survey.rows), 1))

    @contextmanager
    def counted_rows(stage: str, bounds_of: Callable[[Table], np.ndarray]) -> Iterator[RowSpill]:
        with RowSpill(checkpoint.path.parent) as spill:
            for batch in reported(stage, (held_out or source).between(0, low or 1, seed), low or 1):
                codes = groups.codes(batch.table.frame)
                spill.append(
                    bounds=bounds_of(batch.table), labels=batch.labels, groups=codes, weights=batch.weights
                )
            yield spill

    if forecasts or not settings.automatic_limits:
        # Too few rows and impossible limits show without a model, and so before any training.
        with counted_rows("Checking", lambda table: np.zeros((len(table), *promise.shape))) as rows:
            calibrate(promise, rows, sizes, reduce=team.reducer())

    shape = PlainNetworkShape.untrained(encoder.transform(sample.table.frame), task)
    judged = encoded(sample[np.flatnonzero(draws >= high) if forecasts else _spread_out(len(sample))])
    identity = (
        promise,
        settings.loss,
        seed,
        low,
        team.size(),
        survey.rows,
        survey.label_sum,
        unit,
        encoder,
        scale,
    )
    fingerprint = hashlib.sha256(repr(identity).encode() + judged.features.numbers.tobytes()).hexdigest()
    samples = map(encoded, reported("Shuffling", source.between(low, high, seed), high - low))
    train_streaming(shape, samples, judged, sizes, task, checkpoint, fingerprint)

    predictor = Predictor(encoder, scale, shape)
    with counted_rows("Counting", predictor.raw) as rows:
        calibration = calibrate(promise, rows, sizes, loss=loss.on_arrays, reduce=team.reducer())
    model = Model(promise, shares, predictor, groups, calibration.offsets)
    with counted_rows("Recounting", model.bounds) as rows:
        return model, certify(calibration, rows, groups.names, reduce=team.reducer())


def _calibration_share(settings: Settings, survey: Survey) -> float:
    promise, sizes = settings.promise, survey.group_sizes
    needed = rows_needed(promise, risk_per_count(promise, [size // 2 for size in sizes]))
    # Rows are drawn one by one, so their number varies: aim well above the least.
    return calibration_size(settings, survey.rows, needed, sizes, wanted=3 * needed) / survey.rows


def _spread_out(rows: int) -> slice:
    return slice(None, None, -(-rows // MOST_STOPPING_ROWS))
