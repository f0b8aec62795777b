"""A tensor with some of its elements marked: what an exercise checker shows on failure."""

from collections.abc import Mapping

import numpy as np
import torch
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch, Rectangle

from labkit.sim.memory import Index
from labkit.ui.footprint import Layout
from labkit.ui.picture import INK, PALE, RED, RIGHT, WIDTH, WRONG, YELLOW, Picture, Sheet
from labkit.ui.text import counted

_MOST_NUMBERS = 200
_CHARACTER = 0.075  # inches


def wrong_elements(
    name: str,
    actual: torch.Tensor,
    expected: torch.Tensor,
    wrong: torch.Tensor,
    unwritten: torch.Tensor,
) -> Picture:
    """Colour each element as right, wrong or never written, with its value if there is room."""
    layout = Layout(tuple(actual.shape))
    image = np.ones((layout.rows * layout.columns, 3))
    kinds = {
        "right": (RIGHT, ~wrong),
        "wrong": (WRONG, wrong),
        "never written": (YELLOW, unwritten),
    }
    for colour, where in kinds.values():
        image[: actual.numel()][where.flatten().numpy()] = to_rgb(colour)
    texts = {}
    if actual.numel() <= _MOST_NUMBERS and layout.columns <= 20:
        cells = zip(
            *(t.flatten().tolist() for t in (actual, expected, wrong, unwritten)), strict=True
        )
        for i, (got, wanted, is_wrong, is_unwritten) in enumerate(cells):
            value = "–" if is_unwritten else f"{got:.4g}"
            texts[i] = f"{value}\n({wanted:.4g})" if is_wrong else value
    note = (
        "Each cell has your value and, if that is wrong, the right one in brackets."
        if texts
        else ""
    )
    count = int(wrong.sum())
    title = f"{name}: {count} of {counted(actual.numel(), 'element')} "
    title += "is not right" if count == 1 else "are not right"
    legend = {label: colour for label, (colour, _) in kinds.items()}
    return _draw(title, layout, image, texts, legend, note)


def culprit(name: str, shape: tuple[int, ...], index: Index, problem: str) -> Picture:
    """Mark one element, which may lie outside the tensor."""
    layout = Layout(shape)
    image = np.ones((layout.rows * layout.columns, 3))
    image[: int(np.prod(shape))] = to_rgb(PALE)
    row, column = (int(at) for at in layout.place(np.array(index)[: len(shape), None])[:, 0])
    if shape and not layout.folded:  # an index past the end of its row is drawn beside that row
        row, column = row - index[-1] // layout.columns, index[-1]
    near = abs(row) < layout.rows + 16 and abs(column) < layout.columns + 32
    note = "" if near else "It is too far outside to draw."
    legend = {f"the elements of {name}": PALE, problem: RED}
    title = f"{name}{list(index)} is {problem}"
    return _draw(title, layout, image, {}, legend, note, (row, column) if near else None)


def _draw(
    title: str,
    layout: Layout,
    image: np.ndarray[tuple[int, ...], np.dtype[np.float64]],
    texts: Mapping[int, str],
    legend: Mapping[str, str],
    note: str,
    mark: tuple[int, int] | None = None,
) -> Picture:
    row, column = mark or (0, 0)
    top, bottom = min(row, 0) - 0.5, max(row + 1, layout.rows) - 0.5
    left, right = min(column, 0) - 0.5, max(column + 1, layout.columns) - 0.5
    cell = 0.42 if texts else 0.25
    longest = max((len(line) for text in texts.values() for line in text.split()), default=0)
    wide = max(cell, _CHARACTER * longest)
    across, down = min(wide * (right - left), WIDTH - 1), min(cell * (bottom - top), 4.2)
    texts = texts if down / (bottom - top) > 0.3 else {}
    sheet = Sheet(title, down + 0.95, [note])
    axes = sheet.panel(0.7, 0.1, across, down)
    axes.imshow(
        image.reshape(layout.rows, layout.columns, 3), aspect="auto", interpolation="nearest"
    )
    if max(layout.rows, layout.columns) <= 100:
        axes.vlines(np.arange(left, right), top, bottom, color="white", lw=1)
        axes.hlines(np.arange(top, bottom), left, right, color="white", lw=1)
    for i, text in texts.items():
        y, x = divmod(i, layout.columns)
        axes.text(x, y, text, ha="center", va="center", size=8, color=INK)
    if mark:
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, color=RED, zorder=3))
    axes.set(xlim=(left, right), ylim=(bottom, top))
    layout.label(axes)
    sheet.legend(Patch(color=colour, label=label) for label, colour in legend.items())
    return sheet.finish()
