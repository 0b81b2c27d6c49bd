"""The tabular network: several independent members, computed side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

CATEGORY_SIZE = 8
PERIODIC_SIZE = 3


class Body(nn.Module):
    """An MLP on periodic embeddings of the numbers and learned embeddings of the categories.

    Each number `x` enters as itself and as a learned mix of `cos(frequency * x + phase)`, which lets the
    network bend sharply along one column (Gorishniy et al. 2022; Holzmüller et al. 2024). Members share no
    weights. The waves' typical frequencies start between 1 and `fastest`, and the last layer starts at 0.
    The global random state is not touched.
    """

    def __init__(
        self,
        numbers: int,
        cardinalities: Sequence[int],
        outputs: int,
        members: int = 1,
        width: int = 128,
        depth: int = 3,
        frequencies: int = 12,
        seed: int = 0,
        fastest: float = 4.0,
    ) -> None:
        super().__init__()
        self.settings = {
            "numbers": numbers,
            "cardinalities": [int(size) for size in cardinalities],
            "outputs": outputs,
            "members": members,
            "width": width,
            "depth": depth,
            "frequencies": frequencies,
        }
        self.members = members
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

    def state(self) -> dict[str, Any]:
        arrays = {name: value.cpu().numpy().copy() for name, value in self.state_dict().items()}
        return {"settings": self.settings, "parameters": arrays}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Body:
        """A body on the CPU, in the precision that it was saved in."""
        body = cls(**state["settings"])
        parameters = {name: torch.tensor(array) for name, array in state["parameters"].items()}
        body.load_state_dict(parameters, assign=True)
        return body.requires_grad_(False)
