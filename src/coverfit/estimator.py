"""The scikit-learn face of coverfit."""

from __future__ import annotations

import os
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from coverfit.errors import CoverfitError
from coverfit.evaluation.evaluation import Evaluation
from coverfit.evaluation.notebook import certificate_html
from coverfit.evaluation.verdict import Verdict
from coverfit.fitting.checking import verdict_on
from coverfit.fitting.evaluating import evaluation_of
from coverfit.fitting.in_memory import fit_in_memory
from coverfit.fitting.model import Model
from coverfit.fitting.observed import Observed, Table
from coverfit.fitting.progress import progress_bar
from coverfit.fitting.saving import load_parameters, save_parameters
from coverfit.fitting.scoring import loss_at_equal_coverage
from coverfit.fitting.settings import Settings
from coverfit.fitting.streaming.checkpoint import Checkpoint
from coverfit.fitting.streaming.fit import fit_streaming
from coverfit.fitting.streaming.source import Source
from coverfit.fitting.updating import updated
from coverfit.promise.certificate import Certificate, certify
from coverfit.promise.rows import Rows
from coverfit.promise.terms import percent
from coverfit.storage.model_file import read_model, write_model
from coverfit.tables.encoding import Encoder
from coverfit.tables.frames import has_names


class BoundRegressor(RegressorMixin, BaseEstimator):
    """A bound or interval that covers a stated share of rows at the least loss.

    An upper bound covers a row when `prediction >= label`, a lower one when `prediction <= label`.

    Args:
        cover: The share, strictly between 0 and 1; None means 0.9. A list gives bounds that never cross.
        count: A number of rows in place of `cover`. Needs `holds_on="training"`.
        side: "upper", "lower", or "both" for an interval.
        loss: "squared", "absolute", "huber", "relative", "padding", "pinball", "width", a torch loss, or
            `f(prediction, label)` on tensors in the label's units. "auto" is squared, or an interval's width.
        holds_on: "new" promises the share on rows like the given ones. "training" counts the given rows.
        confidence: The chance, such as 0.95, that this very model reaches every share in every group.
        by: Columns within each of whose values the promise holds.
        time: The column that orders the rows. The latest ones then calibrate, and `update` follows drift.
        calibration_size: The share or number of rows kept out of fitting; "auto" is about 20%.
        round_to: Bounds are multiples of this, and are counted after rounding.
        limits: `(low, high)` for the bounds, or None. "auto" keeps forecasts from 0 up if the labels are.
        learner: "auto", "network", "trees", "linear", a `torch.nn.Module`, or a scikit-learn-style regressor.
        solver: "auto", "implicit", or "alternating", the paper's scheme.
        device: Where networks train. "auto" takes a GPU for large data.
        random_state: The same seed gives the same model.
        verbose: Whether to show a progress bar. "auto" does on a terminal and in a notebook.

    Attributes:
        certificate_: The promise, with the rows, required and covered, overall and by group.
        bound_names_: Column names for `predict(X).reshape(len(X), -1)`.
        regressor_: With a regressor as `learner`, the fitted one. `load` needs it.
    """

    model_: Model
    certificate_: Certificate

    def __init__(
        self,
        cover: Any = None,
        *,
        count: int | None = None,
        side: str = "upper",
        loss: Any = "auto",
        holds_on: str = "new",
        confidence: float | None = None,
        by: Any = None,
        time: str | int | None = None,
        calibration_size: Any = "auto",
        round_to: float | None = None,
        limits: Any = "auto",
        learner: Any = "auto",
        solver: str = "auto",
        device: Any = "auto",
        random_state: Any = 0,
        verbose: Any = "auto",
    ) -> None:
        self.cover = cover
        self.count = count
        self.side = side
        self.loss = loss
        self.holds_on = holds_on
        self.confidence = confidence
        self.by = by
        self.time = time
        self.calibration_size = calibration_size
        self.round_to = round_to
        self.limits = limits
        self.learner = learner
        self.solver = solver
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None, calibration: Any = None) -> Self:
        """Fit, calibrate and recount. A fit that fails leaves the estimator as it was.

        `calibration=(X, y)`, or `(X, y, sample_weight)`, supplies the calibration rows.
        """
        parameters = self.get_params(deep=False)
        given = Observed.of(X, y, sample_weight)
        settings = Settings.of(parameters, given.table.frame.columns)
        if calibration is not None and not (
            isinstance(calibration, tuple | list) and len(calibration) in (2, 3)
        ):
            raise CoverfitError("calibration must be (X, y), or (X, y, sample_weight).")
        held_out = None
        if calibration is not None:
            held_X, held_y, held_weights = (*calibration, None)[:3]
            held_out = Observed.of(held_X, held_y, held_weights, given.table.frame.columns)
        with progress_bar(self.verbose) as progress, torch.inference_mode(False), torch.enable_grad():
            model, calibrated, counted = fit_in_memory(settings, given, held_out, progress)
            codes = model.groups.codes(counted.table.frame)
            recount = Rows(model.bounds(counted.table), counted.labels, codes, counted.weights)
            certificate = certify(calibrated, [recount], model.groups.names, time=settings.time)
        name = getattr(y, "name", None)
        return self._adopt(
            model, certificate, parameters, has_names(X), name if isinstance(name, str) and name else None
        )

    def predict(self, X: Any) -> np.ndarray:
        """Float64 bounds: `(n,)`, or `(n, 2)` for an interval, with a last axis over a list of shares."""
        table = self._table(X)
        bounds = self.model_.bounds(table)
        self.model_.warn_of_unseen(table)
        bounds = bounds[:, 0] if bounds.shape[1] == 1 else bounds
        listed = self._settings.listed_shares
        return bounds[..., 0] if listed is None else bounds[..., np.searchsorted(self.model_.shares, listed)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Minus the loss once the bounds are moved to cover exactly the share of these rows.

        A search therefore cannot win by covering less.
        """
        observed = self._observed(X, y, sample_weight)
        return -loss_at_equal_coverage(self.model_, self._settings.loss, observed)

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None) -> Evaluation:
        """Coverage with its uncertainty, loss, groups, the weakest slices and the size of the misses."""
        observed = self._observed(X, y, sample_weight)
        return evaluation_of(self.model_, self.certificate_, self._settings.loss, observed, self.target_name_)

    def check(self, X: Any, y: Any, sample_weight: Any = None) -> Verdict:
        """Whether fresh outcomes show the promise to be broken, allowing for chance."""
        observed = self._observed(X, y, sample_weight)
        return verdict_on(self.model_, self.certificate_, [observed])

    def update(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Move the offsets after new outcomes, without refitting. Needs `time`."""
        observed = self._observed(X, y, sample_weight)
        self.model_ = updated(self.model_, self.certificate_, observed)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, whole or not at all. It holds no training rows and no code."""
        check_is_fitted(self)
        state = {
            "parameters": save_parameters(self._parameters),
            "model": self.model_.state(),
            "certificate": self.certificate_.state(),
            "named": hasattr(self, "feature_names_in_"),
            "target": self.target_name_,
            "layout": self.layout_,
        }
        write_model(path, state)

    @property
    def encoder_(self) -> Encoder:
        return self.model_.predictor.encoder

    @property
    def regressor_(self) -> Any:
        if self.model_.predictor.base is None:
            raise AttributeError("regressor_ exists only when learner is your own regressor.")
        return self.model_.predictor.base.regressor

    @property
    def bound_names_(self) -> list[str]:
        ends = ["lower", "upper"] if self.model_.promise.side == "both" else ["bound"]
        listed = self._settings.listed_shares or ()
        suffixes = [f"_{percent(share)[:-1]}" for share in listed] if len(listed) > 1 else [""]
        return [end + suffix for end in ends for suffix in suffixes]

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """In a notebook, a fitted model shows its certificate above scikit-learn's diagram."""
        bundle = super()._repr_mimebundle_(**options)
        if hasattr(self, "certificate_"):
            bundle["text/html"] = certificate_html(self.certificate_) + bundle.get("text/html", "")
        return bundle

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.regressor_tags.poor_score = True  # `score` is minus a loss, not R squared
        return tags

    def _adopt(
        self,
        model: Model,
        certificate: Certificate,
        parameters: dict[str, Any],
        named: bool,
        target: str | None,
    ) -> Self:
        """Take on a finished fit. Later calls to `set_params` do not change what it promises."""
        self.model_, self.certificate_, self.target_name_ = model, certificate, target
        self._parameters = parameters
        self._settings = Settings.of(
            parameters | {"device": "auto", "random_state": 0}, self.encoder_.columns
        )
        self.layout_: dict[str, Any] | None = None  # how the command line read the training file
        self.n_features_in_ = len(self.encoder_.columns)
        self.__dict__.pop("feature_names_in_", None)
        if named:
            self.feature_names_in_ = np.array(self.encoder_.columns, object)
        return self

    def _table(self, X: Any) -> Table:
        check_is_fitted(self)
        return Table.of(X, self.encoder_.columns)

    def _observed(self, X: Any, y: Any, sample_weight: Any = None) -> Observed:
        check_is_fitted(self)
        return Observed.of(X, y, sample_weight, self.encoder_.columns)


def fit_source(
    estimator: BoundRegressor, source: Source, held_out: Source | None, checkpoint: Checkpoint, target: str
) -> BoundRegressor:
    """`estimator.fit` for rows that stream, as the command does for large files and under torchrun."""
    parameters = estimator.get_params(deep=False)
    with progress_bar(estimator.verbose) as progress:
        model, certificate = fit_streaming(Settings.of(parameters), source, held_out, checkpoint, progress)
    return estimator._adopt(model, certificate, parameters, True, target)


def load(path: str | os.PathLike[str], learner: Any = None, loss: Any = None) -> BoundRegressor:
    """Read a model file. Nothing named in it is imported or run.

    `learner` is your own module or fitted regressor, if the model has one. `loss` is your own loss function,
    which only `score` and the loss in `evaluate` need.
    """
    state = read_model(path)
    model = Model.from_state(state["model"], learner)
    parameters = load_parameters(state["parameters"], learner, loss)
    certificate = Certificate.from_state(state["certificate"])
    estimator = BoundRegressor(**parameters)._adopt(
        model, certificate, parameters, state["named"], state["target"]
    )
    estimator.layout_ = state["layout"]
    return estimator
