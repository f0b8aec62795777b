"""The inline PTX that waiting needs.

A single flag is watched by thread 0 alone, so the threads of a program can hold different answers.
They meet in `anyone`, and only its result may steer a loop that has a barrier in it.
"""

import triton
import triton.language as tl

from labkit.language._internals import launch_option, needs_nvidia

TIMEOUT = tl.constexpr(20.0)  # seconds


@triton.jit
def watch(
    flags: tl.tensor, low: tl.tensor, span: tl.tensor, pending: tl.tensor,
    SEM: tl.constexpr, SCOPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Look at the `pending` flags. Gives those that are not yet from `low` to `low + span`.

    It only loads. Polling by an atomic could undo a write by the host, if the bus has no atomics.
    """
    needs_nvidia()
    PTX: tl.constexpr = _watch_ptx(len(flags.shape) == 0, SEM, SCOPE)
    arguments = [flags, low, span, pending.to(tl.int32)]
    return tl.inline_asm_elementwise(PTX, "=r,l,r,r,r", arguments, tl.int32, False, 1) != 0


@triton.constexpr_function
def _watch_ptx(single: bool, sem: str, scope: str) -> str:
    return f"""{{
        .reg .pred waiting, again;
        .reg .b32 seen, tries;
        mov.b32 tries, {"%tid.x" if single else 0};
        setp.eq.u32 waiting, tries, 0;
        setp.ne.and.u32 waiting, $4, 0, waiting;
        @!waiting bra DONE;
    LOOK:
        ld.{sem}.{scope}.global.b32 seen, [$1];
        sub.u32 seen, seen, $2;
        setp.gt.u32 waiting, seen, $3;
        add.u32 tries, tries, 1;
        setp.lt.and.u32 again, tries, {64 if single else 1}, waiting;
        @again bra LOOK;
    DONE:
        selp.b32 $0, 1, 0, waiting;
    }}"""


@triton.jit
def arrive(counter: tl.tensor, amount: tl.tensor) -> tl.tensor:
    """A releasing add whose old value only thread 0 gets: telling the others would take time."""
    return tl.inline_asm_elementwise(
        """{
        .reg .pred first;
        mov.u32 $0, %tid.x;
        setp.eq.u32 first, $0, 0;
        @first atom.release.gpu.global.add.u32 $0, [$1], $2;
        }""",
        "=&r,l,r", [counter, amount], tl.uint32, False, 1,
    )  # fmt: skip


@triton.jit
def anyone(condition: tl.tensor) -> tl.tensor:
    """A barrier for the program's threads, which tells all whether it is true in any of them."""
    needs_nvidia()
    tl.static_assert(launch_option("num_ctas") == 1, "waiting needs num_ctas=1")
    PTX: tl.constexpr = _anyone_ptx(32 * launch_option("num_warps"))
    return tl.inline_asm_elementwise(PTX, "=r,r", [condition.to(tl.int32)], tl.int32, False, 1) != 0


@triton.constexpr_function
def _anyone_ptx(threads: int) -> str:
    return f"""{{
        .reg .pred any;
        setp.ne.u32 any, $1, 0;
        bar.red.or.pred any, 0, {threads}, any;
        selp.b32 $0, 1, 0, any;
    }}"""


@triton.jit
def order_descriptors(SEM: tl.constexpr) -> None:
    """Call before a "release", or after an "acquire". Neither reaches the TMA's accesses by itself.

    Triton waits only until a descriptor's store has read its tile, and not until it has landed.
    """
    # The barrier that goes with this would hold back only one part of a cluster.
    tl.static_assert(launch_option("num_ctas") == 1, "a release or an acquire needs num_ctas=1")
    PTX: tl.constexpr = _descriptors_ptx(SEM, launch_option("arch"))
    if PTX != "":
        tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, False, 1)


@triton.jit
def wait_for_earlier_launch() -> None:
    """The first line of a kernel that is launched with `launch_pdl=True`.

    From Hopper on, the GPU then sets this launch up while the one before it is still ending, which
    saves about a microsecond. No program may touch memory until that one has ended.
    """
    if _is_hopper_or_later(launch_option("arch")):
        tl.extra.cuda.gdc_wait()


@triton.constexpr_function
def _is_hopper_or_later(arch: str) -> bool:
    return arch.startswith("sm") and int(arch[2:]) >= 90


@triton.constexpr_function
def _descriptors_ptx(sem: str, arch: str) -> str:
    if not _is_hopper_or_later(arch):  # there is no TMA
        return ""
    return "cp.async.bulk.wait_group 0;" if sem == "release" else "fence.proxy.async.global;"


@triton.jit
def overdue(deadline: tl.tensor, timeout: tl.tensor, status: tl.tensor) -> tl.tuple:
    """Call after each failed look, first with a `deadline` of 0. Gives it back, and if it is past.

    With no `status` cell, a wait that is overdue stops the kernel here. With one that holds a
    failure already, the wait is overdue at once, so a kernel pays for one timeout and not for many.
    """
    needs_nvidia()
    now = tl.extra.cuda.globaltimer()
    nanoseconds = tl.minimum(tl.cast(timeout, tl.float32), 1e9) * 1e9  # 30 years at most
    deadline = tl.where(deadline == 0, now + nanoseconds.to(tl.int64), deadline)
    if status is None:
        tl.inline_asm_elementwise("@$1 trap;", "=r,b", [now > deadline], tl.int32, False, 1)
        late = tl.full([], False, tl.int1)
    else:
        late = anyone((now > deadline) | (tl.load(status, volatile=True) != 0))
    return deadline, late
