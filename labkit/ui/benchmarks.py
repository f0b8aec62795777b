"""Recorded and live measurements in a notebook."""

import dataclasses
import math
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import ipywidgets as widgets

from labkit import bench, sim
from labkit.bench import Case, Record, report, runner
from labkit.bench.labbook import display, entries
from labkit.bench.labbook.entries import DEFAULT_BOOK, IN_THE_BOOK, NO_CHOICE, NOT_SAVED, Entry
from labkit.ui import stopwatch
from labkit.ui.charts import growth_chart
from labkit.ui.explorer import as_text, column, row
from labkit.ui.forms import MeasureBar, SaveForm, read_book
from labkit.ui.live import Live
from labkit.ui.picture import Picture
from labkit.ui.run_picker import RunPicker, fill, wide_menu
from labkit.ui.text import Markdown, describe, table, with_note

_DOUBLE_CLICK = 0.5  # seconds


def speeds(
    chapter: str, cases: Sequence[str] = (), methods: Sequence[str] = (), *, ratios: bool = True
) -> Markdown:
    """A table of the shipped recordings: the named cases and methods, or all of a chapter's."""
    return with_note(*report.comparison(bench.recordings(chapter), cases, methods, ratios))


def errors(chapter: str, case: str, methods: Sequence[str]) -> Markdown:
    """How far some methods were from the right answer, in a shipped recording."""
    run = {r.method: r for r in report.best(report.recorded(chapter, case))}
    rows = [(name, report.cell(run[name]), f"{run[name].error:.1e}") for name in methods]
    first = run[methods[0]]
    note = f"The largest error of a bin, over the largest sum. Measured on {first.origin}."
    return table([first.title, "time", "relative error"], rows, note)


def growth(chapter: str, cases: Mapping[int, str], label: str, title: str) -> Picture:
    """A chart of the shipped recordings of one problem, at the sizes that `cases` names."""
    return growth_chart({n: report.recorded(chapter, cases[n]) for n in cases}, label, title)


class BenchmarkExplorer(Live):
    """Browses the shipped recordings of some cases and the reader's own, and measures on a GPU.

    `book` is the reader's lab book: its runs are listed too, and the Save button adds to it.
    `opens_on` names the case to show first.
    """

    def __init__(
        self,
        cases: Case | Sequence[Case],
        book: str | os.PathLike[str] = DEFAULT_BOOK,
        *,
        opens_on: str | None = None,
    ) -> None:
        cases = [cases] if isinstance(cases, Case) else cases
        if not cases:
            raise ValueError("cases is empty; pass a chapter's benchmarks.CASES, or some of them")
        self._cases = {case.name: case for case in cases}
        if opens_on is not None and opens_on not in self._cases:
            raise ValueError(f"opens_on={opens_on!r} is not among the cases: {list(self._cases)}")
        self._unsaved: list[Record] = []  # measured here
        self._measured_at = -math.inf
        self._entry, self._failure, self._problems = (widgets.HTML() for _ in range(3))
        self.case, self.runs = wide_menu("case"), RunPicker(self._on_draw)
        self.form = SaveForm(book, "Save this run to your lab book", self._on_save)
        gpu = stopwatch.gpu()
        label = "Measure on this GPU" if gpu else "No GPU here: showing recordings"
        self.bar = MeasureBar(label, self._on_measure)
        self.bar.start.disabled = not gpu
        above = row(self.form.prediction), self.bar.widget, self._failure, self.case
        self.widget = column(
            *above, self.runs.widget, self._entry, self.form.widget, self._problems
        )
        self.case.observe(self._on_case, "value")
        self._list_runs(opens_on or cases[0].name)

    def measure(self) -> None:
        """Measure the chosen case now: every method, and the chosen one at each block size."""
        case, swept = self._cases[self.case.value], self.runs.controls["swept"].value
        methods = [m if m.name == swept else dataclasses.replace(m, sweep=()) for m in case.methods]
        case, run = dataclasses.replace(case, methods=methods), []
        size, self._failure.value = 1 + len(runner.jobs(case, sweep=True)), ""
        self.bar.show(0, size)
        try:
            with sim.no_other_fake_gpu():
                for record in bench.measure(case, sweep=True):
                    run.append(record)
                    self.bar.show(len(run), size - len(run))
        except Exception as error:
            self._failure.value = as_text(describe(error), error=True)
        else:
            self._unsaved += run
            self._list_runs(case.name, entries.grouped(run, NOT_SAVED)[0])
        finally:
            self.bar.show(0, 0)

    def _on_measure(self) -> None:
        # The second half of a double click waits in the kernel's queue until the first is done.
        if time.monotonic() - self._measured_at > _DOUBLE_CLICK:
            self.measure()
            self._measured_at = time.monotonic()

    def _on_case(self, _: object) -> None:
        self._list_runs(self.case.value)

    def _on_save(self, entry: Entry) -> None:
        saved = {run[0].run for run in self.form.saved}
        self._unsaved = [record for record in self._unsaved if record.run not in saved]
        self._list_runs(self.case.value, entry)

    def _list_runs(self, chosen: str, show: Entry | None = None) -> None:
        """Fill the menus with the chosen case's runs: the newest first, and ours last."""
        case, book = self._cases[chosen], read_book(self.form.path, self._problems)
        saved, titles = Counter(entry.name for entry in book), []
        for name, each in self._cases.items():
            count = saved[f"{each.chapter}/{name}"]
            titles.append((f"[{count:,} in your book] {each.title}" if count else each.title, name))
        self.case.unobserve(self._on_case, "value")  # new labels are no new choice
        fill(self.case, titles, case.name)
        self.case.observe(self._on_case, "value")
        shipped = entries.shipped(case.chapter, case.name)
        everything = [*entries.grouped(self._unsaved, NOT_SAVED), *book, *shipped]
        runs = [entry for entry in everything if entry.name == f"{case.chapter}/{case.name}"]
        self.runs.list_runs(runs, runs, case, show)

    def _on_draw(self) -> None:
        shown = self.runs.shown
        entry = shown if shown and shown.source == IN_THE_BOOK else None
        self._entry.value = display.summary(entry) if entry else ""
        # A later note leaves the chart as it was saved, unless the reader has changed it.
        chart = NO_CHOICE if entry and not self.runs.changed else self.runs.choice
        self.form.show([shown.records] if shown and not entry else [], entry, chart)
        self.form.outcome.value = ""
        self._update_stills()

    def still(self) -> tuple[str, Picture | None]:
        return self.runs.still()
