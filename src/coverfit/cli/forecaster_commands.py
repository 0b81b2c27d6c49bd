"""What `predict`, `check`, `update`, `report` and `backtest` do with a saved forecaster. Import it late."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

import coverfit
from coverfit.cli.command import tell
from coverfit.cli.inputs import check_output, files_name, tell_read
from coverfit.cli.options import OutcomeOptions, PlanOptions, refuse
from coverfit.datafiles.histories import HistoryFile, Shape, naming_rows
from coverfit.datafiles.items import ItemsFile
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.parts import expand
from coverfit.datafiles.reading import read_second, read_table
from coverfit.datafiles.writing import Extended, writer_for
from coverfit.errors import CoverfitError
from coverfit.wording import counted

USUAL_TIMING = {"every": "auto", "update": "auto", "refit": None, "start": 0.4}


class SavedForecaster:
    """A forecaster with the files of one command, which are read as those of its fit were."""

    def __init__(
        self,
        model: coverfit.Forecaster,
        model_file: Path,
        data: list[str],
        reading: ReadOptions,
        outcomes: OutcomeOptions,
        planning: PlanOptions | None = None,
    ) -> None:
        if not data:
            raise CoverfitError(f"A forecaster stores no series. Name the history's file after {model_file}.")
        refuse("A forecaster weighs its series itself", weight=outcomes.weight)
        self.model, self.model_file, self.paths = model, model_file, expand(data)
        self.reading, self.outcomes, self.planning = reading, outcomes, planning or PlanOptions()

    def predict(self, output: Path | None, *, cover: Any, expected: bool, last: bool) -> None:
        write = writer_for(output)
        check_output(output, self._inputs, "table")
        with self._read() as (history, planned):
            if items := read_items(self.planning, history, self.reading):
                refuse("An order keeps the fitted share, or that of the items' column 'cover'", cover=cover)
                table = orders_table(self.model, history, planned, items)
            else:
                table = bounds_table(self.model, history, planned, cover=cover, expected=expected, last=last)
        write([table])
        if output is not None:
            tell(f"Wrote {counted(table.added.height, 'row')} to {output}.")

    def check(self) -> Any:
        with self._read() as (history, _):
            self._require_marks(history)
            return self.model.check(history.X, history.y, censored=history.censored)

    def update(self, output: Path) -> None:
        model, before = self.model, self.model.outcomes_
        with self._read() as (history, _):
            self._require_marks(history)
            model.update(history.X, history.y, censored=history.censored)
        # It is said once, and holds from then on. But one week without stock-outs forgets no column.
        marks = (model.layout_ or {}).get("censored")
        if self.outcomes.censored and (not marks or history.layout["censored"] not in (None, marks)):
            model.layout_ = history.layout
        new = counted(model.outcomes_ - before, "new outcome")
        tell(f"Counted {new}. The model has had {model.outcomes_:,} in all.")
        model.save(output)
        tell(f"Wrote the model to {output}.")

    def backtest(self, page: Path | None, **timing: Any) -> Any:
        if page is not None:
            given = {name: value != USUAL_TIMING[name] for name, value in timing.items()}
            refuse("The page replays the latest periods, with an update after each", **given)
            return self.report(page)
        refuse("Only the page of --output looks past the history", future=self.planning.future)
        timing = {name: int(each) if str(each).isdecimal() else each for name, each in timing.items()}
        with self._read() as (history, _):
            timing |= _supply(read_items(self.planning, history, self.reading))
            return coverfit.backtest(self.model, history.X, history.y, censored=history.censored, **timing)

    def report(self, output: Path) -> Any:
        """Returns the page's backtest."""
        check_output(output, self._inputs, "a page")
        with self._read() as (history, planned):
            items = read_items(self.planning, history, self.reading)
            return write_page(self.model, history, planned, items, output, self.paths)

    @property
    def _inputs(self) -> list[Path]:
        future, items = self.planning.future, self.planning.items
        return [self.model_file, *self.paths, *expand(future or ()), *expand(items or ())]

    @contextmanager
    def _read(self) -> Iterator[tuple[HistoryFile, pl.DataFrame | None]]:
        table, future = read_table(self.paths, self.reading), self.planning.future
        plan = None if future is None else read_second(future, self.reading)
        layout, target = self.model.layout_ or self._layout_from_python(), self.outcomes.target
        history = HistoryFile.read_like(table, layout, target=target, censored=self.outcomes.censored)
        tell_read(table.cells.height, table, table.notes)
        with naming_rows(X=history.table, future=plan):
            yield history, history.plan(plan) if plan else None

    def _require_marks(self, history: HistoryFile) -> None:
        """The library notices sales that stop at a bound, but not those that stop at stock in packs."""
        model = self.model
        if history.censored is None and model.side == "upper" and (model.total or model.fill_rate):
            raise _unmarked(f"{self.model_file} bounds the stock to hold", history)

    def _layout_from_python(self) -> dict[str, Any]:
        """The file must have the columns of the fit's `X` and `y`."""
        model, reading = self.model, self.model.model_.reading
        if (target := self.outcomes.target or model.target_name_) is None:
            raise CoverfitError(
                "The model was fitted on labels without a name. Name their column with --target."
            )
        shape = Shape(target, reading.time, reading.series, period=model.period)
        return {"shape": vars(shape), "columns": {name: {} for name in reading.known_ahead}}


