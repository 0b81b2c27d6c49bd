"""The cheapest bounds that cover a share of rows, given each row's distribution.

Each row takes the bound `a` that minimises the Lagrangian `E[loss(a, Y)] - multiplier * P(a covers Y)`.
The multiplier is set so that the share is met, overall and in every group.
Bounds are named by their normal score in the row's distribution, counted towards the covered side.
A small network then imitates them, so that prediction needs no loss function.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from coverfit.graphs.formulas.networks import POLICY_OUTLINE, Policy, outline_of
from coverfit.graphs.formulas.quantiles import LEVELS, MASSES, MIDDLE, NO_ATOM, SCORES, STEP, Atom, at_scores
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.tabular_network import Layers, Muon, Replayed, TabularNetwork, batches, network_inputs
from coverfit.learners.task import Sample, Task

# The weight, in rows, of two priors: that the distributions are right, and that groups share one multiplier.
PRIOR_ROWS = 20.0
LEAST_MISSES = 50  # no row aims at so many times fewer misses than are promised
SWEEPS = 3
HALVINGS = 14
CHUNK_CELLS = 400_000
STAGE = "Choosing the bounds"
MOST_ROWS = 6000
RUNG_HALVINGS = 8  # any multiplier gives a point of the path, and the count finds out which
RUNG_WEIGHT = 0.1
MOST_GROUPED_ROWS = 40_000  # each group's multiplier needs rows of its own
LAYERS = Layers(width=32, depth=2, frequencies=0)


def fit_policy(quantiles: np.ndarray, sample: Sample, task: Task, atom: Atom = NO_ATOM) -> Policy:
    """Learn the cheapest bounds for out-of-fold `quantiles`, `(rows, levels)`."""
    task.progress(STAGE, 0.0)
    random = np.random.default_rng(task.seed)
    grouped = bool(sample.groups.shape[1])
    rows = np.sort(random.permutation(len(sample))[: MOST_GROUPED_ROWS if grouped else MOST_ROWS])
    quantiles, sample = quantiles[rows], sample[rows]
    scores = cheapest_scores(quantiles, sample, task, atom)
    # The promised shares take most of the network's attention, however many rungs there are.
    attention = np.tile([1.0] * len(task.shares) + [RUNG_WEIGHT] * len(task.rungs), len(task.promise.signs))
    weights = torch.tensor(attention / attention.sum(), dtype=torch.float32, device=task.device)
    task.progress(STAGE, 0.5)

    usual = np.median(scores, 0)
    described = outline_of(quantiles, sample.features, grouped)
    scaler = Scaler.robust(described.numbers, derived=len(POLICY_OUTLINE))
    numbers, categories = network_inputs(scaler, described, task.device)
    targets = torch.tensor((scores - usual).reshape(len(rows), -1), dtype=torch.float32, device=task.device)
    network = TabularNetwork(scaler.width, described.cardinalities, usual.size, LAYERS, seed=task.seed)
    network.to(task.device)
    steps = min(60 + len(rows) // 10, 500) if grouped else min(40 + len(rows) // 20, 200)
    stream, optimiser = batches(np.arange(len(rows)), min(len(rows), 512), random), Muon(network, steps)

    @Replayed
    @torch.enable_grad()
    def step(batch: torch.Tensor) -> None:
        outputs = network(numbers[batch], categories[batch])[0]
        errors = torch.nn.functional.smooth_l1_loss(outputs, targets[batch], reduction="none", beta=0.2)
        optimiser.step(errors.mean(0) @ weights)

    for batch in torch.as_tensor(np.array([next(stream) for _ in range(steps)]), device=task.device):
        step(batch)
    task.progress(STAGE, 1.0)
    signs = list(task.promise.signs)
    floors = floor_scores((*task.shares, *task.rungs), len(signs))
    if task.promise.fill_rate:  # its quantile may lie anywhere
        floors[0] = SCORES[0]
    return Policy(network.trained(scaler), usual, floors, signs, grouped, atom)


def floor_scores(shares: tuple[float, ...], ends: int) -> np.ndarray:
    """An end's least score, `(shares,)`: no row's chance of a miss is over three times the promised one."""
    chances = np.maximum(np.minimum(0.5, np.square(shares)), 3 * np.array(shares) - 2)
    return ndtri(chances if ends == 1 else (1 + chances) / 2).clip(SCORES[0], SCORES[-1])


def _first_place(floor: float) -> int:
    """Among the scores: the last one at or below `floor`, but with at least three to choose from."""
    return min(int(floor / STEP + MIDDLE), len(SCORES) - 3)


def cheapest_scores(quantiles: np.ndarray, sample: Sample, task: Task, atom: Atom = NO_ATOM) -> np.ndarray:
    """The cheapest bounds' scores `(rows, ends, shares and rungs)`, from out-of-fold `quantiles`."""
    signs, shares = np.array(task.promise.signs), (*task.shares, *task.rungs)
    # An upper end on the atom covers all of it, at any score. So it takes the lowest, far from the jump.
    least = np.outer([np.interp(atom.value, row, LEVELS, left=0) for row in quantiles], signs > 0)
    quantiles, sample = atom.opened(quantiles), replace(sample, labels=atom.opened(sample.labels))
    # The pinball loss is least at each row's own quantile, whatever the share.
    own = ndtri(np.array(shares) if len(signs) == 1 else (1 + np.array(shares)) / 2)
    scores = np.tile(own, (len(sample), len(signs), 1))
    if task.promise.fill_rate:
        scores[:, :, 0] = _fill_rate_score(quantiles, sample, task)
        return scores
    costs, floors = expected_losses(quantiles, sample.labels, task), floor_scores(shares, len(signs))
    for index, share in enumerate(task.shares if task.loss.name == "pinball" else shares):
        is_rung = index >= len(task.shares)
        rows = _Rows(quantiles, sample, signs, least)
        scores[:, :, index] = _Lagrangian(
            costs[..., 0 if is_rung else index], rows, share, floors[index]
        ).solve(is_rung)
    # Rows that rest on a limit are all covered, and the count will not let them hand their misses to others.
    if task.loss.name == "pinball" and atom.depth and task.promise.side == "upper":
        scores = np.maximum(scores, own)
    return scores


