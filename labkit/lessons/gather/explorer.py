"""Chapter 2's explorer: the finished gather, for any tile, row width and pattern of indices."""

from labkit.lessons.gather.sweep import SWEEP
from labkit.sim.cards import SECTOR
from labkit.ui.kernel_explorer import KernelExplorer, footprints
from labkit.ui.simulated import Simulated


def _title(run: Simulated) -> str:
    masked = sum(store.masked for store in run.launch.select("dst_ptr"))
    busy = run.result.numel() / (run.result.numel() + masked)
    loads = [line for line in run.profile.lines if line.argument == "src_ptr"]
    wanted = sum(line.bytes for line in loads) / (SECTOR * sum(line.sectors for line in loads))
    return (
        f"Rows of {run.setting['width']} float32: {busy:.0%} of the lanes work, "
        f"and {wanted:.0%} of the bytes read are wanted"
    )


def explore_rows() -> KernelExplorer:
    start = {"BLOCK_R": 8, "width": 16}
    return KernelExplorer(SWEEP, start, footprints("src_ptr", "dst_ptr", title=_title))
