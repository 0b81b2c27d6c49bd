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
from coverfit.promise.arguments import as_list, is_count, is_word
from coverfit.promise.grid import Grid
from coverfit.promise.link import IDENTITY, LOG
from coverfit.promise.promise import Promise
from coverfit.tables.encoding import as_times
from coverfit.tables.hashing import name_marks
from coverfit.tables.table import Table, require_columns
from coverfit.units.notation import Notation
from coverfit.wording import counted, setting

_SALT = int.from_bytes(b"coverfit")
GPU = torch.device("cuda")  # without a number, so that each process of a launcher takes its own card
GPU_ROWS = 10_000  # with fewer, starting the card takes longer than it saves: see `benchmarks.devices`


@dataclass(frozen=True)
class Learning:
    """How the shape of the bound is learned."""

    learner: Any
    loss: Any
    solver: str
    monotone: dict[str, int]
    device: torch.device | None  # None chooses by the number of rows
    extrapolates: bool = True  # as for `Task`
    baseline: Callable[[Sample, Task], Formula] | None = None  # takes the learner's place in a comparison

    @property
    def builds_on_regressor(self) -> bool:
        return not isinstance(self.learner, str | torch.nn.Module)

    def device_for(self, rows: int, suits: Callable[[torch.device], bool] = lambda _: True) -> torch.device:
        """`suits` says whether the user's own code runs on a device."""
        if self.device is not None:
            return self.device
        gains = rows >= GPU_ROWS and torch.cuda.is_available()
        return GPU if gains and suits(GPU) else torch.device("cpu")


@dataclass(frozen=True)
class Settings:
    promise: Promise
    values: tuple[Any, Any]  # `round_to` and `limits` as given, since the labels decide what "1G" means
    learning: Learning
    calibration_size: Any
    seed: int
    verbose: Any
    time: str | None = None
    cluster: tuple[str, ...] = ()
    row_id: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()  # columns that fitting found to be of no use for new rows

    @classmethod
    def of(cls, parameters: dict[str, Any], columns: Sequence[str] = ()) -> Settings:
        """`columns` are those of the table, for `by` and `time` given as numbers."""
        by, times, cluster, row_id = (
            _column_names(name, parameters[name], columns) for name in ("by", "time", "cluster", "row_id")
        )
        promised = {name: parameters[name] for name in ("cover", "count", "side", "holds_on", "confidence")}
        promise = Promise.of(**promised, by=by).of_units(parameters["fill_rate"], parameters["cover"])
        values, loss, verbose = (
            (parameters["round_to"], parameters["limits"]),
            parameters["loss"],
            parameters["verbose"],
        )
        promise = promise.with_values(
            Grid.of(*_without_auto(values)), LOG if is_word(loss, "relative") else IDENTITY
        )
        loss_name(loss, promise.side)
        if promise.fill_rate and not (is_word(loss, "auto") or is_word(loss, "padding")):
            raise CoverfitError(
                f"{setting('fill_rate')} is met at the least padding. Leave {setting('loss')} out."
            )
        loss = "padding" if promise.fill_rate else loss
        if len(times) > 1:
            raise CoverfitError(f"time must be one column; got {parameters['time']!r}.")
        if not isinstance(verbose, Integral | np.bool_) and not is_word(verbose, "auto"):
            raise CoverfitError(f"verbose must be 'auto', True or False; got {verbose!r}.")
        monotone, device = monotone_of(parameters, columns, [*by, *times]), _device(parameters["device"])
        settings = cls(
            promise=promise,
            values=values,
            learning=Learning(parameters["learner"], loss, parameters["solver"], monotone, device),
            calibration_size=parameters["calibration_size"],
            seed=_seed(parameters["random_state"]),
            verbose=verbose,
            time=times[0] if times else None,
            cluster=cluster,
            row_id=row_id,
        )
        settings._check_learner()
        settings._check_calibration_size()
        settings._check_roles()
        return settings

    @property
    def automatic_limits(self) -> bool:
        return is_word(self.values[1], "auto")

    def with_learning(self, **changes: Any) -> Settings:
        return replace(self, learning=replace(self.learning, **changes))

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
        if calibration and not is_word(self.calibration_size, "auto"):
            raise CoverfitError(
                f"{setting('calibration')} gives the calibration rows, so leave "
                f"{setting('calibration_size')} out."
            )
        parts = (
            self.learning.learner.get_params().values()
            if isinstance(self.learning.learner, BaseEstimator)
            else ()
        )
        if (
            forecasts
            and not calibration
            and any(isinstance(each, FrozenEstimator) for each in (self.learning.learner, *parts))
        ):
            raise CoverfitError(
                "A frozen regressor needs fit(X, y, calibration=(X_unseen, y_unseen)), with rows that it was "
                "not trained on: only you know which those are."
            )
        if weights and self.learning.solver == "alternating":
            raise CoverfitError(
                f"{setting('solver', 'alternating')} counts rows and takes no weights. Use "
                f"{setting('solver', 'implicit')}."
            )

    def for_labels(self, notation: Notation | None) -> Settings:
        grid = Grid.for_labels(notation, *_without_auto(self.values))
        return replace(self, promise=self.promise.with_values(grid, self.promise.link))

    def promise_for(self, lowest_label: float, *, weighted: bool) -> Promise:
        """The promise with what the rows add to it: the automatic limits, and whether it is about weight."""
        promise = replace(self.promise, weighted=weighted)
        from_zero = (
            self.automatic_limits and (promise.holds_on == "new" or promise.fill_rate) and lowest_label >= 0
        )
        least, notation = 0.0, promise.grid.notation
        if promise.side == "upper" and notation is not None and notation.is_slurms:
            # To sbatch, 0 is no time limit, or all of a node's memory.
            least = promise.grid.step or notation.bands[0][1] / notation.ticks
        return promise.within((least, math.inf)) if from_zero else promise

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
        learner = self.learning.learner
        is_regressor = (
            hasattr(learner, "fit") and hasattr(learner, "predict") and not isinstance(learner, type)
        )
        if not (
            isinstance(learner, torch.nn.Module)
            or is_regressor
            or any(is_word(learner, name) for name in LEARNERS)
        ):
            raise CoverfitError(
                f"{setting('learner')} must be one of {', '.join(map(repr, LEARNERS))}, a torch.nn.Module, "
                f"or a regressor with fit and predict; got {learner!r}."
            )
        check_choice("solver", self.learning.solver, SOLVERS)
        if self.learning.solver == "alternating" and (
            self.learning.builds_on_regressor or is_word(learner, "trees")
        ):
            raise CoverfitError(
                f"{setting('solver', 'alternating')} needs a network or linear learner. Use "
                f"{setting('solver', 'auto')}."
            )
        if self.learning.solver == "alternating" and self.promise.shape != (1, 1):
            raise CoverfitError(
                f"{setting('solver', 'alternating')} fits one bound. For an interval or several shares, use "
                f"{setting('solver', 'auto')}."
            )

    def _check_calibration_size(self) -> None:
        size = self.calibration_size
        if is_word(size, "auto"):
            return
        if is_word(size, "cross") and (self.time is not None or self.promise.confidence is not None):
            raise CoverfitError(
                f"{setting('calibration_size', 'cross')} counts rows that other fits have learned from, so "
                f"it goes with neither {setting('time')} nor {setting('confidence')}. Leave it out."
            )
        whole = is_count(size)
        if not whole and not is_word(size, "cross") and not (isinstance(size, Real) and 0 < float(size) < 1):
            raise CoverfitError(
                f"{setting('calibration_size')} must be 'auto', 'cross', a share below 1, or a number of "
                f"rows; got {size!r}."
            )
        if self.promise.holds_on == "training":
            raise CoverfitError(
                f"{setting('holds_on', 'training')} counts every row, so leave "
                f"{setting('calibration_size')} out."
            )