def _fill_rate_score(quantiles: np.ndarray, sample: Sample, task: Task) -> float:
    """The least stock for a fill rate puts every row at the same quantile."""
    link, weights = task.scale.link, sample.row_weights
    stocks, labels = (link.to_labels(task.scale.raw(each)) for each in (quantiles, sample.labels))
    met = weights @ np.clip(stocks, 0, labels.clip(min=0)[:, None])
    return float(np.interp(task.promise.shares[0] * (weights @ labels), met, SCORES))


class _Rows(NamedTuple):
    quantiles: np.ndarray
    sample: Sample
    signs: np.ndarray
    least: np.ndarray  # (rows, ends): the chance with which an end covers at any score


def expected_losses(quantiles: np.ndarray, labels: np.ndarray, task: Task) -> np.ndarray:
    """The expected loss with one end at each score, `(rows, ends, scores, shares)`.

    An interval's loss adds up over its ends, so each end is evaluated with the other one at the median.
    """
    signs, shares = task.promise.signs, len(task.shares)
    # A loss need not be defined for labels unlike any that were seen.
    outcomes = torch.tensor(quantiles.clip(labels.min(), labels.max()), dtype=torch.float32)
    masses, candidates = torch.tensor(MASSES, dtype=torch.float32), torch.tensor(quantiles).float()
    first = _first_place(floor_scores((*task.shares, *task.rungs), len(signs)).min())
    costs = np.full((len(quantiles), len(signs), len(SCORES), shares), np.inf, dtype=np.float32)
    chunk = CHUNK_CELLS // (len(SCORES) * len(signs) * shares) + 1
    for start in range(0, len(quantiles), chunk):
        rows = slice(start, start + chunk)
        drawn = outcomes[rows].to(task.device)
        for end, sign in enumerate(signs):
            for place in range(first, len(SCORES)):
                columns = [MIDDLE] * len(signs)
                columns[end] = MIDDLE + int(sign) * (place - MIDDLE)
                bounds = candidates[rows, columns].to(task.device).repeat_interleave(len(SCORES), 0)
                losses = task.loss(bounds[..., None].expand(-1, -1, shares), drawn.flatten())
                losses = losses.detach().float().reshape(len(drawn), -1, shares).cpu()
                costs[rows, end, place] = torch.einsum("rls,l->rs", losses, masses).numpy()
    return costs


