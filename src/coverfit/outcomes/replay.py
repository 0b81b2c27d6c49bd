"""Run a model through rows in time order, predicting and updating as a user would have."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from coverfit.model.model import Model
from coverfit.promise.rows import Rows


def replay(
    model: Model,
    rows: Rows,
    schedule: Sequence[tuple[int, float]],
    ready: np.ndarray,
    sells_from: int | None = None,
) -> np.ndarray:
    """Final bounds for `rows`, which come in the order of their predictions and as `Model.after` takes them.

    `schedule` has each update's first row and moment. It counts the outcomes that are `ready` before then.
    From the row `sells_from` on, an outcome is cut at its own bound, and the model is told so only if the
    rows say which labels are cut.
    """
    bounds, order, counted = np.empty_like(rows.bounds), np.argsort(ready, kind="stable"), 0
    starts, moments = [0, *(row for row, _ in schedule)], [-np.inf, *(moment for _, moment in schedule)]
    ends, known_by_then = [*starts[1:], len(ready)], np.searchsorted(ready[order], moments)
    for begin, end, known in zip(starts, ends, known_by_then, strict=True):
        if known > counted:
            due, counted = order[counted:known], known
            batch = rows.take(due)
            if sells_from is not None:
                sales = np.minimum(batch.labels, np.where(due >= sells_from, bounds[due, 0, 0], np.inf))
                cut = None if batch.censored is None else batch.censored | (sales < batch.labels)
                batch = batch._replace(labels=sales, censored=cut)
            model = model.after(batch)
        if end > begin:
            assert model.history is not None
            bounds[begin:end] = model.history.current.bounds(model.promise, rows.take(slice(begin, end)))
    return bounds
