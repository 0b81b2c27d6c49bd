"""From splits to a model and its certificate: learn, calibrate and recount."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError, InfeasibleError
from coverfit.evaluation.clustering import clustering_by_length
from coverfit.fitting.cut_labels import too_much_cut
from coverfit.fitting.gaps import Held, gaps_of
from coverfit.fitting.scoring import loss_in_own_units
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import Source, Split, in_first_process
from coverfit.learners.task import Progress, Task, scaled_loss
from coverfit.model.encoding import Encoder
from coverfit.model.formulas.scalers import LabelScale
from coverfit.model.graph import Graph
from coverfit.model.groups import Groups
from coverfit.model.history import History, Ledger
from coverfit.model.model import Model, Predictor
from coverfit.model.table import Table
from coverfit.nn.losses import Loss
from coverfit.promise.bounds import covers, finish
from coverfit.promise.calibration import Calibration, calibrate
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.certificate import Certificate, certify
from coverfit.promise.order import Reduce
from coverfit.promise.promise import NO_LIMITS, Promise
from coverfit.promise.rows import Rows, mapped
from coverfit.promise.tracking import Tracker


@dataclass(frozen=True)
class Counting:
    """How a model's rows are split and counted."""

    promise: Promise
    splits: list[Split]
    groups: Groups
    heaviest: list[np.ndarray]
    progress: Progress
    shares: tuple[float, ...] = ()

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
        counting = cls(settings.promise_for(lowest, weighted=weighted), splits, groups, heaviest, progress)
        try:
            return counting._with_shares()
        except InfeasibleError:
            if not settings.automatic_limits:
                raise
        return replace(counting, promise=replace(counting.promise, limits=NO_LIMITS))._with_shares()

    def fitted(self, settings: Settings, given: Source, encoder: Encoder) -> tuple[Model, Certificate, Held]:
        predictors = []
        for done, (fitted, counted) in enumerate(self.splits):
            task, loss = _task(settings, self.promise, self.shares, fitted, partial(self._report, done))
            predictors.append(fitted.learn(settings, task, encoder, self.groups, counted.sample.table))
        held = [
            (predictor, split.counted.sample)
            for predictor, split in zip(predictors, self.splits, strict=True)
        ]
        self.progress("Counting", 0)
        with self.rows("Counting", [predictor.raw for predictor in predictors], raw=True) as rows:
            calibration = self.calibration(
                rows, loss=loss.on_arrays, epsilon=predictors[0].precision(held[0][1].table)
            )
            history = None
            if settings.time is not None and self.promise.holds_on == "new":
                history = _history(
                    calibration, next(iter(rows)), encoder.times(held[0][1].table, settings.time).floats()
                )
        models = [
            Model(
                self.promise,
                self.shares,
                predictor,
                self.groups,
                calibration.offsets,
                task.scale.spread,
                settings.listed_shares,
                settings.time,
                history,
            )
            for predictor in predictors
        ]
        model = models[0]
        if self.promise.holds_on == "new":
            model = replace(
                model,
                gaps=in_first_process(lambda: gaps_of(self.promise, held, given.sample.table))
                if model.predictor.own is None
                else gaps_of(self.promise, held, given.sample.table),
            )
        censored = sum(split.counted.survey.censored for split in self.splits)
        with self.rows(
            "Recounting",
            [predictor.raw for predictor in predictors] if censored else [each.bounds for each in models],
            raw=bool(censored),
        ) as rows:
            if censored:  # the completed labels depend on the raw bounds
                rows = mapped(
                    lambda each: each._replace(
                        bounds=finish(self.promise, each.bounds, model.offsets.of_rows(each.groups))
                    ),
                    rows,
                )
            certificate = replace(
                certify(calibration, rows, self.groups.names, reduce=self._reduce), censored=censored
            )
        if len(predictors) == 1:
            return model, certificate, held
        if isinstance(settings.learner, str):
            predictor = Predictor(
                encoder,
                Graph.mean([each.graph for each in predictors], encoder.transform(held[0][1].table[:1])),
            )
        else:  # a model file can be given back only one of a user's own
            task = _task(settings, self.promise, self.shares, given, self.progress)[0]
            predictor = given.learn(settings, task, encoder, self.groups, held[0][1].table)
        return replace(model, predictor=predictor), replace(certificate, folds=len(predictors)), held

    @property
    def _reduce(self) -> Reduce:
        return self.splits[0].counted.reduce

    def _with_shares(self) -> Counting:
        with self.rows(
            "Checking",
            [lambda table: np.zeros((len(table), *self.promise.shape))] * len(self.splits),
            raw=False,
        ) as rows:
            return replace(self, shares=self.calibration(rows).targets.shares)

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


def _history(calibration: Calibration, rows: Rows, times: np.ndarray) -> History:
    """From the calibration rows in time order, with their raw bounds."""
    promise = calibration.targets.promise
    bounds = finish(promise, rows.bounds, calibration.offsets.of_rows(rows.groups))
    clustering = clustering_by_length(~covers(promise, bounds, rows.labels))
    return History(Tracker.start(calibration, rows), Ledger.start(float(times.max())), clustering)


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
