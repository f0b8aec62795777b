"""Turns what a launch asks of a card into times: one for each limit, and one for them all."""

import math
from collections.abc import Iterable

from labkit.sim.cards import Card
from labkit.sim.profile.work import Work
from labkit.sim.rates import Rates, rates_of

_OUTSIDE = "memory", "L2 cache", "spills", "atomics"  # the limits that all SMs share
_TOO_FEW = 1.25  # times as long as if the work were spread over the whole card


def _together(times: Iterable[float], sharpness: float) -> float:
    """A little more than the longest, and the more so the closer the others come to it."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def busy_times(work: Work, card: Card, programs: float) -> dict[str, float]:
    """The microseconds for which so many programs keep each part busy, if spread over all SMs."""
    rates = rates_of(card)
    per_cycle = programs / card.sms / rates.cycles_per_us
    per_sm_cycle = programs / card.sms * _cycle(work, rates)
    # Memory is slower when it must switch between reading and writing.
    moved = work.memory_read + work.memory_written
    mixed = 2 * min(work.memory_read, work.memory_written) / max(moved, 1e-9)
    share = rates.one_way_share + mixed * (rates.copy_share - rates.one_way_share)
    per_byte = programs / (share * rates.memory_peak)
    reading = work.l2_reads * rates.l2_read_cycles
    writing = work.l2_writes * rates.l2_write_cycles
    # Spills are written through to L2, and go on to memory if there are too many for that.
    room = work.spill_room * min(programs, work.programs_per_sm * card.sms)
    evicted = min(max(room / rates.l2_bytes - 0.5, 0), 1)
    spilling = max(work.spill_cycles, work.spilled / rates.l2_write_bytes) * per_cycle
    return {
        "memory": moved * per_byte,
        "L2 cache": _together([reading, writing], rates.queued_sharpness) * per_cycle,
        "L1 cache": work.l1_cycles * per_sm_cycle,
        "shared memory": work.shared_cycles * per_sm_cycle,
        "spills": max(spilling, 2 * evicted * work.spilled * per_byte),
        "instructions": work.instruction_cycles * per_sm_cycle,
        "tensor cores": work.tensor_cycles * per_sm_cycle,
        "atomics": max(work.atomic_cycles, work.queue_cycles * card.sms) * per_cycle,
        "starting programs": work.start_cycles * per_cycle,
    }


def _units(work: Work) -> list[float]:
    """The cycles for which a program keeps each part of its SM busy."""
    through_l1 = work.l1_cycles + work.shared_cycles + work.spill_cycles
    return [work.instruction_cycles, work.tensor_cycles, through_l1, work.link_cycles]


def _cycle(work: Work, rates: Rates) -> float:
    """An SM's, in microseconds."""
    return 1 / rates.cycles_per_us / (rates.tensor_clock if work.tensor_cycles else 1)


def _overlapped(work: Work, rates: Rates, busy: dict[str, float], on_sm: int, waves: int) -> float:
    """The time of so many programs on one SM, which take their places there in so many `waves`."""
    soft, sharp, cycle = rates.queued_sharpness, rates.side_by_side_sharpness, _cycle(work, rates)
    # On the SM, the programs of a wave queue for its units. One's own use is in its time alone.
    unit = min(_together(_units(work), sharp), work.alone_cycles)
    others = unit * (on_sm**soft - waves**soft) ** (1 / soft)
    inside = _together([waves * work.alone_cycles, others], soft) * cycle
    # Outside it, their loads queue for L2 and memory, which lengthens the waits for them.
    waiting = waves * min(work.waiting_cycles + rates.handover_cycles, work.alone_cycles) * cycle
    outside = _together([waiting, *(busy[name] for name in _OUTSIDE)], soft)
    # Both count the waiting, so it is taken out of one.
    inside = max(inside**sharp - waiting**sharp, 0) ** (1 / sharp)
    return _together([inside, outside, busy["starting programs"]], sharp)


def steady_time(work: Work, card: Card) -> float:
    """The microseconds of a launch of such programs that fills the card a thousand times over."""
    on_sm = 1000 * max(work.programs_per_sm, 1)
    return _overlapped(work, rates_of(card), busy_times(work, card, on_sm * card.sms), on_sm, 1000)


def times(work: Work, card: Card) -> tuple[float, dict[str, float]]:
    """The launch's microseconds, and those that each limit alone would take, the longest first."""
    rates, limits = rates_of(card), busy_times(work, card, work.programs)
    # A cold L2 is full of what the last kernel wrote, and reading pushes that out to memory.
    surplus = max(work.memory_read - 2 * work.memory_written, 0) * work.programs
    limits["memory"] += min(surplus / 2, rates.l2_bytes) / (rates.one_way_share * rates.memory_peak)
    room, cycle = max(work.programs_per_sm, 1), _cycle(work, rates)
    on_sm = math.ceil(work.programs / card.sms)  # on the busiest SM
    waves = math.ceil(on_sm / room)
    alone, unit = work.alone_cycles * cycle, max(_units(work)) * cycle
    total = _overlapped(work, rates, limits, on_sm, waves)
    # The longest program may be the last to start.
    tail = (work.longest - 1) * max(alone - rates.handover_cycles * cycle, 0)
    total = max(total + tail * (waves > 1), alone + tail) + rates.launch_us

    # Waiting is what a card that is full would be left with. The rest is for want of programs.
    uneven, even_waves = max(on_sm * unit, waves * alone + tail), work.programs / card.sms / room
    is_uneven = uneven > _TOO_FEW * even_waves * max(room * unit, alone)
    if waves == 1 and work.programs >= card.sms and alone > on_sm * unit + tail:
        is_uneven = False  # every SM has work, and stalls
    limits["too few programs"] = uneven * is_uneven
    limits["waiting"] = (even_waves if is_uneven else waves) * max(alone - unit, 0)
    limits["launching"] = rates.launch_us
    longest_first = sorted(limits.items(), key=lambda limit: -limit[1])
    return total, {name: float(time) for name, time in longest_first if time}
