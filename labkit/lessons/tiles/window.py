"""A block pointer as a picture: the window on its tensor, the block it gives, and the memory."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from labkit.ui.colours import BLUE, INK, PALE, RIGHT, WRONG, YELLOW
from labkit.ui.picture import WIDTH, Picture, Sheet, draw_cells

_CELL = 0.25  # inches
_MARGIN = 3  # cells around the tensor, for the window to hang over


def window(
    x: torch.Tensor, offsets: tuple[int, int], block: torch.Tensor, checked: Sequence[int]
) -> Picture:
    """Draw the small dense matrix `x`, and the `block` that was loaded from it at `offsets`."""
    at = np.indices(block.shape) + np.reshape(offsets, (2, 1, 1))
    outside = (at < 0) | (at >= np.reshape(x.shape, (2, 1, 1)))
    padded = outside[list(checked)].any(axis=0)
    stray = outside.any(axis=0) & ~padded
    colours = np.where(padded, YELLOW, np.where(stray, WRONG, RIGHT))

    title = "The window is inside the tensor"
    if stray.any():
        title = f"{_lanes(stray.sum())} over an unchecked edge, reading other elements"
    elif padded.any():
        title = f"{_lanes(padded.sum())} over the edge: padded, and touching no memory"
    across, down = ((size + 2 * _MARGIN) * _CELL for size in x.shape[::-1])
    remark = "Each element holds its own place in memory: row × strides[0] + column × strides[1]."
    sheet = Sheet(title, down + 1.75, [remark])
    _tensor(sheet.panel(0.65, 0.25, across, down, "the tensor, and the window"), x, at, colours)

    order = (1, 0) if x.stride(1) == 1 else (0, 1)
    meanings = {
        f"shape={tuple(x.shape)}": "the tensor's edges",
        f"strides={x.stride()}": "a step down, and right",
        f"offsets={offsets}": "the window's corner, ●",
        f"block_shape={tuple(block.shape)}": "the window's size",
        f"order={order}": "the fastest axis first",
    }
    for i, (argument, meaning) in enumerate(meanings.items()):
        sheet.text(across + 0.95, 0.3 + 0.25 * i, argument, size=9, family="monospace")
        sheet.text(across + 2.55, 0.3 + 0.25 * i, meaning, size=9)
    tall, wide = (0.33 * side for side in block.shape)
    _cells(sheet.panel(across + 0.95, 1.95, wide, tall, "the block that is loaded"), block, colours)

    memory = x.as_strided((1, x.numel()), (0, 1))
    marks = np.full(memory.shape, PALE)
    addresses = at[0] * x.stride(0) + at[1] * x.stride(1)
    for lanes in (~padded, stray):
        marks[0, addresses[lanes]] = colours[lanes]
    strip = sheet.panel(
        0.2, down + 1.05, WIDTH - 0.4, 0.26, "the same tensor, as it lies in memory"
    )
    _cells(strip, memory, marks, size=7)
    return sheet.finish({"loaded": RIGHT, "padding": YELLOW, "loaded by mistake": WRONG})


def _lanes(count: int) -> str:
    return "1 lane is" if count == 1 else f"{count} lanes are"


def _tensor(axes: Axes, x: torch.Tensor, at: np.ndarray, colours: np.ndarray) -> None:
    rows, columns = x.shape
    _cells(axes, x, np.full(x.shape, PALE))
    for (row, column), colour in zip(at.reshape(2, -1).T, colours.flat, strict=True):
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fc=colour, ec="white", lw=1))
    corner = at[1, 0, 0] - 0.5, at[0, 0, 0] - 0.5
    axes.add_patch(Rectangle((-0.5, -0.5), columns, rows, fill=False, ec=INK, lw=1, zorder=2.5))
    axes.add_patch(Rectangle(corner, *colours.shape[::-1], fill=False, ec=BLUE, lw=2.5, zorder=3))
    axes.plot(*corner, "o", color=INK, ms=7, zorder=4, clip_on=False)
    reach = _MARGIN + 0.6
    axes.set(xlim=(-reach, columns - 1 + reach), ylim=(rows - 1 + reach, -reach))
    axes.set(xlabel="column (axis 1)", ylabel="row (axis 0)")
    axes.set_xticks(range(-_MARGIN, columns + _MARGIN))
    axes.set_yticks(range(-_MARGIN, rows + _MARGIN))
    axes.axis("on")


def _cells(axes: Axes, values: torch.Tensor, colours: np.ndarray, size: float = 8.5) -> None:
    draw_cells(axes, colours, np.char.mod("%g", values.numpy()), size)
    axes.axis("off")
