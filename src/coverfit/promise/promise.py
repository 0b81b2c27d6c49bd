"""What is promised: the shares, the side, the rows it holds on, and the values a bound may take."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coverfit.errors import CoverfitError, check_choice
from coverfit.promise.arguments import as_list, exact, is_count, is_listed, is_number
from coverfit.promise.grid import Grid
from coverfit.promise.link import IDENTITY, Link
from coverfit.promise.rows import Rows
from coverfit.wording import percent, setting

DEFAULT_COVER = 0.9
MOST_SHARES = 99
SIGNS = {"upper": (1.0,), "lower": (-1.0,), "both": (-1.0, 1.0)}
ANY_VALUE = Grid()


@dataclass(frozen=True)
class Promise:
    """A checked promise. Build one from a user's arguments with `Promise.of`.

    Bounds travel as arrays of shape `(rows, ends, shares)`: one end for a bound, lower and upper for an
    interval, and the shares in ascending order.
    """

    shares: tuple[float, ...] = (DEFAULT_COVER,)  # ascending; empty when `count` is given
    count: int | None = None
    side: str = "upper"
    holds_on: str = "new"
    confidence: float | None = None
    by: tuple[str, ...] = ()
    weighted: bool = False  # the shares are of the rows' weight
    fill_rate: bool = False  # the one share is of the labels' sum, and not of the rows
    listed: tuple[float, ...] | None = None  # the shares in the user's order, when `cover` is a list
    grid: Grid = ANY_VALUE
    link: Link = IDENTITY
    winsorized: tuple[float, float] | None = None  # see `bounds.needs`

    @classmethod
    def of(
        cls,
        cover: Any = None,
        count: Any = None,
        side: Any = "upper",
        holds_on: Any = "new",
        confidence: Any = None,
        by: tuple[str, ...] = (),
    ) -> Promise:
        """Check each argument and refuse the combinations that have no meaning."""
        check_choice("side", side, SIGNS)
        check_choice("holds_on", holds_on, ("new", "training"))
        if count is not None:
            _check_count(count, cover, holds_on, by)
        if confidence is not None and holds_on == "training":
            raise CoverfitError(
                f"{setting('confidence')} has no meaning with {setting('holds_on', 'training')}, where the "
                f"count is exact. Drop confidence, or use {setting('holds_on', 'new')}."
            )
        return cls(
            shares=() if count is not None else tuple(sorted(listed_shares(cover))),
            count=None if count is None else int(count),
            side=side,
            holds_on=holds_on,
            confidence=None if confidence is None else _share(setting("confidence"), confidence),
            by=by,
            listed=tuple(listed_shares(cover)) if is_listed(cover) else None,
        )

    def of_units(self, fill_rate: Any, cover: Any) -> Promise:
        """With a `fill_rate` in place of its share, if there is one."""
        if fill_rate is None:
            return self
        name = setting("fill_rate")
        if cover is not None or self.count is not None:
            other = setting("cover" if self.count is None else "count")
            raise CoverfitError(f"{name} and {other} are two different promises. Give one of them.")
        if self.side != "upper":
            raise CoverfitError(
                f"{name} is met by stock, so it needs an upper bound. Leave {setting('side')} out."
            )
        if self.confidence is not None:
            raise CoverfitError(
                f"{setting('confidence')} counts rows, and no count of rows can prove a {name}. Leave it out."
            )
        return replace(self, shares=(_share(name, fill_rate),), fill_rate=True)

    def with_values(self, grid: Grid, link: Link = IDENTITY) -> Promise:
        """Under a curved link, even steps are uneven in raw bounds, so there bounds are rounded outward."""
        allowance = 0.0 if link.is_linear else grid.step or 0.0
        return replace(self, grid=replace(grid, allowance=allowance), link=link)

    def within(self, limits: tuple[float, float]) -> Promise:
        return replace(self, grid=replace(self.grid, limits=limits))

    def on(self, rows: Rows) -> Promise:
        """With these rows' own link, if each has a centre and a scale."""
        if rows.scales is None:
            return self
        return replace(self, link=Link(centre=rows.scales[:, 0], scale=rows.scales[:, 1]))

    def unrounded(self) -> Promise:
        """With bounds that may take any value."""
        return replace(self, grid=ANY_VALUE, winsorized=None)

    def as_asked(self, bounds: np.ndarray) -> np.ndarray:
        """`(rows, ends, shares)` with only the axes that the user asked for, and their order of shares."""
        order = 0 if self.listed is None else np.searchsorted(self.shares, self.listed)
        bounds = bounds[:, :, order]
        return bounds[:, 0] if bounds.shape[1] == 1 else bounds

    @property
    def bound_names(self) -> list[str]:
        """For the columns of `as_asked`, once its last axes are flattened."""
        ends, listed = ["lower", "upper"] if self.side == "both" else ["bound"], self.listed or ()
        suffixes = [f"_{percent(share)[:-1]}" for share in listed] if len(listed) > 1 else [""]
        return [end + suffix for end in ends for suffix in suffixes]

    @property
    def signs(self) -> tuple[float, ...]:
        """The direction in which a growing offset moves each end."""
        return SIGNS[self.side]

    @property
    def shape(self) -> tuple[int, int]:
        """The `(ends, shares)` of one row's bounds."""
        return len(self.signs), max(len(self.shares), 1)

    def check_weights(self, *, equal: bool) -> None:
        """Refuse weights where they have no meaning."""
        if self.count is not None:
            raise CoverfitError(
                f"{setting('count')} is a number of rows, so it cannot be weighted. Use cover instead."
            )
        if self.confidence is not None and not equal:
            raise CoverfitError(
                f"{setting('confidence')} needs rows of equal weight, since its binomial law counts rows. "
                f"Drop confidence or {setting('sample_weight')}."
            )

    def check_labels(self, lowest: float) -> None:
        if self.fill_rate and lowest < 0:
            raise CoverfitError(
                f"{setting('fill_rate')} is a share of the labels' sum, so none may be negative; one is "
                f"{lowest:g}. Set returns to 0, or use {setting('cover')}."
            )
        if self.link.is_log and lowest <= 0:
            raise CoverfitError(
                f"{setting('loss', 'relative')} divides by the label, so labels must be positive; one is "
                f"{lowest:g}. Drop such rows, or use {setting('loss', 'absolute')}."
            )

    def shares_among(self, rows: int) -> tuple[float, ...]:
        """The shares to train for: a count becomes its share of `rows`."""
        if self.count is None:
            return self.shares
        if self.count > rows:
            raise CoverfitError(
                f"{setting('count')} must be between 1 and the number of rows, {rows}; got {self.count}."
            )
        # Half a row less still rounds up to the count, and keeps the share strictly below 1.
        return ((self.count - 0.5) / rows,)


