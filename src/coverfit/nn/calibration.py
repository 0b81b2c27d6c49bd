"""Give a trained module the offsets that keep a promise."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.nn import alignment, processes
from coverfit.nn.bound import Bound, Layout, Rules, dtype_name
from coverfit.nn.frozen import check_detached, check_repeatable, frozen_copy, output_of, precision
from coverfit.nn.loaders import Predict, counted_labels, each_row_once, first_float, unpacked
from coverfit.nn.losses import loss_name, named_loss, own_loss
from coverfit.promise import calibration as counting
from coverfit.promise.bounds import covers, needs
from coverfit.promise.certificate import Certificate, certify
from coverfit.promise.order import Reduce, alone
from coverfit.promise.promise import Promise, exact, listed_shares
from coverfit.promise.ranks import rows_needed
from coverfit.promise.rows import Rows
from coverfit.wording import percent


class _Batch(NamedTuple):
    raw: np.ndarray  # (rows, ends, outputs)
    labels: np.ndarray  # (rows, labels)
    groups: np.ndarray | None  # (rows, 1)
    weights: np.ndarray | None  # like the labels; 0 where masked


def calibrate(
    model: torch.nn.Module,
    loader: Iterable[Any],
    cover: Any = None,
    *,
    count: int | None = None,
    side: str = "upper",
    holds_on: str = "new",
    confidence: float | None = None,
    groups: int | None = None,
    over: str = "each",
    round_to: float | Iterable[float] | None = None,
    limits: tuple[float | None, float | None] | None = None,
    loss: Any = None,
    predict: Predict | None = None,
    dtype: torch.dtype | None = None,
    distributed: bool = True,
) -> Bound:
    """Count the loader's rows, and return a copy of `model` that keeps the promise. `model` is unchanged.

    For `holds_on="new"`, the rows must be ones that `model` was not trained, stopped or chosen on. Batches
    are `(inputs, labels)`, or `(inputs, labels, group numbers)` when `groups` gives the number of groups, or
    dicts with the keys `inputs` and `labels`, and any of `group`, `mask` and `weight`. Shapes and `over` are
    those of `CoverLoss`. In a process group, every process calls this with its shard, and gets the first
    one's model, unless `distributed` is false.

    Args:
        loss: Picks the best of the offsets that give one training count.
        predict: `predict(module, batch)` returns `(prediction, label)`, for batches and modules of any form.
            The bound then takes such a batch too.
        dtype: The precision of the copy. By default it is float64 for a training count, and otherwise the
            model's own, but at least float32. The offsets keep a margin for its rounding.
    """
    shares, groups = listed_shares(cover, repeats=True), alignment.check_group_count(groups)
    by = ("group",) if groups else ()
    promise = Promise.of(
        None if cover is None else shares[0], count, side, holds_on, confidence, by, round_to, limits
    )
    promise = promise.for_labels(None, round_to, limits)  # refuses durations and sizes
    loss_name(loss or "auto", side)
    alignment.check_over(over, shares)
    if over == "pooled" and confidence is not None:
        raise CoverfitError(
            "confidence needs independent counts, and the cells of one row are not. "
            "Use over='joint' or over='each'."
        )
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise CoverfitError(f"dtype must be a float type, such as torch.float32; got {dtype!r}.")
    with nullcontext() if distributed else processes.apart():
        return _calibrate(_Reader(model, promise, shares, groups, over, predict, dtype), loader, loss)


def _calibrate(reader: _Reader, loader: Iterable[Any], loss: Any) -> Bound:
    batches = reader.read(loader)
    layout, promise, reduce = reader.layout(), reader.promise, processes.reducer()
    if reduce is not alone and _same_in_every_process(batches, reduce):
        reduce = alone
    counter = _Counter(layout.groups, reader.epsilon(), loss, reduce)
    if layout.over == "each":
        table, certificates = counter.each(promise, reader.shares, batches, layout)
        shape = layout.shape[promise.shape[0] - 1 :]
    else:
        table, certificate = (counter.pooled if layout.over == "pooled" else counter.joint)(promise, batches)
        certificates, shape = [certificate], ()
    offset = torch.from_numpy(table).reshape((len(table), *shape) if layout.groups else shape)
    return Bound(reader.frozen, offset, certificates, layout, reader.predict)


class _Reader:
    """Freezes a model, and predicts a loader's rows with it."""

    def __init__(
        self,
        model: torch.nn.Module,
        promise: Promise,
        shares: list[float],
        groups: int | None,
        over: str,
        predict: Predict | None,
        dtype: torch.dtype | None,
    ) -> None:
        self.promise, self.shares, self.groups, self.over, self.predict = (
            promise,
            shares,
            groups,
            over,
            predict,
        )
        self.frozen = frozen_copy(model)
        if processes.size() > 1:  # batch norm's statistics differ between processes
            state = self.frozen.state_dict()
            mine = {name: each.cpu() if isinstance(each, Tensor) else each for name, each in state.items()}
            self.frozen.load_state_dict(processes.from_first(mine))
        self.dtype, self.noise = dtype, 0.0
        self.shapes: set[tuple[tuple[int, ...], tuple[int, ...]]] = set()  # of one row's output and labels

    @torch.no_grad()
    def read(self, loader: Iterable[Any]) -> list[_Batch]:
        """At least one batch, which has no rows in a process with an empty shard."""
        batches: list[_Batch] = []
        unmasked = []
        for given in each_row_once(loader):
            parts = unpacked(given, grouped=self.groups is not None, whole=self.predict is not None)
            if not batches:
                self._choose_precision(parts.inputs)
            prediction, found = output_of(self.frozen, parts.inputs, self.predict)
            label, weights = counted_labels(found if self.predict else parts.labels, parts.mask, parts.weight)
            raw, labels = alignment.aligned(prediction, label, self.promise.shape[0], len(self.shares))
            if not batches:
                self._examine(parts.inputs, raw)
            self.shapes.add((tuple(prediction.shape[1:]), tuple(label.shape[1:])))
            numbers = None if parts.group is None else torch.as_tensor(parts.group).cpu()
            codes = alignment.group_numbers(numbers, self.groups, len(labels), checked=True)
            if parts.weight is not None:
                self.promise.check_weights(equal=True)
                self.promise = replace(self.promise, weighted=True)
            if parts.mask is None:
                unmasked.append(labels.flatten())
            batches.append(
                _Batch(
                    raw.cpu().double().numpy().copy(),
                    labels.numpy().copy(),
                    None if codes is None else codes.numpy()[:, None].copy(),
                    None if weights is None else weights.reshape(labels.shape).numpy().copy(),
                )
            )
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

    def _no_rows(self) -> _Batch:
        labels = math.prod(min(self.shapes)[1])
        return _Batch(
            np.empty((0, self.promise.shape[0], max(labels, len(self.shares)))),
            np.empty((0, labels)),
            np.empty((0, 1), np.int64) if self.groups else None,
            None,
        )

    def epsilon(self) -> float:
        return max(precision(self.frozen), self.noise)

    def layout(self) -> Layout:
        output, label = max(self.shapes, key=lambda pair: (math.prod(pair[1]), len(pair[0]), pair))
        several = len(self.shares) > 1 and math.prod(label) == 1
        shape = (*([2] if self.promise.side == "both" else []), *([len(self.shares)] if several else label))
        if self.over != "each":
            # Axes of size 1 may differ between the output and the labels. The others pair up in order.
            axes = (-axis for axis, size in enumerate(output, 1) if size != 1 or output == shape)
            shape = tuple(next(axes) if size != 1 or output == shape else 1 for size in shape)
        elif any(
            [size for size in other if size != 1] != [size for size in label if size != 1]
            for _, other in self.shapes
        ):
            raise CoverfitError(
                "Each output has its own count, but the labels' shape varies between batches. For sizes that "
                "vary, use over='pooled' or over='joint'."
            )
        return Layout(
            over=self.over,
            shape=shape,
            axes=0 if self.over == "each" else len(output) + 1,
            order=tuple(np.argsort(self.shares).tolist()) if several else (),
            groups=self.groups,
            dtype=dtype_name(self.frozen),
            takes_batches=self.predict is not None,
        )


