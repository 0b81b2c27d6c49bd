"""Line up a module's outputs with its labels, so that nothing broadcasts by accident."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from coverfit.errors import CoverfitError
from coverfit.promise.arrays import Arrays
from coverfit.promise.bounds import distances
from coverfit.promise.promise import SIGNS

PADDING = -100  # the label that PyTorch's and Hugging Face's collators pad with
MASK_ADVICE = "If they are padding, give a mask that is true where a label is real."


class _Tensors(Arrays):
    exp = staticmethod(torch.exp)
    maximum = staticmethod(torch.maximum)
    minimum = staticmethod(torch.minimum)
    rint = staticmethod(torch.round)
    stack = staticmethod(torch.stack)
    where = staticmethod(torch.where)

    @staticmethod
    def constant(value: float, like: Tensor) -> Tensor:
        """An exporter would store a plain number in float32."""
        return like.new_full((1,), value)


TORCH = _Tensors()


def aligned(prediction: Tensor, label: Tensor, ends: int, shares: int) -> tuple[Tensor, Tensor]:
    """Predictions as `(rows, ends, outputs)` and labels as `(rows, outputs or 1)`."""
    rows, outputs = layout(prediction, label, ends, shares)
    return prediction.reshape(rows, ends, outputs), label.reshape(rows, -1)


def layout(prediction: Tensor, label: Tensor, ends: int, shares: int) -> tuple[int, int]:
    """The rows, and the outputs: one for each label of a row, or for each share of a single label."""
    if not isinstance(prediction, Tensor):
        raise CoverfitError(
            f"The prediction must be one tensor; got {type(prediction).__name__}. Pick it from the model's "
            "output. For calibrate, do so in predict=f, where f(module, batch) returns (prediction, label)."
        )
    return _layout(prediction.shape, label.shape, ends, shares)


@lru_cache(maxsize=256)
def _layout(prediction: torch.Size, label: torch.Size, ends: int, shares: int) -> tuple[int, int]:
    if not label.numel():
        raise CoverfitError("A batch has no rows. Skip empty batches.")
    rows, per_row = label[:1].numel(), label[1:].numel()
    expected = squeezed([rows, ends, *(label[1:] if per_row > 1 else [shares])])
    if per_row > 1 and shares not in (1, per_row):
        raise CoverfitError(f"cover lists {shares} shares for {per_row} labels a row. Give one, or one each.")
    if squeezed(prediction) != expected:
        raise CoverfitError(
            f"Predictions of shape {tuple(prediction)} do not fit labels of shape {tuple(label)} "
            f"and {shares} share(s): expected {tuple(expected)}."
            + (" An interval has its lower and upper end on axis 1." if ends == 2 else "")
        )
    return rows, max(per_row, shares)


def needs(bounds: Tensor, labels: Tensor, side: str) -> Tensor:
    """The offset that just covers each row, `(rows, outputs)`, with its gradient."""
    return distances(SIGNS[side], bounds, [labels] * len(SIGNS[side]), TORCH)


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def group_numbers(groups: Tensor | None, count: int | None, rows: int, *, checked: bool) -> Tensor | None:
    """Each row's group as int64 `(rows,)`, or None when there are no groups."""
    if groups is None and count is None:
        return None
    if groups is None or count is None:
        raise CoverfitError(
            "Groups need two things: groups=<their number>, and each row's group number after the label."
        )
    if groups.numel() != rows or groups.is_floating_point():
        raise CoverfitError(
            f"Give a whole group number for each of {rows} rows; got {groups.dtype} {tuple(groups.shape)}."
        )
    if checked and not 0 <= groups.min() <= groups.max() < count:
        raise CoverfitError(f"With groups={count}, group numbers run from 0 to {count - 1}. Renumber them.")
    return groups.reshape(rows).long()


def cell_weights(
    label: Tensor, mask: Any, weight: Any, dtype: torch.dtype, *, checked: bool
) -> Tensor | None:
    """A weight for each label, in its shape, that is 0 where the mask is false. None without either."""
    weights = None if weight is None else _per_label(weight, label, "weight").to(dtype)
    if mask is not None:
        mask = _per_label(mask, label, "mask")
        if checked and mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
            raise CoverfitError("The mask must hold true and false, or 1 and 0. Give other values as weight.")
        weights = mask.to(dtype) if weights is None else torch.where(mask.bool(), weights, 0)
    if checked and weight is not None and not (weights.isfinite() & (weights >= 0)).all():  # type: ignore[union-attr,operator]
        raise CoverfitError("Each weight must be a finite number, and at least 0. Mask the other labels.")
    return weights


def _per_label(given: Any, label: Tensor, name: str) -> Tensor:
    """Axes line up from the first, so `(rows,)` gives one value for each row."""
    values = torch.as_tensor(given).detach().to(label.device)
    if squeezed(values.shape) == squeezed(label.shape):
        return values.reshape(label.shape)
    shape = (*values.shape, *[1] * (label.ndim - values.ndim))
    fits = all(size in (1, wanted) for size, wanted in zip(shape, label.shape, strict=False))
    if len(shape) > label.ndim or not fits:
        raise CoverfitError(
            f"A {name} of shape {tuple(values.shape)} does not fit labels of shape {tuple(label.shape)}. "
            "Give one value for each row, or for each label."
        )
    return values.reshape(shape).expand(label.shape)


def is_captured(tensor: Tensor) -> bool:
    """Whether a CUDA graph is recording. Its replays run no Python, and can read nothing back."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def looks_padded(labels: Tensor) -> bool:
    """Whether labels pile up at -100, far from all others. Real ones, such as percentages, come near it."""
    piled = int((labels == PADDING).sum())
    return 1 < piled == int(((labels > 1.5 * PADDING) & (labels < 0.5 * PADDING)).sum())
