"""Chapter 4's explorer: the finished bincount, for any method, block size, bins and skew."""

from labkit import ui
from labkit._tables import counted
from labkit.lessons.atomics.sweep import SWEEP
from labkit.ui.kernel_explorer import KernelExplorer, footprints
from labkit.ui.picture import NARROW, Picture
from labkit.ui.simulated import Simulated


def _queues(run: Simulated, _: object) -> Picture:
    launch, values = run.launch, len(run.arguments[0])
    title = (
        f"{values:,} values, {run.result.max() / values:.0%} of them in one bin, take "
        f"{launch.counts().atomics:,} global atomics in {counted(launch.grid[0], 'program')}"
    )
    method, notes = run.setting["method"], []
    if method == "up to 32 copies":
        notes = [f"Copies of each shared bin that fit: {launch.arguments['COPIES']}."]
    return ui.contention({method: launch}, "table_ptr", title=title, notes=notes, width=NARROW)


def explore_bins() -> KernelExplorer:
    start = {"method": "shared bins", "BLOCK": 512, "bins": 128, "skew": 8}
    pictures = {"the queues": _queues, **footprints("index_ptr", "table_ptr")}
    return KernelExplorer(SWEEP, start, pictures, axis="method")
