"""Figures that display themselves without pyplot, all with one look."""

import base64
import html
import io
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from labkit.ui.colours import INK

WIDTH = 9.0  # inches
NARROW = 5.4  # for a picture that has an explorer's time and counts beside it
COLUMN = 3.85  # for the figures of that time
_DPI = 100
_MOST_SHRUNK = 0.85  # on a page too narrow for that, a picture scrolls
_LINE = 0.19  # inches per line of small text

Legend = Mapping[str, str | Artist]  # for each label, a colour or a sample of what it names


@dataclass(frozen=True)
class Picture:
    """A finished figure. It has a white ground of its own, so it reads in a dark theme too."""

    title: str
    png: bytes = field(repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    caption: str = field(default="", repr=False)  # for an explorer to show beside it, as text

    @property
    def base64(self) -> str:
        return base64.b64encode(self.png).decode()

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data = {"image/png": self.base64, "text/plain": "<picture>"}
        return data, {"image/png": {"alt": self.title}}

    def as_html(self) -> str:
        """An image for a widget, with the title and the notes as its alt text."""
        words = f"{self.title}. {' '.join(self.notes)}".strip().encode(errors="replace").decode()
        least = int(_MOST_SHRUNK * int.from_bytes(self.png[16:20]))  # those bytes hold its width
        return (
            f'<div style="overflow-x: auto; margin: 2px 0">'
            f'<img class="labkit-picture" alt="{html.escape(words)}" '
            f'style="display: block; max-width: 100%; min-width: {least}px" '
            f'src="data:image/png;base64,{self.base64}"></div>'
        )


class Sheet:
    """A figure under construction: a title, panels placed in inches, a legend and notes.

    Placing panels by hand is several times quicker than a layout engine, which explorers need.
    """

    def __init__(
        self, title: str, height: float, notes: Iterable[str] = (), width: float = WIDTH
    ) -> None:
        self._title = title
        self._notes = tuple(notes)
        self._width, self._narrow = width, width < WIDTH
        size = 10 if self._narrow else 11.5
        heading = _wrapped(title, int(122 * (width - 0.3) / size))
        lines = [line for note in self._notes for line in _wrapped(note, int(14.1 * (width - 0.3)))]
        self._top = 0.2 + 0.019 * size * len(heading)
        self._legend_top = self._top + height - 0.34
        height += _LINE * self._narrow  # for the legend's second row
        self._height = self._top + height + _LINE * len(lines) + 0.1
        self.figure = Figure((width, self._height), _DPI, facecolor="white")
        self.text(0.15, -self._top + 0.12, "\n".join(heading), size=size, weight="bold")
        self.text(0.15, height, "\n".join(lines), size=9, linespacing=1.45)

    def text(self, left: float, top: float, text: str, **style: Any) -> None:
        x, y = left / self._width, 1 - (self._top + top) / self._height
        self.figure.text(x, y, text, va="top", color=INK, parse_math=False, **style)

    def panel(self, left: float, top: float, width: float, height: float, title: str = "") -> Axes:
        bottom = self._height - self._top - top - height
        box = (
            left / self._width,
            bottom / self._height,
            width / self._width,
            height / self._height,
        )
        axes = self.figure.add_axes(box, facecolor="white")
        axes.set_title(title, loc="left", size=10, y=1, parse_math=False)
        axes.tick_params(labelsize=8.5, length=2)
        axes.xaxis.label.set_fontsize(9)
        axes.yaxis.label.set_fontsize(9)
        axes.spines[["top", "right"]].set_visible(False)
        return axes

    def finish(self, legend: Legend | None = None) -> Picture:
        """A legend takes the last third of an inch of the height that the sheet was given."""
        if legend:
            self.figure.legend(
                [Patch(color=each) if isinstance(each, str) else each for each in legend.values()],
                list(legend),
                loc="upper left",
                bbox_to_anchor=(0.005, 1 - self._legend_top / self._height),
                ncols=3 if self._narrow else len(legend),
                frameon=False,
                fontsize=9,
                columnspacing=1.3,
                handlelength=1.4,
                handletextpad=0.5,
            )
        buffer = io.BytesIO()
        FigureCanvasAgg(self.figure).print_png(buffer, metadata={"Software": None})
        return Picture(self._title, buffer.getvalue(), self._notes)


def centred(axes: Axes, x: float, y: float, text: object, size: float = 9, **style: Any) -> None:
    style.setdefault("color", INK)
    axes.text(x, y, str(text), ha="center", va="center", size=size, parse_math=False, **style)


def inches(axes: Axes) -> tuple[float, float]:
    """A panel's width and height."""
    return axes.bbox.width / _DPI, axes.bbox.height / _DPI


def draw_cells(
    axes: Axes, colours: ArrayLike, labels: ArrayLike = (), size: float = 8.5, gap: float = 1
) -> None:
    """Fill the axes with a matrix of cells, `gap` points apart. Row 0 is at the top."""
    rows, columns = np.shape(colours)
    image = to_rgba_array(np.ravel(colours).tolist()).reshape(rows, columns, 4)
    axes.imshow(image, aspect="auto", interpolation="nearest")
    if gap:
        axes.vlines(np.arange(columns + 1) - 0.5, -0.5, rows - 0.5, color="white", lw=gap)
        axes.hlines(np.arange(rows + 1) - 0.5, -0.5, columns - 0.5, color="white", lw=gap)
    room = 72 * inches(axes)[0] / columns  # in points
    for (row, column), label in np.ndenumerate(np.atleast_2d(labels)):
        digits = len(str(label)) if str(label).isdigit() else 1
        centred(axes, column, row, label, min(size, 1.1 * room / digits))
    axes.spines[:].set_visible(False)


def _wrapped(text: str, length: int) -> list[str]:
    return textwrap.wrap(text, length, break_on_hyphens=False)
