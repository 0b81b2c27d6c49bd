"""The scikit-learn face of coverfit."""

from __future__ import annotations

from abc import ABC
from typing import Any

from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags

from coverfit.bound_model import BoundModel, LoadedModel


class BoundRegressor(BoundModel, RegressorMixin, BaseEstimator, ABC):
    """A bound or interval that covers a stated share of rows at the least loss.

    An upper bound covers a row when `prediction >= label`, a lower one when `prediction <= label`.

    Args:
        cover: The share, strictly between 0 and 1; None means 0.9. A list gives bounds that never cross.
        fill_rate: In place of `cover`: the share of the labels' sum that stock at the bound meets.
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


BoundRegressor.register(LoadedModel)  # so that `isinstance` holds for whatever `load` gives
