"""The estimator's parameters, checked. Everything without a meaning is refused here, before any training."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_random_state

from coverfit.errors import CoverfitError, check_choice
from coverfit.fitting.monotone import monotone_of
from coverfit.graphs.graph import Formula
from coverfit.learners.choose import LEARNERS, SOLVERS
from coverfit.learners.task import Sample, Task
from coverfit.nn.losses import loss_name
from coverfit.promise.promise import Promise, is_listed, listed_shares
from coverfit.tables.encoding import as_times
from coverfit.tables.hashing import name_marks
from coverfit.tables.table import Table, require_columns
from coverfit.units.notation import Notation
from coverfit.wording import counted, setting

_SALT = int.from_bytes(b"coverfit")
GPU_ROWS = 50_000  # below this, a step is too small to gain from a GPU


@dataclass(frozen=True)
class Settings:
    promise: Promise
    listed_shares: tuple[float, ...] | None  # in the user's order, when `cover` is a list
    automatic_limits: bool
    values: tuple[Any, Any]  # `round_to` and `limits` as given, since the labels decide what "1G" means
    loss: Any
    time: str | None
    calibration_size: Any
    monotone: dict[str, int]
    learner: Any
    solver: str
    verbose: Any
    device: Any
    seed: int
    cluster: tuple[str, ...] = ()
    row_id: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()  # columns that fitting found to be of no use for new rows
    extrapolates: bool = True  # as for `Task`
    baseline: Callable[[Sample, Task], Formula] | None = None  # takes the learner's place in a comparison

    @classmethod
    def of(cls, parameters: dict[str, Any], columns: Sequence[str] = ()) -> Settings:
        """`columns` are those of the table, for `by` and `time` given as numbers."""
        automatic_limits = _is(parameters["limits"], "auto")
        promise = Promise.of(
            **{
                name: parameters[name]
                for name in ("cover", "count", "side", "holds_on", "confidence", "round_to")
            },
            by=_column_names("by", parameters["by"], columns),
            limits=None if automatic_limits else parameters["limits"],
            logarithmic=_is(parameters["loss"], "relative"),
        )
        loss_name(parameters["loss"], promise.side)
        times = _column_names("time", parameters["time"], columns)
        if len(times) > 1:
            raise CoverfitError(f"time must be one column; got {parameters['time']!r}.")
        if not isinstance(parameters["verbose"], Integral | np.bool_) and not _is(
            parameters["verbose"], "auto"
        ):
            raise CoverfitError(f"verbose must be 'auto', True or False; got {parameters['verbose']!r}.")
        settings = cls(
            promise=promise,
            listed_shares=tuple(listed_shares(parameters["cover"]))
            if is_listed(parameters["cover"])
            else None,
            automatic_limits=automatic_limits,
            values=(parameters["round_to"], None if automatic_limits else parameters["limits"]),
            loss=parameters["loss"],
            time=times[0] if times else None,
            calibration_size=parameters["calibration_size"],
            monotone=monotone_of(parameters, columns, [*promise.by, *times]),
            learner=parameters["learner"],
            solver=parameters["solver"],
            verbose=parameters["verbose"],
            device=_device(parameters["device"]),
            seed=_seed(parameters["random_state"]),
            cluster=_column_names("cluster", parameters["cluster"], columns),
            row_id=_column_names("row_id", parameters["row_id"], columns),
        )
        settings._check_learner()
        settings._check_calibration_size()
        settings._check_roles()
        return settings

    @property
    def builds_on_regressor(self) -> bool:
        return not isinstance(self.learner, str | torch.nn.Module)

    def features(self, table: Table) -> Table:
        """The table without the columns that only name rows or subjects."""
        unread = {*self.cluster, *self.row_id, *self.ignored} - {*self.promise.by, self.time}
        return table.without(unread)

    def subjects(self, table: Table) -> np.ndarray | None:
        """Marks that are equal for the rows of one `cluster`."""
        require_columns(table.names, self.cluster)
        for name in self.cluster:
            if (missing := table.column(name).missing).any():
                raise CoverfitError(
                    f"The {setting('cluster')} column {name!r} is missing in "
                    f"{counted(int(missing.sum()), 'row')}, which could "
                    "belong to any subject. Fill it in, with a name of its own for each unknown subject."
                )
        return name_marks(table, self.cluster) if self.cluster else None

    def times(self, table: Table) -> np.ndarray | None:
        """Values that sort as the rows' times do."""
        return None if self.time is None else as_times(table.column(self.time)).values

    def check_rows_given(self, *, weights: bool, calibration: bool) -> None:
        """Refuse what does not go with `fit`'s own arguments."""
        forecasts = self.promise.holds_on == "new"
        if calibration and not forecasts:
            raise CoverfitError(
                f"{setting('holds_on', 'training')} counts the fitted rows, so it takes no calibration rows."
            )
        if calibration and not _is(self.calibration_size, "auto"):
            raise CoverfitError(
                f"{setting('calibration')} gives the calibration rows, so leave "
                f"{setting('calibration_size')} out."
            )
        parts = self.learner.get_params().values() if isinstance(self.learner, BaseEstimator) else ()
        if (
            forecasts
            and not calibration
            and any(isinstance(each, FrozenEstimator) for each in (self.learner, *parts))
        ):
            raise CoverfitError(
                "A frozen regressor needs fit(X, y, calibration=(X_unseen, y_unseen)), with rows that it was "
                "not trained on: only you know which those are."
            )
        if weights and self.solver == "alternating":
            raise CoverfitError(
                f"{setting('solver', 'alternating')} counts rows and takes no weights. Use "
                f"{setting('solver', 'implicit')}."
            )

    def for_labels(self, notation: Notation | None) -> Settings:
        return replace(self, promise=self.promise.for_labels(notation, *self.values))

    def promise_for(self, lowest_label: float, *, weighted: bool) -> Promise:
        """The promise with what the rows add to it: the automatic limits, and whether it is about weight."""
        from_zero = self.automatic_limits and self.promise.holds_on == "new" and lowest_label >= 0
        return replace(
            self.promise, limits=(0.0, math.inf) if from_zero else self.promise.limits, weighted=weighted
        )

    def device_for(self, rows: int) -> torch.device:
        if self.device is not None:
            return self.device
        return torch.device("cuda" if rows >= GPU_ROWS and torch.cuda.is_available() else "cpu")

    def _check_roles(self) -> None:
        if both := [name for name in self.cluster if name in self.promise.by]:
            raise CoverfitError(
                f"{both[0]!r} is given to {setting('cluster')} and to {setting('by')}, but a new subject has "
                "no rows to keep a promise of its own. Take it out of one of them."
            )
        if self.cluster and self.promise.holds_on == "training":
            raise CoverfitError(
                f"{setting('cluster')} makes a promise about new subjects, so it needs "
                f"{setting('holds_on', 'new')}."
            )
        if self.row_id and self.time is None:
            raise CoverfitError(
                f"{setting('row_id')} identifies the outcomes of updates, which need {setting('time')}. "
                "Give both."
            )

    def _check_learner(self) -> None:
        learner = self.learner
        is_regressor = (
            hasattr(learner, "fit") and hasattr(learner, "predict") and not isinstance(learner, type)
        )
        if not (
            isinstance(learner, torch.nn.Module)
            or is_regressor
            or any(_is(learner, name) for name in LEARNERS)
        ):
            raise CoverfitError(
                f"{setting('learner')} must be one of {', '.join(map(repr, LEARNERS))}, a torch.nn.Module, "
                f"or a regressor with fit and predict; got {learner!r}."
            )
        check_choice("solver", self.solver, SOLVERS)
        if self.solver == "alternating" and (self.builds_on_regressor or _is(learner, "trees")):
            raise CoverfitError(
                f"{setting('solver', 'alternating')} needs a network or linear learner. Use "
                f"{setting('solver', 'auto')}."
            )
        if self.solver == "alternating" and self.promise.shape != (1, 1):
            raise CoverfitError(
                f"{setting('solver', 'alternating')} fits one bound. For an interval or several shares, use "
                f"{setting('solver', 'auto')}."
            )

    def _check_calibration_size(self) -> None:
        size = self.calibration_size
        if _is(size, "auto"):
            return
        if _is(size, "cross") and (self.time is not None or self.promise.confidence is not None):
            raise CoverfitError(
                f"{setting('calibration_size', 'cross')} counts rows that other fits have learned from, so "
                f"it goes with neither {setting('time')} nor {setting('confidence')}. Leave it out."
            )
        whole = isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 1
        if not whole and not _is(size, "cross") and not (isinstance(size, Real) and 0 < float(size) < 1):
            raise CoverfitError(
                f"{setting('calibration_size')} must be 'auto', 'cross', a share below 1, or a number of "
                f"rows; got {size!r}."
            )
        if self.promise.holds_on == "training":
            raise CoverfitError(
                f"{setting('holds_on', 'training')} counts every row, so leave "
                f"{setting('calibration_size')} out."
            )


