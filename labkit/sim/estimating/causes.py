"""Each limit in words: why this launch meets it, and what usually helps."""

from typing import NamedTuple

from labkit._tables import counted
from labkit.sim.profile import Profile
from labkit.sim.rates import rates_of
from labkit.sim.source import Site


class Cause(NamedTuple):
    text: str
    cure: str
    site: Site | None  # the line that does the most to this limit, if one stands out


_CURES = {
    "memory": "Only moving fewer bytes helps: use all of each sector, fuse this kernel with its "
    "neighbour, or use a narrower type.",
    "L2 cache": "Use larger tiles, so that each byte that an SM fetches does more work, and let "
    "each warp touch whole cache lines.",
    "L1 cache": "Let neighbouring threads touch neighbouring addresses, and load each value once.",
    "waiting": "Have more loads in flight: a larger block for each warp, more programs on an SM, "
    "or in a loop, num_stages of 3 or more.",
    "starting programs": "Give each program more work, with a larger block.",
    "too few programs": "Give each program less of the work, or split it along another axis too.",
    "instructions": "Do less for each element: avoid divisions and float64, and give each thread "
    "more elements over which to spread its indexing and its reductions.",
    "tensor cores": "Only fewer FLOPs help, or a narrower type.",
    "shared memory": "Use a larger block or fewer warps, so that less of the work is sharing data "
    "between threads. In a loop, reduce once after it and not on each trip.",
    "atomics": 'Combine within each program first, and pass sem="relaxed" unless the atomic '
    "hands data over.",
    "spills": "Use a smaller block, or more warps.",
    "launching": "Do more in one launch, or replay many from a CUDA graph.",
}


def cause_of(limit: str, profile: Profile) -> Cause:
    cure = _CURES[limit]
    if limit == "shared memory" and profile.dots:
        cure = "Use larger tiles, so that each operand that is staged there does more work."
        if any(dot.pipelined is False for dot in profile.dots):
            cure += " With num_stages of 3 or more, the loads go straight there."
    return Cause(_why(limit, profile), cure, profile.costliest.get(limit))


def _bytes(count: float) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:,.{int(count < 10 * size)}f} {unit}"
    return f"{count:.0f} bytes"


def _why(limit: str, profile: Profile) -> str:
    work, fit, count = profile.work, profile.occupancy, profile.programs
    card, rates, programs = fit.card, rates_of(fit.card), counted(count, "program")
    match limit:
        case "memory":
            return (
                f"It reads {_bytes(count * work.memory_read)} from memory and writes "
                f"{_bytes(count * work.memory_written)}, with what comes along in each cache line. "
                f"Memory on {card.name} moves at most {rates.memory_peak / 1e6:.3g} TB a second."
            )
        case "L2 cache":
            return (
                f"The SMs fetch {_bytes(count * work.l2_read)} from L2 and send it "
                f"{_bytes(count * work.l2_written)}, in "
                f"{count * (work.l2_reads + work.l2_writes):,.0f} pieces of a cache line or less."
            )
        case "L1 cache":
            requests = max(profile.load_requests + profile.store_requests, 1)
            return (
                f"Its warps make {requests:,} requests, and L1 takes "
                f"{count * work.l1_cycles / requests:.1f} turns over each."
            )
        case "waiting":
            at_once = min(fit.programs_per_sm, -(-count // card.sms))
            return (
                f"Alone on an SM, a program takes {work.alone_cycles:,.0f} cycles. For "
                f"{work.waiting_cycles:,.0f} of them it waits for memory, in "
                f"{counted(round(profile.waits), 'stop')}, and its steps also wait for each "
                f"other. An SM has {counted(at_once, 'program')} at a time to fill the gaps."
            )
        case "starting programs":
            rate = card.sms * rates.cycles_per_us / rates.start_cycles
            return f"It has {programs}, and {card.name} starts about {rate:,.0f} in a microsecond."
        case "too few programs":
            return (
                f"It has {programs}, and the {card.sms} SMs of {card.name} have room for "
                f"{card.sms * fit.programs_per_sm:,} at once. Much of the card stands idle while "
                "the last ones finish."
            )
        case "instructions":
            kind = profile.busiest_arithmetic
            units = (
                "the schedulers, which issue every instruction,"
                if kind == "issue"
                else f"the {kind} units"
            )
            return f"Each program keeps {units} busy for {work.instruction_cycles:,.0f} cycles."
        case "tensor cores":
            names = " and ".join(sorted({dot.instruction for dot in profile.dots} - {"fma"}))
            return f"Its products come to {profile.flops:,} FLOPs, and run as {names}."
        case "shared memory":
            uses = "the operands of tl.dot, " * bool(profile.dots) + "reductions and layout changes"
            cycles = work.shared_cycles
            return f"Each program keeps shared memory busy for {cycles:,.0f} cycles, with {uses}."
        case "atomics":
            total = sum(line.atomics for line in profile.atomics)
            queue = max((line.longest_queue for line in profile.atomics), default=0)
            text = f"It makes {total:,} atomic updates, which L2 does a sector at a time"
            return f"{text}, and about {queue:,} queue on one address." if queue > 1 else f"{text}."
        case "spills":
            return (
                f"Each thread has {fit.spills:,} bytes that do not fit in its {fit.registers} "
                f"registers, so the launch stores {_bytes(count * work.spilled)} to reload."
            )
    return f"Even an empty launch takes about {rates.launch_us:g} µs."
