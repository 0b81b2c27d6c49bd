"""Where rows come from. The pipeline asks a `Source` the same questions, be it in memory or on disk."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar, cast

import numpy as np
from sklearn.frozen import FrozenEstimator

from coverfit.fitting.examination import Subjects
from coverfit.fitting.own_regressor import fit_regressor
from coverfit.fitting.settings import Settings
from coverfit.fitting.sparse import fit_line
from coverfit.fitting.split import counted_masks
from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.predictions import traced
from coverfit.graphs.formulas.scalers import LabelScale
from coverfit.learners.choose import learn
from coverfit.learners.cut_labels import labels_to_learn
from coverfit.learners.task import Sample, Task
from coverfit.model.predictor import Predictor
from coverfit.nn import processes
from coverfit.promise.order import Reduce, alone
from coverfit.promise.rows import Rows
from coverfit.tables.encoding import Encoder
from coverfit.tables.groups import Groups, check_group_limit
from coverfit.tables.sparse import SparseTable
from coverfit.tables.table import Table, require_columns

Result = TypeVar("Result")


@dataclass(frozen=True)
class Survey:
    """What must be known of all rows before any training."""

    rows: int = 0
    lowest_label: float = math.inf
    label_sum: float = 0.0  # tells these rows from others, for a checkpoint
    has_weights: bool = False
    lightest: float = math.inf
    heaviest: float = 0.0
    weight: float = 0.0
    censored: int = 0
    groups: dict[str, Counter[str | None]] = field(default_factory=dict)  # per `by` column, rows by value

    @classmethod
    def of(cls, batch: Observed, by: tuple[str, ...]) -> Survey:
        require_columns(batch.table.names, by)
        weights = np.ones(len(batch)) if batch.weights is None else batch.weights
        return cls(
            rows=len(batch),
            lowest_label=float(batch.labels.min()),
            label_sum=float(batch.labels.sum()),
            has_weights=batch.weights is not None,
            lightest=float(weights.min()),
            heaviest=float(weights.max()),
            weight=float(weights.sum()),
            censored=batch.cut_labels,
            groups={column: batch.table.column(column).counts() for column in by},
        )

    def __add__(self, other: Survey) -> Survey:
        groups = {
            name: self.groups.get(name, Counter()) + other.groups.get(name, Counter())
            for name in self.groups | other.groups
        }
        for name, counts in groups.items():
            check_group_limit(name, len(counts))  # while they still fit in memory
        return Survey(
            self.rows + other.rows,
            min(self.lowest_label, other.lowest_label),
            self.label_sum + other.label_sum,
            self.has_weights or other.has_weights,
            min(self.lightest, other.lightest),
            max(self.heaviest, other.heaviest),
            self.weight + other.weight,
            self.censored + other.censored,
            groups,
        )

    @property
    def uneven(self) -> bool:
        return self.lightest < self.heaviest

    @property
    def unevenness(self) -> float:
        """The largest weight over the mean one."""
        return self.heaviest * self.rows / self.weight if self.uneven else 1.0

    @property
    def group_sizes(self) -> list[np.ndarray]:
        return [np.array(list(counts.values())) for counts in self.groups.values()]


class Source(Protocol):
    """Every answer but `batches` is the same in every process."""

    @property
    def survey(self) -> Survey: ...

    @property
    def sample(self) -> Observed:
        """All rows if memory holds them, and otherwise a random sample."""

    @property
    def subjects(self) -> np.ndarray | None:
        """For the sample: whole numbers that are equal for rows that must stay together."""

    @property
    def reduce(self) -> Reduce:
        """Combines what the processes have counted in their `batches`."""

    def batches(self) -> Iterable[Observed]:
        """This process's rows."""

    def keeping_together(self, cells: Subjects) -> Source:
        """`cells` were found in the sample."""

    def splits(self, settings: Settings, groups: Groups) -> list[Split]:
        """One, or one for each fold."""

    def learn(
        self, settings: Settings, task: Task, encoder: Encoder, groups: Groups, counted: Table
    ) -> Predictor:
        """`counted` holds rows that the result must be able to read."""

    def rows(
        self, stage: str, bounds_of: Callable[[Table], np.ndarray], groups: Groups
    ) -> AbstractContextManager[Iterable[Rows]]:
        """This process's rows with their bounds, to be read many times."""


