"""A second bound, for subjects that fitting never saw."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from coverfit.adjustments.newcomers import KnownSubjects, Newcomers
from coverfit.adjustments.unlike_rows import Gaps
from coverfit.errors import TooFewRowsError
from coverfit.fitting.examination import Subjects, cell_codes, few_rows_of_each
from coverfit.fitting.sources import InMemory
from coverfit.fitting.split_fit import SplitFit
from coverfit.model.model import Model
from coverfit.promise.findings import FoundSubjects
from coverfit.promise.ranks import rows_needed
from coverfit.tables.sparse import WHOLE_ROW

AMPLE_NEWCOMERS = 100  # calibration subjects that the fit has not seen, and that make a second model needless
MOST_NEWCOMER_ROWS = 10_000


def newcomers_of(model: Model, fitting: SplitFit, subjects: Subjects) -> tuple[Newcomers, FoundSubjects]:
    """Known subjects keep the model's bound. New ones get one that was counted on whole subjects."""
    encoder, learning, crossed = model.encoder, fitting.learner.settings.learning, len(fitting.splits) > 1
    fitted, counted = fitting.splits[0]
    # A row would pass from one bound to the other as a monotone column grows, and break its order.
    columns = tuple(
        name
        for name in subjects.columns
        if name not in learning.monotone
        and (name == WHOLE_ROW or encoder.column(name).parts or encoder.column(name).values is not None)
    )
    seen = (fitting.given if crossed else fitted).sample.table
    known = KnownSubjects.of(encoder, seen, columns) if columns else None
    newcomers = Newcomers(subjects.columns, known, model.offsets, model.offsets)
    finding = FoundSubjects(subjects.count, subjects.columns)
    table = counted.sample.table
    new = np.flatnonzero(np.broadcast_to(newcomers.among(model.inputs(table)), len(table)))
    codes = cell_codes(table[new], subjects.columns)
    if not crossed and (count := len(np.unique(codes))) >= max(
        AMPLE_NEWCOMERS, 4 * rows_needed(model.promise)
    ):
        source = replace(InMemory(counted.sample, counted.survey)[new], subjects=codes)
        offsets = replace(fitting.counter, sources=[source]).count([model], learning.loss).model.offsets
        return replace(newcomers, offsets=offsets.at_least(model.offsets)), replace(finding, held_out=count)
    try:
        other, certificate = _second_fit(fitting, subjects).fit()
    except TooFewRowsError as error:
        return replace(newcomers, too_few=True), replace(finding, shortage=str(error))
    newcomers = replace(
        newcomers,
        offsets=other.offsets,
        graph=other.predictor.graph,
        gaps=other.find(Gaps),
        spread=max(other.counted_scores().errors.unit / model.counted_scores().errors.unit, 1.0),
    )
    return newcomers, replace(finding, held_out=certificate.subjects)


def _second_fit(first: SplitFit, subjects: Subjects) -> SplitFit:
    """With whole subjects held out. Trees are quick, and most predictions will not need this model."""
    settings, given = first.learner.settings, first.given
    learner = "linear" if settings.learning.learner == "linear" else "trees"
    settings = replace(settings.with_learning(learner=learner, solver="auto"), calibration_size="auto")
    kept = np.sort(few_rows_of_each(subjects.codes, MOST_NEWCOMER_ROWS, np.random.default_rng(settings.seed)))
    rows = InMemory(given.sample, given.survey, subjects.codes)[kept]
    splits = rows.splits(settings, first.learner.groups)
    counter = replace(first.counter, sources=[split.counted for split in splits])
    counter.check(settings.promise)
    return SplitFit(replace(first.learner, settings=settings), counter, rows, splits, first.progress)
