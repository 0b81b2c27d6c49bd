"""A user's own scikit-learn-style regressor, whose predictions the bound is built on."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from coverfit.errors import CoverfitError
from coverfit.fitting.observed import Observed, Table
from coverfit.fitting.probe import form_of, made_up_rows
from coverfit.learners.folds import make_folds
from coverfit.learners.standard import Standard
from coverfit.learners.task import Sample, Task
from coverfit.tables.encoding import Encoder
from coverfit.tables.features import Features

MOST_FLAGS = 50  # a text column with more values goes to a regressor as its codes


@dataclass(frozen=True)
class Base:
    """A fitted regressor. It gets `X` as the user gave it or, if it cannot read that, encoded numbers."""

    regressor: Any
    columns: tuple[str, ...]
    standard: Standard | None  # set when it gets encoded numbers
    form: dict[str, Any]  # the kind of table that it was given; see `probe.form_of`

    def predict(self, table: Table, features: Features) -> np.ndarray:
        try:
            predictions = np.asarray(self.regressor.predict(self._input(table, features)))
        except (ValueError, TypeError) as error:
            raise CoverfitError(
                f"Your {_name(self.regressor)} cannot predict these rows. Give them as it was fitted, or put "
                f"it in a Pipeline that imputes and encodes them. It says: {error}"
            ) from error
        if predictions.size != len(table) or not np.isfinite(predictions).all():
            raise CoverfitError(
                "The regressor must predict one finite number for each row. Check its output."
            )
        return predictions.ravel() if predictions.dtype.kind == "f" else predictions.ravel().astype(float)

    def fitted_on(self, observed: Observed, features: Features, seed: int) -> Base:
        regressor = clone(self.regressor, safe=False)
        parameters = regressor.get_params() if hasattr(regressor, "get_params") else {}
        if unseeded := [
            name for name, value in parameters.items() if name.endswith("random_state") and value is None
        ]:
            regressor.set_params(**dict.fromkeys(unseeded, seed))
        weighted = observed.weights is not None and has_fit_parameter(regressor, "sample_weight")
        options = {"sample_weight": observed.weights} if weighted else {}
        regressor.fit(self._input(observed.table, features), observed.labels, **options)
        return replace(self, regressor=regressor)

    def state(self, encoder: Encoder) -> dict[str, Any]:
        return {
            "name": _name(self.regressor),
            "columns": list(self.columns),
            "standard": None if self.standard is None else self.standard.state(),
            "form": self.form,
            "probe": self._probe(encoder),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], regressor: Any, encoder: Encoder) -> Base:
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
        standard = state["standard"] and Standard(**state["standard"])
        base, saved = cls(regressor, tuple(state["columns"]), standard, state["form"]), state["probe"]
        if saved is not None:
            found = base._probe(encoder)
            if (
                found is None
                or np.abs(found - saved).max()
                > 1e-6 * np.ptp(saved) + 8 * np.finfo(saved.dtype).eps * np.abs(saved).max()
            ):
                raise CoverfitError(
                    f"This regressor predicts differently from the one that was counted. {remedy}"
                )
        return base

    def _probe(self, encoder: Encoder) -> np.ndarray | None:
        """Predictions for made-up rows, which tell this regressor from a retrained one."""
        try:
            table = made_up_rows(encoder, self.form)
            with warnings.catch_warnings(action="ignore"):
                return self.predict(table, encoder.transform(table.frame))
        except Exception:  # a regressor may refuse made-up rows in any way; then only its class is checked
            return None

    def _input(self, table: Table, features: Features) -> Any:
        if self.standard is not None:
            categories = [
                codes[:, None] == np.arange(1, size) if size <= MOST_FLAGS else codes[:, None]
                for codes, size in zip(features.categories.T, features.cardinalities, strict=True)
            ]
            return np.hstack([self.standard.numbers(features), *categories])
        if isinstance(table.native, pl.DataFrame):
            return table.frame.select(self.columns)
        positions = [table.frame.columns.index(name) for name in self.columns]
        return getattr(table.native, "iloc", table.native)[:, positions]


def fit_base(
    regressor: Any, observed: Observed, sample: Sample, task: Task, counted: Table
) -> tuple[Base, np.ndarray, np.ndarray]:
    """The fitted regressor, the rows to learn the bound from, and its predictions for them.

    For a forecast from a regressor that is cloned, those predictions are out of fold. It must be able to read
    the `counted` rows too, which may hold the only missing value.
    """
    columns, rows = observed.table.frame.columns, np.arange(len(sample))
    # A frozen regressor need not know the columns that only `by` or `time` use.
    known = (
        list(getattr(regressor, "feature_names_in_", ())) if isinstance(regressor, FrozenEstimator) else []
    )
    base = Base(
        regressor,
        tuple(known if set() < set(known) <= set(columns) else columns),
        None,
        form_of(observed.table),
    )
    if isinstance(regressor, FrozenEstimator):
        return base, rows, base.predict(observed.table, sample.features)
    task.progress("Fitting your regressor", 0)
    try:
        base = base.fitted_on(observed, sample.features, task.seed)
        base.predict(counted, sample.features[:0])
    except (ValueError, TypeError):  # it cannot read text, dates or missing values
        encoded = replace(base, standard=Standard.fit(sample.features))
        base = encoded.fitted_on(observed, sample.features, task.seed)
    if task.promise.holds_on == "training":
        return base, rows, base.predict(observed.table, sample.features)
    predictions = np.full(len(sample), np.nan)
    folds = [fold for fold in make_folds(sample, task.seed) if len(fold.held)]
    for done, fold in enumerate(folds, 1):
        member = base.fitted_on(observed[fold.fitted], sample.features[fold.fitted], task.seed)
        predictions[fold.held] = member.predict(observed.table[fold.held], sample.features[fold.held])
        task.progress("Fitting your regressor", done / len(folds))
    rows = np.flatnonzero(~np.isnan(predictions))
    return base, rows, predictions[rows]


def _name(regressor: Any) -> str:
    return type(regressor.estimator if isinstance(regressor, FrozenEstimator) else regressor).__name__
