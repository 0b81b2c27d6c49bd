"""The `monotone` parameter, checked, and the constraints that a user's own regressor brings along."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator

from coverfit.errors import CoverfitError
from coverfit.tables.encoding import Encoder
from coverfit.tables.table import KIND_WORDS, require_columns
from coverfit.wording import setting

# As scikit-learn, LightGBM, XGBoost and CatBoost name them.
_CONSTRAINTS = ("monotonic_cst", "monotonic_constraints", "monotone_constraints", "monotone_constraint", "mc")
_FORM = "map columns to 1 (the bound never falls) or -1 (it never rises), as in {'km': 1}"


def monotone_of(
    parameters: Mapping[str, Any], columns: Sequence[str], fixed: Sequence[str]
) -> dict[str, int]:
    """Each constrained column's direction. `fixed` are the `by` and `time` columns."""
    given, learner = parameters.get("monotone"), parameters["learner"]
    if given is None:
        given = _constraints_of(learner, columns)
    if not isinstance(given, Mapping) or not all(map(_is_direction, given.items())):
        raise CoverfitError(f"{setting('monotone')} must {_FORM}; got {given!r:.200}.")
    directions = {
        str(name) if isinstance(name, str) or str(name) in columns else f"x{name}": int(direction)
        for name, direction in given.items()
        if direction
    }
    if columns:
        require_columns(columns, directions)
    if clash := [name for name in directions if name in fixed]:
        raise CoverfitError(
            f"{setting('monotone')} cannot hold for {clash[0]!r}, since {setting('by')} and "
            f"{setting('time')} move the bound along their columns in either direction. Name it only once."
        )
    if directions and isinstance(learner, torch.nn.Module):
        raise CoverfitError(
            f"{setting('monotone')} cannot constrain your own module. Use a built-in learner, or build the "
            "order into the module, whose shape the offsets keep."
        )
    return directions


def feature_directions(encoder: Encoder, monotone: Mapping[str, int]) -> tuple[int, ...]:
    """1, -1 or 0 for each number feature; empty if none is constrained."""
    require_columns(encoder.columns, monotone)
    for name in monotone:
        if (kind := encoder.column(name).kind) in ("text", "date"):
            raise CoverfitError(
                f"{setting('monotone')} needs a column of numbers, and {name!r} holds {KIND_WORDS[kind]}. "
                "Convert it to numbers that give its order."
            )
    directions = tuple(monotone.get(column.name, 0) for column in encoder.fitted for _ in column.parts)
    return directions if any(directions) else ()


def _is_direction(item: tuple[Any, Any]) -> bool:
    name, direction = item
    named = isinstance(name, str | Integral) and not isinstance(name, bool)
    return (
        named and isinstance(direction, Real) and not isinstance(direction, bool) and direction in (-1, 0, 1)
    )


def _constraints_of(learner: Any, columns: Sequence[str]) -> dict[Any, Any]:
    """A regressor's own constraints, which the bound that is built on it must not undo."""
    regressor = learner.estimator if isinstance(learner, FrozenEstimator) else learner
    if isinstance(regressor, type) or not hasattr(regressor, "get_params"):
        return {}
    for name, value in regressor.get_params().items():
        if name.rpartition("__")[2] not in _CONSTRAINTS or value is None:
            continue
        if isinstance(value, str):
            value = [
                {"1": 1, "-1": -1, "0": 0}.get(each.strip(), each) for each in value.strip("()[]").split(",")
            ]
        if not np.any([each != 0 for each in (value.values() if isinstance(value, Mapping) else value)]):
            continue
        names = list(getattr(regressor, "feature_names_in_", ()))
        names = names if names and set(names) <= set(columns) else list(columns)
        if not isinstance(value, Mapping):
            value = dict(enumerate(value))
        found = {
            names[int(key)] if isinstance(key, Integral) and 0 <= int(key) < len(names) else key: direction
            for key, direction in value.items()
        }
        if name in _CONSTRAINTS and set(found) <= set(columns) and all(map(_is_direction, found.items())):
            return found
        raise CoverfitError(
            f"Your regressor has {name}, and coverfit cannot tell which columns of X that means. Give "
            f"{setting('monotone')} too, which must {_FORM}. {setting('monotone', {})} frees the bound."
        )
    return {}
