"""What is wasteful in a launch, in plain words, with the usual cure and what it costs.

Each remark comes with the work that would be left if it were mended. Its cost is the share of the
time that this would save, in a launch of so many such programs that they fill the card.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from labkit.sim.cards import SECTOR, WARP
from labkit.sim.placement import OFF, block_size, lanes_of
from labkit.sim.profile.dots import Dot
from labkit.sim.profile.limits import steady_time
from labkit.sim.profile.patterns import WIDEST, run_bytes, smallest_step, why_narrow
from labkit.sim.profile.requests import Line
from labkit.sim.profile.tables import Profile, Remark
from labkit.sim.profile.work import Work
from labkit.sim.rates import rates_of
from labkit.sim.record import LaunchRecord

_WASTEFUL = 0.75  # a share of wanted bytes
_LONG_QUEUE = 32
_NOTHING = 0.01  # a share of the time
# The remarks on a product leave these out. At a real size it reuses its data far more.
_BESIDE_THE_POINT = "memory_read", "memory_written", "l2_reads", "spilled", "spill_cycles"

Mended = Iterator[tuple[Remark, Work]]


def remarks_on(launch: LaunchRecord, lines: Sequence[Line], profile: Profile) -> list[Remark]:
    """The costliest first, and then what holds of this launch's size or counts alone."""
    work, card = profile.work, profile.occupancy.card
    found = [*_on_blocks(profile), *_on_shared_memory(profile)]
    for line in lines:
        found += _on_line(launch, line, profile)
    costs = [(remark, work, mended) for remark, mended in found]
    on_chip = work.less(dict.fromkeys(_BESIDE_THE_POINT, math.inf))
    for dot in profile.dots:
        costs += [(remark, on_chip, mended) for remark, mended in _on_dot(dot, on_chip, profile)]
    remarks: dict[object, Remark] = {}
    for remark, before, after in costs:
        cost = 1 - steady_time(after, card) / steady_time(before, card)
        if cost >= _NOTHING:
            remarks.setdefault((remark.site, remark.text), remark._replace(cost=cost))
    return [*sorted(remarks.values(), key=lambda each: -each.cost), *_on_launch(lines, profile)]


def _on_line(launch: LaunchRecord, line: Line, profile: Profile) -> Mended:
    work = profile.work
    if line.kind in ("load", "store"):
        yield from _on_access(launch, line, profile)
    elif line.kind == "atomic" and line.longest_queue >= _LONG_QUEUE:
        text = (
            f"{line.longest_queue:,} atomics queue on one address of {line.argument}. Combine them "
            "within each program first, with tl.sum or shared bins, or spread them over copies."
        )
        yield Remark("queue", line.site, text), work.less(line.share)
    elif line.kind.startswith("shared") and line.bank_conflicts > 3 * line.requests:
        is_bins = line.samples[line.vector_bytes][0].buffer.is_bins
        cure = "More copies= spread them out." if is_bins else "Pad its rows by one word."
        text = (
            f"A warp's {'add' if is_bins else 'access'} to {line.argument} takes "
            f"{1 + line.bank_conflicts / line.requests:.1f} turns on average, since its threads "
            f"meet in one bank. {cure}"
        )
        cycles = line.bank_conflicts / work.programs
        saved = {"shared_cycles": cycles, "alone_cycles": cycles}
        yield Remark("bank-conflicts", line.site, text), work.less(saved)


