"""One setting of a sweep, run in the simulator and checked."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from labkit.bench.runner import error_of
from labkit.bench.sweep import Setting, Sweep
from labkit.sim import DeadlockError, Finding, Launch, Options, Session
from labkit.sim.profile import Profile
from labkit.ui.text import describe

MOST_ELEMENTS = 2**22  # in all the inputs; more would keep the reader waiting for minutes


@dataclass(eq=False)
class Trial:
    setting: Setting
    arguments: tuple[Any, ...] = ()
    result: Any = None
    launches: list[Launch] = field(default_factory=list)  # none, if there is nothing to draw
    warnings: list[Finding] = field(default_factory=list)
    fault: str | None = None  # why this setting must get no time
    skipped: str | None = None  # why it was not simulated

    @cached_property
    def launch(self) -> Launch:
        """The one that moves the most bytes."""
        return max(self.launches, key=lambda launch: sum(a.bytes for a in launch.accesses))

    @cached_property
    def profile(self) -> Profile:
        return self.launch.profile()


def attempt(sweep: Sweep, setting: Setting, **options: Any) -> Trial:
    """It never raises: what goes wrong is the trial's `fault`. `options` are the simulator's."""
    trial = Trial(setting)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # so that only the setting differs
            trial.arguments = sweep.arguments(torch.device("cpu"), setting)
        elements = sum(x.numel() for x in trial.arguments if isinstance(x, torch.Tensor))
        if elements > MOST_ELEMENTS:
            trial.arguments = ()
            trial.skipped = (
                f"The inputs have {elements:,} elements, too many to simulate and draw. Let "
                "inputs(device) give a few thousand if device.type is 'cpu'."
            )
        else:
            _simulate(sweep, trial, options)
    except Exception as error:
        trial.fault = describe(error)
    return trial


def _simulate(sweep: Sweep, trial: Trial, options: dict[str, Any]) -> None:
    expected = sweep.reference(*trial.arguments) if sweep.reference else None
    with Session(Options(fake_gpu=False, stops_at_race=False, max_record=None, **options)) as trace:
        try:
            trial.result = sweep.launcher(*trial.arguments, **sweep.options(trial.setting))
        except DeadlockError as error:  # its picture is worth seeing, as is a race's
            trial.fault = describe(error)
    if not trace.launches:
        raise ValueError("the launcher launched no Triton kernel on these inputs")
    trial.launches, trial.warnings = trace.launches, trace.warnings
    races = [f"RaceError: {each}" for each in trace.findings if each.kind != "same-value"]
    trial.fault = trial.fault or next(iter(races), None)
    if expected is not None and not trial.fault:
        trial.fault = _wrong(trial.result, expected, sweep.tolerance)


def _wrong(result: Any, expected: Any, tolerance: float) -> str | None:
    if _kind(result) != _kind(expected):
        return (
            f"Wrong result: the launcher gave {_kind(result)}, and the reference {_kind(expected)}"
        )
    if (error := error_of(result, expected)) > tolerance:
        return (
            f"Wrong result: its largest error is {error:.3g} times the largest right value, "
            f"where {tolerance:.3g} is allowed"
        )
    return None


def _kind(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_kind, value))})"
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return "nothing" if value is None else f"a {type(value).__name__}"
