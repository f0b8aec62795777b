"""The part of a benchmark explorer that reads and adds to the reader's lab book."""

import dataclasses
import html
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import ipywidgets as widgets

from labkit import bench
from labkit.bench import Record, book
from labkit.ui.explorer import LABEL_STYLE, as_text

BOOK = "labbook.jsonl"  # in the kernel's folder, which is the notebook's
_MOST_PROBLEMS = 5


class LabBook:
    def __init__(self, path: str | os.PathLike[str], on_save: Callable[[], None]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._saved: str | None = None
        text = {"style": LABEL_STYLE, "layout": {"width": "600px"}}
        hint = "Before you change the case or measure: which method will win, by how much?"
        self.prediction = widgets.Text(description="prediction", placeholder=hint, **text)
        self.note = widgets.Textarea(
            description="note", placeholder="What you saw, and why", **text
        )
        self.button = widgets.Button(description="Save this run to your lab book")
        self.button.layout.width = "290px"
        self.button.on_click(lambda _: on_save())
        self.entry, self.problems, self.outcome = (widgets.HTML() for _ in range(3))
        row = widgets.HBox([self.note, self.button], layout={"flex_flow": "row wrap"})
        self.widget = widgets.VBox([self.entry, row, self.outcome, self.problems])

    def read(self) -> list[Record]:
        """Every good record. What is wrong with the others is shown in the widget."""
        try:
            records, lines = book.scan(self.path)
        except FileNotFoundError:
            records, lines = [], []
        except OSError as error:
            records, lines = [], [f"The lab book cannot be read: {error}"]
        if len(lines) > _MOST_PROBLEMS:
            lines[_MOST_PROBLEMS:] = [f"... and {len(lines) - _MOST_PROBLEMS} more lines"]
        self.problems.value = as_text("\n".join(lines), error=True)
        return records

    def show(self, run: Sequence[Record] | None) -> None:
        """What the reader wrote when they saved this run."""
        written = {"Prediction": run[0].prediction, "Note": run[0].note} if run else {}
        self.entry.value = as_text("\n".join(f"{k}: {text}" for k, text in written.items() if text))
        self.button.disabled = not run
        if not run or run[0].run != self._saved:
            self.outcome.value = ""

    def save(self, run: Sequence[Record] | None) -> str | None:
        """Append a run as a new entry, and return its id. If that fails, what was typed stays."""
        if not run:
            return None
        entry = uuid.uuid4().hex[:12]
        prediction, note = self.prediction.value or None, self.note.value or None
        try:
            bench.append(
                self.path,
                [dataclasses.replace(r, run=entry, prediction=prediction, note=note) for r in run],
            )
        except OSError as error:
            self.outcome.value = as_text(f"Not saved: {error}", error=True)
            return None
        self._saved, self.prediction.value, self.note.value = entry, "", ""
        self.outcome.value = f"<i>Saved to {html.escape(self.path.name)}.</i>"
        return entry
