"""What a whole launch asks of each part of a card."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from labkit.sim.cards import SECTOR, WARP
from labkit.sim.internals.interpreter.contract import Place
from labkit.sim.internals.ir.outline import Assembled
from labkit.sim.profile.dots import Dot
from labkit.sim.profile.occupancy import Occupancy
from labkit.sim.profile.requests import Line, Requests
from labkit.sim.profile.runs import Runs
from labkit.sim.profile.timeline import Cost, Timeline
from labkit.sim.profile.traffic import Reach
from labkit.sim.rates import Rates, rates_of


class Work(NamedTuple):
    """All but the first four figures are those of an average program."""

    programs: int
    programs_per_sm: int  # that fit at once
    spill_room: int  # the bytes of local memory that each of those has
    longest: float = 1  # how many times as long as an average program the longest is
    # Bytes. Those of memory include what is moved to no purpose.
    memory_read: float = 0
    memory_written: float = 0
    l2_read: float = 0
    l2_written: float = 0
    spilled: float = 0
    # Requests to L2, each for one cache line.
    l2_reads: float = 0
    l2_writes: float = 0
    # The cycles for which it keeps each part busy.
    start_cycles: float = 0
    atomic_cycles: float = 0  # its SM's share of L2's atomic units
    queue_cycles: float = 0  # the busiest of those units
    instruction_cycles: float = 0
    tensor_cycles: float = 0
    l1_cycles: float = 0
    shared_cycles: float = 0
    spill_cycles: float = 0
    link_cycles: float = 0  # the path between its SM and L2
    # The cycles that it takes with an SM to itself, and those of them that it waits for memory.
    alone_cycles: float = 0
    waiting_cycles: float = 0

    def less(self, amounts: Mapping[str, float]) -> "Work":
        left: Any = {name: max(getattr(self, name) - n, 0) for name, n in amounts.items()}
        return self._replace(**left)

    def in_fewer_programs(self, times: float) -> "Work":
        """The same data in so many times fewer instructions, as with a block that much larger."""
        names = "instruction_cycles", "shared_cycles", "alone_cycles", "start_cycles"
        return self.less({name: getattr(self, name) * (1 - 1 / times) for name in names})


Share = dict[str, float]  # the part of some fields of `Work` that is due to one access


def share_of(made: Requests, reach: Reach, programs: int, rates: Rates) -> Share:
    size, lines = made.sectors * SECTOR, made.cache_lines
    share = {
        "memory_read": reach.memory_read,
        "memory_written": reach.memory_written,
        "l1_cycles": max(made.bank_turns, lines / rates.l1_lines),
    }
    if made.kind == "atomic":
        each = rates.returning_atomic_cycles if made.returns else rates.atomic_cycles
        share["atomic_cycles"] = made.atomic_turns * each
        share["queue_cycles"] = made.atomic_turns * reach.queueing
    elif made.kind == "store":
        # L2 takes incomplete sectors one by one.
        share |= {"l2_written": size, "l2_writes": max(lines, reach.partial)}
    elif made.is_cached:
        missed = reach.past_l1 / reach.touched
        share |= {"l2_read": reach.past_l1, "l2_reads": reach.lines * missed}
    else:
        share |= {"l2_read": size, "l2_reads": lines}
    # The link takes half as many bytes towards L2 as from it.
    share["link_cycles"] = share.get("l2_read", 2 * size) / rates.link_bytes
    return {name: total / programs for name, total in share.items()}


def follow(
    kernel: Assembled,
    runs: Runs,
    fit: Occupancy,
    shares: Mapping[Place, Share],
    reaches: Mapping[Place, Reach],
) -> Timeline:
    """Deal out each access's share among its machine instructions, and follow a warp."""
    rates, copies = rates_of(fit.card), Counter[int]()
    issued: dict[Place | None, float] = defaultdict(float)
    for each in runs.that_run():
        if each.is_global and (access := kernel.accesses.get(each.line)):
            issued[access.place] += runs.of_instruction[each.position] * fit.warps
            copies[each.line] += 1
    costs = {}
    for line, count in copies.items():
        if not (place := kernel.accesses[line].place) or place not in shares:
            continue
        share, reach, latency = shares[place], reaches[place], float(rates.l2_latency)
        if "l2_read" in share:
            # The copies of a load in an unrolled loop are awaited together, so one miss holds all.
            unrolled = max(count / max(kernel.accesses[line].requests, 1), 1)
            missed = min(reach.past_l1 / reach.touched * unrolled, 1)
            further = latency + reach.from_memory * (rates.memory_latency - latency)
            latency = rates.l1_latency + missed * (further - rates.l1_latency)
        times = issued[place]
        costs[line] = Cost(share["l1_cycles"] / times, share["link_cycles"] / times, latency)
    return Timeline(runs, costs, fit.warps, rates)


def total_of(shares: Iterable[Share]) -> Share:
    """Queues on different tensors run side by side, and everything else adds up."""
    totals: Share = defaultdict(float)
    for share in shares:
        for name, amount in share.items():
            is_queue = name == "queue_cycles"
            totals[name] = float(max(totals[name], amount) if is_queue else totals[name] + amount)
    return dict(totals)


def add_up(
    programs: int,
    fit: Occupancy,
    shares: Mapping[Place, Share],
    timeline: Timeline,
    lines: Sequence[Line],
    dots: Sequence[Dot],
    longest: float,
) -> Work:
    rates = rates_of(fit.card)
    conflicts = sum(line.bank_conflicts for line in lines) / programs  # those of inline PTX
    # Blackwell's machine code does not give the size of a product, so the source's is taken.
    flops = sum(dot.flops * dot.width / 2 for dot in dots if dot.instruction == "tcgen05")
    tcgen05 = flops / programs / (rates.tensor_flops * rates.tensor_share)
    # A branch that is seldom taken may hide a wait for products that go on in the background.
    products = timeline.total("tensor cores") + tcgen05
    return Work(
        programs,
        fit.programs_per_sm,
        fit.spills * WARP * fit.warps,
        longest,
        spilled=timeline.spilled_bytes,
        start_cycles=rates.start_cycles,
        instruction_cycles=timeline.total(timeline.busiest_arithmetic),
        tensor_cycles=products,
        shared_cycles=timeline.total("shared memory") + conflicts,
        spill_cycles=timeline.total("spills"),
        alone_cycles=max(timeline.cycles + conflicts, products) + rates.handover_cycles,
        waiting_cycles=timeline.total("waiting"),
        **total_of(shares.values()),
    )
