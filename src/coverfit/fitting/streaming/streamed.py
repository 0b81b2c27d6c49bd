"""Rows that are read a batch at a time, and this process's shard of them."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError, TooFewRowsError, log
from coverfit.fitting.pipeline import Fit, fit_rows
from coverfit.fitting.progress import progress_bar
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import Split, Survey, as_sample
from coverfit.fitting.split import calibration_size
from coverfit.fitting.streaming.checkpoint import Checkpoint
from coverfit.fitting.streaming.spill import RowSpill
from coverfit.fitting.streaming.training import train_streaming
from coverfit.frames.observed import Observed
from coverfit.learners.plain_network import Head
from coverfit.learners.task import Progress, Task
from coverfit.learners.under_count import MOST_STOPPING_ROWS, STOPPING_SHARE
from coverfit.model.encoding import Encoder
from coverfit.model.formulas.predictions import traced
from coverfit.model.groups import Groups
from coverfit.model.model import Predictor
from coverfit.model.table import Table
from coverfit.nn import processes
from coverfit.wording import setting

SAMPLE_ROWS = 200_000
SAMPLE_CELLS = 4_000_000

Read = Callable[[int, int], Iterable[Any]]  # a start and a stop, to those rows as `(X, y)` batches


def fit_streamed(
    settings: Settings, read: Read, rows: int, held_out: Observed | None, checkpoint: Checkpoint
) -> Fit:
    """Every process of a launcher calls this, and gets the same model."""
    if settings.time or settings.solver == "alternating" or settings.learner not in ("auto", "network"):
        raise CoverfitError(
            "Only the network streams or trains in several processes, with the implicit solver and in random "
            f"order. Use {setting('learner', 'network')}, and leave out {setting('time')} and "
            f"{setting('solver', 'alternating')}."
        )
    with processes.joined(settings.device_for(sys.maxsize)), progress_bar(settings.verbose) as progress:
        progress("Surveying", 0)

        def streamed(read: Callable[[int, int], Iterable[Observed]], rows: int) -> Streamed:
            return Streamed.of(Shard(read, rows, settings.seed), settings.promise.by, checkpoint, progress)

        given = streamed(lambda start, stop: filter(len, map(Observed.of_batch, read(start, stop))), rows)
        if given.survey.rows < rows:
            log.info(f"Left out {rows - given.survey.rows:,} rows without a target or with a weight of 0.")
        calibration = None
        if held_out is not None:
            calibration = streamed(
                lambda start, stop: [held_out[start:stop]] if start < stop else [], len(held_out)
            )
        return fit_rows(settings, given, calibration, progress)


@dataclass(frozen=True)
class Shard:
    read: Callable[[int, int], Iterable[Observed]]  # the same on every call
    rows: int  # of all processes
    seed: int

    def __iter__(self) -> Iterator[tuple[Observed, np.ndarray]]:
        """This process's batches, with each row's draw from [0, 1).

        Every split is a range of draws. A draw depends on the row's position alone, so the splits are random
        however the files are sorted, and the same in every pass and for any number of processes.
        """
        start, stop = (
            self.rows * rank // processes.size() for rank in (processes.rank(), processes.rank() + 1)
        )
        for batch in self.read(start, stop):
            random = np.random.Generator(np.random.PCG64(self.seed).advance(start))
            yield batch, random.random(len(batch))
            start += len(batch)


@dataclass(frozen=True)
class Streamed:
    """The rows whose draws lie from `low` up to `high`. The lowest calibrate; the highest stop training."""

    shard: Shard
    survey: Survey  # of all draws
    sample: Observed  # the rows with the highest draws, which are the last to become calibration rows
    draws: np.ndarray  # of the sample
    checkpoint: Checkpoint
    progress: Progress
    low: float = 0.0
    high: float = 1.0

    @classmethod
    def of(cls, shard: Shard, by: tuple[str, ...], checkpoint: Checkpoint, progress: Progress) -> Streamed:
        survey, sampled = Survey(), []
        for batch, draws in shard:
            survey += Survey.of(batch, by)
            chosen = np.flatnonzero(
                draws >= 1 - min(SAMPLE_ROWS, SAMPLE_CELLS // len(batch.table.names)) / shard.rows
            )
            some = batch[chosen]
            sampled.append((replace(some, table=replace(some.table, source=None)), draws[chosen]))
        surveys, all_sampled = zip(*processes.gathered((survey, sampled)), strict=True)
        survey = sum(surveys, Survey())
        if not survey.rows:
            raise TooFewRowsError("No row has a known target and a weight above 0. Give rows with outcomes.")
        samples, sample_draws = zip(*chain(*all_sampled), strict=True)
        return cls(
            shard, survey, Observed.joined(samples), np.concatenate(sample_draws), checkpoint, progress
        )

    def batches(self, stage: str = "Checking") -> Iterator[Observed]:
        done = 0
        for batch, draws in self.shard:
            chosen = (self.low <= draws) & (draws < self.high)
            if chosen.any():
                yield batch if chosen.all() else batch[np.flatnonzero(chosen)]
            done += len(batch)
            self.progress(stage, min(done * processes.size() / self.survey.rows, 1))

    def split(self, settings: Settings, groups: Groups) -> Split:
        survey = self.survey
        # Rows are drawn one by one, so their number varies: aim well above the least.
        size, _ = calibration_size(settings, survey.rows, survey.group_sizes, survey.unevenness, margin=3)
        low = size / survey.rows
        kept = np.flatnonzero(self.draws >= low)
        if len(kept) < 2:
            raise TooFewRowsError("Too few rows are left to fit. Give more rows, or fit them in one process.")
        return Split(
            replace(self, low=low, sample=self.sample[kept], draws=self.draws[kept]), replace(self, high=low)
        )

    def learn(self, settings: Settings, task: Task, groups: Groups, counted: Table) -> Predictor:
        encoder = Encoder.fit(self.sample.table)
        encoded = partial(as_sample, encoder=encoder, groups=groups, scale=task.scale, survey=self.survey)
        sample, high = encoded(self.sample), 1.0
        judged = sample[:: -(-len(sample) // MOST_STOPPING_ROWS)]
        if task.promise.holds_on == "new":
            high = float(
                np.sort(self.draws)[-max(min(int(STOPPING_SHARE * len(sample)), MOST_STOPPING_ROWS), 1)]
            )
            judged = sample[np.flatnonzero(self.draws >= high)]
        totals = self.survey.rows, self.survey.label_sum, self.survey.weight
        identity = (
            task.promise,
            settings.loss,
            task.seed,
            self.low,
            processes.size(),
            totals,
            encoder,
            task.scale,
        )
        fingerprint = hashlib.sha256(repr(identity).encode() + judged.features.numbers.tobytes()).hexdigest()
        head = Head(sample.features, task)
        samples = map(encoded, replace(self, high=high).batches("Shuffling"))
        train_streaming(head, samples, judged, groups.sizes, task, self.checkpoint, fingerprint)
        return Predictor(encoder, traced(head.trained(), task.scale, sample.features))

    @contextmanager
    def rows(
        self, stage: str, bounds_of: Callable[[Table], np.ndarray], groups: Groups
    ) -> Iterator[RowSpill]:
        with RowSpill(self.checkpoint.folder) as spill:
            for batch in self.batches(stage):
                spill.append(**batch.rows(bounds_of(batch.table), groups)._asdict())
            yield spill
