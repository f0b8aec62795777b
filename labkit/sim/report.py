"""The report on a whole script or test suite, which keeps findings and no launch's record."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from labkit.sim.errors import KernelError
from labkit.sim.findings import GIVING_UP, RACES, REFUSALS, Finding, first_of_each
from labkit.sim.options import Options
from labkit.sim.session import Session
from labkit.sim.source import Site
from labkit.sim.trace import Launch

_QUIET = 10  # seconds between two lines of progress
_NOT_CHECKED = {"too-large": "too large to check", "unsupported": "that the simulator cannot run"}


@dataclass
class Report:
    """It is plain data, so that it can come from another process."""

    arch: str
    checked: int = 0  # launches
    findings: list[Finding] = field(default_factory=list)
    profiles: dict[str, str] | None = None  # of each kernel's first launch, if they were asked for

    def session(self, **options: Any) -> Session:
        """A session that adds to this report. An option that is None keeps its default."""
        given = {name: value for name, value in options.items() if value is not None}
        return Session(Options(arch=self.arch, max_record=0, **given), self._add_launch)

    def _add_launch(self, launch: Launch | None, findings: list[Finding]) -> None:
        self.findings += [replace(finding, accesses=()) for finding in findings]
        if launch and not any(finding.kind in GIVING_UP for finding in findings):
            self.checked += 1
            if self.profiles is not None and not any(f.severity == "error" for f in findings):
                key = f"{launch.kernel.fn.__code__}"
                self.profiles[key] = self.profiles.get(key) or _profile(launch)

    def add(self, other: "Report") -> None:
        self.checked += other.checked
        self.findings += other.findings

    def forgive_refusals(self, since: int = 0) -> None:
        """A refusal that the program caught is no error: it would catch it on a GPU too."""
        self.findings[since:] = [f for f in self.findings[since:] if f.kind not in REFUSALS]

    def failures(self, since: int = 0) -> list[Finding]:
        return [f for f in self.findings[since:] if f.severity == "error" or f.kind in GIVING_UP]

    def warnings(self) -> list[Finding]:
        """TF32 is said once for all its lines, and a race that is also an error is not repeated."""
        raced = {finding.site for finding in self.findings if finding.kind in RACES}
        kept = first_of_each(f for f in self.findings if f.is_warning)
        kept = [each for each in kept if each.kind != "lane-race" or each.site not in raced]
        if len(dots := [each for each in kept if each.kind == "tf32"]) < 2:
            return kept
        others = "".join(f"\n  {_place(each.site)}" for each in dots[1:] if each.site)
        merged = replace(dots[0], text=f"{dots[0].text}\nThe same goes for:{others}")
        return [merged, *(each for each in kept if each.kind != "tf32")]

    def __str__(self) -> str:
        warnings, failures = self.warnings(), first_of_each(self.failures())
        errors = [each for each in failures if each.severity == "error"]
        summary = (
            f"labkit checked {_count(self.checked, 'launch')} for {self.arch}: "
            f"{_count(len(errors), 'error')}, {_count(len(warnings), 'warning')}"
        )
        for kind, words in _NOT_CHECKED.items():
            if count := sum(each.kind == kind for each in failures):
                summary += f", and {count} {words}"
        notes = dict.fromkeys(each.text for each in self.findings if each.kind == "untimed")
        lines = [*notes, f"{summary}."]
        if not self.checked and not failures:
            lines.append("No Triton kernel was launched, so this shows nothing.")
        shown = [f"{_heading(each)}\n{each}" for each in warnings + failures]
        return "\n\n".join([*(self.profiles or {}).values(), *shown, "\n".join(lines)])

    @contextmanager
    def showing_progress(self, session: Session) -> Iterator[None]:
        """Say every few seconds how far the check has come, and which launch is running."""
        done, start, stream = threading.Event(), time.monotonic(), sys.stderr

        def show() -> None:
            while not done.wait(_QUIET):
                seconds = time.monotonic() - start
                line = f"{_count(self.checked, 'launch')} checked in {seconds:.0f} s"
                if launch := session.running:
                    started = f"{len(launch.routes):,} of {math.prod(launch.grid):,} programs"
                    line += f"; {launch.name} is "
                    line += f"running, with {started} started" if launch.routes else "compiling"
                print(f"labkit: {line}", file=stream, flush=True)

        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _heading(finding: Finding) -> str:
    severity = "not checked" if finding.severity == "unchecked" else finding.severity
    place = f"{_place(finding.site)}: " if finding.site else ""
    return f"{place}{severity} [{finding.kind}]"


def _profile(launch: Launch) -> str:
    try:
        return repr(launch.profile())
    except KernelError as error:
        return f"{launch.name} has no profile: {error}"


def _place(site: Site) -> str:
    return f"{site.file.removeprefix(os.getcwd() + os.sep)}:{site.line}"


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}" + ("" if number == 1 else "es" if thing.endswith("ch") else "s")
