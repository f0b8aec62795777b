"""The wording of everything that the simulator reports."""

import re

from labkit.sim.errors import (
    TOO_LARGE,
    DeadlockError,
    KernelError,
    OutOfBoundsError,
    Site,
    element,
    unchecked,
)
from labkit.sim.memory import Buffer
from labkit.sim.scheduler import Scheduler
from labkit.sim.trace import Access, Finding, Launch

VERBS = {"load": "loads", "store": "stores to", "atomic": "atomically updates"}
_MOST_QUEUES = 4
_MOST_FLAGS = 200  # accesses that are searched for advice
_USE_STRIDES = (
    "The tensor is not contiguous. Multiply each index by the tensor's own stride, and mask each "
    "axis by its size."
)


def fault(launch: Launch, program: int, site: Site, problem: str, *more: str) -> KernelError:
    message = "\n".join([f"{launch._name_programs([program])} {problem}", str(site), *more])
    return KernelError(message, programs=[program], site=site)


def too_large(
    launch: Launch, problem: str, option: str, limit: int, site: Site | None = None
) -> KernelError:
    at = f"\n{site}" if site else ""
    error = KernelError(
        f"{launch.kernel.__name__} {problem}, past the simulator's limit ({option}={limit:,})."
        f"{at}\nIf this is no endless loop, use a smaller input, or raise the limit with "
        f"{name_limit(option)}.",
        site=site,
    )
    return unchecked(error, TOO_LARGE)


def name_limit(option: str) -> str:
    return f"{option}=... (--{option.replace('_', '-')} for the command)"


def out_of_bounds(launch: Launch, access: Access) -> OutOfBoundsError:
    buffer = access._buffer
    outside = access._offsets[~buffer.holds(access._offsets, access.width)]
    offset = int(outside[0])
    index = buffer.index_of(offset)
    target = f"{buffer.name} + {offset // buffer.itemsize}"
    if index:
        target = element(buffer.name, index) + (f" ({target})" if len(index) > 1 else "")
    layout = f"shape {buffer.shape}"
    if 0 <= offset < buffer.nbytes - access.width:
        layout += f" and strides {buffer.strides}, so that address is in a gap between its elements"
        advice = _USE_STRIDES
    elif offset > 0 and 0 in buffer.strides and not buffer.tensor.is_contiguous():
        layout += f" and strides {buffer.strides}, so it has fewer elements in memory"
        advice = _USE_STRIDES
    elif offset < 0 and buffer.nbytes >= 2**31 * buffer.itemsize:
        advice = "A 32-bit offset may have overflowed: convert the index with .to(tl.int64) first."
    elif re.search(r"\bll\.(load|store)\(", access.site.text):
        advice = "With a block pointer, check boundary_check=, shape and strides; else mask=."
    elif offset < 0:
        advice = "A negative offset does not count from the end, as in Python. Mask those lanes."
    else:
        advice = "Check the index arithmetic, and switch off lanes past the end with mask=."
    return OutOfBoundsError(
        f"{launch._name_programs([access.program])} {VERBS[access.kind]} {target}, "
        f"but that tensor has {layout}.\n{access.site}\n"
        f"Lanes outside: {outside.size} of {access._offsets.size}. {advice}",
        argument=buffer.name,
        index=index or None,
        programs=[access.program],
        site=access.site,
    )


def no_such_bin(
    launch: Launch, program: int, site: Site, bins: Buffer, index: int
) -> OutOfBoundsError:
    return OutOfBoundsError(
        f"{launch._name_programs([program])} adds to bin {index} of its {bins.name}, but they run "
        f"from 0 to {bins.shape[1] - 1}.\n{site}\nCheck the index, or mask the lane off.",
        argument=bins.name,
        index=(index,),
        programs=[program],
        site=site,
    )


def unknown_address(launch: Launch, program: int, site: Site) -> OutOfBoundsError:
    return OutOfBoundsError(
        f"{launch._name_programs([program])} uses an address that is in none of the kernel's "
        f"tensors.\n{site}\nIf it comes from a table of pointers, declare the tensors that the "
        "table points to: labkit.simulate(tensors=[...]).",
        programs=[program],
        site=site,
    )


def misaligned(launch: Launch, access: Access) -> KernelError:
    problem = (
        f"{VERBS[access.kind]} {access.width} bytes of {access.argument} at an address that is "
        f"no multiple of {access.width}, which is a fault on a GPU"
    )
    error = fault(launch, access.program, access.site, problem)
    error.argument = access.argument
    return error


def deadlock(launch: Launch, scheduler: Scheduler, resident: int) -> DeadlockError:
    queues = sorted(scheduler.queues.values(), key=lambda q: min(p.id for p in q.programs))
    lines = ["every running program is waiting, and none is left to end the wait."]
    flags = []
    for queue in queues[:_MOST_QUEUES]:
        access, _, _, values = queue.readings[-1]
        indices = [access._buffer.index_of(int(offset)) for offset in access._offsets[[0, -1]]]
        first, last = (element(access.argument, index) for index in indices)
        held = ", ".join(map(str, values[:8].tolist())) + (", ..." if values.size > 8 else "")
        flag = f"{first}, which holds" if first == last else f"{first} to {last}, which hold"
        who = launch._name_programs(p.id for p in queue.programs)
        lines.append(f"Waiting on {flag} {held}: {who}\n{access.site}")
        flags.append((access, indices[0]))
    if rest := [p.id for queue in queues[_MOST_QUEUES:] for p in queue.programs]:
        lines.append(f"Waiting on other flags: {launch._name_programs(rest)}")
    if unstarted := list(scheduler.unstarted):
        lines.append(
            f"Never started: {launch._name_programs(unstarted)}. Only {resident} can be resident "
            "at once, and a waiting program keeps its place. Launch no more programs than fit, "
            "or wait only for programs that are known to have started."
        )
    else:
        lines.append("Every program has started. Check who should set the flag, and to what value.")
    access, index = flags[0]
    return DeadlockError(
        "\n".join(lines),
        argument=access.argument,
        index=index,
        programs=sorted(p.id for queue in queues for p in queue.programs),
        site=access.site,
    )


