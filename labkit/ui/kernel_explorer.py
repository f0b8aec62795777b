"""One explorer for any kernel: move a control, and see the time, the reason and the picture."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import ipywidgets as widgets
import torch

from labkit._tables import counted
from labkit.bench import Record
from labkit.bench.cases import Result
from labkit.bench.labbook.entries import DEFAULT_BOOK
from labkit.bench.sweep import Setting, Sweep, size_of
from labkit.sim import KernelError
from labkit.sim.cards import CARDS
from labkit.sim.profile import Profile
from labkit.ui import reason, stopwatch
from labkit.ui.explorer import WORKING, Explorer, as_text, menu, row, slider, small_print
from labkit.ui.footprint import touched
from labkit.ui.picture import NARROW, Picture, Sheet
from labkit.ui.simulated import Simulated, simulate
from labkit.ui.text import describe
from labkit.ui.times import MeasuredTimes, Times

Draw = Callable[[Simulated, Mapping[str, Any]], Picture]  # it gets the values of all the controls

_OWN_CONTROLS = ("picture", "arch")
_LEFT, _RIGHT = "0 0 370px", "1 1 400px"  # the columns, as CSS flex


def explore(
    launcher: Callable[..., Any],
    inputs: Callable[..., Any],
    *,
    reference: Callable[..., Result] | None = None,
    tolerance: float | None = None,
    start: Setting | None = None,
    book: str | os.PathLike[str] = DEFAULT_BOOK,
    **choices: Iterable[Any],
) -> "KernelExplorer":
    """An explorer for `launcher(*inputs(device), **setting)`, with a control for each keyword.

    Args:
        launcher: A Python function that launches your kernel, and returns its result.
        inputs: Gives the launcher's positional arguments on a `torch.device`. Those for the CPU go
            to a fake GPU and are drawn, so keep them small; those on a GPU are timed. If it has
            an argument with a control's name, it gets that control, and the launcher does not.
        reference: Gives the right result for the same arguments. A wrong one gets no time.
        tolerance: The largest error, over the largest right value. By default it suits the dtype.
        start: The values to open on. By default, the first of each list.
        book: The lab book that the Save button adds to.
        choices: The values of each control, such as `BLOCK=[64, 128]`.
    """
    if not callable(launcher) or hasattr(launcher, "arg_names"):
        raise TypeError(
            f"launcher={launcher!r} must be a Python function that launches your kernel, "
            "such as lambda x, BLOCK: kernel[(triton.cdiv(len(x), BLOCK),)](x, len(x), BLOCK)"
        )
    if not callable(inputs):
        raise TypeError(
            "inputs must be a function of the device, such as "
            "lambda device: (torch.randn(4096, device=device),)"
        )
    if reference is not None and not callable(reference):
        raise TypeError("reference must be a function that takes the launcher's inputs")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise ValueError(f"tolerance={tolerance!r} must be a number, at least 0")
    if not choices:
        raise TypeError("there is nothing to explore: add a keyword, such as BLOCK=[64, 128]")
    sweep = Sweep(
        name=getattr(launcher, "__name__", "yours").strip("<>"),
        launcher=launcher,
        inputs=inputs,
        choices={name: _values_of(name, values) for name, values in choices.items()},
        reference=reference,
        tolerance=tolerance or 0.0,
        chapter="explore",
        role="reader",
    )
    arguments = sweep.arguments(torch.device("cpu"), _start_of(sweep, start or {}))
    if reference and tolerance is None:
        sweep = replace(sweep, tolerance=_usual_tolerance(reference(*arguments)))
    return KernelExplorer(sweep, start or {}, book=book)


def _values_of(name: str, given: Iterable[Any]) -> list[Any]:
    if name in _OWN_CONTROLS:
        raise ValueError(f"the explorer has a control called {name} already; use another keyword")
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{name}={given!r} must be a list of values, such as [{given!r}]")
    values = list(given)
    if not values or len(set(map(str, values))) < len(values):
        raise ValueError(f"{name}={values!r} must have one value or more, all different")
    return values


def _start_of(sweep: Sweep, start: Setting) -> Setting:
    for name, value in start.items():
        if value not in sweep.choices.get(name, ()):
            raise ValueError(f"start has {name}={value!r}, which is not among the choices")
    return {name: start.get(name, values[0]) for name, values in sweep.choices.items()}


def _usual_tolerance(expected: Any) -> float:
    """The default tolerance has room for a few roundings, and for sums in another order."""
    parts = expected if isinstance(expected, tuple) else (expected,)
    if not parts or not all(isinstance(part, torch.Tensor) for part in parts):
        raise TypeError("reference must return a tensor, or a tuple of tensors")
    steps = [torch.finfo(part.dtype).eps for part in parts if part.is_floating_point()]
    return max(4 * max(steps), 1e-5) if steps else 0.0


def footprints(*tensors: str, title: Callable[[Simulated], str] | None = None) -> dict[str, Draw]:
    """Pictures of who touched these tensors, or all of them."""

    def draw(by: Any, run: Simulated, _: Mapping[str, Any]) -> Picture:
        heading = title(run) if title else None
        used = dict.fromkeys(a.argument for a in run.launch.accesses if not a.buffer.on_chip)
        return touched(run.launch, *(tensors or used), by=by, title=heading, width=NARROW)

    return {f"by {by}": partial(draw, by) for by in ("program", "warp", "thread")}


class _View(NamedTuple):
    """All that the simulator and the compiler have to say about one state of the controls."""

    picture: Picture | None = None
    profile: Profile | None = None
    summary: str = ""
    remarks: str = ""  # as HTML
    size: tuple[str, int] = ("", 0)  # of the drawn input
    error: str | None = None
    fails: bool = False  # whether the error is the kernel's, so that it must get no time


class KernelExplorer(Explorer):
    """The time, the reason and a picture for each setting of a sweep.

    `controls` has the sweep's choices, then any that are given here, `picture` and `arch`.
    `simulator` names those controls that are options of `labkit.sim.run`.
    """

    def __init__(
        self,
        sweep: Sweep,
        start: Setting,
        pictures: Mapping[str, Draw] | None = None,
        *,
        simulator: Iterable[str] = (),
        book: str | os.PathLike[str] = DEFAULT_BOOK,
        **others: widgets.Widget,
    ) -> None:
        self.reason = ""
        self._sweep, self._pictures = sweep, pictures or footprints()
        self._simulator = [*simulator, "arch"]
        self._axis = next(iter(sweep.choices))  # the curve is over the control that moved last
        self._view = _View()
        # The last setting that had a profile, that profile, and what was said to have changed.
        self._compared: tuple[dict[str, str], Profile, str] | None = None
        self._views = lru_cache(1024)(self._make_view)
        self._runs = lru_cache(16)(self._simulate)
        device = stopwatch.gpu()
        self._times = MeasuredTimes(sweep, device, book, self._timed) if device else Times(sweep)
        self._reason, self._remarks, self._caption, self._error = (widgets.HTML() for _ in range(4))

        first = _start_of(sweep, start)
        controls = {name: _control(name, sweep.choices[name], first[name]) for name in first}
        for name, control in controls.items():  # these run before the redraw that follows
            control.observe(lambda _, name=name: setattr(self, "_axis", name), "value")
        controls |= others | {"picture": menu("picture", list(self._pictures))}
        super().__init__(lambda **_: _blank(), **controls, arch=_archs(device))
        self.redraw()

    def _under_the_controls(self) -> Sequence[widgets.Widget]:
        self._left = widgets.VBox([self._times.widget, self._reason, self._remarks])
        self._right = widgets.VBox([self._error, self._image, self._caption])
        self._left.layout.flex, self._right.layout.flex = _LEFT, _RIGHT
        self._body = row(self._left, self._right)
        return row(*self._times.buttons, self._status), self._body

    @property
    def time(self) -> Record | None:
        """The measurement of the setting on show, if it has one."""
        return self._times.record

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the GPU has timed all that it was asked to. False if `timeout` came first."""
        return self._times.wait(timeout)

    def redraw(self) -> None:
        if self._held:
            return
        self._status.value = f"<i>{WORKING}</i>"
        self._body.add_class("labkit-stale")
        view = _View(error="Interrupted.")
        try:
            view = self._views(tuple(control.index for control in self.controls.values()))
        finally:
            self._show(view)

    def _simulate(self, indices: tuple[int, ...]) -> Simulated:
        values = self._values()
        setting = {name: values[name] for name in self._sweep.choices}
        return simulate(self._sweep, setting, **{name: values[name] for name in self._simulator})

    def _make_view(self, indices: tuple[int, ...]) -> _View:
        """The view for the controls as they stand. Their `indices` only serve as its cache key."""
        names = [*self._sweep.choices, *self._simulator]
        run = self._runs(tuple(self.controls[name].index for name in names))
        view = _View(error=run.fault or run.skipped, fails=bool(run.fault))
        if not run.launches:
            return view
        try:
            view = _with_reason(view._replace(size=size_of(run.arguments, run.result)), run)
            values = self._values()
            return view._replace(picture=self._pictures[values["picture"]](run, values))
        except Exception as error:
            return view._replace(error=view.error or describe(error))

    def _show(self, view: _View) -> None:
        self._view, self.error = view, view.error
        self.picture = view.picture or self.picture
        self._image.value = view.picture.as_html() if view.picture else ""
        self._error.value = as_text(view.error or "", error=True, small=True)
        self.reason = "\n".join(filter(None, [view.summary, self._changes(view.profile)]))
        self._reason.value = as_text(self.reason, small=True)
        self._remarks.value = view.remarks
        values = self._values()
        self._times.show({n: values[n] for n in self._sweep.choices}, self._axis, view.fails)
        self._status.value = ""
        self._body.remove_class("labkit-stale")
        self._timed()

    def _changes(self, profile: Profile | None) -> str:
        """What differs from the last setting that had a profile. Another picture is no change."""
        if not profile:
            return ""
        now = {n: str(self.controls[n].value) for n in [*self._sweep.choices, *self._simulator]}
        before, old, text = self._compared or (now, profile, "")
        if moved := [f"{n} {before[n]} → {now[n]}" for n in now if before[n] != now[n]]:
            text = f"With {', '.join(moved)}:\n{reason.changes(old, profile)}"
        self._compared = now, profile, text
        return text

    def _timed(self) -> None:
        """Write the caption, which depends on a time that may come later than the picture."""
        view, (shapes, drawn_bytes) = self._view, self._view.size
        is_smaller = drawn_bytes < self._times.timed_bytes
        smaller = "a smaller input than was timed: " if is_smaller else ""
        caption = small_print(f"The picture and the counts are for {smaller}{shapes}.")
        self._caption.value = caption if view.picture else ""
        self._update_stills()

    def still(self) -> tuple[str, Picture | None]:
        setting = ", ".join(f"{c.description} = {c.value}" for c in self.controls.values())
        columns = "".join(
            f'<div style="flex: {box.layout.flex}; min-width: 0">'
            f"{''.join(part.value for part in box.children)}</div>"
            for box in (self._left, self._right)
        )
        page = f'<div style="display: flex; flex-wrap: wrap; gap: 8px">{columns}</div>'
        return small_print(setting) + page, self._view.picture


