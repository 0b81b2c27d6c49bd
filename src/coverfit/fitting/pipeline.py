"""The one path of a fit: examine the rows, split them, learn, count, and prepare for unlike rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from coverfit.adjustments.novelty import Unfamiliar
from coverfit.adjustments.unlike_rows import Trend
from coverfit.errors import InfeasibleError
from coverfit.fitting.counting import Counter, Fit, heaviest_weights
from coverfit.fitting.guards import Examined, check_rows, examined
from coverfit.fitting.label_shape import label_findings, link_for
from coverfit.fitting.learning import Learner
from coverfit.fitting.progress import progress_bar
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import InMemory, Source, Split, in_first_process
from coverfit.fitting.sparse import fit_encoder
from coverfit.fitting.split_fit import SplitFit
from coverfit.frames.observed import Observed
from coverfit.learners.task import Progress
from coverfit.model.model import Roles
from coverfit.nn import processes
from coverfit.promise.findings import FoundSubjects, RegressorSetAside, SteadyTrend
from coverfit.promise.grid import NO_LIMITS
from coverfit.promise.promise import Promise
from coverfit.tables.encoding import Encoder
from coverfit.tables.groups import Groups
from coverfit.tables.table import require_columns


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
    groups, for_new_rows = Groups.of(survey.groups), settings.promise.holds_on == "new"
    settings, given, copies, findings = (
        examined(settings, given, held_out) if for_new_rows else Examined(settings, given)
    )
    splits = (
        given.splits(settings, groups)
        if for_new_rows and held_out is None
        else [Split(given, held_out or given)]
    )

    heaviest = heaviest_weights([given, held_out or given], groups) if survey.uneven else []
    counter = Counter([split.counted for split in splits], groups, heaviest)
    settings = replace(settings, promise=_final_promise(settings, given, splits, counter))
    learner = Learner(settings, _encoder(settings, given, splits), groups)
    fitting = SplitFit(learner, counter, given, splits, progress)
    model, certificate = fitting.fit()

    subject = settings.cluster or (copies.columns if copies else ())
    if named := [each for each in model.adjustments if isinstance(each, Unfamiliar) and each.subjects]:
        finest = max(named, key=lambda each: each.subjects)
        subject, findings = finest.reads, (*findings, FoundSubjects(finest.subjects, finest.reads))
    if model.predictor.own is not None and not model.predictor.graph.reads_own:
        findings += (RegressorSetAside(),)
    if trend := model.find(Trend):
        findings += (SteadyTrend(trend.column),)
    findings += tuple(label_findings(settings, model, given.sample))

    sample = given.sample
    roles = Roles(
        tuple(sample.table.names), sample.named, sample.target, settings.time, subject, settings.row_id
    )
    certificate = replace(certificate, time=settings.time, found=findings, cluster=settings.cluster)
    return Fit(replace(model, roles=roles), certificate)


def _final_promise(settings: Settings, given: Source, splits: Sequence[Split], counter: Counter) -> Promise:
    """With its limits and its link. It raises if the counted rows cannot keep it."""
    # A limit that the counted labels helped to choose would flatter their count.
    lowest = min(split.fitted.survey.lowest_label for split in splits)
    promise = settings.promise_for(lowest, weighted=given.survey.uneven or splits[0].counted.survey.uneven)
    promise = promise.with_values(
        promise.grid, in_first_process(lambda: link_for(settings, splits[0].fitted.sample))
    )
    try:
        counter.check(promise)
    except InfeasibleError:
        if not settings.automatic_limits:
            raise
        counter.check(promise := promise.within(NO_LIMITS))
    return promise


def _encoder(settings: Settings, given: Source, splits: Sequence[Split]) -> Encoder:
    """Under folds every row is fitted, so the encoding may know them all, but none of their labels."""
    rows, labels = (
        (given.sample, None) if splits[1:] else (splits[0].fitted.sample, splits[0].fitted.sample.labels)
    )
    named = [*settings.promise.by, *settings.learning.monotone]
    return fit_encoder(settings.features(rows.table), labels, settings.time, named)
