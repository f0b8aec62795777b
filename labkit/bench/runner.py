"""Runs a case on the GPU: check each method, then time it beside a plain copy."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

import labkit
from labkit.bench import timing
from labkit.bench.cases import Call, Case, Method, Result
from labkit.bench.labbook.records import Record

COPY = "plain copy"


def jobs(case: Case, sweep: bool) -> list[tuple[Method, Mapping[str, int] | None]]:
    """What `measure` runs after the copy: each method as it comes, then its other block sizes."""
    swept = [(method, config) for method in case.methods if sweep for config in method.sweep]
    return [*((method, None) for method in case.methods), *swept]


def measure(case: Case, *, sweep: bool = False) -> Iterator[Record]:
    """Yield a record for the copy, and then one for each method, as it is measured.

    A method that is missing, fails or gives a wrong result gets a record that says so, no time.
    A case that does not fit in the GPU's memory is halved until it does, and its records have the
    title and bytes of what was run. What still does not fit is recorded as skipped, and so is a
    case in bfloat16 on a card that has none.
    """
    if not torch.cuda.is_available():
        raise RuntimeError(
            "measuring needs a CUDA GPU, and PyTorch sees none. "
            "labkit.bench.recordings() has the measurements that ship with labkit."
        )
    device = torch.device("cuda", torch.cuda.current_device())
    start = _start(case, device, sweep)
    while start.short_of_memory and (smaller := case.halved()):
        del start  # and with it the inputs, which are in the way
        case, start = smaller, _start(smaller, device, sweep)
    yield start.copy
    for method, config in jobs(case, sweep):
        record = dataclasses.replace(
            start.blank,
            method=method.name,
            role=method.role,
            config=None if config is None else dict(config),
            versions=start.blank.versions | _installed(method.package),
        )
        if record.status == "ok":
            tolerance = method.tolerance or case.tolerance
            record = _attempt(record, method, start.inputs, start.expected, tolerance)
        yield record


def rehearse(case: Case, sweep: bool) -> None:
    """Check each method once, untimed, so that this process has compiled all that it will need."""
    with contextlib.suppress(Exception):  # `measure` meets the error again, and records it
        inputs, expected = _set_up(case, torch.device("cuda", torch.cuda.current_device()))
        for method, config in jobs(case, sweep):
            with contextlib.suppress(Exception):
                call = method.prepare(*inputs, **({"config": dict(config)} if config else {}))
                labkit.sim.relative_error(call(), expected)


class _Start(NamedTuple):
    """What a case's methods start from."""

    copy: Record
    blank: Record  # for each method to fill in, unless it says why none can run
    short_of_memory: bool = False  # whether the GPU ran out of memory, or is likely to
    inputs: tuple[Any, ...] = ()
    expected: Result = ()


def _start(case: Case, device: torch.device, sweep: bool) -> _Start:
    blank = _blank(case, run_size=1 + len(jobs(case, sweep)))
    ours = any(method.role != "reader" for method in case.methods)  # a reader's own is always tried
    if case.needs_bfloat16 and ours and torch.cuda.get_device_capability() < (8, 0):
        reason = "this GPU has no native bfloat16, which came with sm_80"
        blank = dataclasses.replace(blank, status="skipped", reason=reason)
        return _Start(blank, blank)
    torch.manual_seed(0)
    try:
        copy = _timed(blank, _plain_copy(case.bytes, device))
    except Exception as error:
        copy = _unmeasured(blank, error)
    copy, blank = (dataclasses.replace(r, copy_us=copy.median_us) for r in (copy, blank))
    try:
        inputs, expected = _set_up(case, device)
    except Exception as error:
        blank = _unmeasured(blank, error, "while making the inputs and the right answer, ")
        return _Start(copy, blank, short_of_memory=blank.status == "skipped")
    short_of_memory = copy.status == "skipped"
    if case.smaller and not short_of_memory:
        short_of_memory = not _can_allocate(_working_bytes(case, expected), device)
    return _Start(copy, blank, short_of_memory, inputs, expected)


