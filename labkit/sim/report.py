"""The report on a whole script or test suite, which keeps findings and no launch's record."""

import json
import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from labkit._tables import counted
from labkit.sim import estimating
from labkit.sim.estimating import LaunchEstimate
from labkit.sim.findings import GIVING_UP, RACES, REFUSALS, REMARKS, Finding, first_of_each
from labkit.sim.options import Options
from labkit.sim.session import Session
from labkit.sim.source import Site
from labkit.sim.trace import Launch

CLEAN, FAILED, INCOMPLETE = 0, 1, 3  # exit statuses

_QUIET = 10  # seconds between two lines of progress
_LAUNCHES = {"sampled": "sampled", "partly": "checked in part", "unchecked": "not checked"}
_FACTS = ("kernel", "argument", "index", "programs", "configuration")


@dataclass
class Report:
    """It is plain data, so that it can come from another process."""

    arch: str
    strict: bool = False  # whether a warning counts as an error
    launches: Counter[str] = field(default_factory=Counter)  # "checked", or as in `_LAUNCHES`
    findings: list[Finding] = field(default_factory=list)
    # If they were asked for: of each kernel's first launch, with each autotune configuration.
    profiles: dict[object, dict[str | None, LaunchEstimate]] | None = None
    _in_other_threads: list[Finding] = field(default_factory=list)

    def session(self, **options: Any) -> Session:
        """A session that adds to this report. An option that is None keeps its default."""
        given = {name: value for name, value in options.items() if value is not None}
        as_on_a_gpu = Options(
            arch=self.arch, max_record=0, samples=True, allows_cpu=False, heeds_comments=True
        )
        return Session(replace(as_on_a_gpu, **given), self._add_launch)

    def _add_launch(self, launch: Launch | None, findings: list[Finding]) -> None:
        self.findings += [replace(finding, accesses=()) for finding in findings]
        if threading.current_thread() is not threading.main_thread():
            self._in_other_threads += [each for each in findings if each.kind in REFUSALS]
        if launch:
            self.launches[extent := _extent(findings)] += 1
            is_sound = extent != "unchecked" and all(f.severity != "error" for f in findings)
            if self.profiles is not None and is_sound:
                tried = self.profiles.setdefault(launch.kernel.fn.__code__, {})
                if launch.configuration not in tried and all(launch.grid):
                    tried[launch.configuration] = estimating.of_checked(launch)

    def add(self, other: "Report") -> None:
        self.launches += other.launches
        self.findings += other.findings

    def forgive_refusals(self, since: int = 0) -> None:
        """A refusal that the program caught is no error: it would catch it on a GPU too.

        One in another thread stays, since it may have ended that thread and nothing else.
        """
        self.findings[since:] = [
            each
            for each in self.findings[since:]
            if each.kind not in REFUSALS or each in self._in_other_threads
        ]

    def failures(self, since: int = 0) -> list[Finding]:
        failing = ("error", "warning") if self.strict else ("error",)
        return [each for each in self.findings[since:] if each.severity in failing]

    def omissions(self, since: int = 0) -> list[Finding]:
        return [each for each in self.findings[since:] if each.severity == "unchecked"]

    def status(self) -> int:
        if self.failures():
            return FAILED
        return INCOMPLETE if self.omissions() or not self.launches else CLEAN

    def listed(self) -> list[Finding]:
        """One finding for each kind and line, the gravest last. A race is not given twice."""
        raced = {finding.site for finding in self.findings if finding.kind in RACES}
        kept = [
            each
            for each in first_of_each(self.findings)
            if each.kind != "same-value" and (each.kind != "lane-race" or each.site not in raced)
        ]
        gravity = ("note", "warning", "unchecked", "error")
        return sorted(kept, key=lambda each: gravity.index(each.severity))

    def __str__(self) -> str:
        listed = _tf32_once(self.listed())
        counts = Counter(each.severity for each in listed)
        summary = f"labkit checked {counted(self.launches['checked'], 'launch')} for {self.arch}: "
        summary += f"{counted(counts['error'], 'error')}, {counted(counts['warning'], 'warning')}"
        if counts["unchecked"]:
            summary += f", and {counted(counts['unchecked'], 'thing')} NOT checked"
        lines = [each.text for each in listed if not each.site] + [f"{summary}."]
        if more := [f"{n:,} {how}" for key, how in _LAUNCHES.items() if (n := self.launches[key])]:
            lines.append(f"Other launches: {', '.join(more)}.")
        if not self.launches and not counts["error"]:
            lines.append("No Triton kernel was launched, so this shows nothing.")
        shown = [
            f"{_heading(each)}\n{each}"
            for each in listed
            if each.site and (each.severity != "note" or each.kind in REMARKS)
        ]
        if os.environ.get("GITHUB_ACTIONS") == "true":
            lines += [_annotation(each) for each in listed if each.severity != "note"]
        profiles = [_profile([*each.values()]) for each in (self.profiles or {}).values() if each]
        return "\n\n".join([*profiles, *shown, "\n".join(lines)])

    def as_json(self, status: int) -> str:
        findings = [
            {
                "severity": each.severity,
                "kind": each.kind,
                "file": each.site and _path(each.site),
                "line": each.site and each.site.line,
                "message": each.message,
                **{name: getattr(each, name) for name in _FACTS},
            }
            for each in reversed(self.listed())
        ]
        launches = {key: self.launches[key] for key in ("checked", *_LAUNCHES)}
        whole = {"arch": self.arch, "status": status, "launches": launches, "findings": findings}
        return json.dumps(whole, indent=1, default=int)

    @contextmanager
    def showing_progress(self, session: Session) -> Iterator[None]:
        """Say every few seconds how far the check has come, and which launch is running."""
        done, start, stream = threading.Event(), time.monotonic(), sys.stderr

        def show() -> None:
            while not done.wait(_QUIET):
                seconds = time.monotonic() - start
                line = f"{counted(self.launches.total(), 'launch')} checked in {seconds:.0f} s"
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


