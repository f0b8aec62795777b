"""A picture that redraws when its controls move."""

import html
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets

from labkit.ui.colours import GREY, RED
from labkit.ui.live import Live
from labkit.ui.picture import Picture
from labkit.ui.text import describe

LABEL_STYLE = {"description_width": "85px"}
_WHOLE_LABEL = {"description_width": "initial"}
WORKING = "Working… a setting that is new has to be compiled first."
# Where a page is short, what is under the controls scrolls, so that they stay in view. A menu's
# arrow is drawn in the colour of its text, since ipywidgets' own is black in every theme.
_BAR_STYLE = """<style>
.labkit-bar > .widget-slider {width: auto; margin-right: 6px}
.labkit-bar .slider-container {flex: 0 0 90px}
.labkit-bar {align-items: center}
.labkit-bar .widget-readout {min-width: 36px; margin-left: 8px; text-align: left}
.labkit-explorer .widget-html-content {line-height: 1.4; min-width: 0}
.labkit-explorer > * {flex: none}
.labkit-explorer:has(> .labkit-body) {max-height: max(600px, 100vh - 125px)}
.labkit-explorer > .labkit-body {flex: 0 1 auto}
.labkit-live .widget-dropdown > select {
  background-image: linear-gradient(45deg, transparent 50%, currentColor 50%),
    linear-gradient(135deg, currentColor 50%, transparent 50%);
  background-size: 5px 5px; background-position: right 11px center, right 6px center
}
</style>"""


def _escaped(text: str) -> str:
    return html.escape(text.encode(errors="replace").decode())


def as_text(text: str, error: bool = False, small: bool = False) -> str:
    """HTML that shows `text` just as it is, whatever markup or mathematics it seems to hold."""
    style = (
        "white-space: pre-wrap; word-break: normal; overflow-wrap: break-word; line-height: 1.4; "
        f"margin: 0; padding: 4px 8px; border-left: 4px solid {RED if error else GREY}"
    )
    style += "; font-size: 11px" if small else ""
    return f'<pre style="{style}">{_escaped(text)}</pre>' if text else ""


def small_print(text: str, bold: bool = False) -> str:
    style = f"font-size: 12px; line-height: 1.4; font-weight: {'bold' if bold else 'normal'}"
    return f'<div style="{style}">{_escaped(text)}</div>'


def _until_drawn(name: str, controls: Iterable[widgets.Widget]) -> str:
    """CSS that marks an explorer as working while any control differs from what is drawn.

    The page must notice that by itself, since Python hears of a move only after the cell or the
    estimate that is under way.
    """
    moved = ", ".join(
        f".labkit-bar > :nth-child({place}) :is(option:checked:not(:nth-child({each.index + 1})), "
        f'.noUi-handle:not(.noUi-active, [aria-valuenow="{each.index}.0"]))'
        for place, each in enumerate(controls, 1)
        if getattr(each, "index", None) is not None
    )
    behind = f".{name}:has({moved})"
    return (
        f"<style>{behind} > :nth-child(n + 3) {{opacity: 0.4; transition: opacity 0.1s 0.3s}} "
        f'{behind} .labkit-status > div:empty::after {{content: "Working…"; font-style: italic}}'
        "</style>"
    )


def _captioned(picture: Picture) -> str:
    return as_text(picture.caption, small=True) + picture.as_html()


def slider(label: str, options: Sequence[Any], value: Any) -> widgets.Widget:
    return widgets.SelectionSlider(
        description=label, options=options, value=value, continuous_update=False, style=_WHOLE_LABEL
    )


def menu(
    label: str, options: Sequence[Any], value: Any = None, kind: Any = widgets.Dropdown
) -> widgets.Widget:
    """A drop-down list, of values or of (text, value) pairs. The first is the default."""
    layout = {"width": "max-content", "margin": "2px 12px 2px 2px"}
    chosen = {} if value is None else {"value": value}
    return kind(description=label, options=options, style=_WHOLE_LABEL, layout=layout, **chosen)


def button(label: str, action: Callable[[], None], width: str = "auto") -> widgets.Button:
    control = widgets.Button(description=label, layout={"width": width})
    control.on_click(lambda _: action())
    return control


def row(*parts: widgets.Widget) -> widgets.HBox:
    """Widgets side by side, which wrap where the page is narrow."""
    return widgets.HBox(parts, layout={"flex_flow": "row wrap"})


def column(*parts: widgets.Widget) -> widgets.VBox:
    return widgets.VBox(parts, layout={"max_width": "930px"})


class Explorer(Live):
    """Calls `draw(**values)` whenever a control changes, and shows the picture or the error."""

    def __init__(self, draw: Callable[..., Picture], **controls: widgets.Widget) -> None:
        self.controls = controls
        self.error: str | None = None
        self._draw = draw
        self.picture = draw(**self._values())
        self._image = widgets.HTML(_captioned(self.picture))
        self._status = widgets.HTML(layout={"min_height": "18px"}).add_class("labkit-status")
        self._name, self._style = f"labkit-{uuid.uuid4().hex}", widgets.HTML()
        self._style.layout.display = "none"
        self._mark_as_drawn()
        self._held = False
        for control in controls.values():
            control.observe(lambda _: self.redraw(), "value")
        bar = row(*controls.values(), self._style)
        self.widget = column(bar.add_class("labkit-bar"), *self._under_the_controls())
        self.widget.add_class("labkit-explorer").add_class(self._name)

    def _under_the_controls(self) -> Sequence[widgets.Widget]:
        return self._status, self._image

    def redraw(self) -> None:
        """A widget's callback has no cell to fail in, so an error is shown in the widget."""
        if self._held:
            return
        self._status.value, self.error = f"<i>{WORKING}</i>", "Interrupted."
        try:
            self.picture = self._draw(**self._values())
            self._image.value, self.error = _captioned(self.picture), None
        except Exception as error:
            self.error = describe(error)
        finally:
            self._image.layout.display = "none" if self.error else None
            self._status.value = as_text(self.error or "", error=True)
            self._mark_as_drawn()
            self._update_stills()

    def _mark_as_drawn(self) -> None:
        self._style.value = _BAR_STYLE + _until_drawn(self._name, self.controls.values())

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

    def still(self) -> tuple[str, Picture | None]:
        return as_text(self.error or "", error=True) or self._image.value, self.picture
