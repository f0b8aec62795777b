"""Chapter 5's exercises, with their answers."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit.lessons.exercise import Dice, Exercise, Trial, poisoned
from labkit.sim import Launch


@triton.jit
def champion_kernel(
    best_ptr: tl.tensor, lock_ptr: tl.tensor, x_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    first = tl.program_id(0) * BLOCK
    value, lane = tl.max(tl.load(x_ptr + first + tl.arange(0, BLOCK)), 0, return_indices=True)
    ll.wait(lock_ptr, 0, update=1)
    better = value > tl.load(best_ptr)
    tl.debug_barrier()  # every thread has read the old value before one replaces it
    if better:
        tl.store(best_ptr, value)
        tl.store(best_ptr + 1, first + lane)
    ll.signal(lock_ptr, 0)


@triton.jit
def below_top_kernel(
    out_ptr: tl.tensor, tops_ptr: tl.tensor, barrier_ptr: tl.tensor, x_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i)
    tl.store(tops_ptr + tl.program_id(0), tl.max(x))
    ll.grid_barrier(barrier_ptr)
    p = tl.arange(0, 8)
    tops = tl.load(tops_ptr + p, mask=p < tl.num_programs(0), other=float("-inf"))
    tl.store(out_ptr + i, tl.max(tops) - x)


@triton.jit
def pipe_kernel(
    out_ptr: tl.tensor, slot_ptr: tl.tensor, flags_ptr: tl.tensor, x_ptr: tl.tensor,
    rows: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, BLOCK)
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
    if ll.signal(count_ptr, 1, add=True) == programs - 1:
        ll.wait(count_ptr, programs, update=0)  # over at once, but it acquires
        p = tl.arange(0, 8)
        tl.store(total_ptr, tl.sum(tl.load(parts_ptr + p, mask=p < programs, other=0)))


_GRIDS = [(1, 2), (2, 2), (3, 4), (7, 8)]  # programs, and the block size


def _flags(count: int = 1) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int32)


def _champion_trials(dice: Dice) -> Iterator[Trial]:
    for programs, block in _GRIDS:
        x = dice.distinct(99, programs * block).float()
        expected = {0: torch.stack([x.max(), x.argmax()]), 1: _flags()}
        yield Trial((programs,), (torch.full((2,), -1.0), _flags(), x, block), expected)


champion = Exercise(
    champion_kernel,
    _champion_trials,
    [
        "Take the lock with `ll.wait(lock_ptr, 0, update=1)`, and free it by signalling 0.",
        "The load of `best_ptr` belongs inside the lock too. Free the lock even if you lost.",
    ],
)


def _below_top_trials(dice: Dice) -> Iterator[Trial]:
    for programs, block in _GRIDS:
        x = dice.values(programs * block) - 10
        arguments = poisoned(len(x)), poisoned(programs), _flags(), x, block
        yield Trial((programs,), arguments, {0: x.max() - x}, scratch=(1, 2), together=True)


def _own_block_only(launch: Launch, trial: Trial) -> str | None:
    name, x = launch.kernel.arg_names[3], trial.arguments[3]
    if sum(access.offsets.size for access in launch.select(name)) > 2 * len(x):
        return f"the programs read each other's blocks of {name}. Share only the maxima."
    return None


below_top = Exercise(
    below_top_kernel,
    _below_top_trials,
    [
        "Store your block's maximum in `tops[program]`, then call `ll.grid_barrier(barrier_ptr)`.",
        "After the barrier, every program loads all of `tops`: `tl.arange(0, 8)`, masked by "
        '`tl.num_programs(0)`, with `other=float("-inf")`.',
    ],
    rule=_own_block_only,
)


def _pipe_trials(dice: Dice) -> Iterator[Trial]:
    for rows, block in _GRIDS:
        x = dice.values(rows, block)
        arguments = poisoned(rows, block), poisoned(block), _flags(2), x, rows, block
        yield Trial((2,), arguments, {0: x, 2: _flags(2)}, scratch=(1,), together=True)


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
    rule=_each_keeps_to_its_end,
)


def _last_out_trials(dice: Dice) -> Iterator[Trial]:
    for programs, block in _GRIDS:
        x = dice.values(programs * block)
        arguments = poisoned(1), poisoned(programs), _flags(), x, block
        yield Trial((programs,), arguments, {0: x.sum(0, keepdim=True), 2: _flags()}, scratch=(1,))


def _stored_once(launch: Launch, trial: Trial) -> str | None:
    name = launch.kernel.arg_names[0]
    if [access.kind for access in launch.select(name)] != ["store"]:
        return f"{name} should get one plain store, from the last program to finish."
    return _own_block_only(launch, trial)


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
    rule=_stored_once,
)
