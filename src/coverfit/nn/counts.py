"""What is counted when a row has several outputs: each output, all cells pooled, or whole rows jointly."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from coverfit.errors import CoverfitError, check_choice
from coverfit.promise.arguments import is_count
from coverfit.promise.promise import SIGNS, listed_shares

OVER = ("each", "pooled", "joint")


class Needs(NamedTuple):
    """A batch's conformity scores. A masked unit has the need 0 and the weight 0."""

    parts: Any  # (units, parts, counts)
    units: Any  # (units, 1, counts): the largest of the parts
    part_weights: Any = None
    unit_weights: Any = None


@dataclass(frozen=True)
class Counts:
    """The counts that `CoverLoss`, `CoverMetric` and `calibrate` keep. A `library` is NumPy or PyTorch.

    A unit is what gets counted: a row, or with "pooled" a cell. Its parts must all be covered: an interval's
    ends, and with "joint" a row's cells.
    """

    shares: tuple[float, ...]  # in the user's order
    side: str
    groups: int | None = None
    over: str = "each"

    @classmethod
    def of(cls, cover: Any, side: str, groups: Any, over: str) -> Counts:
        """From a user's arguments."""
        check_choice("side", side, SIGNS)
        shares = tuple(listed_shares(cover, repeats=True))
        if groups is not None and not is_count(groups):
            raise CoverfitError(f"groups must be the number of groups, such as 4; got {groups!r}.")
        check_choice("over", over, OVER)
        if over != "each" and len(shares) > 1:
            raise CoverfitError(
                f"over={over!r} makes one count, so cover must be one share. Or use over='each'."
            )
        return cls(shares, side, None if groups is None else int(groups), over)

    @cached_property
    def ends(self) -> int:
        return len(SIGNS[self.side])

    def arranged(self, values: Any) -> Any:
        """From `(rows, ends, outputs)` to `(units, parts, counts)`."""
        if self.over == "pooled":
            return as_cells(values)
        return values.reshape(len(values), -1, 1) if self.over == "joint" else values

    def restored(self, values: Any, rows: int) -> Any:
        """The inverse of `arranged`."""
        if self.over == "pooled":
            return values.reshape(rows, -1, self.ends).swapaxes(1, 2)
        return values.reshape(rows, self.ends, -1) if self.over == "joint" else values

    def unit_groups(self, groups: torch.Tensor | None, labels: torch.Tensor) -> torch.Tensor | None:
        """Each unit's group, from each row's."""
        if groups is None or self.over != "pooled":
            return groups
        return groups.repeat_interleave(labels.shape[1:].numel())

    def needs(self, bounds: Any, labels: Any, weights: Any, library: Any) -> Needs:
        """Of bounds, labels and weights that are laid out as in `Cells`."""
        rows = bounds.shape[0]
        bounds, labels = bounds.reshape(rows, self.ends, -1), labels.reshape(rows, 1, -1)
        gaps = bounds - labels if self.side == "lower" else labels - bounds
        parts = self.arranged(library.concatenate([-gaps[:, :1], gaps[:, 1:]], 1) if self.ends > 1 else gaps)
        if weights is None:
            return Needs(parts, parts if parts.shape[1] == 1 else library.amax(parts, 1)[:, None])
        weights = self.arranged(library.broadcast_to(weights.reshape(rows, 1, -1), bounds.shape))
        unit_weights = library.amax(weights, 1)[:, None]
        units = library.amax(library.where(weights > 0, parts, -torch.inf), 1)[:, None]
        return Needs(parts, library.where(unit_weights > 0, units, 0), weights, unit_weights)

    def shifts(self, offsets: torch.Tensor) -> torch.Tensor:
        """What offsets `(rows, counts)` add to bounds `(rows, ends, counts)`: each end moves outward."""
        offsets = offsets[:, None]
        if self.side == "both":
            return torch.cat([-offsets, offsets], 1)
        return offsets if self.side == "upper" else -offsets


def as_cells(values: Any) -> Any:
    """From `(rows, ends, outputs)` to `(cells, ends, 1)`."""
    return values.swapaxes(1, 2).reshape(-1, values.shape[1], 1)
