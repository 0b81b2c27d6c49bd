"""Give a trained module the offsets that keep a promise."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.nn import processes
from coverfit.nn.bound import Bound, Layout, nested
from coverfit.nn.counts import Counts, as_cells
from coverfit.nn.loaders import Predict
from coverfit.nn.losses import loss_name, named_loss, own_loss
from coverfit.nn.reading import Predicted, Reader
from coverfit.promise import calibration as counting
from coverfit.promise.arguments import exact
from coverfit.promise.bounds import covers, needs
from coverfit.promise.certificate import Certificate, certify
from coverfit.promise.findings import FitFinding, JointCells, PooledCells
from coverfit.promise.grid import Grid
from coverfit.promise.order import Reduce, alone
from coverfit.promise.promise import Promise
from coverfit.promise.ranks import rows_needed
from coverfit.promise.rows import Rows
from coverfit.wording import percent


def calibrate(
    model: torch.nn.Module,
    loader: Iterable[Any],
    cover: Any = None,
    *,
    fill_rate: float | None = None,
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
        fill_rate: In place of `cover`: the share of the labels' sum that stock at the bound meets.
        loss: Picks the best of the offsets that give one training count.
        predict: `predict(module, batch)` returns `(prediction, label)`, for batches and modules of any form.
            The bound then takes such a batch too.
        dtype: The precision of the copy. By default it is float64 for a training count, and otherwise the
            model's own, but at least float32. The offsets keep a margin for its rounding.
    """
    counts = Counts.of(cover, side, groups, over)
    by = ("group",) if groups else ()
    promise = Promise.of(None if cover is None else counts.shares[0], count, side, holds_on, confidence, by)
    if (promise := promise.of_units(fill_rate, cover)).fill_rate:
        if over == "joint":
            raise CoverfitError(
                "fill_rate counts units, and over='joint' whole rows. Use over='each' or over='pooled'."
            )
        if loss not in (None, "auto", "padding"):
            raise CoverfitError("fill_rate takes the least offset that reaches it. Leave loss out.")
        counts, limits = replace(counts, shares=promise.shares), (0, None) if limits is None else limits
    promise = promise.with_values(Grid.for_labels(None, round_to, limits))  # refuses durations and sizes
    loss_name(loss or "auto", side)
    if over == "pooled" and confidence is not None:
        raise CoverfitError(
            "confidence needs independent counts, and the cells of one row are not. "
            "Use over='joint' or over='each'."
        )
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise CoverfitError(f"dtype must be a float type, such as torch.float32; got {dtype!r}.")
    with nullcontext() if distributed else processes.apart():
        return _calibrate(Reader(model, promise, counts, predict, dtype), loader, loss)


def _calibrate(reader: Reader, loader: Iterable[Any], loss: Any) -> Bound:
    batches = reader.read(loader)
    layout, promise, reduce = reader.layout(), reader.promise, processes.reducer()
    if reduce is not alone and _same_in_every_process(batches, reduce):
        reduce = alone
    counter = _Counter(reader.counts, reader.epsilon(), loss, reduce)
    if layout.over == "each":
        table, certificates = counter.each(promise, batches, layout)
        shape = layout.shape[promise.shape[0] - 1 :]
    else:
        table, certificate = (counter.pooled if layout.over == "pooled" else counter.joint)(promise, batches)
        certificates, shape = [certificate], ()
    offset = torch.from_numpy(table).reshape((len(table), *shape) if layout.groups else shape)
    return Bound(reader.frozen, offset, certificates, layout, reader.predict)


