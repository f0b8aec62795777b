"""Chapter 2's explorer: the finished row copy, for any tile, row width and pattern of indices."""

import torch

import labkit
from labkit import ui
from labkit.sim.trace import SECTOR
from labkit.ui.explorer import choice, compiler_note, gpu_choice, slider, traffic_note
from labkit.ui.picture import Picture

_LENGTH, _COUNT = 32, 16
_PATTERNS = {
    "random": torch.randperm(_LENGTH, generator=torch.Generator().manual_seed(0))[:_COUNT],
    "consecutive": torch.arange(_COUNT),
    "every other row": torch.arange(_COUNT) * 2,
    "a few rows, repeated": torch.arange(_COUNT) % 3 * 9 + 4,
}


def _draw(width: int, pattern: str, block_r: int, block_c: int, warps: int, arch: str) -> Picture:
    src, rows = torch.randn(_LENGTH, width), _PATTERNS[pattern].int()
    config = {"BLOCK_R": block_r, "BLOCK_C": block_c, "num_warps": warps}
    with labkit.simulate() as trace:
        out = labkit.gather_rows(src, rows, config=config)
    torch.testing.assert_close(out, src[rows], rtol=0, atol=0)
    (launch,) = trace.launches
    stores, counts = launch.select("dst_ptr"), launch.counts("src_ptr")
    busy = out.numel() / (out.numel() + sum(store.masked for store in stores))
    used = min(counts.bytes_loaded / (counts.sectors_loaded * SECTOR), 1)
    title = (
        f"Rows of {width} float32: {busy:.0%} of the lanes work, "
        f"and {used:.0%} of the bytes read are wanted"
    )
    tile = f"A program's tile has {block_r * block_c} lanes, for its {32 * warps} threads."
    notes = [traffic_note(launch, "src_ptr"), tile, compiler_note(launch.compile(arch))]
    return ui.touched(launch, "src_ptr", "dst_ptr", title=title, notes=notes)


def explore_rows() -> ui.Explorer:
    return ui.Explorer(
        _draw,
        width=slider("row width", [2, 4, 13, 16, 20, 32, 63, 64, 128], 16),
        block_r=slider("BLOCK_R", [1, 2, 4, 8, 16], 8),
        block_c=slider("BLOCK_C", [16, 32, 64, 128], 16),
        warps=slider("num_warps", [1, 2, 4], 1),
        pattern=choice("rows", list(_PATTERNS)),
        arch=gpu_choice(),
    )
