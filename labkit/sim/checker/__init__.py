"""`labkit.check`: a simulation on a stand-in GPU, for code that was written for a real one."""

import math
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from labkit._triton.tuning import TunedCall, describe
from labkit.sim import gpu
from labkit.sim.checker import admission, autotuning
from labkit.sim.checker.addresses import Addresses
from labkit.sim.checker.outputs import Outputs, callers_line, is_plain
from labkit.sim.compiled import arch_number
from labkit.sim.errors import KernelError
from labkit.sim.machine import MAX_STEPS
from labkit.sim.profile.occupancy import CARDS, occupancy
from labkit.sim.simulation import Simulation, Tensors, checked_settings
from labkit.sim.trace import Launch, Trace

MAX_LANES = 2**26
UNTIMED = "No time was measured: with no GPU, {} ran the work once and gave NaN."


def check(
    arch: str = "sm_90",
    *,
    seed: int = 0,
    resident: int | None = None,
    strict: bool = True,
    shuffle: bool = False,
    tensors: Tensors = (),
    max_steps: int = MAX_STEPS,
    max_lanes: int = MAX_LANES,
) -> AbstractContextManager[Trace]:
    """Run the `with` block on a stand-in GPU, and look for bugs in each kernel that it launches.

    Each launch is compiled for `arch` and simulated, with every autotune configuration. The other
    arguments are those of `labkit.simulate`, but by default as many programs are resident as would
    be on that card.

    Raises:
        KernelError: From a launch that is certainly wrong on a GPU, or too large to simulate.
    """
    return Check(arch, seed, resident, strict, shuffle, tensors, max_steps, max_lanes)


class _Trial(threading.local):
    """The autotune configuration that this thread is running, if it is running one."""

    config: str | None = None
    seed = 0
    launches: list[Launch]


class Check(Simulation):
    def __init__(
        self,
        arch: str,
        seed: int = 0,
        resident: int | None = None,
        strict: bool = True,
        shuffle: bool = False,
        tensors: Tensors = (),
        max_steps: int = MAX_STEPS,
        max_lanes: int = MAX_LANES,
    ) -> None:
        arch_number(arch)
        self._outputs, self._addresses = Outputs(), Addresses()
        settings = checked_settings(resident, shuffle, 0.0, max_steps, max_lanes)
        settings = replace(
            settings,
            raises_on_values=True,
            unwritten=self._outputs.unwritten,
            lookup=self._addresses.lookup,
        )
        super().__init__(seed, strict, arch, tensors, settings)
        self.arch = arch
        self.untimed: list[str] = []  # the timing calls that were made
        self._resident = resident
        self._trial = _Trial()
        self._chosen: dict[object, Any] = {}  # the configuration for each call that was tuned
        self._timed_keys: set[object] = set()

    def __enter__(self) -> Trace:
        with ExitStack() as stack:
            stack.enter_context(gpu.stand_in_gpu(self.arch, self))
            stack.callback(super().__exit__)
            super().__enter__()
            self._leave = stack.pop_all().close
        return self.trace

    def __exit__(self, error_type: object = None, *_: object) -> None:
        self._leave()
        if error_type is None:
            self.judge_outputs()

    def judge_outputs(self) -> None:
        for launch in self._outputs.finish():
            self._issue_all(launch)

    def called(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if function is torch.Tensor.data_ptr and is_plain(args[0]):
            self._addresses.taken(args[0], callers_line())
        for launch in self._outputs.called(function, args, kwargs, result):
            self._issue_all(launch)

    def timed(self, name: str) -> None:
        if name not in self.untimed:
            self.untimed.append(name)
            self._say_untimed(name)

    def _say_untimed(self, name: str) -> None:
        print(f"labkit: {UNTIMED.format(name)}", file=sys.stderr)

    def tune(self, call: TunedCall) -> Any:
        """Any configuration may be the one that a GPU keeps, so each new shape tries them all."""
        __tracebackhide__ = True
        shapes = [
            (t.shape, t.stride(), t.dtype) for _, t in autotuning.tensors_among(call.arguments)
        ]
        numbers = [(k, v) for k, v in call.arguments.items() if isinstance(v, int | str)]
        key = call.tuner, *shapes, *numbers
        seed = self._rng.getrandbits(32)
        if not call.is_timed:
            return call.run(call.configs[0])
        if key in self._chosen:
            with self._naming(self._chosen[key], seed):
                return call.run(self._chosen[key])
        errors = self.trace.errors
        known, first = len(errors), len(self.trace.launches)
        naming, timed = partial(self._naming, seed=seed), call.key not in self._timed_keys
        try:
            self._chosen[key], result = autotuning.tune(call, naming, timed)
        except KernelError as error:
            errors[known:] = [error]
            self._issue_before_error(self.trace.launches[first:])
            raise error.with_traceback(None) from None
        self._timed_keys.add(call.key)
        del errors[known:]  # those of configurations that were passed over
        for launch in self.trace.launches[first:]:
            self._issue_all(launch)
        return result

    @contextmanager
    def _naming(self, config: Any, seed: int) -> Iterator[list[Launch]]:
        __tracebackhide__ = True
        trial = self._trial
        trial.config, trial.seed, trial.launches = describe(config), seed, []
        note = f"\nThat was with the autotune configuration {trial.config}."
        try:
            yield trial.launches
        except KernelError as error:
            error.args = (f"{error}{note}",)
            raise
        finally:
            trial.config = None
            for launch in trial.launches:
                for warning in launch.warnings:
                    warning.message += note
                    warning.args = (warning.message,)
        for launch in trial.launches:
            self._issue_all(launch)

    def _run(self, launch: Launch) -> None:
        admission.check_card(launch)
        settings = replace(self.settings, resident=self._resident or self._fit(launch))
        admission.check_size(launch, settings)
        rng = self._rng
        if self._trial.config:
            self._trial.launches.append(launch)
            rng = random.Random(self._trial.seed)  # so that running it again does the same
        self._simulate(launch, settings, rng)
        self._outputs.launched(launch)

    def _fit(self, launch: Launch) -> int:
        sms = CARDS[arch_number(self.arch)].sms
        if math.prod(launch.grid) <= sms:
            return sms
        compiled = launch.compile(self.arch)
        return sms * max(
            occupancy(compiled, compiled._kernel.metadata.num_warps).programs_per_sm, 1
        )

    def _issue_all(self, launch: Launch) -> None:
        if not self._trial.config:  # else they wait until they can name it
            super()._issue_all(launch)
