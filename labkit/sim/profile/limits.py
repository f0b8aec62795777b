"""Turns what a launch asks of a card into times: one for each limit, and one for them all."""

import math
from collections.abc import Iterable

from labkit.sim.cards import Card
from labkit.sim.profile.work import Work
from labkit.sim.rates import rates_of

P, Q, R = 2.2, 4, 8
_SHARED_BY_ALL = "memory", "L2 cache", "spills", "atomics"
_TOO_FEW = 1.25  # times as long as if the work were spread over the whole card


def _together(times: Iterable[float], sharpness: float) -> float:
    """A little more than the longest, and the more so the closer the others come to it."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def busy_times(work: Work, card: Card, programs: float) -> dict[str, float]:
    """The microseconds for which so many programs keep each part busy, if spread over all SMs."""
    rates = rates_of(card)
    per_cycle = programs / card.sms / rates.cycles_per_us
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
        "L2 cache": _together([reading, writing], 2) * per_cycle,
        "L1 cache": work.l1_cycles * per_cycle,
        "shared memory": work.shared_cycles * per_cycle,
        "spills": max(spilling, 2 * evicted * work.spilled * per_byte),
        "instructions": work.instruction_cycles * per_cycle,
        "tensor cores": work.tensor_cycles * per_cycle,
        "atomics": max(work.atomic_cycles, work.queue_cycles * card.sms) * per_cycle,
        "starting programs": work.start_cycles * per_cycle,
    }


def _busiest_unit(work: Work) -> float:
    through_l1 = work.l1_cycles + work.shared_cycles + work.spill_cycles
    return max(work.instruction_cycles, work.tensor_cycles, through_l1, work.link_cycles)


def _overlapped(
    work: Work, card: Card, busy: dict[str, float], on_sm: float, waves: float
) -> float:
    """The time of `on_sm` programs on each SM, which take their places in so many `waves`."""
    rates = rates_of(card)
    in_turn = waves * work.alone_cycles / rates.cycles_per_us
    # A program's own use of a unit is already in its time alone, so only the others' is added.
    others = max(1 - (waves / on_sm) ** P, 0) ** (1 / P)
    unit = others * on_sm * _busiest_unit(work) / rates.cycles_per_us
    queueing = _together([unit, *(busy[name] for name in _SHARED_BY_ALL)], Q)
    return _together([_together([queueing, in_turn], P), busy["starting programs"]], R)


def steady_time(work: Work, card: Card) -> float:
    """The microseconds that each program adds to a launch which fills the card many times over."""
    many = 1000 * card.sms * max(work.programs_per_sm, 1)
    return _overlapped(work, card, busy_times(work, card, many), many / card.sms, 1000) / many


def times(work: Work, card: Card) -> tuple[float, dict[str, float]]:
    """The launch's microseconds, and those that each limit alone would take, the longest first."""
    rates, busy = rates_of(card), busy_times(work, card, work.programs)
    # A cold L2 is full of what the last kernel wrote, and reading pushes that out to memory.
    surplus = max(work.memory_read - work.memory_written, 0) * work.programs
    busy["memory"] += min(surplus / 2, rates.l2_bytes) / (rates.one_way_share * rates.memory_peak)
    on_sm = math.ceil(work.programs / card.sms)  # on the busiest SM
    waves = math.ceil(on_sm / max(work.programs_per_sm, 1))
    total = rates.launch_us + _overlapped(work, card, busy, on_sm, waves)

    unit, alone = _busiest_unit(work), work.alone_cycles
    full_waves = work.programs / card.sms / max(work.programs_per_sm, 1)
    uneven = max(on_sm * unit, waves * alone)
    limits = busy | {"launching": rates.launch_us}
    if uneven > _TOO_FEW * max(work.programs / card.sms * unit, full_waves * alone):
        limits["too few programs"] = uneven / rates.cycles_per_us
    else:
        full_waves = waves
    limits["waiting"] = full_waves * max(alone - unit, 0) / rates.cycles_per_us
    return total, {
        name: limits[name] for name in sorted(limits, key=lambda n: -limits[n]) if limits[name]
    }
