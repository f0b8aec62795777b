"""Estimates how long a function's launches take on a card, and what limits them."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from labkit.sim import admission, checking
from labkit.sim.cards import card_of
from labkit.sim.errors import KernelError
from labkit.sim.estimating import sample
from labkit.sim.estimating.causes import cause_of
from labkit.sim.estimating.result import Estimate, LaunchEstimate
from labkit.sim.findings import Finding, Stop
from labkit.sim.internals.autotuner import TunedCall, describe
from labkit.sim.options import MAX_LANES, MAX_STEPS, Options
from labkit.sim.profile import limits, profile
from labkit.sim.record import LaunchRecord
from labkit.sim.session import Session, current
from labkit.sim.trace import Launch, Trace
from labkit.sim.values.host import HostMemory

__all__ = ["Estimate", "LaunchEstimate", "estimate"]

# For the true run that confirms an error, so that it takes no more than a second or two.
_LIMITS: Any = {"max_steps": MAX_STEPS // 16, "max_lanes": MAX_LANES // 16}
_MOST_FILLED = 2**27  # bytes: more floats would take longer to make than the estimate does


def estimate(function: Callable[[], object], card: str = "H100") -> Estimate:
    """Estimate the time of the Triton launches in `function()`, from a cold cache, with no GPU.

    Their tensors must have their real sizes, on the CPU or made inside with `device="cuda"`. Only
    indices and lengths need real values. A few programs of each launch are simulated, and they
    write nothing. PyTorch's own operations run as usual, and their time is not counted.

    Raises:
        KernelError: For a launch that the card would refuse, or in whose sample an error shows.
    """
    if not callable(function):
        raise TypeError(
            "labkit.estimate takes a function to call, as in labkit.estimate(lambda: add(x, y)), "
            f"but got {type(function).__name__}"
        )
    name, unknown = card_of(card, "card").model, ""
    session = _Estimating(Options(arch=card, samples=True, max_record=0, **_LIMITS))
    try:
        with session:
            function()
    except KernelError as error:
        if not (error.finding and error.finding.kind == "value-needed"):
            raise
        unknown = (
            "the function needs a kernel's result, which an estimate does not work out. Estimate "
            f"the launches before and after this line apart:\n{error.finding.site}"
        )
    return Estimate.of(session.estimates, name, unknown)


def _of_launch(launch: LaunchRecord, options: Options, host: HostMemory) -> LaunchEstimate:
    """Samples a launch into its record, which must be blank. Raises `Stop` for an error."""
    card = card_of(launch.arch)
    resident = admission.admit(launch, options)
    try:
        found = profile(launch, launch.arch, sample.take(launch, options, host, resident))
    except (sample.Unknowable, KernelError) as error:
        return _unknown(launch, str(error))
    if not found.is_followed:
        return _unknown(
            launch, f"the branches in the machine code of {launch.name} cannot be followed."
        )
    if any(line.retries and 2 * line.bank_conflicts > line.requests for line in found.bins):
        return _unknown(
            launch,
            f"the threads of {launch.name} add floats to shared bins in one bank, and how often "
            "each must try again depends on their timing.",
        )
    total, times = limits.times(found.work, card)
    return LaunchEstimate(
        card=card.model,
        kernel=launch.name,
        microseconds=total,
        limits=times,
        causes={limit: cause_of(limit, found) for limit in times},
        profile=found,
    )


def of_checked(launch: Launch) -> LaunchEstimate:
    """For a launch that the open session has just run. If it ran whole, its profile is exact."""
    session = current()
    assert session and session.host
    try:
        found = _of_launch(launch.blank(), session.options, session.host)
    except Stop as stop:
        found = _unknown(launch, f"it cannot be sampled: {stop.finding.text}")
    if all(each.kind != "sampled" for each in launch.all_findings):
        with suppress(KernelError):
            found = replace(found, profile=launch.profile())
    return replace(found, configuration=launch.configuration)


def _unknown(launch: LaunchRecord, why: str) -> LaunchEstimate:
    return LaunchEstimate(card=card_of(launch.arch).model, kernel=launch.name, unknown=why)


class _Estimating(Session):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.takes_all = True
        self.estimates: list[LaunchEstimate] = []

    def __enter__(self) -> Trace:
        is_outermost, trace = current() is None, super().__enter__()
        if self.host and is_outermost:
            self.host.most_filled = _MOST_FILLED
        return trace

    def _and_outer(self) -> Iterator[Session]:
        """A sample checks little, so no session around this one may count it as checked."""
        yield self

    def _check(self, launch: Launch) -> list[Finding]:
        assert self.host
        if not math.prod(launch.grid):
            return []
        record = launch.blank()
        try:
            found = _of_launch(record, self.options, self.host)
        except Stop as stop:
            # A sample leaves out trips and stores, so only a true run can say that it is an error.
            if errors := self._errors_of(launch.blank()):
                return errors
            found = _unknown(launch, f"it cannot be sampled: {stop.finding.text}")
        self.estimates.append(found)
        written = [
            a.buffer.tensor for a in record.accesses if a.kind != "load" and a.byte_offsets.size
        ]
        for tensor in {id(each): each for each in written}.values():
            self.host.lose(tensor, f"{launch.name} was only sampled")
        return []

    def _errors_of(self, launch: LaunchRecord) -> list[Finding]:
        assert self.host
        try:
            findings = checking.on_a_fake_gpu(
                launch, self.options, self.host, random.Random(0), None
            )
        except Stop as stop:
            findings = [stop.finding]
        return [each for each in findings if each.severity == "error"]

    def tune(self, call: TunedCall) -> Any:
        """Triton keeps the fastest configuration, so that is the one whose time counts."""
        before, ranking, refusal = len(self.estimates), [], None
        for config in call.configs if call.is_timed else call.configs[:1]:
            try:
                result = call.run(config)
            except KernelError as error:
                if not (error.finding and error.finding.skippable):
                    raise
                refusal = error
            ranking += [replace(x, configuration=describe(config)) for x in self.estimates[before:]]
            del self.estimates[before:]
        if refusal and not ranking:
            raise refusal
        if ranking:
            self.estimates.append(LaunchEstimate.fastest_of(ranking))
        return result
