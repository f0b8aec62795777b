"""Chapter 2's explorer: the finished gather, for any tile, row width and pattern of indices."""

from labkit.lessons.sweeps import ROWS
from labkit.sim.cards import SECTOR
from labkit.ui.kernel_explorer import KernelExplorer, footprints
from labkit.ui.trial import Trial


def _title(trial: Trial) -> str:
    masked = sum(store.masked for store in trial.launch.select("dst_ptr"))
    busy = trial.result.numel() / (trial.result.numel() + masked)
    loads = [line for line in trial.profile.lines if line.argument == "src_ptr"]
    wanted = sum(line.bytes for line in loads) / (SECTOR * sum(line.sectors for line in loads))
    return (
        f"Rows of {trial.setting['width']} float32: {busy:.0%} of the lanes work, "
        f"and {wanted:.0%} of the bytes read are wanted"
    )


def explore_rows() -> KernelExplorer:
    start = {"BLOCK_R": 8, "width": 16}
    return KernelExplorer(ROWS, start, footprints("src_ptr", "dst_ptr", title=_title))
