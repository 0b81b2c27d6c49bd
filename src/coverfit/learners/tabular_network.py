"""The tabular network, several independent members side by side, and the optimiser that trains it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from coverfit.graphs.formulas.networks import CATEGORY_SIZE, PERIODIC_SIZE, Network
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.tables.encoding import Features

ADAM_RATE = 0.015
LAST_BIAS_RATE = 0.06  # the outputs' usual values may lie far from where they start
MATRIX_RATE = 0.05
MOMENTUM = 0.9
WARM_UP = 0.05
ADAM_SETTINGS: dict[str, Any] = {"beta1": MOMENTUM, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.0}
ADAM_SETTINGS |= {"amsgrad": False, "maximize": False, "fused": True}
EAGER_STEPS = 2  # CUDA's libraries set themselves up in the first, which cannot be captured


class Layers(NamedTuple):
    width: int = 128
    depth: int = 3
    frequencies: int = 12  # of each number's periodic embedding
    fastest: float = 4.0  # their typical sizes start between 1 and this


DEFAULT_LAYERS = Layers()


class TabularNetwork(nn.Module):
    """An MLP on periodic embeddings of the numbers and learned embeddings of the categories.

    Each number `x` enters as itself and as a learned mix of `cos(frequency * x + phase)`, which lets the
    network bend sharply along one column (Gorishniy et al. 2022; Holzmüller et al. 2024). Members share no
    weights, and the last layer starts at 0. The global random state is not touched.
    """

    def __init__(
        self,
        numbers: int,
        cardinalities: Sequence[int],
        outputs: int,
        layers: Layers = DEFAULT_LAYERS,
        members: int = 1,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.members = members
        width, depth, frequencies, fastest = layers
        generator = torch.Generator().manual_seed(seed)

        def normal(spread: float, *shape: int) -> nn.Parameter:
            return nn.Parameter(spread * torch.randn(shape, generator=generator, dtype=torch.float32))

        columns = members * numbers
        self.frequencies = normal(1.0, columns, frequencies, 1)
        # Slow waves follow trends, and fast ones resolve single values.
        self.frequencies.data *= torch.logspace(0, math.log10(fastest), frequencies)[:, None]
        self.phases = normal(math.pi, columns, frequencies, 1)
        self.mixes = normal(0.3 / math.sqrt(max(frequencies, 1)), columns, PERIODIC_SIZE, frequencies)
        self.table = normal(0.05, members * sum(cardinalities), CATEGORY_SIZE)
        sizes = torch.tensor(list(cardinalities) * members, dtype=torch.int64)
        self.starts: Tensor
        starts = (sizes.cumsum(0) - sizes).view(members, 1, len(cardinalities))
        self.register_buffer("starts", starts, persistent=False)

        inputs = numbers * (1 + PERIODIC_SIZE * bool(frequencies)) + len(cardinalities) * CATEGORY_SIZE
        self.gains = nn.Parameter(torch.ones(members, 1, inputs, dtype=torch.float32))
        fans = [inputs, *[width] * depth]
        hidden = [normal(1 / math.sqrt(max(fan, 1)), members, width, fan) for fan in fans[:-1]]
        self.weights = nn.ParameterList([*hidden, normal(0, members, outputs, fans[-1])])
        self.biases = nn.ParameterList(
            [*(normal(0.1, members, width, 1) for _ in hidden), normal(0, members, outputs, 1)]
        )

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        """Map `(rows, columns)`, or `(members, rows, columns)`, to `(members, rows, outputs)`."""
        rows = numbers.shape[-2]
        # With rows last, every embedding and layer is one batched product, with no copy in between.
        parts = [numbers.expand(self.members, -1, -1).mT.contiguous()]
        if self.frequencies.numel():
            waves = torch.addcmul(self.phases, self.frequencies, parts[0].view(-1, 1, rows)).cos()
            parts.append(torch.bmm(self.mixes, waves).view(self.members, -1, rows))
        if self.table.numel():
            parts.append(nn.functional.embedding(categories + self.starts, self.table).flatten(2).mT)
        first, *weights = self.weights
        hidden = torch.baddbmm(self.biases[0], first * self.gains, torch.cat(parts, 1))
        for layer, weight in enumerate(weights, 1):
            hidden = torch.baddbmm(self.biases[layer], weight, nn.functional.silu(hidden))
        return hidden.mT

    def trained(self, scaler: Scaler) -> Network:
        """The weights so far, as the formula that predicts with them."""
        return Network.of(scaler, {name: value.cpu().numpy() for name, value in self.state_dict().items()})


def network_inputs(
    scaler: Scaler, features: Features, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """Scaled numbers `(rows, width)`, and category codes `(rows, text columns)`."""
    return (
        torch.as_tensor(scaler.squashed(features.numbers), dtype=torch.float32, device=device),
        torch.tensor(features.categories, dtype=torch.int64, device=device),
    )


class Muon:
    """Muon (Jordan et al. 2024) for the hidden matrices and Adam for the rest, over one triangular cycle.

    Muon steps along the momentum with its singular values evened out, which here reaches in hundreds of
    steps what Adam does not in thousands. `torch.optim.Muon` takes no stack of matrices, as members need.
    """

    def __init__(self, network: TabularNetwork, steps: int, pace: float = 1.0) -> None:
        self.steps, self.pace = steps, pace
        *self.matrices, last = network.weights
        self.momenta = [torch.zeros_like(matrix) for matrix in self.matrices]
        embeddings = network.frequencies, network.phases, network.mixes, network.table
        *biases, last_bias = network.biases
        others = [each for each in (*embeddings, network.gains, last, *biases) if each.numel()]
        self.adams = _Adam(others, ADAM_RATE), _Adam([last_bias], LAST_BIAS_RATE)
        self.done = last.new_zeros(())  # on the device, since a replayed step would skip a count in Python

    def step(self, objective: Tensor) -> None:
        rate = torch.minimum((self.done + 1) / WARM_UP, self.steps - self.done) * (self.pace / self.steps)
        self.done += 1
        objective.backward()
        with torch.no_grad():
            for each in self.adams:
                each.step(rate)
            for matrix, momentum in zip(self.matrices, self.momenta, strict=True):
                gradient = _taken_gradient(matrix)
                momentum.lerp_(gradient, 1 - MOMENTUM)
                matrix.addcmul_(orthogonalise(gradient.lerp_(momentum, MOMENTUM)), rate, value=-MATRIX_RATE)


class _Adam:
    """PyTorch's fused step. Its optimiser class imports the compiler, which is slower than a small fit."""

    def __init__(self, weights: list[Tensor], rate: float) -> None:
        self.weights, self.rate = weights, rate
        self.moments = [[torch.zeros_like(each) for each in weights] for _ in range(2)]
        self.counts = [each.new_zeros(()) for each in weights]

    def step(self, pace: Tensor) -> None:
        gradients, (means, squares) = list(map(_taken_gradient, self.weights)), self.moments
        adam(self.weights, gradients, means, squares, [], self.counts, lr=pace * self.rate, **ADAM_SETTINGS)


