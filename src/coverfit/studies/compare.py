"""Is the model worth it? Its loss beside simple methods' on unseen rows, and what each share costs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special
from sklearn.frozen import FrozenEstimator

from coverfit.errors import CoverfitError, InfeasibleError, TooFewRowsError
from coverfit.estimator import BoundRegressor
from coverfit.evaluation.coverage import RISK, STRETCHES, stretches
from coverfit.evaluation.measuring import room_of
from coverfit.fitting.examination import copies_among
from coverfit.fitting.pipeline import fit_in_memory
from coverfit.fitting.settings import Settings
from coverfit.frames.observed import Observed
from coverfit.learners.folds import shuffled_places
from coverfit.model.model import Model
from coverfit.nn.losses import Loss, loss_name
from coverfit.outcomes.scoring import at_equal_coverage, loss_of
from coverfit.promise.arguments import is_listed
from coverfit.promise.bounds import covers
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.promise import listed_shares
from coverfit.studies.baselines import BASELINES, latest_or_random
from coverfit.studies.comparison import OURS, Comparison, Contest, Score
from coverfit.wording import setting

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
    censored: Any = None,
) -> Comparison:
    """Fit copies of `model` and three baselines, and compare their losses at equal coverage on unseen rows.

    The baselines are a constant, a LightGBM mean model with a shift, and a calibrated LightGBM quantile
    model. All keep the model's promise: its side, groups, time, rounding and limits.

    Args:
        model: The settings to try. It need not be fitted, and is not changed.
        X, y, sample_weight, censored: As for `fit`. A quarter of the rows is kept for the test: the latest
            with `time`, and otherwise a random choice.
        test: `(X, y)` or `(X, y, sample_weight)` to test on, in place of that quarter.
        shares: The other shares to price. Each takes one more fit, and `()` asks for none.
    """
    given = Observed.of(X, y, sample_weight, censored=censored)
    settings = _checked_settings(model, given)
    others = _checked_shares(shares)
    given, unseen, kind = _split(given, test, settings)
    settings.promise.check_labels(float(unseen.labels.min()))
    blocks = _blocks(unseen, settings)
    try:
        found = _fit_and_contest(settings, given, unseen, blocks)
    except TooFewRowsError as error:
        kept = "" if test is not None else f" (The comparison keeps {len(unseen):,} more rows for its test.)"
        raise TooFewRowsError(f"{error}{kept}") from None
    skipped = {}
    for share in sorted(set(others) - set(settings.promise.shares)):
        try:
            other = replace(settings, promise=replace(settings.promise, shares=(share,), listed=None))
            found += _fit_and_contest(other, given, unseen, blocks)
        except TooFewRowsError:
            skipped[share] = "It needs more rows."
        except InfeasibleError as error:
            skipped[share] = str(error)
    return Comparison(
        promise=settings.promise,
        target=given.target,
        loss_name=loss_name(settings.learning.loss, settings.promise.side),
        fitted_rows=len(given),
        test_rows=len(unseen),
        test_kind=kind,
        contests={contest.share: contest for contest in sorted(found, key=lambda contest: contest.share)},
        skipped=skipped,
    )


def _fit_and_contest(
    settings: Settings, given: Observed, unseen: Observed, blocks: np.ndarray
) -> list[Contest]:
    models = {
        name: fit_in_memory(settings.with_learning(baseline=baseline), given).model
        for name, baseline in {OURS: None, **BASELINES}.items()
    }
    if unseen.cut_labels:
        # The plainest model completes the labels, so that they favour neither of the two best.
        rows = unseen.rows(models["shifted mean"].bounds(unseen.table), models[OURS].groups)
        labels = with_whole_labels(settings.promise, rows, raw=False)[0].labels
        unseen = replace(unseen, labels=labels, censored=None)
    return contests(models, loss_of(models[OURS], settings.learning.loss, unseen.labels), unseen, blocks)


def _subjects(rows: Observed, settings: Settings) -> np.ndarray | None:
    """The user's clusters, or else any copies."""
    if settings.cluster or settings.time is not None:
        return settings.subjects(rows.table)
    copies = copies_among(replace(rows, table=settings.features(rows.table)), settings.seed)
    return None if copies is None else copies.codes


def _checked_settings(model: Any, given: Observed) -> Settings:
    if not isinstance(model, BoundRegressor):
        raise CoverfitError(
            f"compare takes a BoundRegressor first, as in compare(BoundRegressor(0.9), X, y); "
            f"got {type(model).__name__}."
        )
    settings = Settings.of(model.get_params(deep=False), given.table.names).for_labels(given.notation)
    if settings.promise.holds_on == "training":
        raise CoverfitError(
            "A comparison is made on unseen rows, of which a training count promises nothing. "
            f"Use {setting('holds_on', 'new')} with a share."
        )
    if settings.promise.fill_rate:
        raise CoverfitError(
            f"A comparison holds methods to equal shares of rows, so it takes no {setting('fill_rate')}. Fit "
            "the model, whose tradeoff gives the share of rows for that fill rate, and compare with that "
            f"{setting('cover')}."
        )
    if isinstance(settings.learning.learner, FrozenEstimator):
        raise CoverfitError(
            "A frozen regressor may have seen the test rows, which the baselines have not. "
            "Pass the regressor itself as learner, so that a copy is fitted on the same rows."
        )
    return settings


