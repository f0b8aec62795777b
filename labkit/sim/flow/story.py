"""An element's way through the kernels, in words: each line with the values that it had."""

from collections import defaultdict
from itertools import groupby

import numpy as np

from labkit.sim.flow.operations import KeptOperation
from labkit.sim.flow.tracing import Flow, ProgramRun
from labkit.sim.internals.interpreter.tape import SEEN, Node
from labkit.sim.memory import region
from labkit.sim.placement import lanes_of
from labkit.sim.source import Site

_SHOWN = 4  # values of one line


class Story(str):
    """Text that a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def tell(flow: Flow, heading: str) -> Story:
    parts = [heading]
    for _, group in groupby(flow.steps, lambda step: getattr(step, "launch", step)):
        first, *others = group
        if isinstance(first, KeptOperation):
            parts.append(f"PyTorch's {first.name}, {first.site.name}\n  {first.site.text}")
            continue
        # The lowest program often starts at 0 whatever its index is multiplied by.
        runs = [run for run in (first, *others) if isinstance(run, ProgramRun)]
        runs.sort(key=lambda run: run.program)
        for run in runs[:1] + runs[1:][-1:]:
            who = run.launch.name_programs([run.program])
            if others:
                who += f" (one of {len(runs)} that have a part in it)"
            parts.append("\n".join([f"{run.launch.name}, {who}", *_lines(run)]))
    if not flow.steps:
        parts.append("No launch that can be followed wrote it.")
    if not flow.is_complete:
        parts.append("More went into it, by a way that cannot be followed or has changed since.")
    return Story("\n\n".join(parts))


def _lines(run: ProgramRun) -> list[str]:
    """A line that runs many times is shown once, with the values of its first and last runs."""
    runs_of: dict[Site, list[Node]] = defaultdict(list)
    for site, on_line in groupby(run.tape, lambda node: node.site):
        seen = [node for node in on_line if node in run.signals and node.op != "steer"]
        memory = [node for node in seen if node.op == "store"]
        runs_of[site] += (memory or seen)[-1:]
    lines = []
    for site, nodes in runs_of.items():
        if nodes:
            lines += [f"{site.line:5}  {site.text}", f"{'':9}{_values(run, nodes[0])}"]
        if len(nodes) > 1:
            lines.append(f"{'':9}and on the last of {len(nodes)} runs, {_values(run, nodes[-1])}")
    return lines


def _values(run: ProgramRun, node: Node) -> str:
    seen = run.signals[node][SEEN] > 0
    values = node.data[seen]
    if values.dtype == np.uint64 and values.size and values.max() >> 51:
        return "an address" if values.size == 1 else f"{values.size:,} addresses"
    if (values == values[0]).all():
        values = values[:1]
    numbers = [
        f"{each:.6g}" if isinstance(each, float) else str(each) for each in values[:_SHOWN].tolist()
    ]
    text = ", ".join(numbers) + (f", ... ({values.size:,} lanes)" if values.size > _SHOWN else "")
    for access in node.accesses:
        if (lanes := seen.ravel()[lanes_of(access)]).any():
            touched = np.zeros(access.buffer.shape or 1, bool)
            touched[tuple(access.indices[:, lanes]) or 0] = True
            verb = "gets" if node.op == "store" else "is"
            return f"{region(access.argument, touched)} {verb} {text}"
    return f"masked off, so {text}" if node.accesses else text
