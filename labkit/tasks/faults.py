"""Says what went wrong in an attempt, from its findings and its record alone."""

import math
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from labkit.sim import Access, KernelError, absolute_errors
from labkit.sim.memory import addresses_of
from labkit.sim.source import Site
from labkit.tasks.rules import Rule
from labkit.tasks.task import Cause, Verdict
from labkit.tasks.trials import Attempt
from labkit.ui import marks
from labkit.ui.text import describe
from labkit.ui.timeline import timeline

HUGE = 1e30  # garbage that, unlike NaN, survives a maximum
_DRAWN = 4096  # elements
_PRINTED = 8  # lines
_RTOL, _ATOL = 1e-5, 3e-4  # enough for sums in any order, and not for 16 bits
_ROUNDINGS = 4  # how many times the spacing of its type a 16-bit value may be off
# A finding of one of these kinds fails an answer, even if its values came out right this time.
_CAUSES: dict[str, Cause] = {
    "out-of-bounds": "out of bounds",
    "deadlock": "deadlock",
    **dict.fromkeys(["compile", "resources"], "compile"),
    **dict.fromkeys(["race", "colliding-store", "lane-race", "descriptor-race"], "race"),
    **dict.fromkeys(["masked-lanes", "false-hint", "unwritten-read", "autotune-in-place"], "wrong"),
}
_CAPTIONS = {
    "out of bounds": "outside the tensor",
    "race": "the subject of a race",
    "deadlock": "waited on for ever",
}


def on_input(fault: Verdict, given: str) -> Verdict:
    return replace(fault, message=f"✗ {fault.message}\n\nThe smallest input that fails: {given}")


def in_full(fault: Verdict, attempt: Attempt) -> Verdict:
    """The whole message: what was seen, on what input, and what the answer printed."""
    call = ""
    if attempt.tunes:
        call = "On the first call, which tunes:\n"
    elif attempt.configurations:
        call = f"On the second call, after {attempt.configurations[-1]} has won the tuning:\n"
    message = on_input(replace(fault, message=call + fault.message), attempt.given).message
    # When the assembler refuses a kernel, what is printed is Triton's own listing of it.
    if fault.cause != "compile" and (lines := attempt.printed.splitlines()):
        shown = lines if len(lines) <= _PRINTED else [*lines[:_PRINTED], "..."]
        message += "\n".join(["\n\nOn that input it printed:", *shown])
    return replace(fault, message=message)


def raised(attempt: Attempt) -> Verdict | None:
    """The error that ended the attempt, or that a launcher caught, with a picture of its place."""
    trace = attempt.trace
    if (error := next(iter(trace.errors), trace.exception)) is None:
        return None
    if not isinstance(error, KernelError) or not (finding := error.finding):
        own = getattr(attempt.answer, "__code__", None)
        frames = traceback.extract_tb(error.__traceback__)
        sites = [Site(f.name, f.filename, f.lineno or 0, f.line or "") for f in frames]
        lines = [str(site) for site in sites if own and site.file == own.co_filename]
        return Verdict("error", "\n".join([describe(error), *lines[-1:]]))
    cause, picture, name = _CAUSES.get(finding.kind, "error"), None, finding.argument or ""
    if cause in _CAPTIONS and finding.index and name in attempt.launch.arguments:
        tensor, caption = attempt.launch.arguments[name], _CAPTIONS[cause]
        if cause != "out of bounds" and tensor.numel() <= 2:
            # A cell or two make a poor picture. Who touched them when makes a better one.
            title = f"{name}{list(finding.index)} is {caption}"
            picture = timeline(attempt.launch, name, title=title)
        elif 0 < tensor.numel() <= _DRAWN:
            picture = marks.culprit(name, tuple(tensor.shape), finding.index, caption)
    message = describe(error)
    for warning in trace.warnings:
        # Undefined lanes can steer a store out of bounds, but not by being the values that it has.
        only_stored = warning.reaches == "value" and warning.reaches_at == finding.site
        if warning.kind == "masked-lanes" and not only_stored:
            return Verdict(cause, f"{message}\nBefore that, {warning}", picture)
    return Verdict(cause, message, picture)


def in_sample(attempt: Attempt) -> Verdict | None:
    """An error in a run that was cut short. A loop that outlasted its small budget is none."""
    kinds = {each.kind for each in attempt.trace.all_findings if each.severity == "error"}
    return raised(attempt) if kinds - {"endless-loop"} else None


def too_few_programs(attempt: Attempt) -> Verdict | None:
    """A grid that would stop short, even if each program did as much as the sample's busiest."""
    launches, tiled = attempt.trace.launches, attempt.trial.tiled
    whole, name = (attempt.trace.result, "the result") if tiled is None else (tiled, "the input")
    sample = next((each for each in attempt.trace.all_findings if each.kind == "sampled"), None)
    if len(launches) != 1 or not torch.is_tensor(whole) or not sample or sample.cut_short:
        return None
    reached: Counter[int] = Counter()
    for access in attempt.accesses:
        if access.buffer.tensor.untyped_storage() is whole.untyped_storage():
            reached[access.program] += access.offsets.size
    grid, counts = launches[0].grid, [reached[program] for program in sample.programs]
    if not min(counts, default=0) or math.prod(grid) * max(counts) >= whole.numel():
        return None
    return Verdict(
        "unwritten" if tiled is None else "wrong",
        f"The grid {grid} does not cover the {whole.numel():,} elements of {name}, since a program "
        f"takes {max(counts):,}. Let the grid grow with the input, or let each program loop.",
    )


