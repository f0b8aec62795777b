"""Runs one trial in the simulator, and says what went wrong, from the evidence alone."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

import labkit
from labkit.sim import Access, Finding, Launch, Trace
from labkit.tasks.scorecard import Scorecard
from labkit.tasks.task import Cause, Verdict
from labkit.tasks.trials import Dice, Trial
from labkit.ui import marks
from labkit.ui.text import describe
from labkit.ui.timeline import timeline

HUGE = 1e30  # garbage that, unlike NaN, survives a maximum
SCHEDULES: tuple[dict[str, Any], ...] = (
    {"seed": 0, "undefined": HUGE},
    {"seed": 1, "undefined": torch.nan, "resident": 1, "shuffle": True},
    {"seed": 2, "undefined": -HUGE, "resident": 3, "shuffle": True},
    {"seed": 3, "resident": 2, "shuffle": True},
    {"seed": 4, "shuffle": True},
)
_MAX_STEPS = 50_000  # every trial is small, so a kernel that needs more is stuck
_DRAWN = 4096  # elements
_PRINTED = 8  # lines
_ROUNDING = {"rtol": 1e-5, "atol": 3e-4}  # enough for sums in any order, and not for 16 bits
# The warnings that make an answer wrong, even if its values came out right this time.
_UNSOUND: dict[str, Cause] = {
    "masked-lanes": "wrong",
    "false-hint": "wrong",
    "lane-race": "race",
    "descriptor-race": "race",
}


class Run(NamedTuple):
    trace: Trace
    result: Any
    failure: Verdict | None
    printed: str


def dice_for(schedules: int) -> list[Dice]:
    """Each schedule gets other data. The first gets whole numbers, so most failures show those."""
    return [Dice(seed, whole=seed != 1) for seed in range(schedules)]


def variants(
    trials: Callable[[Dice], Iterator[Trial]], dice: Sequence[Dice]
) -> Iterator[list[tuple[Trial, dict[str, Any]]]]:
    """For each shape, smallest first: a trial for each schedule."""
    for shape in zip(*map(trials, dice), strict=True):
        yield list(zip(shape, SCHEDULES, strict=False))


def simulated(start: Callable[[], Any], schedule: dict[str, Any]) -> Run:
    result = failure = None
    quietly = warnings.catch_warnings(action="ignore", category=labkit.KernelWarning)
    simulation = labkit.simulate(**schedule, max_steps=_MAX_STEPS)
    with quietly, redirect_stdout(io.StringIO()) as printed, simulation as trace:
        warnings.filterwarnings("ignore", ".*make_block_ptr is deprecated")  # or each trial would
        try:
            result = start()
        except labkit.KernelError as error:
            failure = _from_error(error, trace)
        except Exception as error:
            failure = Verdict("error", describe(error))
    return Run(trace, result, failure, printed.getvalue())


def failed(failure: Verdict, run: Run, given: str) -> Verdict:
    """The whole message: what was seen, on what input, and what the kernel printed."""
    message = f"✗ {failure.message}\n\nThe smallest input that fails: {given}"
    if lines := run.printed.splitlines():
        more = ["..."] * (len(lines) > _PRINTED)
        message += "\n".join(["\n\nOn that input it printed:", *lines[:_PRINTED], *more])
    return replace(failure, message=message)


def succeeded(shapes: int, scorecard: Scorecard, given: str) -> Verdict:
    efficient = not scorecard.to_improve
    opening = f"✓ Right on {shapes} shapes under several schedules, and it compiles for an H100."
    opening += (
        "\nIt is as economical as the model answer." if efficient else "\nBut it is wasteful."
    )
    message = f"{opening} With {given.splitlines()[0]}:\n{scorecard}"
    return Verdict("passed", message, efficient=efficient, scorecard=scorecard)


def unsound(trace: Trace) -> Verdict | None:
    for warning in trace.warnings:
        if cause := _UNSOUND.get(warning.kind):
            return Verdict(cause, f"The values came out right, but only by luck: {warning}")
    return None


def _from_error(error: labkit.KernelError, trace: Trace) -> Verdict:
    kinds: dict[type, tuple[Cause, str]] = {
        labkit.OutOfBoundsError: ("out of bounds", "outside the tensor"),
        labkit.RaceError: ("race", "the subject of a race"),
        labkit.DeadlockError: ("deadlock", "waited on for ever"),
    }
    cause, problem = kinds.get(type(error), ("error", ""))
    picture, name = None, error.argument or ""
    if problem and error.index and name in (launch := trace.launches[-1]).arguments:
        tensor = launch.arguments[name]
        if cause != "out of bounds" and tensor.numel() <= 2:
            # A cell or two make a poor picture. Who touched them when makes a better one.
            picture = timeline(launch, name, title=f"{name}{list(error.index)} is {problem}")
        elif 0 < tensor.numel() <= _DRAWN:
            picture = marks.culprit(name, tuple(tensor.shape), error.index, problem)
    undefined = [f"\nBefore that, {each}" for each in trace.warnings if _may_explain(each, error)]
    return Verdict(cause, "".join([describe(error), *undefined[:1]]), picture)


def _may_explain(warning: Finding, error: labkit.KernelError) -> bool:
    """Undefined lanes can steer a store out of bounds, but not by being the values that it has."""
    only_stored = warning.reaches == "value" and warning.reaches_at == error.site
    return warning.kind == "masked-lanes" and not only_stored


def addresses(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Each element's, in the tensor's shape."""
    steps = [np.arange(n) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    offsets = sum(np.ix_(*steps), np.zeros((), np.int64))
    return np.asarray(tensor.data_ptr() + offsets * tensor.element_size())


def writes(launches: Sequence[Launch]) -> list[Access]:
    return [a for launch in launches for a in launch.accesses if a.kind != "load"]


def written(tensor: torch.Tensor, trace: Trace) -> torch.Tensor:
    targets = [access.byte_offsets + access.buffer.address for access in writes(trace.launches)]
    return torch.as_tensor(np.isin(addresses(tensor), np.concatenate([np.zeros(0, int), *targets])))


def compare(
    name: str, actual: torch.Tensor, expected: torch.Tensor, trace: Trace
) -> Verdict | None:
    wrong = ~torch.isclose(actual, expected.to(actual.dtype), equal_nan=True, **_ROUNDING)
    if not wrong.any():
        return None
    unwritten = wrong & ~written(actual, trace)
    picture = None
    if actual.numel() <= _DRAWN:
        picture = marks.wrong_elements(name, actual, expected, wrong, unwritten)
    index = tuple((unwritten if unwritten.any() else wrong).nonzero()[0].tolist())
    element, address = f"{name}{list(index)}", addresses(actual)[index]
    right = f"should be {expected[index].item():.7g}"
    if unwritten.any():
        message = f"No program writes to {element}, which {right}.{_why_unwritten(address, trace)}"
        return Verdict("unwritten", message, picture)
    launch, last = next(
        (launch, access)
        for launch in reversed(trace.launches)
        for access in reversed(writes([launch]))
        if address in access.byte_offsets + access.buffer.address
    )
    message = (
        f"{element} is {actual[index].item():.7g}, and {right}. Program "
        f"{launch.program_id(last.program)} wrote it:\n{last.site}"
    )
    if suspects := [each for each in trace.warnings if each.kind != "threads-unknown"]:
        message += f"\nA likely cause: {suspects[0]}"
    elif not actual[index].abs() < HUGE / 2:
        message += "\nThat looks like the garbage that an output holds until it is written."
    return Verdict("wrong", message, picture)


def _why_unwritten(address: int, trace: Trace) -> str:
    stores = writes(trace.launches)
    if not stores:
        return " On this input the kernel makes no tl.store at all."
    for finding in trace.findings:
        who = trace.launches[-1].name_programs(finding.programs)
        return (
            f" But {who} both write {finding.argument}{list(finding.index or ())}, so their blocks "
            f"overlap. Does each start a whole block after the last?\n{finding.accesses[-1].site}"
        )
    for access in stores:
        if access.block is not None and address in access.block + access.buffer.address:
            return f" A lane points there, but the mask switches it off:\n{access.site}"
    return f" The last write was here:\n{stores[-1].site}"