def _checked_shares(shares: Any) -> list[float]:
    given = list(shares) if is_listed(shares) else [] if shares is None else [shares]
    return listed_shares(given, name="The shares to price") if given else []


def _split(given: Observed, test: Any, settings: Settings) -> tuple[Observed, Observed, str]:
    """The rows to fit, the rows to test on, and how those were chosen."""
    unseen = Observed.of_argument("test", test, given)
    kind = "given for the test"
    if unseen is None:
        times = settings.times(given.table)
        subjects = _subjects(given, settings)
        tests = latest_or_random(len(given), TEST_SHARE, times, settings.seed, subjects)
        kind = "chosen at random" if times is None else f"the latest by {settings.time}"
        kind = kind if subjects is None else "chosen at random, with subjects and copies kept whole"
        given, unseen = given[np.flatnonzero(~tests)], given[np.flatnonzero(tests)]
    if len(unseen) < FEWEST_TEST_ROWS:
        raise TooFewRowsError(
            f"A comparison needs at least {FEWEST_TEST_ROWS} test rows, and has {len(unseen)}"
            f"{', a quarter of those given' if test is None else ''}. Give more rows."
        )
    return given, unseen, kind


def _blocks(unseen: Observed, settings: Settings) -> np.ndarray:
    if (subjects := _subjects(unseen, settings)) is not None and np.ptp(subjects):
        return shuffled_places(subjects, np.random.default_rng(settings.seed)) % STRETCHES
    if (times := settings.times(unseen.table)) is not None:
        ranks = np.unique(times, return_inverse=True)[1]
        codes = np.unique(stretches(ranks, np.zeros_like(ranks)), return_inverse=True)[1]
        if codes.any():
            return codes
    return np.random.default_rng(settings.seed).permutation(len(unseen)) % STRETCHES


def contests(models: Mapping[str, Model], loss: Loss, test: Observed, blocks: np.ndarray) -> list[Contest]:
    """One for each share. `blocks` codes the rows from 0; rows that may err together share a block.

    The range of a gap comes from leaving out each block in turn and shifting anew (the jackknife), so it
    allows for the shift, for neighbours in time, and for a loss that is not a mean over rows.
    """
    trials = {name: _Trial.of(model, loss, test) for name, model in models.items()}
    count = int(blocks.max()) + 1
    without = {
        name: np.array([trial.among(np.flatnonzero(blocks != block)).losses() for block in range(count)])
        for name, trial in trials.items()
    }
    ours = trials[OURS].losses()
    scores = {
        name: trial.scores(name, _gaps(trial.losses(), ours, without[name], without[OURS]))
        for name, trial in trials.items()
    }
    return [
        Contest(share, {name: found[position] for name, found in scores.items()})
        for position, share in enumerate(models[OURS].shares)
    ]


def _gaps(theirs: np.ndarray, ours: np.ndarray, their_parts: np.ndarray, our_parts: np.ndarray) -> np.ndarray:
    """The gap and its range `(3, shares)`. The parts are the losses without each block."""
    freedom = len(our_parts) - 1
    reach = special.stdtrit(freedom, 1 - RISK / 2) * np.sqrt(freedom) * np.array([[0], [-1], [1]])
    # Two methods with the same bounds still differ by the margin that an offset leaves for rounding.
    noise = 1e-6 * np.sign(reach)
    if min(their_parts.min(), our_parts.min()) <= 0:
        return theirs - ours + reach * (their_parts - our_parts).std(0) + noise * np.abs(ours)
    # A large loss also varies a lot, which would hide even a threefold gap. Ratios are free of that.
    return theirs * np.exp(reach * np.log(their_parts / our_parts).std(0) + noise) - ours


@dataclass(frozen=True)
class _Trial:
    model: Model
    loss: Loss
    test: Observed
    raw: np.ndarray  # with each group's offset

    @classmethod
    def of(cls, model: Model, loss: Loss, test: Observed) -> _Trial:
        return cls(model, loss, test, model.unfinished(test.table))

    def among(self, rows: np.ndarray) -> _Trial:
        return replace(self, test=self.test[rows], raw=self.raw[rows])

    def shifted(self) -> np.ndarray:
        bounds = at_equal_coverage(self.model.promise, self.model.shares, self.raw, self.test)
        # Where bounds sit on the labels, as on mostly zero ones, rounding noise must not pick the winner.
        labels = self.test.labels[:, None, None]
        noise = 1e-9 * (labels if self.model.promise.link.is_log else self.model.label_spread)
        return np.where(np.abs(bounds - labels) <= noise, labels, bounds)

    def losses(self) -> np.ndarray:
        return self._mean(self.loss.on_arrays(self.shifted(), self.test.labels))

    def scores(self, method: str, gaps: np.ndarray) -> list[Score]:
        promise, labels, shifted = self.model.promise, self.test.labels, self.shifted()
        coverage = self._mean(covers(promise, self.model.bounds(self.test.table), labels))
        covered, losses = covers(promise, shifted, labels), self.losses()
        weights = np.ones(len(labels)) if self.test.weights is None else self.test.weights
        return [
            Score(
                method=method,
                loss=float(losses[share]),
                room=room_of(promise, shifted[:, :, share], labels, covered[:, share], weights) or 0.0,
                coverage=float(coverage[share]),
                shifted_coverage=float(self._mean(covered[:, share])),
                gap=gap,
                gap_low=low,
                gap_high=high,
            )
            for share, (gap, low, high) in enumerate(gaps.T.tolist())
        ]

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=self.test.weights)
