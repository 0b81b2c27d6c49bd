"""All that a `BoundRegressor` does, apart from what it inherits from scikit-learn.

What trains or scores is imported where it is used, so that loading and predicting need no scikit-learn,
PyTorch or LightGBM.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from coverfit.frames.observed import Observed, as_values
from coverfit.frames.tables import table_for
from coverfit.model.any_share import bounds_at, needs_paths, promise_at, warn_of_small_groups
from coverfit.model.distribution import chances, means
from coverfit.model.explaining import Explanation, explain, importances, line_of
from coverfit.model.export import export_model
from coverfit.model.model import Model
from coverfit.promise.certificate import Certificate
from coverfit.promise.rows import Rows
from coverfit.storage.parameters import save_parameters
from coverfit.storage.records import Saved, from_record, to_record
from coverfit.storage.saving import Saving
from coverfit.tables.encoding import Encoder

if TYPE_CHECKING:
    from coverfit.evaluation.evaluation import Evaluation
    from coverfit.evaluation.verdict import Verdict


@dataclass(frozen=True, eq=False, repr=False)
class Answers:
    """What `predict`, `chance` and `expected` give for the rows of `X`."""

    model: Model
    X: Any
    rows: Rows

    def bounds(self, cover: Any = None, as_numbers: bool = False) -> np.ndarray:
        promise = promise_at(self.model, cover)
        bounds, notation = promise.as_asked(bounds_at(self.model, self.rows, promise)), promise.grid.notation
        warn_of_small_groups(self.model, self.rows, promise)
        return bounds if notation is None or as_numbers else notation.write(bounds)

    def chance(self, values: Any) -> np.ndarray:
        values = as_values(values, self.X, len(self.rows.bounds), self.model.promise.grid.notation)
        return chances(self.model, self.rows, values)

    def expected(self) -> np.ndarray:
        return means(self.model, self.rows)


class BoundModel(Saving):
    """See `BoundRegressor` for the parameters."""

    model_: Model
    certificate_: Certificate
    _layout: dict[str, Any] | None

    def __init__(
        self,
        cover: Any = None,
        *,
        fill_rate: float | None = None,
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
        self.fill_rate = fill_rate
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

    if TYPE_CHECKING:  # both subclasses have it

        def get_params(self, deep: bool = True) -> dict[str, Any]: ...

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
        settings = Settings.of(parameters, given.table.names)
        fit = fit_in_memory(
            settings,
            given,
            Observed.of_argument("calibration", calibration, given),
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

    def predict(self, X: Any, *, cover: Any = None, as_numbers: bool = False) -> np.ndarray:
        """Float64 bounds: `(n,)`, or `(n, 2)` for an interval, with a last axis over a list of shares.

        A dict of single values is one row. `cover` asks for another share or list of shares than the fitted
        one. Durations and sizes come in the labels' own form, or with `as_numbers` as seconds and bytes.
        """
        spans = needs_paths(model := self._fitted(), promise_at(model, cover))
        return self._answers(X, spans).bounds(cover, as_numbers)

    def chance(self, X: Any, values: Any) -> np.ndarray:
        """`(n,)`: the chance that each row's label is at most its value. One value serves all rows."""
        return self._answers(X).chance(values)

    def expected(self, X: Any) -> np.ndarray:
        """`(n,)`: each row's mean label. Durations and sizes come as seconds and bytes."""
        return self._answers(X).expected()

    def answers(self, X: Any) -> Answers:
        """Run the model once, for any number of `.bounds(cover)`, `.chance(values)` and `.expected()`."""
        return self._answers(X)

    def diagnose(self, X: Any) -> np.ndarray:
        """`(n,)`: why each row's bound got more room, in a word.

        It is "ordinary", "gap", "new subject", "later" or "unfamiliar".
        """
        model = self._fitted()
        return model.diagnosis(table_for(model, X))

    def tradeoff(self) -> Any:
        """A Polars frame of what each share costs on the counted rows: `cover`, `loss`, `mean_bound`, and
        for labels of 0 or more `fill_rate`.
        """
        return self._fitted().counted_scores().table()

    def recalibrate(self, X: Any, y: Any, sample_weight: Any = None, *, censored: Any = None) -> Self:
        """Count again, on labelled rows that the model has not learned from. Nothing is trained."""
        from coverfit.fitting.recalibration import recalibrated

        with self._lock:
            rows = self._observed(X, y, sample_weight, censored)
            self.model_, self.certificate_ = recalibrated(
                self.model_, self.certificate_, self._parameters["loss"], rows
            )
        return self

    def explain(self, X: Any) -> Explanation:
        """Each column's Shapley value for each row. With `.base` they add up to the unrounded bound."""
        model = self._fitted()
        return explain(model, table_for(model, X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Minus the loss once the bounds are moved to cover exactly the share of these rows.

        A search therefore cannot win by covering less.
        """
        from coverfit.outcomes.scoring import loss_at_equal_coverage

        observed = self._observed(X, y, sample_weight)
        return -loss_at_equal_coverage(self.model_, self._parameters["loss"], observed)

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None, *, censored: Any = None) -> Evaluation:
        """Coverage with its uncertainty, loss, groups, the weakest slices and the size of the misses."""
        from coverfit.outcomes.scoring import evaluation_of

        observed = self._observed(X, y, sample_weight, censored)
        return evaluation_of(self.model_, self.certificate_, self._parameters["loss"], observed)

    def check(self, X: Any, y: Any, sample_weight: Any = None, *, censored: Any = None) -> Verdict:
        """Whether fresh outcomes show the promise to be broken, allowing for chance."""
        return self.check_batches([(X, y, sample_weight, censored)])

    def check_batches(self, batches: Iterable[Any]) -> Verdict:
        """`check` for any number of `(X, y)` or `(X, y, sample_weight)`, which are read once."""
        from coverfit.outcomes.checking import verdict_on
        from coverfit.outcomes.updating import observed_batches

        model = self._fitted()
        return verdict_on(model, self.certificate_, observed_batches(model, batches))

    def update(self, X: Any, y: Any, sample_weight: Any = None, *, censored: Any = None) -> Self:
        """Move the offsets after new outcomes, without refitting. Needs `time`."""
        return self.update_batches([(X, y, sample_weight, censored)])

    def update_batches(self, batches: Iterable[Any]) -> Self:
        """One `update` from several `(X, y)` or `(X, y, sample_weight)`. A row that two share counts once."""
        from coverfit.outcomes.updating import updated

        with self._lock:
            self.model_ = updated(self._fitted(), batches)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, whole or not at all. It holds no training rows and no code."""
        predictor = self._fitted().predictor
        own = predictor.own.saved() if predictor.own is not None and predictor.graph.reads_own else None
        parameters = save_parameters(self._parameters)
        with self._lock:
            self._write(path, Saved(self.model_, self.certificate_, parameters, own, self.layout_))

    def export(self, path: str | os.PathLike[str], *, cover: Any = None) -> None:
        """Write an ONNX file that gives the same bounds without coverfit. `cover` is as for `predict`."""
        model = self._fitted()
        export_model(
            model, from_record(to_record(self.certificate_)), path, cover
        )  # no more than a file holds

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
        return self.model_.promise.bound_names

    @property
    def target_name_(self) -> str | None:
        return self.model_.roles.target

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
            encoder = self.encoder_.with_layout(layout)
            self.model_ = replace(self.model_, predictor=replace(self.model_.predictor, encoder=encoder))

    def _answers(self, X: Any, spans: bool = True) -> Answers:
        model = self._fitted()
        return Answers(model, X, model.asked(table_for(model, X), spans=spans))

    def _adopt(self, model: Model, certificate: Certificate, parameters: dict[str, Any]) -> Self:
        """Take on a finished fit. Later calls to `set_params` do not change what it promises."""
        self.model_, self.certificate_, self._parameters, self._layout = model, certificate, parameters, None
        self._files = {}
        self.n_features_in_ = len(model.columns)
        self.__dict__.pop("feature_names_in_", None)
        if model.roles.named:
            self.feature_names_in_ = np.array(model.columns, object)
        return self

    def _restore(self, saved: Saved, learner: Any) -> Self:
        assert isinstance(saved.model, Model)
        own, predictor = saved.own, saved.model.predictor
        if own is not None and own["kind"] == "sparse":
            predictor = replace(predictor, own=own["line"])
        elif own is not None and own["kind"] == "module":
            from coverfit.learners.own_module import OwnModule

            predictor = replace(predictor, own=OwnModule.restored(own, learner))
        elif own is not None:
            from coverfit.fitting.own_regressor import OwnRegressor

            predictor = replace(predictor, own=OwnRegressor.restored(own, learner, predictor.encoder))
        parameters = {name: getattr(self, name) for name in signature(type(self)).parameters}
        self._adopt(replace(saved.model, predictor=predictor), saved.certificate, parameters)
        self.layout_ = saved.layout
        return self

    def _fitted(self) -> Model:
        if not hasattr(self, "model_"):
            from sklearn.utils.validation import check_is_fitted

            check_is_fitted(self)
        return self.model_

    def _line(self) -> tuple[np.ndarray, np.ndarray]:
        model = self._fitted()
        if self._parameters["learner"] != "linear":
            raise AttributeError("coef_ and intercept_ exist only with learner='linear'. Use explain.")
        return line_of(model)

    def _observed(self, X: Any, y: Any, sample_weight: Any = None, censored: Any = None) -> Observed:
        model = self._fitted()
        return Observed.for_model(model, (X, y, sample_weight, censored)).with_weight()


class LoadedModel(BoundModel):
    """What `load` gives until scikit-learn is imported, which would double a service's start and memory.

    For what only scikit-learn has, it asks a `BoundRegressor` with the same state.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self._estimator().get_params(deep)

    def set_params(self, **parameters: Any) -> Self:
        vars(self).update(vars(self._estimator().set_params(**parameters)))
        return self

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") and not name.startswith(("__sklearn", "_repr")):  # a fitted attribute
            return object.__getattribute__(self, name)
        return getattr(self._estimator(), name)

    def __repr__(self) -> str:
        return repr(self._estimator())

    def _estimator(self) -> Any:
        estimator = import_module("coverfit.estimator").BoundRegressor()
        vars(estimator).update(vars(self))
        return estimator
