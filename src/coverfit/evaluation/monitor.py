"""The test behind a verdict, on counts that are gathered batch by batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from coverfit.evaluation.clustering import Stretches, is_clear, with_caution
from coverfit.evaluation.coverage import rows_worth
from coverfit.evaluation.verdict import Finding
from coverfit.promise.bounds import served
from coverfit.promise.certificate import Certificate
from coverfit.promise.rows import Rows

# Well under the 5% of false alarms that is promised, since clustering can only be estimated.
LEVEL = 0.02
LOOSE_MISSES = 0.8  # a bound is loose when it clearly has under this part of the misses it was built for
# Calibration rows drawn at random are about this part of the fitted rows, and share that much clustering.
SAMPLED_CLUSTERING = 0.2
CORRECTED_VARIANCE = 2.0  # of a corrected model's coverage, beside a fixed one's; simulations give 1.1 to 2.2
PERSISTENCE_CAUTION = 4.0
SUBJECTS = ""  # the name of the order by subject
_SCORES = np.linspace(-7, 7, 57)


class Monitor:
    """Counts for each cell: all rows, then the groups of each `by` column, as in the certificate."""

    def __init__(self, certificate: Certificate) -> None:
        self.certificate, self.promise = certificate, certificate.promise
        self.shares = np.array(self.promise.shares)
        self.cells = certificate.tallies[: len(certificate.tallies) // len(self.shares)]
        self.columns = np.array([tally.column for tally in self.cells], object)
        # Rows, weight and squared weight; then for each share the missed and the tight weight, the misses,
        # and the missed weight times the weight and times itself.
        self.sums = np.zeros((len(self.cells) + 1, 3 + 5 * len(self.shares)))
        self.orders: dict[str | None, Stretches] = {}
        self.has_weights = False

    @property
    def rows(self) -> int:
        return int(self.sums[0, 0])

    def add(self, rows: Rows, times: Mapping[str, np.ndarray]) -> None:
        """Count rows with their final bounds. Misses may cluster along any of `times`, or in row order."""
        if self.promise.fill_rate:  # a row then weighs as its label, and misses by a part
            self.promise.check_labels(float(rows.labels.min(initial=0)))
        met, sizes = served(self.promise, rows.bounds, rows.labels)
        # A tie or a limit leaves no room to tighten the bound, so such rows never make it look loose.
        limits = np.array([self.promise.grid.limits[sign < 0] for sign in self.promise.signs])[:, None]
        resting = (rows.bounds == rows.labels[:, None, None]).any(1) | (rows.bounds == limits).any(1)
        missed = 1 - met
        tight = missed if self.promise.fill_rate else np.maximum(missed, resting)
        weights = (sizes if rows.weights is None else sizes * rows.weights)[:, None]
        self.has_weights |= rows.weights is not None
        totals = [np.ones_like(weights), weights, weights**2]
        lost = missed * weights
        values = np.hstack([*totals, lost, tight * weights, missed > 0, lost * weights, lost**2])
        cells = self._cells_of(rows)
        orders = [(None, self.sums[0, 0] + np.arange(len(missed))), *times.items()]
        for cell in cells.T:
            np.add.at(self.sums, cell, values)
        if rows.subjects is not None:  # their hashes put subjects in a random order, each in one place
            orders.append((SUBJECTS, (rows.subjects >> np.uint64(32)).astype(np.float64)))
        for name, places in orders:
            if (known := np.isfinite(places)).any():
                if name not in self.orders:
                    self.orders[name] = Stretches(len(self.sums), 2 + len(self.shares))
                self.orders[name].add(places[known], cells[known], values[known, 1 : 3 + len(self.shares)])

    def findings(
        self,
        past_clustering: np.ndarray | None = None,
        effective_rows: np.ndarray | None = None,
        by_days: np.ndarray | None = None,
        corrected: bool = False,
        persistent: Sequence[float] = (),
    ) -> tuple[Finding, ...]:
        """Test every promise that has rows: beta-binomial tests, with Holm's correction.

        `past_clustering` is `clustering_by_length` of the calibration rows. For offsets that updates have
        moved, `effective_rows (cells, shares)` stands for the number of calibration rows. `by_days` is the
        `day_clustering` of all checked rows, and `persistent` that of the calibration rows. `corrected`
        bounds also carry the noise of the latest outcomes.
        """
        tested = np.flatnonzero((self.sums[:-1, 0] > 0) & ~self._field("pooled")[:, 0])
        rows, demand, square = self.sums[tested, :3].T[..., None]
        weight, square = np.where(square > 0, [demand, square], 1)  # rows without demand tell nothing
        missed, tight, misses = np.split(self.sums[tested, 3:], 5, axis=1)[:3]
        precision = self._precision()
        evenness = weight**2 / square / rows * precision[tested]
        found = self._clustering(past_clustering, precision)
        if by_days is not None:
            found[:2] = np.maximum(found[:2], 1 + (by_days - 1) * self.sums[:, :1] / self.rows)
        if persistent:  # a few runs of like days understate how much they differ
            excess = PERSISTENCE_CAUTION * np.array(persistent)
            found[2] = np.maximum(found[2], 1 + excess * self.sums[:, :1] / self.rows)
        clustering, cautious, draw_clustering = found[:, tested]
        size = rows * evenness / cautious

        calibrated = self._field("rows") + 1.0
        independent = (self.certificate.subjects or self.certificate.rows) / self.certificate.rows
        by_units = self.promise.fill_rate
        reached = self._field("fill_rate") if by_units else self._field("covered") / calibrated
        built_for = 1 - np.maximum(reached, self.shares)[tested]
        allowed = np.broadcast_to(1 - self.shares, size.shape)
        weighted = by_units or self.cells[0].weight_covered is not None
        if effective_rows is None and not weighted and self.promise.confidence is None:
            allowed = np.minimum(allowed, 1 - (self._field("required") / calibrated)[tested])
        draw = self._for_mix(calibrated * independent if effective_rows is None else effective_rows)[tested]
        draw = draw * (evenness if weighted else 1) / (CORRECTED_VARIANCE if corrected else 1)

        certain = np.full_like(draw, np.inf)
        broken_draw = draw / draw_clustering if self.promise.confidence is None else certain
        chance = tail(missed / weight, size, allowed, broken_draw)
        # A bound that was calibrated in a bad period is loose all the same, so that period is no excuse.
        slack = tail(1 - tight / weight, size, 1 - LOOSE_MISSES * built_for, draw)
        enough = _enough_rows(self.shares, missed / weight, rows * evenness, size)
        broken, loose = holm(chance), holm(slack)
        return tuple(
            Finding(
                share=share,
                column=self.cells[cell].column,
                group=self.cells[cell].group,
                rows=int(rows[row, 0]),
                covered=int(rows[row, 0] - misses[row, index]),
                coverage=float(1 - missed[row, index] / weight[row, 0]),
                clustering=float(clustering[row, index]),
                p_value=float(chance[row, index]),
                broken=bool(broken[row, index]),
                loose=bool(loose[row, index]),
                enough_rows=bool(enough[row, index]),
                weighted=self.has_weights,
                demand=float(demand[row, 0]) if by_units else None,
            )
            for index, share in enumerate(self.promise.shares)
            for row, cell in enumerate(tested)
        )

    def _cells_of(self, rows: Rows) -> np.ndarray:
        """`(rows, 1 + by columns)`. Unseen groups go to a last cell, which is never tested."""
        cells = [np.zeros(len(rows.labels), np.int64)]
        for position, column in enumerate(self.promise.by):
            assert rows.groups is not None
            codes = rows.groups[:, position]
            cells.append(np.where(codes < 0, len(self.cells), (self.columns == column).argmax() + codes))
        return np.stack(cells, axis=1)

    def _field(self, name: str) -> np.ndarray:
        values: Sequence[int] = [getattr(tally, name) for tally in self.certificate.tallies]
        return np.array(values).reshape(len(self.shares), -1).T

    def _precision(self) -> np.ndarray:
        """Per cell and share: what the rows are worth, beside rows of their weights that miss whole."""
        missed, _, _, products, squares = np.split(self.sums[:, 3:], 5, axis=1)
        if not self.promise.fill_rate:
            return np.ones_like(missed)
        weight, square = np.where(self.sums[:, 2] > 0, self.sums[:, 1:3].T, 1)[..., None]
        rate = missed / weight
        spread = np.maximum(squares - 2 * rate * products + rate**2 * square, 0)
        return rows_worth(rate, weight, square, spread) * square / weight**2

    def _clustering(self, past: np.ndarray | None, precision: np.ndarray) -> np.ndarray:
        """Per cell and share: the largest estimate, the same with caution, and the calibration rows'."""
        rows, calibrated = self.sums[:, :1], self.certificate.rows
        found = np.ones((3, len(rows), len(self.shares)))
        if past is not None:
            cautious = with_caution(past, calibrated / 2.0 ** np.arange(len(past))[:, None], LEVEL)
            # A run that starts with a day varies more than one that starts anywhere, so look at longer ones.
            reach = int(rows[0, 0]).bit_length() + 2
            known = np.array([past[:reach].max(0), cautious[:reach].max(0), cautious.max(0)])
            # A group's rows lie further apart than all rows do, and so have less in common.
            found += (known[:, None] - 1) * rows / rows[0]
        shared = SAMPLED_CLUSTERING if past is None else 1.0
        for stretches in self.orders.values():
            multiple, blocks = stretches.clustering(len(self.shares))
            multiple = np.where(blocks > 0, multiple * precision, 1)
            cautious = with_caution(multiple, blocks, LEVEL)
            carried = np.where(is_clear(multiple, blocks), 1 + (cautious - 1) * shared, 1)
            found = np.maximum(found, [multiple, cautious, carried])
        return found

    def _for_mix(self, calibrated: np.ndarray) -> np.ndarray:
        """Rows that come mostly from a small group are, all together, only as sure as that group's offset."""
        mixed = calibrated.copy()
        parts = self.sums[:-1, 1:2] / (self.sums[0, 1] or 1)
        variances = parts**2 / np.where(self._field("pooled"), calibrated[0], calibrated)
        for column in self.promise.by:
            mixed[0] = 1 / np.maximum(1 / mixed[0], variances[self.columns == column].sum(0))
        return mixed


