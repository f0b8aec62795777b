"""Estimates a sweep's settings at their real size, while the notebook has nothing else to do."""

import gc
import io
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout
from typing import Any, NamedTuple

from labkit import sim
from labkit.bench.sweep import Address, Setting, Sweep
from labkit.ui import cells, large_inputs
from labkit.ui.definitions import Definitions
from labkit.ui.simulated import Simulated, seeded, simulate
from labkit.ui.text import describe

Options = Mapping[str, Any]  # those of `sim.run`, with the card as `arch`
Job = tuple[Setting, Options]

# No cell or control must have run for so many seconds before the setting on show is estimated, so
# that Run All never waits. The other settings also wait for a reader who is stepping a slider.
_IDLE, _LONG_IDLE = 0.5, 2.5
_KEPT = 30  # seconds after the last estimate for which its inputs stay in memory
_POLL = 0.05
_MUCH = 2**25  # bytes


class Estimated(NamedTuple):
    """What is known of one setting on one card."""

    estimate: sim.Estimate | None = None  # only if it has a time
    why_not: str = ""
    fails: bool = False  # whether the simulator finds the setting at fault, on the small input
    title: str = ""  # of the problem at its real size
    bytes: int = 0


class Estimator:
    """A queue of settings to check and then estimate. It calls `on_change` after each.

    In a notebook, one thread serves all such queues. In a script, only `wait` does.
    """

    def __init__(
        self, sweep: Sweep, on_change: Callable[[], None], must_wait: Callable[[], bool]
    ) -> None:
        self.must_wait = must_wait
        self._sweep, self._on_change = sweep, on_change
        self._definitions = Definitions(*sweep.functions)
        self._faults: dict[tuple[Address, str], str | None] = {}  # by the simulator's options
        self._estimates: dict[tuple[Address, str], Estimated] = {}  # by card
        self._asked: list[Job] = []

    def found(self, setting: Setting, options: Options) -> Estimated | None:
        """None until the setting has been both checked and estimated."""
        address = self._sweep.address(setting)
        if (address, str(options)) not in self._faults:
            return None
        if self._faults[address, str(options)]:
            return Estimated(fails=True)
        return self._estimates.get((address, options["arch"]))

    def checked(self, run: Simulated, options: Options) -> None:
        """Take note of a simulation, so that it need not be repeated."""
        self._faults[self._sweep.address(run.setting), str(options)] = run.fault

    def ask(self, jobs: Iterable[Job]) -> None:
        """Estimate these, in this order, in place of any that were asked for before."""
        self._asked = list(jobs)
        if cells.in_a_notebook():
            _WORKER.serve(self)

    @property
    def waiting(self) -> list[Job]:
        return [job for job in self._asked if not self.found(*job)]

    @property
    def is_urgent(self) -> bool:
        """Whether the first setting that was asked for, which is the one on show, still waits."""
        return any(not self.found(*job) for job in self._asked[:1])

    def wait(self, deadline: float) -> bool:
        """Work through the queue in this thread. False if `time.monotonic()` passed `deadline`."""
        while self.waiting and time.monotonic() < deadline:
            self.step()
        return not self.waiting

    def step(self) -> None:
        """Check and estimate the first setting that waits."""
        with cells.held_back():
            if self._definitions.have_changed():
                self._asked = []  # or one curve would mix two kernels
            for job in self.waiting[:1]:
                with redirect_stdout(io.StringIO()):  # it would land under some other cell
                    self._work_out(*job)
            self._on_change()

    def _work_out(self, setting: Setting, options: Options) -> None:
        address, card = self._sweep.address(setting), options["arch"]
        if (address, str(options)) not in self._faults:
            self.checked(simulate(self._sweep, setting, **options), options)
        if not self.found(setting, options):
            try:
                self._estimates[address, card] = self._estimated(setting, card)
            except Exception as error:
                why_not = f"There is no estimate. At the real size, {describe(error)}"
                self._estimates[address, card] = Estimated(why_not=why_not)

    def _estimated(self, setting: Setting, card: str) -> Estimated:
        sweep, size = self._sweep, ("", 0)
        arguments = large_inputs.get(self, sweep, setting)

        def launch() -> None:
            nonlocal size
            for tensor in sim.tensors_in(arguments):
                sim.put_on_fake_gpu(tensor)
            size = sweep.size_at(setting, arguments, sweep.launch(arguments, setting))

        with seeded():
            estimate = sim.estimate(launch, card=card)
        if size[1] > _MUCH:  # a simulation's tensors are in reference cycles, and would pile up
            gc.collect()
        known = estimate.microseconds is not None
        return Estimated(estimate if known else None, estimate.unknown, False, *size)


class _Worker:
    """The one thread that estimates, since a fake GPU answers for the whole process."""

    def __init__(self) -> None:
        self.estimators: list[Estimator] = []  # the one that was asked last comes first
        self._lock = threading.Lock()
        self._is_running = False

    def serve(self, estimator: Estimator) -> None:
        with self._lock:
            self.estimators = [*dict.fromkeys([estimator, *self.estimators])]
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        last_step = time.monotonic()
        while True:
            time.sleep(_POLL)
            with self._lock:
                self.estimators = [each for each in self.estimators if each.waiting]
                if not self.estimators and time.monotonic() > last_step + _KEPT:
                    large_inputs.forget()
                    self._is_running = False
                    return
                ready = [each for each in self.estimators if not each.must_wait()]
            first = max(ready, key=lambda each: each.is_urgent, default=None)
            if first and cells.idle_for(_IDLE if first.is_urgent else _LONG_IDLE):
                first.step()
                last_step = time.monotonic()


_WORKER = _Worker()


def finish_all() -> None:
    """Work out every estimate that a notebook's explorers wait for, for their stills to show."""
    for estimator in _WORKER.estimators:
        estimator.wait(math.inf)
