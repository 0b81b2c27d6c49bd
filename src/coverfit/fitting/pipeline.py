"""The one path of a fit: examine the rows, split, learn, calibrate, recount."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from coverfit.fitting.counting import Counting
from coverfit.fitting.examination import Examination
from coverfit.fitting.guards import check_rows, examined
from coverfit.fitting.label_shape import label_findings, wild_findings
from coverfit.fitting.newcomers import with_newcomers
from coverfit.fitting.progress import progress_bar
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import InMemory, Source, Split, in_first_process
from coverfit.fitting.sparse import fit_encoder
from coverfit.fitting.timing import drift_along
from coverfit.frames.observed import Observed
from coverfit.learners.task import Progress
from coverfit.model.model import SET_ASIDE, Model
from coverfit.nn import processes
from coverfit.promise.certificate import Certificate
from coverfit.tables.groups import Groups
from coverfit.tables.table import require_columns
from coverfit.wording import setting


class Fit(NamedTuple):
    model: Model
    certificate: Certificate


def fit_in_memory(settings: Settings, given: Observed, held_out: Observed | None = None) -> Fit:
    with processes.apart(), progress_bar(settings.verbose) as progress:
        calibration = None if held_out is None else InMemory.of(held_out, settings)
        return fit_rows(settings, InMemory.of(given, settings), calibration, progress)


def fit_rows(settings: Settings, given: Source, held_out: Source | None, progress: Progress) -> Fit:
    """`held_out` holds the calibration rows, if the user gave them. Every process of a group calls this."""
    settings = settings.for_labels(given.sample.notation)
    check_rows(settings, given, held_out)
    require_columns(given.sample.table.names, settings.row_id)
    survey = given.survey if held_out is None else given.survey + held_out.survey
    settings.promise.check_labels(survey.lowest_label)
    groups, findings, found = Groups.of(survey.groups), list[str](), Examination()
    if settings.promise.holds_on == "new":
        settings, given, found = examined(settings, given, held_out, findings)
        splits = given.splits(settings, groups) if held_out is None else [Split(given, held_out)]
    else:
        splits = [Split(given, given)]
    heaviest = _heaviest([given, held_out or given], groups) if survey.uneven else []
    with training_mode():
        counting = Counting.checked(settings, given, splits, groups, heaviest, progress)
        # Under folds every row is fitted, so the encoding may know them all.
        learning = splits[0].fitted if len(splits) == 1 else given
        labels = learning.sample.labels if len(splits) == 1 else None
        encoder = fit_encoder(
            settings.features(learning.sample.table),
            labels,
            settings.time,
            [*settings.promise.by, *settings.monotone],
        )
        model, certificate, held = counting.fitted(settings, given, encoder)
        if found.subjects is not None:
            model = in_first_process(
                lambda: with_newcomers(model, settings, given, counting, held, found.subjects, findings)
            )
    if model.predictor.own is not None and not model.predictor.graph.reads_own:
        findings.append(SET_ASIDE)
    drift = None
    if settings.time is None and settings.promise.holds_on == "new":
        drift = drift_along(
            replace(given.sample, table=settings.features(given.sample.table)), model.promise, settings.seed
        )
    if drift is not None:
        findings.append(
            f"The labels drift along {drift.column!r}, so later rows are refused. To predict those, fit with "
            f"{setting('time', drift.column)}."
        )
    if model.predictor.trend is not None:
        findings.append(
            f"The labels follow a steady trend along {settings.time!r}, which the bounds continue."
        )
    wild, named_rows = wild_findings(settings, model.promise, given.sample)
    findings += [*label_findings(settings, model.promise, given.sample), *wild]
    named = found.subjects or found.copies
    model = replace(
        model,
        target=given.sample.target,
        named=given.sample.named,
        monotone=settings.monotone,
        drift=drift,
        row_id=settings.row_id,
        inputs=tuple(given.sample.table.names),
        together=settings.cluster or (named.columns if named else ()),
    )
    return Fit(
        model,
        replace(
            certificate,
            time=settings.time,
            findings=tuple(findings),
            cluster=settings.cluster,
            named_rows=named_rows,
        ),
    )


def _heaviest(sources: Sequence[Source], groups: Groups) -> list[np.ndarray]:
    """The largest weight of all given rows, and of each group's."""
    found = [
        np.array([max(source.survey.heaviest for source in sources)]),
        *(np.zeros(size) for size in groups.sizes),
    ]
    for sample in (source.sample for source in sources):
        for largest, codes in zip(found[1:], groups.codes(sample.table).T, strict=True):
            np.maximum.at(largest, codes, 1.0 if sample.weights is None else sample.weights)
    return found


@contextmanager
def training_mode() -> Iterator[None]:
    """Undo what a caller's own loop may have switched on."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
