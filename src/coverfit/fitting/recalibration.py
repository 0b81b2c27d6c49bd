"""Count a fitted model again, on new labelled rows and without training."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.fitting.counting import Counter, Fit, heaviest_weights
from coverfit.fitting.sources import InMemory, Survey
from coverfit.frames.observed import Observed
from coverfit.model.model import Model
from coverfit.nn import processes
from coverfit.promise.certificate import Certificate
from coverfit.storage.parameters import Absent
from coverfit.tables.groups import Groups
from coverfit.tables.hashing import name_marks
from coverfit.wording import setting


def recalibrated(model: Model, certificate: Certificate, loss: Any, rows: Observed) -> Fit:
    promise = model.promise
    if model.roles.time is not None:
        raise CoverfitError(
            f"A model with {setting('time')} is kept current by its outcomes. Give these rows to update."
        )
    if isinstance(loss, Absent) and promise.holds_on == "training":
        raise loss.error()
    promise.check_labels(float(rows.labels.min()))
    model.refuse(model.inputs(rows.table))
    survey = Survey.of(rows, promise.by)
    if promise.weighted and not survey.has_weights:
        raise CoverfitError(
            f"The promise is about weight, so give these rows' {setting('sample_weight')} too."
        )
    subjects = None
    if certificate.cluster:
        subjects = np.unique(name_marks(rows.table, certificate.cluster), return_inverse=True)[1]
    # The known groups keep their codes, which the adjustments may use.
    found = zip(model.groups.names, Groups.of(survey.groups).names, strict=True)
    groups = Groups(promise.by, tuple(tuple(dict.fromkeys([*known, *given])) for known, given in found))
    source = InMemory(rows, survey, subjects)
    counter = Counter([source], groups, heaviest_weights([source], groups) if survey.uneven else ())
    promise = replace(promise, weighted=survey.uneven)
    shares = promise.shares_among(len(rows)) if promise.count else model.shares
    with processes.apart():
        model, counted = counter.count([replace(model, promise=promise, shares=shares, groups=groups)], loss)
    return Fit(model, replace(counted, found=certificate.found, cluster=certificate.cluster))
