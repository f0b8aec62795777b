"""The book's one look: its colours, and figures that display themselves without pyplot."""

import base64
import html
import io
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, YELLOW = "#56B4E9", "#F0E442"
INK, GREY, PALE = "#222222", "#8a8a8a", "#eeeeee"
# Lighter, so that black digits show on them. Nine, so a power-of-two grid never lines them up.
PROGRAM_COLOURS = (
    "#8ecbf0",
    "#f3c566",
    "#66c5ab",
    "#e0afca",
    "#f5ee8e",
    "#eb9e66",
    "#b5b5e6",
    "#b8de8f",
    "#d2b48c",
)
PART_COLOURS = ("#e4d7f2", "#b99bdb", "#f3dcea", "#d29ac0")  # for one program's warps or accesses
RIGHT, WRONG = PROGRAM_COLOURS[0], "#f08a4b"  # for elements that are as they should be, or not

WIDTH = 9.0  # inches
NARROW = 5.4  # for a picture that has an explorer's time and reason beside it
_DPI = 100
_LINE = 0.19  # inches per line of small text


@dataclass(frozen=True)
class Picture:
    """A finished figure. It has a white ground of its own, so it reads in a dark theme too."""

    title: str
    png: bytes = field(repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    caption: str = field(default="", repr=False)  # for an explorer to show beside it, as text

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data = {"image/png": base64.b64encode(self.png).decode(), "text/plain": "<picture>"}
        return data, {"image/png": {"alt": self.title}}

    def _as_html(self) -> str:
        """For a widget. Its title and notes are its alt text."""
        words = f"{self.title}. {' '.join(self.notes)}".strip().encode(errors="replace").decode()
        return (
            f'<img class="labkit-picture" alt="{html.escape(words)}" style="max-width: 100%" '
            f'src="data:image/png;base64,{base64.b64encode(self.png).decode()}">'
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

    def legend(self, entries: Iterable[Artist]) -> None:
        """It starts a third of an inch above the end of the height that the sheet was given."""
        handles = list(entries)
        self.figure.legend(
            handles=handles,
            loc="upper left",
            bbox_to_anchor=(0.005, 1 - self._legend_top / self._height),
            ncols=3 if self._narrow else max(len(handles), 1),
            frameon=False,
            fontsize=9,
            columnspacing=1.3,
            handlelength=1.4,
            handletextpad=0.5,
        )

    def finish(self) -> Picture:
        buffer = io.BytesIO()
        FigureCanvasAgg(self.figure).print_png(buffer, metadata={"Software": None})
        return Picture(self._title, buffer.getvalue(), self._notes)


def _wrapped(text: str, length: int) -> list[str]:
    return textwrap.wrap(text, length, break_on_hyphens=False)
