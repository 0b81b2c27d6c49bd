"""The options that commands share, in groups. A command takes a group by naming its class as a type."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, fields
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

from coverfit.datafiles.options import Names, option
from coverfit.errors import CoverfitError
from coverfit.wording import join, setting

ModelFile = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A file from `coverfit fit`, or `coverfit forecast --save`.")
]
DataFiles = Annotated[
    list[str],
    typer.Argument(
        metavar="DATA",
        help="A CSV, CSV.gz, Excel or Parquet file; or several Parquet files, a folder or a pattern.",
    ),
]
Last = Annotated[bool, typer.Option("--last", help="Write only the last step of each series.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress bar.")]
DropMissingTarget = Annotated[
    bool, typer.Option("--drop-missing-target", help="Leave out rows whose target is missing, and say so.")
]
Target = Annotated[str, option("COLUMN", "The column to bound.", "--target", "-t")]
Side = Annotated[str, option("NAME", "upper (default), lower, or both for an interval.")]
Learner = Annotated[str, option("NAME", "auto (default), trees, network or linear.")]
Seed = Annotated[int, option("NUMBER", "The seed of every random choice. Default: 0.")]
FillRate = Annotated[
    str | None, option("SHARE", "In place of --cover: the share of the demand that stock at the bound meets.")
]
_TABLES = "A .csv, .tsv, .xlsx or .parquet file. Default: CSV on standard output."
TableOutput = Annotated[Path | None, option("FILE", _TABLES, "--output", "-o")]
CENSORED = "True where the real outcome is at least the given one; or COLUMN=VALUES; or false."


@dataclass(frozen=True)
class ColumnOptions:
    """The role of each column in fitting."""

    target: Target
    features: Annotated[
        Names, option("COLUMNS", "Use only these columns as features. Default: all others.")
    ] = None
    drop: Annotated[Names, option("COLUMNS", "Columns to leave out, such as those not known in advance.")] = (
        None
    )
    by: Annotated[
        Names, option("COLUMNS", "Keep the promise within each value of each of these columns.")
    ] = None
    time: Annotated[
        str | None, option("COLUMN", "The column that orders rows; calibration uses the latest.", "--time")
    ] = None
    weight: Annotated[str | None, option("COLUMN", "How much each row counts.")] = None
    cluster: Annotated[
        Names, option("COLUMNS", "Columns that name each row's subject; the promise is about new ones.")
    ] = None
    row_id: Annotated[str | None, option("COLUMN", "The column that identifies an outcome for update.")] = (
        None
    )
    censored: Annotated[str | None, option("COLUMN", CENSORED)] = None
    increasing: Annotated[Names, option("COLUMNS", "The bound never falls as these columns grow.")] = None
    decreasing: Annotated[Names, option("COLUMNS", "The bound never rises as these columns grow.")] = None
    drop_missing_target: DropMissingTarget = False


@dataclass(frozen=True)
class ReplayColumns(ColumnOptions):
    """A saved forecaster knows its target."""

    target: Annotated[str | None, option("COLUMN", "The column to bound.", "--target", "-t")] = None  # type: ignore[assignment]


@dataclass(frozen=True)
class OutcomeOptions:
    """Where a file has its outcomes."""

    target: Annotated[
        str | None, option("COLUMN", "The column of outcomes. Default: as in fitting.", "--target", "-t")
    ] = None
    weight: Annotated[str | None, option("COLUMN", "How much each row counts. Default: as in fitting.")] = (
        None
    )
    censored: Annotated[str | None, option("COLUMN", f"{CENSORED} Default: as in fitting.")] = None
    drop_missing_target: DropMissingTarget = False


@dataclass(frozen=True)
class PlanOptions:
    """What a forecaster is told of the coming periods."""

    future: Annotated[
        str | None,
        option("FILE", "The coming periods, with the columns that are known ahead, such as price."),
    ] = None
    items: Annotated[
        str | None, option("FILE", "Each product's lead time and stock on hand, to get its order.")
    ] = None
    review: Annotated[
        int | None,
        option("PERIODS", "With --items: the periods between two orders. Default: as saved, or 1."),
    ] = None


@dataclass(frozen=True)
class PageOptions:
    """What a page tells a reader who has not seen the data."""

    title: Annotated[str | None, option("TEXT", "The page's title.")] = None
    unit: Annotated[str | None, option("TEXT", "The target's unit, such as days.")] = None
    row_name: Annotated[
        str, option("WORD", "What a row is, such as parcel; or person,people. Default: row.")
    ] = "row"


@dataclass(frozen=True)
class ModelOptions:
    """The estimator's parameters, other than those that name columns."""

    cover: Annotated[
        Names, option("SHARES", "The share of rows to cover: 90% or 0.9, or a list. Default: 90%.")
    ] = None
    fill_rate: FillRate = None
    count: Annotated[int | None, option("ROWS", "Cover this many rows; needs --holds-on training.")] = None
    side: Side = "upper"
    loss: Annotated[
        str,
        option(
            "NAME", "squared (default), absolute, huber, relative, padding, pinball; width for an interval."
        ),
    ] = "auto"
    holds_on: Annotated[
        str, option("ROWS", "new (default), or training for an exact count of the given rows.")
    ] = "new"
    confidence: Annotated[
        str | None, option("SHARE", "Make this very model keep the promise with, say, 95% confidence.")
    ] = None
    calibration_size: Annotated[
        str, option("SIZE", "The share or number of rows kept for calibration, or cross. Default: by size.")
    ] = "auto"
    round_to: Annotated[
        str | None, option("STEP", "Make bounds multiples of 0.05, 15min or 1Gi, or one of 2,8,16.")
    ] = None
    limits: Annotated[
        str,
        option(
            "LOW,HIGH",
            "The range of the bounds: 0,100 or 0, or none. Default: at least 0 if no target is negative.",
        ),
    ] = "auto"
    learner: Learner = "auto"
    solver: Annotated[str, option("NAME", "auto (default), implicit or alternating.")] = "auto"
    device: Annotated[str, option("NAME", "auto (default), cpu or cuda.")] = "auto"
    seed: Seed = 0
    quiet: Quiet = False

    def parameters(self) -> dict[str, Any]:
        """Keyword arguments for `BoundRegressor`."""
        given = asdict(self)
        given["cover"] = cover_of(self.cover)
        given["fill_rate"] = None if self.fill_rate is None else share("--fill-rate", self.fill_rate)
        given["confidence"] = None if self.confidence is None else share("--confidence", self.confidence)
        size = self.calibration_size
        if size not in ("auto", "cross"):
            given["calibration_size"] = int(size) if size.isdecimal() else share("--calibration-size", size)
        given["limits"] = _limits(self.limits)
        if self.round_to is not None:
            values = [number_or_text(part) for part in self.round_to.split(",")]
            if re.fullmatch(r"0,0*[1-9]\d*", self.round_to):
                raise CoverfitError(
                    f"--round-to {self.round_to} may be a step or a list. Write a step with a point, as in "
                    "0.5, and a list with a space, as in '0, 5'."
                )
            given["round_to"] = values if values[1:] else values[0]
        given["random_state"] = given.pop("seed")
        given["verbose"] = False if given.pop("quiet") else "auto"
        return given


