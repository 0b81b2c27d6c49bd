"""A page calls its rows what the user calls them: parcels, jobs, people."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from coverfit.errors import CoverfitError
from coverfit.wording import setting

_ROW = r"\b(?P<article>[Aa] )?(?P<word>[Rr]ows?)\b"
_NAMING: ContextVar[tuple[re.Pattern[str], str, str] | None] = ContextVar("naming", default=None)


@contextmanager
def naming_rows(row_name: Any, names: Iterable[str | None]) -> Iterator[None]:
    """`row_name` is "parcel" or "person,people". `names` are the user's own, which `said` leaves alone."""
    if not isinstance(row_name, str) or not re.fullmatch(r"\s*[^,\s][^,]*(,\s*[^,\s][^,]*)?", row_name):
        raise CoverfitError(
            f"{setting('row_name')} must be a word such as 'parcel', or two such as 'person,people'; got "
            f"{row_name!r}."
        )
    one, _, many = (part.strip() for part in row_name.partition(","))
    own = sorted({name for name in names if name and re.search(_ROW, name)}, key=len, reverse=True)
    pattern = re.compile("|".join([*(rf"{re.escape(name)}(?!\w)" for name in own), _ROW]))
    token = _NAMING.set((pattern, one, many or _plural(one)))
    try:
        yield
    finally:
        _NAMING.reset(token)


def said(text: str) -> str:
    """`text` with the page's name for a row."""
    if (naming := _NAMING.get()) is None:
        return text
    pattern, one, many = naming

    def named(found: re.Match[str]) -> str:
        if not (word := found["word"]):
            return found[0]
        name, article = many if word.endswith("s") else one, found["article"] or ""
        if article and name[0].lower() in "aeio":
            article = f"{article[0]}n "
        return article + (name[0].upper() + name[1:] if word[0] == "R" else name)

    return pattern.sub(named, text)


def _plural(noun: str) -> str:
    if re.search("[^aeiou]y$", noun):
        return f"{noun[:-1]}ies"
    return f"{noun}es" if noun.endswith(("s", "x", "ch", "sh")) else f"{noun}s"