def _extent(findings: list[Finding]) -> str:
    """How much of a launch was checked."""
    omitted = {finding.kind for finding in findings if finding.severity == "unchecked"}
    if omitted & set(GIVING_UP):
        return "unchecked"
    return "sampled" if "sampled" in omitted else "partly" if omitted else "checked"


def _tf32_once(findings: list[Finding]) -> list[Finding]:
    """One warning of TF32 stands for all its lines."""
    dots = [each for each in findings if (each.kind, each.severity) == ("tf32", "warning")]
    if len(dots) < 2:
        return findings
    first, *others = dots
    lines = "".join(f"\n  {_path(each.site)}:{each.site.line}" for each in others if each.site)
    merged = replace(first, text=f"{first.text}\nThe same goes for:{lines}")
    return [merged if each is first else each for each in findings if each not in others]


def _heading(finding: Finding) -> str:
    assert finding.site
    severity = "not checked" if finding.severity == "unchecked" else finding.severity
    return f"{_path(finding.site)}:{finding.site.line}: {severity} [{finding.kind}]"


def _annotation(finding: Finding) -> str:
    """A workflow command, by which GitHub shows a finding beside its line."""

    def escaped(text: str, special: str = "") -> str:
        return text.translate({ord(each): f"%{ord(each):02X}" for each in f"%\r\n{special}"})

    site, level = finding.site, "error" if finding.severity == "error" else "warning"
    place = f"file={escaped(_path(site), ':,')},line={site.line}," if site else ""
    return f"::{level} {place}title=labkit {finding.kind}::{escaped(finding.message)}"


def _profile(configurations: list[LaunchEstimate]) -> str:
    """The profile and the estimate of the fastest, and how the others compare."""
    best = LaunchEstimate.fastest_of(configurations)
    if not best.profile:
        return repr(best)
    return f"{best.profile!r}\n\n{replace(best, profile=replace(best.profile, remarks=[]))!r}"


def _path(site: Site) -> str:
    return site.file.removeprefix(os.getcwd() + os.sep)
