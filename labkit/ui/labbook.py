"""The form that saves a run to the reader's lab book, or adds to an entry that is there."""

import html
import os
from collections.abc import Callable, Sequence

import ipywidgets as widgets

from labkit.bench import Record, book, entries
from labkit.bench.entries import Entry
from labkit.ui import entry_html
from labkit.ui.explorer import LABEL_STYLE, as_text

BOOK = "labbook.jsonl"  # in the kernel's folder, which is the notebook's
_SAVE, _ADD = "Save this run to your lab book", "Add to this entry"


class LabBook:
    """Its owner places `prediction` and `widget`, calls `show`, and calls `save` in `on_save`."""

    def __init__(self, path: str | os.PathLike[str], on_save: Callable[[], None]) -> None:
        self.path = book.expanded(path).absolute()
        self._last_run: list[Record] = []  # as it was given to `save`
        self._last_entry: tuple[str, str, str] | None = None  # the key of what that became
        text = {"style": LABEL_STYLE, "layout": {"width": "auto", "flex": "1 1 400px"}}
        hint = "Before you change the case or measure: which method will win, by how much?"
        self.prediction = widgets.Text(description="prediction", placeholder=hint, **text)
        self.note = widgets.Textarea(
            description="note", placeholder="What you saw, and why", **text
        )
        self.button = widgets.Button(description=_SAVE, layout={"width": "260px"})
        self.button.on_click(lambda _: on_save())
        self.entry, self.problems, self.outcome = (widgets.HTML() for _ in range(3))
        self.row = widgets.HBox([self.note, self.button], layout={"flex_flow": "row wrap"})
        self.widget = widgets.VBox([self.entry, self.row, self.outcome, self.problems])

    def read(self) -> Sequence[Entry]:
        """The book's entries, newest first. What is wrong with the file is shown in the widget."""
        try:
            contents = entries.load(self.path)
        except FileNotFoundError:
            contents = entries.Contents((), ())
        except OSError as error:
            contents = entries.Contents((), (f"The lab book cannot be read: {error}",))
        self.problems.value = as_text("\n".join(contents.problems), error=True)
        return contents.entries

    def show(self, run: Sequence[Record] | None) -> None:
        """What the book says of this run, if it is there."""
        entry = self._entry_of(run)
        self.entry.value = entry_html.STYLE + entry_html.summary(entry) if entry else ""
        self.button.description, self.button.disabled = _ADD if entry else _SAVE, not run
        if not entry or entry.key != self._last_entry:
            self.outcome.value = ""

    def save(self, run: Sequence[Record] | None) -> str | None:
        """Save a run with what was typed, and return its entry's id. A run is saved only once.

        If that fails, what was typed stays.
        """
        if not run:
            return None
        words = [
            field.value if field.value.strip() else "" for field in (self.prediction, self.note)
        ]
        entry, name = self._entry_of(run), html.escape(self.path.name)
        if entry and not any(words):  # the second half of a double click, most often
            self.outcome.value = self.outcome.value or "<i>Type a note first.</i>"
            return entry.first.run
        try:
            if entry:
                entries.add_words(self.path, entry, *words)
            else:
                entry = entries.save(self.path, run, *words)
        except (OSError, ValueError) as error:
            self.outcome.value = as_text(f"Not saved: {error}", error=True)
            return None
        self._last_run, self._last_entry = list(run), entry.key
        self.prediction.value = self.note.value = ""
        self.show(run)
        self.outcome.value = f"<i>Saved to {name}.</i>"
        return entry.first.run

    def _entry_of(self, run: Sequence[Record] | None) -> Entry | None:
        if not run:
            return None
        key = self._last_entry if list(run) == self._last_run else None
        return next((e for e in self.read() if e.key == key or e.first == run[0]), None)