def conflict(launch: Launch, first: Access, second: Access, address: int, same: bool) -> Finding:
    """Two programs' accesses to `address` that nothing orders."""
    index = second._buffer.index_of(address - second._buffer.address)
    target = element(second.argument, index)
    who = launch._name_programs([first.program, second.program])
    if same:
        lines = [f"{who} both store the same value to {target}. That is harmless, but wasted."]
    else:
        lines = [f"{who} race on {target}: nothing makes one of them go first."]
    for access in (first, second):
        alias = "" if access.argument == second.argument else f" through {access.argument}"
        verb = f"{VERBS[access.kind]} it{alias}"
        lines.append(f"Program {launch.program_id(access.program)} {verb}:\n{access.site}")
    if not same:
        lines.append(_race_advice(launch, first, second))
    return Finding(
        "same-value" if same else "race",
        "\n".join(lines),
        second.argument,
        index,
        (first.program, second.program),
        (first, second),
    )


def _race_advice(launch: Launch, first: Access, second: Access) -> str:
    # Atomics between the two accesses suggest a hand-over through a flag that fell short.
    atomics = [a for a in launch.accesses[: second.step + 1] if a.order and not a._buffer.on_chip]
    between = [a for a in atomics if a.step >= first.step]
    if any(a.order and not a.order.crosses_programs for a in between):
        return 'scope="cta" is atomic within one program only. Between programs use scope="gpu".'
    before = [a for a in atomics if a is not second]
    one, other = _loose_look(before, first), _loose_look(before, second)
    if one and other and one.site == other.site and _overlap(one, other):
        return (
            "Both got past the same wait. If that is a lock, the look and the set must be one "
            "step: tl.atomic_cas(lock, 0, 1), or ll.wait(lock, 0, update=1)."
        )
    # A flag is one that the first program sets after its access, and the second then reads.
    signals = [a for a in between if a.program == first.program and a.kind != "load"]
    looks = [a for a in between if a.program == second.program and a.kind != "store"]
    pairs = [
        (signal.order, look.order)
        for signal in signals[-_MOST_FLAGS:]
        for look in looks[-_MOST_FLAGS:]
        if signal is not first and look is not second and signal.step < look.step
        if signal.order and look.order and not signal._idle and _overlap(signal, look)
    ]
    if pairs and not any(sent.releases for sent, _ in pairs):
        return 'If a flag hands this over, the atomic that sets it needs sem="release".'
    if pairs and not any(seen.acquires for _, seen in pairs):
        return 'If a flag hands this over, the atomic that reads it needs sem="acquire".'
    if (first.order is None) != (second.order is None):
        return "One of the two is atomic. The other must be too: ll.signal sets a flag atomically."
    if pairs:
        return (
            "A release and an acquire came between, but did not order these two. Does the wait "
            "see an old signal? If it is a lock, the look and the set must be one step."
        )
    writer, reader = (first, second) if second.kind == "load" else (second, first)
    earlier = launch.accesses[: writer.step]
    if (
        reader.kind == "load"
        and any(
            a.program == writer.program and a.order and a.order.releases and not a._idle
            for a in earlier
        )
        and any(a.program == writer.program and a.site == writer.site for a in earlier)
    ):
        return (
            f"Program {launch.program_id(writer.program)} writes here again without waiting to "
            f"hear that program {launch.program_id(reader.program)} has finished reading. Reusing "
            "memory takes a second hand-over, from the reader back to the writer."
        )
    return (
        "Give each element to one program, update it with an atomic, "
        "or hand it over with a release and an acquire."
    )


def _loose_look(atomics: list[Access], access: Access) -> Access | None:
    """The poll that led to `access`, if its flag was set only on a later line, or by nobody."""
    own = [a for a in atomics if a.program == access.program and a.step < access.step]
    if not own:
        return None
    last = own.pop()
    if all(_is_poll(a) for a in atomics if _overlap(a, last)):
        return last
    if own and _is_poll(own[-1]) and own[-1].site != last.site and _overlap(own[-1], last):
        return own[-1]
    return None


def _is_poll(access: Access) -> bool:
    return access._idle or access.kind == "load"


def _overlap(a: Access, b: Access) -> bool:
    start, other = a._buffer.address, b._buffer.address
    return start + a._low < other + b._high and other + b._low < start + a._high


def lanes_collide(launch: Launch, access: Access, offset: int) -> Finding:
    index = access._buffer.index_of(offset)
    return Finding(
        "lanes",
        f"{launch._name_programs([access.program])} stores different values to "
        f"{element(access.argument, index)} from several lanes of one store, and any of them may "
        f"win.\n{access.site}\nGive each lane its own address, or combine them with an atomic.",
        access.argument,
        index,
        (access.program,),
        (access,),
    )
