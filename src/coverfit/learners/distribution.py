"""Quantile regression at all levels at once, by an ensemble of networks with one member for each fold."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coverfit.graphs.formulas.networks import Distribution
from coverfit.graphs.formulas.quantiles import LEVELS, LOG_GAPS, MASSES, SCORES, SHAPE_OUTPUTS, SLOPES, SUMS
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.folds import Fold, in_row_order
from coverfit.learners.tabular_network import Layers, Muon, Replayed, TabularNetwork, batches, network_inputs
from coverfit.learners.task import Sample, Task

CHECKS = 20  # evaluations on the held rows in a whole run
PATIENCE = 4  # checks without a gain, before stopping
MOST_STEPS = 6000
CHUNK = 2048
CENTRE_POWER = 1.5  # of the errors that judge a mean: a few huge ones must not decide


@dataclass(frozen=True)
class Recipe:
    stage: str  # its name in progress reports
    layers: Layers
    effort: float  # steps, per square root of the rows
    pace: float = 1.0  # multiplies the learning rates
    for_centre: bool = False  # a later stage estimates the spread anew, so only the mean decides when to stop


class Start(NamedTuple):
    """What other models say of the rows."""

    anchors: np.ndarray  # (rows, models) their out-of-fold predictions
    blend: np.ndarray  # (models,) the mix of them that the median starts at
    derived: int  # how many leading number columns they supplied


class Fitted(NamedTuple):
    distribution: Distribution
    quantiles: np.ndarray  # (held rows, levels) out of fold
    means: np.ndarray  # (folds, rows) each member's, on all rows; empty unless the recipe is `for_centre`


class Quantiles(torch.nn.Module):
    """`formulas.quantiles.mean_quantiles` for each member on its own, with gradients, and its loss."""

    slopes: Tensor
    sums: Tensor
    levels: Tensor
    emphasis: Tensor
    masses: Tensor

    def __init__(self, unit: float, atom: float = -math.inf) -> None:
        super().__init__()
        self.unit, self.atom = unit, atom
        # Between equal weight on every score and on every level: the tails matter, but hold few rows.
        emphasis = np.sqrt(MASSES)
        constants = {
            "slopes": SLOPES,
            "sums": unit * SUMS,
            "levels": LEVELS,
            "masses": MASSES,
            "emphasis": emphasis / (unit * emphasis @ np.exp(-(SCORES**2) / 2)),
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, outputs: Tensor, anchors: Tensor) -> Tensor:
        """Map `(..., SHAPE_OUTPUTS + anchors)` and anchors `(..., anchors)` to quantiles `(..., levels)`."""
        shift, shape, gates = outputs.split([1, SHAPE_OUTPUTS - 1, anchors.shape[-1]], -1)
        median = self.unit * shift
        if anchors.shape[-1]:
            median = median + (gates.softmax(-1) * anchors).sum(-1, keepdim=True)
        return median + (shape @ self.slopes).clamp(*LOG_GAPS).exp() @ self.sums

    def mean(self, quantiles: Tensor) -> Tensor:
        return quantiles.clamp(min=self.atom) @ self.masses

    def pinball(self, quantiles: Tensor, labels: Tensor) -> Tensor:
        """Each row's pinball loss, summed over the levels; of order 1 when `unit` is the labels' spread."""
        if self.atom > -math.inf:  # Powell's censored quantiles: all that lie below the atom stand for it
            quantiles = quantiles.clamp(min=self.atom)
        margins = quantiles - labels[..., None]
        # The slope is a constant on either side, so the backward pass is a single product.
        slopes = margins.detach().sign().mul_(0.5).add_(0.5 - self.levels)
        return (margins * slopes) @ self.emphasis


class _Rows:
    """A sample on the device. `rows` are `(batch,)`, or each member's own `(members, batch)`."""

    def __init__(
        self, sample: Sample, scaler: Scaler, anchors: np.ndarray, head: Quantiles, device: torch.device
    ) -> None:
        self.head = head.to(device)
        self.numbers, self.categories = network_inputs(scaler, sample.features, device)
        self.labels, self.anchors, self.weights = (
            torch.tensor(values, dtype=torch.float32, device=device)
            for values in (sample.labels, anchors, sample.row_weights)
        )

    def quantiles(self, network: TabularNetwork, rows: Tensor) -> Tensor:
        """`(members, batch, levels)`."""
        return self.head(network(self.numbers[rows], self.categories[rows]), self.anchors[rows])

    def means(self, network: TabularNetwork, rows: Tensor) -> Tensor:
        return self.head.mean(self.quantiles(network, rows))

    def pinball(self, network: TabularNetwork, rows: Tensor) -> Tensor:
        losses = self.head.pinball(self.quantiles(network, rows), self.labels[rows])
        return (losses * self.weights[rows]).mean(1)

    def error_of_mean(self, network: TabularNetwork, rows: Tensor) -> Tensor:
        distances = (self.means(network, rows) - self.labels[rows]).abs()
        return (distances**CENTRE_POWER * self.weights[rows]).mean(1) ** (1 / CENTRE_POWER)


