"""Times a sweep's settings on the GPU, in a thread of its own, so that the page stays alive."""

import dataclasses
import math
import re
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from labkit import bench, sim
from labkit.bench import Case, Record
from labkit.bench.sweep import Address, Setting, Sweep, address_of
from labkit.sim.cards import CARDS, MODELS
from labkit.ui import cells
from labkit.ui.definitions import Definitions
from labkit.ui.simulated import Simulated, simulate
from labkit.ui.text import describe

_PAUSE = 0.05  # seconds for which the notebook must be idle before a measurement starts


def gpu() -> torch.device | None:
    """The real GPU that this thread would use, if there is one."""
    if sim.current() or not torch.cuda.is_available():
        return None
    return torch.device("cuda", torch.cuda.current_device())


def model_of(name: str) -> str | None:
    """The card that a driver's name for a GPU stands for: "H100" for "NVIDIA H100 80GB HBM3"."""
    return next((card.model for card in MODELS if re.search(rf"\b{card.model}\b", name)), None)


def card_for(device: torch.device | None) -> str:
    """The card to simulate: that GPU, or one of its architecture, or else the H100."""
    if not device or device.type != "cuda":
        return "H100"
    major, minor = torch.cuda.get_device_capability(device)
    alike = CARDS.get(10 * major + minor, CARDS[90])
    return model_of(torch.cuda.get_device_name(device)) or alike.model


def _watch_other_threads() -> Callable[[], bool]:
    """Gives a test of whether other threads have been busy for much of the time since now.

    A busy thread keeps this one from queueing a launch, and the GPU would time that wait too.
    """
    wall, others = time.perf_counter(), time.process_time() - time.thread_time()
    return lambda: (
        time.process_time() - time.thread_time() - others > (time.perf_counter() - wall) / 2
    )


class Stopwatch:
    """A queue of settings to time. Its thread calls `on_change` after each."""

    def __init__(self, sweep: Sweep, device: torch.device, on_change: Callable[[], None]) -> None:
        self.times: dict[Address, Record | str] = {}  # a string says why it could not be run
        self.done = 0  # of the settings that were asked for since it last stood still
        self._sweep, self._device, self._on_change = sweep, device, on_change
        self._card, self._definitions = card_for(device), Definitions(*sweep.functions)
        self._queue: dict[Address, Setting] = {}
        self._copies: dict[str, Record] = {}  # by case
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()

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
        """Empty the queue. A compile or a measurement that is under way runs to its end."""
        with self._lock:
            self._queue.clear()

    def wait(self, timeout: float | None = None) -> bool:
        with cells.paused():
            return self._idle.wait(timeout)

    def runs(self) -> list[list[Record]]:
        """All that was measured, as a run for each case: its plain copy, and then each setting."""
        records = [record for record in list(self.times.values()) if isinstance(record, Record)]
        copies = list(self._copies.values())
        runs = ([copy, *(r for r in records if r.case == copy.case)] for copy in copies)
        return [run for run in runs if len(run) > 1]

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
        """Gives None if the setting was stopped, or if another went ahead of it."""
        # An access out of bounds would end this process's use of the GPU, so this comes first.
        if (run := simulate(self._sweep, setting, arch=self._card)).fault:
            return run.fault
        case: Case | None = None
        while self.waiting[:1] == [address]:
            disturbed = _watch_other_threads()
            time.sleep(_PAUSE)
            if disturbed() or not cells.none_running() or self.waiting[:1] != [address]:
                continue
            if self._definitions.have_changed():
                self.stop()  # the kernel is no longer the one that was checked, or timed so far
                self._on_change()
                break
            # Measuring sets PyTorch's seed, which the reader's next cell must not notice.
            gpus = [self._device.index] if self._device.type == "cuda" else []
            with sim.no_other_fake_gpu(), torch.random.fork_rng(devices=gpus):
                case = case or self._compiled(run)
                disturbed = _watch_other_threads()
                copy, record, *peers = bench.measure(case)
                if record.status != "ok" or not disturbed():
                    self._copies.setdefault(case.name, copy)
                    self.times.update({address_of(peer): peer for peer in peers})
                    error = record.error if self._sweep.reference else None
                    return dataclasses.replace(record, config=dict(address.config), error=error)
        return None

    def _compiled(self, run: Simulated) -> Case:
        """The case of a setting that has been simulated, after one launch on this GPU."""
        sweep, setting = self._sweep, run.setting
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has a current device of its own
        arguments = sweep.arguments(self._device, setting)
        places = {x.device.type for x in arguments if isinstance(x, torch.Tensor)}
        if places and self._device.type not in places:  # or it might be the simulator that is timed
            raise ValueError(
                "inputs(device) gave no tensor on the GPU; make them with device=device"
            )
        result = sweep.launch(arguments, setting)
        case = sweep.case(setting, sweep.size_at(setting, arguments, result))
        if sweep.tolerance is None:
            return dataclasses.replace(case, tolerance=_scaled_up(run.error, arguments, result))
        return case


def _scaled_up(error: float, arguments: Any, result: Any) -> float:
    """The tolerance at the real size, for a setting whose small result was right with this `error`.

    `labkit.compare` runs the reference several times in the simulator, which the real size forbids.
    So the GPU gets room for the rounding that was accepted there, and for its own longer sums.
    """
    floats = [x for x in sim.tensors_in([result]) if x.is_floating_point() or x.is_complex()]
    if not floats:
        return 0.0
    longest = max((tensor.numel() for tensor in sim.tensors_in(arguments)), default=1)
    terms = longest / max(min(part.numel() for part in floats), 1)
    spacing = max(torch.finfo(part.dtype).eps for part in floats)
    return max(8 * error, 4 * spacing, 1e-5) + torch.finfo(torch.float32).eps * math.sqrt(terms)
