"""An explorer's measurements: the shipped recordings, or this GPU's own."""

import os
from collections.abc import Callable, Mapping, Sequence

import ipywidgets as widgets
import torch

from labkit import bench
from labkit.bench import Record, report
from labkit.bench.sweep import PEER, Address, Setting, Sweep, address_of
from labkit.ui.forms import MeasureBar, SaveForm
from labkit.ui.stopwatch import Stopwatch

_UNDER_THE_COPY = 0.9  # a kernel that moves all its bytes is never much faster than a copy


class Times:
    """The shipped recordings of a sweep. A reader's own sweep has none."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.buttons: list[widgets.Widget] = []
        recorded = bench.recordings(sweep.chapter)
        self._times: Mapping[Address, Record | str] = {address_of(r): r for r in recorded}

    def record(self, setting: Setting) -> Record | None:
        """The measurement of a setting, if that has a time."""
        found = self._times.get(self.sweep.address(setting))
        return found if isinstance(found, Record) and found.median_us else None

    def yardstick(self, record: Record) -> tuple[float | None, str]:
        """The time to hold a measurement against, and its name: the peer's, or else the copy's."""
        peer = self._times.get(Address(record.case, PEER, frozenset()))
        if isinstance(peer, Record):
            return peer.median_us, PEER
        return record.copy_us, "copy ceiling"

    def is_wrong(self, setting: Setting) -> bool:
        """Whether the GPU gave a wrong result, as it may at a size that was not simulated."""
        found = self._times.get(self.sweep.address(setting))
        return isinstance(found, Record) and found.status == "wrong"

    def verdict(self, setting: Setting) -> str:
        """A setting's time in words, or why it has none. It is empty if nothing was to be had."""
        found = self._times.get(self.sweep.address(setting))
        if found is None:
            return self._unmeasured(setting)
        if isinstance(found, str):
            return f"No time. {found}"
        if not found.median_us:
            return f"No time ({found.status} on the GPU): {found.reason}"
        time, (against, name) = report.microseconds(found.median_us), self.yardstick(found)
        if name == PEER and against:
            return f"{time} µs, {found.median_us / against:.2f}× {PEER}'s time."
        ratio = f", {found.ratio:.2f}× a plain copy" if found.ratio else ""
        if found.ratio and found.ratio < _UNDER_THE_COPY:
            ratio += (
                ". Not all of its bytes go to or from memory: the L1 or L2 cache serves those "
                "that are read again, or some are never read"
            )
        return f"{time} µs{ratio}."

    def origin(self, record: Record) -> str:
        return f"Recorded on {record.card}, Triton {record.versions['triton']}: {record.title}."

    @property
    def is_busy(self) -> bool:
        return False

    def ask(self, settings: Sequence[Setting]) -> None:
        """Time these next, if there is a GPU to do so."""

    def start_again(self) -> None:
        """Forget what was measured here, since the kernel has been redefined."""

    def show_progress(self) -> None:
        """Bring the buttons up to date."""

    def wait(self, timeout: float | None) -> bool:
        return True

    def _unmeasured(self, setting: Setting) -> str:
        return ""


class MeasuredTimes(Times):
    """Times settings in the background, and has the buttons to time them all and to save them."""

    def __init__(
        self,
        sweep: Sweep,
        device: torch.device,
        book: str | os.PathLike[str],
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(sweep)
        self._device, self._on_change = device, on_change
        self._stopwatches: list[Stopwatch] = []  # the times of an earlier kernel can still be saved
        self.start_again()
        settings = sweep.settings()
        self.bar = MeasureBar(f"Time all {len(settings):,}", lambda: self.ask(settings), self._stop)
        self.form = SaveForm(book)
        self.buttons = [self.bar.widget, self.form.widget]

    def origin(self, record: Record) -> str:
        checked = "" if self.sweep.reference else " With no reference, it is not checked."
        return f"Measured here, on {record.card}: {record.title}.{checked}"

    @property
    def is_busy(self) -> bool:
        return bool(self.stopwatch.waiting)

    def ask(self, settings: Sequence[Setting]) -> None:
        self.stopwatch.ask(settings)
        self._on_change()

    def start_again(self) -> None:
        self.stopwatch = Stopwatch(self.sweep, self._device, self._on_change)
        self._times = self.stopwatch.times
        self._stopwatches.append(self.stopwatch)

    def show_progress(self) -> None:
        self.bar.show(self.stopwatch.done, len(self.stopwatch.waiting))
        runs = (run for stopwatch in self._stopwatches for run in stopwatch.runs())
        self.form.show(run for run in runs if run not in self.form.saved)

    def wait(self, timeout: float | None) -> bool:
        return self.stopwatch.wait(timeout)

    def _stop(self) -> None:
        self.stopwatch.stop()
        self._on_change()

    def _unmeasured(self, setting: Setting) -> str:
        if self.sweep.address(setting) in self.stopwatch.waiting:
            return "Measuring… (it waits while a cell runs)"
        return "No time: stopped before this setting was measured."
