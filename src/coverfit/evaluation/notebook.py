"""How a certificate and an evaluation look in a notebook. All text is escaped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jinja2
import markupsafe

from coverfit.promise.certificate import Certificate, Tally
from coverfit.wording import percent, share_text

MOST_ROWS = 50
# No colours, so that light and dark themes both work. The classes keep MathJax off a user's dollar signs.
_TEMPLATE = """
<div class="tex2jax_ignore mathjax_ignore" style="max-width:52em;line-height:1.45">
<p><strong>Promise: {{ promise }}</strong></p>
{% for block in blocks %}
{% if block.title %}<p><strong>{{ block.title }}</strong></p>{% endif %}
{% for topic, text in block.lines %}
<div>{% if topic %}<strong>{{ topic }}:</strong> {% endif %}{{ text }}</div>
{% endfor %}
{% for title, rows in block.tables %}
<details><summary>{{ title }}</summary><table>
{% for row in rows[: most + 1] %}{% set tag = "th" if loop.first else "td" %}
<tr>{% for cell in row %}
{% set side = "left" if loop.first else "right" %}
<{{ tag }} style="text-align:{{ side }};padding:0.2em 0.6em">{{ cell }}</{{ tag }}>
{% endfor %}</tr>
{% endfor %}
</table>{% if rows[most + 1 :] %}<div>and {{ "{:,}".format(rows | length - most - 1) }} more</div>{% endif %}
</details>
{% endfor %}
{% endfor %}
</div>"""


class Block(NamedTuple):
    title: str
    lines: Sequence[tuple[str, str]]  # a topic, which may be empty, and its text
    tables: Sequence[tuple[str, Sequence[Sequence[str]]]]  # a title, and rows with the header first


def promise_html(statement: str, blocks: Iterable[Block]) -> str:
    template = jinja2.Template(_TEMPLATE, autoescape=True, finalize=_apart, trim_blocks=True)
    return template.render(promise=statement, blocks=blocks, most=MOST_ROWS)


def certificate_html(certificate: Certificate) -> str:
    rows = "Training rows" if certificate.holds_on == "training" else "Calibration rows"
    figures = ["Met in full", "Demand met"] if certificate.promise.fill_rate else ["Required", "Covered"]
    table = [["Group", "Share", rows, *figures], *map(_tally, certificate.groups)]
    lines = [("", line) for line in certificate.details]
    return promise_html(
        certificate.statement, [Block("", lines, [("Counts by group", table)] if table[1:] else [])]
    )


def _tally(tally: Tally) -> list[str]:
    cells = [f"{tally.column} {tally.group}", percent(tally.share) if tally.share else "", f"{tally.rows:,}"]
    if tally.fill_rate is not None:
        return [*cells, f"{tally.covered:,}", share_text(tally.fill_rate) + ", pooled" * tally.pooled]
    return [*cells, "pooled" if tally.pooled else f"{tally.required:,}", f"{tally.covered:,}"]


def _apart(text: str) -> markupsafe.Markup:
    # Some notebooks look for formulas despite the classes, but none across elements.
    return markupsafe.escape(text).replace("$", markupsafe.Markup("<span>$</span>"))
