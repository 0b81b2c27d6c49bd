"""The two ways in which `coverfit fit` reads and trains: whole in memory, or streaming."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coverfit.cli.data import Labelled, Roles, keep_layout, known_rows, tell_columns
from coverfit.cli.inputs import Files
from coverfit.cli.running import counted, tell
from coverfit.errors import CoverfitError
from coverfit.tables.memory import most_bytes
from coverfit.tables.parts import Parts
from coverfit.tables.reading.files import are_parquet, parquet_table, read_batches
from coverfit.tables.reading.layout import Layout, typed

# PyTorch takes seconds to import, so that waits until the files are known to be sound.
if TYPE_CHECKING:
    from coverfit.estimator import BoundRegressor
    from coverfit.fitting.observed import Observed
    from coverfit.fitting.streaming.source import Source

MOST_ROWS_WHOLE = 1_000_000
MOST_BYTES_WHOLE = 2**28


def streams(files: Files, parameters: dict[str, Any], wanted: bool | None) -> bool:
    """`wanted` is the user's choice, if they made one."""
    has_peers = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if has_peers and wanted is False:
        raise CoverfitError("Several processes always stream. Leave out --no-stream.")
    if has_peers or wanted is not None:
        return has_peers or bool(wanted)
    can_stream = parameters["learner"] in ("auto", "network") and parameters["solver"] != "alternating"
    if not can_stream or files.columns.time is not None or not are_parquet(files.paths):
        return False
    parts = Parts(files.paths)
    return parts.rows > MOST_ROWS_WHOLE or parts.bytes_in_memory > min(MOST_BYTES_WHOLE, most_bytes())


def fit_whole(
    files: Files, parameters: dict[str, Any], output: Path
) -> tuple[BoundRegressor, Labelled | None]:
    """The saved model, and the test rows."""
    roles, rows = files.read_whole()
    held_out, unseen = files.read_others(roles, rows.layout)
    model = roles.estimator(parameters)
    model.fit(rows.X, rows.y, rows.weights, calibration=held_out and held_out.arguments)
    keep_layout(model, rows.layout)
    model.save(output)
    return model, unseen


def fit_streaming(
    files: Files, parameters: dict[str, Any], output: Path, checkpoint_seconds: float
) -> tuple[BoundRegressor, Labelled | None] | None:
    """As `fit_whole`. Of several processes, only the first speaks, saves and returns the model."""
    from coverfit.estimator import fit_source
    from coverfit.fitting.observed import Observed
    from coverfit.fitting.settings import Settings
    from coverfit.fitting.streaming.checkpoint import Checkpoint
    from coverfit.fitting.streaming.source import Source
    from coverfit.nn import team

    checkpoint = Checkpoint(output.with_name(f"{output.name}.checkpoint"), checkpoint_seconds, tell)
    settings = Settings.of(parameters | {"by": None, "time": None})
    with team.joined(settings.device_for(sys.maxsize)):
        is_first = team.rank() == 0
        with redirect_stderr(sys.stderr if is_first else io.StringIO()):
            if are_parquet(files.paths):
                roles, layout, source = _parquet_source(files)
            else:
                roles, rows = files.read_whole()
                layout, source = rows.layout, Source.of(Observed.of(*rows.arguments))
            held_out, unseen = files.read_others(roles, layout)
            if parameters["learner"] == "auto":
                tell("The default trees need all rows in memory at once, so the streaming network is used.")
            given = None if held_out is None else Source.of(Observed.of(*held_out.arguments))
            model = fit_source(roles.estimator(parameters), source, given, checkpoint, roles.target)
    if not is_first:
        return None
    keep_layout(model, layout)
    model.save(output)
    checkpoint.path.unlink(missing_ok=True)
    return model, unseen


def _parquet_source(files: Files) -> tuple[Roles, Layout, Source]:
    from coverfit.fitting.observed import Observed
    from coverfit.fitting.streaming.source import Source

    parts, options = Parts(files.paths), files.reading.for_file()
    first = next(read_batches(files.paths, options))
    roles = Roles.choose(first, files.columns)
    names = [*roles.features, roles.target, *filter(None, [roles.weight])]
    layout = typed(first, names, roles.layout())[1]
    tell(f"Streaming {counted(parts.rows, 'row')} from {parts.name}.")
    tell_columns(first, roles, layout)

    def read(start: int, stop: int) -> Iterator[Observed]:
        for cells in parts.between(start, stop):
            table = parquet_table(parts, cells, options, rows_before=start)
            rows = known_rows(table, roles, roles.layout(), files.columns.drop_missing_target)
            start += cells.height
            if len(rows.y) and (rows.weights is None or rows.weights.sum()):
                yield Observed.of(*rows.arguments)

    # One batch may lack a column's values, so later files are read by the kinds that the encoder found.
    settled = {name: layout["columns"][name] for name in roles.layout()["columns"]}
    return roles, layout | {"columns": settled}, Source(parts.rows, read)