def _on_access(launch: LaunchRecord, line: Line, profile: Profile) -> Mended:
    access, instruction = line.samples[line.vector_bytes]
    if access.byte_offsets.size < 2:
        return
    block = np.full(block_size(access), OFF)
    block[lanes_of(access)] = access.byte_offsets
    step, axis = smallest_step(block)
    what = f"The {line.kind} of {line.argument}"
    used = f"uses {line.wanted:.0%} of the bytes that it moves"
    # Memory moves each sector once, whichever of a tensor's lines come to use it.
    alike = [x for x in profile.lines if (x.argument, x.kind) == (line.argument, line.kind)]
    needed = min(sum(x.bytes for x in alike) / SECTOR / max(sum(x.distinct for x in alike), 1), 1)
    saved = {
        name: amount * (1 - (needed if name.startswith("memory") else line.wanted))
        for name, amount in line.share.items()
    }
    saved["alone_cycles"] = saved.get("l1_cycles", 0)
    if step == access.width:
        is_narrow = line.vector_bytes < WIDEST <= run_bytes(block, axis, access.width)
        holds_more = instruction.elements.shape[1] * access.width > instruction.width
        if is_narrow and holds_more and (why := why_narrow(launch, access, instruction, axis)):
            cost = f", and {used}" if line.wanted < _WASTEFUL else ""
            text = f"{what} is {line.vector_bytes} bytes a thread, not {WIDEST}{cost}. {why}"
            spare = line.requests / profile.programs * (1 - line.vector_bytes / WIDEST)
            saved |= {
                "instruction_cycles": spare / 2,
                "alone_cycles": saved["alone_cycles"] + spare,
            }
            yield Remark("not-vectorised", line.site, text), profile.work.less(saved)
            return
        kind = "short-runs"
        text = (
            f"{what} {used}: its runs are short, or start within a sector. Widen the block along "
            "them, or pad them to 32 bytes."
        )
    elif step:
        kind = "strided"
        text = (
            f"{what} is strided, and {used}: neighbours are {step:,} bytes apart. Let the block "
            "run along the axis whose stride is 1, as a 2-D tile if need be."
        )
    else:
        kind = "scattered"
        text = f"{what} is scattered, and {used}. Sort the indices, or move longer rows."
        # Memory then moves no more than is wanted, where now it fetches sectors again and again.
        for name in {"memory_read", "memory_written"} & saved.keys():
            saved[name] = max(line.share[name] - line.bytes / profile.programs, 0)
    if kind != "strided" and access.bytes >= _WASTEFUL * SECTOR * access.pieces(SECTOR).size:
        return  # the block uses its sectors, though a thread needs several requests for one
    if line.wanted < _WASTEFUL and np.unique(access.byte_offsets).size > 1:
        yield Remark(kind, line.site, text), profile.work.less(saved)


def _on_blocks(profile: Profile) -> Mended:
    """Whether the block that moves the most suits the threads that hold it, and its data."""
    work, threads = profile.work, WARP * profile.occupancy.warps
    # Scalars beside a block, such as those that a loop reads, say nothing of its size.
    blocks = [x for x in profile.lines if block_size(x.samples[x.vector_bytes][0]) > 1]
    if not (line := max(blocks or profile.lines, key=lambda each: each.bytes, default=None)):
        return
    access = line.samples[line.vector_bytes][0]
    size, cure = block_size(access), "Use a larger block, or fewer warps."
    if (live := 1 - line.masked / line.lanes) < 0.55:
        text = (
            f"{1 - live:.0%} of the lanes of the {line.kind} of {line.argument} are masked off, "
            f"and the threads compute on those too. Use a smaller block than {size:,}."
        )
        spent = "instruction_cycles", "tensor_cycles", "shared_cycles", "spill_cycles", "spilled"
        saved = {name: getattr(work, name) * (1 - live) for name in spent}
        saved["alone_cycles"] = (work.alone_cycles - work.waiting_cycles) * (1 - live)
        yield Remark("masked", line.site, text), work.less(saved)
    elif (times := WIDEST * threads / (size * access.width)) > 1:
        if size < threads:
            kind = "idle-threads"
            text = f"A block of {size} has no work for {threads - size} of the {threads} threads."
        else:
            kind = "not-vectorised"
            text = (
                f"Each of the {threads:,} threads holds only {size // threads} of the block's "
                f"elements, so it moves {line.vector_bytes} bytes at a time, not {WIDEST}."
            )
        yield Remark(kind, line.site, f"{text} {cure}"), work.in_fewer_programs(times)