@dataclass(frozen=True)
class _Counter:
    """Three ways to count. Each gives offsets `(groups + 1, counts)`, and recounts as `Bound` predicts."""

    counts: Counts
    epsilon: float
    loss: Any
    reduce: Reduce

    def each(
        self, promise: Promise, batches: list[Predicted], layout: Layout
    ) -> tuple[np.ndarray, list[Certificate]]:
        raw, labels, groups, weights = _joined(batches)
        outputs, shares = raw.shape[2], self.counts.shares
        if layout.order:
            counts = [(replace(promise, shares=tuple(sorted(shares))), list(layout.order))]
        else:
            if promise.confidence is not None:  # Bonferroni's correction
                promise = replace(promise, confidence=float(1 - (1 - exact(promise.confidence)) / outputs))
            promises = [promise if promise.count else replace(promise, shares=(share,)) for share in shares]
            counts = [(promises[output % len(shares)], [output]) for output in range(outputs)]
        table, certificates = np.empty(((self.counts.groups or 0) + 1, outputs)), []
        for label, (own, columns) in enumerate(counts):
            own_weights = None if weights is None else weights[:, label]
            rows = _real(Rows(raw[:, :, columns], labels[:, label], groups, own_weights), promise)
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

    def pooled(self, promise: Promise, batches: list[Predicted]) -> tuple[np.ndarray, Certificate]:
        """A row's cells may miss together, so rows are the units that a promise about new ones rests on.

        The covered weight must reach `cover * (total + heaviest row)`, which is the conformal rank for rows.
        """
        cells = Rows.joined([_real(_cells(batch), promise) for batch in batches])
        rows = int(self.reduce(np.array([sum(len(batch.labels) for batch in batches)]), "sum")[0])
        finding = PooledCells(rows, promise.holds_on == "new")
        if promise.holds_on == "training":
            found = self._offsets(promise, cells, self.loss)
            return found.offsets.tables[0], self._certificate(found, _finished(found, cells), finding)
        heaviest = np.zeros(self.counts.groups or 1)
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
        return found.offsets.tables[0], self._certificate(found, _finished(found, cells), finding)

    def joint(self, promise: Promise, batches: list[Predicted]) -> tuple[np.ndarray, Certificate]:
        """A row is covered when its neediest cell is."""

        def worst(batch: Predicted, cells: Rows, badness: np.ndarray) -> Rows:
            rows, width = batch.labels.shape
            badness = badness.reshape(rows, width).astype(float).clip(min=np.finfo(float).min)
            weights = None
            if batch.weights is not None:
                badness, weights = np.where(batch.weights > 0, badness, -np.inf), batch.weights.max(1)
            chosen = cells.take(np.arange(rows) * width + badness.argmax(1))
            return _real(chosen._replace(weights=weights), promise)

        def neediest(batch: Predicted) -> Rows:
            cells = _cells(batch)
            with np.errstate(invalid="ignore"):  # masked labels may be NaN
                return worst(batch, cells, needs(promise, cells.bounds[..., 0], cells.labels))

        def missed(batch: Predicted) -> Rows:
            cells = _finished(found, _cells(batch))
            return worst(batch, cells, ~covers(promise, cells.bounds, cells.labels))

        found = self._offsets(promise, Rows.joined(list(map(neediest, batches))), None)
        finished = Rows.joined(list(map(missed, batches)))
        return found.offsets.tables[0], self._certificate(found, finished, JointCells())

    def _offsets(
        self, promise: Promise, rows: Rows, loss: Any, heaviest: Sequence[np.ndarray] = ()
    ) -> counting.Calibration:
        if promise.fill_rate:
            promise.check_labels(-float(self.reduce(np.array([-rows.labels.min(initial=0)]), "max")[0]))
        sizes = [self.counts.groups] if self.counts.groups else []
        placement = counting.Placement(self.epsilon, _row_loss(loss, promise, rows.labels))
        return counting.calibrate(promise, [rows], sizes, placement, heaviest=heaviest, reduce=self.reduce)

    def _certificate(self, found: counting.Calibration, finished: Rows, *findings: FitFinding) -> Certificate:
        names = [list(map(str, range(self.counts.groups)))] if self.counts.groups else []
        return replace(certify(found, [finished], names, reduce=self.reduce), found=findings)


def _joined(batches: list[Predicted]) -> Predicted:
    if any(batch.weights is not None for batch in batches):
        filled = (np.ones_like(each.labels) if each.weights is None else each.weights for each in batches)
        batches = [batch._replace(weights=weights) for batch, weights in zip(batches, filled, strict=True)]
    columns = zip(*batches, strict=True)
    return Predicted._make(None if each[0] is None else np.concatenate(each) for each in columns)


def _cells(batch: Predicted) -> Rows:
    """Every cell as a row of its own."""
    raw, labels, groups, weights = batch
    groups = None if groups is None else groups.repeat(labels.shape[1], 0)
    return Rows(as_cells(raw), labels.ravel(), groups, None if weights is None else weights.ravel())


def _real(rows: Rows, promise: Promise) -> Rows:
    """Without masked rows. A mask alone is no weight."""
    if rows.weights is None:
        return rows
    rows = rows.take(rows.weights > 0)
    return rows if promise.weighted else rows._replace(weights=None)


def _finished(found: counting.Calibration, rows: Rows) -> Rows:
    offsets = torch.from_numpy(found.offsets.of_rows(rows.groups))
    bounds = nested(found.targets.promise, torch.from_numpy(rows.bounds), offsets, range(offsets.shape[1]))
    return rows._replace(bounds=bounds.numpy())


def _same_in_every_process(batches: list[Predicted], reduce: Reduce) -> bool:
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
