"""Recorded and live measurements in a notebook."""

import dataclasses
import math
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import ipywidgets as widgets
import torch

from labkit import bench
from labkit.bench import Case, Record, entries, report, runner
from labkit.ui import entry_html, offers, stopwatch
from labkit.ui.charts import growth_chart, swept_methods
from labkit.ui.explorer import Explorer
from labkit.ui.labbook import BOOK, LabBook
from labkit.ui.offers import IN_THE_BOOK, NOT_SAVED, SHIPPED, Offer
from labkit.ui.picture import Picture, Sheet
from labkit.ui.text import Markdown

_DOUBLE_CLICK = 0.5  # seconds


def speeds(
    chapter: str, cases: Sequence[str] = (), methods: Sequence[str] = (), *, ratios: bool = True
) -> Markdown:
    """A table of the shipped recordings: the named cases and methods, or all of a chapter's."""
    text = report.comparison(bench.recordings(chapter), cases, methods, ratios)
    return _with_small_print(*text.rsplit("\n\n", 1))


def _with_small_print(table: str, origin: str) -> Markdown:
    return Markdown(f"{table}\n\n<small>{origin}</small>")


def errors(chapter: str, case: str, methods: Sequence[str]) -> Markdown:
    """How far some methods were from the right answer, in a shipped recording."""
    run = {r.method: r for r in report.best(report.latest(bench.recordings(chapter))[case])}
    rows = [(name, report.cell(run[name]), f"{run[name].error:.1e}") for name in methods]
    first = run[methods[0]]
    table = report.markdown_table([first.title, "time", "relative error"], rows)
    note = "The largest error of a bin, over the largest sum."
    return _with_small_print(table, f"{note} Measured on {first.origin}.")


def growth(chapter: str, cases: Mapping[int, str], label: str, title: str) -> Picture:
    """A chart of the shipped recordings of one problem, at the sizes that `cases` names."""
    last = report.latest(bench.recordings(chapter))
    return growth_chart({size: last[case] for size, case in cases.items()}, label, title)


