"""What a fit has found in its rows and done about it, as values. Here alone they become sentences."""

from __future__ import annotations

from dataclasses import dataclass, field

from coverfit.wording import amount, counted, in_full, join, listed, setting


class FitFinding:
    """Its `str` is the sentence. A model file holds only the fields that `storage.records` lists."""


@dataclass(frozen=True)
class Note(FitFinding):
    """A finding that is known only as its sentence."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ImmatureRows(FitFinding):
    rows: int
    first: str
    unit: str
    time: str

    def __str__(self) -> str:
        return (
            f"The {counted(self.rows, 'row')} from {self.first} on are left out as immature: their labels "
            f"are {self.unit} from {self.time!r}, and their slow outcomes have not come in yet."
        )


@dataclass(frozen=True)
class RowNumbers(FitFinding):
    columns: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"Left out {listed(self.columns)}: it numbers the rows in the order of their labels, which no "
            "new row's can."
        )


@dataclass(frozen=True)
class Copies(FitFinding):
    copies: int
    rows: int

    def __str__(self) -> str:
        return (
            f"{self.copies:,} of {self.rows:,} rows copy another row or its outcome, exactly or nearly. "
            "Copies are kept together, and count as one subject."
        )


@dataclass(frozen=True)
class FoundSubjects(FitFinding):
    subjects: int
    columns: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"The rows share about {self.subjects:,} subjects, told apart by {listed(self.columns, 6)}. New "
            "ones get the room that whole subjects needed when held out, which is an estimate. If every row "
            f"to come is of a new subject, name the subjects with {setting('cluster')} for a tighter bound."
        )


@dataclass(frozen=True)
class RegressorSetAside(FitFinding):
    def __str__(self) -> str:
        return (
            "Your regressor is set aside: it seems to have been trained on the rows to fit, or their labels "
            "do not vary."
        )


@dataclass(frozen=True)
class SteadyTrend(FitFinding):
    column: str

    def __str__(self) -> str:
        return f"The labels follow a steady trend along {self.column!r}, which the bounds continue."


@dataclass(frozen=True)
class LabelsOnLimit(FitFinding):
    limit: float

    def __str__(self) -> str:
        return (
            f"Many labels lie on the limit of {in_full(self.limit)}. The share is also kept among the rows "
            "whose bound is above it, so more rows may be covered in all."
        )


@dataclass(frozen=True)
class GrowingNoise(FitFinding):
    scale: float

    def __str__(self) -> str:
        return (
            f"The noise grows with the label, so offsets move bounds above {amount(self.scale)} in "
            "proportion to their size."
        )


@dataclass(frozen=True)
class WildLabels(FitFinding):
    rows: int
    named: tuple[str, ...] = field(default=(), compare=False)  # the labels and their rows, when fitting

    def __str__(self) -> str:
        return (
            f"Wild labels: {join(self.named) if self.named else counted(self.rows, 'row')}. They are counted "
            "as they are, but do not shape the bound. Mend them if they are mistakes."
        )


@dataclass(frozen=True)
class SkippedLabels(FitFinding):
    labels: int
    factor: int
    example: str = field(default="", compare=False)  # its series and period, when fitting

    def __str__(self) -> str:
        example = f", such as that for {self.example}" if self.example else ""
        labels = counted(self.labels, "label")
        return f"The baselines skip {labels} over {self.factor} times all earlier ones{example}."


@dataclass(frozen=True)
class HistoryRead(FitFinding):
    series: int
    periods: int
    noun: str
    seasons: tuple[int, ...]
    first_counted: str

    def __str__(self) -> str:
        season = f"a season of {join(list(map(str, self.seasons)))}" if self.seasons else "no season"
        return (
            f"The history has {self.series:,} series over {counted(self.periods, self.noun)}, with {season}. "
            f"The forecasts from {self.first_counted} on are counted."
        )


@dataclass(frozen=True)
class ClosedPeriods(FitFinding):
    values: int
    example: str = field(default="", compare=False)  # a series and period, when fitting

    def __str__(self) -> str:
        example = f", such as that for {self.example}" if self.example else ""
        return f"The baselines skip {counted(self.values, 'zero')} amid busy periods as closed{example}."


@dataclass(frozen=True)
class UnfinishedPeriod(FitFinding):
    period: str

    def __str__(self) -> str:
        return (
            f"Left out {self.period}: it is far lower than the history explains, so it seems not to be over. "
            "It is read once a later period follows it."
        )


@dataclass(frozen=True)
class TotalsBounded(FitFinding):
    def __str__(self) -> str:
        return "Each step bounds the sum of the periods up to it."


@dataclass(frozen=True)
class GapsRead(FitFinding):
    as_zero: bool

    def __str__(self) -> str:
        return f"A period without a row is taken as {'0' if self.as_zero else 'unknown'}."


@dataclass(frozen=True)
class ColumnsRead(FitFinding):
    role: str  # "fixed", "ahead" or "unread"
    columns: tuple[str, ...]

    def __str__(self) -> str:
        roles = {"fixed": "Fixed for a series", "ahead": "Taken as known ahead", "unread": "Left out"}
        return f"{roles[self.role]}: {listed(self.columns)}."


@dataclass(frozen=True)
class PooledCells(FitFinding):
    rows: int
    for_new_rows: bool

    def __str__(self) -> str:
        room = " A row's cells may miss together, so the count allows for one more row, missed whole."
        return f"The counts are of cells, pooled over {self.rows:,} rows.{room if self.for_new_rows else ''}"


@dataclass(frozen=True)
class JointCells(FitFinding):
    def __str__(self) -> str:
        return "A row counts as covered only if all of its cells are."
