"""The first half of a fit: from rows to a model whose offsets are still 0."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.special import ndtri

from coverfit.errors import CoverfitError
from coverfit.fitting.monotone import feature_directions
from coverfit.fitting.settings import Settings
from coverfit.fitting.sources import InMemory, Source
from coverfit.fitting.timing import trend_of, without_trend
from coverfit.graphs.formulas.scalers import LabelScale
from coverfit.learners.stack import QUANTILE_SCORES
from coverfit.learners.task import Progress, Task, scaled_loss
from coverfit.model.model import Model, Roles
from coverfit.nn.losses import loss_in_own_units, runs_on
from coverfit.promise.bounds import Offsets
from coverfit.promise.link import IDENTITY, LOG
from coverfit.promise.ranks import share_for_fill_rate
from coverfit.tables.encoding import Encoder
from coverfit.tables.groups import Groups
from coverfit.tables.table import Table

RUNGS = (0.25, 0.5, 0.7, 0.87, 0.96, 0.99, 0.998)  # about 0.6 apart as normal scores


@dataclass(frozen=True)
class Learner:
    """All that the fits of one call share. `settings.promise` is final: it has its limits and its link."""

    settings: Settings
    encoder: Encoder
    groups: Groups

    def learn(self, rows: Source, progress: Progress, counted: Table | None = None) -> Model:
        """`counted` holds other rows that the result must be able to read. Nothing is learned from them."""
        settings, promise, learning, trend = (
            self.settings,
            self.settings.promise,
            self.settings.learning,
            None,
        )
        # A user's own loss may depend on the label's level, and their own learner may model the trend.
        built_in = isinstance(learning.learner, str) and isinstance(learning.loss, str)
        if settings.time is not None and promise.holds_on == "new" and built_in:
            trend = trend_of(rows.sample, self.encoder, settings.time, promise.link)
        if trend is not None:
            rows = InMemory(
                without_trend(rows.sample, self.encoder, trend, promise.link), rows.survey, rows.subjects
            )
        spread = LabelScale.fit(rows.sample.labels, LOG if promise.link.is_log else IDENTITY).spread
        with _training_mode():
            task = self._task(rows, spread, progress)
            predictor = rows.learn(settings, task, self.encoder, self.groups, counted or rows.sample.table)
        if predictor.graph.width > len(task.shares):
            predictor = replace(predictor, rungs=task.rungs, scores=QUANTILE_SCORES)
        offsets = Offsets.zeros(self.groups.sizes, promise.shape[1])
        roles = Roles(time=settings.time)
        return Model(promise, task.shares, predictor, self.groups, offsets, spread, roles).adjusted(trend)

    def _task(self, rows: Source, spread: float, progress: Progress) -> Task:
        promise, learning, labels = self.settings.promise, self.settings.learning, rows.sample.labels
        shares, scale = promise.shares_among(rows.survey.rows), LabelScale.fit(labels, promise.link)
        if promise.fill_rate:  # the least stock puts every row at the same quantile, near this one
            shares = (share_for_fill_rate(promise.shares[0], rows.sample.labels),)
        # Bounds that imitate others to keep an order have no rungs.
        rungs = [
            rung
            for rung in RUNGS
            if np.abs(ndtri(rung) - ndtri(shares)).min() > 0.25 and not learning.monotone
        ]
        loss = loss_in_own_units(
            "pinball" if promise.fill_rate else learning.loss, promise.side, shares, spread, labels
        )
        if rows.survey.uneven and not loss.rowwise:
            raise CoverfitError(
                f"The loss {loss.name} gives no value per row, so it cannot be weighted. Make it do so."
            )
        return Task(
            promise,
            shares,
            scaled_loss(scale, loss, promise, shares, labels),
            scale,
            self.settings.seed,
            learning.device_for(rows.survey.rows, partial(runs_on, loss, labels)),
            progress,
            learning.solver,
            rungs=tuple(rungs),
            extrapolates=learning.extrapolates,
            monotone=feature_directions(self.encoder, learning.monotone),
        )


@contextmanager
def _training_mode() -> Iterator[None]:
    """Undo what a caller's own loop may have switched on."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
