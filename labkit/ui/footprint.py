"""Which program, warp or thread touched each element of each tensor."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from labkit.sim import Access, Launch, Trace
from labkit.sim.access import AccessKind
from labkit.sim.cards import WARP
from labkit.sim.memory import Buffer, Ints
from labkit.sim.placement import Placement, explained
from labkit.ui.colours import GREY, PALE, PART_COLOURS, PROGRAM_COLOURS
from labkit.ui.picture import WIDTH, Picture, Sheet, centred, inches

_WRAP = 32  # a 1-D tensor longer than twice this is folded into rows
_MOST_CELLS = (256, 512)  # past this, one cell of the picture stands for several elements
_CELL = 0.27  # inches, at most
_PACKED_HEIGHT = 3.0
_VERBS: dict[AccessKind, str] = {
    "load": "loaded",
    "store": "stored",
    "atomic": "updated atomically",
}
_SHARED = "#4d4d4d"
_OWNERS = {
    "program": "programs",
    "access": "accesses, in order",
    "warp": "warps",
    "thread": "threads",
}

Box = tuple[float, float, float, float]  # a panel's left, top, width and height, in inches


def last_launch(run: Launch | Trace) -> Launch:
    if isinstance(run, Launch):
        return run
    if not isinstance(run, Trace):
        raise TypeError(f"expected a trace from labkit.simulate(), not {type(run).__name__}")
    if not run.launches:
        raise ValueError("this trace is empty: launch a kernel inside the `with` block")
    return run.launches[-1]


@dataclass(frozen=True)
class Flattened:
    """A tensor as rows and columns: its last axis across, and all the others stacked."""

    shape: tuple[int, ...]

    @property
    def columns(self) -> int:
        length = self.shape[-1] if self.shape else 1
        if len(self.shape) == 1 and length > 2 * _WRAP:
            return max(_WRAP, 1 << (math.isqrt(8 * length).bit_length() - 1))
        return max(length, 1)

    @property
    def rows(self) -> int:
        return max(-(-math.prod(self.shape) // self.columns), 1)

    @property
    def folded(self) -> bool:
        return len(self.shape) == 1 and self.rows > 1

    def place(self, index: Ints) -> Ints:
        """Rows and columns for indices that may run past the ends of their axes."""
        flat = np.zeros(index.shape[1], np.int64)
        for size, along in zip(self.shape, index, strict=True):
            flat = flat * size + along
        return np.array(np.divmod(flat, self.columns))

    def label(self, axes: Axes, names: tuple[str, str] | None = None) -> None:
        down = "row" if len(self.shape) == 2 else "row (leading axes stacked)"
        across = "column" if len(self.shape) > 1 else "index"
        if self.folded:
            down, across = "index", "+ offset"
            axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y * self.columns:.0f}"))
        down, across = names or (down, across)
        ticks: dict[str, Any] = {"integer": True, "steps": [1, 2, 4, 8], "min_n_ticks": 1}
        axes.xaxis.set_major_locator(MaxNLocator("auto", **ticks))
        axes.yaxis.set_major_locator(MaxNLocator(min(int(inches(axes)[1] / 0.2) or 1, 4), **ticks))
        axes.set_xlabel(across, labelpad=1)
        if len(self.shape) > 1 or self.folded:
            axes.set_ylabel(down, labelpad=2)
        else:
            axes.set_yticks([])
        axes.spines[:].set_visible(False)


def _masked_places(access: Access, flat: Flattened) -> Ints:
    """Where the masked lanes would have been. Those past the end of a row stay beside it."""
    buffer = access.buffer
    if access.block is None or access.mask is None or not buffer.nbytes:
        return np.zeros((2, 0), np.int64)
    offsets = np.atleast_2d(access.block // buffer.itemsize)
    on = access.mask.reshape(offsets.shape)
    along = (buffer.strides or (1,))[-1] or 1
    # In a block that is stored turned over, another axis than the last runs along the rows.
    axes = [a for a in range(on.ndim) if on.shape[a] > 1]
    axis = max((a for a in axes if (np.diff(offsets, axis=a) == along).all()), default=-1)
    offsets = np.moveaxis(offsets, axis, -1).reshape(-1, on.shape[axis])
    on = np.moveaxis(on, axis, -1).reshape(offsets.shape)
    anchor = offsets[np.arange(len(on)), on.argmax(axis=1)]  # each row's first live lane
    shift = (offsets - anchor[:, None]) // along
    beside = (len(buffer.shape) > 1) & (np.diff(offsets) == along).all(axis=1, keepdims=True)
    shift = np.where(beside, shift, 0)[~on]
    places = flat.place(_unbounded(buffer, offsets[~on] - shift * along))
    places[1] += shift
    if len(buffer.shape) <= 1 and not flat.folded:  # one line, which the lanes simply continue
        places = np.array([0 * shift, places[0] * flat.columns + places[1]])
    return places


def _unbounded(buffer: Buffer, offsets: Ints) -> Ints:
    index = np.zeros((len(buffer.shape), offsets.size), np.int64)
    for axis in sorted(range(len(index)), key=lambda a: -buffer.strides[a]):
        if buffer.strides[axis]:
            index[axis], offsets = np.divmod(offsets, buffer.strides[axis])
    return index


class Footprint:
    """The cells of one tensor that some accesses touched, ready to draw."""

    def __init__(
        self, accesses: list[Access], by: str = "program", threads: Sequence[Ints] = ()
    ) -> None:
        """To go by warp or thread, it needs the `threads` of each access's lanes."""
        self.by = by
        self.colours = PART_COLOURS if by == "access" else PROGRAM_COLOURS
        self.flat = flat = Flattened(accesses[0].buffer.shape)
        places = np.concatenate([flat.place(a.indices) for a in accesses], axis=1)
        owners = [a.program if by == "program" else i for i, a in enumerate(accesses)]
        programs = np.repeat(owners, [a.offsets.size for a in accesses])
        if threads:
            programs = np.concatenate(threads) // (WARP if by == "warp" else 1)
        masked = np.concatenate([_masked_places(a, flat) for a in accesses], axis=1)
        size = np.array([[flat.rows], [flat.columns]])
        reach = np.maximum(size, [[8], [128]])  # masked lanes further out are not drawn
        near = ((masked >= -reach) & (masked < size + reach)).all(axis=0)
        masked, self.cut = masked[:, near], not near.all()
        self.low = masked.min(axis=1, initial=0)
        self.high = np.maximum(masked.max(axis=1, initial=0) + 1, size[:, 0])
        self.scale = -(-(self.high - self.low) // _MOST_CELLS)
        shape = -(-(self.high - self.low) // self.scale)
        cells = tuple((places - self.low[:, None]) // self.scale[:, None])
        self.last = np.full(shape, -1)
        np.maximum.at(self.last, cells, programs)
        # Neighbours that merely share a cell of a shrunken picture share no element.
        keys = np.unique(np.stack([places[0] * flat.columns + places[1], programs]), axis=1)[0]
        twice = np.array(np.divmod(keys[1:][np.diff(keys) == 0], flat.columns))
        self.complete = np.unique(keys).size == math.prod(flat.shape)
        self.shared = np.zeros(shape, bool)
        self.shared[tuple((twice - self.low[:, None]) // self.scale[:, None])] = True
        masked = np.unique(masked, axis=1)  # one that falls on a touched element is not marked
        free = self.last[tuple((masked - self.low[:, None]) // self.scale[:, None])] < 0
        self.masked = masked[:, free | (self.scale > 1).any()]

    def size(self, width: float, height: float, row: float = 0.09) -> tuple[float, float]:
        """Inches across and down, within these limits. Rows are `row` tall or more, if they fit."""
        rows, columns = self.high - self.low
        across = min(_CELL, width / columns)
        down = min(max(across, row, 0.25 / rows), height / rows)
        return float(across * columns), float(down * rows)

    def draw(self, axes: Axes, cell: float) -> None:
        """`cell` is the smaller side of one element in inches, which decides the detail."""
        palette = np.array([to_rgb(colour) for colour in self.colours])
        image = palette[self.last % len(palette)]
        image[self.shared] = to_rgb(_SHARED)
        image = np.dstack([image, self.last >= 0])
        (top, left), (bottom, right) = self.low - 0.5, self.low + self.scale * self.last.shape - 0.5
        rows, columns = self.flat.rows, self.flat.columns
        spare = rows * columns - math.prod(self.flat.shape)
        axes.add_patch(Rectangle((-0.5, -0.5), columns, rows, color=PALE, lw=0, zorder=0))
        axes.add_patch(
            Rectangle((columns - spare - 0.5, rows - 1.5), spare, 1, color="white", zorder=0)
        )
        axes.imshow(
            image, extent=(left, right, bottom, top), aspect="auto", interpolation="nearest"
        )
        if cell > 0.08:
            axes.vlines(np.arange(left, right), top, bottom, color="white", lw=0.7)
            axes.hlines(np.arange(top, bottom), left, right, color="white", lw=0.7)
        size = min(8.5, 46 * cell, 100 * cell / len(str(self.last.max())))
        if size > 5.9 and self.last.size <= 512:
            for row, column in np.argwhere((self.last >= 0) & ~self.shared):
                centred(axes, column + self.low[1], row + self.low[0], self.last[row, column], size)
        side = min(5.0, max(40 * cell, 1.0))
        axes.plot(self.masked[1], self.masked[0], "x", color=GREY, ms=side, mew=side / 5)
        axes.set(xlim=(left, right), ylim=(bottom, top))


def touched(
    run: Launch | Trace,
    *arguments: str,
    title: str | None = None,
    axes: tuple[str, str] | None = None,
    notes: Sequence[str] = (),
    by: Literal["program", "access", "warp", "thread"] = "program",
    arch: str | None = None,
    width: float = WIDTH,
) -> Picture:
    """Draw the named tensor arguments of a launch, or all of them. A trace means its last launch.

    `axes` names the rows and the columns of tensors that have both. `notes` go underneath.
    `by="access"` numbers a panel's loads or stores in the order that they happened.
    `by="warp"` and `by="thread"` follow the compiler's layouts for `arch`, or the simulation's.
    `width` is in inches.
    """
    if by not in _OWNERS:
        raise ValueError(f"by={by!r} must be 'program' or 'access', or 'warp' or 'thread'")
    launch = last_launch(run)
    names = arguments or tuple(buffer.name for buffer in launch.buffers)
    by_thread, by_tma = _makers(launch, names, arch) if by in ("warp", "thread") else (None, set())
    panels = []
    for name, (kind, verb) in itertools.product(names, _VERBS.items()):
        every = launch.select(name, kind)
        if accesses := [a for a in every if by_thread is None or a in by_thread]:
            threads = [by_thread[access] for access in accesses] if by_thread else ()
            panels.append((f"{name}, {verb}", Footprint(accesses, by, threads)))
        if tiles := [access for access in every if access in by_tma]:
            panels.append((f"{name}, {verb} by the TMA", Footprint(tiles, "program")))
    programs = math.prod(launch.grid)
    footprints = [footprint for _, footprint in panels]
    boxes, height = _flow(footprints, width) if width >= WIDTH else _pack(footprints, width)
    by = "program" if by_tma and not by_thread else by
    what = _OWNERS[by]
    remarks = [
        f"Colours, and any numbers, are {what}, not values." if panels else "No memory was touched."
    ]
    if by_thread:
        remarks.append(
            "Each program numbers its own from 0. If several hold an element, this is the first."
        )
    if by_tma:
        remarks.append("No thread touches what the TMA moves, so its tiles are drawn by program.")
    accessed = sum(len(launch.select(name)) for name in names)
    if by_thread is not None and len(by_thread) + len(by_tma) < accessed:
        remarks.append("Loads that the compiler drops have no thread.")
    if any(footprint.flat.folded for footprint in footprints):
        remarks.append("A long vector is folded into lines.")
    if any(footprint.cut for footprint in footprints):
        remarks.append("Masked lanes far outside are not drawn.")
    if len(launch.grid) > 1:
        remarks.append(f"The grid is {launch.grid}, numbered along its axis 0 first.")
    if by == "program" and programs > len(PROGRAM_COLOURS):
        remarks.append(f"The colours repeat over the {programs:,} programs.")
    title = title or f"Which {'program' if by == 'access' else by} touched each element"
    sheet = Sheet(title, height + 0.35, [" ".join(remarks), *notes], width)
    for (name, footprint), (left, top, across, down) in zip(panels, boxes, strict=True):
        panel = sheet.panel(left, top, across, down, name)
        rows, columns = footprint.high - footprint.low
        footprint.draw(panel, min(across / columns, down / rows))
        footprint.flat.label(panel, axes if len(footprint.flat.shape) > 1 else None)
    return sheet.finish(_legend(footprints, by))


def _makers(
    launch: Launch, names: Sequence[str], arch: str | None
) -> tuple[dict[Access, Ints], set[Access]]:
    """The accesses that threads make, each with the first thread of every lane, and the TMA's."""
    with explained(launch):
        placement = Placement(launch, arch)
        found = {a: placement.first_threads(a) for name in names for a in launch.select(name)}
        by_tma = {
            a for a, threads in found.items() if threads is None and placement.instructions(a)
        }
    return {access: threads for access, threads in found.items() if threads is not None}, by_tma


def _flow(footprints: list[Footprint], width: float) -> tuple[list[Box], float]:
    """Place panels left to right, then down. Gives their total height too."""
    boxes, left, top, tallest = [], 0.7, 0.3, 0.0
    for footprint in footprints:
        wide = footprint.high[1] - footprint.low[1] > 24 and footprint.flat.rows < 24
        across, down = footprint.size(width - 0.9 if wide else width / 2 - 0.85, 3.2)
        if left + max(across, 1.8) > width - 0.1:
            left, top, tallest = 0.7, top + tallest + 0.8, 0.0
        boxes.append((left, top, across, down))
        left, tallest = left + max(across, 1.8) + 0.75, max(tallest, down)
    return boxes, top + tallest + 0.45


def _pack(footprints: list[Footprint], width: float) -> tuple[list[Box], float]:
    """Fit panels into an explorer's height: in one column or two, whichever draws them larger."""

    def arranged(columns: int) -> list[Box]:
        room = max(_PACKED_HEIGHT / math.ceil(len(footprints) / columns) - 0.7, 0.5)
        sizes = [footprint.size(width / columns - 0.85, room, row=0.04) for footprint in footprints]
        boxes, top = [], 0.25
        for first in range(0, len(sizes), columns):
            row = sizes[first : first + columns]
            boxes += [(0.7 + i * width / columns, top, *size) for i, size in enumerate(row)]
            top += max(down for _, down in row) + 0.7
        return boxes

    def smallest_cell(boxes: list[Box]) -> float:
        pairs = zip(boxes, footprints, strict=True)
        return float(min(min(box[:1:-1] / (each.high - each.low)) for box, each in pairs))

    if not footprints:
        return [], 0.4
    boxes = max(arranged(1), arranged(2), key=smallest_cell)
    return boxes, max(top + down for _, top, _, down in boxes) + 0.4


def _legend(footprints: list[Footprint], by: str) -> dict[str, str | Artist]:
    named = [footprint for footprint in footprints if footprint.by == by]
    seen = {int(p) for each in named for p in np.unique(each.last[~each.shared])}
    owners = sorted(seen - {-1})
    legend: dict[str, str | Artist] = {}
    for owner in owners if len(owners) <= 4 else owners[:2]:
        more = ", and so on" if len(owners) > 4 and legend else ""
        colours = footprints[0].colours
        legend[f"{by} {owner}{more}"] = colours[owner % len(colours)]
    if any(footprint.shared.any() for footprint in footprints):
        legend[f"more than one {by}"] = _SHARED
    if not all(footprint.complete for footprint in footprints):
        legend["untouched"] = PALE
    if any(footprint.masked.size for footprint in footprints):
        legend["masked lane"] = Line2D([], [], ls="", marker="x", color=GREY)
    return legend
