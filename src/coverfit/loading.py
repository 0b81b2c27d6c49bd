"""`load`, for every kind of model."""

from __future__ import annotations

import os
import sys
from typing import Any

from coverfit.bound_model import BoundModel, LoadedModel, restored
from coverfit.storage.file import Saved, Saving, read_state


def load(path: str | os.PathLike[str], learner: Any = None, loss: Any = None) -> Any:
    """Read a `BoundRegressor` or a `Forecaster` from its file. Nothing named in it is imported or run.

    `learner` is your own module or fitted regressor, if the model has one. `loss` is your own loss function,
    which only `score` and the loss in `evaluate` need.
    """
    version, state, checksum = read_state(path)
    if isinstance(state, dict) and "forecaster" in state:
        from coverfit import forecaster

        model: Saving = forecaster.restored(path, state, learner, loss)
    else:
        kind: type[BoundModel] = LoadedModel
        if "sklearn" in sys.modules:
            from coverfit.estimator import BoundRegressor as kind
        model = restored(kind, Saved.of(path, version, state), learner, loss)
    model._files = {os.path.realpath(path): checksum}
    return model
