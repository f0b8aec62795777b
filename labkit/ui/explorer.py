"""A picture that redraws when its controls move."""

import html
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets

from labkit.ui.live import Live
from labkit.ui.picture import GREY, RED, Picture
from labkit.ui.text import describe

LABEL_STYLE = {"description_width": "85px"}
_WHOLE_LABEL = {"description_width": "initial"}
WORKING = "Working… a setting that is new has to be compiled first."
_BAR_STYLE = """<style>
.labkit-bar > .widget-slider {width: auto; margin-right: 6px}
.labkit-bar .slider-container {flex: 0 0 90px}
.labkit-bar {align-items: center}
.labkit-bar .widget-readout {min-width: 36px; margin-left: 8px; text-align: left}
.labkit-explorer .widget-html-content {line-height: 1.4; min-width: 0}
.labkit-stale {opacity: 0.4; transition: opacity 0.1s 0.3s}
</style>"""


def _escaped(text: str) -> str:
    return html.escape(text.encode(errors="replace").decode())


def as_text(text: str, error: bool = False, small: bool = False) -> str:
    """HTML that shows `text` just as it is, whatever markup or mathematics it seems to hold."""
    style = (
        "white-space: pre-wrap; word-break: normal; overflow-wrap: break-word; line-height: 1.4; "
        f"margin: 0; padding: 4px 8px; border-left: 4px solid {RED if error else GREY}"
    )
    style += "; font-size: 11.5px" * small
    return f'<pre style="{style}">{_escaped(text)}</pre>' if text else ""


def small_print(text: str, bold: bool = False) -> str:
    style = "font-size: 12px; line-height: 1.4" + "; font-weight: bold" * bold
    return f'<div style="{style}">{_escaped(text)}</div>'


def _captioned(picture: Picture) -> str:
    return as_text(picture.caption, small=True) + picture._as_html()


def slider(label: str, options: Sequence[Any], value: Any) -> widgets.Widget:
    return widgets.SelectionSlider(
        description=label, options=options, value=value, continuous_update=False, style=_WHOLE_LABEL
    )


def menu(label: str, options: Sequence[Any], value: Any = None) -> widgets.Widget:
    """A `choice` that is only as wide as its words."""
    control = choice(label, options, value)
    control.style.description_width, control.layout.width = "initial", "max-content"
    control.layout.margin = "2px 12px 2px 2px"
    return control


def choice(label: str, options: Sequence[Any], value: Any = None) -> widgets.Widget:
    """A drop-down list, of values or of (text, value) pairs. The first is the default."""
    menu = widgets.Dropdown(description=label, options=options, style=LABEL_STYLE)
    if value is not None:
        menu.value = value
    return menu


class Explorer(Live):
    """Calls `draw(**values)` whenever a control changes, and shows the picture or the error."""

    def __init__(self, draw: Callable[..., Picture], **controls: widgets.Widget) -> None:
        self.controls = controls
        self.error: str | None = None
        self._draw = draw
        self.picture = draw(**self._values())
        self._image = widgets.HTML(_captioned(self.picture))
        self._status = widgets.HTML(layout={"min_height": "18px"})
        self._held = False
        for control in controls.values():
            control.observe(lambda _: self.redraw(), "value")
        style = widgets.HTML(_BAR_STYLE, layout={"display": "none"})
        bar = widgets.HBox([*controls.values(), style], layout={"flex_flow": "row wrap"})
        bar.add_class("labkit-bar")
        self.widget = widgets.VBox([bar, self._status, self._image], layout={"max_width": "930px"})
        self.widget.add_class("labkit-explorer")

    def redraw(self) -> None:
        if not self._held:
            with self._busy(WORKING):
                self.picture = self._draw(**self._values())
                self._image.value = _captioned(self.picture)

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