class BenchmarkExplorer(Explorer):
    """Browses the shipped recordings of some cases and the reader's own, and measures on a GPU.

    `book` is the reader's lab book: its runs are offered too, and the Save button adds to it.
    `opens_on` names the case to show first.
    """

    def __init__(
        self,
        cases: Case | Sequence[Case],
        book: str | os.PathLike[str] = BOOK,
        *,
        opens_on: str | None = None,
    ) -> None:
        cases = [cases] if isinstance(cases, Case) else cases
        if not cases:
            raise ValueError("cases is empty; pass a chapter's benchmarks.CASES, or some of them")
        self._cases = {case.name: case for case in cases}
        if opens_on is not None and opens_on not in self._cases:
            raise ValueError(f"opens_on={opens_on!r} is not among the cases: {list(self._cases)}")
        self._book = LabBook(book, self._save)
        self.records: list[Record] = []
        self._unsaved: list[Record] = []
        self._offers: dict[str, Offer] = {}  # of the chosen case, newest first and ours last
        self._picked: dict[str, Offer | None] = {}  # what the reader last chose, by menu
        self._measured_at = -math.inf
        names = ("case", "run", "against", "sweep")
        self._case, self._run, self._against, self._swept = map(offers.wide_menu, names)
        self._numbers = widgets.HTML()
        self._offer(opens_on or cases[0].name)
        self._case.observe(lambda _: self._on_case(), "value")
        for menu in (self._run, self._against):
            menu.observe(lambda change: self._on_pick(change.owner), "value")
        controls = {"case": self._case, "run": self._run, "against": self._against}
        super().__init__(self._chart, **controls, swept=self._swept)

        gpu = torch.cuda.is_available()
        label = "Measure on this GPU" if gpu else "No GPU here: showing recordings"
        self._button = widgets.Button(description=label, disabled=not gpu)
        self._button.layout.width = "260px"
        self._button.on_click(lambda _: self._on_measure())
        self._progress = widgets.IntProgress(layout={"display": "none", "width": "99%"})
        bar = self.widget.children[0]
        bar.children += (self._book.prediction, self._button, self._progress)
        self.widget.children += (self._numbers, self._book.widget)

    def measure(self) -> None:
        """Measure the chosen case now: every method, and the chosen one at each block size."""
        case = self._cases[self._case.value]
        methods = [
            method if method.name == self._swept.value else dataclasses.replace(method, sweep=())
            for method in case.methods
        ]
        case = dataclasses.replace(case, methods=methods)
        self._progress.value, self._progress.max = 0, 1 + len(runner.jobs(case, sweep=True))
        self._progress.layout.display, self._button.disabled = None, True
        try:
            message = "Measuring… each method is compiled and checked first."
            with self._busy(message), stopwatch.one_at_a_time:
                run = []
                for record in bench.measure(case, sweep=True):
                    run.append(record)
                    self._progress.value += 1
                self._unsaved += run
        finally:
            self._progress.layout.display = "none"
            self._button.disabled = not torch.cuda.is_available()
        if not self.error:
            self._show(NOT_SAVED, run[0].run)

    def _on_measure(self) -> None:
        # The second half of a double click waits in the kernel's queue until the first is done.
        if time.monotonic() - self._measured_at > _DOUBLE_CLICK:
            self.measure()
            self._measured_at = time.monotonic()

    def _save(self) -> None:
        shown = self._offers.get(self._run.value)
        if shown and (saved := self._book.save(shown.entry.records)):
            self._unsaved = [r for r in self._unsaved if r.run != shown.entry.first.run]
            self._show(IN_THE_BOOK, saved)

    def _show(self, source: str, run: str) -> None:
        with self._together():
            self._offer(self._case.value, (source, run))
        self._picked["run"] = self._offers.get(self._run.value)
        self.redraw()

    def _on_case(self) -> None:
        if not self._held:
            with self._together():
                self._offer(self._case.value)

    def _on_pick(self, menu: widgets.Dropdown) -> None:
        if not self._held:
            self._picked[menu.description] = self._offers.get(menu.value)

    def _offer(self, name: str, run: tuple[str, str] | None = None) -> None:
        """Fill the menus for a case. They keep to the cards that the reader last chose."""
        wanted = {(case.chapter, case.name) for case in self._cases.values()}
        shipped = (r for r in bench.recordings() if (r.chapter, r.case) in wanted)
        everything = [
            *(Offer(NOT_SAVED, entry) for entry in entries.grouped(self._unsaved)),
            *(Offer(IN_THE_BOOK, e) for e in self._book.read() if e.key[1:] in wanted),
            *(Offer(SHIPPED, entry) for entry in entries.grouped(shipped)),
        ]
        self.records = [record for offer in everything[::-1] for record in offer.entry.records]
        saved = Counter(o.entry.first.case for o in everything if o.source == IN_THE_BOOK)
        marks = {case: f"[{count:,} in your book] " for case, count in saved.items()}
        titles = [(marks.get(n, "") + case.title, n) for n, case in self._cases.items()]
        offers.fill(self._case, titles, name)

        here = [offer for offer in everything if offer.entry.first.case == name]
        self._offers = offers.by_id(here)
        shown = next((o for o in here if (o.source, o.entry.first.run) == run), None)
        shown = shown or _like(self._picked.get("run"), here) or next(iter(here), None)
        other = self._rival(shown, here) if shown else None
        options = [(offer.label, key) for key, offer in self._offers.items()]
        keys: dict[Offer | None, str] = {offer: key for key, offer in self._offers.items()}
        offers.fill(self._run, options, keys.get(shown))
        offers.fill(self._against, [("nothing", ""), *options], keys.get(other))
        swept = [method.name for method in self._cases[name].methods if method.sweep]
        offers.fill_sweeps(
            self._swept, swept + swept_methods(r for o in here for r in o.entry.records)
        )

    def _rival(self, shown: Offer, here: Sequence[Offer]) -> Offer | None:
        """What to draw `shown` against: ours, until the reader says otherwise. Never its copy."""
        rivals = [offer for offer in here if _moment(offer) != _moment(shown)]
        if "against" not in self._picked:
            return next((offer for offer in rivals if offer.source == SHIPPED), None)
        return _like(self._picked["against"], rivals)

    def _chart(self, case: str, run: str | None, against: str | None, swept: str | None) -> Picture:
        chosen, shown = self._cases[case], self._offers.get(run or "")
        self._book.show(shown.entry.records if shown else None)
        if not shown:
            self._numbers.value = ""
            return Sheet(f"{chosen.title}: not measured yet", 0.1).finish()
        rival = self._offers.get(against or "") if against != run else None
        other = rival.entry if rival else None
        tried = {r.method for entry in (shown.entry, other) if entry for r in entry.records}
        remarks = [
            f"{method.name} is not in this run. It is checked and timed when you measure on a GPU."
            for method in chosen.methods
            if method.role == "reader" and method.name not in tried
        ]
        cards = {offer.entry.first.card for offer in self._offers.values()}
        picked = {offer.entry.first.card for offer in self._picked.values() if offer}
        remarks += [f"There is no run of this case on {card}." for card in sorted(picked - cards)]
        self._numbers.value = entry_html.STYLE + entry_html.numbers(shown.entry, other)
        return offers.chart(shown.entry, other, swept, chosen.memory_bound, remarks)


def _like(picked: Offer | None, here: Sequence[Offer]) -> Offer | None:
    """That very run if it is here, or else the newest from its card and its owner."""
    if picked is None:
        return None
    alike = [
        offer
        for offer in here
        if offer.entry.first.card == picked.entry.first.card
        and (offer.source == SHIPPED) == (picked.source == SHIPPED)
    ]
    itself = [offer for offer in alike if offer.entry.key == picked.entry.key]
    return next(iter(itself or alike), None)


def _moment(offer: Offer) -> object:
    """The same for a run and for a saved copy of it."""
    first = offer.entry.first
    return first.card, first.date, first.copy_us, first.median_us
