"""What a model file holds: each record's name and keys, in the current format.

This table is the format. The classes may change without it: a field that is renamed keeps its key as
`key=field`, and a field that is not listed is never saved. Any other change needs a migration.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from coverfit.adjustments import correction, history, ledger, novelty, tracking, unlike_rows
from coverfit.frames import native
from coverfit.graphs import graph
from coverfit.graphs.formulas import scalers
from coverfit.model import model, predictor
from coverfit.promise import bounds, certificate, findings, grid, link, paths, promise
from coverfit.series import ahead, closures, examples, frequency, panel, smoothing
from coverfit.series.model import ForecastModel
from coverfit.storage import retired
from coverfit.tables import encoding, groups
from coverfit.units import notation

NAME = "record"


@dataclass(frozen=True)
class Saved:
    """All that a model file holds."""

    model: model.Model | ForecastModel
    certificate: certificate.Certificate
    parameters: dict[str, Any]  # the estimator's, with only a name in place of a user's own code
    own: dict[str, Any] | None = None  # what restores or recognises a user's own learner
    layout: dict[str, Any] | None = None  # how the command line read the training file
    probe: graph.Probe | None = None


RECORDS: dict[str, tuple[type, str]] = {
    "file": (Saved, "model certificate parameters own layout probe"),
    "probe": (graph.Probe, "features own raw"),
    "features": (encoding.Features, "numbers categories cardinalities"),
    # The promise
    "promise": (
        promise.Promise,
        "shares count side holds_on confidence by weighted fill_rate listed grid link winsorized",
    ),
    "grid": (grid.Grid, "step allowed limits notation allowance"),
    "link": (link.Link, "kind scale centre"),
    "notation": (notation.Notation, "kind style units gap joint digits decimals mark pair bands"),
    "certificate": (certificate.Certificate, "promise tallies time found subjects cluster folds censored"),
    "tally": (
        certificate.Tally,
        "share column group rows required covered pooled tied by_limit weight_covered fill_rate",
    ),
    # The model
    "model": (model.Model, "promise shares predictor groups offsets label_spread roles adjustments scores"),
    "scores": (model.Scores, "errors needs places masses tradeoff"),
    "errors": (model.Errors, "unit offset whole least"),
    "needs by group": (paths.NeedsByGroup, "codes groups weights subjects heaviest"),
    "counted needs": (paths.CountedNeeds, "columns"),
    "roles": (model.Roles, "columns named target time subject row_id scales"),
    "predictor": (predictor.Predictor, "encoder graph rungs scores"),
    "encoder": (encoding.Encoder, "fitted markers"),
    "column": (
        encoding.FittedColumn,
        "name kind parts extremes zone values rare_share offset margins typical",
    ),
    "markers": (encoding.Markers, "texts numbers"),
    "graph": (graph.Graph, "packed"),
    "groups": (groups.Groups, "by names"),
    "offsets": (bounds.Offsets, "tables"),
    # Its adjustments
    "trend": (unlike_rows.Trend, "column slope origin rate most_doublings"),
    "gaps": (unlike_rows.Gaps, "columns codes alone among_others usual surprises"),
    "later": (unlike_rows.Later, "columns lasts horizons rooms most"),
    "margins": (unlike_rows.Margins, "column edges amounts stretches"),
    "unfamiliar": (novelty.Unfamiliar, "novelty ramp full usual subjects"),
    "novelty": (novelty.Novelty, "ranks axes shifts multipliers occupied"),
    "ranks": (novelty.Ranks, "columns starts lengths slopes"),
    "drift": (retired.Drift, "column last"),
    "newcomers": (retired.Newcomers, "columns known offsets usual_offsets graph gaps too_few"),
    "known subjects": (retired.KnownSubjects, "columns steps modulus marks"),
    "history": (history.History, "column current ledger dependence longest_ties past"),
    "snapshot": (history.Snapshot, "tracker correction lags ties update rows"),
    "lag margins": (history.LagMargins, "amounts usual bands tolerance rooms most_lateness judged"),
    "dependence": (history.Dependence, "clustering days persistent"),
    "ledger": (ledger.Ledger, "closed crowded times counts updates ids digests rows last"),
    "tracker": (tracking.Tracker, "own cells extremes weight_sums mean_label"),
    "levels": (
        tracking.Levels,
        "offset level integral distance run run_variance surprise effective_rows calibrated gain least_calm",
    ),
    "correction": (correction.Correction, "tuning frame now error products losses sizes scale_losses"),
    "correction frame": (
        correction.Frame,
        "line centres span usual_ratio keeps_order cell_of margins usual_distances",
    ),
    "correction tuning": (
        correction.Tuning,
        "half_lives trends penalties fading sharpness rows_per_sharpness scale_half_lives scale_depths "
        "scale_doubt scale_range least_slope longest_trend",
    ),
    # A user's own learner
    "scaler": (scalers.Scaler, "centres spreads flagged"),
    "label scale": (scalers.LabelScale, "centre spread link"),
    "sparse line": (predictor.SparseLine, "names slopes intercept scale"),
    "made-up rows": (native.MadeUpRows, "library columns"),
    "made-up column": (native.MadeUpColumn, "name kind values zone dtype"),
    # A forecaster
    "forecaster": (ForecastModel, "model examples clustering learned"),
    "examples": (examples.Examples, "reading smoother total mostly_zeros groupings by_series peak closures"),
    "closures": (
        closures.Closures,
        "longest seasons closings most_closed lumpy steady fewest_sales most_lows",
    ),
    "grouping": (examples.Grouping, "column names places numbers"),
    "reading": (panel.Reading, "columns time series frequency horizon notation gaps fixed ahead common"),
    "frequency": (
        frequency.Frequency,
        "unit length phase into_month slots zone in_utc local second_half roll weeks spelling sums",
    ),
    "ahead": (ahead.Ahead, "encoder indicators logarithmic centres spreads"),
    "smoother": (
        smoothing.Smoother,
        "tuning seasons first patterns size signed repeated noise effects closings pooled",
    ),
    "smoother tuning": (
        smoothing.Tuning,
        "level_speeds trend_speeds trend_prior multiplicative additive long_season kernel_speed "
        "kernel_parts least_factor most_effect slow fast most_squared_error periods_per_sharpness "
        "most_sharpness sharpness_decay trial trial_start size_periods sparsest error_blend error_power "
        "error_factor noise_prior noise_prior_decay step_prior error_growth speed_blend sparse_error "
        "steadiness longest_silence oldest wild fewest_seen pooling most_pooled lumpiness most_error "
        "errors_from peak_part clip clip_seasons clipped_seasons longest_clip least_cut "
        "looks_back",
    ),
    # Findings
    "note": (findings.Note, "text"),
    "immature rows": (findings.ImmatureRows, "rows first unit time"),
    "row numbers": (findings.RowNumbers, "columns"),
    "copies": (findings.Copies, "copies rows"),
    "found subjects": (findings.FoundSubjects, "subjects columns"),
    "regressor set aside": (findings.RegressorSetAside, ""),
    "steady trend": (findings.SteadyTrend, "column"),
    "labels on limit": (findings.LabelsOnLimit, "limit"),
    "growing noise": (findings.GrowingNoise, "scale"),
    "wild labels": (findings.WildLabels, "rows"),
    "skipped labels": (findings.SkippedLabels, "labels factor"),
    "history read": (findings.HistoryRead, "series periods noun seasons first_counted"),
    "closed periods": (findings.ClosedPeriods, "values"),
    "unfinished period": (findings.UnfinishedPeriod, "period"),
    "totals bounded": (findings.TotalsBounded, ""),
    "gaps read": (findings.GapsRead, "as_zero"),
    "columns read": (findings.ColumnsRead, "role columns"),
    "pooled cells": (findings.PooledCells, "rows for_new_rows"),
    "joint cells": (findings.JointCells, ""),
}
_NAMES = {kind: name for name, (kind, _) in RECORDS.items()}
_FIELDS = {
    name: {each.partition("=")[0]: each.rpartition("=")[2] for each in keys.split()}
    for name, (_, keys) in RECORDS.items()
}


def to_record(value: Any) -> Any:
    """Dicts and lists of JSON values and arrays."""
    if name := _NAMES.get(type(value)):
        return {NAME: name} | {key: to_record(getattr(value, field)) for key, field in _FIELDS[name].items()}
    if isinstance(value, dict):
        return {key: to_record(item) for key, item in value.items()}
    return list(map(to_record, value)) if isinstance(value, list | tuple) else value


def from_record(plain: Any, sequence: type = list) -> Any:
    """A record's lists become tuples. A key that it lacks takes the field's default, or is a `TypeError`."""
    if isinstance(plain, list | tuple):
        return sequence(from_record(item, sequence) for item in plain)
    if not isinstance(plain, dict):
        return plain
    if not isinstance(name := plain.get(NAME), str):
        return {key: from_record(item) for key, item in plain.items()}
    fields = {field: from_record(plain[key], tuple) for key, field in _FIELDS[name].items() if key in plain}
    return RECORDS[name][0](**fields)
