"""Give a fitted model new outcomes, without fitting it again."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np

from coverfit.errors import CoverfitError, CoverfitWarning
from coverfit.fitting.checking import warn_if_unweighted
from coverfit.fitting.ledger import MOST_REMEMBERED, marks_of, times_of
from coverfit.fitting.model import Model
from coverfit.fitting.observed import Observed
from coverfit.promise.certificate import Certificate
from coverfit.promise.rows import Rows
from coverfit.promise.terms import Promise


def updated(model: Model, certificate: Certificate, observed: Observed, files: np.ndarray | int = 0) -> Model:
    """The model with its offsets moved by the outcomes that it has not counted before.

    `files` numbers the file of each row, where there are several that may overlap.
    """
    check_updatable(model.promise, certificate.time)
    warn_if_unweighted(certificate, observed)
    assert model.history is not None and certificate.time is not None
    model.promise.check_labels(float(observed.labels.min()))
    history, encoder = model.history, model.predictor.encoder
    times = times_of(encoder, observed.table.frame, certificate.time)
    ledger, new = history.ledger.admit(marks_of(encoder, observed, times, files), times)
    if early := int((times <= history.ledger.closed).sum()):
        warnings.warn(
            f"{early:,} of {len(times):,} rows are left out as too early by {certificate.time!r}: they are "
            f"no later than the rows of the fit, or older than the last {MOST_REMEMBERED:,} outcomes.",
            CoverfitWarning,
            stacklevel=3,
        )
    if not len(new):
        return model
    fresh = observed[new]
    rows = Rows(model.raw(fresh.table), fresh.labels, model.groups.codes(fresh.table.frame), fresh.weights)
    tracker = history.tracker.after(model.promise, rows)
    return replace(model, offsets=tracker.offsets, history=replace(history, tracker=tracker, ledger=ledger))


def check_updatable(promise: Promise, time: str | None) -> None:
    if promise.holds_on == "training":
        raise CoverfitError(
            "A model with holds_on='training' counts its own rows and promises nothing about later ones, "
            "so it cannot follow outcomes. Fit with holds_on='new'."
        )
    if promise.confidence is not None:
        raise CoverfitError(
            "confidence is a statement about fixed offsets, and updates would move them. "
            "Fit without confidence, or fit again on newer rows."
        )
    if time is None:
        raise CoverfitError(
            "Following outcomes needs the column that orders the rows, and this model has none. "
            "Fit it with time= (--time on the command line)."
        )
