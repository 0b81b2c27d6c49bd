"""Give a trained module the offset that keeps a promise."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from coverfit.errors import CoverfitError, TooFewRowsError
from coverfit.model.format1 import named_certificate
from coverfit.nn import alignment, processes
from coverfit.nn.cover_loss import check_group_count, group_numbers
from coverfit.nn.frozen import check_repeatable, frozen_copy, output_of, precision
from coverfit.nn.loaders import each_row_once, unpacked
from coverfit.nn.losses import loss_name, named_loss, own_loss
from coverfit.promise import calibration as counting
from coverfit.promise.bounds import Offsets, finish
from coverfit.promise.certificate import Certificate, certify
from coverfit.promise.order import Reduce, alone
from coverfit.promise.promise import Promise, exact, listed_shares
from coverfit.promise.rows import Rows
from coverfit.records import as_plain, from_plain


class Bound(torch.nn.Module):
    """A frozen float64 copy of a module, with its offsets. Its output has the shape of the labels.

    An interval adds an axis of 2 after the rows, and several shares of one label add a last axis.

    Attributes:
        offset: One per output; with groups `(groups + 1, ...)`, where the last row serves unseen groups.
        certificates: One per label of a row.
    """

    offset: Tensor

    def __init__(
        self, model: torch.nn.Module, offset: Tensor, certificates: Sequence[Certificate], order: list[int]
    ) -> None:
        super().__init__()
        self.model, self.certificates, self._order = model, tuple(certificates), order
        self.register_buffer("offset", offset)
        self.eval()

    @property
    def certificate(self) -> Certificate:
        if len(self.certificates) > 1:
            raise CoverfitError("Each output of this model has its own count. Read `certificates` instead.")
        return self.certificates[0]

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, where the count was made."""
        return super().train(False)

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        """Follow a move to another device, but not a cast, which would change the count."""
        return super()._apply(lambda tensor: tensor.to(function(tensor).device), recurse)

    def forward(self, inputs: Any, groups: Tensor | None = None) -> Tensor:
        output = output_of(self.model, inputs)
        promise = self.certificates[0].promise
        ends, outputs = promise.shape[0], len(self._order)
        raw = output.double().reshape(-1, ends, outputs).cpu().numpy()[:, :, self._order]
        table = self.offset.double().reshape(-1, outputs).cpu().numpy()[:, self._order]
        groups = group_numbers(groups, len(table) - 1 or None, len(raw), checked=False)
        codes = None if groups is None else groups.cpu().numpy()[:, None]
        if codes is not None:
            codes = np.where((codes >= 0) & (codes < len(table)), codes, -1)
        offsets = Offsets((table,)).of_rows(codes)
        bounds = np.empty_like(raw)
        for columns in np.split(np.arange(outputs), len(self.certificates)):
            bounds[:, :, np.take(self._order, columns)] = finish(
                promise, raw[:, :, columns], offsets[:, columns]
            )
        shape = (len(raw), *[2] * (ends - 1), *self.offset.shape[len(table) > 1 :])
        return torch.from_numpy(bounds).reshape(shape).to(output.device)

    def get_extra_state(self) -> list[dict[str, Any]]:
        return [as_plain(certificate) for certificate in self.certificates]

    def set_extra_state(self, state: list[dict[str, Any]]) -> None:
        self.certificates = tuple(from_plain(named_certificate(each), Certificate) for each in state)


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
    round_to: float | None = None,
    limits: tuple[float | None, float | None] | None = None,
    loss: Any = None,
    distributed: bool = True,
) -> Bound:
    """Count the loader's rows, and return a copy of `model` that keeps the promise. `model` is unchanged.

    For `holds_on="new"`, the rows must be ones that `model` was not trained, stopped or chosen on. Batches
    are `(inputs, labels)`, or `(inputs, labels, group numbers)` when `groups` gives the number of groups.
    Shapes are those of `CoverLoss`. `loss` picks the best of the offsets that give one training count.
    In a process group, every process calls this with its shard, unless `distributed` is false.
    """
    shares = listed_shares(cover, repeats=True)
    groups = check_group_count(groups)
    by = ("group",) * bool(groups)
    first = None if cover is None else shares[0]
    promise = Promise.of(first, count, side, holds_on, confidence, by, round_to, limits)
    loss_name(loss or "auto", side)
    reduce = processes.reducer() if distributed else alone
    frozen, raw, labels, codes, label_shape = _predict_all(
        model, loader, promise, len(shares), groups, reduce
    )
    if reduce is not alone and _same_in_every_process(labels, raw, reduce):
        reduce = alone

    outputs, order = raw.shape[2], list(range(raw.shape[2]))
    if labels.shape[1] > 1:
        if promise.confidence is not None:
            promise = replace(promise, confidence=float(1 - (1 - exact(promise.confidence)) / outputs))
        each = shares * (outputs // len(shares))
        promises = [promise if count else replace(promise, shares=(share,)) for share in each]
    else:
        order = np.argsort(shares).tolist()
        promises = [promise if count else replace(promise, shares=tuple(sorted(shares)))]
        label_shape = (outputs,) if outputs > 1 else label_shape

    sizes, names = ([groups], [list(map(str, range(groups)))]) if groups else ([], [])
    epsilon = precision(frozen)
    table, certificates = np.empty(((groups or 0) + 1, outputs)), []
    for label, (promise, columns) in enumerate(
        zip(promises, np.split(np.array(order), len(promises)), strict=True)
    ):
        rows = Rows(raw[:, :, columns], labels[:, label], codes)
        row_loss = _row_loss(loss, promise, rows.labels)
        found = counting.calibrate(promise, [rows], sizes, loss=row_loss, epsilon=epsilon, reduce=reduce)
        bounds = finish(promise, rows.bounds, found.offsets.of_rows(codes))
        certificates.append(certify(found, [rows._replace(bounds=bounds)], names, reduce=reduce))
        table[:, columns] = found.offsets.tables[0]
    offset = torch.from_numpy(table).reshape((*[len(table)] * bool(groups), *label_shape))
    return Bound(frozen, offset, certificates, order)


def _predict_all(
    model: torch.nn.Module,
    loader: Iterable[Any],
    promise: Promise,
    shares: int,
    groups: int | None,
    reduce: Reduce,
) -> tuple[torch.nn.Module, np.ndarray, np.ndarray, np.ndarray | None, tuple[int, ...]]:
    """The frozen copy, its raw bounds, the labels `(rows, labels)`, the groups, and one row's label shape."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        model = model.module
    frozen, all_labels, all_codes = None, [], []
    raws: list[np.ndarray] = []
    layout = np.zeros(9)  # the number of a label's axes, plus 1, then their sizes
    for batch in each_row_once(loader):
        inputs, label, numbers = unpacked(batch, grouped=groups is not None)
        frozen = frozen_copy(model, inputs) if frozen is None else frozen
        raw, labels = alignment.aligned(output_of(frozen, inputs), label, promise.shape[0], shares)
        if not raws:
            halves = isinstance(inputs, Tensor) and len(inputs) == len(raw) > 3
            part = raw[: len(raw) // 2] if halves else raw
            again = output_of(frozen, inputs[: len(part)] if halves else inputs)
            check_repeatable(part.flatten(), again.flatten(), precision(frozen))
        raws.append(raw.double().cpu().numpy())
        all_labels.append(labels.double().cpu().numpy())
        if (numbers := group_numbers(numbers, groups, len(labels), checked=True)) is not None:
            all_codes.append(numbers.cpu().numpy()[:, None])
        layout[: label.ndim] = label.ndim, *label.shape[1:]
    # A process with an empty shard learns the shapes from the others.
    layout = reduce(layout, "max").astype(int)
    if not layout[0]:
        raise TooFewRowsError("The loader gave no rows. Give at least one batch.")
    label_shape = tuple(layout[1 : layout[0]].tolist())
    per_row = int(np.prod(label_shape))
    return (
        frozen_copy(model, None) if frozen is None else frozen,
        np.concatenate([np.empty((0, promise.shape[0], max(per_row, shares))), *raws]),
        np.concatenate([np.empty((0, per_row)), *all_labels]),
        np.concatenate([np.empty((0, 1), np.int64), *all_codes]) if groups else None,
        label_shape,
    )


def _same_in_every_process(labels: np.ndarray, raw: np.ndarray, reduce: Reduce) -> bool:
    """A loader that is not sharded gives every process the same rows, which must be counted once."""
    ordered = np.sort(labels, axis=None)
    mark = np.array([len(labels), ordered.sum(), np.square(ordered).sum(), np.float32(np.abs(raw).sum())])
    highest, minus_lowest = reduce(np.array([mark, -mark]), "max")
    return bool((highest == -minus_lowest).all())


def _row_loss(loss: Any, promise: Promise, labels: np.ndarray) -> counting.RowLoss | None:
    if loss is None or promise.holds_on == "new":
        return None
    if isinstance(loss, str):
        shares = promise.shares or (min(promise.count or 0, len(labels)) / max(len(labels), 1),)
        return named_loss(loss, promise.side, shares).on_arrays
    return own_loss(loss, torch.from_numpy(labels if len(labels) else np.ones(1))).on_arrays
