"""The one way into the simulator. A session takes every Triton launch, and collects findings."""

import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from labkit.sim import admission, checking
from labkit.sim.autotuning import Autotuner
from labkit.sim.cards import card_of
from labkit.sim.constants import Constants
from labkit.sim.errors import KernelWarning, error_for
from labkit.sim.findings import (
    GIVING_UP,
    RACES,
    REFUSALS,
    REMARKS,
    Finding,
    Stop,
    with_comment_heeded,
)
from labkit.sim.flow.operations import KeptOperation
from labkit.sim.internals import fake_gpu, launches
from labkit.sim.internals.autotuner import TunedCall
from labkit.sim.internals.warmup import WarmedUp
from labkit.sim.options import Options
from labkit.sim.source import callers_site
from labkit.sim.trace import Launch, Trace
from labkit.sim.values.host import HostMemory

__tracebackhide__ = True  # pytest is to show the program's own lines
Listener = Callable[[Launch | None, list[Finding]], None]


def run(function: Callable[[], object], **options: Any) -> Trace:
    """Call `function` in the simulator, with the keywords of `Options`.

    Nothing that the function raises gets out. An error in a kernel ends the function and is in the
    trace's `all_findings`; whatever ended it is the trace's `exception`.
    """
    session = Session(Options(**options))
    try:
        with session:
            session.trace.result = function()
    except Exception as error:
        session.trace.exception = error
    return session.trace


def current() -> "Session | None":
    """The innermost session of this thread, or for a thread on a fake GPU, the latest of any."""
    handler = launches.interceptor() or (fake_gpu.is_in_use() and launches.open_to_all())
    return handler if isinstance(handler, Session) else None


def put_on_fake_gpu(tensor: torch.Tensor) -> torch.Tensor:
    """Move a CPU tensor and all its views to the fake GPU, with no copy, until that is closed."""
    if fake_gpu.is_in_use():
        fake_gpu.put(tensor, 0)
    return tensor


def _report_to_current(findings: Iterable[Finding]) -> None:
    if (found := list(findings)) and (session := current()):
        session.report(found)


def _keep_in_current(operation: fake_gpu.Operation) -> KeptOperation | None:
    if not (session := current()) or not session.options.keeps_values:
        return None
    session.trace.operations.append(kept := KeptOperation(operation, len(session.trace.launches)))
    return kept


