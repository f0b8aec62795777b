"""What the simulator has to say about a program: one class, and one list of its kinds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from labkit.sim.access import Access
from labkit.sim.memory import Index
from labkit.sim.source import Site

# An error is certainly wrong on a GPU, and a warning is probably a mistake. "unchecked" finds no
# fault, but says that a check was not made. A note is harmless.
Severity = Literal["error", "warning", "unchecked", "note"]

# To add a kind, give it a line here and a row in docs/check.md.
KINDS: dict[str, Severity] = {
    "out-of-bounds": "error",
    "misaligned": "error",
    "race": "error",
    "colliding-store": "error",
    "deadlock": "error",
    "endless-loop": "error",
    "assertion": "error",
    "invalid-code": "error",
    "grid": "error",
    "compile": "error",
    "resources": "error",
    "no-allocator": "error",
    "autotune-in-place": "error",
    "device": "error",
    "capture": "error",
    "stream-race": "error",
    "saved-tensor": "error",
    "unwritten-read": "warning",
    "unwritten-output": "warning",
    "masked-lanes": "warning",
    "not-finite": "warning",
    "integer-overflow": "warning",
    "false-hint": "warning",
    "pure-ptx": "warning",
    "tf32": "warning",
    "not-contiguous": "warning",
    "negative-step": "warning",
    "lane-race": "warning",
    "descriptor-race": "warning",
    "configurations-differ": "warning",
    "too-large": "unchecked",
    "unsupported": "unchecked",
    "threads-unknown": "unchecked",
    "sampled": "unchecked",
    "value-needed": "unchecked",
    "assertion-skipped": "unchecked",
    "unwatched": "unchecked",
    "other-process": "unchecked",
    "interrupted": "unchecked",
    "same-value": "note",
    "untimed": "note",
    "uncompiled": "note",
    "recompiles": "note",
}
RACES = ("race", "colliding-store")
REMARKS = ("untimed", "uncompiled", "recompiles")  # the notes that are worth showing
# These raise on a GPU too, so a program may expect one and catch it.
REFUSALS = ("compile", "resources", "no-allocator", "device", "capture")
# After one of these there are no results to go on with, though the code may well be right.
GIVING_UP = ("too-large", "unsupported", "value-needed")


@dataclass(frozen=True)
class Finding:
    """One thing that the simulator found. Code reads its fields, and people its `message`."""

    kind: str
    text: str = field(repr=False)
    site: Site | None = None  # the line to mend
    argument: str | None = None  # the kernel's argument that is at fault, such as "x_ptr"
    index: Index | None = None  # the element of that argument, in the tensor's own shape
    programs: tuple[int, ...] = ()  # numbered with grid axis 0 running fastest
    warps: tuple[int, ...] = ()  # for a race within a program: a warp of each access
    accesses: tuple[Access, ...] = field(default=(), repr=False, compare=False)  # those that race
    reaches: Literal["value", "address", "branch"] | None = None  # what a bad value ends up in
    reaches_at: Site | None = None  # the line at which it does
    certain: bool = False  # whether it is an error, though its kind is usually a warning
    accepted: bool = False  # whether a comment on its line says that it is meant
    skippable: bool = False  # whether Triton's autotuner would go on to its next configuration
    kernel: str | None = None
    configuration: str | None = None  # the autotune configuration that was running
    cut_short: int = 0  # for a sample: how many of its `programs` did not run to their end

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"{self.kind!r} is not among labkit.sim.findings.KINDS")

    @property
    def severity(self) -> Severity:
        return "error" if self.certain else "note" if self.accepted else KINDS[self.kind]

    @property
    def is_warning(self) -> bool:
        """Whether it deserves the reader's attention, and yet lets the launch go on."""
        return self.severity in ("warning", "unchecked") and self.kind not in GIVING_UP

    @property
    def message(self) -> str:
        if self.configuration is None:
            return self.text
        return f"{self.text}\nThat was with the autotune configuration {self.configuration}."

    def __str__(self) -> str:
        return self.message

    def __getstate__(self) -> dict[str, Any]:
        """A finding goes to another process without its accesses, which hold raw addresses."""
        return vars(self) | {"accesses": ()}


def with_comment_heeded(finding: Finding) -> Finding:
    """A comment such as `# labkit: ignore[tf32]` accepts that kind of warning on its line."""
    comment = finding.site and re.search(r"#\s*labkit:\s*ignore\[(.*?)\]", finding.site.text)
    if comment and finding.severity == "warning":
        return replace(finding, accepted=finding.kind in re.findall(r"[\w-]+", comment[1]))
    return finding


def first_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each kind and line."""
    first: dict[object, Finding] = {}
    for finding in findings:
        first.setdefault((finding.kind, finding.site or finding.text, finding.severity), finding)
    return list(first.values())


class Stop(Exception):
    """Ends a launch that cannot go on. The session catches it, so no program ever sees one."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding
