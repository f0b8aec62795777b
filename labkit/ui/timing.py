"""The part of an explorer that says how long a setting takes, and what holds it back."""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from labkit import sim
from labkit.bench import Record
from labkit.bench.report import microseconds
from labkit.bench.sweep import Setting, Sweep
from labkit.ui.curve import Point, curve
from labkit.ui.estimator import Estimated, Estimator, Job, Options
from labkit.ui.explorer import small_print
from labkit.ui.limits import explanation, in_a_column
from labkit.ui.ranking import Row, ranked
from labkit.ui.stopwatch import model_of
from labkit.ui.times import MeasuredTimes, Times


class Known(NamedTuple):
    """What is known so far of one setting. One that fails has no time of either kind."""

    record: Record | None
    estimated: Estimated | None  # None while that is still to come

    @property
    def estimate(self) -> sim.Estimate | None:
        return self.estimated.estimate if self.estimated else None

    @property
    def measured_us(self) -> float | None:
        return self.record.median_us if self.record else None

    @property
    def estimated_us(self) -> float | None:
        return self.estimate.microseconds if self.estimate else None

    @property
    def title(self) -> str:
        return self.estimated.title if self.estimated else ""

    @property
    def bytes(self) -> int:
        """The size of its problem, as that was measured or estimated."""
        return self.record.bytes if self.record else self.estimated.bytes if self.estimated else 0

    @property
    def absent(self) -> str:
        """Why it has no estimate, in a word or two."""
        if not self.estimated:
            return "…"
        return "" if self.estimate else "fails" if self.estimated.fails else "no estimate"


class Timing:
    """Joins a sweep's measurements with its estimates. Both may come later than they were asked
    for, and `on_change` is called as they do, from any thread."""

    def __init__(
        self,
        sweep: Sweep,
        device: torch.device | None,
        book: str | os.PathLike[str],
        on_change: Callable[[], None],
    ) -> None:
        self._sweep, self._on_change = sweep, on_change
        self.times = MeasuredTimes(sweep, device, book, on_change) if device else Times(sweep)
        self.estimator = Estimator(sweep, on_change, lambda: self.times.is_busy)

    def start_again(self) -> None:
        """Forget every time, since the kernel has been redefined."""
        self.times.start_again()
        self.estimator = Estimator(self._sweep, self._on_change, self.estimator.must_wait)

    def ask(self, shown: Job, earlier: Sequence[Job], axis: str, ranks: bool) -> None:
        """Get the times of the setting on show, then of its curve and, if it `ranks`, its rivals.

        The `earlier` settings are estimated too, so that it can be said what changed.
        """
        setting, options = shown
        line = self._line(setting, axis)
        here = [str(each[axis]) for each in line].index(str(setting[axis]))
        others = [line[i] for i in sorted(range(len(line)), key=lambda i: abs(i - here))]
        others += self._sweep.rivals(setting) if ranks else []
        self.estimator.ask([shown, *earlier, *((each, options) for each in others)])
        self.times.ask([setting, *line])

    def wait(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        return self.times.wait(timeout) and self.estimator.wait(deadline)

    def known(self, setting: Setting, options: Options) -> Known:
        if self.times.is_wrong(setting):
            return Known(None, Estimated(fails=True))
        estimated = self.estimator.found(setting, options)
        return Known(
            None if estimated and estimated.fails else self.times.record(setting), estimated
        )

    def ranking(self, setting: Setting, options: Options) -> list[Row]:
        def row(rival: Setting) -> Row:
            known = self.known(rival, options)
            limit = known.estimate.limited_by if known.estimate else None
            return Row(rival, known.measured_us, known.estimated_us, limit, known.absent)

        return ranked(map(row, self._sweep.rivals(setting)))

    def curve_html(self, setting: Setting, options: Options, axis: str) -> str:
        """The curve over the control `axis`, the setting's time, and where the figures are from."""
        line, mine = self._line(setting, axis), self.known(setting, options)
        every = [self.known(each, options) for each in line]
        record = mine.record or next((known.record for known in every if known.record), None)
        estimate = mine.estimate or next((k.estimate for k in every if k.estimate), None)
        parts = [small_print(self._verdict(setting, mine, options["arch"]), bold=True)]
        if record:
            others = "" if mine.record else "Another point: "
            parts.append(small_print(others + self.times.origin(record)))
        elif estimate:
            size = f"Not measured; for {mine.title}. " if mine.estimate else ""
            parts.append(small_print(size + estimate.accuracy))
        if record or estimate:
            labels = [str(each[axis]) for each in line]
            points = tuple(map(self._point, labels, every))
            cards = model_of(record.card) or "GPU" if record else "", options["arch"]
            chosen = labels.index(str(setting[axis]))
            parts.insert(0, curve(axis, points, chosen, cards).as_html())
        return "".join(parts)

    def limits_html(self, setting: Setting, options: Options) -> str:
        """The bars of the setting's limits, and the cause of the binding one."""
        known = self.known(setting, options)
        if known.estimate:
            return in_a_column(known.estimate).as_html() + small_print(
                explanation(known.estimate)[0]
            )
        if known.estimated and not known.estimated.fails:
            return small_print(known.estimated.why_not)
        return ""

    def _line(self, setting: Setting, axis: str) -> list[Setting]:
        return [{**setting, axis: value} for value in self._sweep.choices[axis]]

    def _verdict(self, setting: Setting, known: Known, card: str) -> str:
        if known.absent == "fails" and not self.times.is_wrong(setting):
            return "No time: this setting fails."
        estimate = "" if known.estimated else "Estimating…"
        if known.estimated_us:
            whose = (
                "" if known.record and model_of(known.record.card) == card else f" for the {card}"
            )
            estimate = f"Estimate{whose}: {microseconds(known.estimated_us)} µs."
        verdict = f"{self.times.verdict(setting)} {estimate}".strip()
        return verdict or "No time: there is no GPU here, and no recording of this setting."

    def _point(self, label: str, known: Known) -> Point:
        us, name = self.times.yardstick(known.record) if known.record else (None, "")
        size, absent = known.bytes, known.absent
        return Point(label, known.measured_us, us, known.estimated_us, size, absent, name)
