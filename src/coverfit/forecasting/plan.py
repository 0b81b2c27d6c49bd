"""A forecaster's parameters, checked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError, check_choice
from coverfit.fitting.settings import Settings
from coverfit.learners.choose import LEARNERS
from coverfit.promise.arguments import as_list, is_count, is_word
from coverfit.series.frequency import PERIODS
from coverfit.series.panel import GAPS, MOST_STEPS
from coverfit.wording import setting

SHARED = (
    "cover",
    "fill_rate",
    "side",
    "loss",
    "round_to",
    "limits",
    "learner",
    "device",
    "random_state",
    "verbose",
)
AS_FOR_A_TABLE = {"holds_on": "new", "calibration_size": "auto", "solver": "auto"} | dict.fromkeys(
    ("count", "confidence", "by", "time", "cluster", "row_id")
)


@dataclass(frozen=True)
class Plan:
    """Build one with `Plan.of`."""

    settings: Settings  # as the estimator would take them, in the label's units
    horizon: int
    total: bool
    seasons: tuple[int, ...] | None
    gaps: str
    time: str
    series: tuple[str, ...]
    known_ahead: tuple[str, ...] | None
    period: str | None
    by: tuple[str, ...]

    @classmethod
    def of(cls, parameters: dict[str, Any]) -> Plan:
        horizon, season, known = parameters["horizon"], parameters["season"], parameters["known_ahead"]
        if not is_count(horizon) or horizon > MOST_STEPS:
            raise CoverfitError(
                f"{setting('horizon')} must be a number of periods from 1 to {MOST_STEPS:,}; got {horizon!r}."
            )
        if not isinstance(parameters["total"], bool | np.bool_):
            raise CoverfitError(f"{setting('total')} must be True or False; got {parameters['total']!r}.")
        seasons = None if is_word(season, "auto") else as_list(season)
        if seasons is not None and (len(seasons) > 2 or not all(map(is_count, seasons))):
            raise CoverfitError(
                f"{setting('season')} must be 'auto', or one or two numbers of periods, such as 12, with 1 "
                f"for none; got {season!r}."
            )
        check_choice("gaps", parameters["gaps"], GAPS)
        if parameters["period"] is not None:
            check_choice("period", parameters["period"], PERIODS)
        check_choice("learner", parameters["learner"], LEARNERS)
        time, series = parameters["time"], as_list(parameters["series"])
        if not isinstance(time, str) or not all(isinstance(name, str) for name in series) or time in series:
            raise CoverfitError(
                f"{setting('time')} must name the column of periods, and {setting('series')} any others that "
                f"tell the series apart; got {time!r} and {parameters['series']!r}."
            )
        by = as_list(parameters["by"])
        if not all(isinstance(name, str) for name in by):
            raise CoverfitError(f"{setting('by')} must name one or more columns; got {parameters['by']!r}.")
        shared = {name: parameters[name] for name in SHARED}
        return cls(
            Settings.of(AS_FOR_A_TABLE | shared),
            int(horizon),
            bool(parameters["total"]),
            None if seasons is None else tuple(sorted({int(each) for each in seasons} - {1})),
            parameters["gaps"],
            time,
            tuple(series),
            None if is_word(known, "auto") else tuple(as_list(known)),
            parameters["period"],
            tuple(dict.fromkeys(by)),
        )
