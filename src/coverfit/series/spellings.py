"""Weeks, months and quarters as people type them: 2024-W05, 199024, 2021.01, Jan-00 or Q1 2024."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime

import numpy as np

from coverfit.errors import CoverfitError
from coverfit.tables.table import Column
from coverfit.wording import row_names

_YEAR, _NUMBER = r"(?P<year>(19|2[012])\d\d)", r"(?P<letter>[wqm]?)(?P<number>\d\d?)"
FORMS = [
    re.compile(form)
    for form in (
        rf"{_YEAR}(?P<mark>[-./ ]|(?=[wqm]|\d\d)){_NUMBER}",
        rf"{_NUMBER}(?P<mark>[-/ ]){_YEAR}",
        r"(?P<name>[a-z]{3})[a-z]*[-/ ](?P<year>\d\d|\d{4})",
        rf"{_YEAR}(?P<month>[01]\d)(?P<day>[0-3]\d)",
    )
]
LETTERS = {"w": "week", "q": "quarter", "m": "month"}
MOST = 0.9  # of the distinct values; the others may be slips


def fields_of(text: str) -> dict[str, str]:
    """Empty for text that is in none of the forms."""
    matches = (form.fullmatch(text.strip().lower()) for form in FORMS)
    return next((match.groupdict() for match in matches if match), {})


def spelling_of(column: Column) -> str | None:
    """Whether most of the column's values are typed as a "week", "month", "quarter" or "day"."""
    words = () if column.kind == "date" else _as_text(column).words
    words = words[:: len(words) // 1000 + 1]
    found = [each for each in map(fields_of, words) if each and 1 <= int(each.get("number", 1)) <= 53]
    if not found or len(found) < min(MOST * len(words), max(len(words) - 1, 1)):
        return None
    if "number" not in (first := found[0]):
        return "day" if "day" in first else "month"
    if first["mark"] == "." and not any(int(each.get("number", 0)) % 5 for each in found):
        return None  # parts of a year, such as 2021.25
    if first["letter"]:
        return LETTERS[first["letter"]]
    if sum(int(each.get("number", 1)) > 12 for each in found) > (len(found) > 13):
        return "week"
    if not first["mark"] and len({each["year"] for each in found}) == 1:
        raise CoverfitError(
            f"The values of {column.name!r}, such as {words[0]}, may be weeks or months. Write them as "
            "2024-W05 or as 2024-05."
        )
    return "month"


def first_days(column: Column, spelling: str, source: str = "X") -> Column:
    """The dates on which the periods start. Weeks are those of ISO 8601."""
    text = _as_text(column)
    days = np.array([*(_first_day(word, spelling) for word in text.words), None], "datetime64[us]")
    if len(wrong := np.flatnonzero(np.isnat(days[text.values]) & ~text.missing)):
        raise CoverfitError(
            f"{row_names(wrong[:1], source)} has {column.name!r} {text.words[text.values[wrong[0]]]}, which "
            f"is no {spelling} of the calendar. Correct it, or give dates."
        )
    return Column(column.name, "date", days[text.values])


def _as_text(column: Column) -> Column:
    """October's 2021.10 gets back the 0 that it lost as a number, unless the column has it written out."""
    text = column.as_text()
    if any(word.endswith(".10") for word in text.words):
        return text
    return replace(text, words=[word + "0" * (word[4:-1] == ".") for word in text.words])


def _first_day(word: str, spelling: str) -> date | None:
    fields = fields_of(word)
    with suppress(KeyError, ValueError):
        year = fields["year"]
        if "name" in fields:
            return datetime.strptime(f"{fields['name']} {year}", "%b %Y" if year[2:] else "%b %y").date()
        if "day" in fields:
            return date(int(year), int(fields["month"]), int(fields["day"]))
        number, spelling = int(fields["number"]), LETTERS.get(fields["letter"], spelling)
        if spelling == "week":
            return date.fromisocalendar(int(year), number, 1)
        return date(int(year), 3 * number - 2 if spelling == "quarter" else number, 1)
    return None
