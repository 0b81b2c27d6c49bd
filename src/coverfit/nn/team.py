"""The process group, when `torch.distributed` has one."""

from __future__ import annotations

import numpy as np
import torch
import torch.distributed as distributed

from coverfit.promise.order import Reduce, alone


def size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if size() > 1 else 0


def reducer() -> Reduce:
    """How the counting layer combines its counts over the processes."""
    return _all_reduce if size() > 1 else alone


def _all_reduce(values: np.ndarray, operation: str) -> np.ndarray:
    tensor = torch.tensor(values, device="cuda" if distributed.get_backend() == "nccl" else "cpu")
    distributed.all_reduce(
        tensor, distributed.ReduceOp.SUM if operation == "sum" else distributed.ReduceOp.MAX
    )
    return tensor.cpu().numpy()
