"""The wording of what is reported about threads."""

from typing import Literal, NamedTuple

from labkit.sim.access import VERBS, Access
from labkit.sim.cards import WARP
from labkit.sim.findings import Finding
from labkit.sim.internals.interpreter.functions import first_line
from labkit.sim.memory import Index, element
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site

Kind = Literal["program", "release", "acquire", "descriptor", "two descriptors", "proxy"]


class Hazard(NamedTuple):
    """Two accesses of one program that nothing orders, with a thread of each."""

    kind: Kind
    first: Access
    second: Access
    address: int
    threads: tuple[int, int]
    other: Access | None = None  # in a hand-over: what the other program does at the address

    @property
    def warps(self) -> tuple[int, int]:
        return self.threads[0] // WARP, self.threads[1] // WARP

    @property
    def is_error(self) -> bool:
        return self.kind == "descriptor" or self.warps[0] != self.warps[1]

    @property
    def data(self) -> Access:
        """Of the two, one that touches the address."""
        return self.second if self.kind in ("program", "acquire") else self.first

    @property
    def element_index(self) -> Index:
        buffer = self.data.buffer
        return buffer.index_of(self.address - buffer.address)

    @property
    def target(self) -> str:
        return element(self.data.argument, self.element_index)


def finding(launch: LaunchRecord, hazard: Hazard) -> Finding:
    first, second, site = hazard.first, hazard.second, hazard.second.site
    if hazard.kind == "proxy":
        return Finding("descriptor-race", _no_proxy_fence(launch, hazard), site)
    if hazard.kind == "two descriptors":
        doubt = "Both go through one TMA, which may well keep them in order, but need not."
        return Finding("descriptor-race", f"{_overtaken(launch, hazard)}\n{doubt}", site)
    if not hazard.is_error:
        doubt = (
            f"Both are in warp {hazard.warps[0]}, whose threads usually keep in step. But nothing "
            "promises that, and a larger block or more warps may part them."
        )
        return Finding("lane-race", f"{_unordered(launch, hazard)}\n{doubt}", site)
    by_tma = hazard.kind == "descriptor"
    text = (_overtaken if by_tma else _unordered)(launch, hazard)
    programs = tuple(access.program for access in (first, hazard.other) if access)
    where = hazard.data.argument, hazard.element_index, programs, () if by_tma else hazard.warps
    return Finding("race", text, site, *where, accesses=(first, second))


def _no_proxy_fence(launch: LaunchRecord, hazard: Hazard) -> str:
    first, second = hazard.first, hazard.second
    return (
        f"program {launch.program_id(second.program)} loads {hazard.target} through a descriptor, "
        f"and may get what was there before program {launch.program_id(first.program)} wrote it. "
        "Barriers, releases and acquires do not order the TMA's accesses with those of threads.\n"
        f"The write:\n{_at(launch, first)}\nThe load:\n{_at(launch, second)}\n"
        "Read this block with tl.load. Or put a proxy fence before the load, after any wait: "
        'tl.inline_asm_elementwise("fence.proxy.async;", "=r", [], tl.int32, False, 1).'
    )


def unchecked(launch: LaunchRecord, access: Access, reason: str) -> Finding:
    return Finding(
        "threads-unknown",
        f"{launch.name} was not checked for races between its warps, and this line "
        f"could be part of one:\n{_at(launch, access)}\nIts threads are unknown, because {reason}",
        access.site,
    )


def _unordered(launch: LaunchRecord, hazard: Hazard) -> str:
    first, second = hazard.first, hazard.second
    target, program = hazard.target, launch.program_id(first.program)
    names = [f"warp {t // WARP}" if hazard.is_error else f"thread {t}" for t in hazard.threads]
    one, other = (name.capitalize() for name in names)
    if hazard.kind == "program":
        alias = "" if first.argument == second.argument else f" through {first.argument}"
        when = " on a later trip of the loop" if _wraps_round(first, second) else ""
        lines = [
            f"{names[0]} and {names[1]} of program {program} race on {target}: no barrier lies "
            "between them.",
            f"{one} {VERBS[first.kind]} it{alias}:\n{_at(launch, first)}",
            f"{other} {VERBS[second.kind]} it{when}:\n{_at(launch, second)}",
        ]
    elif hazard.kind == "release":
        lines = [
            f"program {program} hands {target} over too early: {names[1]} releases, and no barrier "
            f"makes it wait for {names[0]}.",
            f"{one} {VERBS[first.kind]} it:\n{_at(launch, first)}",
            f"{other} releases:\n{_at(launch, second)}",
            *_other_program(launch, hazard, "Then"),
        ]
    else:
        lines = [
            f"program {program} takes {target} over too early: {names[0]} acquires, and no barrier "
            f"makes {names[1]} wait for it.",
            *_other_program(launch, hazard, "First"),
            f"{one} acquires:\n{_at(launch, first)}",
            f"{other} {VERBS[second.kind]} it:\n{_at(launch, second)}",
        ]
    cure = _cure(launch, first, second)
    if first.kind == second.kind == "store":
        cure += " But if the two were not meant to overlap, mend their offsets instead."
    return "\n".join([*lines, cure])


def _wraps_round(first: Access, second: Access) -> bool:
    """Whether the second stands no later in the source, so that a loop brought it round."""
    return first.trips != second.trips and second.place.calls <= first.place.calls


def _in_kernel(launch: LaunchRecord, access: Access) -> Site:
    """The kernel's own line on the way to an access, which may be in a helper."""
    if access.site.function == launch.name:
        return access.site
    return first_line(launch.kernel, access.place.calls[0][0] - 1)


def _at(launch: LaunchRecord, access: Access) -> str:
    site, caller = access.site, _in_kernel(launch, access)
    return str(site) if caller is site else f"{site}\n  called from {str(caller).lstrip()}"


def _cure(launch: LaunchRecord, first: Access, second: Access) -> str:
    early, late = first.site, second.site
    if early.function != late.function or first.place.calls[0] != second.place.calls[0]:
        # They are not both inside one call of a helper.
        early, late = _in_kernel(launch, first), _in_kernel(launch, second)
    if _wraps_round(first, second):
        return f"Put tl.debug_barrier() after line {early.line}, inside the loop."
    if early == late:
        return f"Put tl.debug_barrier() between the two, both made from line {late.line}."
    return f"Put tl.debug_barrier() between the two, such as before line {late.line}."


def _other_program(launch: LaunchRecord, hazard: Hazard, when: str) -> list[str]:
    if not (other := hazard.other):
        return []
    who = f"program {launch.program_id(other.program)}"
    return [f"{when} {who} {VERBS[other.kind]} it:\n{_at(launch, other)}"]


def _overtaken(launch: LaunchRecord, hazard: Hazard) -> str:
    first, second = hazard.first, hazard.second
    what = "release" if hazard.other else second.kind
    too = f" Make the {what} without a descriptor too." if hazard.kind == "two descriptors" else ""
    lines = [
        f"program {launch.program_id(first.program)} stores {hazard.target} through a descriptor, "
        f"and its own {what} can overtake that store, which the TMA carries out in the background.",
        f"The store:\n{_at(launch, first)}",
        f"The {what}:\n{_at(launch, second)}",
        *_other_program(launch, hazard, "Then"),
        "Nothing between them waits until the data has reached memory, and tl.debug_barrier() "
        "alone would not. Write this block with tl.store, and put tl.debug_barrier() "
        f"before the {what}.{too}",
    ]
    return "\n".join(lines)