def _taken_gradient(weight: Tensor) -> Tensor:
    gradient, weight.grad = weight.grad, None
    assert gradient is not None
    return gradient


class Replayed:
    """A training step on a batch of row numbers. On a GPU it is captured once, and replayed as a CUDA graph.

    These networks are so small that launching their kernels one by one would take most of the time.
    """

    def __init__(self, step: Callable[[Tensor], None]) -> None:
        self.step, self.calls = step, 0

    def __call__(self, batch: Tensor) -> None:
        self.calls += 1
        if not batch.is_cuda or self.calls <= EAGER_STEPS:
            self.step(batch)
            return
        with torch.cuda.device(batch.device):
            if self.calls == EAGER_STEPS + 1:
                self.graph, self.batch = torch.cuda.CUDAGraph(), torch.empty_like(batch)
                # Another thread's own work on the card must not spoil the capture.
                with torch.cuda.graph(
                    self.graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
                ):
                    self.step(self.batch)
            self.batch.copy_(batch)
            self.graph.replay()


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each of `(members, rows, columns)` towards 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    matrices = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(3):
        gram = torch.bmm(matrices, matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


def batches(rows: np.ndarray, size: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Endless batches of exactly `size` of `rows`, shuffled anew for each pass."""
    waiting = rows[:0]
    while True:
        while len(waiting) < size:
            waiting = np.concatenate([waiting, random.permutation(rows)])
        yield waiting[:size]
        waiting = waiting[size:]
