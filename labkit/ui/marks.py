"""A tensor with some of its elements marked: what an exercise checker shows on failure."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from matplotlib.patches import Rectangle

from labkit._tables import counted
from labkit.sim.memory import Index
from labkit.ui.colours import PALE, RED, RIGHT, WRONG, YELLOW
from labkit.ui.footprint import Flattened
from labkit.ui.picture import WIDTH, Picture, Sheet, draw_cells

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
    flat = Flattened(tuple(actual.shape))
    legend = {"right": RIGHT, "wrong": WRONG, "never written": YELLOW}
    colours = np.where(unwritten.numpy(), YELLOW, np.where(wrong.numpy(), WRONG, RIGHT))
    texts, note = [], ""
    if actual.numel() <= _MOST_NUMBERS and flat.columns <= 20:
        note = "Each cell has your value and, if that is wrong, the right one in brackets."
        cells = (tensor.flatten().tolist() for tensor in (actual, expected, wrong, unwritten))
        for got, wanted, is_wrong, is_unwritten in zip(*cells, strict=True):
            value = "–" if is_unwritten else f"{got:.4g}"
            texts.append(f"{value}\n({wanted:.4g})" if is_wrong else value)
    count = int(wrong.sum())
    title = f"{name}: {count} of {counted(actual.numel(), 'element')} "
    title += "is not right" if count == 1 else "are not right"
    return _draw(title, flat, colours.ravel().tolist(), texts, legend, note)


def culprit(name: str, shape: tuple[int, ...], index: Index, problem: str) -> Picture:
    """Mark one element, which may lie outside the tensor."""
    flat = Flattened(shape)
    row, column = (int(at) for at in flat.place(np.array(index)[: len(shape), None])[:, 0])
    if shape and not flat.folded:  # an index past the end of its row is drawn beside that row
        row, column = row - index[-1] // flat.columns, index[-1]
    near = abs(row) < flat.rows + 16 and abs(column) < flat.columns + 32
    note = "" if near else "It is too far outside to draw."
    legend = {f"the elements of {name}": PALE, problem: RED}
    title = f"{name}{list(index)} is {problem}"
    mark = (row, column) if near else None
    return _draw(title, flat, [PALE] * math.prod(shape), [], legend, note, mark)


def _draw(
    title: str,
    flat: Flattened,
    colours: list[str],
    texts: list[str],
    legend: Mapping[str, str],
    note: str,
    mark: tuple[int, int] | None = None,
) -> Picture:
    row, column = mark or (0, 0)
    top, bottom = min(row, 0) - 0.5, max(row + 1, flat.rows) - 0.5
    left, right = min(column, 0) - 0.5, max(column + 1, flat.columns) - 0.5
    cell = 0.42 if texts else 0.25
    longest = max((len(line) for text in texts for line in text.split()), default=0)
    wide = max(cell, _CHARACTER * longest)
    across, down = min(wide * (right - left), WIDTH - 1), min(cell * (bottom - top), 4.2)
    texts = texts if down / (bottom - top) > 0.3 else []
    sheet = Sheet(title, down + 0.95, [note])
    axes = sheet.panel(0.7, 0.1, across, down)
    shape, spare = (flat.rows, flat.columns), flat.rows * flat.columns - len(colours)
    labels = np.reshape(texts + [""] * spare, shape) if texts else ()
    gap = 1 if max(shape) <= 100 else 0
    draw_cells(axes, np.reshape(colours + ["white"] * spare, shape), labels, 8, gap)
    if mark:
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, color=RED, zorder=3))
    axes.set(xlim=(left, right), ylim=(bottom, top))
    flat.label(axes)
    return sheet.finish(legend)