def _blank(case: Case, run_size: int) -> Record:
    return Record(
        run=uuid.uuid4().hex[:12],
        run_size=run_size,
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        card=torch.cuda.get_device_name(),
        versions={
            "torch": str(torch.__version__),
            "triton": triton.__version__,
            "cuda": str(torch.version.cuda),
            "triton-labkit": labkit.__version__,
        },
        chapter=case.chapter,
        case=case.name,
        title=case.title,
        bytes=case.bytes,
        memory_bound=case.memory_bound,
        method=COPY,
        role="ceiling",
        clock=case.clock,
        cache="flushed" if case.clock in ("device", "held") else "warm",
    )


def _set_up(case: Case, device: torch.device) -> tuple[tuple[Any, ...], Result]:
    torch.cuda.empty_cache()
    inputs = case.inputs(device)
    return inputs, case.expected(*inputs)


def _working_bytes(case: Case, expected: Result) -> int:
    """An estimate of what checking and timing a method takes, beyond the inputs and the answer."""
    result, scratch, flush = _size(expected), 2 * case.bytes, 2**28
    nans = 2 * result
    return result + nans + scratch + flush


def _size(result: Result) -> int:
    return sum(part.nbytes for part in result) if isinstance(result, tuple) else result.nbytes


def _can_allocate(size: int, device: torch.device) -> bool:
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return False
    finally:
        torch.cuda.empty_cache()
    return True


def _attempt(
    record: Record, method: Method, inputs: tuple[Any, ...], expected: Result, tolerance: float
) -> Record:
    """Check and time one method. What it allocates is gone before the next one starts."""
    config = {} if record.config is None else {"config": dict(record.config)}
    try:
        call = method.prepare(*inputs, **config)
        checked = _checked(record, call, expected, tolerance)
        return _timed(checked, call) if checked.status == "ok" else checked
    except Exception as error:
        return _unmeasured(record, error)


def _unmeasured(record: Record, error: Exception, when: str = "") -> Record:
    # CuPy, Triton and torch.compile each have an exception of their own for a full GPU.
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).lower():
        reason = f"{when}this GPU ran out of memory"
        return dataclasses.replace(record, status="skipped", reason=reason)
    status = "missing" if isinstance(error, ImportError) else "failed"
    reason = f"{when}{type(error).__name__}: {(str(error).splitlines() or [''])[-1]}"
    return dataclasses.replace(record, status=status, reason=reason)


def _checked(record: Record, call: Call, expected: Result, tolerance: float) -> Record:
    # Leave the allocator nothing but NaNs, or a method that wrote nothing could be handed the
    # block that still holds the previous method's right answer.
    torch.cuda.empty_cache()
    torch.full((2 * _size(expected),), 0xFF, dtype=torch.uint8, device="cuda")
    error = labkit.sim.relative_error(call(), expected)
    if error > tolerance:
        reason = f"error {error:.3g}, where {tolerance:.3g} is allowed"
        return dataclasses.replace(record, status="wrong", reason=reason)
    torch.cuda.reset_peak_memory_stats()
    result = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return dataclasses.replace(record, error=float(f"{error:.3g}"), extra_bytes=extra)


def _timed(record: Record, call: Call) -> Record:
    times = timing.CLOCKS[record.clock](call)
    p10, median, p90 = (round(float(us), 2) for us in np.percentile(times, [10, 50, 90]))
    return dataclasses.replace(record, median_us=median, p10_us=p10, p90_us=p90, repeats=len(times))


def _plain_copy(moved: int, device: torch.device) -> Call:
    source = torch.randint(256, (moved // 2,), dtype=torch.uint8, device=device)
    destination = torch.empty_like(source)
    return lambda: destination.copy_(source)


def _installed(package: str | None) -> dict[str, str]:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if package:
            return {package: importlib.metadata.version(package)}
    return {}
