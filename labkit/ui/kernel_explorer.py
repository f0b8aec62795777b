"""One explorer for any kernel: move a control, and see the time, what limits it, and a picture."""

import numbers
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import ipywidgets as widgets
from traitlets import validate

from labkit import sim
from labkit._tables import counted
from labkit.bench import Record
from labkit.bench.labbook.entries import DEFAULT_BOOK
from labkit.bench.sweep import Setting, Sweep, size_of
from labkit.sim.cards import MODELS, card_of
from labkit.sim.profile import Profile
from labkit.ui import ranking, reason, stopwatch
from labkit.ui.definitions import Definitions
from labkit.ui.estimator import Options
from labkit.ui.explorer import WORKING, Explorer, as_text, menu, row, slider, small_print
from labkit.ui.footprint import touched
from labkit.ui.limits import explanation
from labkit.ui.picture import NARROW, Picture, Sheet
from labkit.ui.simulated import Simulated, simulate
from labkit.ui.text import describe
from labkit.ui.timing import Known, Timing

Draw = Callable[[Simulated, Mapping[str, Any]], Picture]  # it gets the values of all the controls

RANKING = "all settings, ranked"  # the last entry of the menu of pictures
_REDEFINED = "Your code has been redefined since this was drawn. Move a control to start afresh."
_LEFT, _RIGHT = "0 1 390px", "1 1 480px"  # the columns, as CSS flex


def start_of(sweep: Sweep, start: Setting) -> Setting:
    """A whole setting, with the first value of each control that `start` leaves out."""
    for name, value in start.items():
        if value not in sweep.choices.get(name, ()):
            raise ValueError(f"start has {name}={value!r}, which is not among the choices")
    return {
        name: values[values.index(start[name]) if name in start else 0]
        for name, values in sweep.choices.items()
    }


def footprints(*tensors: str, title: Callable[[Simulated], str] | None = None) -> dict[str, Draw]:
    """Pictures of who touched these tensors, or all of them."""

    def draw(by: Any, run: Simulated, _: Mapping[str, Any]) -> Picture:
        heading = title(run) if title else None
        used = dict.fromkeys(a.argument for a in run.launch.accesses if not a.buffer.on_chip)
        return touched(run.launch, *(tensors or used), by=by, title=heading, width=NARROW)

    return {f"by {by}": partial(draw, by) for by in ("program", "warp", "thread")}


class _View(NamedTuple):
    """All that the simulator and the compiler have to say about one state of the controls."""

    setting: Setting
    options: Options
    picture: Picture | None = None
    profile: Profile | None = None
    summary: str = ""
    warnings: str = ""  # as HTML
    size: tuple[str, int] = ("", 0)  # of the drawn input
    error: str | None = None

    @property
    def labels(self) -> dict[str, str]:
        return {name: str(value) for name, value in {**self.setting, **self.options}.items()}


