"""The reader's lab book, as a list of entries that open."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import ipywidgets as widgets

from labkit._tables import counted
from labkit.bench.labbook import display, entries, export
from labkit.bench.labbook.comparisons import comparisons
from labkit.bench.labbook.entries import DEFAULT_BOOK, NO_CHOICE, ChartChoice, Entry
from labkit.ui.charts import chart_html
from labkit.ui.explorer import LABEL_STYLE, as_text, button, column, row
from labkit.ui.forms import SaveForm, read_book
from labkit.ui.live import Live
from labkit.ui.picture import Picture
from labkit.ui.run_picker import RunPicker

_AT_A_TIME = 20
_EMPTY = "Your lab book has no entries yet. An explorer's Save button adds one."


class _Row:
    def __init__(self, on_open: Callable[[], None]) -> None:
        self.text = widgets.HTML(layout={"flex": "1 1 0", "min_width": "0"})
        self.button = button("Open", on_open, "80px")
        self.button.layout.margin = "8px 2px"
        self.widget = row(self.text, self.button).add_class("labkit-row")


class LabBookView(Live):
    """Lists a lab book, newest first. Open an entry for its chart, a comparison, or a new note."""

    def __init__(self, book: str | os.PathLike[str] = DEFAULT_BOOK) -> None:
        self.entries: Sequence[Entry] = ()  # those that match what is typed in `find`
        self.form, self.runs = SaveForm(book), RunPicker(self._on_draw)
        self.form.note.placeholder = "What you have learnt since"
        self.runs.controls["run"].layout.display = "none"  # the entry that is open is the run
        self._path = self.form.path
        self._book: Sequence[Entry] = ()
        self._opened: Entry | None = None
        self._drafts: dict[object, str] = {}  # notes that were begun for entries now closed
        self._charts: dict[object, ChartChoice] = {}  # those changed here, by the entry's key
        self._rows: list[_Row] = []
        self._most = _AT_A_TIME
        close = button("Close", lambda: self.open(None), "80px")
        self._detail = column(self.runs.widget, row(self.form.widget, close))
        self._find = widgets.Text(
            description="find", placeholder="a case, a card or your words", style=LABEL_STYLE
        )
        self._find.observe(lambda _: self.refresh(), "value")
        self._export = button("Export to HTML", self._export_beside_the_book)
        self._other = widgets.Text(
            description="other book", placeholder="server.jsonl", style=LABEL_STYLE
        )
        merging = row(self._other, button("Add its entries", self._merge))
        self._older, self._list = button("Show older entries", self._show_older), column()
        self._heading, self._outcome, self._problems = (widgets.HTML() for _ in range(3))
        bar = row(self._find, button("Read the file again", self.refresh), self._export)
        top = self._heading, bar, merging, self._outcome, self._problems
        self.widget = column(*top, self._list, self._older).add_class("labkit-book")
        self.refresh()
        entries.watch(self._path, self.refresh)

    def refresh(self) -> None:
        """Show the book as it is now."""
        self._book = read_book(self._path, self._problems)
        words = self._find.value.casefold().split()
        self.entries = [entry for entry in self._book if _mentions(entry, words)]
        found = f", of which {len(self.entries):,} found" if words else ""
        heading = f"{self._path.name}: {counted(len(self._book), 'entry')}{found}, newest first"
        nothing = "" if self._problems.value else _why_empty(self._path)
        self._heading.value = display.STYLE + as_text(heading if self._book else nothing)
        self._export.disabled = not self.entries
        key = self._opened.key if self._opened else None
        self.open(next((entry for entry in self.entries if entry.key == key), None))

    def open(self, entry: Entry | None) -> None:
        """Unfold one of `entries`, or with None, none."""
        before, self._opened = self._opened, entry
        if entry is not before:
            if before:
                self._drafts[before.key] = self.form.note.value
            self.form.note.value = self._drafts.pop(entry.key, "") if entry else ""
            self.form.outcome.value = ""
            if entry:
                # Runs of the same case come first, ours among them, and then the rest of the book.
                rivals = [other for other in self._book if other.key != entry.key]
                rivals.sort(key=lambda other: other.name != entry.name)
                (drawn,) = comparisons([entry], self._book, self._charts)
                listed = [*entries.shipped(entry.first.chapter, entry.first.case), *rivals]
                self.runs.reopen(drawn, listed)
        self._lay_out()
        self._update_stills()

    def export(self, page: str | os.PathLike[str]) -> str:
        """Write the entries on show as one HTML file, and say what was written."""
        self.refresh()
        found_by = self._find.value.strip()
        return export.write(page, self._path, self.entries, found_by, chart_html, self._charts)

    def _on_draw(self) -> None:
        key = self._opened.key if self._opened else None
        if self.runs.changed:
            self._charts[key] = self.runs.choice
        self.form.show([], self._opened, self._charts.get(key, NO_CHOICE))
        self._update_stills()

    def _export_beside_the_book(self) -> None:
        self._outcome.value = "<i>Drawing the charts…</i>"
        try:
            self._outcome.value = as_text(self.export(self._path.with_suffix(".html")))
        except (OSError, ValueError) as error:
            self._outcome.value = as_text(f"Not exported: {error}", error=True)

    def _merge(self) -> None:
        try:
            if not (other := self._other.value.strip()):
                raise ValueError("type the name of its file in the box first")
            self._outcome.value = as_text(entries.merge(self._path, other))
        except (OSError, ValueError) as error:
            self._outcome.value = as_text(f"Nothing was added: {error}", error=True)

    def _show_older(self) -> None:
        self._most += _AT_A_TIME
        self._lay_out()

    def _lay_out(self) -> None:
        """A row for each entry, with the chart under the one that is open."""
        while len(self._rows) < min(self._most, len(self.entries)):
            self._rows.append(_Row(partial(self._open_row, len(self._rows))))
        children = []
        for line, entry in zip(self._rows, self.entries, strict=False):
            line.text.value, line.button.disabled = display.summary(entry), entry is self._opened
            children += [line.widget, self._detail] if entry is self._opened else [line.widget]
        self._list.children = children
        self._older.layout.display = None if len(self.entries) > self._most else "none"

    def _open_row(self, place: int) -> None:
        self.open(self.entries[place])

    def still(self) -> tuple[str, Picture | None]:
        parts = [self._heading.value, self._problems.value]
        for entry in self.entries[: self._most]:
            parts.append(f'<div class="labkit-row">{display.summary(entry)}</div>')
            parts += [self.runs.still()[0]] if entry is self._opened else []
        return "".join(parts), self.runs.picture if self._opened else None


def _why_empty(path: Path) -> str:
    """The usual book is not there until its first save, but any other name may be mistyped."""
    if path.exists() or (path.name == DEFAULT_BOOK and path.parent.is_dir()):
        return _EMPTY
    if not path.parent.is_dir():
        return f"There is no folder {path.parent}, and so no lab book {path.name} in it."
    others = ", ".join(sorted(other.name for other in path.parent.glob("*.jsonl")))
    return (
        f"There is no file {path}. {f'That folder has {others}. ' if others else ''}"
        "If the book is a new one, give it to an explorer as book=, whose Save button starts it."
    )


def _mentions(entry: Entry, words: Sequence[str]) -> bool:
    first = entry.first
    about = [entry.name, first.title, first.card, first.run, entry.when]
    text = " ".join([*about, entry.prediction, entry.note]).casefold()
    return all(word in text for word in words)