def lucky(attempt: Attempt) -> Verdict | None:
    """A finding that makes an answer wrong, though its values were right."""
    for finding in attempt.trace.all_findings:
        if cause := _CAUSES.get(finding.kind):
            return Verdict(cause, f"The values came out right, but only by luck: {finding}")
    return None


def broken(rules: Sequence[Rule], attempt: Attempt) -> Verdict | None:
    """The first rule that a right attempt breaks, or else a check that it has escaped."""
    for rule in rules:
        if problem := rule(attempt):
            return in_full(Verdict("rule", f"The values are right, but {problem}"), attempt)
    for finding in attempt.trace.all_findings:
        if finding.severity == "unchecked":
            return in_full(Verdict("error", f"The values are right, but {finding}"), attempt)
    return None


def in_outputs(attempt: Attempt) -> Verdict | None:
    """What is wrong with the tensors that a kernel was given."""
    trial, names = attempt.trial, attempt.names
    inputs = {names[position] for position in trial.tensors.keys() - trial.outputs.keys()}
    for access in attempt.writes:
        if access.argument in inputs and access.offsets.size:
            problem = f"The kernel writes to {access.argument}, which is an input."
            return Verdict("input changed", f"{problem}\n{access.site}")
    for position, output in trial.outputs.items():
        if (expected := output.expected) is None:
            continue
        name, actual = names[position], trial.arguments[position]
        if skipped := len(actual) - len(expected):
            name, actual = f"{name}[{skipped}:]", actual[skipped:]
        if output.any_order:
            expected = expected.sort().values[actual.argsort().argsort()]
        is_plain = not skipped and not output.any_order
        if (fault := in_values(name, actual, expected, attempt, position, is_plain)) is not None:
            return fault
    return None


def in_values(
    name: str,
    actual: torch.Tensor,
    expected: torch.Tensor,
    attempt: Attempt,
    position: int | None,
    is_plain: bool,
) -> Verdict | None:
    """The output is the argument at `position`, or else the result.

    It is plain if the model answer gives just the same, and can then show where this one strays.
    """
    wrong = absolute_errors(actual, expected) > _tolerance(expected)
    if not wrong.any():
        return None
    unwritten = wrong & ~written(actual, attempt.writes)
    picture = None
    if actual.numel() <= _DRAWN:
        picture = marks.wrong_elements(name, actual, expected, wrong, unwritten)
    index = tuple((unwritten if unwritten.any() else wrong).nonzero()[0].tolist())
    style = ".7g" if expected.is_floating_point() else "d"
    element, right = f"{name}{list(index)}", f"should be {expected[index].item():{style}}"
    cause: Cause = "unwritten" if unwritten.any() else "wrong"
    lines = [f"{element} is {actual[index].item():{style}}, and {right}."]
    if unwritten.any():
        lines = [f"No program writes to {element}, which {right}.", *_why_unwritten(attempt)]
    elif warnings := [each for each in attempt.trace.warnings if each.severity == "warning"]:
        lines.append(f"A likely cause: {warnings[0]}")
    elif expected[index].abs() < HUGE / 2 and not actual[index].abs() < HUGE / 2:
        lines.append("That looks like the garbage that an output holds until it is written.")
    suspects = []
    if is_plain and (comparison := attempt.compare(position)) is not None:
        comparison.index = index
        suspects = comparison.suspects
        lines.append(comparison.diagnosis())
    return Verdict(cause, "\n".join(lines), picture, suspects=suspects)


def _tolerance(expected: torch.Tensor) -> torch.Tensor | int:
    """It follows the output's type alone, so an answer gains no slack by rounding on the way."""
    if not expected.is_floating_point():
        return 0
    size = expected.double().abs().nan_to_num(0, 0)
    if expected.element_size() > 2:
        return _ATOL + _RTOL * size
    return _ROUNDINGS * torch.finfo(expected.dtype).eps * (size + size.mean())


def _why_unwritten(attempt: Attempt) -> Iterator[str]:
    if not attempt.writes:
        yield "On this input the kernel makes no tl.store at all."
    for finding in attempt.launch.findings[:1]:
        who = attempt.launch.name_programs(finding.programs)
        yield (
            f"But {who} both write {finding.argument}{list(finding.index or ())}, so their blocks "
            "overlap. Does each start a whole block after the last?"
        )


def written(tensor: torch.Tensor, writes: Sequence[Access]) -> torch.Tensor:
    """For each element, whether one of these accesses reached it."""
    targets = np.concatenate([np.zeros(0, int), *(access.addresses for access in writes)])
    return torch.as_tensor(np.isin(addresses_of(tensor), targets))
