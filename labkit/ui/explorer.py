"""A picture that redraws when its controls move."""

import html
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets

from labkit.sim import Compiled, Launch
from labkit.ui.live import Live
from labkit.ui.picture import GREY, RED, Picture
from labkit.ui.text import describe

LABEL_STYLE = {"description_width": "85px"}


def as_text(text: str, error: bool = False) -> str:
    """HTML that shows `text` just as it is, whatever markup or mathematics it seems to hold."""
    style = (
        "white-space: pre-wrap; word-break: normal; overflow-wrap: break-word; line-height: 1.4; "
        f"margin: 0; border-left: 4px solid {RED if error else GREY}"
    )
    safe = html.escape(text.encode(errors="replace").decode())
    return f'<pre style="{style}; padding: 4px 8px">{safe}</pre>' if text else ""


def slider(label: str, options: Sequence[Any], value: Any) -> widgets.Widget:
    return widgets.SelectionSlider(
        description=label, options=options, value=value, continuous_update=False, style=LABEL_STYLE
    )


def choice(label: str, options: Sequence[Any], value: Any = None) -> widgets.Widget:
    """A drop-down list, of values or of (text, value) pairs. The first is the default."""
    menu = widgets.Dropdown(description=label, options=options, style=LABEL_STYLE)
    if value is not None:
        menu.value = value
    return menu


def gpu_choice() -> widgets.Widget:
    cards = [("H100 (sm_90)", "sm_90"), ("A100 (sm_80)", "sm_80"), ("RTX 5090 (sm_120)", "sm_120")]
    return choice("compile for", cards)


def traffic_note(launch: Launch, argument: str | None = None) -> str:
    """The first of two lines that every block-size explorer has under its picture."""
    total = launch.counts()
    counts = total if argument is None else launch.counts(argument)
    return (
        f"Loaded{f' from {argument}' if argument else ''}: {counts.bytes_loaded:,} bytes in "
        f"{counts.sectors_loaded:,} sectors of 32 bytes. Stored: {total.bytes_stored:,} "
        f"bytes in {total.sectors_stored:,} sectors."
    )


def compiler_note(compiled: Compiled) -> str:
    loads = f"loads of {compiled.load_width} bytes per thread"
    if compiled.opcodes()["UTMALDG"]:
        loads = "loads by the TMA unit"
    return (
        f"Compiled for {compiled.arch}: {compiled.registers} registers per thread, "
        f"{compiled.spills:,} bytes spilled, {loads}."
    )


class Explorer(Live):
    """Calls `draw(**values)` whenever a control changes, and shows the picture or the error."""

    def __init__(self, draw: Callable[..., Picture], **controls: widgets.Widget) -> None:
        self.controls = controls
        self.error: str | None = None
        self._draw = draw
        self.picture = draw(**self._values())
        self._image = widgets.HTML(self.picture._as_html())
        self._status = widgets.HTML(layout={"min_height": "30px"})
        self._held = False
        for control in controls.values():
            control.observe(lambda _: self.redraw(), "value")
        bar = widgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"})
        self.widget = widgets.VBox([bar, self._status, self._image], layout={"max_width": "930px"})

    def redraw(self) -> None:
        if not self._held:
            with self._busy("Working… a setting that is new has to be compiled first."):
                self.picture = self._draw(**self._values())
                self._image.value = self.picture._as_html()

    def _values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Change several controls without a redraw for each."""
        held, self._held = self._held, True
        try:
            yield
        finally:
            self._held = held

    @contextmanager
    def _busy(self, message: str) -> Iterator[None]:
        """A widget's callback has no cell to fail in, so its error is shown in the widget."""
        self._status.value = f"<i>{message}</i>"
        self.error = "Interrupted."
        try:
            yield
            self.error = None
        except Exception as error:
            self.error = describe(error)
        finally:
            self._image.layout.display = "none" if self.error else None
            self._status.value = as_text(self.error or "", error=True)
            self._update_stills()

    def _still(self) -> tuple[str, Picture | None]:
        return as_text(self.error or "", error=True) or self._image.value, self.picture
