"""The progress bar."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rich.progress
from rich.console import Console

from coverfit.learners.task import Progress
from coverfit.nn import processes


@contextmanager
def progress_bar(verbose: Any) -> Iterator[Progress]:
    """With "auto", a bar shows on a terminal and in a notebook, never in a pipe."""
    console = Console(stderr=True)
    watched = console.is_jupyter or console.file.isatty()
    if not (watched if verbose == "auto" else verbose) or processes.rank() > 0:
        yield lambda stage, done: None
        return
    columns = (
        rich.progress.TextColumn("{task.description:<28}"),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    with rich.progress.Progress(*columns, console=console, transient=watched, redirect_stdout=False) as bar:
        # Slightly over 1, since a bar that is full at the end of one stage would stop its clock.
        task = bar.add_task("Preparing", total=1.001)
        yield lambda stage, done: bar.update(task, description=stage, completed=done)
        bar.update(task, description="Done", completed=1.001)
