"""Is the model worth it? Its loss beside simple methods', and what each share costs."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from coverfit.errors import CoverfitError, InfeasibleError, TooFewRowsError
from coverfit.estimator import BoundRegressor
from coverfit.evaluation.coverage import STRETCHES, stretches
from coverfit.fitting.observed import Observed
from coverfit.fitting.progress import progress_bar
from coverfit.fitting.scoring import loss_of
from coverfit.fitting.settings import Settings
from coverfit.nn.losses import loss_name
from coverfit.promise.terms import is_listed, listed_shares
from coverfit.studies.baselines import fit_baselines, latest_or_random
from coverfit.studies.comparison import Comparison
from coverfit.studies.contest import OURS, Contest, contests
from coverfit.tables.encoding import time_values

USUAL_SHARES = (0.8, 0.9, 0.95, 0.99)
TEST_SHARE = 0.25
FEWEST_TEST_ROWS = 20


def compare(
    model: BoundRegressor,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    test: Any = None,
    shares: Any = USUAL_SHARES,
) -> Comparison:
    """Fit copies of `model` and three baselines, and compare their losses at equal coverage on unseen rows.

    The baselines are a constant, a LightGBM mean model with a shift, and a calibrated LightGBM quantile
    model. All keep the model's promise: its side, groups, time, rounding and limits.

    Args:
        model: The settings to try. It need not be fitted, and is not changed.
        X, y, sample_weight: As for `fit`. A quarter of the rows is kept for the test: the latest with
            `time`, and otherwise a random choice.
        test: `(X, y)` or `(X, y, sample_weight)` to test on, in place of that quarter.
        shares: The other shares to price. Each takes one more fit, and `()` asks for none.
    """
    settings = _checked_settings(model)
    others = _checked_shares(shares)
    given, unseen, kind = _split(Observed.of(X, y, sample_weight), test, settings)
    settings.promise.check_labels(float(unseen.labels.min()))
    blocks = _blocks(unseen, settings)
    try:
        found = _contests(clone(model), given, unseen, blocks)
    except TooFewRowsError as error:
        kept = "" if test is not None else f" (The comparison keeps {len(unseen):,} more rows for its test.)"
        raise TooFewRowsError(f"{error}{kept}") from None
    skipped = {}
    for share in sorted(set(others) - set(settings.promise.shares)):
        try:
            found += _contests(clone(model).set_params(cover=share), given, unseen, blocks)
        except TooFewRowsError:
            skipped[share] = "It needs more rows."
        except InfeasibleError as error:
            skipped[share] = str(error)
    name = getattr(y, "name", None)
    return Comparison(
        promise=settings.promise,
        target=name if isinstance(name, str) and name else None,
        loss_name=loss_name(settings.loss, settings.promise.side),
        fitted_rows=len(given),
        test_rows=len(unseen),
        test_kind=kind,
        contests={contest.share: contest for contest in sorted(found, key=lambda contest: contest.share)},
        skipped=skipped,
    )


def _contests(model: BoundRegressor, given: Observed, unseen: Observed, blocks: np.ndarray) -> list[Contest]:
    ours = model.fit(given.table.native, given.labels, given.weights).model_
    with progress_bar(model.verbose) as progress:
        baselines = fit_baselines(ours, Settings.of(model.get_params(deep=False)), given, progress)
    return contests({OURS: ours} | baselines, loss_of(ours, model.loss, unseen.labels), unseen, blocks)


def _checked_settings(model: Any) -> Settings:
    if not isinstance(model, BoundRegressor):
        raise CoverfitError(
            f"compare takes a BoundRegressor first, as in compare(BoundRegressor(0.9), X, y); "
            f"got {type(model).__name__}."
        )
    settings = Settings.of(model.get_params(deep=False))
    if settings.promise.holds_on == "training":
        raise CoverfitError(
            "A comparison is made on unseen rows, of which a training count promises nothing. "
            "Use holds_on='new' with a share."
        )
    if isinstance(settings.learner, FrozenEstimator):
        raise CoverfitError(
            "A frozen regressor may have seen the test rows, which the baselines have not. "
            "Pass the regressor itself as learner, so that a copy is fitted on the same rows."
        )
    return settings


def _checked_shares(shares: Any) -> list[float]:
    given = list(shares) if is_listed(shares) else [] if shares is None else [shares]
    try:
        return listed_shares(given) if given else []
    except CoverfitError as error:
        raise CoverfitError(str(error).replace("cover must", "The shares to price must")) from None


def _split(given: Observed, test: Any, settings: Settings) -> tuple[Observed, Observed, str]:
    """The rows to fit, the rows to test on, and how those were chosen."""
    if test is None:
        times = None if settings.time is None else time_values(given.table.frame, settings.time)
        tests = latest_or_random(len(given), TEST_SHARE, times, settings.seed)
        kind = "chosen at random" if times is None else f"the latest by {settings.time}"
        given, unseen = given[np.flatnonzero(~tests)], given[np.flatnonzero(tests)]
    elif isinstance(test, tuple | list) and len(test) in (2, 3):
        weights = test[2] if len(test) == 3 else None
        unseen, kind = Observed.of(test[0], test[1], weights, given.table.frame.columns), "given for the test"
    else:
        raise CoverfitError("test must be (X, y), or (X, y, sample_weight).")
    if len(unseen) < FEWEST_TEST_ROWS:
        raise TooFewRowsError(
            f"A comparison needs at least {FEWEST_TEST_ROWS} test rows, and has {len(unseen)}"
            f"{', a quarter of those given' * (test is None)}. Give more rows."
        )
    return given, unseen, kind


def _blocks(unseen: Observed, settings: Settings) -> np.ndarray:
    if settings.time is not None:
        ranks = np.unique(time_values(unseen.table.frame, settings.time), return_inverse=True)[1]
        codes = np.unique(stretches(ranks, np.zeros_like(ranks)), return_inverse=True)[1]
        if codes.any():
            return codes
    return np.random.default_rng(settings.seed).permutation(len(unseen)) % STRETCHES
