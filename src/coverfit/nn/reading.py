"""A frozen model's predictions for a loader's rows, with their precision and layout."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.nn import alignment, processes
from coverfit.nn.alignment import squeezed
from coverfit.nn.bound import Layout, dtype_name
from coverfit.nn.counts import Counts
from coverfit.nn.frozen import check_detached, check_repeatable, frozen_copy, output_of, precision
from coverfit.nn.loaders import Predict, counted_labels, each_row_once, first_float, unpacked
from coverfit.promise.promise import Promise


class Predicted(NamedTuple):
    raw: np.ndarray  # (rows, ends, outputs)
    labels: np.ndarray  # (rows, labels)
    groups: np.ndarray | None  # (rows, 1)
    weights: np.ndarray | None  # like the labels; 0 where masked


class Reader:
    """Freezes a model, and predicts a loader's rows with it."""

    def __init__(
        self, model: torch.nn.Module, promise: Promise, counts: Counts, predict: Predict | None, dtype: Any
    ) -> None:
        self.promise, self.counts, self.predict = promise, counts, predict
        self.frozen = frozen_copy(model)
        if processes.size() > 1:  # batch norm's statistics differ between processes
            state = self.frozen.state_dict()
            mine = {name: each.cpu() if isinstance(each, Tensor) else each for name, each in state.items()}
            self.frozen.load_state_dict(processes.from_first(mine))
        self.dtype, self.noise = dtype, 0.0
        self.shapes: set[tuple[tuple[int, ...], tuple[int, ...]]] = set()  # of one row's output and labels

    @torch.no_grad()
    def read(self, loader: Iterable[Any]) -> list[Predicted]:
        """At least one batch, which has no rows in a process with an empty shard."""
        batches: list[Predicted] = []
        unmasked = []
        for given in each_row_once(loader):
            parts = unpacked(given, grouped=self.counts.groups is not None, whole=self.predict is not None)
            if not batches:
                self._choose_precision(parts.inputs)
            prediction, found = output_of(self.frozen, parts.inputs, self.predict)
            label, weights = counted_labels(found if self.predict else parts.labels, parts.mask, parts.weight)
            raw, labels = alignment.aligned(prediction, label, self.counts.ends, len(self.counts.shares))
            if not batches:
                self._examine(parts.inputs, raw)
            self.shapes.add((tuple(prediction.shape[1:]), tuple(label.shape[1:])))
            numbers = None if parts.group is None else torch.as_tensor(parts.group).cpu()
            codes = alignment.group_numbers(numbers, self.counts.groups, len(labels), checked=True)
            if parts.weight is not None:
                self.promise.check_weights(equal=True)
                self.promise = replace(self.promise, weighted=True)
            if parts.mask is None:
                unmasked.append(labels.flatten())
            codes = None if codes is None else codes[:, None]
            weights = None if weights is None else weights.reshape(labels.shape)
            tensors = raw.cpu().double(), labels, codes, weights
            batches.append(Predicted._make(None if each is None else each.numpy().copy() for each in tensors))
        self._agree(bool(unmasked) and alignment.looks_padded(torch.cat(unmasked)))
        return batches or [self._no_rows()]

    def _choose_precision(self, inputs: Any) -> None:
        """An exact count needs float64: float32 outputs move with the batch size by enough to change it."""
        example = first_float(self.frozen)
        wanted = torch.float64 if self.promise.holds_on == "training" else torch.float32
        if self.dtype is not None:
            self.frozen.to(self.dtype)
        elif example is not None and example.element_size() < wanted.itemsize:
            try:
                wider = frozen_copy(self.frozen, wanted)
                output_of(wider, inputs, self.predict)
            except (RuntimeError, TypeError):
                return  # its forward casts, or its device lacks the type; the margin is then wider
            self.frozen = wider

    def _examine(self, inputs: Any, raw: Tensor) -> None:
        """Predict some rows again in another batch, and note how far rounding moves them."""
        splits = self.predict is None and isinstance(inputs, Tensor) and len(inputs) == len(raw) > 3
        some, first = (inputs[: len(raw) // 2], raw[: len(raw) // 2]) if splits else (inputs, raw)
        again = output_of(self.frozen, some, self.predict)[0]
        first, again = (each.flatten().cpu().double().nan_to_num(0, 0, 0) for each in (first, again))
        check_repeatable(first, again, max(precision(self.frozen), torch.finfo(raw.dtype).eps))
        check_detached(self.frozen, some, self.predict)
        # The counting layer allows for 8 roundings of the outputs' span.
        moved = float((first - again).abs().max() / first.abs().max().clamp_min(1e-30))
        self.noise = max(moved / 2, torch.finfo(raw.dtype).eps) if raw.is_floating_point() else 0.0

    def _agree(self, padded: bool) -> None:
        """Share what the rows showed, so that all processes refuse together, and an empty shard learns it."""
        found = processes.gathered((self.shapes, dtype_name(self.frozen), self.noise, self.promise, padded))
        found = [each for each in found if each[0]]
        if not found:
            raise TooFewRowsError("The loader gave no rows. Give at least one batch.")
        shapes, names, noises, promises, piles = zip(*found, strict=True)
        if any(piles):
            raise CoverfitError(
                f"Many labels are exactly {alignment.PADDING}. {alignment.MASK_ADVICE} It is the key "
                "'mask' of a dict batch. If they are real, give one that is true throughout."
            )
        self.shapes, self.noise, self.promise = set().union(*shapes), max(noises), promises[0]
        if names[0] != dtype_name(self.frozen):
            self.frozen.to(getattr(torch, names[0]))

    def _no_rows(self) -> Predicted:
        labels = math.prod(min(self.shapes)[1])
        raw = np.empty((0, self.counts.ends, max(labels, len(self.counts.shares))))
        groups = np.empty((0, 1), np.int64) if self.counts.groups else None
        return Predicted(raw, np.empty((0, labels)), groups, None)

    def epsilon(self) -> float:
        return max(precision(self.frozen), self.noise)

    def layout(self) -> Layout:
        output, label = max(self.shapes, key=lambda pair: (math.prod(pair[1]), len(pair[0]), pair))
        shares = len(self.counts.shares)
        several = shares > 1 and math.prod(label) == 1
        shape = (*squeezed([self.counts.ends]), *([shares] if several else label))
        if self.counts.over != "each":
            # Axes of size 1 may differ between the output and the labels. The others pair up in order.
            axes = (-axis for axis, size in enumerate(output, 1) if size != 1 or output == shape)
            shape = tuple(next(axes) if size != 1 or output == shape else 1 for size in shape)
        elif any(squeezed(other) != squeezed(label) for _, other in self.shapes):
            raise CoverfitError(
                "Each output has its own count, but the labels' shape varies between batches. For sizes that "
                "vary, use over='pooled' or over='joint'."
            )
        return Layout(
            over=self.counts.over,
            shape=shape,
            axes=0 if self.counts.over == "each" else len(output) + 1,
            order=tuple(np.argsort(self.counts.shares).tolist()) if several else (),
            groups=self.counts.groups,
            dtype=dtype_name(self.frozen),
            takes_batches=self.predict is not None,
        )
