"""Chapter 4's explorer: the finished bincount, for any method, block size, bins and skew."""

from labkit import ui
from labkit.lessons.sweeps import BINS
from labkit.ui.kernel_explorer import KernelExplorer, footprints
from labkit.ui.picture import NARROW, Picture
from labkit.ui.text import counted
from labkit.ui.trial import Trial


def _queues(trial: Trial, _: object) -> Picture:
    launch, values = trial.launch, len(trial.arguments[0])
    title = (
        f"{values:,} values, {trial.result.max() / values:.0%} of them in one bin, take "
        f"{launch.counts().atomics:,} global atomics in {counted(launch.grid[0], 'program')}"
    )
    method = trial.setting["method"]
    notes = [f"Copies of each shared bin that fit: {launch.arguments['COPIES']}."] * (
        "copies" in method
    )
    return ui.contention({method: launch}, "table_ptr", title=title, notes=notes, width=NARROW)


def explore_bins() -> KernelExplorer:
    start = {"method": "shared bins", "BLOCK": 512, "bins": 128, "skew": 8}
    pictures = {"the queues": _queues, **footprints("index_ptr", "table_ptr")}
    return KernelExplorer(BINS, start, pictures)
