"""Times a sweep's settings on the GPU, in a thread of its own, so that the page stays alive."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache

import torch
from IPython.core.getipython import get_ipython

from labkit import bench
from labkit.bench import Case, Record
from labkit.bench.sweep import Address, Setting, Sweep, size_of
from labkit.ui.text import describe
from labkit.ui.trial import attempt

_PAUSE = 0.05  # seconds for which the notebook must be idle before a measurement starts
one_at_a_time = threading.Lock()  # held by whichever explorer is measuring


def gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


@cache
def _between_cells() -> threading.Event:
    """Set while no cell and no widget's callback is running. A script has neither."""
    between = threading.Event()
    if shell := get_ipython():
        shell.events.register("pre_execute", between.clear)
        shell.events.register("post_execute", between.set)
    else:
        between.set()
    return between


def _watch_other_threads() -> Callable[[], bool]:
    """Gives a test of whether they have been busy for much of the time since this call.

    A busy thread keeps this one from queueing a launch, and the GPU would time that wait too.
    """
    wall, others = time.perf_counter(), time.process_time() - time.thread_time()
    return lambda: (
        time.process_time() - time.thread_time() - others > (time.perf_counter() - wall) / 2
    )


def _random_state_kept(device: torch.device) -> AbstractContextManager[None]:
    """Measuring sets PyTorch's seed, which the reader's next cell must not notice."""
    kept: AbstractContextManager[None]
    kept = torch.random.fork_rng(devices=[device.index] if device.type == "cuda" else [])
    return kept


class Stopwatch:
    """`on_change` is called from its thread, after each setting and when it stops."""

    def __init__(self, sweep: Sweep, device: torch.device, on_change: Callable[[], None]) -> None:
        self.times: dict[Address, Record | str] = {}  # a string says why it could not be run
        self.done = 0  # of the settings that were asked for since it last stood still
        self._sweep, self._device, self._on_change = sweep, device, on_change
        self._queue: dict[Address, Setting] = {}
        self._copies: dict[str, Record] = {}  # by case
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._between_cells = _between_cells()

    @property
    def waiting(self) -> list[Address]:
        with self._lock:
            return list(self._queue)

    def ask(self, settings: Iterable[Setting]) -> None:
        """Time these next, in this order, but for those that have their time."""
        wanted = {self._sweep.address(setting): setting for setting in settings}
        with self._lock:
            self._queue = {a: s for a, s in (wanted | self._queue).items() if a not in self.times}
            if self._queue and self._idle.is_set():
                self.done = 0
                self._idle.clear()
                threading.Thread(target=self._work, daemon=True).start()

    def stop(self) -> None:
        """A compile or a measurement that is under way runs to its end, but none follows."""
        with self._lock:
            self._queue.clear()

    def wait(self, timeout: float | None = None) -> bool:
        self._between_cells.set()  # a cell that only waits is in nobody's way
        return self._idle.wait(timeout)

    def runs(self) -> dict[str, list[Record]]:
        """All that was measured, by case: its plain copy, and then each setting."""
        runs: dict[str, list[Record]] = {}
        for record in list(self.times.values()):
            if isinstance(record, Record):
                runs.setdefault(record.case, [self._copies[record.case]]).append(record)
        return runs

    def _work(self) -> None:
        while first := self._first():
            address, setting = first
            try:
                outcome = self._measure(address, setting)
            except Exception as error:
                outcome = describe(error)
            if outcome:
                with self._lock:
                    self.times[address] = outcome
                    self._queue.pop(address, None)
                    self.done += 1
                self._on_change()

    def _first(self) -> tuple[Address, Setting] | None:
        with self._lock:
            if not self._queue:
                self._idle.set()
            return next(iter(self._queue.items()), None)

    def _measure(self, address: Address, setting: Setting) -> Record | str | None:
        """None if it was stopped, or another setting went ahead of it."""
        case: Case | None = None
        while self.waiting[:1] == [address]:
            self._between_cells.wait()
            disturbed = _watch_other_threads()
            time.sleep(_PAUSE)
            if disturbed() or not self._between_cells.is_set() or self.waiting[:1] != [address]:
                continue
            # An access out of bounds would end this process's use of the GPU, so that comes first.
            if not case and (fault := attempt(self._sweep, setting).fault):
                return fault
            with one_at_a_time, _random_state_kept(self._device):
                case = case or self._compiled(setting)
                disturbed = _watch_other_threads()
                copy, record = bench.measure(case)
                if record.status != "ok" or not disturbed():
                    self._copies.setdefault(case.name, copy)
                    error = record.error if self._sweep.reference else None
                    return dataclasses.replace(record, config=dict(address.config), error=error)
        return None

    def _compiled(self, setting: Setting) -> Case:
        """A setting's case, after one launch on this GPU."""
        sweep = self._sweep
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has a current device of its own
        arguments = sweep.arguments(self._device, setting)
        places = {x.device.type for x in arguments if isinstance(x, torch.Tensor)}
        if places and self._device.type not in places:  # or it might be the simulator that is timed
            raise ValueError(
                "inputs(device) gave no tensor on the GPU; make them with device=device"
            )
        result = sweep.launcher(*arguments, **sweep.options(setting))
        size = sweep.size(**sweep.problem(setting)) if sweep.size else size_of(arguments, result)
        return sweep.case([setting], size)