class KernelExplorer(Explorer):
    """The time, the limits, the counts and a picture for each setting of a sweep.

    `controls` has the sweep's choices, then any that are given here, `picture` and `arch`.
    `simulator` names those controls that are options of `labkit.sim.run`. The curve is over the
    control `axis`, or else over the one that moved last. `note` is a sentence to go under it.
    """

    def __init__(
        self,
        sweep: Sweep,
        start: Setting,
        pictures: Mapping[str, Draw] | None = None,
        *,
        simulator: Iterable[str] = (),
        axis: str | None = None,
        note: str = "",
        book: str | os.PathLike[str] = DEFAULT_BOOK,
        **others: widgets.Widget,
    ) -> None:
        self.reason = ""
        self._sweep, self._pictures, self._note = sweep, pictures or footprints(), note
        self._simulator = [*simulator, "arch"]
        self._axis = axis or next(iter(sweep.choices))
        self._definitions = Definitions(*sweep.functions)
        self._views = lru_cache(1024)(self._make_view)
        self._runs = lru_cache(16)(self._simulate)
        self._compared: list[_View] = []  # the last two settings that were right, and had counts
        self._drawing = threading.RLock()
        device = stopwatch.gpu()
        self._timing = Timing(sweep, device, book, self._refresh)
        self._curve, self._limits, self._changed, self._counts = (widgets.HTML() for _ in range(4))
        self._remarks, self._caption, self._error, self._pending = (
            widgets.HTML() for _ in range(4)
        )

        first = start_of(sweep, start)
        controls = {name: _control(name, sweep.choices[name], first[name]) for name in first}
        for name, control in controls.items():  # these run before the redraw that follows
            control.observe(lambda _, name=name: setattr(self, "_axis", axis or name), "value")
        controls |= others | {"picture": menu("picture", [*self._pictures, RANKING])}
        recorded = self._timing.times.record(first)  # the estimate opens on the same card
        card = (recorded and stopwatch.model_of(recorded.card)) or stopwatch.card_for(device)
        arch = menu("compile for", [each.model for each in MODELS], card, kind=_CardMenu)
        super().__init__(lambda **_: _blank(), **controls, arch=arch)
        self.redraw()

    def _under_the_controls(self) -> Sequence[widgets.Widget]:
        self._left = widgets.VBox([self._curve, self._limits, self._changed, self._counts])
        self._right = widgets.VBox([self._error, self._image, self._caption, self._remarks])
        self._left.layout.flex, self._right.layout.flex = _LEFT, _RIGHT
        body = row(self._left, self._right).add_class("labkit-body")
        return row(*self._timing.times.buttons, self._status, self._pending), body

    @property
    def time(self) -> Record | None:
        """The measurement of the setting on show, if it has one."""
        return self._known(self._view).record

    @property
    def estimate(self) -> sim.Estimate | None:
        """The estimate for the setting on show at its real size, once there is one."""
        return self._known(self._view).estimate

    @property
    def ranking(self) -> list[ranking.Row]:
        """Every setting of the problem on show, fastest first, as far as the times are known."""
        return self._timing.ranking(self._view.setting, self._view.options)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the times and estimates that are due. False if `timeout` came first."""
        return self._timing.wait(timeout)

    def redraw(self) -> None:
        if self._held:
            return
        self._status.value = f"<i>{WORKING}</i>"
        if self._definitions.have_changed():
            self._definitions, self._compared = Definitions(*self._sweep.functions), []
            self._views.cache_clear()
            self._runs.cache_clear()
            self._timing.start_again()
        view = self._empty_view()._replace(error="Interrupted.")
        try:
            view = self._views(tuple(control.index for control in self.controls.values()))
        finally:
            self._show(view)

    def _empty_view(self) -> _View:
        values = self._values()
        setting = {name: values[name] for name in self._sweep.choices}
        return _View(setting, {name: values[name] for name in self._simulator})

    def _simulate(self, indices: tuple[int, ...]) -> Simulated:
        view = self._empty_view()
        run = simulate(self._sweep, view.setting, **view.options)
        self._timing.estimator.checked(run, view.options)
        return run

    def _make_view(self, indices: tuple[int, ...]) -> _View:
        """The view for the controls as they stand. Their `indices` only serve as its cache key."""
        names = [*self._sweep.choices, *self._simulator]
        run = self._runs(tuple(self.controls[name].index for name in names))
        view = self._empty_view()._replace(error=self._error_of(run))
        if not run.launches:
            return view
        try:
            view = _with_counts(view._replace(size=size_of(run.arguments, run.result)), run)
            values = self._values()
            draw = self._pictures.get(values["picture"])
            return view._replace(picture=draw(run, values) if draw else None)
        except Exception as error:
            return view._replace(error=view.error or describe(error))

    def _error_of(self, run: Simulated) -> str | None:
        """A chapter may know plainer words for its own kernel's fault."""
        return run.fault or run.skipped

    def _show(self, view: _View) -> None:
        with self._drawing:
            self._view, self.error = view, view.error
            self.picture = view.picture or self.picture
            self._error.value = as_text(view.error or "", error=True, small=True)
            if view.profile and not view.error:  # another picture of a setting is no change
                is_new = not self._compared or self._compared[-1].labels != view.labels
                self._compared = [*self._compared[-1:], view] if is_new else self._compared
            earlier = [(each.setting, each.options) for each in self._compared]
            self._timing.ask((view.setting, view.options), earlier, self._axis, self._ranks)
            self._status.value = ""
            self._refresh()
            self._mark_as_drawn()

    @property
    def _ranks(self) -> bool:
        return bool(self.controls["picture"].value == RANKING)

    def _known(self, view: _View) -> Known:
        return self._timing.known(view.setting, view.options)

    def _refresh(self) -> None:
        """Show all that depends on a measurement or an estimate, which come from other threads."""
        with self._drawing:
            view, timing = self._view, self._timing
            timing.times.show_progress()
            left = len({str(job) for job in timing.estimator.waiting})
            pending = f"{counted(left, 'setting')} still to estimate."
            self._pending.value = small_print(pending) if left else ""
            if self._definitions.have_changed():
                self._status.value = f"<b>{_REDEFINED}</b>"
            note = small_print(self._note) if self._note else ""
            self._curve.value = timing.curve_html(view.setting, view.options, self._axis) + note
            self._limits.value = timing.limits_html(view.setting, view.options)
            changes = self._changes()
            self.reason = "\n".join(filter(None, [view.summary, changes]))
            self._changed.value = as_text(changes, small=True)
            self._counts.value = as_text(view.summary, small=True)
            self._image.value = view.picture.as_html() if view.picture else ""
            if self._ranks:
                names = [*self._sweep.options(view.setting)]
                self._image.value = ranking.as_html(self.ranking, names, view.setting)
            self._caption.value = _caption(view, self._known(view))
            self._remarks.value = view.warnings + _advice(view, self._known(view))
            self._update_stills()

    def _changes(self) -> str:
        if len(self._compared) < 2 or self._view.error or not self._view.profile:
            return ""
        before, after = self._compared
        assert before.profile and after.profile
        old, new = before.labels, after.labels
        moved = [
            f"{self.controls[name].description} {old[name]} → {new[name]}"
            for name in new
            if old[name] != new[name]
        ]
        lines = [*reason.count_changes(before.profile, after.profile)] or ["the same traffic"]
        was, now = self._known(before), self._known(after)
        if was.estimate and now.estimate:
            lines[:0] = reason.estimate_changes(was.estimate, now.estimate)
        if was.measured_us and now.measured_us and was.record is not now.record:
            lines.insert(0, reason.measured_change(was.measured_us, now.measured_us))
        return "\n- ".join([f"With {', '.join(moved)}:", *lines])

    def still(self) -> tuple[str, Picture | None]:
        setting = ", ".join(f"{c.description} = {c.value}" for c in self.controls.values())
        columns = "".join(
            f'<div style="flex: {box.layout.flex}; min-width: 0">'
            f"{''.join(part.value for part in box.children)}</div>"
            for box in (self._left, self._right)
        )
        page = f'<div style="display: flex; flex-wrap: wrap; gap: 8px">{columns}</div>'
        return small_print(setting) + page, self._view.picture


