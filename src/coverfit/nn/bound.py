"""A frozen module with the offsets that keep a promise."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from typing import Any, Self

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from coverfit.errors import CoverfitError, ModelFileError
from coverfit.files import replacing
from coverfit.nn import alignment
from coverfit.nn.alignment import TORCH
from coverfit.nn.frozen import frozen_copy, output_of
from coverfit.nn.loaders import Predict, first_float
from coverfit.promise.bounds import finish_share
from coverfit.promise.certificate import Certificate
from coverfit.promise.promise import Promise
from coverfit.storage.migrations import migrated_certificate
from coverfit.storage.records import from_record, to_record

_VERSION = 2
_RECORD = "_extra_state"  # PyTorch's key for what `get_extra_state` gives
# The saved keys of `Layout`'s fields, in their order. They stay when a field is renamed.
_LAYOUT_KEYS = ("over", "shape", "axes", "order", "groups", "dtype", "takes_batches")
_WITHOUT_FLOAT64 = ("mps",)


@dataclass(frozen=True)
class Layout:
    """How a module's output becomes bounds. Offsets mean nothing under another layout."""

    over: str
    shape: tuple[int, ...]  # of one row's bounds; a size that may vary is minus its axis in the output
    axes: int  # of the module's output, where sizes may vary
    order: tuple[int, ...]  # of several shares of one label, from the smallest
    groups: int | None
    dtype: str | None  # of the module
    takes_batches: bool  # through a user's `predict`


