"""Reading a user's data loader: every row once, on the model's device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)

from coverfit.errors import CoverfitError
from coverfit.nn import alignment, processes

Predict = Callable[[Any, Any], Any]  # a module and a batch, to a prediction and a label

_KEYS = ("inputs", "labels", "group", "mask", "weight")
_REPEATS = "The loader's sampler repeats and skips rows, as a weighted one does. Count with a plain loader."


class Parts(NamedTuple):
    """A batch, taken apart."""

    inputs: Any
    labels: Any
    group: Any = None
    mask: Any = None
    weight: Any = None


def each_row_once(loader: Iterable[Any]) -> Iterable[Any]:
    """The loader without what would falsify a count: a dropped last batch, or rows repeated as padding."""
    if not isinstance(loader, DataLoader):
        return loader
    # Accelerate deals these out as they come, and pads the last round. So one process reads them all.
    streams = isinstance(loader.dataset, IterableDataset)
    dispatched, dealt = hasattr(loader, "slice_fn"), streams and hasattr(loader.dataset, "split_batches")
    if (dispatched or dealt) and processes.rank() > 0:
        return []
    if dispatched:
        return each_row_once(loader.base_dataloader)  # type: ignore[attr-defined]
    if streams and (dealt or loader.drop_last or loader.num_workers > 1):
        # Without workers, since each one would give every row of a data set that does not split itself.
        stream = loader.dataset.dataset if dealt else loader.dataset  # type: ignore[attr-defined]
        return DataLoader(stream, loader.batch_size, collate_fn=loader.collate_fn)
    # Batches come from the loader's batch sampler or, with batch_size=None, may come from its sampler.
    batcher: Any = loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler
    dealer = batcher if hasattr(batcher, "process_index") else None  # Accelerate's, which pads too
    batcher = batcher if dealer is None else dealer.batch_sampler
    sampler: Any = getattr(batcher, "sampler", loader.sampler if batcher is None else None)
    if isinstance(sampler, WeightedRandomSampler):
        raise CoverfitError(_REPEATS)
    if dealer is not None:
        rows = [row for batch in batcher for row in batch] if sampler is None else sampler
        sampler = _each_once(rows)[dealer.process_index :: dealer.num_processes]
    elif isinstance(sampler, DistributedSampler):
        sampler = _shard(sampler)
    elif isinstance(sampler, RandomSampler):
        sampler = range(len(sampler.data_source))
    elif sampler is None or not getattr(batcher, "drop_last", False):
        return loader
    size = None if batcher is None else getattr(batcher, "batch_size", None) or len(next(iter(batcher), [0]))
    if size is not None and batcher is loader.sampler:
        sampler, size = BatchSampler(sampler, size, drop_last=False), None
    return DataLoader(
        loader.dataset,
        batch_size=size,
        sampler=sampler,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )


def _shard(sampler: DistributedSampler[Any]) -> list[int]:
    """This process's rows, without padding.

    A subclass may give other rows than 0, 1, 2...: Lightning's wraps a second sampler, whose order can
    differ between processes. So the sampler is asked for all of its rows, as if it were alone.
    """
    whole = copy.copy(sampler)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return _each_once(whole)[sampler.rank :: sampler.num_replicas]


def _each_once(sampler: Iterable[Any]) -> list[int]:
    """In an order that every process agrees on."""
    rows = sorted(map(int, sampler))
    if len(set(rows)) < len(rows):
        raise CoverfitError(_REPEATS)
    return rows


def unpacked(batch: Any, *, grouped: bool = False, whole: bool = False) -> Parts:
    """With `whole`, the batch is the input of a user's `predict`, which also finds the labels."""
    if whole:
        named = batch if isinstance(batch, Mapping) else {}
        return Parts(batch, None, *map(named.get, _KEYS[2:]))
    if isinstance(batch, Mapping) and {*_KEYS[:2]} <= batch.keys() <= {*_KEYS}:
        return Parts(**batch)
    if isinstance(batch, tuple | list) and len(batch) == 2 + grouped:
        return Parts(*batch)
    got = f" This one has the keys {', '.join(map(str, batch))}." if isinstance(batch, Mapping) else ""
    raise CoverfitError(
        "The loader must give batches (inputs, labels), or (inputs, labels, group numbers) with "
        f"groups=<their number>, or dicts of inputs and labels that may add group, mask and weight.{got} For "
        "two tensors in memory, pass [(inputs, labels)]. For other batches, give calibrate predict=f, where "
        "f(module, batch) returns (prediction, label)."
    )


def counted_labels(labels: Any, mask: Any = None, weight: Any = None) -> tuple[Tensor, Tensor | None]:
    """Labels and their weights, in float64 on the CPU. Refuses labels that cannot be counted."""
    if not isinstance(labels, Tensor):
        labels = torch.tensor(labels, dtype=torch.float64)
    labels = labels.detach().cpu().double()  # some devices have no float64, so the move comes first
    weights = alignment.cell_weights(labels, mask, weight, torch.float64, checked=True)
    if not (labels if weights is None else labels[weights > 0]).isfinite().all():
        raise CoverfitError(
            f"Some labels are missing or infinite, so they cannot be counted. {alignment.MASK_ADVICE} "
            "Otherwise drop those rows."
        )
    return labels, weights


def like_model(inputs: Any, model: torch.nn.Module, *, narrow: bool = True) -> Any:
    """Inputs, nested or not, on the model's device, with floats in its precision.

    Without `narrow`, floats that are wider than the model's stay so: they may be labels.
    """
    if isinstance(inputs, Tensor):
        example = first_float(model)
        device, dtype = (inputs.device, torch.float64) if example is None else (example.device, example.dtype)
        if not inputs.is_floating_point():
            return inputs.to(device)
        return inputs.to(device, dtype if narrow else torch.promote_types(dtype, inputs.dtype))
    if isinstance(inputs, Mapping):
        return {name: like_model(value, model, narrow=narrow) for name, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        values = [like_model(value, model, narrow=narrow) for value in inputs]
        return getattr(inputs, "_make", type(inputs))(values)
    return inputs


def first_float(model: torch.nn.Module) -> Tensor | None:
    """The tensor that tells a model's device and precision."""
    for tensors in (model.parameters(), model.buffers()):
        for tensor in tensors:
            if tensor.is_floating_point():
                return tensor
    return None


@contextmanager
def keeping_modes(model: torch.nn.Module) -> Iterator[None]:
    """Put every submodule back in the mode, training or evaluation, that it came in."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