def _with_counts(view: _View, run: Simulated) -> _View:
    view = view._replace(warnings="".join(small_print(f"Warning: {w}") for w in run.warnings))
    try:
        profile = run.profile
    except sim.KernelError as error:
        return view._replace(summary=f"No counts: {error}")
    several = f"The largest of {run.launches} launches:\n" if run.launches > 1 else ""
    return view._replace(profile=profile, summary=several + reason.summary(profile))


def _caption(view: _View, known: Known) -> str:
    shapes, drawn_bytes = view.size
    what = "The picture and the counts are" if view.picture else "The counts are"
    verb = "timed" if known.record else "estimated"
    smaller = f"a smaller input than was {verb}: " if drawn_bytes < known.bytes else ""
    return small_print(f"{what} for {smaller}{shapes}.") if view.picture or view.profile else ""


def _advice(view: _View, known: Known) -> str:
    """The cure for the binding limit, and under a fold the remarks at the real size."""
    if not (estimate := known.estimate):
        return ""
    advice = small_print(f"If the limit is {estimate.limited_by}: {explanation(estimate)[1]}")
    if known.record:  # or else it stands under the curve
        advice += small_print(estimate.accuracy)
    slowest = max(estimate.launches, key=lambda launch: launch.microseconds or 0)
    assert slowest.profile
    if remarks := [small_print(str(each)) for each in slowest.profile.remarks]:
        heading = f"<summary>{counted(len(remarks), 'remark')} on this setting</summary>"
        advice += f'<details style="font-size: 12px">{heading}{"".join(remarks)}</details>'
    return advice


def _control(name: str, values: Any, value: Any) -> widgets.Widget:
    ordered = all(isinstance(each, numbers.Real) and not isinstance(each, bool) for each in values)
    control = (slider if ordered else menu)(name, [(str(v), v) for v in values], values[0])
    control.index = values.index(value)
    return control


class _CardMenu(widgets.Dropdown):
    """Code may set its value to any name of a card, such as "rtx-4090" or "sm_80"."""

    @validate("value")
    def _validate_value(self, proposal: Any) -> str | None:
        return proposal.value and card_of(proposal.value).model


@lru_cache(1)
def _blank() -> Picture:
    return Sheet("Nothing has been drawn yet", 0.1, width=NARROW).finish()
