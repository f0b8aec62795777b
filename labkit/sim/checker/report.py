"""A check of a whole script or test suite, which keeps only what its report needs."""

import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from labkit.sim.checker import UNTIMED, Check
from labkit.sim.checker.admission import Refused
from labkit.sim.errors import KernelError, KernelWarning, RaceError, Site
from labkit.sim.trace import Launch

_QUIET = 10  # seconds between two lines of progress
_NOT_CHECKED = "not checked: a launch "


@dataclass
class Report:
    """Plain data, so that it can come from another process. Findings are by their heading."""

    arch: str
    checked: int
    untimed: list[str]
    profiles: list[str]
    warnings: dict[str, str]
    errors: dict[str, str]
    unchecked: dict[str, str]

    def add(self, other: "Report") -> None:
        self.checked += other.checked
        self.untimed = sorted({*self.untimed, *other.untimed})
        self.warnings |= other.warnings
        self.errors |= other.errors
        self.unchecked |= other.unchecked

    def __str__(self) -> str:
        findings = self.warnings | self.errors | self.unchecked
        reasons = Counter(heading.rpartition(_NOT_CHECKED)[2] for heading in self.unchecked)
        lines = [UNTIMED.format(" and ".join(self.untimed))] if self.untimed else []
        lines.append(
            f"labkit checked {_count(self.checked, 'launch')} for {self.arch}: "
            f"{_count(len(self.errors), 'error')}, {_count(len(self.warnings), 'warning')}"
            + "".join(f", and {count} {why}" for why, count in reasons.items())
            + "."
        )
        if not self.checked and not findings:
            lines.append("No Triton kernel was launched, so this shows nothing.")
        shown = [f"{heading}\n{message}" for heading, message in findings.items()]
        return "\n\n".join([*self.profiles, *shown, "\n".join(lines)])


class Run(Check):
    def __init__(self, arch: str, profiled: bool = False, **options: Any) -> None:
        super().__init__(arch, **options)
        self.checked = 0
        self._profiles: dict[Any, str] | None = {} if profiled else None  # by kernel
        self._latest: Launch | None = None

    def _run(self, launch: Launch) -> None:
        self._latest = launch
        try:
            super()._run(launch)
        except KernelError as error:
            self.checked += not error._unchecked
            raise
        self.checked += 1
        if self._profiles is not None and launch.kernel not in self._profiles:
            self._profiles[launch.kernel] = _profile(launch)
        if not self._trial.config:
            _forget(launch)

    @contextmanager
    def _naming(self, config: Any, seed: int) -> Iterator[list[Launch]]:
        __tracebackhide__ = True
        with super()._naming(config, seed) as launches:
            yield launches
        for launch in launches:
            _forget(launch)

    def _issue_all(self, launch: Launch) -> None:
        """They wait for the report."""

    def _say_untimed(self, name: str) -> None:
        """So does this."""

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        done, start, stream = threading.Event(), time.monotonic(), sys.stderr

        def show() -> None:
            while not done.wait(_QUIET):
                line = (
                    f"{_count(self.checked, 'launch')} checked in {time.monotonic() - start:.0f} s"
                )
                if (launch := self._latest) and launch.arguments:
                    started = f"{len(launch._routes):,} of {math.prod(launch.grid):,} programs"
                    line += f"; {launch.kernel.__name__} is "
                    line += f"running, with {started} started" if launch._routes else "compiling"
                print(f"labkit: {line}", file=stream, flush=True)

        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def errors(self, ended_well: bool, since: int = 0) -> list[KernelError]:
        """A refusal that the program caught is none: it would catch it on a GPU too."""
        errors = self.trace.errors[since:]
        return [error for error in errors if not (ended_well and isinstance(error, Refused))]

    def report(self, errors: list[KernelError]) -> Report:
        def by_place(findings: Iterable[tuple[str, Any]]) -> dict[str, str]:
            first: dict[str, str] = {}
            for label, finding in findings:
                place = f"{_place(finding.site)}: " if finding.site else ""
                first.setdefault(place + label, str(finding))
            return first

        faults = [error for error in errors if not error._unchecked]
        return Report(
            self.arch,
            self.checked,
            self.untimed,
            list((self._profiles or {}).values()),
            by_place((f"warning [{each.kind}]", each) for each in self._warnings(faults)),
            by_place((f"error [{type(e).__name__}]", e) for e in faults),
            by_place((_NOT_CHECKED + e._unchecked, e) for e in errors if e._unchecked),
        )

    def _warnings(self, errors: list[KernelError]) -> list[KernelWarning]:
        """TF32 is said once for all its lines, and a race that is also an error is not repeated."""
        raced = {error.site for error in errors if isinstance(error, RaceError)}
        kept = [w for w in self.trace.warnings if w.kind != "lane-race" or w.site not in raced]
        if len(dots := [warning for warning in kept if warning.kind == "tf32"]) < 2:
            return kept
        others = "".join(f"\n  {_place(each.site)}" for each in dots[1:] if each.site)
        merged = KernelWarning(f"{dots[0]}\nThe same goes for:{others}", "tf32", dots[0].site)
        return [merged, *(warning for warning in kept if warning.kind != "tf32")]


def _profile(launch: Launch) -> str:
    try:
        return repr(launch.profile())
    except KernelError as error:
        return f"{launch.kernel.__name__} has no profile: {error}"


def _forget(launch: Launch) -> None:
    """Let go of its tensors and its record, and keep its warnings."""
    launch.arguments, launch.accesses, launch.findings = {}, [], []
    launch._buffers, launch._routes = [], {}


def _place(site: Site) -> str:
    return f"{site.file.removeprefix(os.getcwd() + os.sep)}:{site.line}"


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}" + ("" if number == 1 else "es" if thing.endswith("ch") else "s")
