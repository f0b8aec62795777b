"""Finds what threads write and the TMA then loads, with no proxy fence between the two."""

from collections.abc import Iterator

from labkit.sim.access import Access
from labkit.sim.cards import card_of
from labkit.sim.races import pairs, programs
from labkit.sim.races.ordering import acquires_from, releases_until
from labkit.sim.races.warp_wording import Hazard
from labkit.sim.record import LaunchRecord


def hazards(launch: LaunchRecord) -> Iterator[Hazard]:
    places = {place for place, way in launch.pointer_kinds.items() if way == "tensor descriptor"}
    if not places or card_of(launch.arch).arch < 90:  # older cards have no TMA
        return
    loads = {a for a in launch.accesses if a.kind == "load" and a.place in places}
    writes = [a for a in launch.accesses if a.kind != "load" and not a.by_descriptor]
    reported = set()
    for run in programs.overlapping([*loads, *writes]):
        if loads.isdisjoint(run) or loads.issuperset(run):
            continue
        for write, load, _, _, addresses in pairs.among(run):
            key = write.site, load.site
            if load in loads and key not in reported and not _fenced(launch, write, load):
                reported.add(key)
                yield Hazard("proxy", write, load, int(addresses[0]), (0, 0))


def _fenced(launch: LaunchRecord, write: Access, load: Access) -> bool:
    """The writer may have the fence before its release, or the reader after its acquire."""

    def has_fence(program: int, after: int, until: int) -> bool:
        return any(after < at <= until for at in launch.routes[program].fences.get("proxy", ()))

    if write.program == load.program:
        return has_fence(write.program, write.step, load.step)
    sent = []
    for access in launch.accesses[write.step : load.step]:
        if access.program == write.program and releases_until(launch, access) is not None:
            if has_fence(write.program, write.step, access.step):
                return True
            sent.append(access)
        elif sent and access.program == load.program and acquires_from(launch, access) is not None:
            return has_fence(load.program, access.step, load.step)
    return False