def _enough_rows(shares: np.ndarray, rate: np.ndarray, rows: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Whether misses at twice the promised rate would have shown, or have been ruled out.

    `size` is the number of independent rows that the `rows` are worth.
    """
    doubled, certain = 1 - shares + np.minimum(1 - shares, shares / 2), np.array(np.inf)
    if_independent, as_clustered = (
        tail(doubled, count, 1 - shares, certain) <= LEVEL for count in (rows, size)
    )
    return as_clustered | (if_independent & (tail(1 - rate, size, 1 - doubled, certain) <= LEVEL))


def tail(rate: np.ndarray, rows: np.ndarray, expected: np.ndarray, draw: np.ndarray) -> np.ndarray:
    """P(at least `rate * rows` of `rows`), when a row's chance is Beta with mean `expected` and size `draw`.

    This is the beta-binomial tail, for counts that need not be whole; an infinite `draw` makes it binomial.
    At least `m` of `n` uniform values lie below the chance when the `m`-th does, so it compares two Betas.
    """
    count, rows, expected, draw = np.broadcast_arrays(rate * rows, rows, expected, draw)
    found = np.where(count > 0, special.betainc(count, rows - count + 1, expected), 1.0)
    mixed = np.isfinite(draw) & (count > 0)
    order = np.array([count[mixed], (rows - count + 1)[mixed]])[..., None]
    chance = (np.array([expected[mixed], 1 - expected[mixed]]) * draw[mixed])[..., None]
    # The sum runs over the narrower law, along which the wider one changes smoothly.
    swap = (draw > rows)[mixed, None]
    narrow, wide = np.where(swap, chance, order), np.where(swap, order, chance)
    points = special.betaincinv(*narrow, special.ndtr(_SCORES))
    below = np.where(swap, special.betainc(*wide, points), special.betaincc(*wide, points))
    found[mixed] = np.average(below, axis=1, weights=np.exp(-(_SCORES**2) / 2))
    return found


def holm(chances: np.ndarray) -> np.ndarray:
    """Which tests reject by Holm's step-down method, at a family-wise error rate of `LEVEL`."""
    order = np.argsort(chances, axis=None)
    rejected = np.empty(chances.size, bool)
    rejected[order] = np.logical_and.accumulate(chances.flat[order] * np.arange(chances.size, 0, -1) <= LEVEL)
    return rejected.reshape(chances.shape)
