"""Regression models that cover an exact share of rows at the least loss."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from coverfit.errors import CoverfitError, CoverfitWarning, InfeasibleError, ModelFileError, TooFewRowsError

if TYPE_CHECKING:
    from coverfit.estimator import BoundRegressor
    from coverfit.forecaster import Forecaster
    from coverfit.loading import load
    from coverfit.studies.backtest import backtest
    from coverfit.studies.compare import compare

__version__ = "0.1.0"
__all__ = [
    "BoundRegressor",
    "CoverfitError",
    "CoverfitWarning",
    "Forecaster",
    "InfeasibleError",
    "ModelFileError",
    "TooFewRowsError",
    "backtest",
    "compare",
    "load",
]

# Imported on first use: PyTorch, LightGBM, scikit-learn and Polars take seconds, and `--help` needs none.
_HOMES = {
    "BoundRegressor": "estimator",
    "Forecaster": "forecaster",
    "load": "loading",
    "backtest": "studies.backtest",
    "compare": "studies.compare",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "report"):
        return import_module(f"coverfit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'coverfit' has no attribute {name!r}")
    return getattr(import_module(f"coverfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
