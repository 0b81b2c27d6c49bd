"""`CoverLoss` from a fresh network, against squared loss and a shift: the same network, steps and seeds.

Usage: python -m benchmarks.own_network [--data FOLDER] [--tasks untuned tuned ...] [--seeds 0 1 2]

Each run takes Adam steps on a cosine schedule, and keeps the iterate that is best on the stopping rows by
the measure that it is judged on. That measure is the loss once the test rows' bounds cover exactly the share.
Only the tasks `tables` and `forecast` need the folder.
"""

from __future__ import annotations

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from benchmarks import ordinary
from benchmarks.protocol import LOSSES, SETS, Split
from coverfit.frames.tables import as_table
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.nn import CoverLoss
from coverfit.tables.encoding import Encoder, Features

Pair = tuple[Tensor, Tensor]
HISTORY, HORIZON = 96, 12


@dataclass(frozen=True)
class Job:
    name: str
    network: Callable[[], nn.Module]
    fitting: Pair
    stopping: Pair
    test: Pair
    covers: tuple[float, ...]
    steps: int
    batch_size: int
    checks: int = 15


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def tables(folder: Path, seed: int) -> Iterator[Job]:
    """The loss benchmark's sets and splits."""
    for name in SETS:
        split = Split(folder, name, seed)
        parts = one_hot([split.encoded(part) for part in (split.fitting, split.stopping, split.test)])
        yield Job(name, lambda width=parts[0][0].shape[1]: mlp(width, 1), *parts, (0.9,), 1500, 256)


def untuned(folder: Path, seed: int) -> Iterator[Job]:
    """The ordinary tables at odd places in their list. No constant of `CoverLoss` was chosen on them."""
    return (ordinary_job(name, seed) for name in list(ordinary.LABELS)[1::2])


def tuned(folder: Path, seed: int) -> Iterator[Job]:
    return (ordinary_job(name, seed) for name in list(ordinary.LABELS)[::2])


def ordinary_job(name: str, seed: int) -> Job:
    """A small table is overfitted within 100 steps, so every 20th is checked, lest slow learning win."""
    X, y, *test = ordinary.load(name, seed)
    encoder, cut = Encoder.fit(as_table(X)), round(0.85 * len(y))
    pairs = (X[:cut], y[:cut]), (X[cut:], y[cut:]), test
    parts = one_hot([(encoder.transform(as_table(rows)), labels) for rows, labels in pairs])
    return Job(name, lambda: mlp(parts[0][0].shape[1], 1), *parts, (0.9,), 1500, 256, checks=75)


def one_hot(parts: list[tuple[Features, np.ndarray]]) -> list[Pair]:
    """Inputs and labels, on the scales of the first part."""
    scaler, known, pairs = Scaler.robust(parts[0][0].numbers), parts[0][1], []
    for features, labels in parts:
        columns = zip(features.categories.T, features.cardinalities, strict=True)
        flags = [codes[:, None] == np.arange(1, size) for codes, size in columns]
        inputs = np.hstack([scaler.squashed(features.numbers), *flags])
        scaled = (labels - known.mean()) / known.std()
        pairs.append((torch.tensor(inputs).float(), torch.tensor(scaled).float()[:, None]))
    return pairs


def images(folder: Path, seed: int) -> Iterator[Job]:
    """The area of a disc at a random place, under pixel noise that differs from image to image."""
    generator = torch.Generator().manual_seed(seed)

    def discs(rows: int) -> Pair:
        radii, across, down, noise = torch.rand(4, rows, 1, 1, generator=generator)
        steps, radii = torch.arange(16) - 7.5, 1.5 + 3.5 * radii
        inside = (steps - 6 * across + 3).hypot(steps[:, None] - 6 * down + 3) <= radii
        pixels = inside + noise * torch.randn(inside.shape, generator=generator)
        return pixels[:, None], radii[:, 0] ** 2 / 10

    def network() -> nn.Module:
        first, second = nn.Conv2d(1, 8, 3, 2, 1), nn.Conv2d(8, 16, 3, 2, 1)
        return nn.Sequential(
            first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 1)
        )

    yield Job("discs", network, discs(20_000), discs(3000), discs(10_000), (0.9, 0.99), 1500, 64)


