"""Rows that are read a batch at a time, and this process's shard of them."""

from __future__ import annotations

import hashlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError, TooFewRowsError, log
from coverfit.fitting.counting import Fit
from coverfit.fitting.examination import Subjects
from coverfit.fitting.pipeline import fit_rows
from coverfit.fitting.progress import progress_bar
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import InMemory, Split, Survey, as_sample, in_first_process
from coverfit.fitting.split import calibration_rows, calibration_size
from coverfit.fitting.streaming.checkpoint import Checkpoint
from coverfit.fitting.streaming.spill import RowSpill
from coverfit.fitting.streaming.training import train_streaming
from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.predictions import traced
from coverfit.learners.plain_network import Head
from coverfit.learners.task import Progress, Task
from coverfit.learners.under_count import MOST_STOPPING_ROWS, STOPPING_SHARE
from coverfit.model.predictor import Predictor
from coverfit.nn import processes
from coverfit.promise.order import Reduce
from coverfit.tables.encoding import Encoder, as_times
from coverfit.tables.groups import Groups
from coverfit.tables.hashing import hashed, row_marks
from coverfit.tables.table import Table
from coverfit.wording import setting

SAMPLE_ROWS = 400_000
SAMPLE_CELLS = 8_000_000
MOST_LATEST_ROWS = 200_000  # that calibrate a model with a time column

Read = Callable[[int, int], Iterable[Any]]  # a start and a stop, to those rows as `(X, y)` batches


def fit_streamed(
    settings: Settings, read: Read, rows: int, held_out: Observed | None, checkpoint: Checkpoint
) -> Fit:
    """Every process of a launcher calls this, and gets the same model."""
    if not isinstance(settings.learning.learner, str) or settings.calibration_size == "cross":
        raise CoverfitError(
            f"Your own learner and {setting('calibration_size', 'cross')} need all rows in memory, in one "
            "process. Leave them out, or do not stream."
        )

    def observed(start: int, stop: int) -> Iterable[Observed]:
        return filter(len, map(Observed.of_batch, read(start, stop)))

    shard = Shard(observed, rows, settings.seed, settings.cluster)
    device = settings.learning.device_for(sys.maxsize)
    with processes.joined(device), progress_bar(settings.verbose) as progress:
        progress("Surveying", 0)
        given = Streamed.of(shard, settings, checkpoint, progress)
        if given.survey.rows < rows:
            log.info(f"Left out {rows - given.survey.rows:,} rows without a target or with a weight of 0.")
        calibration = None if held_out is None else InMemory.of(held_out, settings)
        return fit_rows(settings, given, calibration, progress)


@dataclass(frozen=True)
class Shard:
    read: Callable[[int, int], Iterable[Observed]]  # the same on every call
    rows: int  # of all processes
    seed: int
    together: tuple[str, ...] = ()  # the columns that name a row's subject

    def __iter__(self) -> Iterator[tuple[Observed, np.ndarray]]:
        """This process's batches, with two draws from [0, 1) for each row: one splits, and one samples.

        Every split is a range of draws. A draw depends on the row's position or subject alone, so the splits
        are random however the files are sorted, and the same in every pass and for any number of processes.
        """
        rank, size = processes.rank(), processes.size()
        start, stop = self.rows * rank // size, self.rows * (rank + 1) // size
        for batch in self.read(start, stop):
            draws = np.random.Generator(np.random.PCG64(self.seed).advance(2 * start)).random((len(batch), 2))
            if (marks := self.subjects(batch.table)) is not None:
                draws[:, 0] = (marks >> np.uint64(11)) / 2.0**53
            yield batch, draws
            start += len(batch)

    def subjects(self, table: Table) -> np.ndarray | None:
        if not self.together:
            return None
        return hashed([row_marks(table, self.together), np.full(1, self.seed, np.uint64)])