def _is(value: Any, word: str) -> bool:
    return isinstance(value, str) and value == word


def _column_names(parameter: str, value: Any, columns: Sequence[str]) -> tuple[str, ...]:
    """Columns by name, or by position when the table has no names."""
    names = [] if value is None else list(value) if is_listed(value) else [value]
    if (
        any(isinstance(name, bool) or not isinstance(name, str | Integral) for name in names)
        or len(names) > 100
    ):
        raise CoverfitError(f"{parameter} must name columns of X; got {value!r:.200}.")
    if len(set(names)) < len(names):
        raise CoverfitError(f"{parameter} must name columns of X, each once; got {value!r:.200}.")
    return tuple(str(name) if isinstance(name, str) or str(name) in columns else f"x{name}" for name in names)


def _device(device: Any) -> torch.device | None:
    if _is(device, "auto"):
        return None
    try:
        return torch.zeros(1, dtype=torch.float64, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise CoverfitError(
            f"{setting('device')} {device!r} cannot be used: {reason}. Use 'auto' or 'cpu'."
        ) from error


def _seed(random_state: Any) -> int:
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        # Users make and shuffle their rows with small seeds too. The same stream here would undo the shuffle.
        return int(np.random.SeedSequence([int(random_state), _SALT]).generate_state(1)[0]) % 2**30
    if random_state is not None and not isinstance(random_state, np.random.RandomState):
        raise CoverfitError(f"{setting('random_state')} must be a whole number from 0; got {random_state!r}.")
    return int(check_random_state(random_state).randint(2**30))