class Split(NamedTuple):
    """Which rows fit, and which are counted. For a training count they are the same."""

    fitted: Source
    counted: Source


@dataclass(frozen=True)
class InMemory:
    sample: Observed  # in time order, if there is one
    survey: Survey
    subjects: np.ndarray | None = None
    reduce: Reduce = alone

    @classmethod
    def of(cls, observed: Observed, settings: Settings) -> InMemory:
        if (times := settings.times(observed.table)) is not None:
            observed = observed[np.argsort(times, kind="stable")]
        marks = settings.subjects(observed.table)
        subjects = None if marks is None else np.unique(marks, return_inverse=True)[1]
        return cls(observed, Survey.of(observed, settings.promise.by), subjects)

    def __getitem__(self, rows: np.ndarray) -> InMemory:
        sample = self.sample[rows]
        return InMemory(
            sample,
            Survey.of(sample, tuple(self.survey.groups)),
            None if self.subjects is None else self.subjects[rows],
        )

    def batches(self) -> list[Observed]:
        return [self.sample]

    def keeping_together(self, cells: Subjects) -> InMemory:
        return replace(self, subjects=cells.codes)

    def splits(self, settings: Settings, groups: Groups) -> list[Split]:
        table = self.sample.table
        masks = counted_masks(
            settings, groups.codes(table), self.survey.unevenness, settings.times(table), self.subjects
        )
        return [Split(self[np.flatnonzero(~counted)], self[np.flatnonzero(counted)]) for counted in masks]

    def learn(
        self, settings: Settings, task: Task, encoder: Encoder, groups: Groups, counted: Table
    ) -> Predictor:
        fitted = replace(self.sample, table=settings.features(self.sample.table))
        sample = replace(as_sample(fitted, encoder, groups, task.scale, self.survey), clusters=self.subjects)
        if (times := settings.times(fitted.table)) is not None:
            sample = replace(sample, times=np.unique(times, return_inverse=True)[1])
        if fitted.censored is not None and fitted.cut_labels:
            labels, telling = labels_to_learn(sample, fitted.labels, fitted.censored, task)
            fitted, sample = replace(fitted, labels=labels), replace(sample, labels=task.scale.scaled(labels))
            fitted, sample = fitted[telling], sample[telling]
        if settings.learning.baseline is not None:
            return Predictor(
                encoder, traced(settings.learning.baseline(sample, task), task.scale, sample.features)
            )
        if isinstance(fitted.table, SparseTable):
            # Models that see only some columns are poor witnesses against one that sees all.
            task = replace(task, honest_base=not isinstance(settings.learning.learner, FrozenEstimator))
            if settings.learning.learner == "auto":
                line, guesses = fit_line(fitted.table, sample, task)
                graph = learn("auto", sample, task, guesses)[0]
                return Predictor(encoder, graph, line if graph.reads_own else None)
        if not settings.learning.builds_on_regressor:
            return Predictor(encoder, *learn(settings.learning.learner, sample, task))
        own, predictions = fit_regressor(
            settings.learning.learner, replace(fitted, weights=sample.weights), sample, encoder, task, counted
        )
        return Predictor(encoder, learn("auto", sample, task, predictions)[0], own)

    def rows(
        self, stage: str, bounds_of: Callable[[Table], np.ndarray], groups: Groups
    ) -> AbstractContextManager[list[Rows]]:
        rows = self.sample.rows(bounds_of(self.sample.table), groups)
        return nullcontext([rows._replace(subjects=self.subjects)])


def as_sample(batch: Observed, encoder: Encoder, groups: Groups, scale: LabelScale, survey: Survey) -> Sample:
    """Some of the surveyed rows as a learner takes them."""
    weights = (
        batch.weights / (survey.weight / survey.rows) if batch.weights is not None and survey.uneven else None
    )
    return Sample(
        encoder.transform(batch.table), scale.scaled(batch.labels), groups.codes(batch.table), weights
    )


def in_first_process(work: Callable[[], Result]) -> Result:
    """Its result in every process, which unlike hardware might not reach by the same work."""
    result = None
    if processes.rank() == 0:
        with processes.apart():
            result = work()
    return cast(Result, processes.from_first(result))
