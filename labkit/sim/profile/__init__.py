"""What a launch asks of a card, from its addresses and from what the compiler made of it.

`requests` counts what a profiler would. `traffic` follows those bytes through the caches, `runs`
and `timeline` follow a warp through the machine code, and `work` adds it all up. `limits` turns
that into times, by which `remarks` knows what each waste costs.
"""

import math
from collections import defaultdict

from labkit.sim.cards import SECTOR
from labkit.sim.compiled import Compiled
from labkit.sim.placement import Placement, explained
from labkit.sim.profile import dots, requests, work
from labkit.sim.profile.occupancy import occupancy
from labkit.sim.profile.remarks import remarks_on
from labkit.sim.profile.runs import Runs
from labkit.sim.profile.tables import Profile
from labkit.sim.profile.timeline import Timeline
from labkit.sim.profile.traffic import Traffic
from labkit.sim.profile.weights import Weights
from labkit.sim.rates import rates_of
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site

__all__ = ["Profile", "profile"]

_DUE_TO_ACCESSES = {
    "memory": ("memory_read", "memory_written"),
    "L2 cache": ("l2_reads", "l2_writes"),
    "L1 cache": ("l1_cycles",),
    "atomics": ("atomic_cycles", "queue_cycles"),
}


def profile(launch: LaunchRecord, arch: str, weights: Weights | None = None) -> Profile:
    """If the record is only a sample, its `weights` scale it up to the whole launch."""
    weights, programs = weights or Weights(), max(math.prod(launch.grid), 1)
    with explained(launch):
        placement = Placement(launch, arch, assemble=True)
        lines, made = requests.count(launch, placement, weights)
    fit = occupancy(Compiled(placement.outline.kernel, arch), placement.outline.warps)
    kernel = placement.outline.assembled
    assert kernel
    reaches = Traffic(launch, weights, fit, made).by_place
    shares = {
        place: work.share_of(made[place], reach, programs, rates_of(fit.card))
        for place, reach in reaches.items()
    }
    for line in lines:
        places = line.places & shares.keys()
        line.distinct = round(sum(reaches[place].distinct for place in places) / SECTOR)
        line.share = work.total_of(shares[place] for place in places)

    turns = {place: n / programs for place, n in weights.turns(launch).items()}
    runs = Runs(kernel, turns, {at: x.times / programs for at, x in made.items() if x.times})
    timeline = work.follow(kernel, runs, fit, shares, reaches)
    accessing = {place: line.site for line in lines for place in line.places}
    sites = dots.sites(launch, kernel)
    sites |= {n: accessing[x.place] for n, x in kernel.accesses.items() if x.place in accessing}
    products = dots.dots(kernel, runs, sites, programs)
    result = Profile(
        launch.name,
        arch,
        math.prod(launch.grid),
        [line for line in lines if line.kind in ("load", "store")],
        [line for line in lines if line.kind == "atomic"],
        [line for line in lines if line.kind.startswith("shared")],
        [line for line in lines if line.kind.startswith("TMA")],
        products,
        dots.conversions(kernel, runs, sites, programs, timeline),
        fit,
        work.add_up(programs, fit, shares, timeline, lines, products, weights.longest(launch)),
        not runs.is_lost(),
        timeline.busiest_arithmetic,
        timeline.waits,
        _costliest_lines(sites, timeline, lines),
        remarks=[],
    )
    result.remarks.extend(remarks_on(launch, lines, result))
    for line in lines:
        line.samples.clear()  # so that a profile keeps no tensor alive
    return result


def _costliest_lines(
    sites: dict[int, Site], timeline: Timeline, lines: list[requests.Line]
) -> dict[str, Site]:
    """For each limit, the source line that does the most to it, if that is a fifth or more."""
    units = {name: name for name in ("waiting", "shared memory", "tensor cores")}
    costs = {
        limit: [(sites.get(line), cycles) for line, cycles in timeline.spent[unit].items()]
        for limit, unit in (units | {"instructions": timeline.busiest_arithmetic}).items()
    }
    for limit, fields in _DUE_TO_ACCESSES.items():
        costs[limit] = [(x.site, x.share.get(name, 0)) for x in lines for name in fields]
    found = {}
    for limit, parts in costs.items():
        by_site: dict[Site | None, float] = defaultdict(float)
        for site, cost in parts:
            by_site[site] += cost
        site = max(filter(None, by_site), key=by_site.__getitem__, default=None)
        if site and by_site[site] > sum(by_site.values()) / 5:
            found[limit] = site
    return found
