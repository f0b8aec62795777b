"""What a profiler would count for a launch, from its addresses and the compiler's layouts."""

import math

from labkit.sim.compiled import Compiled
from labkit.sim.placement import Placement, explained
from labkit.sim.profile import remarks, requests
from labkit.sim.profile.occupancy import occupancy
from labkit.sim.profile.tables import Profile
from labkit.sim.record import LaunchRecord

__all__ = ["Profile", "profile"]


def profile(launch: LaunchRecord, arch: str) -> Profile:
    with explained(launch):
        placement = Placement(launch, arch, assemble=True)
        lines = requests.count(launch, placement)
    programs = math.prod(launch.grid)
    fit = occupancy(Compiled(placement.outline.kernel, arch), placement.outline.warps)
    return Profile(
        launch.name,
        arch,
        programs,
        [line for line in lines if line.kind in ("load", "store")],
        [line for line in lines if line.kind == "atomic"],
        [line for line in lines if line.kind.startswith("shared")],
        [line for line in lines if line.kind.startswith("TMA")],
        fit,
        [*remarks.on_lines(launch, lines), *remarks.on_resources(programs, fit)],
    )
