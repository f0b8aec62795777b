"""The findings that end a launch, each with its message."""

import math

import numpy as np

from labkit.sim.access import VERBS, Access
from labkit.sim.findings import Finding
from labkit.sim.internals import fake_gpu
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
    if fake_gpu.is_timing():
        why = f"{launch.name} is too large to run whole in a benchmark, so it was sampled: {ran}."
    if cause:
        why = (
            f"{launch.name} has an address or a branch that depends on values which are unknown, "
            f"because {cause}. So only {ran}."
        )
    cure = "Its results are unknown. To check those, and every program, run it on small inputs too."
    programs = tuple(sorted(launch.routes))
    return Finding("sampled", f"{why}\n{site}\n{cure}", site, programs=programs, cut_short=cut)


def out_of_bounds(launch: LaunchRecord, access: Access) -> Finding:
    buffer = access.buffer
    outside = access.byte_offsets[~buffer.holds(access.byte_offsets, access.width)]
    offset, way = int(outside[0]), launch.pointer_kinds[access.place]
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
    elif way == "tensor descriptor":
        advice = "Make the descriptor with the tensor's own shape and strides."
    elif way == "block pointer":
        advice = (
            "If the block pointer's shape, strides or offsets do not suit the tensor, mend them. "
            "If they do, name each axis that can overhang in boundary_check=."
        )
    elif offset < 0:
        advice = (
            "A negative offset does not count from the end, as in Python. If those lanes are "
            "padding, mask them. If they should wrap round, add the size, before any %."
        )
    else:
        advice = _past_the_end(access, outside.size)
    return launch.finding_at(
        "out-of-bounds",
        access.program,
        access.site,
        f"{VERBS[access.kind]} {target}, but that tensor has {layout}.",
        f"Lanes outside: {outside.size} of {access.byte_offsets.size}. {advice}",
        argument=buffer.name,
        index=index or None,
    )


def _past_the_end(access: Access, outside: int) -> str:
    """A mask cures a block that is in its right place, and would only hide one that is not."""
    offsets = access.byte_offsets
    if outside == offsets.size:
        return (
            "Check the grid, the loop's bounds, the strides, any index that was loaded, and the "
            "tensor's size. Use mask= only if the whole access is meant to be skipped."
        )
    first = access.buffer.index_of(access.start)
    is_one_run = (np.diff(offsets) == access.width).all()
    if is_one_run and first and first[-1] % (offsets.size + access.masked) == 0:
        return (
            "Only the block's tail is past the end. Switch it off with mask=, as in `i < size`. "
            "But if those elements should exist, make the tensor larger."
        )
    return (
        f"The block starts at {element(access.argument, first)}. If it should, and its strides are "
        "the tensor's, switch off what overhangs each axis with mask=. If not, mend the strides, "
        "or the grid and the program id, which is multiplied by the block size."
    )


def misaligned(launch: LaunchRecord, access: Access) -> Finding:
    problem = (
        f"{VERBS[access.kind]} {access.width} bytes of {access.argument} at an address that is "
        f"no multiple of {access.width}, which is a fault on a GPU"
    )
    cure = (
        "Add the offset to a pointer of the wider type. If the data does start there, access it "
        "in its own type."
    )
    return launch.finding_at(
        "misaligned", access.program, access.site, problem, cure, argument=access.argument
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
            "each looping over its share of the work, or wait only for programs that are known to "
            "have started."
        )
    else:
        lines.append("Every program has started. Check who should set the flag, and to what value.")
    access, index = flags[0]
    waiting = tuple(sorted(p.id for queue in queues for p in queue.programs))
    return Finding("deadlock", "\n".join(lines), access.site, access.argument, index, waiting)
