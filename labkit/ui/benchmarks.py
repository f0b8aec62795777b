"""Recorded and live measurements in a notebook."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

import ipywidgets as widgets
import torch

from labkit import bench
from labkit.bench import Case, Record, report, runner
from labkit.ui.charts import growth_chart, run_chart
from labkit.ui.explorer import Explorer, choice
from labkit.ui.labbook import BOOK, LabBook
from labkit.ui.picture import Picture, Sheet
from labkit.ui.text import Markdown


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
    """

    def __init__(self, cases: Case | Sequence[Case], book: str | os.PathLike[str] = BOOK) -> None:
        cases = [cases] if isinstance(cases, Case) else cases
        if not cases:
            raise ValueError("cases is empty; pass a chapter's benchmarks.CASES, or some of them")
        self._cases = {case.name: case for case in cases}
        self._book = LabBook(book, self._save)
        self.records: list[Record] = []
        self._unsaved: list[Record] = []
        self._runs: dict[str, list[Record]] = {}  # of the chosen case, by id
        self._own_cards: dict[str, str] = {}  # of those that are the reader's
        self._case = choice("case", [(case.title, case.name) for case in cases])
        self._run, self._against, self._swept = (choice(n, []) for n in ("run", "against", "sweep"))
        for menu in (self._case, self._run, self._against):
            menu.layout.width = "600px"
        self._offer()
        self._case.observe(lambda _: self._switch_case(), "value")
        controls = {"case": self._case, "swept": self._swept, "run": self._run}
        super().__init__(self._chart, **controls, against=self._against)

        gpu = torch.cuda.is_available()
        label = "Measure on this GPU" if gpu else "No GPU here: showing recordings"
        self._button = widgets.Button(
            description=label, disabled=not gpu, layout={"width": "290px"}
        )
        self._button.on_click(lambda _: self.measure())
        self._progress = widgets.IntProgress(layout={"display": "none", "width": "290px"})
        bar = self.widget.children[0]
        bar.children += (self._book.prediction, self._button, self._progress)
        self.widget.children += (self._book.widget,)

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
            with self._busy("Measuring… each method is compiled and checked first."):
                run = []
                for record in bench.measure(case, sweep=True):
                    run.append(record)
                    self._progress.value += 1
                self._unsaved += run
        finally:
            self._progress.layout.display = "none"
            self._button.disabled = not torch.cuda.is_available()
        if not self.error:
            self._switch_case(run[0].run)
            self.redraw()

    def _save(self) -> None:
        shown = self._runs.get(self._run.value)
        if saved := self._book.save(shown):
            self._unsaved = [r for r in self._unsaved if r.run != self._run.value]
            self._switch_case(saved)
            self.redraw()

    def _offer(self, first: str | None = None) -> None:
        """Fill the other lists for the chosen case, newest run first. The book is read afresh."""
        case = self._cases[self._case.value]
        sources = {
            "shipped": bench.recordings(),
            "your book": self._book.read(),
            "not saved": self._unsaved,
        }
        wanted = {(case.chapter, case.name) for case in self._cases.values()}
        # The reader's own cards stay on show from case to case.
        cards = [self._own_cards.get(menu.value) for menu in (self._run, self._against)]
        self.records, self._runs, self._own_cards, labels = [], {}, {}, {}
        for source, records in sources.items():
            ours = [r for r in records if (r.chapter, r.case) in wanted]
            self.records += ours
            runs = report.runs(r for r in ours if r.case == case.name)
            for number, run in enumerate(sorted(runs, key=lambda run: run[0].date), 1):
                self._runs[run[0].run] = run
                labels[run[0].run] = _label(source, number if len(runs) > 1 else 0, run[0])
                if source != "shipped":
                    self._own_cards[run[0].run] = run[0].card
        options = [(label, run) for run, label in reversed(labels.items())]
        self._run.options, self._against.options = options, [("nothing", ""), *options]
        newest = {card: run for run, card in self._own_cards.items()}
        shown = first or newest.get(cards[0] or "") or next(reversed(labels), None)
        shipped = next((run for run in labels if run not in self._own_cards), "")
        other = newest.get(cards[1] or "", shipped)
        self._run.value = shown
        self._against.value = other if self._differ(shown, other) else ""
        swept = [m.name for m in case.methods if m.sweep]
        chosen, self._swept.options = self._swept.value, swept
        self._swept.value = chosen if chosen in swept else next(iter(swept), None)

    def _differ(self, *runs: str | None) -> bool:
        """Whether these are different measurements, and not one that was saved again."""
        firsts = [self._runs[run][0] for run in runs if run in self._runs]
        return len({(r.card, r.date, r.copy_us) for r in firsts}) > 1

    def _switch_case(self, first: str | None = None) -> None:
        with self._together():
            self._offer(first)

    def _chart(self, case: str, swept: str | None, run: str | None, against: str | None) -> Picture:
        records = self._runs.get(run or "")
        self._book.show(records)
        if not records:
            return Sheet(f"{self._cases[case].title}: not measured yet", 0.1).finish()
        other = self._runs.get(against or "", []) if against != run else []
        remarks = [
            f"{method.name} is not in this run. It is checked and timed when you measure on a GPU."
            for method in self._cases[case].methods
            if method.role == "reader" and method.name not in {r.method for r in records}
        ]
        return run_chart(records, swept, self._cases[case].memory_bound, other, remarks)


def _label(source: str, number: int, record: Record) -> str:
    words = " ".join((record.note or record.prediction or "").split())
    label = f"{source}: {record.card}, {record.date[:10]} {record.date[11:16]}"
    return label + f" (#{number})" * bool(number) + f" “{words[:60]}”" * bool(words)
