"""Cooper's proxy-Lagrangian, on the network that coverfit's two named solvers train."""

from __future__ import annotations

import copy
import math

import cooper
import numpy as np
import torch
from torch import Tensor

from benchmarks.baselines import Predict, Rows
from benchmarks.protocol import COVER, loss_at_equal_coverage
from coverfit.learners.tabular_network import TabularNetwork, network_inputs
from coverfit.model.formulas.scalers import Scaler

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
    def predict(body: TabularNetwork, tensors: tuple[Tensor, Tensor]) -> np.ndarray:
        return body(*tensors)[0, :, 0].double().numpy() * spread + centre

    least, best, held = math.inf, body, network_inputs(scaler, stopping[0])
    for epoch in range(epochs):
        for rows in torch.randperm(len(labels)).tensor_split(pieces):
            margins = body(numbers[rows], categories[rows])[0, :, 0] - targets[rows]
            optimizer.roll({"margins": margins, "constrained": epoch >= WARM_SHARE * epochs})
            schedule.step()
        loss = loss_at_equal_coverage(predict(body, held), stopping[1], "squared")
        if loss < least:
            least, best = loss, copy.deepcopy(body)
    return lambda features: predict(best, network_inputs(scaler, features))
