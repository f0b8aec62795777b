"""How economical a right answer is, beside the model answer on the same input."""

import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from labkit import _tables
from labkit.tasks.trials import Attempt

_ABOUT = 1.5  # times the model's count
_IDLE = 0.1  # of the busiest program's bytes


class Figures(NamedTuple):
    requests: int
    sectors: int
    vector_bytes: int  # the narrowest, among the lines that move much
    atomics: int
    ordered_atomics: int
    working_programs: int
    spills: int


_LABELS = {
    "requests": "requests",
    "sectors": "sectors",
    "vector_bytes": "vector width, in bytes",
    "atomics": "atomics",
    "ordered_atomics": "of those, ordered",
    "working_programs": "programs that did work",
    "spills": "spilled bytes",
}
# The likelier causes come first, since each raises the figures after it.
_ADVICE = {
    "working_programs": "Fewer programs do the work, and the rest of the GPU stands idle.",
    "atomics": "There are more atomics. Combine the lanes that go to one address first.",
    "ordered_atomics": 'An atomic that hands nothing over needs no order: pass sem="relaxed".',
    "spills": "Values spill out of the registers. Hold smaller blocks.",
    "vector_bytes": (
        "Each thread moves fewer bytes at once. Load and store neighbours together, in a block "
        "large enough to give each of 128 threads 16 bytes."
    ),
    "sectors": (
        "More memory is moved. Touch each element once, and neighbours together, in blocks that "
        "have a lane for every thread."
    ),
    "requests": "The same memory takes more requests. Move a whole block with each load and store.",
}


def figures(attempt: Attempt, waits: bool) -> Figures:
    """From the profile for an H100. If programs wait, flags are left out: their polls are luck."""
    data = {t.data_ptr() for t in attempt.trial.tensors.values() if t.is_floating_point()}
    accesses = [access for access in attempt.accesses if not access.buffer.on_chip]
    flags = {a.argument for a in accesses if waits and a.order and a.buffer.address not in data}
    accesses = [access for access in accesses if access.argument not in flags]
    profiles = [launch.profile("sm_90") for launch in attempt.trace.launches]
    lines = [line for each in profiles for line in (*each.lines, *each.atomics)]
    lines = [line for line in lines if line.argument not in flags]
    atomics = [access for access in accesses if access.kind == "atomic"]
    work: Counter[int] = Counter()
    for access in accesses:
        work[access.program] += access.bytes
    moved, busiest = sum(work.values()), max(work.values(), default=0)
    return Figures(
        sum(line.requests for line in lines),
        sum(line.sectors for line in lines),
        min((line.vector_bytes for line in lines if 5 * line.bytes > moved), default=0),
        sum(access.offsets.size for access in atomics),
        sum(a.offsets.size for a in atomics if a.order and a.order.sem != "relaxed"),
        sum(done > _IDLE * busiest for done in work.values()),
        max(each.occupancy.spills for each in profiles),
    )


@dataclass(frozen=True)
class Scorecard:
    yours: Figures
    model: Figures
    times: tuple[float, float] | None = None  # in µs, if there is a GPU

    @property
    def to_improve(self) -> list[str]:
        """The names of the figures that are well behind the model's."""
        yours, model = self.yours, self.model
        more = {name: getattr(yours, name) > _ABOUT * getattr(model, name) for name in _ADVICE}
        more["requests"] = yours.requests > 2 * model.requests  # each warp asks for every scalar
        behind = more | {
            "working_programs": yours.working_programs * _ABOUT <= model.working_programs,
            "vector_bytes": yours.vector_bytes < model.vector_bytes and more["requests"],
        }
        return [name for name in _ADVICE if behind[name]]

    def __str__(self) -> str:
        behind = self.to_improve
        rows: list[_tables.Row] = [
            [_LABELS[name], yours, model, "<- to improve" if name in behind else ""]
            for name, yours, model in zip(Figures._fields, self.yours, self.model, strict=True)
            if yours or model
        ]
        if self.times:
            rows.append(["µs on this GPU", *(f"{time:.1f}" for time in self.times), ""])
        table = _tables.as_text(["", "yours", "model", ""], rows, left=1)
        return "\n".join([textwrap.indent(table, "  "), *(_ADVICE[name] for name in behind[:1])])