@dataclass(frozen=True)
class _Counter:
    """Three ways to count. Each gives offsets `(groups + 1, counts)`, and recounts as `Bound` predicts."""

    groups: int | None
    epsilon: float
    loss: Any
    reduce: Reduce

    def each(
        self, promise: Promise, shares: list[float], batches: list[_Batch], layout: Layout
    ) -> tuple[np.ndarray, list[Certificate]]:
        raw, labels, groups, weights = _joined(batches)
        outputs = raw.shape[2]
        if layout.order:
            counts = [(replace(promise, shares=tuple(sorted(shares))), list(layout.order))]
        else:
            if promise.confidence is not None:
                promise = replace(promise, confidence=float(1 - (1 - exact(promise.confidence)) / outputs))
            counts = [
                (
                    promise if promise.count else replace(promise, shares=(shares[output % len(shares)],)),
                    [output],
                )
                for output in range(outputs)
            ]
        table, certificates = np.empty(((self.groups or 0) + 1, outputs)), []
        for label, (own, columns) in enumerate(counts):
            rows = Rows(
                raw[:, :, columns], labels[:, label], groups, None if weights is None else weights[:, label]
            )
            rows = _real(rows, promise)
            try:
                found = self._offsets(own, rows, self.loss)
            except TooFewRowsError as error:
                if weights is None or len(counts) == 1:
                    raise
                raise TooFewRowsError(
                    f"Output {label}, counting from 0, has too few real labels. {error} Or use over='pooled'."
                ) from error
            table[:, columns] = found.offsets.tables[0]
            certificates.append(self._certificate(found, _finished(found, rows)))
        return table, certificates

    def pooled(self, promise: Promise, batches: list[_Batch]) -> tuple[np.ndarray, Certificate]:
        """A row's cells may miss together, so rows are the units that a promise about new ones rests on.

        The covered weight must reach `cover * (total + heaviest row)`, which is the conformal rank for rows.
        """
        cells = Rows.joined([_real(_cells(batch), promise) for batch in batches])
        rows = int(self.reduce(np.array([sum(len(batch.labels) for batch in batches)]), "sum")[0])
        finding = f"The counts are of cells, pooled over {rows:,} rows."
        if promise.holds_on == "training":
            found = self._offsets(promise, cells, self.loss)
            return found.offsets.tables[0], self._certificate(found, _finished(found, cells), finding)
        heaviest = np.zeros(self.groups or 1)
        for _, labels, groups, weights in batches:
            sums = np.full(len(labels), labels.shape[1]) if weights is None else weights.sum(1)
            np.maximum.at(heaviest, np.zeros(len(labels), int) if groups is None else groups[:, 0], sums)
        heaviest = self.reduce(heaviest, "max")
        cells = cells._replace(weights=np.ones(len(cells.labels))) if cells.weights is None else cells
        try:
            found = self._offsets(promise, cells, None, [heaviest.max(keepdims=True), heaviest])
        except TooFewRowsError as error:
            raise TooFewRowsError(
                f"A row's cells may miss together, so covering {percent(promise.shares[0])} of new cells "
                f"needs the labels of at least {rows_needed(promise):,} full rows. Give more rows, or "
                "promise less."
            ) from error
        finding += " A row's cells may miss together, so the count allows for one more row, missed whole."
        return found.offsets.tables[0], self._certificate(found, _finished(found, cells), finding)

    def joint(self, promise: Promise, batches: list[_Batch]) -> tuple[np.ndarray, Certificate]:
        """A row is covered when its neediest cell is."""

        def worst(batch: _Batch, cells: Rows, badness: np.ndarray) -> Rows:
            rows, width = batch.labels.shape
            badness = badness.reshape(rows, width).astype(float).clip(min=np.finfo(float).min)
            real = np.ones((rows, width), bool) if batch.weights is None else batch.weights > 0
            chosen = cells.take(np.arange(rows) * width + np.where(real, badness, -np.inf).argmax(1))
            return _real(
                chosen._replace(weights=None if batch.weights is None else batch.weights.max(1)), promise
            )

        pairs = [(batch, _cells(batch)) for batch in batches]
        with np.errstate(invalid="ignore"):  # masked labels may be NaN
            parts = [
                worst(batch, cells, needs(promise, cells.bounds[..., 0], cells.labels))
                for batch, cells in pairs
            ]
        found = self._offsets(promise, Rows.joined(parts), None)
        finished = [(batch, _finished(found, cells)) for batch, cells in pairs]
        parts = [
            worst(batch, cells, ~covers(promise, cells.bounds, cells.labels)) for batch, cells in finished
        ]
        finding = "A row counts as covered only if all of its cells are."
        return found.offsets.tables[0], self._certificate(found, Rows.joined(parts), finding)

    def _offsets(
        self, promise: Promise, rows: Rows, loss: Any, heaviest: Sequence[np.ndarray] = ()
    ) -> counting.Calibration:
        sizes, row_loss = [self.groups] if self.groups else [], _row_loss(loss, promise, rows.labels)
        return counting.calibrate(
            promise, [rows], sizes, loss=row_loss, epsilon=self.epsilon, reduce=self.reduce, heaviest=heaviest
        )

    def _certificate(self, found: counting.Calibration, finished: Rows, *findings: str) -> Certificate:
        names = [list(map(str, range(self.groups)))] if self.groups else []
        return replace(certify(found, [finished], names, reduce=self.reduce), findings=findings)