def listed_shares(cover: Any, *, repeats: bool = False, name: str = "") -> list[float]:
    """The checked shares, in the user's order. They may repeat when each belongs to a label of its own."""
    if cover is None:
        return [DEFAULT_COVER]
    name = name or setting("cover")
    shares = [_share(name, share) for share in as_list(cover)]
    if not shares or not (repeats or len(set(shares)) == len(shares) <= MOST_SHARES):
        raise CoverfitError(f"{name} must list 1 to {MOST_SHARES} shares, none of them twice; got {cover!r}.")
    return shares


def _share(name: str, value: Any) -> float:
    if is_number(value) and 0 < value < 1:
        # Through text, so that a float32 0.9 means 0.9.
        return float(exact(value))
    remedy = ""
    if is_number(value) and 1 < value < 100:
        remedy = f" For {value:g}%, write {float(exact(value) / 100)}."
    elif is_number(value) and value == 1 and name == setting("cover"):
        remedy = f" To cover every given row, use {setting('count')} with {setting('holds_on', 'training')}."
    raise CoverfitError(f"{name} must be a number strictly between 0 and 1; got {value!r}.{remedy}")


def _check_count(count: Any, cover: Any, holds_on: str, by: tuple[str, ...]) -> None:
    if not is_count(count):
        raise CoverfitError(
            f"{setting('count')} must be a whole number between 1 and the number of rows; got {count!r}."
        )
    if cover is not None:
        raise CoverfitError("cover and count both say how many rows to cover. Give one of them.")
    if by:
        raise CoverfitError(
            f"{setting('count')} is one number for all rows, so it cannot hold by group. Use cover instead."
        )
    if holds_on != "training":
        raise CoverfitError(
            f"{setting('count')} is a number of the given rows, so it needs "
            f"{setting('holds_on', 'training')}. For a promise about new rows, use cover."
        )