def _without_auto(values: tuple[Any, Any]) -> tuple[Any, Any]:
    return values[0], None if is_word(values[1], "auto") else values[1]


def _column_names(parameter: str, value: Any, columns: Sequence[str]) -> tuple[str, ...]:
    """Columns by name, or by position when the table has no names."""
    names = as_list(value)
    if (
        any(isinstance(name, bool) or not isinstance(name, str | Integral) for name in names)
        or len(names) > 100
    ):
        raise CoverfitError(f"{parameter} must name columns of X; got {value!r:.200}.")
    if len(set(names)) < len(names):
        raise CoverfitError(f"{parameter} must name columns of X, each once; got {value!r:.200}.")
    return tuple(str(name) if isinstance(name, str) or str(name) in columns else f"x{name}" for name in names)


def _device(device: Any) -> torch.device | None:
    if is_word(device, "auto"):
        return None
    try:
        found = torch.zeros(1, dtype=torch.float64, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise CoverfitError(
            f"{setting('device')} {device!r} cannot be used: {reason}. Use 'auto' or 'cpu'."
        ) from error
    return GPU if str(device) == "cuda" else found


def _seed(random_state: Any) -> int:
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        # Users make and shuffle their rows with small seeds too. The same stream here would undo the shuffle.
        return int(np.random.SeedSequence([int(random_state), _SALT]).generate_state(1)[0]) % 2**30
    if random_state is not None and not isinstance(random_state, np.random.RandomState):
        raise CoverfitError(f"{setting('random_state')} must be a whole number from 0; got {random_state!r}.")
    return int(check_random_state(random_state).randint(2**30))
