"""`load`, which leaves scikit-learn unimported for as long as a model only predicts."""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np

from coverfit.frames.tables import as_table
from coverfit.model.file import Origin, Saved, read_state


def load(path: str | os.PathLike[str], learner: Any = None, loss: Any = None) -> Any:
    """Read a `BoundRegressor` or a `Forecaster` from its file. Nothing named in it is imported or run.

    `learner` is your own module or fitted regressor, if the model has one. `loss` is your own loss function,
    which only `score` and the loss in `evaluate` need.
    """
    origin, (version, state) = Origin.of(path), read_state(path)
    if isinstance(state, dict) and "forecaster" in state:
        from coverfit import forecaster

        return forecaster.restored(path, state, learner, loss)
    saved = Saved.of(path, version, state)
    if "sklearn" not in sys.modules and saved.own is None and learner is None and loss is None:
        return _Predicting(saved, origin)
    from coverfit.estimator import restored

    return restored(saved, origin, learner, loss)


class _Predicting:
    """Turns into a `BoundRegressor` once anything but a prediction is asked of it.

    Importing scikit-learn would more than double a service's start and memory.
    """

    def __init__(self, saved: Saved, origin: Origin) -> None:
        self._saved, self.model_, self.certificate_ = (saved, origin), saved.model, saved.certificate

    def predict(self, X: Any, *, as_numbers: bool = False) -> np.ndarray:
        return self.model_.predict(as_table(X, self.model_.columns, self.model_.unread), as_numbers)

    @property
    def bound_names_(self) -> list[str]:
        return self.model_.bound_names

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` asks. Nobody can be asking about an estimator before scikit-learn is imported."""
        if "sklearn" not in sys.modules:
            return _Predicting
        from coverfit.estimator import BoundRegressor

        return BoundRegressor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._estimator(), name)

    def __repr__(self) -> str:
        return repr(self._estimator())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._estimator().__reduce_ex__(protocol)

    def _estimator(self) -> Any:
        from coverfit.estimator import restored

        if (saved := vars(self).get("_saved")) is not None:
            estimator = restored(*saved)
            vars(self).update(vars(estimator) | vars(self))
            vars(object)["__class__"].__set__(self, type(estimator))
            vars(self).pop("_saved", None)
        return self
