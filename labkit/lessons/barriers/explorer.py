"""Chapter 5's explorer: the heat stencil's timeline, for any schedule, grid and residency."""

from collections.abc import Mapping
from typing import Any

from labkit import ui
from labkit.lessons.barriers.steps import heat
from labkit.lessons.barriers.sweep import SWEEP
from labkit.ui.explorer import slider
from labkit.ui.kernel_explorer import KernelExplorer, footprints
from labkit.ui.picture import NARROW, Picture
from labkit.ui.simulated import Simulated


def _timeline(run: Simulated, values: Mapping[str, Any]) -> Picture:
    x, steps, _ = run.arguments
    if run.result is None:
        title = f"Deadlock: {values['resident']} waiting, and no place for the others to start"
    else:
        wrong = int((run.result != heat(x, steps)).sum())
        title = f"All {len(x):,} cells are right" if not wrong else f"Cells that are wrong: {wrong}"
        title += ", and there is a race" if run.launch.findings else ", and there is no race"
    return ui.timeline(run.launch, title=title, width=NARROW)


def explore_waits() -> KernelExplorer:
    return KernelExplorer(
        SWEEP,
        {"BLOCK": 128, "programs": 4},
        {"the timeline": _timeline, **footprints("rods_ptr")},
        simulator=["seed", "resident"],
        seed=slider("schedule", range(10), 0),
        resident=slider("resident", range(1, 13), 6),
    )
