"""Before any training: refuse rows that cannot give the promise, and act on what examining them finds."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.fitting.cut_labels import check_showable, check_uncapped, immature_period
from coverfit.fitting.examination import Subjects, copies_among, label_order_columns
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import InMemory, Source
from coverfit.fitting.timing import check_times
from coverfit.frames.observed import Observed
from coverfit.promise.findings import Copies, FitFinding, RowNumbers
from coverfit.tables.encoding import as_times
from coverfit.tables.hashing import column_bits, hashed, number_bits
from coverfit.tables.table import require_columns
from coverfit.wording import counted


def check_rows(settings: Settings, given: Source, held_out: Source | None) -> None:
    """Refuse rows that cannot give the promise."""
    settings.check_rows_given(weights=given.survey.has_weights, calibration=held_out is not None)
    if held_out is None:
        if given.survey.has_weights:
            settings.promise.check_weights(equal=not given.survey.uneven)
        return
    if given.survey.uneven and not held_out.survey.has_weights:
        raise CoverfitError(
            "Weighted rows need weighted calibration rows: calibration=(X, y, sample_weight)."
        )
    require_columns(held_out.sample.table.names, given.sample.table.names, "The calibration data")
    _check_apart(given, held_out)
    subjects = [settings.subjects(part.sample.table) for part in (given, held_out)]
    if (
        subjects[0] is not None
        and subjects[1] is not None
        and (shared := len(np.intersect1d(subjects[0], subjects[1])))
    ):
        raise CoverfitError(
            f"The calibration rows share {counted(shared, 'subject')} with the rows to fit, so their count "
            "would say nothing about new subjects. Give each subject's rows to one side."
        )
    fitted_times, held_times = settings.times(given.sample.table), settings.times(held_out.sample.table)
    if fitted_times is not None and held_times is not None and held_times.min() < fitted_times.max():
        raise CoverfitError(
            f"Some calibration rows are earlier by {settings.time!r} than fitted rows, so the model would "
            "know their future. Give the latest rows for calibration."
        )


def _check_apart(given: Source, held_out: Source) -> None:
    """Refuse calibration rows that repeat fitted ones far more often than those repeat each other."""
    kinds = {
        name: column.kind for name, column in given.sample.table.columns.items() if column.kind != "empty"
    }

    def marks(batch: Observed) -> np.ndarray:
        columns = (column_bits(batch.table.column(name).as_kind(kind)) for name, kind in kinds.items())
        return hashed(chain(columns, [number_bits(batch.labels)]))

    fitted, held = marks(given.sample), marks(held_out.sample)
    sought = np.union1d(fitted, held)
    occurrences = np.zeros(len(sought))
    for found in map(marks, given.batches()):
        np.add.at(occurrences, np.searchsorted(sought, found[np.isin(found, sought)]), 1)
    occurrences = given.reduce(occurrences, "sum")
    repeated, doubled = (
        occurrences[np.searchsorted(sought, held)] > 0,
        occurrences[np.searchsorted(sought, fitted)] > 1,
    )
    if repeated.sum() > 3 and repeated.mean() > 2 * doubled.mean() + 0.1:
        raise CoverfitError(
            f"{repeated.sum():,} of the {len(held):,} calibration rows are among the rows to fit, so their "
            "count would say nothing about new rows. Split the rows into two parts."
        )


class Examined(NamedTuple):
    settings: Settings
    rows: Source
    copies: Subjects | None = None
    findings: tuple[FitFinding, ...] = ()


def examined(settings: Settings, given: Source, held_out: Source | None) -> Examined:
    """Look for what would make new rows unlike the counted ones."""
    findings: tuple[FitFinding, ...] = ()
    sample = replace(given.sample, table=settings.features(given.sample.table))
    if not sample.table.names:
        raise CoverfitError("X has no column left to predict from. Add a feature, if only a constant one.")
    if sample.censored is None and settings.promise.side != "lower":
        check_uncapped(sample)
    if settings.time is not None:
        check_times(given.sample, settings.time)
        # Counting the latest rows already holds them out as new ones will differ.
        immature = (
            None if held_out else immature_period(as_times(sample.table.column(settings.time)), sample.labels)
        )
        if immature is not None:
            findings += (immature.finding,)
            given = InMemory.of(given.sample[np.flatnonzero(~immature.rows)], settings)
        check_showable(settings.promise, given.sample)
        return Examined(settings, given, findings=findings)
    check_showable(settings.promise, sample)
    if len(sample.table.names) > 1 and (ordinal := label_order_columns(sample)):
        if (
            not isinstance(settings.learning.learner, str)
            or len(ordinal) == len(sample.table.names)
            or set(ordinal) & set(settings.promise.by)
        ):
            raise CoverfitError(
                f"Column {ordinal[0]!r} numbers the rows in the order of their labels, which no new row's "
                "can. Drop it."
            )
        findings += (RowNumbers(tuple(ordinal)),)
        settings = replace(settings, ignored=tuple(ordinal))
        sample = replace(sample, table=settings.features(sample.table))
    if settings.cluster or (copies := copies_among(sample, settings.seed)) is None:
        return Examined(settings, given, findings=findings)
    findings += (Copies(len(sample) - copies.count, len(sample)),)
    return Examined(settings, given.keeping_together(copies), copies, findings)
