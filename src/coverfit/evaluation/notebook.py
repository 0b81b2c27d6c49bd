"""How a certificate and an evaluation look in a notebook. All text is escaped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from coverfit.evaluation.coverage import Coverage
from coverfit.evaluation.numbers import share_text
from coverfit.evaluation.summary import findings, range_text
from coverfit.promise.certificate import Certificate, Tally
from coverfit.promise.terms import percent
from coverfit.promise.wording import sentence

if TYPE_CHECKING:
    from coverfit.evaluation.evaluation import Evaluation

MOST_ROWS = 50
# No colours, so that light and dark themes both work. The classes keep MathJax off a user's dollar signs.
_FRAME = '<div class="tex2jax_ignore mathjax_ignore" style="max-width:52em;line-height:1.45">{}</div>'


def certificate_html(certificate: Certificate) -> str:
    promise, *notes = repr(certificate).split("\n")
    parts = [f"<p><strong>{_text(promise)}</strong></p>", *(f"<div>{_text(note)}</div>" for note in notes)]
    if certificate.groups:
        rows = "Training rows" if certificate.holds_on == "training" else "Calibration rows"
        header = ["Group", "Share", rows, "Required", "Covered"]
        parts.append(
            _folded("Counts by group", header, map(_tally, certificate.groups), len(certificate.groups))
        )
    return _FRAME.format("".join(parts))


def evaluation_html(evaluation: Evaluation) -> str:
    parts = [f"<p><strong>Promise: {_text(sentence(evaluation.promise))}</strong></p>"]
    forecast = evaluation.promise.holds_on == "new"
    for result in evaluation.results:
        if len(evaluation.results) > 1:
            parts.append(f"<p><strong>For {percent(result.share)}</strong></p>")
        parts += [
            f"<div><strong>{_text(topic)}:</strong> {_text(text)}</div>"
            for topic, text in findings(evaluation, result)
        ]
        tables: list[tuple[str, Sequence[Coverage]]] = [
            (f"By {column}, least covered first", sorted(groups, key=lambda group: group.coverage))
            for column, groups in result.groups.items()
        ]
        tables += [("Over time", result.periods), ("Weakest slices found by search", result.slices)]
        header = ["", "Rows", "Covered", "Share", "Allowing for chance"][: 4 + forecast]
        parts += [
            _folded(title, header, (_cells(part)[: len(header)] for part in rows), len(rows))
            for title, rows in tables
            if rows
        ]
    return _FRAME.format("".join(parts))


def _cells(part: Coverage) -> list[str]:
    return [part.name, f"{part.rows:,}", f"{part.covered:,}", share_text(part.coverage), range_text(part)]


def _tally(tally: Tally) -> list[str]:
    return [
        f"{tally.column} {tally.group}",
        percent(tally.share) if tally.share else "",
        f"{tally.rows:,}",
        "pooled" if tally.pooled else f"{tally.required:,}",
        f"{tally.covered:,}",
    ]


def _folded(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], count: int) -> str:
    lines = [_line("th", header), *(_line("td", row) for _, row in zip(range(MOST_ROWS), rows, strict=False))]
    more = f"<div>and {count - MOST_ROWS:,} more</div>" if count > MOST_ROWS else ""
    return f"<details><summary>{_text(title)}</summary><table>{''.join(lines)}</table>{more}</details>"


def _line(tag: str, cells: Sequence[str]) -> str:
    sides = ["left", *["right"] * (len(cells) - 1)]
    parts = (
        f'<{tag} style="text-align:{side};padding:0.2em 0.6em">{_text(cell)}</{tag}>'
        for side, cell in zip(sides, cells, strict=True)
    )
    return f"<tr>{''.join(parts)}</tr>"


def _text(text: str) -> str:
    # Some notebooks look for formulas despite the classes, but none across elements.
    return escape(text).replace("$", "<span>$</span>")
