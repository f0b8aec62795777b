"""Widgets that still show something in a notebook whose kernel has gone."""

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython.display import DisplayHandle, display

from labkit.ui.picture import Picture

_STILL_NOTICE = (
    "This is a still picture. To bring it to life, run the cells above and then this one, "
    "or choose Run All Cells from the Run menu."
)
_FOLDER, _NAME = "LABKIT_STILLS_FOLDER", "labkit_still"  # as jupyter_labkit.py has them
_DISCONNECTED = ".jupyter-widgets-disconnected"  # as a widget is when its kernel restarts
# JupyterLab puts an error where a saved widget was. That is the output just before a still.
_HIDE_LOST_WIDGETS = (
    ".jp-OutputArea-child:has(> .lm-Panel):has(+ .jp-OutputArea-child .labkit-still)"
    f":not(:has(.labkit-live:not({_DISCONNECTED}))) {{display: none}}"
)


class _Frame(widgets.VBox):
    def __repr__(self) -> str:
        return ""  # a viewer with no widgets would print this above the still


def _leave_for_the_server(name: str, bundle: dict[str, Any]) -> None:
    """A page that was reloaded ignores updates, so `jupyter_labkit` saves the still for it."""
    if folder := os.environ.get(_FOLDER):
        draft = Path(folder, uuid.uuid4().hex)
        with contextlib.suppress(OSError):  # the explorer works as well without
            draft.write_text(json.dumps(bundle))
            draft.replace(Path(folder, name))


class Live:
    """Displays as two outputs: `widget`, and a still that the widget hides for as long as it lives.

    A subclass sets `widget`, and defines `still`. It calls `_update_stills` after a change, so
    that the notebook is saved with what the reader last saw.
    """

    widget: widgets.Widget
    _stills: tuple[tuple[DisplayHandle, str], ...] = ()  # each with its name in the page

    def still(self) -> tuple[str, Picture | None]:
        """What is on show: as HTML, and as a picture for viewers that take no HTML."""
        raise NotImplementedError

    def _ipython_display_(self) -> None:
        name = f"labkit-{uuid.uuid4().hex}"
        rule = f"body:has(.{name}-live:not({_DISCONNECTED})) .{name} {{display: none}}"
        cover = widgets.HTML(f"<style>{rule}</style>")
        cover.layout.display = "none"
        frame = _Frame([self.widget, cover])
        frame.add_class("labkit-live").add_class(f"{name}-live")
        display(frame)
        handle = display(self._bundle(name), raw=True, metadata={_NAME: name}, display_id=True)
        self._stills += ((handle, name),)

    def _update_stills(self) -> None:
        for handle, name in self._stills:
            bundle = self._bundle(name)
            handle.update(bundle, raw=True, metadata={_NAME: name})
            _leave_for_the_server(name, bundle)

    def _bundle(self, name: str) -> dict[str, Any]:
        body, picture = self.still()
        page = (
            f'<div class="labkit-still {name} tex2jax_ignore mathjax_ignore">'
            f"<style>{_HIDE_LOST_WIDGETS}</style><p><i>{_STILL_NOTICE}</i></p>{body}</div>"
        )
        fallback = {"image/png": picture.base64} if picture else {}
        return fallback | {"text/html": page, "text/plain": _STILL_NOTICE}
