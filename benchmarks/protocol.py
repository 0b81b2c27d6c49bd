"""The loss benchmark's data, splits and measure."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from coverfit.frames.tables import as_table
from coverfit.tables.encoding import Encoder, Features

SETS = (
    "abalone",
    "airfoil",
    "bike_hourly",
    "california_housing",
    "concrete",
    "flights",
    "hpc_job_runtime",
    "kin8nm",
    "power_plant",
    "protein",
    "taxi_duration",
    "vic_elec",
)
COVER = 0.9
LOSSES = ("squared", "padding")
MOST_ROWS = 30_000
RESULTS = Path("out/losses.jsonl")

Record = dict[str, Any]
Results = dict[str, dict[tuple[str, int], Record]]  # by method, then by set and seed


@dataclass(frozen=True)
class Part:
    frame: pl.DataFrame
    labels: np.ndarray

    def __getitem__(self, rows: slice) -> Part:
        return Part(self.frame[rows], self.labels[rows])

    def cut(self, share: float) -> tuple[Part, Part]:
        """The other rows, and the last `share` of them."""
        first = round((1 - share) * len(self.labels))
        return self[:first], self[first:]


class Split:
    """A shuffled set. coverfit gets `given` whole; the other methods get it in three parts."""

    def __init__(self, folder: Path, name: str, seed: int, most_rows: int = MOST_ROWS) -> None:
        table = pl.read_parquet(folder / f"{name}.parquet")
        table = table[np.random.default_rng(seed).permutation(table.height)[:most_rows]]
        self.folder, self.name, self.seed = folder, name, seed
        self.given, self.test = Part(table[:, :-1], table[:, -1].cast(pl.Float64).to_numpy()).cut(0.25)
        self.learning, self.calibration = self.given.cut(0.2)
        self.fitting, self.stopping = self.learning.cut(0.15)

    @cached_property
    def encoder(self) -> Encoder:
        """coverfit's own, so that every method sees the same calendar features and categories."""
        return Encoder.fit(as_table(self.learning.frame))

    def encoded(self, part: Part) -> tuple[Features, np.ndarray]:
        return self.encoder.transform(as_table(part.frame)), part.labels


def needs(bounds: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The least shift that covers each row, for upper bounds `(rows,)` or intervals `(rows, 2)`."""
    return labels - bounds if bounds.ndim == 1 else np.maximum(bounds[:, 0] - labels, labels - bounds[:, 1])


def loss_at_equal_coverage(bounds: np.ndarray, labels: np.ndarray, loss: str) -> float:
    """The mean loss, after the constant shift that covers exactly 90% of these rows."""
    shift = np.quantile(needs(bounds, labels), COVER, method="inverted_cdf")
    if loss == "width":
        return float((bounds[:, 1] - bounds[:, 0] + 2 * shift).clip(min=0).mean())
    margins = bounds + shift - labels
    return float(np.mean(margins**2 if loss == "squared" else margins.clip(min=0)))


def conformal_shift(predictions: np.ndarray, labels: np.ndarray) -> float:
    """The split-conformal offset for an upper bound."""
    return float(np.sort(labels - predictions)[int(np.ceil((len(labels) + 1) * COVER)) - 1])


def judge(bounds: np.ndarray, labels: np.ndarray, losses: tuple[str, ...]) -> Record:
    """The unshifted coverage, and each loss at equal coverage."""
    record: Record = {"rows": len(labels), "coverage": float(np.mean(needs(bounds, labels) <= 0))}
    return record | {loss: loss_at_equal_coverage(bounds, labels, loss) for loss in losses}


def read_results(path: Path) -> Results:
    results: Results = {}
    for record in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        results.setdefault(record["method"], {})[record["set"], record["seed"]] = record
    return results


def print_tables(tables: Iterable[Iterable[str]]) -> None:
    """Each line as soon as it is measured. Warnings would break the tables up."""
    warnings.simplefilter("ignore")
    for table in tables:
        for line in table:
            print(line, flush=True)
        print()
