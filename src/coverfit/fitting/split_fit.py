"""`learn`, then `count`, on rows that are split once or into folds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from coverfit.adjustments.adjustment import Room
from coverfit.fitting.counting import Counter, Fit
from coverfit.fitting.counting_in_time import count_in_time
from coverfit.fitting.gaps import gaps_of
from coverfit.fitting.learning import Learner
from coverfit.fitting.novelty import Blocks, blocks_of, unfamiliar_of
from coverfit.fitting.rooms import Held
from coverfit.fitting.sources import Source, Split, in_first_process
from coverfit.fitting.timing import later_of
from coverfit.graphs.graph import Graph
from coverfit.learners.task import Progress
from coverfit.model.model import Model
from coverfit.model.predictor import Predictor
from coverfit.nn import processes
from coverfit.threads import meanwhile


@dataclass(frozen=True)
class SplitFit:
    learner: Learner
    counter: Counter
    given: Source  # all rows but those that the user gave for calibration
    splits: Sequence[Split]
    progress: Progress

    def fit(self) -> Fit:
        settings, splits = self.learner.settings, self.splits
        for_new_rows, learning = settings.promise.holds_on == "new", settings.learning
        seeks = for_new_rows and processes.rank() == 0
        idle_cores = learning.device_for(self.given.survey.rows).type == "cuda"
        with meanwhile(self._blocks, seeks and idle_cores) as found:
            models = [
                self.learner.learn(split.fitted, partial(self._report, fold), split.counted.sample.table)
                for fold, split in enumerate(splits, 1)
            ]
            self.progress("Counting", 0)
            blocks = found() if seeks else []
        if not all(model.predictor.rungs for model in models):  # a fold whose labels are all equal has none
            models = [replace(model, predictor=model.predictor.without_rungs()) for model in models]
        rooms = (
            in_first_process(partial(self._rooms, models, blocks))
            if for_new_rows
            else [()] * (len(models) + 1)
        )
        models = [model.adjusted(*each) for model, each in zip(models, rooms, strict=False)]
        if for_new_rows and settings.time is not None:
            fit = count_in_time(self.counter, models[0], splits[0].fitted.sample, learning)
        else:
            fit = self.counter.count(models, learning.loss)
        model = fit.model.adjusted(*rooms[-1]) if models[1:] else fit.model
        return fit._replace(model=replace(model, predictor=self._joined(models)))

    def _rooms(self, models: Sequence[Model], blocks: list[Blocks]) -> list[tuple[Room | None, ...]]:
        """For each model, and last for their join. The count includes them, so nothing is paid twice."""
        settings, splits, given = self.learner.settings, self.splits, self.given
        held = Held([(model, split.counted.sample) for model, split in zip(models, splits, strict=True)])
        dated = splits[0].fitted if settings.time else given
        later = later_of(models[0], dated.sample, settings.learning.monotone, settings.seed)
        rooms = gaps_of(held, given.sample.table), later
        found = list(unfamiliar_of(held, blocks))
        return [(*rooms, *each) for each in zip(*found, strict=True)] or [rooms] * (len(models) + 1)

    def _blocks(self) -> list[Blocks]:
        """With a novelty for each model's rows, and under folds one more for all rows."""
        settings, splits, given = self.learner.settings, self.splits, self.given
        if settings.time is not None or settings.cluster:  # the counted rows already differ as new ones will
            return []
        source = given if splits[1:] else splits[0].fitted
        fitted, known = source.sample, [split.fitted.sample for split in splits]
        if source.subjects is not None and splits[0].fitted is not given:  # no copy was counted either
            fitted = fitted[np.unique(source.subjects, return_index=True)[1]]
        known += [given.sample] if splits[1:] else []
        encoder, fixed = self.learner.encoder, settings.learning.monotone
        return list(blocks_of(encoder, settings.promise.link, fitted, known, fixed, settings.seed))

    def _joined(self, models: Sequence[Model]) -> Predictor:
        """One predictor for all folds."""
        predictors, encoder = [model.predictor for model in models], self.learner.encoder
        if len(predictors) == 1:
            return predictors[0]
        if any(each.own for each in predictors):  # a model file can be given back only one of a user's own
            return self.learner.learn(self.given, self.progress).predictor
        like = encoder.transform(self.given.sample.table[:1])
        return replace(predictors[0], graph=Graph.mean([each.graph for each in predictors], like))

    def _report(self, fold: int, stage: str, done: float) -> None:
        self.progress(f"{stage}, {fold} of {len(self.splits)}" if self.splits[1:] else stage, done)