@dataclass(frozen=True)
class Streamed:
    """The rows whose draws lie from `low` up to `high`. The lowest calibrate; the highest stop training."""

    shard: Shard
    survey: Survey  # of all draws
    sample: Observed
    draws: np.ndarray  # of the sample
    settings: Settings
    checkpoint: Checkpoint
    progress: Progress
    low: float = 0.0
    high: float = 1.0

    @classmethod
    def of(cls, shard: Shard, settings: Settings, checkpoint: Checkpoint, progress: Progress) -> Streamed:
        survey, sampled = Survey(), []
        for batch, draws in shard:
            survey += Survey.of(batch, settings.promise.by)
            settings.subjects(batch.table)  # refuses missing ones
            wanted = min(SAMPLE_ROWS, SAMPLE_CELLS // len(batch.table.names))
            chosen = np.flatnonzero(draws[:, 1] < wanted / shard.rows)
            sampled.append((_portable(batch[chosen]), draws[chosen, 0]))
        surveys, all_sampled = zip(*processes.gathered((survey, sampled)), strict=True)
        survey = sum(surveys, Survey())
        if not survey.rows:
            raise TooFewRowsError("No row has a known target and a weight above 0. Give rows with outcomes.")
        samples, sample_draws = zip(*chain(*all_sampled), strict=True)
        sample = Observed.joined(samples)
        return cls(shard, survey, sample, np.concatenate(sample_draws), settings, checkpoint, progress)

    @cached_property
    def subjects(self) -> np.ndarray | None:
        return self.shard.subjects(self.sample.table)

    @property
    def reduce(self) -> Reduce:
        return processes.reducer()

    def batches(self, stage: str = "Checking") -> Iterator[Observed]:
        done = 0
        for batch, draws in self.shard:
            chosen = (self.low <= draws[:, 0]) & (draws[:, 0] < self.high)
            if chosen.any():
                yield batch if chosen.all() else batch[np.flatnonzero(chosen)]
            done += len(batch)
            self.progress(stage, min(done * processes.size() / self.survey.rows, 1))

    def keeping_together(self, cells: Subjects) -> Streamed:
        if not cells.columns:
            raise CoverfitError(
                "Many rows are near copies of others, or repeat their outcome, and a streaming fit cannot "
                f"keep those together by itself. Name their subject with {setting('cluster')}, or do not "
                "stream."
            )
        shard = replace(self.shard, together=cells.columns)
        return Streamed.of(shard, self.settings, self.checkpoint, self.progress)

    def splits(self, settings: Settings, groups: Groups) -> list[Split]:
        if settings.time is not None:
            return [self._by_time(settings)]
        survey, units, noun = self.survey, self.survey.rows, "rows"
        if self.subjects is not None:
            units, noun = len(np.unique(self.subjects)), "subjects"
        if isinstance(settings.calibration_size, Integral):
            size = math.ceil(int(settings.calibration_size) * units / survey.rows)
            settings = replace(settings, calibration_size=size)
        # Rows are drawn one by one, so their number varies: aim well above the least.
        group_sizes, unevenness = survey.group_sizes, survey.unevenness
        size = calibration_size(settings, units, group_sizes, unevenness, margin=3, noun=noun)[0]
        fitted, counted = self._between(size / units, 1.0), self._between(0.0, size / units)
        if len(fitted.sample) < 2 or not len(counted.sample):
            raise TooFewRowsError(
                "Too few rows are left to fit or to count. Give more rows, or do not stream."
            )
        return [Split(fitted, counted)]

    def learn(
        self, settings: Settings, task: Task, encoder: Encoder, groups: Groups, counted: Table
    ) -> Predictor:
        """The network under the count reads every row. Any other learner does better on the sample."""
        learning, training = settings.learning, task.promise.holds_on == "training"
        directly = learning.solver == "implicit" or (learning.solver == "auto" and training)
        needs_memory = self.survey.censored or settings.time or learning.monotone
        if directly and not needs_memory and learning.learner in ("auto", "network"):
            return self._learn_from_every_row(task, learning.loss, encoder, groups)
        if len(self.sample) < 0.9 * (self.high - self.low) * self.survey.rows:
            log.info(f"The learner gets a random {len(self.sample):,} of the rows.")
        whole = InMemory(self.sample, self.survey, self.subjects)
        if settings.time is not None:
            whole = InMemory.of(self.sample, settings)
        return in_first_process(lambda: whole.learn(settings, task, encoder, groups, counted))

    def _learn_from_every_row(self, task: Task, loss: Any, encoder: Encoder, groups: Groups) -> Predictor:
        encoded = partial(as_sample, encoder=encoder, groups=groups, scale=task.scale, survey=self.survey)
        sample, high = encoded(self.sample), 1.0
        judged = sample[:: -(-len(sample) // MOST_STOPPING_ROWS)]
        if task.promise.holds_on == "new":
            stopping_rows = max(min(int(STOPPING_SHARE * len(sample)), MOST_STOPPING_ROWS), 1)
            high = float(np.sort(self.draws)[-stopping_rows])
            judged = sample[np.flatnonzero(self.draws >= high)]
        totals = self.survey.rows, self.survey.label_sum, self.survey.weight
        identity = task.promise, loss, task.seed, self.low, processes.size(), totals, encoder, task.scale
        fingerprint = hashlib.sha256(repr(identity).encode() + judged.features.numbers.tobytes()).hexdigest()
        head, saving = Head(sample.features, task), replace(self.checkpoint, fingerprint=fingerprint)
        samples = map(encoded, replace(self, high=high).batches("Shuffling"))
        train_streaming(head, samples, judged, groups.sizes, task, saving)
        return Predictor(encoder, traced(head.trained(), task.scale, sample.features))

    @contextmanager
    def rows(
        self, stage: str, bounds_of: Callable[[Table], np.ndarray], groups: Groups
    ) -> Iterator[RowSpill]:
        with RowSpill(self.checkpoint.folder) as spill:
            for batch in self.batches(stage):
                rows, subjects = batch.rows(bounds_of(batch.table), groups), self.shard.subjects(batch.table)
                cut = np.zeros(len(batch), bool) if batch.censored is None else batch.censored
                rows = rows._replace(subjects=subjects, censored=cut if self.survey.censored else None)
                spill.append(**rows._asdict())
            yield spill

    def _between(self, low: float, high: float) -> Streamed:
        kept = np.flatnonzero((low <= self.draws) & (self.draws < high))
        return replace(self, low=low, high=high, sample=self.sample[kept], draws=self.draws[kept])

    def _by_time(self, settings: Settings) -> Split:
        """The sample's earlier rows, and all the latest ones."""
        if self.subjects is not None or self.survey.rows == len(self.sample):
            return InMemory.of(self.sample, settings).splits(settings, Groups.of(self.survey.groups))[0]
        rows, times = self.survey.rows, as_times(self.sample.table.column(str(settings.time))).values
        size, needed = calibration_size(settings, rows, self.survey.group_sizes, self.survey.unevenness)
        size = math.ceil(min(size, MOST_LATEST_ROWS) * len(times) / rows)
        latest = calibration_rows(settings, size, needed, np.empty((len(times), 0)), times)
        first = times[latest].min()
        parts = (batch[np.flatnonzero(settings.times(batch.table) >= first)] for batch in self.batches())
        counted = Observed.joined(list(chain(*processes.gathered(list(map(_portable, parts))))))
        fitted = self.sample[np.flatnonzero(~latest)]
        return Split(InMemory.of(fitted, settings), InMemory.of(counted, settings))


def _portable(rows: Observed) -> Observed:
    """Without the whole batch that they came from."""
    return replace(rows, table=replace(rows.table, source=None, positions=None))
