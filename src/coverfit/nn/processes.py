"""The process group, when `torch.distributed` has one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as distributed

from coverfit.errors import LostProcessError
from coverfit.promise.order import Reduce, alone

Value = TypeVar("Value")

_AVAILABLE = distributed.is_available()
_APART = ContextVar("apart", default=False)


def size() -> int:
    in_group = _AVAILABLE and distributed.is_initialized()
    return distributed.get_world_size() if in_group and not _APART.get() else 1


@contextmanager
def apart() -> Iterator[None]:
    """Work as if alone. The other processes of a user's group do other work, and would not answer."""
    token = _APART.set(True)
    try:
        yield
    finally:
        _APART.reset(token)


def rank() -> int:
    return distributed.get_rank() if size() > 1 else 0


def reducer() -> Reduce:
    """How the counting layer combines its counts over the processes."""
    return _all_reduce if size() > 1 else alone


def gathered(value: Value) -> list[Value]:
    """Every process's `value`, by rank. For small summaries only."""
    if size() == 1:
        return [value]
    values: list[Any] = [None] * size()
    distributed.all_gather_object(values, value)
    return values


def from_first(value: Value) -> Value:
    """The first process's `value`, in every process."""
    box = [value]
    if size() > 1:
        distributed.broadcast_object_list(box)
    return box[0]


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the launcher's process group, if there is one, and name the cause when another process is lost."""
    joins = int(os.environ.get("WORLD_SIZE", "1")) > size()
    if joins:
        distributed.init_process_group(_take_card() if device.type == "cuda" else "gloo")
    try:
        yield
    except RuntimeError as error:
        # Gloo reports a lost peer as a plain RuntimeError.
        if size() == 1 or not (isinstance(error, distributed.DistError) or "gloo" in str(error).lower()):
            raise
        raise LostProcessError(
            "Another process of this fit has stopped, so no model was written. Mend what its own output "
            "names, and run the same command again: it resumes from the last checkpoint."
        ) from error
    finally:
        if joins:
            distributed.destroy_process_group()


def _take_card() -> str:
    """Deal this machine's cards out to its processes in turn, and return the backend that they can use."""
    cards = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % cards)
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > cards:
        return "gloo"  # NCCL refuses processes that share a card
    # A fit that could use a GPU may still choose the CPU, and NCCL carries no tensors of the CPU.
    return "cpu:gloo,cuda:nccl"


def add_up(tensor: torch.Tensor) -> None:
    """Sum `tensor` over the processes, in place."""
    if size() > 1:
        carried = tensor.to(_carrier(tensor.device))
        distributed.all_reduce(carried)
        tensor.copy_(carried)


def _all_reduce(values: np.ndarray, operation: str) -> np.ndarray:
    tensor = torch.tensor(values, device=_carrier(torch.device("cpu")))
    distributed.all_reduce(tensor, getattr(distributed.ReduceOp, operation.upper()))
    return tensor.cpu().numpy()


def _carrier(wanted: torch.device) -> torch.device:
    """A device whose tensors the group can send. A group that was given no backend has no name to tell by."""
    served = [pair.split(":")[0] for pair in distributed.get_backend_config().split(",")]
    return wanted if wanted.type in served else torch.device(served[0])
