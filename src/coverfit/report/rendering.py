"""Figures as images inside a page, and the page as a file."""

from __future__ import annotations

import base64
import datetime
import io
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coverfit.files import replacing
from coverfit.report.drawing import HEIGHT, INK, WIDTH
from coverfit.report.naming import said

PHONE_WIDTH = 3.5  # inches: a phone shows such a figure at about full size
_STYLE = {
    "svg.fonttype": "none",  # the browser sets the text, so names in any script show
    "svg.hashsalt": "coverfit",  # the same rows give the same file
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
}


@dataclass(frozen=True)
class Picture:
    """One figure, laid out twice, since a wide one would shrink past reading on a phone."""

    description: str
    wide: str  # a data address
    narrow: str


def picture(description: str, draw: Callable[..., Axes], height: float = HEIGHT) -> Picture:
    """`draw` takes the keyword `ax`."""
    return Picture(description, _image(draw, WIDTH, height), _image(draw, PHONE_WIDTH, height))


def write_page(path: str | os.PathLike[str], template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("coverfit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["said"] = said
    today = datetime.date.today()
    page = environment.get_template(template).render(
        version=version("coverfit"), date=f"{today.day} {today:%B %Y}", **values
    )
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))


def _image(draw: Callable[..., Axes], width: float, height: float) -> str:
    # A page looks the same whatever the user's own style, which is back in force afterwards.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        draw(ax=figure.add_subplot())
        drawn = io.BytesIO()
        figure.savefig(drawn, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()
