"""`learn`, then `count`, on rows that are split once or into folds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from coverfit.adjustments.adjustment import Room
from coverfit.fitting.counting import Counter, Fit
from coverfit.fitting.counting_in_time import count_in_time
from coverfit.fitting.gaps import gaps_of
from coverfit.fitting.learning import Learner
from coverfit.fitting.sources import Source, Split, in_first_process
from coverfit.fitting.timing import later_of
from coverfit.graphs.graph import Graph
from coverfit.learners.task import Progress
from coverfit.model.model import Model
from coverfit.model.predictor import Predictor


@dataclass(frozen=True)
class SplitFit:
    learner: Learner
    counter: Counter
    given: Source  # all rows but those that the user gave for calibration
    splits: Sequence[Split]
    progress: Progress

    def fit(self) -> Fit:
        settings, splits = self.learner.settings, self.splits
        models = [
            self.learner.learn(split.fitted, partial(self._report, fold), split.counted.sample.table)
            for fold, split in enumerate(splits, 1)
        ]
        if not all(model.predictor.rungs for model in models):  # a fold whose labels are all equal has none
            models = [replace(model, predictor=model.predictor.without_rungs()) for model in models]
        self.progress("Counting", 0)
        for_new_rows, learning = settings.promise.holds_on == "new", settings.learning
        if for_new_rows:
            rooms = in_first_process(partial(self._rooms, models))
            models = [model.adjusted(*rooms) for model in models]
        if for_new_rows and settings.time is not None:
            fit = count_in_time(self.counter, models[0], splits[0].fitted.sample, learning)
        else:
            fit = self.counter.count(models, learning.loss)
        return fit._replace(model=replace(fit.model, predictor=self._joined(models)))

    def _rooms(self, models: Sequence[Model]) -> list[Room | None]:
        """They come before the count, so that no row pays for what the counted rows got as room."""
        settings, given = self.learner.settings, self.given.sample
        held = [(model, split.counted.sample) for model, split in zip(models, self.splits, strict=True)]
        dated = given if settings.time is None else self.splits[0].fitted.sample
        later = later_of(models[0], dated, settings.learning.monotone, settings.seed)
        return [gaps_of(held, given.table), later]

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