def _joined(batches: list[_Batch]) -> _Batch:
    if any(batch.weights is not None for batch in batches):
        batches = [
            batch._replace(weights=np.ones_like(batch.labels)) if batch.weights is None else batch
            for batch in batches
        ]
    fields: Any = (None if each[0] is None else np.concatenate(each) for each in zip(*batches, strict=True))
    return _Batch(*fields)


def _cells(batch: _Batch) -> Rows:
    """Every cell as a row of its own."""
    raw, labels, groups, weights = batch
    return Rows(
        raw.swapaxes(1, 2).reshape(-1, raw.shape[1], 1),
        labels.ravel(),
        None if groups is None else groups.repeat(labels.shape[1], 0),
        None if weights is None else weights.ravel(),
    )


def _real(rows: Rows, promise: Promise) -> Rows:
    """Without masked rows. A mask alone is no weight."""
    if rows.weights is None:
        return rows
    rows = rows.take(rows.weights > 0)
    return rows if promise.weighted else rows._replace(weights=None)


def _finished(found: counting.Calibration, rows: Rows) -> Rows:
    offsets = torch.from_numpy(found.offsets.of_rows(rows.groups))
    order = range(rows.bounds.shape[2])
    return rows._replace(
        bounds=Rules(found.targets.promise).nested(torch.from_numpy(rows.bounds), offsets, order).numpy()
    )


def _same_in_every_process(batches: list[_Batch], reduce: Reduce) -> bool:
    """A loader that is not sharded gives every process the same rows, which must be counted once.

    The predictions tell apart shards whose labels agree by chance. They move a little with the batches.
    """
    cells = Rows.joined([_cells(batch) for batch in batches])
    cells = cells if cells.weights is None else cells.take(cells.weights > 0)
    ordered = np.sort(cells.labels)
    mark = np.array([len(ordered), ordered.sum(), np.square(ordered).sum(), np.abs(cells.bounds).sum()])
    highest, minus_lowest = reduce(np.array([mark, -mark]), "max")
    return bool((highest + minus_lowest <= [0, 0, 0, 1e-4 * highest[-1]]).all())


def _row_loss(loss: Any, promise: Promise, labels: np.ndarray) -> counting.RowLoss | None:
    if loss is None or promise.holds_on == "new":
        return None
    if isinstance(loss, str):
        shares = promise.shares or (min(promise.count or 0, len(labels)) / max(len(labels), 1),)
        return named_loss(loss, promise.side, shares).on_arrays
    return own_loss(loss, torch.from_numpy(labels if len(labels) else np.ones(1))).on_arrays
