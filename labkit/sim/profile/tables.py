"""A profile, which shows itself as tables in a terminal and in a notebook."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from labkit._tables import Document, Table, counted
from labkit.sim.profile.dots import Conversion, Dot
from labkit.sim.profile.occupancy import Occupancy
from labkit.sim.profile.requests import Line
from labkit.sim.profile.work import Work
from labkit.sim.source import Site

_Cells = tuple[list[str], list[list[object]]]  # a header and rows
_WORDS = 3  # how many of a table's first columns hold words, not numbers


class Remark(NamedTuple):
    kind: str
    site: Site | None
    text: str
    cost: float = 0  # the share of a large launch's time that mending it is estimated to save

    def __str__(self) -> str:
        text = f"Line {self.site.line}: {self.text}" if self.site else self.text
        return f"{text} (Estimated cost: {self.cost:.0%} of the time.)" if self.cost else text


@dataclass(frozen=True, repr=False)
class Profile(Document):
    """What one launch asks of one card."""

    kernel: str
    arch: str
    programs: int
    lines: Sequence[Line]  # global loads and stores, by source line and tensor
    atomics: Sequence[Line]  # global atomics
    bins: Sequence[Line]  # adds to shared bins, and inline PTX's own accesses to shared memory
    apart: Sequence[Line]  # through the TMA, which makes no requests
    dots: Sequence[Dot]
    conversions: Sequence[Conversion]
    occupancy: Occupancy
    work: Work  # what an estimate of its time is made from
    is_followed: bool  # if not, the machine code's way was lost, and `work` has too little
    busiest_arithmetic: str  # a kind, such as "float64", or "issue" for all kinds together
    waits: float  # how often a warp must stop for memory
    costliest: Mapping[str, Site]  # by limit
    remarks: list[Remark]

    @property
    def distinct_sectors(self) -> int:
        """The sectors that are read and those that are written, each counted once."""
        return sum(line.distinct for line in [*self.lines, *self.atomics, *self.apart])

    @property
    def flops(self) -> int:
        """Those of `tl.dot`."""
        return sum(dot.flops for dot in self.dots)

    @property
    def load_requests(self) -> int:
        return sum(line.load_requests for line in self.lines)

    @property
    def load_sectors(self) -> int:
        return sum(line.load_sectors for line in self.lines)

    @property
    def store_requests(self) -> int:
        return sum(line.store_requests for line in self.lines)

    @property
    def store_sectors(self) -> int:
        return sum(line.store_sectors for line in self.lines)

    def _parts(self) -> list[str | Table]:
        warps = counted(self.occupancy.warps, "warp")
        heading = f"{self.kernel} on {self.arch}: {counted(self.programs, 'program')} of {warps}"
        tables = [
            Table(*each, _WORDS, title) for title, each in _tables_of(self).items() if each[1]
        ]
        remarks = "\n".join(f"- {remark}" for remark in self.remarks)
        return [heading, *tables, _resources(self), *[remarks] * bool(remarks)]


def _tables_of(profile: Profile) -> dict[str, _Cells]:
    every_line = [*profile.lines, *profile.atomics, *profile.bins, *profile.apart]
    several_functions = len({line.site.function for line in every_line}) > 1

    def row(line: Line, *cells: object) -> list[object]:
        place = f"{line.site.function}:{line.site.line}" if several_functions else line.site.line
        return [str(place), line.kind, line.argument, *cells]

    def table(header: list[str], rows: list[list[object]]) -> _Cells:
        return ["line", "access", "of", *header], rows

    traffic = [
        row(x, x.requests, x.sectors, x.distinct, f"{x.wanted:.0%}", x.vector_bytes)
        for x in profile.lines
    ]
    for kind in ("load", "store"):
        counts = [(x.requests, x.sectors, x.distinct) for x in profile.lines if x.kind == kind]
        totals = map(sum, zip((0, 0, 0), *counts, strict=True))
        traffic.append(["all", f"{kind}s", "", *totals, "", ""])
    ahead = {True: "yes", False: "no", None: ""}
    return {
        "Global loads and stores": table(
            ["requests", "sectors", "distinct", "bytes wanted", "bytes a thread"], traffic
        ),
        "Global atomics": table(
            ["requests", "atomics", "most on one address"],
            [row(x, x.requests, x.atomics, x.longest_queue) for x in profile.atomics],
        ),
        "Shared bins": table(
            ["requests", "atomics", "bank conflicts"],
            [row(x, x.requests, x.atomics, x.bank_conflicts) for x in profile.bins],
        ),
        "Through the TMA": table(
            ["bytes", "distinct sectors"], [row(x, x.bytes, x.distinct) for x in profile.apart]
        ),
        "Matrix products": (
            ["line", "M × N × K", "type", "instruction", "FLOPs", "loads ahead"],
            [[*_block(x), x.instruction, x.flops, ahead[x.pipelined]] for x in profile.dots],
        ),
        "Changes of layout through shared memory": (
            ["line", "block", "type", "times"],
            [[*_block(x), x.times] for x in profile.conversions],
        ),
    }


def _block(each: Dot | Conversion) -> list[object]:
    return [str(each.site.line) if each.site else "", " × ".join(map(str, each.shape)), each.dtype]


def _resources(profile: Profile) -> str:
    fit = profile.occupancy
    limit = (
        "the most that it can hold"
        if fit.limited_by == "programs"
        else f"limited by {fit.limited_by}"
    )
    return (
        f"A thread has {fit.registers} registers and spills {fit.spills:,} bytes. A program has "
        f"{fit.shared:,} bytes of shared memory. An SM holds "
        f"{counted(fit.programs_per_sm, 'program')}, {limit}."
    )
