"""The look that all figures share, and text that stays text."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure, SubFigure

from embryodb.core.errors import EmbryoDBError
from embryodb.core.text import printable
from embryodb.viewer.palettes import GENES

Canvas = Figure | SubFigure
Size = tuple[float, float]

PAGE = 180  # millimetres: two columns of a journal
LARGEST = 2000
LACKING = "The font lacks some letters of the names. They show as boxes, except in an SVG file."
MM_PER_INCH = 25.4
INK, GREY, PALE = "#222222", "#8c8c8c", "#cfcfcf"
RED, BLUE = GENES[1:3]
STYLE: Any = {
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "font.size": 7,
    "axes.titlesize": 8,
    "figure.titlesize": 8,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    **{f"{axis}tick.major.{name}": value for axis in "xy" for name, value in (("width", 0.6), ("size", 2.5))},
    "figure.constrained_layout.wspace": 0.05,
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    "legend.handlelength": 1.3,
    "legend.columnspacing": 1.2,
    "text.usetex": False,
    "text.parse_math": True,  # which is what takes the backslash of `literal` away again
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # text that an illustrator's program can edit
    "svg.fonttype": "none",
    "svg.hashsalt": "embryodb",
}


class PaperFigure(Figure):
    """A figure that keeps its style when it is saved, and shows in a notebook without pyplot."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "Glyph")
            super().savefig(*arguments, **options)
        # matplotlib warns of each missing letter each time, with a line of our source.
        messages = (str(one.message) for one in caught)
        for message in dict.fromkeys(LACKING if one.startswith("Glyph") else one for one in messages):
            logging.getLogger("embryodb").warning("%s", message)

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png", dpi=140)
        return picture.getvalue()


@contextmanager
def drawing(into: Canvas | None, size: Size | None, usual: Size) -> Iterator[Canvas]:
    """The caller's figure or a new one, to be drawn on in our style."""
    if size and (len(size) != 2 or not all(30 <= side <= LARGEST for side in size)):
        raise EmbryoDBError(
            f"A size is a width and a height of 30 to {LARGEST} mm, such as 180,90; not {size}."
        )
    size = size or usual
    with matplotlib.rc_context(STYLE):
        yield into or PaperFigure((size[0] / MM_PER_INCH, size[1] / MM_PER_INCH), layout="constrained")


def points_of(canvas: Canvas) -> Size:
    """The width and the height, in the points that fonts and lines are measured in."""
    return canvas.bbox.width * 72 / canvas.dpi, canvas.bbox.height * 72 / canvas.dpi


def literal(name: str, longest: int = 40) -> str:
    """A user's name as matplotlib must be given it: no formula, no control character, and not too long."""
    name = printable(name)
    if len(name) > longest:
        name = f"{name[: longest // 2]}…{name[1 - longest // 2 :]}"
    return name.replace("$", r"\$")