def fit_distribution(
    sample: Sample,
    folds: list[Fold],
    task: Task,
    recipe: Recipe,
    start: Start | None = None,
    atom: float = -math.inf,
) -> Fitted:
    anchors, blend, derived = start or Start(np.empty((len(sample), 0)), np.empty(0), 0)
    scaler = Scaler.robust(sample.features.numbers, derived)
    unit = max(1.25 * float(np.abs(sample.labels - anchors @ blend).mean()), 1e-6)
    layers = recipe.layers._replace(
        # Up to some thousand rows, 32 units did as well as 64, in half the time.
        width=min(recipe.layers.width, 8 * max(round(len(sample) ** 0.25 / 2), 4)),
        # Wide tables get fewer waves for each column, which bounds the cost of a step.
        frequencies=min(recipe.layers.frequencies, max(400 // max(scaler.width, 1), 2)),
        # Fine detail takes rows to learn; with few, fast waves only fit the noise.
        fastest=float(np.clip(math.sqrt(len(sample)) / 2, 4, 60)),
    )
    cardinalities, outputs = sample.features.cardinalities, SHAPE_OUTPUTS + len(blend)
    network = TabularNetwork(scaler.width, cardinalities, outputs, layers, len(folds), task.seed)
    network.biases[-1].data[:, SHAPE_OUTPUTS:, 0] = torch.tensor(blend).log()
    data = _Rows(sample, scaler, anchors, Quantiles(unit, atom), task.device)
    with torch.enable_grad():
        network = _train(network.to(task.device), data, folds, task, recipe)

    def in_chunks(output: Callable[[TabularNetwork, Tensor], Tensor], rows: np.ndarray) -> np.ndarray:
        size = CHUNK // 4 if data.labels.is_cpu else 16 * CHUNK
        chunks = torch.as_tensor(rows, device=task.device).split(size, -1)
        return torch.cat([output(network, chunk) for chunk in chunks], 1).cpu().double().numpy()

    longest = max(len(fold.held) for fold in folds)
    padded = in_chunks(data.quantiles, np.array([np.resize(fold.held, longest) for fold in folds]))
    quantiles = in_row_order(folds, [own[: len(fold.held)] for own, fold in zip(padded, folds, strict=True)])
    means = in_chunks(data.means, np.arange(len(sample))) if recipe.for_centre else np.empty((len(folds), 0))
    kept = [member for member, fold in enumerate(folds) if fold.kept]
    return Fitted(Distribution(network.trained(scaler).only(kept), unit), quantiles, means)


def _train(
    network: TabularNetwork, data: _Rows, folds: list[Fold], task: Task, recipe: Recipe
) -> TabularNetwork:
    """Early stopping on an exponential moving average of the weights (Polyak averaging).

    All members stop together. One choice made on all rows leaks next to nothing into the out-of-fold
    predictions, and it also serves a member that holds no rows out.
    """
    count, judge = len(data.labels), data.error_of_mean if recipe.for_centre else data.pinball
    # Large data seldom stop early and take larger batches, so their steps grow more slowly.
    steps = recipe.effort * math.sqrt(count) * min(25_000 / count, 1) ** 0.15
    stride = math.ceil(min(steps, MOST_STEPS) / CHECKS)
    size = int(np.clip(min(256 * (count / 16_000) ** 0.25, 2.5 * math.sqrt(count)), 32, 1024))
    random = np.random.default_rng(task.seed)
    streams = [batches(fold.fitted, size, random) for fold in folds]
    judges = [member for member, fold in enumerate(folds) if len(fold.held)]
    held_size = min(max(len(fold.held) for fold in folds), CHUNK if count < 50_000 else 4 * CHUNK)
    held_rows = [np.resize(random.permutation(fold.held), held_size) for fold in folds]
    held = torch.as_tensor(np.array(held_rows), device=task.device)

    optimiser = Muon(network, stride * CHECKS, recipe.pace)
    average = copy.deepcopy(network).requires_grad_(False)
    weights = zip(average.parameters(), network.parameters(), strict=True)
    pairs = [(mean, weight.detach()) for mean, weight in weights if weight.numel()]
    best, best_check = [mean.clone() for mean, _ in pairs], 0
    least = float(judge(average, held)[judges].mean())

    @Replayed
    def step(batch: Tensor) -> None:
        optimiser.step(data.pinball(network, batch).sum())
        pace = (4 / (optimiser.done + 3)).clamp(min=1 / stride)
        for mean, weight in pairs:
            mean.lerp_(weight, pace)

    for check in range(CHECKS):
        drawn = np.array([[next(stream) for stream in streams] for _ in range(stride)])
        for batch in torch.as_tensor(drawn, device=task.device):
            step(batch)
        loss = float(judge(average, held)[judges].mean())
        # The latest rows may hold a change that no held rows can validate, and that takes time to learn.
        if loss < least or (len(judges) < len(folds) and check < CHECKS // 3):
            best, least, best_check = [mean.clone() for mean, _ in pairs], loss, check
        elif check - best_check >= PATIENCE and loss > 1.003 * least:
            break
        task.progress(recipe.stage, check / CHECKS)
    task.progress(recipe.stage, 1.0)
    for (mean, _), kept in zip(pairs, best, strict=True):
        mean.copy_(kept)
    return average
