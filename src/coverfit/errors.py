"""What coverfit tells its caller: errors, warnings, and notes in a log."""

import logging
from collections.abc import Iterable
from typing import Any

from coverfit.wording import setting

log = logging.getLogger("coverfit")


class CoverfitError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class BadRowsError(CoverfitError):
    """`rows` of the `total` have a `part` (label, weight or time) that cannot be used."""

    def __init__(self, part: str, problem: str, first: int, rows: int, total: int) -> None:
        super().__init__(part, problem, first, rows, total)
        self.part, self.problem, self.first, self.rows, self.total = part, problem, first, rows, total

    def __str__(self) -> str:
        return (
            f"{self.rows:,} of {self.total:,} rows have a {self.problem} {self.part}; the first is row "
            f"{self.first}, counting from 0. Drop those rows or mend them."
        )


class TooFewRowsError(CoverfitError):
    """The promise needs more rows than were given."""


class ModelFileError(CoverfitError):
    """A model file is cut, altered, foreign or newer than this release."""


class InfeasibleError(CoverfitError):
    """No model that keeps the promise was found."""


class LostProcessError(CoverfitError):
    """Another process of a distributed fit has stopped."""


class CoverfitWarning(UserWarning):
    """The result is usable, but some rows got less than the full promise."""


class RowsWarning(CoverfitWarning):
    """`rows` of the `total` have something in common. `topic` says what, and what follows from it."""

    def __init__(self, rows: int, total: int, topic: str) -> None:
        super().__init__(rows, total, topic)
        self.rows, self.total, self.topic = rows, total, topic

    def __add__(self, other: "RowsWarning") -> "RowsWarning":
        return RowsWarning(self.rows + other.rows, self.total + other.total, self.topic)

    def among(self, total: int) -> "RowsWarning":
        return RowsWarning(self.rows, total, self.topic)

    def __str__(self) -> str:
        return f"{self.rows:,} of {self.total:,} rows {self.topic}"


def check_choice(name: str, value: Any, allowed: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise CoverfitError(f"{setting(name)} must be one of {', '.join(map(repr, allowed))}; got {value!r}.")