class Session(AbstractContextManager[Trace]):
    """Inside its `with` block, launches run on the CPU, and one that has an error raises.

    Whatever a session runs and finds, the sessions around it get too. One that is opened on
    another's fake GPU makes all the checks of that one. The `listener` is called with each launch
    as it ends, and with None for the findings that come later.
    """

    def __init__(self, options: Options, listener: Listener | None = None) -> None:
        self.options, self.trace = options, Trace()
        self.running: Launch | None = None
        self.takes_all = False  # whether a session opened inside this one leaves everything to it
        self._listener = listener
        self._rng = random.Random(options.seed)
        self._issued: set[object] = set()
        self._autotuner, self._constants = Autotuner(options.winner), Constants()
        self._outer: Session | None = None
        self.host: HostMemory | None = None
        self._opens_gpu = options.fake_gpu

    def __enter__(self) -> Trace:
        self._outer = outer = current()
        if outer and outer.takes_all:
            self._close = ExitStack().close
            return outer.trace
        if outer and outer.options.fake_gpu:
            self.host = outer.host
            if not self._opens_gpu:
                self._autotuner = outer._autotuner
                self.options = replace(
                    self.options,
                    fake_gpu=True,
                    arch=outer.options.arch,
                    resident=self.options.resident or outer.options.resident,
                    shuffle=self.options.shuffle or outer.options.shuffle,
                )
        elif self._opens_gpu:
            self.host = HostMemory(_report_to_current, _keep_in_current)
        self._earlier_outputs = self.host.outputs.unjudged() if self.host else set()
        with ExitStack() as stack:
            if self.host and self._opens_gpu:
                stack.enter_context(fake_gpu.opened(self.arch, self.host))
            if not isinstance(launches.interceptor(), launches.Calls):  # inside which nothing runs
                stack.enter_context(launches.intercepting(self, other_threads=True))
            self._close = stack.pop_all().close
        return self.trace

    def __exit__(self, error_type: object = None, *_: object) -> None:
        self._close()
        if error_type is None:
            self.judge_outputs()

    @property
    def arch(self) -> str:
        return self.options.arch or "sm_90"

    @property
    def resident(self) -> int:
        """How many programs of any kernel are sure to run at once."""
        return self.options.resident or card_of(self.arch if self.host else "sm_90").sms

    def judge_outputs(self) -> None:
        """Report the outputs that were left partly unwritten, and that nothing has looked at."""
        if self.host and self._opens_gpu:
            self.report(self.host.outputs.judge(self._earlier_outputs))

    def launch(self, kernel: Any, grid: Any, arguments: dict[str, Any]) -> WarmedUp:
        """Triton's `kernel[grid](...)` arrives here. With no grid it is only a warm-up."""
        if grid is not None:
            with fake_gpu.unseen():
                launch = Launch(kernel, admission.grid_sizes(grid), arguments, self.arch)
                launch.site, self.running = callers_site(), launch
                try:
                    findings = self._check(launch)
                except KeyboardInterrupt:
                    text = f"{launch.name} was interrupted, and so was not checked."
                    self.report([Finding("interrupted", text, callers_site())])
                    raise
                finally:
                    self.running = None
                if findings is not None:
                    self.report(findings, launch)
        return WarmedUp(kernel, arguments, self.arch)

    def _check(self, launch: Launch) -> list[Finding] | None:
        """None if the launch has gone into a graph, and has yet to run."""
        options, trial = self.options, self._autotuner.trial
        try:
            if not self.host:
                return checking.on_the_cpu(launch, options, self.resident, self._rng)
            if (stream := fake_gpu.current_stream()).is_capturing():
                admission.admit(launch, options)
                stream.captured(partial(launch.kernel[launch.grid], **launch.arguments))
                return None
            remarks = [*self._constants.remarks(launch)]
            return remarks + checking.on_a_fake_gpu(launch, options, self.host, self._rng, trial)
        except Stop as stop:
            if trial and trial.may_skip and stop.finding.skippable:
                raise error_for(stop.finding) from None  # the autotuner catches it
            return [stop.finding]

    def tune(self, call: TunedCall) -> Any:
        """The call of a `@triton.autotune` kernel arrives here."""
        if self.host and call.is_timed:
            return self._autotuner.tune(call, self._rng.getrandbits(32), self.host, self.options)
        return call.run(call.configs[0])

    def report(self, findings: Iterable[Finding], launch: Launch | None = None) -> None:
        """Record findings in this session and those around it, and raise for one that is fatal."""
        found = list(
            map(with_comment_heeded, findings) if self.options.heeds_comments else findings
        )
        if launch:
            trial = self._autotuner.trial
            launch.configuration = trial.configuration if trial else None
            facts: Any = {"kernel": launch.name, "configuration": launch.configuration}
            launch.all_findings = found = [replace(finding, **facts) for finding in found]
        elif not found:
            return
        fatal = next((each for each in found if self._is_fatal(each, launch)), None)
        error = fatal and error_for(fatal)
        for session in self._and_outer():
            session.trace.all_findings += found
            session.trace.errors += [error] if error else []
            if session._listener:
                session._listener(launch, found)
            if launch:
                session.trace.add(launch, session.options.max_record)
        # Warnings may explain an error, but must not take its place if they are set to raise.
        with suppress(KernelWarning) if error else nullcontext():
            for finding in found if self.options.warns else ():
                self._issue(finding)
        if error:
            raise error

    def _is_fatal(self, finding: Finding, launch: Launch | None) -> bool:
        if finding.kind in REFUSALS or (finding.kind in GIVING_UP and not launch):
            return True
        if self.options.keeps_going or (finding.kind in RACES and not self.options.stops_at_race):
            return False
        return finding.severity == "error" or finding.kind in GIVING_UP

    def _issue(self, finding: Finding) -> None:
        kind, site = finding.kind, finding.site
        if (key := (kind, site or finding.text)) in self._issued:
            return
        self._issued.add(key)
        if kind in REMARKS:
            print(f"labkit: {finding}", file=sys.stderr)
        elif site and finding.is_warning and kind != "interrupted":  # which speaks for itself
            warning = KernelWarning(finding.message, kind, site)
            warnings.warn_explicit(warning, KernelWarning, site.file, site.line)

    def _and_outer(self) -> Iterator["Session"]:
        session: Session | None = self
        while session:
            yield session
            session = session._outer