def forecast(folder: Path, seed: int) -> Iterator[Job]:
    """12 half-hours of `vic_elec` from the 96 before, each with its count. Whole weeks are held out."""
    demand = torch.tensor(pl.read_parquet(folder / "vic_elec.parquet")[:, -1].to_numpy()).float()
    weeks = ((demand - demand.mean()) / demand.std()).unfold(0, 336, 336)
    weeks = weeks[np.random.default_rng(seed).permutation(len(weeks))].unfold(1, HISTORY + HORIZON, 1)
    parts = weeks.tensor_split([int(share * len(weeks)) for share in (0.6, 0.75)])
    pairs = [part.flatten(0, 1).split([HISTORY, HORIZON], 1) for part in parts]
    yield Job("vic_elec", lambda: mlp(HISTORY, HORIZON), *pairs, (0.9, 0.99), 1500, 256)


def at_equal_coverage(predictions: Tensor, labels: Tensor, cover: float, loss: str) -> float:
    needs = (labels - predictions).numpy()
    margins = np.quantile(needs, cover, axis=0, method="inverted_cdf") - needs
    return float(np.mean(margins**2 if loss == "squared" else margins.clip(min=0)))


def trained(job: Job, criterion: nn.Module, measures: list[tuple[float, str]], seed: int) -> list[float]:
    """Each measure on the test rows."""
    torch.manual_seed(seed)
    network, (inputs, labels) = job.network(), job.fitting
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    passes = [torch.randperm(len(labels)) for _ in range(job.steps * job.batch_size // len(labels) + 1)]
    best = [(math.inf, math.inf)] * len(measures)
    for step, rows in enumerate(torch.cat(passes).split(job.batch_size)[: job.steps], 1):
        optimizer.param_groups[0]["lr"] = 0.005 * (1 + math.cos(math.pi * step / job.steps)) / 2
        optimizer.zero_grad()
        criterion(network(inputs[rows]), labels[rows]).backward()
        optimizer.step()
        if step % (job.steps // job.checks) == 0:
            with torch.no_grad():
                pairs = [(network(x), y) for x, y in (job.stopping, job.test)]
            found = [tuple(at_equal_coverage(*pair, *measure) for pair in pairs) for measure in measures]
            best = list(map(min, best, found))
    return [test for _, test in best]


def main() -> None:
    tasks = {task.__name__: task for task in (untuned, tuned, tables, images, forecast)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of NAME.parquet, label last")
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    if options.data is None and {"tables", "forecast"} & {*options.tasks}:
        parser.error("the tasks tables and forecast need --data")
    torch.set_num_threads(1)
    print("| Task | Cover | Loss | To squared loss and a shift | Worst set |\n" + "| --- " * 5 + "|")
    for task in options.tasks:
        ratios: dict[tuple[float, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for seed in options.seeds:
            for job in tasks[task](options.data, seed):
                measures = [(cover, loss) for cover in job.covers for loss in LOSSES]
                for measure, shifted in zip(
                    measures, trained(job, nn.MSELoss(), measures, seed), strict=True
                ):
                    cover, loss = measure
                    (ours,) = trained(
                        job, CoverLoss(nn.MSELoss() if loss == "squared" else loss, cover), [measure], seed
                    )
                    ratios[measure][job.name].append(math.log(ours / shifted))
        for (cover, loss), by_set in ratios.items():
            means = {name: np.mean(values) for name, values in by_set.items()}
            worst = max(means, key=means.__getitem__)
            overall = math.exp(np.mean(list(means.values())))
            found = f"{overall:.3f} | {math.exp(means[worst]):.2f}, `{worst}`"
            print(f"| {task} | {cover:.0%} | {loss} | {found} |", flush=True)


if __name__ == "__main__":
    main()
