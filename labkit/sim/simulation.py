"""`labkit.simulate`: the context in which Triton launches run on the CPU."""

import random
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from labkit._runtime import checks
from labkit._triton import launches
from labkit._triton.interpreter.functions import first_line
from labkit._triton.warmup import WarmedUp
from labkit.sim import gpu, races
from labkit.sim.compiled import arch_number, compile
from labkit.sim.errors import KernelError, KernelWarning, RaceError
from labkit.sim.machine import MAX_LANES, MAX_STEPS, Machine
from labkit.sim.machine import Settings as Settings
from labkit.sim.threads import hazards
from labkit.sim.trace import Launch, Trace

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)

Tensors = Iterable[torch.Tensor] | Mapping[str, torch.Tensor]


def simulate(
    seed: int = 0,
    resident: int | None = None,
    strict: bool = True,
    *,
    arch: str | None = "sm_90",
    shuffle: bool = False,
    undefined: float = 0.0,
    tensors: Tensors = (),
    max_steps: int = MAX_STEPS,
    max_lanes: int = MAX_LANES,
) -> AbstractContextManager[Trace]:
    """Run every Triton launch inside the `with` block on the CPU, checked and recorded.

    Args:
        seed: Picks the order in which the programs' memory accesses interleave.
        resident: How many programs run at once, 132 by default.
        strict: Whether a race raises. If not, it is only listed in `trace.findings`.
        arch: The GPU whose threads are checked for races. None takes a program as one thread.
        shuffle: Start the programs in a random order instead of by id.
        undefined: What a masked load with no `other` gives. Try NaN: no result should change.
        tensors: Tensors that kernels reach through a table of pointers, with or without names.
        max_steps: The most memory accesses and loop trips of one launch.
        max_lanes: The most elements that one launch may access, masked ones included.

    Raises:
        OutOfBoundsError, RaceError, DeadlockError: From the launch that is at fault.
        KernelError: For a launch past a limit, or one that cannot be simulated.
    """
    settings = checked_settings(resident, shuffle, undefined, max_steps, max_lanes)
    return Simulation(seed, strict, arch, tensors, settings)


def for_own_kernels(headroom: int) -> AbstractContextManager[Trace]:
    """For an operation on CPU tensors. Like PyTorch's, it lets a result overflow in silence."""
    limits = Settings(
        max_steps=headroom * MAX_STEPS, max_lanes=headroom * MAX_LANES, follows_values=False
    )
    return Simulation(0, True, "sm_90", (), limits)


def checked_settings(
    resident: int | None, shuffle: bool, undefined: float, max_steps: int, max_lanes: int
) -> Settings:
    resident = Settings().resident if resident is None else resident
    if not isinstance(undefined, int | float):
        raise TypeError(f"undefined={undefined!r} must be a number")
    for name, value in (("resident", resident), ("max_steps", max_steps), ("max_lanes", max_lanes)):
        if not isinstance(value, int):
            raise TypeError(f"{name}={value!r} must be an integer")
        if value < 1:
            raise ValueError(f"{name}={value} must be at least 1")
    return Settings(resident, shuffle, undefined, max_steps, max_lanes)


def _by_name(tensors: Tensors) -> Mapping[str, torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        tensors = [tensors]
    if not isinstance(tensors, Mapping):
        tensors = {f"tensors[{i}]": tensor for i, tensor in enumerate(tensors)}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"tensors= takes torch tensors, but {name} is {type(tensor).__name__}")
    return tensors


class Simulation(AbstractContextManager[Trace]):
    def __init__(
        self, seed: int, strict: bool, arch: str | None, tensors: Tensors, settings: Settings
    ) -> None:
        if arch is not None:
            arch_number(arch)
        if not isinstance(seed, int):
            raise TypeError(f"seed={seed!r} must be an integer")
        self._rng = random.Random(seed)
        self._strict = strict
        self._arch = arch
        self._warned: set[object] = set()
        self._tensors = _by_name(tensors)
        self.trace = Trace()
        self.settings = settings

    def __enter__(self) -> Trace:
        launches.intercept(self, other_threads=True)
        return self.trace

    def __exit__(self, *_: object) -> None:
        launches.release(self)

    def __call__(self, kernel: Any, grid: Any, arguments: dict[str, Any]) -> WarmedUp:
        arch = self._arch or "sm_90"
        if grid is not None:
            with gpu.unseen():
                try:
                    launch = Launch(kernel, _checked_grid(kernel, grid), arguments, _arch=arch)
                    self._run(launch)
                except KernelError as error:
                    self.trace.errors.append(error)
                    raise
        return WarmedUp(kernel, arguments, partial(compile, arch=arch))

    def _run(self, launch: Launch) -> None:
        self._simulate(launch, self.settings, self._rng)

    def _simulate(self, launch: Launch, settings: Settings, rng: random.Random) -> None:
        machine = Machine(launch, settings, rng)
        for name, tensor in self._tensors.items():
            machine.space.add(name, tensor)
        self.trace.launches.append(launch)
        try:
            machine.execute()
        except KernelError:
            machine.walks.judge()
            self._issue_before_error([launch])
            raise
        machine.walks.judge()
        findings, hand_overs = races.find(launch)
        if self._arch:
            between_warps, lesser = hazards.find(launch, hand_overs)
            launch.warnings += lesser
            findings += between_warps
        launch.findings = findings = sorted(findings, key=lambda each: each.kind == "same-value")
        self._issue_all(launch)
        if self._strict and findings and (worst := findings[0]).kind != "same-value":
            raise RaceError(
                worst.message,
                argument=worst.argument,
                index=worst.index,
                programs=worst.programs,
                site=worst.accesses[-1].site,
            )

    def _issue_before_error(self, launches: Iterable[Launch]) -> None:
        """They may explain the error, but must not take its place if warnings are set to raise."""
        with suppress(KernelWarning):
            for launch in launches:
                self._issue_all(launch)

    def _issue_all(self, launch: Launch) -> None:
        for warning in launch.warnings:
            if (site := warning.site) and (warning.kind, site) not in self._warned:
                self._warned.add((warning.kind, site))
                warnings.warn_explicit(warning, type(warning), site.file, site.line)


def current_settings() -> Settings | None:
    """The settings of the simulation that this thread is in, if it is in one."""
    handler = launches.interceptor()
    return handler.settings if isinstance(handler, Simulation) else None


def run_on(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """What a launch on `tensor` needs around it: a simulation for the CPU, if none is open."""
    return nullcontext() if tensor.is_cuda or current_settings() else simulate()


def _checked_grid(kernel: Any, grid: Any) -> tuple[int, ...]:
    sizes = checks.grid(grid)
    for axis, (size, limit) in enumerate(zip(sizes, _GRID_LIMITS, strict=False)):
        if not 0 <= size <= limit:
            site = first_line(kernel)
            raise KernelError(
                f"{kernel.__name__} has {size:,} programs on grid axis {axis}, where a GPU allows "
                f"0 to {limit:,}. Put a large count on axis 0.\n{site}",
                site=site,
            )
    return sizes
