"""The second half of a fit: from a model and rows to count, to its offsets and its certificate."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from coverfit.errors import TooFewRowsError
from coverfit.fitting.cut_labels import completed_for_count
from coverfit.fitting.label_shape import off_the_limit, spares_resting_rows
from coverfit.fitting.scores import with_scores
from coverfit.fitting.sources import Source
from coverfit.model.model import Model
from coverfit.nn.losses import loss_in_own_units
from coverfit.promise.bounds import finished
from coverfit.promise.calibration import PLAIN, Calibration, Placement, calibrate
from coverfit.promise.censoring import with_whole_labels
from coverfit.promise.certificate import Certificate, certify
from coverfit.promise.order import Reduce
from coverfit.promise.promise import Promise
from coverfit.promise.rows import Rows, mapped
from coverfit.tables.groups import Groups
from coverfit.tables.table import Table


class Fit(NamedTuple):
    model: Model
    certificate: Certificate


@dataclass(frozen=True)
class Counter:
    """The rows to count: one source, or one for each fold."""

    sources: Sequence[Source]
    groups: Groups
    heaviest: Sequence[np.ndarray] = ()  # as for `calibrate`

    def check(self, promise: Promise) -> None:
        """Whatever makes the count impossible shows already on bounds of 0, and so before any training."""
        zeros = [lambda table: np.zeros((len(table), *promise.shape))] * len(self.sources)
        with self.rows("Checking", zeros) as rows:
            self.calibration(promise, rows)

    def count(self, models: Sequence[Model], loss: Any) -> Fit:
        """Split conformal calibration, with one model for each source. The first gets the offsets."""
        model, promise = models[0], models[0].promise
        with self.rows("Counting", [each.raw for each in models]) as given:
            censored, rows = self.cut_labels(given), mapped(partial(completed_for_count, promise), given)
            calibration = self.calibration(promise, rows, self.placement(model, loss))
            if spares_resting_rows(loss, model):
                with suppress(TooFewRowsError):
                    moving = self.calibration(promise, mapped(partial(off_the_limit, model), rows))
                    calibration = calibration._replace(offsets=calibration.offsets.at_least(moving.offsets))
            offsets = calibration.offsets
            if censored:  # completed labels exist only here
                certificate = self.certify(
                    calibration, mapped(partial(finished, promise, offsets=offsets), rows)
                )
        if not censored:
            with self.rows("Recounting", [replace(each, offsets=offsets).bounds for each in models]) as rows:
                certificate = self.certify(calibration, rows)
        folds = len(models) if models[1:] else 0
        parts = [
            source.sample.with_spans(each, source.subjects)
            for source, each in zip(self.sources, models, strict=True)
        ]
        sampled = with_whole_labels(promise, Rows.joined(parts), raw=True)[0]
        model = with_scores(replace(model, offsets=offsets), sampled, loss, self.heaviest)
        return Fit(model, replace(certificate, censored=censored, folds=folds))

    def placement(self, model: Model, loss: Any) -> Placement:
        sample, promise = self.sources[0].sample, model.promise
        epsilon = model.predictor.precision(sample.table)
        if promise.holds_on == "new":
            return Placement(epsilon)
        row_loss = loss_in_own_units(loss, promise.side, model.shares, model.label_spread, sample.labels)
        return Placement(epsilon, row_loss.on_arrays)

    def calibration(self, promise: Promise, rows: Iterable[Rows], placed: Placement = PLAIN) -> Calibration:
        sizes = self.groups.sizes
        return calibrate(promise, rows, sizes, placed, heaviest=self.heaviest, reduce=self._reduce)

    def certify(self, calibration: Calibration, rows: Iterable[Rows]) -> Certificate:
        return certify(calibration, rows, self.groups.names, reduce=self._reduce)

    def cut_labels(self, rows: Iterable[Rows]) -> int:
        cut = sum(np.count_nonzero(each.censored) for each in rows if each.censored is not None)
        return int(self._reduce(np.array([float(cut)]), "sum")[0])

    @contextmanager
    def rows(
        self, stage: str, bounds_of: Sequence[Callable[[Table], np.ndarray]]
    ) -> Iterator[Iterable[Rows]]:
        """The rows of every source, with the bounds of its own function."""
        with ExitStack() as stack:
            parts = [
                stack.enter_context(source.rows(stage, each, self.groups))
                for source, each in zip(self.sources, bounds_of, strict=True)
            ]
            yield parts[0] if len(parts) == 1 else [Rows.joined(list(chain(*parts)))]

    @property
    def _reduce(self) -> Reduce:
        return self.sources[0].reduce


def heaviest_weights(sources: Sequence[Source], groups: Groups) -> list[np.ndarray]:
    """The largest weight of all given rows, and of each group's."""
    found = [
        np.array([max(source.survey.heaviest for source in sources)]),
        *(np.zeros(size) for size in groups.sizes),
    ]
    for sample in (source.sample for source in sources):
        for largest, codes in zip(found[1:], groups.codes(sample.table).T, strict=True):
            np.maximum.at(largest, codes, 1.0 if sample.weights is None else sample.weights)
    return found
