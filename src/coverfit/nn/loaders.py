"""Reading a user's data loader: every row once, on the model's device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

from coverfit.errors import CoverfitError


def each_row_once(loader: Iterable[Any]) -> Iterable[Any]:
    """The loader without what would falsify a count: a dropped last batch, or rows repeated as padding."""
    if not isinstance(loader, DataLoader):
        return loader
    # Batches come from the loader's batch sampler or, with batch_size=None, may come from its sampler.
    batcher: Any = loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler
    sampler: Any = getattr(batcher, "sampler", loader.sampler if batcher is None else None)
    if isinstance(sampler, WeightedRandomSampler):
        raise CoverfitError("A WeightedRandomSampler repeats and skips rows. Count with a plain loader.")
    if isinstance(sampler, DistributedSampler):
        sampler = range(sampler.rank, len(sampler.dataset), sampler.num_replicas)  # type: ignore[arg-type]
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
        sampler=None if isinstance(loader.dataset, torch.utils.data.IterableDataset) else sampler,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )


def unpacked(batch: Any, *, grouped: bool = False) -> tuple[Any, Tensor, Tensor | None]:
    """A batch's inputs, labels and, if `grouped`, group numbers."""
    if not isinstance(batch, tuple | list) or len(batch) != 2 + grouped:
        raise CoverfitError(
            "The loader must give batches (inputs, labels), or (inputs, labels, group numbers) with "
            "groups=<their number>. For two tensors in memory, pass [(inputs, labels)]."
        )
    labels = batch[1] if isinstance(batch[1], Tensor) else torch.tensor(batch[1], dtype=torch.float64)
    if not torch.isfinite(labels).all():
        raise CoverfitError(
            "Some labels are missing or infinite, so they cannot be counted. Drop those rows."
        )
    return batch[0], labels, torch.as_tensor(batch[2]) if grouped else None


def like_model(inputs: Any, model: torch.nn.Module) -> Any:
    """Inputs, nested or not, on the model's device, with floats in its precision."""
    if isinstance(inputs, Tensor):
        floats = (
            tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()
        )
        example = next(floats, inputs.new_empty(0, dtype=torch.float64))
        return inputs.to(example.device, example.dtype if inputs.is_floating_point() else None)
    if isinstance(inputs, Mapping):
        return {name: like_model(value, model) for name, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        return getattr(inputs, "_make", type(inputs))(like_model(value, model) for value in inputs)
    return inputs


@contextmanager
def keeping_modes(model: torch.nn.Module) -> Iterator[None]:
    """Put every submodule back in the mode, training or evaluation, that it came in."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
