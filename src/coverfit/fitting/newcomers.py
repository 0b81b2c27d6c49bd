"""A second bound, for subjects that fitting never saw."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from coverfit.adjustments.unlike_rows import KnownSubjects, Newcomers
from coverfit.errors import TooFewRowsError
from coverfit.fitting.counting import Counting
from coverfit.fitting.examination import Subjects, cell_codes, few_rows_of_each
from coverfit.fitting.gaps import Held
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import InMemory, Source, Split
from coverfit.model.model import Model
from coverfit.promise.ranks import rows_needed
from coverfit.tables.sparse import WHOLE_ROW
from coverfit.wording import listed, setting

AMPLE_NEWCOMERS = 100  # calibration subjects that the fit has not seen, and that make a second model needless
MOST_NEWCOMER_ROWS = 10_000


def with_newcomers(
    model: Model,
    settings: Settings,
    given: Source,
    counting: Counting,
    held: Held,
    subjects: Subjects | None,
    findings: list[str],
) -> Model:
    """Known subjects keep the model's bound. New ones get one that was counted on whole subjects."""
    assert subjects is not None
    encoder, (fitted, counted), crossed = model.encoder, counting.splits[0], len(counting.splits) > 1
    columns = tuple(
        name
        for name in subjects.columns
        if name == WHOLE_ROW or (encoder.column(name).parts or encoder.column(name).values is not None)
    )
    # A row would pass from one bound to the other as such a column grows, and break its order.
    columns = tuple(name for name in columns if name not in settings.monotone)
    known = (
        KnownSubjects.of(encoder, (given if crossed else fitted).sample.table, columns) if columns else None
    )
    newcomers, whole = Newcomers(known, model.offsets), InMemory(counted.sample, counted.survey)
    new = np.flatnonzero(newcomers.among(encoder, whole.sample.table))
    codes = cell_codes(whole.sample.table[new], subjects.columns)
    if not crossed and len(np.unique(codes)) >= max(AMPLE_NEWCOMERS, 4 * rows_needed(model.promise)):
        by_subject = replace(counting, splits=[Split(fitted, replace(whole[new], subjects=codes))])
        with by_subject.rows("Counting", [model.predictor.raw], raw=True) as rows:
            offsets = by_subject.calibration(rows).offsets.at_least(model.offsets)
        newcomers, count = replace(newcomers, offsets=offsets), len(np.unique(codes))
    else:
        random = np.random.default_rng(settings.seed)
        rows_kept = np.sort(few_rows_of_each(subjects.codes, MOST_NEWCOMER_ROWS, random))
        source = InMemory(given.sample, given.survey, subjects.codes)[rows_kept]
        # Trees are quick, and most predictions will not need this second model.
        learner = "linear" if settings.learner == "linear" else "trees"
        quick = replace(settings, learner=learner, solver="auto", calibration_size="auto")
        try:
            splits = source.splits(quick, model.groups)
            second = Counting.checked(
                quick, source, splits, model.groups, counting.heaviest, counting.progress
            )
        except TooFewRowsError as error:
            findings.append(
                f"The rows share {subjects.count:,} subjects, told apart by {listed(subjects.columns, 6)}, "
                f"which is too few for a promise about new ones. {error}"
            )
            return replace(model, newcomers=replace(newcomers, refused=True))
        other, certificate, _ = replace(second, promise=model.promise).fitted(quick, source, encoder)
        newcomers, count = (
            Newcomers(known, other.offsets, other.predictor.graph, other.gaps),
            certificate.subjects,
        )
    findings.append(
        f"The rows share about {subjects.count:,} subjects, told apart by {listed(subjects.columns, 6)}. "
        f"Known subjects get the bound above. New ones get their own, estimated from {count:,} subjects held "
        f"out whole. If every row to come is of a new subject, name the subjects with {setting('cluster')} "
        "for a tighter bound."
    )
    return replace(model, newcomers=newcomers)
