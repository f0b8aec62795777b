"""Chapter 5's exercises, with their answers."""

from functools import partial

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit.lessons.barriers import rules
from labkit.sim import Launch
from labkit.tasks import KernelTask, LauncherTask, Prediction, Progress
from labkit.tasks.rules import own_block
from labkit.tasks.trials import LONG, Output, Rng, Trial, Trials
from labkit.ui.timeline import timeline

_waiting = partial(KernelTask.of, waits=True, explain=rules.explaining())
_by_hand = partial(_waiting, explain=rules.explaining(ll=False))


@triton.jit
def mirror_row_kernel(
    out_ptr: tl.tensor, box_ptr: tl.tensor, x_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, i = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    tl.store(box_ptr + row + i, tl.load(x_ptr + row + i))
    tl.debug_barrier()  # every warp has stored its part before any loads another's
    tl.store(out_ptr + row + i, tl.load(box_ptr + row + BLOCK - 1 - i))


@triton.jit
def pass_number_kernel(
    out_ptr: tl.tensor, box_ptr: tl.tensor, flag_ptr: tl.tensor, x_ptr: tl.tensor
) -> None:
    me = tl.program_id(0)
    if me == 0:
        tl.store(box_ptr, tl.load(x_ptr))
        tl.atomic_xchg(flag_ptr, 1, sem="release")  # the store above cannot arrive after this
    else:
        while tl.atomic_cas(flag_ptr, 1, 1, sem="acquire") != 1:  # the load below cannot be older
            pass
        tl.store(out_ptr + me - 1, tl.load(box_ptr))


@triton.jit
def send_block_kernel(
    out_ptr: tl.tensor, box_ptr: tl.tensor, flag_ptr: tl.tensor, x_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    me, i = tl.program_id(0), tl.arange(0, BLOCK)
    if me == 0:
        tl.store(box_ptr + i, tl.load(x_ptr + i))
        tl.debug_barrier()  # one thread releases for all, so it waits until all have stored
        tl.atomic_xchg(flag_ptr, 1, sem="release")
    else:
        while tl.atomic_cas(flag_ptr, 1, 1, sem="acquire") != 1:
            pass
        tl.debug_barrier()
        tl.store(out_ptr + (me - 1) * BLOCK + i, tl.load(box_ptr + i))


@triton.jit
def collect_parts_kernel(
    total_ptr: tl.tensor, parts_ptr: tl.tensor, count_ptr: tl.tensor, x_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    me, programs = tl.program_id(0), tl.num_programs(0)
    tl.store(parts_ptr + me, tl.sum(tl.load(x_ptr + me * BLOCK + tl.arange(0, BLOCK))))
    tl.debug_barrier()
    tl.atomic_add(count_ptr, 1, sem="release")
    if me == 0:
        # The swap fails until all have arrived. Then it acquires and clears the count, in one step.
        while tl.atomic_cas(count_ptr, programs, 0, sem="acquire") != programs:
            pass
        tl.debug_barrier()
        p = tl.arange(0, 8)
        tl.store(total_ptr, tl.sum(tl.load(parts_ptr + p, mask=p < programs, other=0)))


@triton.jit
def locked_add_kernel(
    cells_ptr: tl.tensor, lock_ptr: tl.tensor, x_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0) * BLOCK + i)
    # Of all the programs that try, only one finds 0, since the same step leaves a 1 behind.
    while tl.atomic_cas(lock_ptr, 0, 1, sem="acquire") != 0:
        pass
    tl.debug_barrier()
    tl.store(cells_ptr + i, tl.load(cells_ptr + i) + x)
    tl.debug_barrier()  # every warp has finished before the next program is let in
    tl.atomic_xchg(lock_ptr, 0, sem="release")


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


def _cleared(count: int = 1) -> Output:
    """Flags that start at 0, and that the kernel must leave so."""
    return Output(_flags(count), _flags(count))


def _scratch(size: int) -> Output:
    return Output(None, torch.full((size,), torch.nan))


@_waiting(
    mirror_row_kernel,
    "The first warp loads the end of the box, which the last warp stores. Has it yet?",
    "Put `tl.debug_barrier()` between the store to the box and the load from it.",
    rules=[rules.through_the_box],
    schedules=2,
)
def mirror_row(rng: Rng) -> Trials:
    for programs, block in [(1, 128), (2, _WIDE)]:
        x = rng.values(programs, block)
        yield Trial(Output(x.flip(1)), Output(x), x, block, grid=programs)


@_by_hand(
    pass_number_kernel,
    "Only the two `sem` arguments change. Mend one, and read the message again.",
    "The side that has finished with the box releases. The side that goes on to it acquires.",
    rules=[rules.by_hand, rules.producer_and_consumers],
)
def pass_number(rng: Rng) -> Trials:
    for consumers in (1, 3):
        x = rng.values(1)
        outputs = Output(x.repeat(consumers)), _scratch(1), Output(None, _flags())
        yield Trial(*outputs, x, grid=1 + consumers, together=True)


@_by_hand(
    send_block_kernel,
    "It takes two lines. One sets the flag, as in the last task.",
    "All the warps store, and only one thread releases. Make it wait for them first.",
    rules=[rules.by_hand, rules.producer_and_consumers, rules.own_barriers(1)],
)
def send_block(rng: Rng) -> Trials:
    for consumers, block in [(1, 128), (2, _WIDE)]:
        x = rng.values(block)
        outputs = Output(x.repeat(consumers, 1)), _scratch(block), Output(None, _flags())
        yield Trial(*outputs, x, block, grid=1 + consumers, together=True)


@_by_hand(
    collect_parts_kernel,
    "Start from the three lines of `wait`. Which value means that everybody has arrived?",
    "`tl.atomic_cas(count_ptr, programs, 0, ...)` clears the count only when it is full, and "
    "returns what it found.",
    rules=[rules.by_hand, own_block(3), rules.own_barriers(1)],
)
def collect_parts(rng: Rng) -> Trials:
    for programs, block in [(2, 2), (1, 2), (8, 2), (3, _WIDE)]:
        x = rng.values(programs * block)
        total = Output(x.sum(0, keepdim=True))
        yield Trial(total, _scratch(programs), _cleared(), x, block, grid=programs, together=True)


@_waiting(
    locked_add_kernel,
    "To unlock is to signal 0. To lock is to wait for 0, and leave a 1 behind.",
    "If you look first and set the 1 afterwards, two programs can both see the 0. "
    "`tl.atomic_cas(lock_ptr, 0, 1, ...)` does both in one step.",
    "The order is: acquire, barrier, the work, barrier, release.",
    rules=[rules.by_hand, own_block(2), rules.inside_the_lock, rules.own_barriers(0)],
    explain=rules.explaining(lock=True, ll=False),
    schedules=5,
)
def locked_add(rng: Rng) -> Trials:
    for programs, block in [(2, 2), (5, 2), (3, _WIDE)]:
        x, start = rng.values(programs, block), rng.values(block)
        yield Trial(Output(start + x.sum(0), start), _cleared(), x.flatten(), block, grid=programs)


@_waiting(
    champion_kernel,
    "Take the lock with `ll.wait(lock_ptr, 0, update=1)`, and free it by signalling 0.",
    "The load of `best_ptr` belongs inside the lock too. Free the lock even if you lost.",
    rules=[own_block(2), rules.inside_the_lock],
    explain=rules.explaining(lock=True),
    schedules=5,
)
def champion(rng: Rng) -> Trials:
    for programs, block in _GRIDS:
        x = rng.distinct(999, programs * block) / 4
        best = torch.tensor([300.0 if programs == 3 and block == 2 else -1.0, -1.0])
        won = torch.stack([x.max(), x.argmax()]) if x.max() > best[0] else best.clone()
        yield Trial(Output(won, best), _cleared(), x, block, grid=programs)


@_waiting(
    below_top_kernel,
    "Store your block's maximum in `tops[program]`, then call `ll.grid_barrier(barrier_ptr)`.",
    "After the barrier, every program loads all of `tops`: `tl.arange(0, 8)`, masked by "
    '`tl.num_programs(0)`, with `other=float("-inf")`.',
    rules=[own_block(3)],
    schedules=5,
)
def below_top(rng: Rng) -> Trials:
    for programs, block in _GRIDS:
        x = rng.values(programs * block) - 10
        x *= 1e36 if (programs, block) == (3, 2) else 1  # below any stand-in for -inf
        outputs = Output(x.max() - x), _scratch(programs), Output(None, _flags())
        yield Trial(*outputs, x, block, grid=programs, together=True)


@_waiting(
    pipe_kernel,
    "There are two hand-overs for each row: the slot is full, and the slot is free again.",
    "One flag can say both. The producer waits for 0 and signals 1, and the consumer waits for "
    "1 and signals 0.",
    "The consumer signals *after* it has loaded the slot, or the next row can overwrite it.",
    rules=[rules.each_keeps_to_its_end],
    schedules=5,
)
def pipe(rng: Rng) -> Trials:
    for rows, block in [(2, 2), (0, 2), (1, 2), (7, 2), (3, _WIDE)]:
        x = rng.values(rows, block)
        yield Trial(Output(x), _scratch(block), _cleared(2), x, rows, block, grid=2, together=True)


@_waiting(
    last_out_kernel,
    "Store your part, then count yourself in. `ll.signal(count_ptr, 1, add=True)` returns how "
    "many came before you.",
    "The program that finds `programs - 1` is the last. But a signal only releases: to read "
    "the others' parts, it must acquire too.",
    "`ll.wait(count_ptr, programs, update=0)` is over at once, acquires, and clears the count.",
    rules=[own_block(3), rules.stored_once],
    schedules=5,
)
def last_out(rng: Rng) -> Trials:
    for programs, block in _GRIDS:
        x = rng.values(programs * block)
        total = Output(x.sum(0, keepdim=True))
        yield Trial(total, _scratch(programs), _cleared(), x, block, grid=programs)


@triton.jit
def relay(flags_ptr: tl.tensor, after_ptr: tl.tensor) -> None:
    me = tl.program_id(0)
    after = tl.load(after_ptr + me)
    if after >= 0:
        ll.wait(flags_ptr + after, 1)
    ll.signal(flags_ptr + me, 1)


def _last_to_signal(launch: Launch) -> int:
    return launch.select("flags_ptr", "atomic")[-1].program


@Prediction.of(
    "Which program waits for nobody? Start there, and ask who is waiting for that one.",
    figure=_last_to_signal,
    saying="Program {} waits until all the others have signalled.",
    why="The flags set the order, on every schedule, and the programs' numbers do not.",
    picture=lambda launch: timeline(
        launch, "flags_ptr", title="Each program waits for the one it names"
    ),
)
def waiter() -> None:
    relay[(4,)](_flags(4), torch.tensor([2, 0, 3, -1], dtype=torch.int32))


@triton.jit
def meet(passed_ptr: tl.tensor, count_ptr: tl.tensor) -> None:
    ll.grid_barrier(count_ptr)
    tl.store(passed_ptr + tl.program_id(0), 1)


@Prediction.of(
    "What must the count reach before anybody goes on?",
    "A program that is spinning has not ended. When do programs 4 and 5 get a place?",
    figure=lambda launch: len(launch.select("passed_ptr", "store")),
    saying="Of the six programs, {} get past the barrier.",
    why="Four wait for the other two, which cannot start until one of the four has ended.",
    picture=lambda launch: timeline(launch, title="Four programs wait for two that never start"),
    resident=4,
)
def past_the_barrier() -> None:
    meet[(6,)](_flags(6), _flags())


@triton.jit
def scan_backwards(
    out_ptr: tl.tensor, x_ptr: tl.tensor, ticket_ptr: tl.tensor, sums_ptr: tl.tensor,
    flags_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # Ticket 0 gets the end of x, so a program waits only for one that started before it.
    ticket = tl.atomic_add(ticket_ptr, 1, sem="relaxed")
    i = (tl.num_programs(0) - 1 - ticket) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n, other=0)
    ll.wait(flags_ptr + ticket - 1, mask=ticket > 0)
    after = tl.load(sums_ptr + ticket - 1, mask=ticket > 0, other=0)
    tl.store(sums_ptr + ticket, after + tl.sum(x))
    ll.signal(flags_ptr + ticket)
    tl.store(out_ptr + i, after + tl.cumsum(x, reverse=True), mask=i < n)


def sums_to_the_end_answer(x: torch.Tensor) -> torch.Tensor:
    tiles, out = triton.cdiv(len(x), 1024), torch.empty_like(x)
    # The ticket and the flags must start at 0 in every call. The sums are written before use.
    ticket, flags = x.new_zeros(1, dtype=torch.int32), x.new_zeros(tiles, dtype=torch.int32)
    scan_backwards[(tiles,)](out, x, ticket, x.new_empty(tiles), flags, len(x), BLOCK=1024)
    return out


@LauncherTask.of(
    sums_to_the_end_answer,
    "Start from `chained_scan`. The launcher makes the ticket and the flags, all zero.",
    "A tile needs the tiles to its right, so give ticket 0 the last tile. "
    "`tl.cumsum(x, reverse=True)` sums from the right within a tile.",
    "The last tile may be short: mask its load, with `other=0`, and its store.",
    helpers=[scan_backwards],
    rules=[rules.one_launch_of_small_tiles],
    explain=rules.explaining(),
    schedules=3,
    waits=True,
)
def sums_to_the_end(rng: Rng) -> Trials:
    for n in (5, 1, 1025, 4096, 20_005, LONG):
        x = rng.values(n)
        x = x.round() / 4 if n > 5 else x  # quarters add up exactly in any order
        yield Trial(x, result=x.flip(0).cumsum(0).flip(0), long=n > 4096)


progress = Progress(
    {
        "One line": mirror_row,
        "Two words": pass_number,
        "Write `signal`": send_block,
        "Write `wait`": collect_parts,
        "Write a lock": locked_add,
        "Predict who gets past": past_the_barrier,
        "Predict who signals last": waiter,
        "Two cells at once": champion,
        "Two phases in one launch": below_top,
        "A pipe": pipe,
        "Last one out": last_out,
        "A kernel and its launcher": sums_to_the_end,
    }
)
