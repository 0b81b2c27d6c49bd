"""The scikit-learn face of coverfit.

What trains or scores is imported where it is used, so that loading and predicting need no PyTorch or
LightGBM.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from coverfit.fitting.parameters import load_parameters, save_parameters
from coverfit.frames.observed import Observed
from coverfit.frames.tables import as_table
from coverfit.model.encoding import Encoder
from coverfit.model.explaining import Explanation, explain, importances, line_of
from coverfit.model.export import export_model
from coverfit.model.file import Origin, Saved
from coverfit.model.model import Model
from coverfit.model.sparse import SparseLine
from coverfit.promise.certificate import Certificate
from coverfit.records import from_plain

if TYPE_CHECKING:
    from coverfit.evaluation.evaluation import Evaluation
    from coverfit.evaluation.verdict import Verdict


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
        cluster: Columns that name each row's subject. The promise is then about the rows of new subjects.
        row_id: The column that identifies an outcome for `update`. Neither it nor `cluster` is a feature.
        calibration_size: The share or number of rows kept out of fitting, or "cross" to fit and count every
            row by folds. "auto" is "cross" for small tables, and otherwise about 20%.
        round_to: Bounds are multiples of this, or values from this list, and are counted after rounding.
            With labels that are durations or sizes, it and `limits` take those: "15min", "1Gi".
        limits: `(low, high)` for the bounds, or None. "auto" keeps forecasts from 0 up if the labels are.
        monotone: Columns along which the bound never falls (1) or never rises (-1), as in `{"km": 1}`.
        learner: "auto", "network", "trees", "linear", a `torch.nn.Module`, or a scikit-learn-style regressor.
        solver: "auto", "implicit", or "alternating", the paper's scheme.
        device: Where networks train. "auto" takes a GPU for large data.
        random_state: The same seed gives the same model.
        verbose: Whether to show a progress bar. "auto" does on a terminal and in a notebook.

    Attributes:
        certificate_: The promise, with the rows, required and covered, overall and by group.
        bound_names_: Column names for `predict(X).reshape(len(X), -1)`.
        feature_importances_: Each column's share of the contributions that `explain` gives.
        coef_, intercept_: With `learner="linear"`, the line in the columns' own units.
        outcomes_: How many outcomes `update` has counted.
        regressor_: With a regressor as `learner`, the fitted one. `load` needs it.
    """

    model_: Model
    certificate_: Certificate
    _layout: dict[str, Any] | None
    _origin: Origin | None  # the file that it was loaded from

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
        cluster: Any = None,
        row_id: Any = None,
        calibration_size: Any = "auto",
        round_to: Any = None,
        limits: Any = "auto",
        monotone: Any = None,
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
        self.cluster = cluster
        self.row_id = row_id
        self.calibration_size = calibration_size
        self.round_to = round_to
        self.limits = limits
        self.monotone = monotone
        self.learner = learner
        self.solver = solver
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, calibration: Any = None, *, censored: Any = None
    ) -> Self:
        """Fit, calibrate and recount. A fit that fails leaves the estimator as it was.

        `calibration=(X, y)`, or `(X, y, sample_weight)`, supplies the calibration rows. `censored` is true
        where the real label is at least the given one; for calibration rows it is a fourth item.
        """
        from coverfit.fitting.pipeline import fit_in_memory
        from coverfit.fitting.settings import Settings

        parameters, given = self.get_params(deep=False), Observed.of(X, y, sample_weight, censored=censored)
        settings = replace(Settings.of(parameters, given.table.names), cuts_declared=censored is not None)
        fit = fit_in_memory(
            settings,
            given,
            Observed.of_argument("calibration", calibration, given.table.names, notation=given.notation),
        )
        return self._adopt(fit.model, fit.certificate, parameters)

    def fit_batches(
        self,
        read: Callable[[int, int], Iterable[Any]],
        rows: int,
        calibration: Any = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 60,
    ) -> Self:
        """`fit` for rows that memory cannot hold, in one process or under `torchrun`.

        `read(start, stop)` yields those of the `rows` as `(X, y)` or `(X, y, sample_weight)`, the same on
        every call. Progress goes to the file `checkpoint` every so many seconds, and the same call resumes
        it.
        """
        from coverfit.fitting.settings import Settings
        from coverfit.fitting.streaming.checkpoint import Checkpoint
        from coverfit.fitting.streaming.streamed import fit_streamed

        parameters, held_out = self.get_params(deep=False), Observed.of_argument("calibration", calibration)
        saving = Checkpoint(None if checkpoint is None else Path(checkpoint), checkpoint_every)
        fit = fit_streamed(Settings.of(parameters), read, rows, held_out, saving)
        return self._adopt(fit.model, fit.certificate, parameters)

    def predict(self, X: Any, *, as_numbers: bool = False) -> np.ndarray:
        """Float64 bounds: `(n,)`, or `(n, 2)` for an interval, with a last axis over a list of shares.

        A dict of single values is one row. Durations and sizes come in the labels' own form, or with
        `as_numbers` as seconds and bytes.
        """
        model = self._fitted()
        return model.predict(as_table(X, model.columns, model.unread), as_numbers)

    def explain(self, X: Any) -> Explanation:
        """Each column's Shapley value for each row. With `.base` they add up to the unrounded bound."""
        model = self._fitted()
        return explain(model, as_table(X, model.columns, model.unread))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Minus the loss once the bounds are moved to cover exactly the share of these rows.

        A search therefore cannot win by covering less.
        """
        from coverfit.fitting.scoring import loss_at_equal_coverage

        observed = self._observed(X, y, sample_weight)
        return -loss_at_equal_coverage(self.model_, self._parameters["loss"], observed)

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None, *, censored: Any = None) -> Evaluation:
        """Coverage with its uncertainty, loss, groups, the weakest slices and the size of the misses."""
        from coverfit.fitting.scoring import evaluation_of

        observed = self._observed(X, y, sample_weight, censored)
        return evaluation_of(self.model_, self.certificate_, self._parameters["loss"], observed)

    def check(self, X: Any, y: Any, sample_weight: Any = None, *, censored: Any = None) -> Verdict:
        """Whether fresh outcomes show the promise to be broken, allowing for chance."""
        return self.check_batches([(X, y, sample_weight, censored)])

    def check_batches(self, batches: Iterable[Any]) -> Verdict:
        """`check` for any number of `(X, y)` or `(X, y, sample_weight)`, which are read once."""
        from coverfit.fitting.outcomes import verdict_on

        return verdict_on(self._fitted(), self.certificate_, batches)

    def update(self, X: Any, y: Any, sample_weight: Any = None, *, censored: Any = None) -> Self:
        """Move the offsets after new outcomes, without refitting. Needs `time`."""
        return self.update_batches([(X, y, sample_weight, censored)])

    def update_batches(self, batches: Iterable[Any]) -> Self:
        """One `update` from several `(X, y)` or `(X, y, sample_weight)`. A row that two share counts once."""
        from coverfit.fitting.outcomes import updated

        self.model_ = updated(self._fitted(), batches)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, whole or not at all. It holds no training rows and no code."""
        predictor = self._fitted().predictor
        own = predictor.own.saved() if predictor.own is not None and predictor.graph.reads_own else None
        saved = Saved(self.model_, self.certificate_, save_parameters(self._parameters), own, self.layout_)
        saved.write(path, self._origin if self.model_.history is not None else None)
        if self._origin is not None and self._origin.path == os.path.realpath(path):
            self._origin = Origin.of(path)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file that gives the same bounds without coverfit."""
        export_model(self._fitted(), self.certificate_, path)

    @property
    def encoder_(self) -> Encoder:
        return self.model_.encoder

    @property
    def regressor_(self) -> Any:
        if not hasattr(self.model_.predictor.own, "regressor"):
            raise AttributeError("regressor_ exists only when learner is your own regressor.")
        return cast(Any, self.model_.predictor.own).regressor

    @property
    def feature_importances_(self) -> np.ndarray:
        return importances(self._fitted())

    @property
    def coef_(self) -> np.ndarray:
        return self._line()[0]

    @property
    def intercept_(self) -> np.ndarray:
        return self._line()[1]

    @property
    def bound_names_(self) -> list[str]:
        return self.model_.bound_names

    @property
    def target_name_(self) -> str | None:
        return self.model_.target

    @property
    def outcomes_(self) -> int:
        return self.model_.outcomes

    @property
    def layout_(self) -> dict[str, Any] | None:
        """How the command line read the training file."""
        return self._layout

    @layout_.setter
    def layout_(self, layout: dict[str, Any] | None) -> None:
        self._layout = layout
        if layout is not None:
            encoder = self.encoder_.with_offsets(
                {name: each.get("offset") for name, each in layout["columns"].items()}
            )
            self.model_ = replace(self.model_, predictor=replace(self.model_.predictor, encoder=encoder))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """In a notebook, a fitted model shows its certificate above scikit-learn's diagram."""
        from coverfit.evaluation.notebook import certificate_html

        bundle = super()._repr_mimebundle_(**options)
        if hasattr(self, "certificate_"):
            bundle["text/html"] = certificate_html(self.certificate_) + bundle.get("text/html", "")
        return bundle

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        tags.regressor_tags.poor_score = True  # `score` is minus a loss, not R squared
        return tags

    def _adopt(self, model: Model, certificate: Certificate, parameters: dict[str, Any]) -> Self:
        """Take on a finished fit. Later calls to `set_params` do not change what it promises."""
        self.model_, self.certificate_, self._parameters, self._layout = model, certificate, parameters, None
        self._origin = None
        self.n_features_in_ = len(model.columns)
        self.__dict__.pop("feature_names_in_", None)
        if model.named:
            self.feature_names_in_ = np.array(model.columns, object)
        return self

    def _fitted(self) -> Model:
        if not hasattr(self, "model_"):
            check_is_fitted(self)
        return self.model_

    def _line(self) -> tuple[np.ndarray, np.ndarray]:
        model = self._fitted()
        if self._parameters["learner"] != "linear":
            raise AttributeError("coef_ and intercept_ exist only with learner='linear'. Use explain.")
        return line_of(model)

    def _observed(self, X: Any, y: Any, sample_weight: Any = None, censored: Any = None) -> Observed:
        model = self._fitted()
        return Observed.of(
            X, y, sample_weight, model.columns, censored, model.unread, notation=model.promise.notation
        )


def restored(saved: Saved, origin: Origin, learner: Any = None, loss: Any = None) -> BoundRegressor:
    parameters, predictor = load_parameters(saved.parameters, learner, loss), saved.model.predictor
    if saved.own is not None and saved.own["kind"] == "sparse":
        predictor = replace(predictor, own=from_plain(saved.own["line"], SparseLine))
    elif saved.own is not None and saved.own["kind"] == "module":
        from coverfit.learners.own_module import OwnModule

        predictor = replace(predictor, own=OwnModule.restored(saved.own, learner))
    elif saved.own is not None:
        from coverfit.fitting.own_regressor import OwnRegressor

        predictor = replace(predictor, own=OwnRegressor.restored(saved.own, learner, predictor.encoder))
    estimator = BoundRegressor(**parameters)._adopt(
        replace(saved.model, predictor=predictor), saved.certificate, parameters
    )
    estimator.layout_, estimator._origin = saved.layout, origin
    return estimator
