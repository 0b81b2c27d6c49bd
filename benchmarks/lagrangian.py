"""Cooper's proxy-Lagrangian, on the network that coverfit's two named solvers train.

`python -m benchmarks.lagrangian --data FOLDER` gives all three the same rows, weights and steps.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import math
from functools import partial
from pathlib import Path

import cooper
import numpy as np
import torch
from torch import Tensor

from benchmarks.baselines import Predict, Rows, fit_mlp
from benchmarks.protocol import COVER, SETS, Split, loss_at_equal_coverage
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.plain_network import Head
from coverfit.learners.tabular_network import TabularNetwork, network_inputs
from coverfit.learners.task import Task
from coverfit.learners.under_count import Budget, predict, solve
from coverfit.nn.implicit import Batch
from coverfit.nn.losses import named_loss
from coverfit.promise.promise import Promise

EPOCHS = 40
FEWEST_STEPS = 1200
WARM_SHARE = 0.3  # of the steps, on the loss alone
BANDWIDTH = 0.25


class Coverage(cooper.ConstrainedMinimizationProblem):
    """Least squared loss with 90% covered. Weights follow a sigmoid, and the multiplier the true count."""

    def __init__(self) -> None:
        super().__init__()
        self.cover = cooper.Constraint(
            cooper.ConstraintType.INEQUALITY, multiplier=cooper.multipliers.DenseMultiplier(1)
        )
        self.spread = torch.tensor(1.0)

    def compute_cmp_state(self, margins: Tensor, constrained: bool) -> cooper.CMPState:
        # In units of the errors' running spread, one multiplier step size suits every data set.
        self.spread = self.spread.lerp((margins - margins.mean()).abs().mean().detach(), 0.1)
        margins = margins / self.spread
        shortfall = cooper.ConstraintState(
            violation=(COVER - torch.sigmoid(margins / BANDWIDTH).mean())[None],
            strict_violation=(COVER - (margins >= 0).float().mean())[None],
        )
        return cooper.CMPState(margins.square().mean(), {self.cover: shortfall} if constrained else {})


def fit_cooper(fitting: Rows, stopping: Rows, seed: int) -> Predict:
    """Keeps the iterate with the least loss at equal coverage on the stopping rows."""
    features, labels = fitting
    torch.manual_seed(seed)
    scaler, centre, spread = Scaler.robust(features.numbers), labels.mean(), labels.std()
    (numbers, categories), targets = (
        network_inputs(scaler, features),
        torch.tensor((labels - centre) / spread).float(),
    )
    body, problem = TabularNetwork(scaler.width, features.cardinalities, 1, seed=seed), Coverage()

    pieces = math.ceil(len(labels) / 256)
    epochs = max(EPOCHS, FEWEST_STEPS // pieces)
    primal = torch.optim.Adam(body.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        primal, 0.005, total_steps=epochs * pieces, pct_start=0.1, cycle_momentum=False
    )
    dual = torch.optim.SGD(problem.dual_parameters(), lr=1.0, maximize=True)
    optimizer = cooper.optim.SimultaneousOptimizer(problem, primal, dual)

    @torch.no_grad()
    def bounds(body: TabularNetwork, tensors: tuple[Tensor, Tensor]) -> np.ndarray:
        return body(*tensors)[0, :, 0].double().numpy() * spread + centre

    least, best, held = math.inf, body, network_inputs(scaler, stopping[0])
    for epoch in range(epochs):
        for rows in torch.randperm(len(labels)).tensor_split(pieces):
            margins = body(numbers[rows], categories[rows])[0, :, 0] - targets[rows]
            optimizer.roll({"margins": margins, "constrained": epoch >= WARM_SHARE * epochs})
            schedule.step()
        loss = loss_at_equal_coverage(bounds(body, held), stopping[1], "squared")
        if loss < least:
            least, best = loss, copy.deepcopy(body)
    return lambda features: bounds(best, network_inputs(scaler, features))


def fit_solver(fitting: Rows, stopping: Rows, seed: int, solver: str) -> Predict:
    """One of coverfit's solvers, with Cooper's rows, starting weights and number of steps."""
    features, labels = fitting
    centre, spread = labels.mean(), labels.std()
    task = Task(Promise(), (COVER,), named_loss("squared", "upper", (COVER,)), seed=seed, solver=solver)
    head = Head(features, task)

    def batch(rows: Rows) -> Batch:
        targets = torch.tensor((rows[1] - centre) / spread).float()
        return Batch(head.inputs(rows[0]), targets, torch.zeros(len(targets), 0, dtype=torch.int64), None)

    pieces = math.ceil(len(labels) / 256)
    torch.manual_seed(seed)
    budget = Budget(max(EPOCHS, FEWEST_STEPS // pieces) * pieces, 0.005, 256)
    solve(head, batch(fitting), batch(stopping), task, budget)
    return lambda features: predict(head, head.inputs(features)).double().numpy().ravel() * spread + centre


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of NAME.parquet, label last")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    torch.set_num_threads(1)
    methods = {"Cooper": fit_cooper, "MLP": fit_mlp}
    methods |= {solver: partial(fit_solver, solver=solver) for solver in ("implicit", "alternating")}
    losses: dict[str, list[float]] = {name: [] for name in methods}
    for seed, name in itertools.product(options.seeds, SETS):
        split = Split(options.data, name, seed)
        fitting, stopping, (features, labels) = map(
            split.encoded, (split.fitting, split.stopping, split.test)
        )
        for method, fit in methods.items():
            losses[method].append(
                loss_at_equal_coverage(fit(fitting, stopping, seed)(features), labels, "squared")
            )
        print(f"{name:20}", *(f"{method} {found[-1]:<10.4g}" for method, found in losses.items()), flush=True)
    for ours, other in itertools.product(("implicit", "alternating"), ("Cooper", "MLP")):
        ratios = np.divide(losses[ours], losses[other])
        print(f"{ours} to {other}: {np.exp(np.log(ratios).mean()):.3f}, and at worst {ratios.max():.2f}")


if __name__ == "__main__":
    main()
