"""From splits to a model and its certificate: learn, calibrate and recount."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from coverfit.adjustments.correction import Correction
from coverfit.adjustments.history import History
from coverfit.errors import CoverfitError, InfeasibleError, TooFewRowsError
from coverfit.fitting.cut_labels import too_much_cut
from coverfit.fitting.gaps import Held, gaps_of
from coverfit.fitting.label_shape import knee_for, off_the_limit, spares_resting_rows
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import InMemory, Source, Split, in_first_process
from coverfit.fitting.timing import independent_stretches, replayed, started, trend_of, without_trend
from coverfit.graphs.formulas.scalers import LabelScale
from coverfit.graphs.graph import Graph
from coverfit.learners.task import Progress, Task, scaled_loss
from coverfit.model.model import Model, Predictor
from coverfit.nn.losses import Loss
from coverfit.outcomes.scoring import loss_in_own_units
from coverfit.promise.bounds import Offsets, finish, to_raw
from coverfit.promise.calibration import Calibration, calibrate
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.certificate import Certificate, certify
from coverfit.promise.order import Reduce
from coverfit.promise.promise import NO_LIMITS, Promise
from coverfit.promise.ranks import risk_per_count, rows_needed
from coverfit.promise.rows import Rows, mapped
from coverfit.tables.dates import DAY
from coverfit.tables.encoding import Encoder
from coverfit.tables.groups import Groups
from coverfit.tables.table import Table
from coverfit.wording import setting


@dataclass(frozen=True)
class Counting:
    """How a model's rows are split and counted."""

    promise: Promise
    splits: list[Split]
    groups: Groups
    heaviest: list[np.ndarray]
    progress: Progress
    shares: tuple[float, ...] = ()
    censored: int = 0  # how many of the counted labels are cut short

    @classmethod
    def checked(
        cls,
        settings: Settings,
        given: Source,
        splits: list[Split],
        groups: Groups,
        heaviest: list[np.ndarray],
        progress: Progress,
    ) -> Counting:
        """Whatever makes the count impossible shows already without a model, and so before any training."""
        # A limit that the counted labels helped to choose would flatter their count.
        lowest = min(split.fitted.survey.lowest_label for split in splits)
        weighted = given.survey.uneven or splits[0].counted.survey.uneven
        knee = in_first_process(lambda: knee_for(settings, splits[0].fitted.sample))
        promise = replace(settings.promise_for(lowest, weighted=weighted), knee=knee)
        counting = cls(promise, splits, groups, heaviest, progress)
        try:
            return counting._with_shares()
        except InfeasibleError:
            if not settings.automatic_limits:
                raise
        return replace(counting, promise=replace(counting.promise, limits=NO_LIMITS))._with_shares()

    def fitted(self, settings: Settings, given: Source, encoder: Encoder) -> tuple[Model, Certificate, Held]:
        """Also returns the counted rows, each with a predictor that has not learned from them."""
        learned = [
            self._learn(settings, split, encoder, partial(self._report, done))
            for done, split in enumerate(self.splits)
        ]
        predictors, (_, loss, spread) = [each[0] for each in learned], learned[0]
        held = [
            (predictor, split.counted.sample)
            for predictor, split in zip(predictors, self.splits, strict=True)
        ]
        forecasts, first_rows = self.promise.holds_on == "new", held[0][1].table
        options = {"loss": loss.on_arrays, "epsilon": predictors[0].precision(first_rows)}
        model = Model(
            self.promise,
            self.shares,
            predictors[0],
            self.groups,
            Offsets(()),
            spread,
            settings.listed_shares,
            settings.time,
        )
        censored, history = self.censored, None
        self.progress("Counting", 0)
        with self.rows("Counting", [predictor.raw for predictor in predictors], raw=True) as rows:
            if settings.time is not None and forecasts:
                calibration, history, rows = self._in_time(settings, model, next(iter(rows)), options)
            else:
                calibration = self.calibration(rows, **options)
                if spares_resting_rows(settings, self.promise):
                    with suppress(TooFewRowsError):
                        moving = self.calibration(mapped(partial(off_the_limit, self.promise, spread), rows))
                        offsets = calibration.offsets.at_least(moving.offsets)
                        calibration = calibration._replace(offsets=offsets)
            model = replace(model, offsets=calibration.offsets, history=history)
            # Completed labels and corrected bounds exist only here. Any other rows are predicted again.
            if censored or history is not None:
                certificate = self._certify(
                    calibration,
                    mapped(
                        lambda each: each._replace(
                            bounds=finish(self.promise, each.bounds, model.offsets.of_rows(each.groups))
                        ),
                        rows,
                    ),
                )
        if not censored and history is None:
            with self.rows(
                "Recounting", [replace(model, predictor=each).bounds for each in predictors], raw=False
            ) as rows:
                certificate = self._certify(calibration, rows)
        if forecasts:
            gaps = partial(gaps_of, self.promise, held, given.sample.table)
            model = replace(model, gaps=in_first_process(gaps))
        if len(predictors) > 1 and not any(each.own for each in predictors):
            graph = Graph.mean([each.graph for each in predictors], encoder.transform(first_rows[:1]))
            model = replace(model, predictor=Predictor(encoder, graph))
        elif len(predictors) > 1:  # a model file can be given back only one of a user's own
            model = replace(
                model, predictor=self._learn(settings, Split(given, given), encoder, self.progress)[0]
            )
        return (
            model,
            replace(certificate, censored=censored, folds=len(predictors) if predictors[1:] else 0),
            held,
        )

    def _learn(
        self, settings: Settings, split: Split, encoder: Encoder, progress: Progress
    ) -> tuple[Predictor, Loss, float]:
        return learned(settings, self.promise, self.shares, split, encoder, self.groups, progress)

    def _in_time(
        self, settings: Settings, model: Model, rows: Rows, options: dict[str, Any]
    ) -> tuple[Calibration, History, list[Rows]]:
        """Count the latest rows with the bounds that updates would have given them, and start from there."""
        fitted, counted = (source.sample for source in self.splits[0])
        column, times = model.encoder.times(counted.table, str(settings.time)), model.clock(counted.table)
        day = DAY / 1e6 if column.kind == "date" else 0.0
        days, correction, plain = times // day if day else times, None, rows
        if (
            self.promise.confidence is not None
            and (stretches := independent_stretches(self.promise, rows, days)) is not None
        ):
            rows = rows._replace(subjects=stretches)
            if (count := len(np.unique(stretches))) < (
                needed := rows_needed(self.promise, risk_per_count(self.promise))
            ):
                raise TooFewRowsError(
                    f"Errors that are close in time are alike, so the latest rows count as only {count:,} "
                    f"independent stretches, and {setting('confidence')} needs {needed:,}. Leave it out and "
                    f"follow the outcomes with update, or raise {setting('calibration_size')}."
                )
        calibration = self.calibration([rows], **options)
        span = float(np.ptp(times)) or float(np.ptp(np.r_[times, model.clock(fitted.table)])) / 4
        if self.promise.confidence is None and span and len(fitted) > 2:
            some = fitted[:: len(fitted) // 5000 + 1]
            known = Rows(model.predictor.raw(some.table), to_raw(self.promise, some.labels))
            own = [decision.own for decision in calibration.decisions[0][1:]]
            correction = Correction.start(
                known, own, span, float(times.min()), keeps_order=bool(settings.monotone)
            )
            correction, rows = replayed(
                self.promise, correction, rows, times, day if span > 10 * day else 0.0
            )
            calibration = self.calibration([rows], **options)
        history = started(calibration, correction, rows, plain, column.floats(), days)
        last = max(
            history.ledger.closed, float(model.encoder.times(fitted.table, column.name).floats().max())
        )
        return calibration, replace(history, ledger=replace(history.ledger, closed=last)), [rows]

    def _certify(self, calibration: Calibration, rows: Iterable[Rows]) -> Certificate:
        return certify(calibration, rows, self.groups.names, reduce=self._reduce)

    @property
    def _reduce(self) -> Reduce:
        return self.splits[0].counted.reduce

    def _with_shares(self) -> Counting:
        with self.rows(
            "Checking",
            [lambda table: np.zeros((len(table), *self.promise.shape))] * len(self.splits),
            raw=False,
        ) as rows:
            cut = sum(np.count_nonzero(each.censored) for each in rows if each.censored is not None)
            censored = int(self._reduce(np.array([float(cut)]), "sum")[0])
            return replace(self, shares=self.calibration(rows).targets.shares, censored=censored)

    def calibration(self, rows: Iterable[Rows], **options: Any) -> Calibration:
        return calibrate(
            self.promise, rows, self.groups.sizes, heaviest=self.heaviest, reduce=self._reduce, **options
        )

    @contextmanager
    def rows(
        self, stage: str, bounds_of: Sequence[Callable[[Table], np.ndarray]], *, raw: bool
    ) -> Iterator[Iterable[Rows]]:
        """The counted rows of every split. With `raw` bounds, labels that are cut short come completed."""
        with ExitStack() as stack:
            parts = [
                stack.enter_context(split.counted.rows(stage, each, self.groups))
                for split, each in zip(self.splits, bounds_of, strict=True)
            ]
            rows = parts[0] if len(parts) == 1 else [Rows.joined(list(chain(*parts)))]
            yield mapped(self._completed, rows) if raw else rows

    def _completed(self, rows: Rows) -> Rows:
        whole, guessed = with_whole_labels(self.promise, rows, raw=True)
        shown = 1 - float(np.average(guessed, weights=rows.weights)) if len(guessed) else 1.0
        if self.promise.side != "lower" and shown < self.shares[-1]:
            raise too_much_cut(replace(self.promise, shares=self.shares), shown)
        return whole

    def _report(self, split: int, stage: str, done: float) -> None:
        self.progress(stage if len(self.splits) == 1 else f"{stage}, {split + 1} of {len(self.splits)}", done)


def learned(
    settings: Settings,
    promise: Promise,
    shares: tuple[float, ...],
    split: Split,
    encoder: Encoder,
    groups: Groups,
    progress: Progress,
) -> tuple[Predictor, Loss, float]:
    """Also returns the loss in the label's own units, and the labels' spread."""
    fitted, trend = split.fitted, None
    # A user's own loss may depend on the label's level, and their own learner may model the trend.
    plain = isinstance(settings.learner, str) and isinstance(settings.loss, str)
    if settings.time is not None and promise.holds_on == "new" and plain:
        trend = trend_of(fitted.sample, encoder, settings.time, promise)
    if trend is not None:
        fitted = InMemory(
            without_trend(fitted.sample, encoder, trend, promise), fitted.survey, fitted.subjects
        )
    task, loss = _task(settings, promise, shares, fitted, progress)
    predictor = fitted.learn(settings, task, encoder, groups, split.counted.sample.table)
    return replace(predictor, trend=trend), loss, task.scale.label_spread


def _task(
    settings: Settings, promise: Promise, shares: tuple[float, ...], fitted: Source, progress: Progress
) -> tuple[Task, Loss]:
    """Also returns the loss in the label's own units."""
    labels = fitted.sample.labels
    scale = LabelScale.fit(labels, promise.logarithmic, promise.knee)
    loss = loss_in_own_units(settings.loss, promise.side, shares, scale.label_spread, labels)
    if fitted.survey.uneven and not loss.rowwise:
        raise CoverfitError(
            f"The loss {loss.name} gives no value per row, so it cannot be weighted. Make it do so."
        )
    device = settings.device_for(fitted.survey.rows)
    scaled = scaled_loss(scale, loss, promise, shares, labels)
    return Task(promise, shares, scaled, scale, settings.seed, device, progress, settings.solver), loss
