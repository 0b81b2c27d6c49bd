"""A user's own scikit-learn-style regressor, whose predictions the bound is built on."""

from __future__ import annotations

import copy
import inspect
import pickle
import re
import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import joblib
import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from coverfit.errors import CoverfitError
from coverfit.frames.native import MadeUpColumn, MadeUpRows, as_given, as_objects
from coverfit.frames.observed import Observed
from coverfit.graphs.formulas.scalers import Scaler
from coverfit.learners.folds import Fold, held_rows, in_row_order, make_folds
from coverfit.learners.taming import wild_labels
from coverfit.learners.task import Sample, Task
from coverfit.tables.encoding import Encoder, Features
from coverfit.tables.table import Column, Table
from coverfit.wording import setting

MOST_FLAGS = 50  # a text column with more values goes to a regressor as its codes
ORDER_ROWS = 100
# Parameters by which regressors point at columns.
_POINTING = re.compile(r"(cat|categorical|text)_features?$|monoton|interaction_c")


@dataclass(frozen=True)
class OwnRegressor:
    """A fitted regressor. It gets `X` as the user gave it or, if it cannot read that, encoded numbers."""

    regressor: Any
    columns: tuple[str, ...]
    scaler: Scaler | None  # set when it gets encoded numbers
    samples: MadeUpRows  # its predictions for these tell it from a retrained one
    encoder: Encoder

    def __call__(self, table: Table, features: Features) -> np.ndarray:
        try:
            predictions = np.asarray(self.regressor.predict(self._input(table, features)))
        except Exception as error:  # each library has errors of its own
            raise CoverfitError(
                f"Your {_name(self.regressor)} cannot predict these rows. Give them as it was fitted, or put "
                f"it in a Pipeline that imputes and encodes them. It says: {error}"
            ) from error
        if predictions.size != len(table) or not np.isfinite(predictions).all():
            raise CoverfitError(
                "The regressor must predict one finite number for each row. Check its output."
            )
        return predictions.ravel() if predictions.dtype.kind == "f" else predictions.ravel().astype(float)

    def fitted_on(self, observed: Observed, features: Features, seed: int) -> OwnRegressor:
        regressor = _fresh(self.regressor)
        if unseeded := [
            name
            for name, value in _parameters(regressor).items()
            if name.endswith("random_state") and value is None
        ]:
            regressor.set_params(**dict.fromkeys(unseeded, seed))
        keyword = None if observed.weights is None else _weight_keyword(regressor)
        with config_context(enable_metadata_routing=False) if keyword else nullcontext():
            options = {keyword: observed.weights} if keyword else {}
            regressor.fit(self._input(observed.table, features), observed.labels, **options)
        return replace(self, regressor=regressor)

    def saved(self) -> dict[str, Any]:
        predictions = self._predict_samples()
        return {
            "kind": "regressor",
            "name": _name(self.regressor),
            "columns": self.columns,
            "scaler": self.scaler,
            "samples": self.samples,
            "predictions": predictions,
            "digest": _digest(self.regressor) if predictions is None else None,
        }

    @classmethod
    def restored(cls, state: dict[str, Any], regressor: Any, encoder: Encoder) -> OwnRegressor:
        remedy = (
            f"This model builds on your own {state['name']}, which the file does not hold. Keep the fitted "
            "`model.regressor_`, and pass it again: coverfit.load(path, learner=regressor)."
        )
        if _name(regressor) != state["name"]:
            raise CoverfitError(remedy)
        if hasattr(regressor, "__sklearn_tags__"):
            try:
                check_is_fitted(regressor)
            except NotFittedError as error:
                raise CoverfitError(f"The regressor is not fitted. {remedy}") from error
        own = cls(
            copy.deepcopy(regressor), tuple(state["columns"]), state["scaler"], state["samples"], encoder
        )
        saved = state["predictions"]
        if saved is None:
            same = state["digest"] in (None, _digest(regressor))
        else:
            found, noise = (
                own._predict_samples(),
                1e-6 * np.ptp(saved) + 8 * np.finfo(saved.dtype).eps * np.abs(saved).max(),
            )
            same = found is not None and np.abs(found - saved).max() <= noise
        if not same:
            raise CoverfitError(
                f"This regressor predicts differently from the one that was counted. {remedy}"
            )
        return own

    def _predict_samples(self) -> np.ndarray | None:
        """None where the regressor refuses made-up rows."""
        with suppress(CoverfitError), warnings.catch_warnings(action="ignore"):
            table = self.samples.table()
            return self(table, self.encoder.transform(table))
        return None

    def _input(self, table: Table, features: Features) -> Any:
        if self.scaler is None and table.source is None:  # rows that an explanation has made up
            return self.samples.in_library(
                {name: _python_values(table.column(name)) for name in self.columns}
            )
        if self.scaler is None:
            return as_given(table, self.columns, self.samples)
        categories = [
            codes[:, None] == np.arange(1, size) if size <= MOST_FLAGS else codes[:, None]
            for codes, size in zip(features.categories.T, features.cardinalities, strict=True)
        ]
        return np.hstack([self.scaler.scaled(features.numbers), *categories])


