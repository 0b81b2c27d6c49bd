"""A copy of a module that gives a row the same output whatever the batch, as a count requires."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from coverfit.errors import CoverfitError
from coverfit.nn.loaders import Predict, first_float, like_model


def copied(model: torch.nn.Module) -> torch.nn.Module:
    """A deep copy. Activations that a module keeps are part of a graph, which `deepcopy` alone refuses."""
    kept = (value for module in model.modules() for value in vars(module).values())
    activations = [each for each in kept if isinstance(each, Tensor) and not each.is_leaf]
    memo: dict[int, Any] = {id(each): each.detach() for each in activations}
    twin = copy.deepcopy(model, memo)
    # A compiled method is a plain function, which `deepcopy` leaves tied to the original module.
    for module in model.modules():
        for name, value in vars(module).items():
            if _is_compiled(value) and vars(memo.get(id(module), module)).get(name) is value:
                method = inspect.unwrap(value, stop=lambda each: not _is_compiled(each))
                vars(memo[id(module)])[name] = copy.deepcopy(method, memo)
    return twin


def _is_compiled(value: Any) -> bool:
    """Whether `value` is a wrapper of `torch.compile`. Other decorators may change the result, and stay."""
    return inspect.isfunction(value) and value.__globals__["__name__"].startswith("torch._dynamo")


def frozen_copy(model: torch.nn.Module, dtype: torch.dtype | None = None) -> torch.nn.Module:
    """In evaluation mode, without gradients, and in `dtype` if one is given."""
    if not isinstance(model, torch.nn.Module):
        raise CoverfitError(f"The model must be a torch.nn.Module; got {type(model).__name__}.")
    frozen = copied(_unwrapped(model)).eval().requires_grad_(False)
    return frozen if dtype is None else frozen.to(dtype)


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Without the wrappers of training, which rename the weights and would be demanded on loading."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def output_of(frozen: torch.nn.Module, inputs: Any, predict: Predict | None = None) -> tuple[Any, Any]:
    """The prediction in the module's own precision, even under autocast or TF32, and `predict`'s label."""
    example = first_float(frozen)
    kind = "cpu" if example is None else example.device.type
    casts = kind != "meta" and torch.is_autocast_enabled(kind)
    with (
        torch.autocast(kind, enabled=False) if casts else nullcontext(),
        nullcontext() if torch.compiler.is_compiling() else _true_float32(),
    ):
        if predict is None:
            return frozen(like_model(inputs, frozen)), None
        pair = predict(frozen, like_model(inputs, frozen, narrow=False))
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise CoverfitError(f"predict must return (prediction, label); it gave {type(pair).__name__}.")
    return pair[0], pair[1]


@contextmanager
def _true_float32() -> Iterator[None]:
    """TF32 keeps 10 bits of a factor, and only at some batch sizes. Convolutions use it by default."""
    with ExitStack() as restore:
        if hasattr(torch.backends, "fp32_precision"):  # from PyTorch 2.9
            read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
            for kernels in product(("cuda", "mkldnn"), ("matmul", "conv", "rnn")):
                if (given := read(*kernels)) in ("tf32", "bf16"):
                    restore.callback(write, *kernels, given)
                    write(*kernels, "ieee")
        else:
            for backend in (torch.backends.cuda.matmul, torch.backends.cudnn):
                if backend.allow_tf32:
                    restore.callback(setattr, backend, "allow_tf32", True)
                    setattr(backend, "allow_tf32", False)  # noqa: B010 (untyped)
        yield


def check_detached(frozen: torch.nn.Module, inputs: Any, predict: Predict | None) -> None:
    """Refuse a copy that still computes with weights that can train. Its own have no gradient."""
    with torch.inference_mode(False), torch.enable_grad():
        try:
            prediction = output_of(frozen, tree_map_only(Tensor, Tensor.detach, inputs), predict)[0]
        except RuntimeError:  # tensors of a caller's inference mode can enter no graph
            return
    if prediction.requires_grad:
        raise CoverfitError(
            "A copy of the module still uses weights outside itself, so further training would change the "
            "bound. A lambda, a hook or predict names the original module: make it use self, or its argument."
        )


def precision(frozen: torch.nn.Module) -> float:
    floats = (torch.finfo(each.dtype).eps for each in frozen.parameters() if each.is_floating_point())
    return max(floats, default=torch.finfo(torch.float64).eps)


def check_repeatable(first: Tensor, again: Tensor, epsilon: float) -> None:
    """Refuse a module whose outputs for the same rows, in two calls, differ by more than rounding."""
    if (first - again).abs().max() > epsilon**0.5 * first.abs().max():
        raise CoverfitError(
            "In evaluation mode, the module's output for a row changes between calls or with the rest of the "
            "batch, so no count can hold. Turn off its dropout there, and give batch norm running statistics."
        )
