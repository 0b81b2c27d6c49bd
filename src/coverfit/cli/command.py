"""What every command shares: groups of options, plain messages, and the exit status."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import io
import json
import logging
import os
import re
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, get_origin

import typer

from coverfit.errors import CoverfitError, log
from coverfit.wording import SPELLING

BAD_INPUT = 2
CRASHED = 70  # Python's own status would be 1, which `check` uses for a broken promise
CLOSED_PIPE = 141  # what a shell reports for a program that the pipe's signal ended
TERMINATED = 143
# PyTorch, ONNX Runtime, LightGBM and the loader each have an error of their own for it.
NO_MEMORY = re.compile(r"(?i)allocate memory|out of memory|bad.alloc|failed to (allocate|map segment)")
RENAMED = {"sample_weight": "weight", "random_state": "seed"}
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def command(function: Callable[..., None]) -> Callable[..., None]:
    """`function` as Typer needs it.

    A parameter whose type is a dataclass stands for one option per field, so that commands share a group
    of options by naming it. Bad input ends in one message and exit status 2.
    """
    parameters = inspect.signature(function, eval_str=True).parameters
    groups = {name: _options_in(given.annotation) for name, given in parameters.items()}

    @functools.wraps(function)
    def run(**options: Any) -> None:
        with _reporting():
            for name, members in groups.items():
                if values := {member.name: options.pop(member.name) for member in members}:
                    options[name] = parameters[name].annotation(**values)
            function(**options)

    members = (member for name, given in parameters.items() for member in groups[name] or [given])
    flat = [member.replace(kind=inspect.Parameter.KEYWORD_ONLY) for member in members]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {member.name: member.annotation for member in flat}
    return run


def _options_in(group: type) -> list[inspect.Parameter]:
    """A dataclass's fields that are annotated as options. Any other type has none."""
    fields = inspect.signature(group, eval_str=True).parameters if dataclasses.is_dataclass(group) else {}
    return [field for field in fields.values() if get_origin(field.annotation) is Annotated]


def is_first_process() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) == 1 or os.environ.get("RANK", "0") == "0"


def tell(message: str) -> None:
    """A message for the user, on standard error."""
    print(_printable(message), file=sys.stderr)


def show(result: Any, as_json: bool = False) -> None:
    """A command's result, on standard output."""
    print(_printable(json.dumps(result.to_dict(), indent=2) if as_json else str(result)), flush=True)


@contextmanager
def _reporting() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a group's name may not suit the terminal
    told: set[str] = set()

    def tell_once(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in told and is_first_process():
            told.add(str(message))
            tell(f"Warning: {message}")

    # Of a launcher's processes, only the first tells how the work goes.
    notes, spelling, level = _Notes(), SPELLING.set(_as_option), log.level
    log.addHandler(notes)
    log.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    try:
        with warnings.catch_warnings(), _stopping_cleanly():
            warnings.showwarning = tell_once
            yield
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(CLOSED_PIPE) from None
    except CoverfitError as error:
        tell(f"Error: {error}")
        raise typer.Exit(BAD_INPUT) from None
    except _Terminated:
        tell("Stopped by SIGTERM. No file was left half written.")
        raise typer.Exit(TERMINATED) from None
    except (typer.Exit, typer.Abort):
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or NO_MEMORY.search(str(error)):
            tell("Error: There is not enough memory. Allow more, or use fewer rows or columns.")
            raise typer.Exit(BAD_INPUT) from None
        if isinstance(error, OSError):
            tell(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
            raise typer.Exit(BAD_INPUT) from None
        traceback.print_exc()
        raise typer.Exit(CRASHED) from None
    finally:
        SPELLING.reset(spelling)
        log.removeHandler(notes)
        log.setLevel(level)


class _Terminated(BaseException):
    """Like an interrupt, it passes every `except Exception`."""


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Make SIGTERM unwind the command, so that its drafts and temporary files are removed."""
    # A launcher's process may be waiting for another inside PyTorch, where no handler would run.
    if threading.current_thread() is not threading.main_thread() or os.environ.get("WORLD_SIZE", "1") != "1":
        yield
        return

    def stop(*_: Any) -> None:
        raise _Terminated

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


def _as_option(name: str, value: Any) -> str:
    """A parameter of the library as a user of the command knows it."""
    if name == "n_samples":  # the words that scikit-learn's checks look for
        return f"there are {value:,}"
    if name == "monotone":
        return "--increasing or --decreasing"
    option = name if name.startswith("--") else f"--{RENAMED.get(name, name).replace('_', '-')}"
    return option if value is ... or value is True else f"{option} {value}"


def _printable(text: str) -> str:
    """A cell's control characters must not reach the terminal, which would obey them."""
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