def fit_regressor(
    regressor: Any, observed: Observed, sample: Sample, encoder: Encoder, task: Task, counted: Table
) -> tuple[OwnRegressor, np.ndarray]:
    """The fitted regressor, and its predictions for these rows.

    For a forecast from a regressor that is cloned, those are out of fold. It must be able to read the
    `counted` rows too, which may hold the only missing value.
    """
    columns = observed.table.names
    if (wild := wild_labels(sample.features, sample.labels)).any():
        ordinary = observed.labels[~wild]
        observed = replace(observed, labels=observed.labels.clip(ordinary.min(), ordinary.max()))
    own = OwnRegressor(regressor, tuple(columns), None, MadeUpRows.like(observed.table), encoder)
    if isinstance(regressor, FrozenEstimator):
        # It need not know the columns that only `by` or `time` use. A copy stays as it is if the user fits
        # again.
        known = list(getattr(regressor, "feature_names_in_", ()))
        own = replace(
            own,
            regressor=copy.deepcopy(regressor),
            columns=tuple(known if set() < set(known) <= set(columns) else columns),
        )
        _check_order(own, observed.table, task)
        return own, own(observed.table, sample.features)
    task.progress("Fitting your regressor", 0)
    try:
        own = own.fitted_on(observed, sample.features, task.seed)
        own(counted, sample.features[:0])
    except Exception:  # it cannot read text, dates or missing values
        if _picks_columns(regressor):  # encoding moves the columns, so it would pick others
            raise
        own = replace(own, scaler=Scaler.standard(sample.features.numbers)).fitted_on(
            observed, sample.features, task.seed
        )
    _check_order(own, observed.table, task)
    if task.promise.holds_on == "training":
        return own, own(observed.table, sample.features)
    folds = [fold for fold in make_folds(sample, task.seed) if len(fold.held)]
    if len(unheld := np.setdiff1d(np.arange(len(sample)), held_rows(folds))):
        folds.append(Fold(held_rows(folds), unheld, kept=False))
    predictions = []
    for done, fold in enumerate(folds, 1):
        member = own.fitted_on(observed[fold.fitted], sample.features[fold.fitted], task.seed)
        predictions.append(member(observed.table[fold.held], sample.features[fold.held]))
        task.progress("Fitting your regressor", done / len(folds))
    return own, in_row_order(folds, predictions)


def _check_order(own: OwnRegressor, table: Table, task: Task) -> None:
    """Refuse a regressor that moves against `monotone`, on some rows, over a column's typical values."""
    columns = [column for column in own.encoder.fitted for _ in column.parts]
    rows = np.arange(len(table))[:: len(table) // ORDER_ROWS + 1]
    for column, direction in zip(columns, task.monotone, strict=False):
        if not direction or column.name not in own.columns:
            continue
        typical = column.typical_column()
        values = np.unique(typical.values[np.isfinite(typical.values)])
        swept = replace(typical, values=np.tile(values, len(rows)))
        sweep = Table.of(list((table[rows.repeat(len(values))].columns | {column.name: swept}).values()))
        predictions = own(sweep, own.encoder.transform(sweep)).reshape(len(rows), -1)
        noise = 8 * np.finfo(predictions.dtype).eps * np.abs(predictions).max()
        if (direction * np.diff(predictions) < -noise).any():
            raise CoverfitError(
                f"Your {_name(own.regressor)} moves against {setting('monotone')} along {column.name!r}, so "
                "a bound built on it would too. Give it the same constraint, or use a built-in learner."
            )


def _python_values(column: Column) -> list[Any]:
    if column.kind == "text":
        return column.texts()
    known = ~column.missing
    plain = column.values[known].view(np.int64) if column.kind == "date" else column.values[known]
    values = np.full(len(column), None if column.kind in ("date", "time", "duration") else np.nan, object)
    values[known] = as_objects(MadeUpColumn(column.name, column.kind, plain.tolist(), column.zone))
    return values.tolist()


def _fresh(regressor: Any) -> Any:
    """An unfitted copy that shares nothing with the user's, not even a frozen step."""
    with suppress(RuntimeError):  # CatBoost changes its parameters, which scikit-learn refuses
        regressor = clone(regressor, safe=False)
    return copy.deepcopy(regressor)


def _parameters(regressor: Any) -> dict[str, Any]:
    return regressor.get_params() if hasattr(regressor, "get_params") else {}


def _picks_columns(regressor: Any) -> bool:
    def picks(name: str, value: Any) -> bool:
        if hasattr(value, "transform") and not isinstance(value, Pipeline):
            return isinstance(value, ColumnTransformer | FunctionTransformer) or not type(
                value
            ).__module__.startswith("sklearn.")
        return (
            bool(_POINTING.search(name))
            and value is not None
            and not (isinstance(value, str) and value in ("auto", "from_dtype"))
        )

    return any(picks(name, value) for name, value in _parameters(regressor).items())


def _weight_keyword(regressor: Any) -> str | None:
    """The keyword by which `fit` passes weights on to the regressor inside, if that takes any."""
    if has_fit_parameter(regressor, "sample_weight"):
        return "sample_weight"
    if isinstance(regressor, Pipeline):
        step, last = regressor.steps[-1]
        keyword = _weight_keyword(last)
        return keyword and f"{step}__{keyword}"
    inner = next(
        (value for name, value in _parameters(regressor).items() if name in ("estimator", "regressor")), None
    )
    passes_on = any(
        each.kind is each.VAR_KEYWORD for each in inspect.signature(regressor.fit).parameters.values()
    )
    return _weight_keyword(inner) if inner is not None and passes_on else None


def _digest(regressor: Any) -> str | None:
    with suppress(pickle.PicklingError):
        return joblib.hash(copy.deepcopy(_inner(regressor)))
    return None


def _name(regressor: Any) -> str:
    return type(_inner(regressor)).__name__


def _inner(regressor: Any) -> Any:
    return regressor.estimator if isinstance(regressor, FrozenEstimator) else regressor
