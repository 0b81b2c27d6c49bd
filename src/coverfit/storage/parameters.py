"""The estimator's parameters as plain values, and back. A user's own code is never saved."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from coverfit.errors import CoverfitError
from coverfit.promise.arguments import is_listed
from coverfit.promise.grid import plain_values
from coverfit.promise.promise import listed_shares


class Absent:
    """Stands for a user's own loss or learner in a model that was loaded without it."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, prediction: Any, label: Any) -> Any:
        raise self.error()

    def __repr__(self) -> str:
        return f"<{self.__name__}, not loaded>"

    def error(self) -> CoverfitError:
        return CoverfitError(
            f"The file does not hold your loss {self.__name__}(). Pass it: coverfit.load(path, loss=...)."
        )


def save_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    loss, learner, seed, cover = (parameters[name] for name in ("loss", "learner", "random_state", "cover"))
    shares = listed_shares(cover)
    plain: dict[str, Any] = parameters | {
        "cover": shares if is_listed(cover) else cover and shares[0],
        "loss": loss if isinstance(loss, str) else {"own": _name(loss)},
        "learner": learner if isinstance(learner, str) else {"own": _name(learner)},
        "monotone": parameters.get("monotone") and list(parameters["monotone"].items()),
        **{name: plain_values(parameters[name]) for name in ("round_to", "limits")},
        "device": str(parameters["device"]),
        "random_state": seed if isinstance(seed, Integral) else None,
    }
    return {
        name: list(value) if name in ("by", "time", "cluster", "row_id") and is_listed(value) else value
        for name, value in plain.items()
    }


def load_parameters(saved: dict[str, Any], learner: Any, loss: Any) -> dict[str, Any]:
    parameters = dict(saved)
    for name, given in (("learner", learner), ("loss", loss)):
        if isinstance(saved[name], dict):
            parameters[name] = Absent(saved[name]["own"]) if given is None else given
        elif given is not None:
            raise CoverfitError(
                f"This model uses {name}={saved[name]!r}, which the file holds. Leave {name} out."
            )
    if isinstance(saved.get("monotone"), list):
        parameters["monotone"] = dict(saved["monotone"])
    if isinstance(saved["limits"], list):
        parameters["limits"] = tuple(saved["limits"])
    return parameters


def _name(own: Any) -> str:
    return str(getattr(own, "__name__", type(own).__name__))
