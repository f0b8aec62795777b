"""The findings that end a launch, each with its message."""

import math
import re

from labkit.sim.access import VERBS, Access
from labkit.sim.findings import Finding
from labkit.sim.machine.scheduler import Scheduler
from labkit.sim.memory import element
from labkit.sim.options import Options
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site

_MOST_QUEUES = 4
_USE_STRIDES = (
    "The tensor is not contiguous. Multiply each index by the tensor's own stride, and mask each "
    "axis by its size."
)


def too_large(
    launch: LaunchRecord, problem: str, option: str, options: Options, site: Site
) -> Finding:
    """The `problem` leads up to the words "the simulator's limit"."""
    text = (
        f"{launch.name} {problem} the simulator's limit ({option}={getattr(options, option):,})."
        f"\n{site}\nIf this is no endless loop, use a smaller input, with sizes as awkward as the "
        f"real ones. Or raise the limit with {option}=... (--{option.replace('_', '-')} for the "
        "command)."
    )
    return Finding("too-large", text, site)


def sampled(launch: LaunchRecord, finished: int, site: Site, cause: str | None) -> Finding:
    """The `cause` is that of an unknown value, if one cut programs short at this `site`."""
    total, cut = math.prod(launch.grid), len(launch.routes) - finished
    ran = f"{finished:,} of its {total:,} programs ran"
    if cut > 0:
        ran += f" to the end, and {cut:,} part of the way"
    why = f"{launch.name} is too large to run whole, so it was sampled: {ran}."
    if cause:
        why = (
            f"{launch.name} has an address or a branch that depends on values which are unknown, "
            f"because {cause}. So only {ran}."
        )
    cure = "Its results are unknown. To check those, and every program, run it on small inputs too."
    return Finding("sampled", f"{why}\n{site}\n{cure}", site, programs=tuple(sorted(launch.routes)))


def out_of_bounds(launch: LaunchRecord, access: Access) -> Finding:
    buffer = access.buffer
    outside = access.byte_offsets[~buffer.holds(access.byte_offsets, access.width)]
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
    return launch.finding_at(
        "out-of-bounds",
        access.program,
        access.site,
        f"{VERBS[access.kind]} {target}, but that tensor has {layout}.",
        f"Lanes outside: {outside.size} of {access.byte_offsets.size}. {advice}",
        argument=buffer.name,
        index=index or None,
    )


def no_such_bin(
    launch: LaunchRecord, program: int, site: Site, bins: str, index: int, count: int
) -> Finding:
    problem = f"adds to bin {index} of its {bins}, but they run from 0 to {count - 1}."
    cure = "Check the index, or mask the lane off."
    return launch.finding_at(
        "out-of-bounds", program, site, problem, cure, argument=bins, index=(index,)
    )


def outside_array(
    launch: LaunchRecord, program: int, site: Site, array: str, offset: int, size: int
) -> Finding:
    problem = f"accesses byte {offset:,} of its {array}, which has {size:,} bytes."
    cure = "An address in PTX counts bytes. Check it, or switch the lane off with a predicate."
    return launch.finding_at("out-of-bounds", program, site, problem, cure, argument=array)


def unknown_address(launch: LaunchRecord, program: int, site: Site) -> Finding:
    problem = "uses an address that is in none of the kernel's tensors."
    cure = (
        "If it comes from a table of pointers, declare the tensors that the table points to: "
        "labkit.simulate(tensors=[...])."
    )
    return launch.finding_at("out-of-bounds", program, site, problem, cure)


def misaligned(launch: LaunchRecord, access: Access) -> Finding:
    problem = (
        f"{VERBS[access.kind]} {access.width} bytes of {access.argument} at an address that is "
        f"no multiple of {access.width}, which is a fault on a GPU"
    )
    return launch.finding_at(
        "misaligned", access.program, access.site, problem, argument=access.argument
    )


def deadlock(launch: LaunchRecord, scheduler: Scheduler, resident: int) -> Finding:
    queues = sorted(scheduler.queues.values(), key=lambda q: min(p.id for p in q.programs))
    lines = ["every running program is waiting, and none is left to end the wait."]
    flags = []
    for queue in queues[:_MOST_QUEUES]:
        access, _, _, values = queue.readings[-1]
        indices = [access.buffer.index_of(int(offset)) for offset in access.byte_offsets[[0, -1]]]
        first, last = (element(access.argument, index) for index in indices)
        held = ", ".join(map(str, values[:8].tolist())) + (", ..." if values.size > 8 else "")
        flag = f"{first}, which holds" if first == last else f"{first} to {last}, which hold"
        who = launch.name_programs(p.id for p in queue.programs)
        lines.append(f"Waiting on {flag} {held}: {who}\n{access.site}")
        flags.append((access, indices[0]))
    if rest := [p.id for queue in queues[_MOST_QUEUES:] for p in queue.programs]:
        lines.append(f"Waiting on other flags: {launch.name_programs(rest)}")
    if unstarted := list(scheduler.unstarted):
        lines.append(
            f"Never started: {launch.name_programs(unstarted)}. Only {resident} can be resident "
            "at once, and a waiting program keeps its place. Launch no more programs than fit, "
            "or wait only for programs that are known to have started."
        )
    else:
        lines.append("Every program has started. Check who should set the flag, and to what value.")
    access, index = flags[0]
    waiting = tuple(sorted(p.id for queue in queues for p in queue.programs))
    return Finding("deadlock", "\n".join(lines), access.site, access.argument, index, waiting)
