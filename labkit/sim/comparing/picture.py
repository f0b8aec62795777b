"""A map of the wrong elements, with the programs' tiles on it."""

import math

import numpy as np

from labkit.sim.memory import Ints, Mask

_MOST = 128  # cells along a side
_SIDE = 480  # pixels
_WRONG, _RIGHT, _EDGE = "#D55E00", "#DDE6ED", "#222222"


def error_map(wrong: Mask, programs: Ints) -> str:
    """An SVG figure. Leading axes are stacked as rows, and a long vector is wrapped."""
    columns = wrong.shape[-1] if wrong.ndim > 1 else min(wrong.size, _MOST)
    rows = math.ceil(wrong.size / columns)
    down, across = math.ceil(rows / _MOST), math.ceil(columns / _MOST)
    row, column = np.divmod(np.arange(wrong.size), columns)
    shape = math.ceil(rows / down), math.ceil(columns / across)
    cells, owners = np.zeros(shape, bool), np.full(shape, -1)
    np.logical_or.at(cells, (row // down, column // across), wrong.ravel())
    owners[row // down, column // across] = programs.ravel()

    def path(chosen: Mask, drawing: str, style: str) -> str:
        steps = "".join(f"M{x} {y}{drawing}" for y, x in np.argwhere(chosen).tolist())
        return f'<path d="{steps}" {style}/>'

    edge = f'stroke="{_EDGE}" vector-effect="non-scaling-stroke"'
    height, width = (max(n * min(_SIDE / max(shape), 24), 24) for n in shape)
    merged = f" A cell is {down} × {across} elements." if down * across > 1 else ""
    return (
        f'<figure style="margin:0"><svg viewBox="0 0 {shape[1]} {shape[0]}" width="{width:.0f}" '
        f'height="{height:.0f}" preserveAspectRatio="none" shape-rendering="crispEdges" '
        f'style="background:{_RIGHT}">'
        + path(cells, "h1v1h-1z", f'fill="{_WRONG}"')
        + path(np.diff(owners, axis=0, prepend=owners[:1]) != 0, "h1", edge)
        + path(np.diff(owners, axis=1, prepend=owners[:, :1]) != 0, "v1", edge)
        + f"</svg><figcaption>The result as {rows:,} rows of {columns:,}. Orange is wrong, and the "
        f"lines part the programs' tiles.{merged}</figcaption></figure>"
    )
