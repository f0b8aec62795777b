"""Coalescing as a picture: the 32-byte sectors behind one load, and how much of each is used."""

from collections.abc import Mapping

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from labkit.sim import Access
from labkit.sim.cards import SECTOR
from labkit.ui.picture import BLUE, ORANGE, PALE, WIDTH, Picture, Sheet

_ACROSS = 16  # sectors in a line of the picture
_MOST_LINES = 8
_LINE = 0.2  # inches


def sectors(accesses: Mapping[str, Access], title: str) -> Picture:
    """One strip of memory per access, from the first sector that it touches."""
    strips = {label: _strip(access) for label, access in accesses.items()}
    heights = [len(strip) * _LINE for strip in strips.values()]
    note = f"Each box is one sector of {SECTOR} bytes. Memory runs left to right, then down."
    sheet = Sheet(title, sum(heights) + 0.45 * len(heights) + 0.4, [note])
    palette = np.array([to_rgb(colour) for colour in (PALE, ORANGE, BLUE)])
    top = 0.3
    for (label, strip), height in zip(strips.items(), heights, strict=True):
        access = accesses[label]
        used = access.bytes / (access.sectors * SECTOR) if access.sectors else 0
        heading = f"{label}: {access.bytes} bytes in {access.sectors} sectors, {used:.0%} used"
        axes = sheet.panel(0.2, top, WIDTH - 0.4, height, heading)
        axes.imshow(palette[strip], aspect="auto", interpolation="nearest")
        lines, length = strip.shape
        axes.vlines(np.arange(0, length + 1, SECTOR) - 0.5, -0.5, lines - 0.5, color="white", lw=4)
        axes.hlines(np.arange(lines + 1) - 0.5, -0.5, length - 0.5, color="white", lw=3)
        axes.set(xlim=(-0.5, length - 0.5), ylim=(lines - 0.5, -0.5))
        axes.axis("off")
        top += height + 0.45
    meanings = {BLUE: "asked for", ORANGE: "moved too, and wasted", PALE: "not moved"}
    sheet.legend(Patch(color=colour, label=label) for colour, label in meanings.items())
    return sheet.finish()


def _strip(access: Access) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    """One value per byte: 0 if untouched, 1 if only its sector is, 2 if it is asked for."""
    line = _ACROSS * SECTOR
    at = access.byte_offsets + access.buffer.address
    at = at - (at.min() // SECTOR * SECTOR if at.size else 0)
    lines = min(int(at.max(initial=0)) // line + 1, _MOST_LINES)
    at = at[at < lines * line]
    strip = np.zeros(lines * line, np.int64)
    strip.reshape(-1, SECTOR)[at // SECTOR] = 1
    strip[at[:, None] + np.arange(access.width)] = 2
    return strip.reshape(lines, line)
