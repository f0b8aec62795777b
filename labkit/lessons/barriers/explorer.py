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


class _WaitsExplorer(KernelExplorer):
    def _error_of(self, run: Simulated) -> str | None:
        """The barrier's counter holds its count in a form that would tell a reader nothing."""
        is_deadlock = run.launches and run.result is None
        if not is_deadlock or run.setting["wait"] != "the whole grid":
            return super()._error_of(run)
        programs = run.setting["programs"]
        arrived = len({access.program for access in run.launch.select("barrier_ptr")})
        return (
            f"DeadlockError: {arrived} of the {programs} programs have arrived at the barrier, and "
            f"wait for the rest. Those never start, since only {arrived} can be resident at once, "
            "and a waiting program keeps its place."
        )


def explore_waits() -> KernelExplorer:
    return _WaitsExplorer(
        SWEEP,
        {"BLOCK": 128, "programs": 4},
        {"the timeline": _timeline, **footprints("rods_ptr")},
        simulator=["seed", "resident"],
        note="A GPU has room for all these programs, so what deadlocks here would run there.",
        seed=slider("schedule", range(10), 0),
        resident=slider("resident", range(1, 13), 6),
    )