def refuse(reason: str, *groups: Any, **options: Any) -> None:
    """Refuse the `options` that are set, and those of `groups` that differ from their defaults."""
    given = [name for name, value in options.items() if value]
    for group in groups:
        given += [each.name for each in fields(group) if getattr(group, each.name) != each.default]
    if given:
        raise CoverfitError(f"{reason}. Leave out {join([setting(name) for name in given])}.")


def cover_of(texts: Names) -> float | list[float] | None:
    """`--cover` as the library takes it."""
    shares = [share("--cover", part) for text in texts or () for part in text.split(",")]
    return shares[0] if len(shares) == 1 else shares or None


def share(name: str, text: str) -> float:
    """90% or 0.9 as 0.9. The estimator checks the range."""
    text = text.strip()
    try:
        # In decimals, since 99.9 / 100 in floats is not 0.999.
        return float(Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except ArithmeticError:
        raise CoverfitError(f"{name} must be a share such as 90% or 0.9; got {text!r}.") from None


def number_or_text(text: str) -> float | str:
    """A number, or else text for the estimator to read as a duration or a size."""
    try:
        return float(text)
    except ValueError:
        return text.strip()


def _limits(text: str) -> Any:
    if text.lower() in ("auto", "none"):
        return "auto" if text.lower() == "auto" else None
    try:
        low, high = (
            None if end.strip().lower() in ("", "none") else number_or_text(end) for end in text.split(",")
        )
    except ValueError:
        raise CoverfitError(
            f"--limits must be LOW,HIGH (leave an open end empty, as in '0,'), auto or none; got {text!r}."
        ) from None
    if isinstance(low, float) and isinstance(high, float) and not low < high:
        raise CoverfitError(f"--limits must have LOW below HIGH; got {text!r}.")
    return low, high
