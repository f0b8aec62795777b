"""The part of an explorer that shows times: the shipped recordings, or this GPU's own."""

import os
import threading
from collections.abc import Callable, Mapping

import ipywidgets as widgets
import torch

from labkit import bench
from labkit.bench import Record, report
from labkit.bench.sweep import Address, Setting, Sweep, address_of
from labkit.ui.curve import Point, curve
from labkit.ui.explorer import small_print
from labkit.ui.forms import MeasureBar, SaveForm
from labkit.ui.stopwatch import Stopwatch


class Times:
    """A curve and a line of text, for the shipped recordings of a sweep."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.widget = widgets.HTML()
        self.buttons: list[widgets.Widget] = []
        self.record: Record | None = None  # of the setting on show, if it has a time
        self.timed_bytes = 0  # of the problem on show, if any point of the curve has a time
        recorded = bench.recordings(sweep.chapter)
        self._times: Mapping[Address, Record | str] = {address_of(r): r for r in recorded}

    def show(self, setting: Setting, control: str, fails: bool) -> None:
        """Draw the curve over `control` that passes through `setting`."""
        values = self.sweep.choices[control]
        labels = [str(value) for value in values]
        chosen = labels.index(str(setting[control]))
        found = [self._times.get(self.sweep.address({**setting, control: v})) for v in values]
        timed = [r if isinstance(r, Record) and r.median_us else None for r in found]
        if fails:
            timed[chosen] = None
        self.record = timed[chosen]
        sample = self.record or next(filter(None, timed), None)
        self.timed_bytes = sample.bytes if sample else 0
        verdict = self._verdict(setting, found[chosen], fails)
        if not sample:
            self.widget.value = small_print(verdict, bold=True)
            return
        points = [
            Point(label, r.median_us if r else None, r.copy_us if r else None)
            for label, r in zip(labels, timed, strict=True)
        ]
        origin = ("" if self.record else "The other points: ") + self._origin(sample)
        image = curve(control, tuple(points), chosen).as_html()
        self.widget.value = image + small_print(verdict, bold=True) + small_print(origin)

    def wait(self, timeout: float | None) -> bool:
        return True

    def _verdict(self, setting: Setting, found: Record | str | None, fails: bool) -> str:
        if fails:
            return "No time: this setting fails."
        if found is None:
            return self._unmeasured(setting)
        if isinstance(found, str):
            return f"No time. {found}"
        if not found.median_us:
            return f"No time ({found.status} on the GPU): {found.reason}"
        ratio = f", {found.ratio:.2f}× a plain copy of the same bytes" if found.ratio else ""
        return f"{report.microseconds(found.median_us)} µs{ratio}"

    def _unmeasured(self, setting: Setting) -> str:
        return "No time: there is no GPU here, and no recording of this setting."

    def _origin(self, record: Record) -> str:
        return f"Recorded on {record.card}, Triton {record.versions['triton']}: {record.title}."


class MeasuredTimes(Times):
    """Times each setting that is shown, and then the rest of its curve, in the background."""

    def __init__(
        self,
        sweep: Sweep,
        device: torch.device,
        book: str | os.PathLike[str],
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(sweep)
        self.stopwatch = Stopwatch(sweep, device, self._refresh)
        self._times, self._on_change = self.stopwatch.times, on_change
        self._shown: tuple[Setting, str, bool] | None = None
        self._drawing = threading.Lock()
        settings = sweep.settings()
        label = f"Time all {len(settings):,}"
        self.bar = MeasureBar(label, lambda: self._ask(settings), self._stop)
        self.form = SaveForm(book)
        self.buttons = [self.bar.widget, self.form.widget]

    def show(self, setting: Setting, control: str, fails: bool) -> None:
        self._shown = setting, control, fails
        self._ask([setting, *({**setting, control: v} for v in self.sweep.choices[control])])

    def wait(self, timeout: float | None) -> bool:
        return self.stopwatch.wait(timeout)

    def _ask(self, settings: list[Setting]) -> None:
        self.stopwatch.ask(settings)
        self._refresh()

    def _stop(self) -> None:
        self.stopwatch.stop()
        self._refresh()

    def _refresh(self) -> None:
        with self._drawing:
            self.bar.show(self.stopwatch.done, len(self.stopwatch.waiting))
            self.form.show(run for run in self.stopwatch.runs() if run not in self.form.saved)
            if self._shown:
                super().show(*self._shown)
            self._on_change()

    def _unmeasured(self, setting: Setting) -> str:
        if self.sweep.address(setting) in self.stopwatch.waiting:
            return "Measuring… (it waits while a cell runs)"
        return "No time: stopped before this setting was measured."

    def _origin(self, record: Record) -> str:
        checked = "" if self.sweep.reference else " With no reference, it is not checked."
        return f"Measured here, on {record.card}: {record.title}.{checked}"
