"""Chapter 5's exercises, with their answers."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit.lessons.exercise import Dice, Exercise, Prediction, Trial, poisoned
from labkit.lessons.exercise.rules import accesses_to, every, own_block
from labkit.sim import Launch
from labkit.ui.timeline import timeline


@triton.jit
def champion_kernel(
    best_ptr: tl.tensor, lock_ptr: tl.tensor, x_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    first = tl.program_id(0) * BLOCK
    value, lane = tl.max(tl.load(x_ptr + first + tl.arange(0, BLOCK)), 0, return_indices=True)
    # Take the lock: see 0 and swap in 1, as one step. The load of the best belongs inside it too.
    ll.wait(lock_ptr, 0, update=1)
    better = value > tl.load(best_ptr)
    tl.debug_barrier()  # every thread has read the old value before one replaces it
    if better:
        tl.store(best_ptr, value)
        tl.store(best_ptr + 1, first + lane)
    ll.signal(lock_ptr, 0)  # outside the `if`: a loser must free the lock too


@triton.jit
def below_top_kernel(
    out_ptr: tl.tensor, tops_ptr: tl.tensor, barrier_ptr: tl.tensor, x_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i)
    tl.store(tops_ptr + tl.program_id(0), tl.max(x))
    ll.grid_barrier(barrier_ptr)  # past this, every program's maximum is there to be read
    p = tl.arange(0, 8)
    tops = tl.load(tops_ptr + p, mask=p < tl.num_programs(0), other=float("-inf"))
    tl.store(out_ptr + i, tl.max(tops) - x)


@triton.jit
def pipe_kernel(
    out_ptr: tl.tensor, slot_ptr: tl.tensor, flags_ptr: tl.tensor, x_ptr: tl.tensor,
    rows: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, BLOCK)
    # One flag makes both hand-overs: 1 says that the slot is full, and 0 that it is free again.
    for row in range(rows):
        if tl.program_id(0) == 0:
            ll.wait(flags_ptr, 0)
            tl.store(slot_ptr + i, tl.load(x_ptr + row * BLOCK + i))
            ll.signal(flags_ptr, 1)
        else:
            ll.wait(flags_ptr, 1)
            tl.store(out_ptr + row * BLOCK + i, tl.load(slot_ptr + i))
            ll.signal(flags_ptr, 0)


@triton.jit
def last_out_kernel(
    total_ptr: tl.tensor, parts_ptr: tl.tensor, count_ptr: tl.tensor, x_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    me, programs = tl.program_id(0), tl.num_programs(0)
    tl.store(parts_ptr + me, tl.sum(tl.load(x_ptr + me * BLOCK + tl.arange(0, BLOCK))))
    # Each program counts itself in after its store, and only the last finds all the others there.
    if ll.signal(count_ptr, 1, add=True) == programs - 1:
        ll.wait(count_ptr, programs, update=0)  # over at once, but it acquires, and it resets
        p = tl.arange(0, 8)
        tl.store(total_ptr, tl.sum(tl.load(parts_ptr + p, mask=p < programs, other=0)))


_WIDE = 256  # a block that takes all of a program's warps
_GRIDS = [(1, 2), (2, 2), (3, 2), (8, 2), (3, _WIDE)]  # programs, and the block size


def _flags(count: int = 1) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int32)


def _champion_trials(dice: Dice) -> Iterator[Trial]:
    for programs, block in _GRIDS:
        x = dice.distinct(999, programs * block) / 4
        best = torch.tensor([300.0 if programs == 3 and block == 2 else -1.0, -1.0])
        won = torch.stack([x.max(), x.argmax()]) if x.max() > best[0] else best.clone()
        yield Trial((programs,), (best, _flags(), x, block), {0: won, 1: _flags()}, flags=(1,))


def _inside_the_lock(launch: Launch, trial: Trial) -> str | None:
    best, accesses = accesses_to(launch, 0)
    lock, turns = accesses_to(launch, 1)
    for access in accesses if trial.grid[0] > 1 else ():
        own = [turn for turn in turns if turn.program == access.program and turn.kind != "load"]
        if not own or not own[0].step < access.step < own[-1].step:
            return f"program {access.program} touches {best} without holding {lock}.\n{access.site}"
    return None


champion = Exercise(
    champion_kernel,
    _champion_trials,
    [
        "Take the lock with `ll.wait(lock_ptr, 0, update=1)`, and free it by signalling 0.",
        "The load of `best_ptr` belongs inside the lock too. Free the lock even if you lost.",
    ],
    every(own_block(2), _inside_the_lock),
    schedules=5,
)


def _below_top_trials(dice: Dice) -> Iterator[Trial]:
    for programs, block in _GRIDS:
        x = dice.values(programs * block) - 10
        arguments = poisoned(len(x)), poisoned(programs), _flags(), x, block
        expected = {0: x.max() - x}
        yield Trial((programs,), arguments, expected, scratch=(1, 2), together=True, flags=(2,))


below_top = Exercise(
    below_top_kernel,
    _below_top_trials,
    [
        "Store your block's maximum in `tops[program]`, then call `ll.grid_barrier(barrier_ptr)`.",
        "After the barrier, every program loads all of `tops`: `tl.arange(0, 8)`, masked by "
        '`tl.num_programs(0)`, with `other=float("-inf")`.',
    ],
    own_block(3),
    schedules=5,
)


def _pipe_trials(dice: Dice) -> Iterator[Trial]:
    for rows, block in [(2, 2), (0, 2), (1, 2), (7, 2), (3, _WIDE)]:
        x = dice.values(rows, block)
        arguments = poisoned(rows, block), poisoned(block), _flags(2), x, rows, block
        expected = {0: x, 2: _flags(2)}
        yield Trial((2,), arguments, expected, scratch=(1,), together=True, flags=(2,))


def _each_keeps_to_its_end(launch: Launch, _: Trial) -> str | None:
    out, *_others, x = launch.kernel.arg_names[:4]
    for name, program in [(x, 0), (out, 1)]:
        if any(access.program != program for access in launch.select(name)):
            return f"only program {program} may touch {name}."
    return None


pipe = Exercise(
    pipe_kernel,
    _pipe_trials,
    [
        "There are two hand-overs for each row: the slot is full, and the slot is free again.",
        "One flag can say both. The producer waits for 0 and signals 1, and the consumer waits for "
        "1 and signals 0.",
        "The consumer signals *after* it has loaded the slot, or the next row can overwrite it.",
    ],
    _each_keeps_to_its_end,
    schedules=5,
)


def _last_out_trials(dice: Dice) -> Iterator[Trial]:
    for programs, block in _GRIDS:
        x = dice.values(programs * block)
        arguments = poisoned(1), poisoned(programs), _flags(), x, block
        expected = {0: x.sum(0, keepdim=True), 2: _flags()}
        yield Trial((programs,), arguments, expected, scratch=(1,), flags=(2,))


def _stored_once(launch: Launch, _: Trial) -> str | None:
    total, accesses = accesses_to(launch, 0)
    if [access.kind for access in accesses] != ["store"]:
        return f"{total} should get one plain store, from the last program to finish."
    parts, accesses = accesses_to(launch, 1)
    writer: dict[int, int] = {}
    for access in accesses:
        for cell in access.offsets.tolist() if access.kind == "atomic" else ():
            if not access._idle and writer.setdefault(cell, access.program) != access.program:
                return (
                    f"several programs add to {parts}[{cell}], in an order that varies, so the "
                    f"last bits would too.\n{access.site}"
                )
    return None


last_out = Exercise(
    last_out_kernel,
    _last_out_trials,
    [
        "Store your part, then count yourself in. `ll.signal(count_ptr, 1, add=True)` returns how "
        "many came before you.",
        "The program that finds `programs - 1` is the last. But a signal only releases: to read "
        "the others' parts, it must acquire too.",
        "`ll.wait(count_ptr, programs, update=0)` is over at once, acquires, and clears the count.",
    ],
    every(own_block(3), _stored_once),
    schedules=5,
)


@triton.jit
def relay(flags_ptr: tl.tensor, after_ptr: tl.tensor) -> None:
    me = tl.program_id(0)
    after = tl.load(after_ptr + me)
    if after >= 0:
        ll.wait(flags_ptr + after, 1)
    ll.signal(flags_ptr + me, 1)


def _last_to_signal(launch: Launch) -> int:
    return launch.select("flags_ptr", "atomic")[-1].program


waiter = Prediction(
    lambda: relay[(4,)](_flags(4), torch.tensor([2, 0, 3, -1], dtype=torch.int32)),
    _last_to_signal,
    "Program {} waits until all the others have signalled.",
    "The flags set the order, on every schedule, and the programs' numbers do not.",
    lambda launch: timeline(launch, "flags_ptr", title="Each program waits for the one it names"),
    ["Which program waits for nobody? Start there, and ask who is waiting for that one."],
)
