"""What every command shares: groups of options, plain messages, and the exit status."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import io
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from coverfit.errors import CoverfitError

BAD_INPUT = 2
CRASHED = 70  # Python's own status would be 1, which `check` uses for a broken promise
CLOSED_PIPE = 141  # what a shell reports for a program that the pipe's signal ended
# The library's messages name its parameters, which a user of the command knows as options.
WORDS = "cover|count|side|loss|learner|solver|device|limits|confidence|every|update|delay|refit|start"
PARAMETER = re.compile(
    r"(?<![\w'/.-])((?:holds_on|round_to|calibration_size|sample_weight|random_state)\b(?![./\\-]\w)"
    rf"|(?:{WORDS})(?==)|^(?:{WORDS})(?= must | is | '))(=(?:'([\w:]+)')?)?"
)
PYTHON_WORDS = {"but n_samples=": "but there are ", ", or None;": ";"}
RENAMED = {"sample_weight": "weight", "random_state": "seed"}
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def command(function: Callable[..., None]) -> Callable[..., None]:
    """`function` as Typer needs it.

    A parameter whose type is a dataclass stands for one option per field, so that commands share a group
    of options by naming it. Bad input ends in one message and exit status 2.
    """
    parameters = inspect.signature(function, eval_str=True).parameters
    groups: dict[str, Any] = {
        name: given.annotation
        for name, given in parameters.items()
        if dataclasses.is_dataclass(given.annotation)
    }

    @functools.wraps(function)
    def run(**options: Any) -> None:
        with _reporting():
            for name, group in groups.items():
                options[name] = group(
                    **{field.name: options.pop(field.name) for field in dataclasses.fields(group)}
                )
            function(**options)

    flat = [
        member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, given in parameters.items()
        for member in (
            inspect.signature(groups[name], eval_str=True).parameters.values() if name in groups else [given]
        )
    ]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {member.name: member.annotation for member in flat}
    return run


def tell(message: str) -> None:
    """A message for the user, on standard error."""
    print(_printable(message), file=sys.stderr)


def show(result: object) -> None:
    """A command's result, on standard output."""
    print(_printable(str(result)), flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextmanager
def _reporting() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a group's name may not suit the terminal
    told: set[str] = set()

    def tell_once(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in told:
            told.add(str(message))
            tell(f"Warning: {_with_options(str(message))}")

    try:
        with warnings.catch_warnings():
            warnings.showwarning = tell_once
            yield
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(CLOSED_PIPE) from None
    except CoverfitError as error:
        tell(f"Error: {_with_options(str(error))}")
        raise typer.Exit(BAD_INPUT) from None
    except OSError as error:
        tell(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
        raise typer.Exit(BAD_INPUT) from None
    except (typer.Exit, typer.Abort):
        raise
    except Exception:
        traceback.print_exc()
        raise typer.Exit(CRASHED) from None


def _with_options(message: str) -> str:
    def option(match: re.Match[str]) -> str:
        name = RENAMED.get(match[1], match[1]).replace("_", "-")
        return f"--{name}" + (f" {match[3] or ''}" if match[2] else "")

    for words, plain in PYTHON_WORDS.items():
        message = message.replace(words, plain)
    return PARAMETER.sub(option, message)


def _printable(text: str) -> str:
    """A cell's control characters must not reach the terminal, which would obey them."""
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
