"""One setting of a sweep, run on the simulator's fake GPU with every check."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from labkit import sim
from labkit.bench.sweep import Setting, Sweep
from labkit.sim.errors import error_for
from labkit.sim.findings import REFUSALS
from labkit.sim.profile import Profile
from labkit.sim.trace import DroppedLaunch
from labkit.ui import cells
from labkit.ui.text import describe

MOST_ELEMENTS = 2**22  # in all the inputs; more would keep the reader waiting for minutes
# After these warnings the result depends on chance, so a time would be that of a wrong kernel.
_SPOILING = ("unwritten-output", "unwritten-read", "configurations-differ")


@dataclass(eq=False, repr=False)
class Simulated:
    """What the launcher did at one setting."""

    setting: Setting
    arguments: tuple[Any, ...] = ()
    result: Any = None
    launches: int = 0  # how many there were, or 0 if there is nothing to draw
    launch: sim.Launch = field(init=False)  # of those, the one that moves the most bytes
    warnings: list[sim.Finding] = field(default_factory=list)
    error: float = 0.0  # the largest, over the largest of the reference's values
    fault: str | None = None  # why this setting must get no time
    skipped: str | None = None  # why it was not simulated

    @cached_property
    def profile(self) -> Profile:
        return self.launch.profile()


@contextmanager
def seeded() -> Iterator[None]:
    """Give every setting the same random inputs, and leave the reader's own seed as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def simulate(sweep: Sweep, setting: Setting, **options: Any) -> Simulated:
    """Nothing is raised: what goes wrong is the `fault`. `options` are those of `sim.run`."""
    run, expected, earlier = Simulated(setting), None, 0

    def call() -> Any:
        nonlocal expected, earlier
        # The inputs are made in here, so that the simulator sees any `torch.empty` among them.
        arguments = sweep.arguments(torch.device("cpu"), setting)
        tensors = list(sim.tensors_in(arguments))
        if (elements := sum(tensor.numel() for tensor in tensors)) > MOST_ELEMENTS:
            run.skipped = (
                f"The inputs have {elements:,} elements, too many to simulate and draw. Let "
                "inputs(device) give a few thousand if device.type is 'cpu'."
            )
            return None
        run.arguments, session = arguments, sim.current()
        expected = sweep.reference(*arguments) if sweep.reference else None
        earlier = len(session.trace.launches) if session else 0
        for tensor in tensors:
            sim.put_on_fake_gpu(tensor)
        return sweep.launch(arguments, setting)

    with cells.held_back(), seeded():
        trace = sim.run(call, stops_at_race=False, **options)
    if run.skipped:
        return run
    launches = trace.launches[earlier:]
    run.result, run.fault = trace.result, _fault(trace)
    run.warnings = [finding for finding in trace.warnings if finding.kind not in _SPOILING]
    # A deadlock's picture is worth seeing, as is a race's.
    if launches and isinstance(trace.exception, sim.DeadlockError | None):
        whole = [launch for launch in launches if not isinstance(launch, DroppedLaunch)]
        run.launch = max(whole, key=lambda launch: sum(a.bytes for a in launch.accesses))
        run.launches = len(launches)
    if not (run.fault or launches):
        run.fault = "The launcher launched no Triton kernel on these inputs."
    if not run.fault and expected is not None:
        run.error = sim.relative_error(run.result, expected)
        run.fault = _wrong(sweep, run, expected, options)
        # That result was of one autotune configuration, and a GPU may choose any of them.
        tuned = dict.fromkeys(launch.configuration for launch in launches)
        for winner in filter(None, tuned) if "winner" not in options else ():
            if fault := simulate(sweep, setting, winner=winner, **options).fault:
                run.fault = f"With the autotune configuration {winner}:\n{fault}"
                break
    return run


def _fault(trace: sim.Trace) -> str | None:
    """What ended the launcher, or else the first finding that makes its result untrustworthy."""
    if trace.exception:
        return describe(trace.exception)
    for finding in trace.all_findings:
        # A launcher may catch a refusal and try something else, as it could on a GPU.
        if finding.severity == "error" and finding.kind not in REFUSALS:
            return describe(error_for(finding))
        if finding.kind in _SPOILING:
            return finding.message
    return None


def _wrong(sweep: Sweep, run: Simulated, expected: Any, options: dict[str, Any]) -> str | None:
    """Unless the sweep has a tolerance of its own, the verdict is that of `labkit.compare`."""
    if (given := _type_of(run.result)) != (wanted := _type_of(expected)):
        return f"Wrong result: the launcher gave {given}, and the reference {wanted}"
    if run.error <= (sweep.tolerance or 0):
        return None
    comparison = _compared(sweep, run.setting, options)
    if comparison and sweep.tolerance is None:
        return None
    allowed = "" if sweep.tolerance is None else f", where {sweep.tolerance:.3g} is allowed"
    with cells.held_back():  # the report runs both functions again
        report = "" if comparison else f"\n{comparison}"
    return (
        f"Wrong result: its largest error is {run.error:.3g} times the largest right value"
        f"{allowed}.{report}"
    )


def _compared(sweep: Sweep, setting: Setting, options: dict[str, Any]) -> sim.Comparison:
    def reference(*arguments: Any) -> Any:
        assert sweep.reference
        return sweep.reference(*_on_the_cpu(arguments))

    launcher = partial(sweep.launcher, **sweep.options(setting))
    with cells.held_back(), seeded():
        arguments = sweep.arguments(torch.device("cpu"), setting)
        return sim.compare(launcher, reference, *arguments, **options)


def _on_the_cpu(value: Any) -> Any:
    """A reference gets CPU tensors while it is simulated, so it may use NumPy."""
    if isinstance(value, dict):
        return {key: _on_the_cpu(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_on_the_cpu, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _type_of(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_type_of, value))})"
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return "nothing" if value is None else f"a {type(value).__name__}"