class _Lagrangian:
    """Minimises one share's expected loss, subject to covering that share of all rows and of each group."""

    def __init__(self, costs: np.ndarray, rows: _Rows, share: float, floor: float) -> None:
        self.quantiles, self.sample, self.signs, self.least = _, sample, signs, least = rows
        self.share, self.floor = share, floor
        self.first = _first_place(floor)
        # Where the loss hardly grows, a bound would otherwise run far out into a tail that nobody has seen.
        last = MIDDLE + math.ceil(-ndtri((1 - share) / LEAST_MISSES / len(signs)) / STEP) + 1
        costs = np.nan_to_num(costs[..., self.first : last], nan=1e30, posinf=1e30, neginf=1e30)
        self.costs = costs - costs.min(-1, keepdims=True)
        # Less 1, so that float32 keeps the levels in the far tail apart.
        self.levels = (np.maximum(LEVELS[self.first : last], least[..., None]) - 1).astype(np.float32)
        self.weights = sample.row_weights
        rises = np.ptp(self.costs[..., : max(MIDDLE + 6 - self.first, 3)], axis=-1)
        self.unit = 0.3 * float(np.median(rises[rises > 0])) if rises.any() else 1e-3

    def solve(self, roughly: bool = False) -> np.ndarray:
        """The scores `(rows, ends)`. A row's multiplier is `unit * sinh(common term + its groups' terms)`."""
        rows = len(self.sample)
        halvings = RUNG_HALVINGS if roughly else HALVINGS
        common = self._bisect(np.zeros(rows), np.zeros(rows, dtype=np.int64), 24.0, 0.0, halvings)
        if roughly:
            return self._choose(common)
        columns = self.sample.groups.T
        terms = np.zeros((len(columns), rows))
        penalty = PRIOR_ROWS * self.share * (1 - self.share)
        for _ in range(SWEEPS if len(columns) > 1 else 1):
            for column, codes in enumerate(columns):
                others = common + terms.sum(0) - terms[column]
                terms[column] = self._bisect(others, codes, reach=8.0, penalty=penalty)
        return self._choose(common + terms.sum(0))

    def _bisect(
        self, others: np.ndarray, codes: np.ndarray, reach: float, penalty: float, halvings: int = HALVINGS
    ) -> np.ndarray:
        """Bisect for each group's term of the Lagrange multiplier, all at once. Returns each row's term.

        A group's coverage is its counted one, shrunk towards the one that the distributions expect.
        """
        totals = np.bincount(codes, self.weights)
        credibility = (totals / (totals + PRIOR_ROWS / min(self.share, 1 - self.share)))[codes]
        terms = np.zeros(len(totals))
        for _ in range(halvings):
            scores = self._choose(others + terms[codes])
            bounds = at_scores(self.quantiles, scores * self.signs)
            covered = (self.signs * (bounds - self.sample.labels[:, None]) >= 0).all(1)
            expected = 1 - np.minimum(ndtr(-scores), 1 - self.least).sum(1)
            excess = self.weights * (credibility * covered + (1 - credibility) * expected - self.share)
            reach /= 2
            terms -= reach * np.sign(np.bincount(codes, excess) + penalty * terms)
        return terms[codes]

    def _choose(self, terms: np.ndarray) -> np.ndarray:
        """Each row's scores that minimise its Lagrangian."""
        multipliers = (self.unit * np.sinh(terms)).astype(np.float32)
        net = self.costs - multipliers[:, None, None] * self.levels
        places = net.argmin(-1, keepdims=True)
        # The vertex of a parabola through three neighbours makes the choice continuous in the multiplier.
        centres = places.clip(1, net.shape[-1] - 2)
        before, at, after = (np.take_along_axis(net, centres + step, -1) for step in (-1, 0, 1))
        bend = before - 2 * at + after
        vertices = centres + (before - after).clip(-2 * bend, 2 * bend) / np.maximum(2 * bend, 1e-30)
        places = np.where(bend > 0, vertices, places)[..., 0]
        return (STEP * (places + self.first - MIDDLE)).clip(min=self.floor)
