"""The controls that start a measurement, and those that save one to the lab book."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import ipywidgets as widgets

from labkit.bench import Record
from labkit.bench.labbook import entries
from labkit.bench.labbook.entries import NO_CHOICE, ChartChoice, Entry
from labkit.bench.labbook.records import expanded
from labkit.ui.explorer import LABEL_STYLE, as_text, button, row, small_print

Run = Sequence[Record]


def read_book(path: Path, problems: widgets.HTML) -> Sequence[Entry]:
    """A book's entries, newest first. What is wrong with the file is shown in `problems`."""
    try:
        found, faults = entries.load(path)
    except FileNotFoundError:
        found, faults = (), ()
    except OSError as error:
        found, faults = (), (f"The lab book cannot be read: {error}",)
    problems.value = as_text("\n".join(faults), error=True)
    return found


class MeasureBar:
    """A button that starts measuring, and how far that has come. With `stop`, it can be ended."""

    def __init__(
        self, label: str, start: Callable[[], None], stop: Callable[[], None] | None = None
    ) -> None:
        self.start, self.stop = button(label, start), button("Stop", stop or (lambda: None))
        self.progress = widgets.IntProgress(layout={"width": "90px"})
        self.count = widgets.HTML(layout={"min_width": "60px"})
        self.stop.layout.display = None if stop else "none"
        self.widget = row(self.start, self.stop, self.progress, self.count)
        self.show(0, 0)

    def show(self, done: int, left: int) -> None:
        self.progress.max, self.progress.value = max(done + left, 1), done
        self.progress.layout.visibility = "visible" if left else "hidden"
        self.count.value = f"{done} of {done + left}" if left else ""
        self.stop.disabled = not left


class SaveForm:
    """Saves runs with the reader's words, or adds those words if the runs are in the book already.

    Its owner says which runs with `show`, and places `widget` and, if it likes, `prediction`.
    """

    def __init__(
        self,
        book: str | os.PathLike[str],
        label: str = "Save",
        on_save: Callable[[Entry], None] = lambda _: None,
    ) -> None:
        self.path = expanded(book).absolute()
        self._label, self._on_save = label, on_save
        self.saved: list[Run] = []  # as they were shown, before saving gave each a new id
        self._runs: list[Run] = []
        self._entry: Entry | None = None
        self._chart = NO_CHOICE
        box = {"style": LABEL_STYLE, "layout": {"width": "auto", "flex": "1 1 300px"}}
        hint = "Before you change the case or measure: which method will win, by how much?"
        self.prediction = widgets.Text(description="prediction", placeholder=hint, **box)
        hint = "What you saw, and why"
        self.note = widgets.Textarea(description="note", placeholder=hint, rows=1, **box)
        self.button, self.outcome = button(label, self._save), widgets.HTML()
        self.widget = row(self.note, self.button, self.outcome)
        self.widget.layout.flex = "1 1 auto"

    def show(
        self, runs: Iterable[Run], entry: Entry | None = None, chart: ChartChoice = NO_CHOICE
    ) -> None:
        """Make the button save these runs or, given an `entry` of the book, add words to that.

        `chart` is saved with either.
        """
        self._runs, self._entry, self._chart = list(runs), entry, chart
        self.button.description = "Add to this entry" if entry else self._label
        self.button.disabled = not (self._runs or entry)

    def _save(self) -> None:
        """If saving fails, what was typed stays in its box."""
        prediction, note = (
            b.value if b.value.strip() else "" for b in (self.prediction, self.note)
        )
        entry, chart, outcome = self._entry, self._chart, f"Saved to {self.path.name}."

        def has_news(entry: Entry) -> bool:
            return bool(prediction or note) or chart not in (NO_CHOICE, entry.chart)

        if not (self._runs or (entry and has_news(entry))):  # most often a double click
            self.outcome.value = self.outcome.value or small_print("Type a note first.")
            return
        try:
            if entry:
                entries.add_words(self.path, entry, prediction, note, chart)
            for run in self._runs:  # a measuring thread may call `show` meanwhile
                if not (entry := entries.find(self.path, run)):
                    entry = entries.save(self.path, run, prediction, note, chart)
                elif has_news(entry):
                    entries.add_words(self.path, entry, prediction, note, chart)
                    outcome = f"Added to this run's entry in {self.path.name}."
                else:
                    outcome = f"This run is in {self.path.name} already. Type a note to add to it."
                self.saved.append(run)
                self._runs = [other for other in self._runs if other != run]
        except (OSError, ValueError) as error:
            self.outcome.value = as_text(f"Not saved: {error}", error=True)
            return
        assert entry
        self.prediction.value = self.note.value = ""
        self.show([], self._entry, self._chart)
        self._on_save(entry)
        self.outcome.value = small_print(outcome)