def _with_reason(view: _View, run: Simulated) -> _View:
    notices = "".join(small_print(f"Warning: {warning}") for warning in run.warnings)
    try:
        profile = run.profile
    except KernelError as error:
        return view._replace(summary=f"No counts: {error}", remarks=notices)
    summary = reason.summary(profile)
    if run.launches > 1:
        summary = f"The largest of {run.launches} launches:\n{summary}"
    # The drawn input is small on purpose, so its grid gets no remark.
    remarks = [small_print(str(each)) for each in profile.remarks if each.kind != "small-grid"]
    if remarks:
        heading = f"<summary>{counted(len(remarks), 'remark')} on this setting</summary>"
        notices += f'<details style="font-size: 12px">{heading}{"".join(remarks)}</details>'
    return view._replace(profile=profile, summary=summary, remarks=notices)


def _control(name: str, values: Any, value: Any) -> widgets.Widget:
    ordered = all(isinstance(each, numbers.Real) and not isinstance(each, bool) for each in values)
    control = (slider if ordered else menu)(name, [(str(v), v) for v in values], values[0])
    control.index = values.index(value)
    return control


def _archs(device: torch.device | None) -> widgets.Widget:
    """The menu of cards opens on this machine's GPU, or else on that of the recordings."""
    archs = stopwatch.arch_of(device), 90, 80, 120
    names = {f"sm_{n}": CARDS[n].name.split(" ", 1)[1] for n in archs}
    return menu("compile for", [(f"{card} ({arch})", arch) for arch, card in names.items()])


@lru_cache(1)
def _blank() -> Picture:
    return Sheet("Nothing has been drawn yet", 0.1, width=NARROW).finish()
