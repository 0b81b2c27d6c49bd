"""One pass over all rows, for what must be known before training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from coverfit.errors import TooFewRowsError
from coverfit.fitting.observed import Observed, Table
from coverfit.fitting.streaming.source import Source
from coverfit.nn import team
from coverfit.tables.columns import as_text, require_columns
from coverfit.tables.groups import Groups

SAMPLE_ROWS = 200_000
SAMPLE_CELLS = 4_000_000


@dataclass(frozen=True)
class Survey:
    """The same in every process."""

    rows: int
    lowest_label: float
    label_sum: float  # tells these rows from others, for a checkpoint
    even_weights: bool
    values: list[pl.DataFrame]  # for each `by` column, its values and their numbers of rows
    sample: Observed  # the rows with the highest draws, which are the last to become calibration rows
    draws: np.ndarray

    @classmethod
    def of(cls, source: Source, by: tuple[str, ...], seed: int) -> Survey:
        rows, lowest, total = 0, np.inf, 0.0
        weights: set[float] = set()
        values, sampled = [_no_values(column) for column in by], []
        for batch, draws in source.shard(seed):
            frame = batch.table.frame
            require_columns(frame.columns, by)
            rows, lowest, total = (
                rows + len(batch),
                min(lowest, batch.labels.min()),
                total + batch.labels.sum(),
            )
            if batch.weights is not None and len(weights) < 2:
                weights |= {batch.weights.min(), batch.weights.max()}
            values = [
                _merged([known, _counts(frame[column])]) for known, column in zip(values, by, strict=True)
            ]
            chosen = np.flatnonzero(draws >= 1 - min(SAMPLE_ROWS, SAMPLE_CELLS // frame.width) / source.rows)
            sampled.append((batch[chosen], draws[chosen]))
        all_rows, lowests, totals, all_weights, all_values, all_sampled = zip(
            *team.gathered((rows, lowest, total, weights, values, sampled)), strict=True
        )
        if not sum(all_rows):
            raise TooFewRowsError("No row has a known target and a weight above 0. Give rows with outcomes.")
        samples, sample_draws = zip(*(pair for pairs in all_sampled for pair in pairs), strict=True)
        return cls(
            rows=sum(all_rows),
            lowest_label=float(min(lowests)),
            label_sum=float(sum(totals)),
            even_weights=len(set().union(*all_weights)) < 2,
            values=[_merged(frames) for frames in zip(*all_values, strict=True)],
            sample=_joined(samples),
            draws=np.concatenate(sample_draws),
        )

    @property
    def group_sizes(self) -> list[np.ndarray]:
        return [frame[:, 1].to_numpy() for frame in self.values]


def groups_of(surveys: Sequence[Survey], by: tuple[str, ...]) -> Groups:
    merged = (_merged(frames) for frames in zip(*(survey.values for survey in surveys), strict=True))
    return Groups(
        by, tuple(Groups.fit(frame, (column,)).names[0] for frame, column in zip(merged, by, strict=True))
    )


def _no_values(column: str) -> pl.DataFrame:
    return _counts(pl.Series(column, [], pl.String))


def _counts(column: pl.Series) -> pl.DataFrame:
    rows = f"rows of {column.name}"
    return as_text(column).value_counts(name=rows).with_columns(pl.nth(1).cast(pl.Int64))


def _merged(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    column = frames[0].columns[0]
    merged = pl.concat(frames).group_by(column).sum()
    Groups.fit(merged, (column,))  # refuses too many groups while they still fit in memory
    return merged


def _joined(parts: Sequence[Observed]) -> Observed:
    frame = pl.concat([part.table.frame for part in parts], how="vertical_relaxed", rechunk=True)
    weights = [part.weights for part in parts if part.weights is not None]
    labels = np.concatenate([part.labels for part in parts])
    return Observed(Table(frame, frame), labels, np.concatenate(weights) if weights else None)