class Bound(torch.nn.Module):
    """A frozen copy of a module, with its offsets. It returns float64 bounds in the shape of the labels.

    An interval adds an axis of 2 after the rows, and several shares of one label add a last axis. It is
    plain PyTorch, so it traces, compiles and exports.

    Attributes:
        model: The frozen copy.
        offset: One per count; with groups `(groups + 1, ...)`, where the last row serves unseen groups.
        certificates: One per count.
    """

    offset: Tensor

    def __init__(
        self,
        model: torch.nn.Module,
        offset: Tensor,
        certificates: Sequence[Certificate],
        layout: Layout,
        predict: Predict | None = None,
    ) -> None:
        super().__init__()
        self.model, self.layout, self._predict = model, layout, predict
        self._certify(certificates)
        example = first_float(model)
        self.register_buffer("offset", offset if example is None else _placed(offset, example.device))
        self.eval()

    def _certify(self, certificates: Sequence[Certificate]) -> None:
        self.certificates = tuple(certificates)
        self._promise = self.certificates[0].promise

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
        example = first_float(self.model)
        device = function(torch.empty(0, device=(self.offset if example is None else example).device)).device
        self.model.to(device)
        self.offset = _placed(self.offset, device)
        return self

    def forward(self, inputs: Any, groups: Tensor | None = None) -> Tensor:
        """`inputs` is the module's argument, or a whole batch if `calibrate` was given `predict`."""
        if self._predict is not None and groups is not None and self.layout.groups is None:
            raise CoverfitError(
                "This bound was calibrated with predict, so it takes one batch, as predict does. Put the "
                "arguments into one tuple or dict."
            )
        if self._predict is not None and groups is None and isinstance(inputs, Mapping):
            groups = inputs.get("group")
        return self.finish(output_of(self.model, inputs, self._predict)[0], groups)

    def finish(self, prediction: Tensor, groups: Tensor | None = None) -> Tensor:
        """Bounds from a prediction of `self.model`."""
        layout, ends = self.layout, len(self._promise.signs)
        sizes = self._sizes(prediction)
        # Some devices have no float64, so the move comes before the cast.
        raw = prediction.to(self.offset.device).double().reshape(-1, ends, math.prod(sizes) // ends)
        offsets = self.offset.reshape((layout.groups or 0) + 1, -1)
        if not torch.jit.is_tracing():
            alignment.group_numbers(groups, layout.groups, raw.shape[0], checked=False)
        if groups is not None:
            codes, unseen = groups.to(offsets.device).reshape(-1).long(), layout.groups or 0
            offsets = offsets[torch.where((codes >= 0) & (codes < unseen), codes, unseen)]
        if not layout.order:
            return finish_share(self._promise, raw, offsets, None, TORCH).reshape(-1, *sizes)
        return nested(self._promise, raw, offsets, layout.order).reshape(-1, *sizes)

    def _sizes(self, prediction: Tensor) -> list[Any]:
        """The shape of one row's bounds. Refuses a prediction that the offsets were not made for."""
        layout, shape = self.layout, prediction.shape
        if layout.over == "each":
            wanted = alignment.squeezed(layout.shape)
            if not torch.jit.is_tracing() and wanted not in (alignment.squeezed(shape[1:]), list(shape)):
                raise CoverfitError(
                    f"This bound has an offset for each output of shape {layout.shape}, but the module gave "
                    f"{tuple(shape)}. For sizes that vary, calibrate with over='pooled' or over='joint'."
                )
            return list(layout.shape)
        if prediction.ndim != layout.axes:
            raise CoverfitError(
                f"The module's output had {layout.axes} axes in calibration, but has the shape "
                f"{tuple(shape)} now. Keep the axis of the rows, also for one row."
            )
        return [shape[-size] if size < 0 else size for size in layout.shape]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, offsets and certificates as one safetensors file."""
        state = self.state_dict()
        if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
            raise CoverfitError(
                f"A safetensors file holds only tensors, and {others[0]} is none. "
                "Use torch.save on the bound's state_dict()."
            )
        # Tied weights share memory, which the format refuses.
        tensors = {name: each.cpu().contiguous().clone() for name, each in state.items()}
        with replacing(path) as file:
            file.write(safetensors.torch.save(tensors))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], module: torch.nn.Module, *, predict: Predict | None = None
    ) -> Self:
        """Read a saved bound. `module` gives the design and the device; its weights do not matter."""
        try:
            state = safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise ModelFileError(f"{path} is cut, or no safetensors file: {error}. Save it again.") from error
        return cls.from_state_dict(state, module, predict=predict)

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Any],
        module: torch.nn.Module,
        prefix: str = "",
        *,
        predict: Predict | None = None,
    ) -> Self:
        """As `load`, from the keys that start with `prefix`, such as "bound." in a larger checkpoint."""
        own = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
        certificates, layout = _read_record(own.get(_RECORD))
        if "offset" not in own:
            raise ModelFileError("This state lacks a Bound's offset. Calibrate and save it again.")
        if layout.takes_batches != (predict is not None):
            how = "with" if layout.takes_batches else "without"
            raise CoverfitError(f"This bound was calibrated {how} predict, so load it {how} predict.")
        frozen = frozen_copy(module)
        if layout.dtype != dtype_name(frozen):
            frozen.to(getattr(torch, layout.dtype or "float64"))
        bound = cls(frozen, torch.empty_like(own["offset"]), certificates, layout, predict)
        try:
            bound.load_state_dict(own)
        except RuntimeError as error:
            raise CoverfitError(f"Pass a module of the design that was calibrated. {error}") from error
        return bound

    def get_extra_state(self) -> Tensor:
        """JSON in a tensor, since tracers and safetensors take nothing else."""
        layout = dict(zip(_LAYOUT_KEYS, astuple(self.layout), strict=True))
        record = {"version": _VERSION, "certificates": to_record(self.certificates), "layout": layout}
        return torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        self._certify(_read_record(state)[0])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any, **named: Any) -> None:
        """Refuse another layout before anything is overwritten."""
        if prefix + _RECORD in state_dict:
            for name, theirs in vars(_read_record(state_dict[prefix + _RECORD])[1]).items():
                if theirs != (ours := getattr(self.layout, name)):
                    what = "order of shares" if name == "order" else name
                    raise CoverfitError(
                        f"This state is of a bound with another {what}: {theirs}, where this one has {ours}. "
                        "Build its bound with Bound.from_state_dict(state, module)."
                    )
        super()._load_from_state_dict(state_dict, prefix, *others, **named)


def nested(promise: Promise, raw: Tensor, offsets: Tensor, order: Sequence[int]) -> Tensor:
    """Bounds for several shares of one label. In `order`, each contains the one before it."""
    by_share, previous = {}, None
    for share in order:
        one = slice(share, share + 1)
        previous = by_share[share] = finish_share(promise, raw[:, :, one], offsets[:, one], previous, TORCH)
    return torch.cat([by_share[share] for share in range(len(order))], 2)


def _placed(offset: Tensor, device: torch.device) -> Tensor:
    return offset.to("cpu" if device.type in _WITHOUT_FLOAT64 else device)


def dtype_name(module: torch.nn.Module) -> str | None:
    example = first_float(module)
    return None if example is None else str(example.dtype).removeprefix("torch.")


def _read_record(state: Any) -> tuple[list[Certificate], Layout]:
    try:
        record = json.loads(state.cpu().numpy().tobytes())
        if record.get("version", _VERSION) > _VERSION:
            raise ModelFileError("This bound was saved by a newer coverfit. Upgrade to read it.")
        certificates = [from_record(migrated_certificate(each)) for each in record["certificates"]]
        saved = [record["layout"][key] for key in _LAYOUT_KEYS]
        layout = {field.name: value for field, value in zip(fields(Layout), saved, strict=True)}
        return certificates, msgspec.convert(layout, Layout)
    except ModelFileError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelFileError("This is not the state of a Bound. Write one with Bound.save.") from error
