"""`load`, for every kind of model."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from coverfit.bound_model import BoundModel, LoadedModel
from coverfit.model.model import Model
from coverfit.storage.parameters import load_parameters
from coverfit.storage.saving import read

if TYPE_CHECKING:
    from coverfit.forecaster import Forecaster


def load(path: str | os.PathLike[str], learner: Any = None, loss: Any = None) -> Any:
    """Read a `BoundRegressor` or a `Forecaster` from its file. Nothing named in it is imported or run.

    `learner` is your own module or fitted regressor, if the model has one. `loss` is your own loss function,
    which only `score` and the loss in `evaluate` need.
    """
    saved, files = read(path)
    kind: type[BoundModel | Forecaster] = LoadedModel
    if not isinstance(saved.model, Model):
        from coverfit.forecaster import Forecaster as kind
    elif "sklearn" in sys.modules:
        from coverfit.estimator import BoundRegressor as kind
    model = kind(**load_parameters(saved.parameters, learner, loss))._restore(saved, learner)
    model._files = files
    return model
