"""The reader's lab book, as a list of entries that open."""

import os
from collections.abc import Callable, Sequence

import ipywidgets as widgets

from labkit import bench
from labkit.bench import entries
from labkit.bench.entries import Entry
from labkit.ui import entry_html, export, offers
from labkit.ui.charts import swept_methods
from labkit.ui.explorer import LABEL_STYLE, Explorer, as_text
from labkit.ui.labbook import BOOK, LabBook
from labkit.ui.offers import IN_THE_BOOK, SHIPPED, Offer
from labkit.ui.picture import Picture, Sheet

_AT_A_TIME = 20
_EMPTY = "Your lab book has no entries yet. An explorer's Save button adds one."


class LabBookView(Explorer):
    """Lists a lab book, newest first. Open an entry for its chart, a comparison, or a new note."""

    def __init__(self, book: str | os.PathLike[str] = BOOK) -> None:
        self.entries: Sequence[Entry] = ()  # those that match what is typed in `find`
        self._book = LabBook(book, self._add_note)
        self._opened: Entry | None = None
        self._rivals: dict[str, Entry] = {}  # what it can be drawn against
        self._drafts: dict[tuple[str, str, str], str] = {}  # notes begun for entries now closed
        self._rows: list[widgets.HBox] = []
        self._most = _AT_A_TIME
        self._against, self._swept = offers.wide_menu("against"), offers.wide_menu("sweep")
        self._against.observe(lambda _: self._offer_sweeps(), "value")
        self._numbers, self._heading, self._exported = (widgets.HTML() for _ in range(3))
        super().__init__(self._chart, against=self._against, swept=self._swept)

        self._book.note.placeholder = "What you have learnt since"
        self._detail = widgets.VBox(
            [self.widget, self._numbers, self._book.row, self._book.outcome]
        )
        self._find = widgets.Text(
            description="find", placeholder="a case, a card or your words", style=LABEL_STYLE
        )
        self._find.observe(lambda _: self.refresh(), "value")
        self._refresh = _button("Read the file again", self.refresh)
        self._export = _button("Export to HTML", self._export_beside_the_book)
        self._older = _button("Show older entries", self._show_older)
        self._close = _button("Close", lambda: self.open(None))
        self._close.layout.width = "80px"
        self._book.row.children += (self._close,)
        self._list = widgets.VBox()
        tools = [self._find, self._refresh, self._export]
        bar = widgets.HBox(tools, layout={"flex_flow": "row wrap"})
        top = [self._heading, bar, self._exported, self._book.problems]
        self.widget = widgets.VBox([*top, self._list, self._older], layout={"max_width": "930px"})
        self.widget.add_class("labkit-book")
        self.refresh()
        entries.watch(self._book.path, self.refresh)

    def refresh(self) -> None:
        """Show the book as it is now."""
        everything, words = self._book.read(), self._find.value.casefold().split()
        self.entries = [entry for entry in everything if _mentions(entry, words)]
        found = f", of which {len(self.entries):,} found" * bool(words)
        heading = f"{self._book.path.name}: {entry_html.counted(everything)}{found}, newest first"
        nothing = "" if self._book.problems.value else _EMPTY
        self._heading.value = entry_html.STYLE + as_text(heading if everything else nothing)
        self._export.disabled = not self.entries
        key = self._opened.key if self._opened else None
        self.open(next((entry for entry in self.entries if entry.key == key), None))

    def open(self, entry: Entry | None) -> None:
        """Unfold one of `entries`, or with None, none."""
        before, self._opened = self._opened, entry
        if entry is not before:
            if before:
                self._drafts[before.key] = self._book.note.value
            self._book.note.value = self._drafts.pop(entry.key, "") if entry else ""
            self._book.show(entry.records if entry else None)
            if entry:
                reread = before and before.key == entry.key
                with self._together():
                    self._offer_rivals(entry, self._against.value if reread else "")
            self.redraw()
        self._lay_out()
        self._update_stills()

    def export(self, page: str | os.PathLike[str]) -> str:
        """Write the entries on show as one HTML file, and say what was written."""
        self.refresh()
        problems = entries.load(self._book.path).problems if self.entries else ()
        return export.write(page, self._book.path, self.entries, problems)

    def _export_beside_the_book(self) -> None:
        self._exported.value = "<i>Drawing the charts…</i>"
        try:
            self._exported.value = as_text(self.export(self._book.path.with_suffix(".html")))
        except (OSError, ValueError) as error:
            self._exported.value = as_text(f"Not exported: {error}", error=True)

    def _add_note(self) -> None:
        self._book.save(self._opened.records if self._opened else None)

    def _show_older(self) -> None:
        self._most += _AT_A_TIME
        self._lay_out()

    def _lay_out(self) -> None:
        """A row for each entry, with the chart under the one that is open."""
        while len(self._rows) < min(self._most, len(self.entries)):
            self._rows.append(self._new_row(len(self._rows)))
        children = []
        for row, entry in zip(self._rows, self.entries, strict=False):
            text, button = row.children
            text.value, button.disabled = entry_html.summary(entry), entry is self._opened
            children += [row, self._detail] if entry is self._opened else [row]
        self._list.children = children
        self._older.layout.display = None if len(self.entries) > self._most else "none"

    def _new_row(self, place: int) -> widgets.HBox:
        text = widgets.HTML(layout={"flex": "1 1 0", "min_width": "0"})
        button = _button("Open", lambda: self.open(self.entries[place]))
        button.layout = widgets.Layout(width="80px", margin="8px 2px")
        row = widgets.HBox([text, button])
        row.add_class("labkit-row")
        return row

    def _offer_rivals(self, entry: Entry, chosen: str) -> None:
        """Runs of the same case first, ours among them, and then the rest of the book."""
        recorded = (r for r in bench.recordings(entry.first.chapter) if r.case == entry.first.case)
        rivals = [Offer(SHIPPED, other) for other in entries.grouped(recorded)]
        rivals += [Offer(IN_THE_BOOK, e) for e in self._book.read() if e.key != entry.key]
        offered = offers.by_id(rivals).items()
        self._rivals = {key: rival.entry for key, rival in offered}
        same = [(r.label, key) for key, r in offered if r.entry.name == entry.name]
        rest = [
            (f"{r.entry.name}, {r.label}", key) for key, r in offered if r.entry.name != entry.name
        ]
        offers.fill(self._against, [("nothing", ""), *same, *rest], chosen)
        self._offer_sweeps()

    def _offer_sweeps(self) -> None:
        both = filter(None, [self._opened, self._rivals.get(self._against.value)])
        with self._together():
            offers.fill_sweeps(self._swept, [m for e in both for m in swept_methods(e.records)])

    def _chart(self, against: str | None, swept: str | None) -> Picture:
        if not self._opened:
            return Sheet("No entry is open", 0.1).finish()
        other = self._rivals.get(against or "")
        self._numbers.value = entry_html.numbers(self._opened, other)
        return offers.chart(self._opened, other, swept)

    def _still(self) -> tuple[str, Picture | None]:
        parts = [self._heading.value, self._book.problems.value]
        for entry in self.entries[: self._most]:
            parts.append(f'<div class="labkit-row">{entry_html.summary(entry)}</div>')
            parts += [super()._still()[0]] if entry is self._opened else []
        return "".join(parts), self.picture if self._opened else None


def _mentions(entry: Entry, words: Sequence[str]) -> bool:
    first = entry.first
    about = [entry.name, first.title, first.card, first.run, entry.when]
    text = " ".join([*about, entry.prediction, entry.note]).casefold()
    return all(word in text for word in words)


def _button(text: str, action: Callable[[], None]) -> widgets.Button:
    button = widgets.Button(description=text, layout={"width": "160px"})
    button.on_click(lambda _: action())
    return button
