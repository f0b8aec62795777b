"""The rules of chapter 5's tasks, and the causes of a lock that fails, all read from what ran."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, pairwise, permutations
from math import inf

from labkit.sim import Access
from labkit.tasks import Verdict
from labkit.tasks.rules import Rule
from labkit.tasks.trials import Attempt


def by_hand(attempt: Attempt) -> str | None:
    """The compiled kernel names the file of each line that went into it, however it was called."""
    if re.search(r"labkit/language/(signals|_spin)\.py", attempt.launch.compile().ttgir):
        return "this task is to be built from Triton's own atomics, with nothing from labkit."
    return None


def inside_the_lock(attempt: Attempt) -> str | None:
    """The data passes from one program to the next only by a release of the lock and an acquire."""
    (data, accesses), (lock, turns) = attempt.accesses_to(0), attempt.accesses_to(1)
    for access in accesses if attempt.trial.grid[0] > 1 else ():
        own = [turn for turn in turns if turn.program == access.program and turn.kind != "load"]
        if not own or not own[0].step < access.step < own[-1].step:
            return f"program {access.program} touches {data} without holding {lock}.\n{access.site}"
    for last, access in pairwise(accesses):
        between = [turn for turn in turns if last.step < turn.step < access.step]
        frees = [t.step for t in between if t.program == last.program and not t.changed_nothing]
        takes = [t.step for t in between if t.program == access.program]
        if last.program != access.program and not (frees and takes and frees[0] < takes[-1]):
            return (
                f"program {access.program} touches {data} while program {last.program} holds "
                f"{lock}. A lock keeps the others waiting until it is free.\n{access.site}"
            )
    if attempt.trial.grid[0] > 1 and not (
        _orders(attempt, "acquire") and _orders(attempt, "release")
    ):
        return f'{lock} orders nothing. Take it with sem="acquire", and free it with sem="release".'
    return None


def _orders(attempt: Attempt, sem: str) -> bool:
    """Whether an atomic on the lock, or a fence, has this order."""
    sems = {turn.order.sem for turn in attempt.accesses_to(1)[1] if turn.order}
    return bool(sems & {sem, "acq_rel"}) or any(
        r.fences[sem] for r in attempt.launch.routes.values()
    )


def explaining(lock: bool = False, ll: bool = True) -> Callable[[Attempt, Verdict], Verdict]:
    """Names the slip behind a fault, where the record shows one, in place of its effect.

    Otherwise the simulator's advice stands, less what the task rules out: a second launch, fewer
    programs, and unless `ll` is allowed, its helpers.
    """

    def explain(attempt: Attempt, fault: Verdict) -> Verdict:
        if fault.cause in ("race", "deadlock", "wrong"):
            own = _slips_in_a_lock(attempt) if lock else () if ll else _slips_in_a_wait(attempt)
            slips = chain(own, _slips_with_flags(attempt))
            if slip := next(slips, None):
                return replace(fault, message=slip, suspects=())
        message = fault.message.replace("move it to a later launch, or ", "")
        message = re.sub("Launch no more programs.*, or wait only", "Wait only", message)
        message = message if ll else re.sub(r", (or|as) ll\.\w+( is|\(.*?\))", "", message)
        return replace(fault, message=message)

    return explain


def _slips_with_flags(attempt: Attempt) -> Iterator[str]:
    """In these tasks the tensors of integers are the flags."""
    trial, trace = attempt.trial, attempt.trace
    flags = [i for i, tensor in trial.tensors.items() if not tensor.is_floating_point()]
    for name, accesses in map(attempt.accesses_to, flags):
        for access in (each for each in accesses if trace.findings and each.kind != "atomic"):
            if not access.order:
                yield (
                    f"Program {access.program} touches {name} with a plain {access.kind}, which "
                    f'orders nothing.\n{access.site}\nSet a flag by an atomic with sem="release", '
                    'and read it by one with sem="acquire".'
                )
    for i in (i for i in flags if trial.outputs[i].expected is not None and not trace.exception):
        for cell, value in enumerate(trial.tensors[i].tolist()):
            if value:
                yield f"{attempt.names[i]}[{cell}] is left at {value}. The next launch needs a 0."


def _slips_in_a_wait(attempt: Attempt) -> Iterator[str]:
    """In these tasks data is handed over once, by the flag that is the third argument."""
    flag, turns = attempt.accesses_to(2)
    for race in attempt.trace.findings:
        for waiter, other in permutations(race.programs, 2):
            looks = [turn for turn in turns if turn.program == waiter]
            signals = [t.step for t in turns if t.program == other and not t.changed_nothing]
            if looks and looks[-1].changed_nothing and looks[-1].step < min(signals, default=inf):
                cure = (
                    "Is the loop's test the wrong way round? It must go round again"
                    if looks[-1].site.text.startswith("while")
                    else "One look is not enough. Repeat it in a `while` loop,"
                )
                yield (
                    f"Program {waiter} goes on before program {other} has signalled.\n"
                    f"{looks[-1].site}\n{cure} until {flag} holds the value that it waits for."
                )


def _slips_in_a_lock(attempt: Attempt) -> Iterator[str]:
    (data, accesses), (lock, turns) = attempt.accesses_to(0), attempt.accesses_to(1)
    changes = [turn for turn in turns if not turn.changed_nothing and turn.kind != "load"]
    for program, access in {each.program: each for each in accesses[::-1]}.items():
        tries = [turn for turn in turns if turn.program == program and turn.step < access.step]
        looks = [turn for turn in tries if turn.site == tries[-1].site]
        # A lock of another build, such as one with tickets, is taken on more than one line.
        is_plain = looks == tries and any(t.site == looks[-1].site for t in changes if looks)
        if not (is_plain and looks[-1].changed_nothing):
            continue
        loops = looks[-1].site.text.startswith("while") or len(looks) > 1
        cure = (
            "The loop's test is the wrong way round: go round again while the old value is not 0."
            if loops
            else "One try is not enough: repeat it in a `while` loop, until the old value is 0."
        )
        yield (
            f"Program {program} finds {lock} taken, and goes on to {data} all the same.\n"
            f"{looks[-1].site}\n{cure}"
        )
    for access in accesses[-1:]:
        later = [t for t in changes if t.program == access.program and t.step > access.step]
        if not later and (held := int(attempt.trial.arguments[1].item())):
            yield (
                f"Program {access.program} takes {lock} and never frees it. Nobody else can have "
                f"a lock which holds {held}. After the work, set it back to 0 with a release."
            )


def own_barriers(position: int) -> Rule:
    """Written barriers part the data from each acquire and release, whatever the compiler adds."""

    def rule(attempt: Attempt) -> str | None:
        name = attempt.launch.kernel.arg_names[position]
        touched: dict[int, Access] = {}  # by program, the latest
        acquired: dict[int, Access] = {}
        for access in attempt.accesses:
            earlier, where = None, ""
            if access.argument == name:
                earlier, where = acquired.get(access.program), "after this acquire"
                touched[access.program], site = access, (earlier or access).site
            elif access.order:
                if access.order.releases and not access.changed_nothing:
                    earlier, where = touched.get(access.program), "before this release"
                if access.order.acquires:
                    acquired[access.program] = access
                site = access.site
            if earlier and earlier.barriers == access.barriers:
                return (
                    f"only thanks to how it was compiled. Write tl.debug_barrier() {where}, so "
                    f"that it covers all the threads that touch {name}.\n{site}"
                )
        return None

    return rule


def through_the_box(attempt: Attempt) -> str | None:
    box, accesses = attempt.accesses_to(1)
    out, results = attempt.accesses_to(0)
    readers = {access.program for access in accesses if access.kind == "load"}
    if readers and len({access.barriers for access in accesses}) == 1:
        return f"no barrier comes between the store to {box} and the load from it."
    for access in results:
        if access.program not in readers:
            return f"program {access.program} writes {out} without loading from {box}."
    return None


def producer_and_consumers(attempt: Attempt) -> str | None:
    (out, results), (x, loads) = attempt.accesses_to(0), attempt.accesses_to(3)
    if any(access.program != 0 for access in loads) or any(a.program == 0 for a in results):
        return f"only program 0 may read {x}, and only the others may write {out}."
    return None


def each_keeps_to_its_end(attempt: Attempt) -> str | None:
    out, *_others, x = attempt.launch.kernel.arg_names[:4]
    for name, program in [(x, 0), (out, 1)]:
        if any(access.program != program for access in attempt.launch.select(name)):
            return f"only program {program} may touch {name}."
    return None


def stored_once(attempt: Attempt) -> str | None:
    total, accesses = attempt.accesses_to(0)
    if [access.kind for access in accesses] != ["store"]:
        return f"{total} should get one plain store, from the last program to finish."
    parts, accesses = attempt.accesses_to(1)
    writer: dict[int, int] = {}
    for access in accesses:
        for cell in access.offsets.tolist() if access.kind == "atomic" else ():
            if (
                not access.changed_nothing
                and writer.setdefault(cell, access.program) != access.program
            ):
                return (
                    f"several programs add to {parts}[{cell}], in an order that varies, so the "
                    f"last bits would too.\n{access.site}"
                )
    return None


def one_launch_of_small_tiles(attempt: Attempt) -> str | None:
    if attempt.tunes:  # it launches once for each configuration, and each is tried alone next
        return None
    if (launches := len(attempt.trace.launches)) != 1:
        return f"it takes {launches} launches, and one is allowed."
    loaded: Counter[int] = Counter()
    for access in attempt.launch.select(kind="load"):
        if access.buffer.address == attempt.trial.arguments[0].data_ptr():
            loaded[access.program] += access.offsets.size
    for program, count in loaded.items():
        if count > 1024:
            return f"program {program} loads {count:,} elements, and may load 1,024."
    return None