def bounds_table(
    model: coverfit.Forecaster, history: HistoryFile, planned: Any, *, last: bool, **asked: Any
) -> Extended:
    """The coming periods' bounds, with the series as the file writes them."""
    forecasts = model.predict(history.X, history.y, planned, censored=history.censored, **asked)
    added = forecasts.columns[forecasts.columns.index("step") + 1 :]
    if last:
        forecasts = forecasts.filter(forecasts["step"] == forecasts["step"].max())
    written = history.as_written(forecasts.drop(added))
    return Extended.of(written, forecasts.select(added), history.layout, history.roles.by)


def read_items(planning: PlanOptions, history: HistoryFile, reading: ReadOptions) -> ItemsFile | None:
    """The file of `--items`, if any. A saved forecaster remembers its `--review`."""
    if planning.items is None:
        refuse("Only the orders of --items have a review period", review=planning.review is not None)
        return None
    review = history.layout.get("review", 1) if planning.review is None else planning.review
    items = ItemsFile.read(read_second(planning.items, reading), history, review)
    tell_read(items.products.height, items.table, items.table.notes)
    if history.censored is None and (empty := int((items.products["on_hand"] == 0).sum())):
        raise _unmarked(f"{items.table.name} has nothing on hand for {counted(empty, 'product')}", history)
    return items


def orders_table(
    model: coverfit.Forecaster, history: HistoryFile, planned: Any, items: ItemsFile
) -> Extended:
    """The items' own rows, each with its order."""
    X, y, cut = history.X, history.y, history.censored
    return items.with_orders(model.orders(X, y, items.products, planned, items.review, censored=cut))


def _unmarked(cause: str, history: HistoryFile) -> CoverfitError:
    return CoverfitError(
        f"{cause}, and {history.table.name} does not say which periods sold out. Sales that stop at the "
        "stock make every bound look large enough, so orders would shrink with each run. Mark those periods: "
        "--censored left=0 for a column of closing stock, or --censored sold_out=yes for one that you fill "
        "in from now on. If the file has all demand, also what went unserved, say --censored false."
    )


def _supply(items: ItemsFile | None) -> dict[str, Any]:
    return {"items": items.products, "review": items.review} if items else {}


def write_page(
    model: coverfit.Forecaster,
    history: HistoryFile,
    planned: Any,
    items: ItemsFile | None,
    path: Path,
    sources: list[Path],
) -> Any:
    X, y, cut, source = history.X, history.y, history.censored, files_name(*sources)
    result = coverfit.report.write_forecast(
        model, X, y, planned, censored=cut, path=path, source=source, **_supply(items)
    )
    if result.stock_replay:
        tell(result.stock_replay.headline)
    tell(f"Wrote the report to {path}.")
    return result