def _on_shared_memory(profile: Profile) -> Mended:
    work, fit = profile.work, profile.occupancy
    if work.spill_cycles:
        text = (
            f"Each thread spills {fit.spills:,} bytes that do not fit in its {fit.registers} "
            "registers. Use a smaller block, or more warps."
        )
        saved = {"spill_cycles": work.spill_cycles, "spilled": work.spilled}
        yield Remark("spills", None, text), work.less(saved | {"alone_cycles": work.spill_cycles})
    for each in profile.conversions:
        if each.cycles > work.alone_cycles / 10 and each.times > profile.programs:
            text = (
                f"On each trip a block of {' × '.join(map(str, each.shape))} goes through shared "
                "memory, to change which threads hold it. Keep one shape and order of axes "
                "throughout the loop, if you can."
            )
            saved = {"shared_cycles": each.cycles, "alone_cycles": each.cycles}
            yield Remark("layout-change", each.site, text), work.less(saved)


def _on_dot(dot: Dot, work: Work, profile: Profile) -> Mended:
    card, share = profile.occupancy.card, dot.flops / profile.flops
    rates = rates_of(card)
    at_best = dot.flops / work.programs * dot.width / 2 / rates.tensor_flops
    if dot.instruction == "fma":
        why = 'They take float32 only as TF32: pass input_precision="tf32", or use 16-bit types.'
        if card.arch < 80:
            why = f"Triton does not use those of {card.name}."
        elif dot.dtype != "f32":
            why = "They need 16-bit or 8-bit operands, or TF32, in a tile of 16 × 16 × 16 or more."
        text = f"This tl.dot runs as plain multiply-adds, and not on tensor cores. {why}"
        spared = {
            name: share * max(getattr(work, name) - at_best, 0)
            for name in ("instruction_cycles", "shared_cycles")
        }
        spared["alone_cycles"] = max(spared.values())
        yield Remark("no-tensor-cores", dot.site, text), work.less(spared)
    elif dot.instruction == "mma" and card.arch == 90:
        text = (
            f"This tl.dot of {dot.shape[0]} rows and {profile.occupancy.warps} warps runs as mma, "
            "and not as the faster wgmma. That needs a multiple of 64 rows, and of 4 warps."
        )
        slower = share * work.tensor_cycles * (1 - rates.mma_share)
        reloaded = share * work.shared_cycles / 2
        spared = {"tensor_cycles": slower, "shared_cycles": reloaded}
        yield Remark("no-wgmma", dot.site, text), work.less(spared | {"alone_cycles": slower})
    waiting = {"alone_cycles": work.waiting_cycles, "waiting_cycles": work.waiting_cycles}
    if dot.transposes:
        text = (
            "The second operand's rows run along N, but for this type wgmma needs them along K. "
            "So each tile is turned round in registers, and is not loaded ahead. Store that "
            "matrix transposed, as with b.T.contiguous().T."
        )
        spared = waiting | {"shared_cycles": share * work.shared_cycles / 2}
        yield Remark("operand-order", dot.site, text), work.less(spared)
    elif dot.pipelined is False and card.arch >= 80:
        text = (
            "Nothing loads ahead for this tl.dot, so each trip waits for its operands. That takes "
            "a `for` loop, num_stages of 2 or more, and loads of 4 or more bytes a thread that "
            "feed it directly."
        )
        yield Remark("not-pipelined", dot.site, text), work.less(waiting)


def _on_launch(lines: Sequence[Line], profile: Profile) -> Iterator[Remark]:
    fit = profile.occupancy
    if not fit.programs_per_sm:
        text = f"A program needs more {fit.limited_by} than an SM has, so it cannot be launched."
        yield Remark("too-large", None, text + " Use a smaller block, or fewer stages.")
    elif profile.programs < 0.8 * fit.card.sms:
        text = (
            f"The grid has work for {profile.programs} of the {fit.card.sms} SMs of "
            f"{fit.card.name}. If the real input is this small, use smaller blocks, or split the "
            "work along another axis."
        )
        yield Remark("small-grid", None, text)
    for line in lines:
        if not line.exact:
            text = f"The compiler has merged or copied loads of {line.argument}, so their counts "
            yield Remark("inexact", line.site, text + "may differ a little from a profiler's.")
