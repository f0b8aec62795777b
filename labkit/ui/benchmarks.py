"""Recorded and live measurements in a notebook."""

import dataclasses
from collections.abc import Mapping, Sequence

import ipywidgets as widgets
import torch

from labkit import bench
from labkit.bench import Case, Record, report, runner
from labkit.ui.charts import growth_chart, run_chart
from labkit.ui.explorer import Explorer, choice
from labkit.ui.picture import Picture, Sheet
from labkit.ui.text import Markdown


def speeds(
    chapter: str, cases: Sequence[str] = (), methods: Sequence[str] = (), *, ratios: bool = True
) -> Markdown:
    """A table of the shipped recordings: the named cases and methods, or all of a chapter's."""
    return Markdown(report.comparison(bench.recordings(chapter), cases, methods, ratios))


def errors(chapter: str, case: str, methods: Sequence[str]) -> Markdown:
    """How far some methods were from the right answer, in a shipped recording."""
    run = {r.method: r for r in report.best(report.latest(bench.recordings(chapter))[case])}
    rows = [(name, report.cell(run[name]), f"{run[name].error:.1e}") for name in methods]
    first = run[methods[0]]
    table = report.markdown_table([first.title, "time", "relative error"], rows)
    note = "The largest error of a bin, over the largest sum."
    return Markdown(f"{table}\n\n{note} Measured on {first.origin}.")


def growth(chapter: str, cases: Mapping[int, str], label: str, title: str) -> Picture:
    """A chart of the shipped recordings of one problem, at the sizes that `cases` names."""
    last = report.latest(bench.recordings(chapter))
    return growth_chart({size: last[case] for size, case in cases.items()}, label, title)


class BenchmarkExplorer(Explorer):
    """Browses the recordings of some cases and, with a GPU, measures them now."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = {case.name: case for case in cases}
        self.records = [r for r in bench.recordings(cases[0].chapter) if r.case in self._cases]
        self._case = choice("case", [(case.title, case.name) for case in cases])
        self._run, self._swept = choice("run", []), choice("sweep", [])
        self._case.layout.width = self._run.layout.width = "600px"
        self._offer()
        self._case.observe(lambda _: self._switch_case(), "value")
        super().__init__(self._chart, case=self._case, swept=self._swept, run=self._run)

        gpu = torch.cuda.is_available()
        label = "Measure on this GPU" if gpu else "No GPU here: showing recordings"
        self._button = widgets.Button(
            description=label, disabled=not gpu, layout={"width": "290px"}
        )
        self._button.on_click(lambda _: self.measure())
        self._progress = widgets.IntProgress(layout={"display": "none", "width": "290px"})
        self.widget.children[0].children += (self._button, self._progress)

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
                self.records += run
        finally:
            self._progress.layout.display = "none"
            self._button.disabled = not torch.cuda.is_available()
        if not self.error:
            self._switch_case()
            self.redraw()

    def _runs(self, case: str) -> list[list[Record]]:
        return report.runs(r for r in self.records if r.case == case)

    def _offer(self) -> None:
        """Fill the other two lists for the chosen case: newest run first."""
        runs = self._runs(self._case.value)[::-1]
        self._run.options = [(f"{run[0].origin} {run[0].date[11:16]}", run[0].run) for run in runs]
        self._run.index = 0 if runs else None
        swept = [m.name for m in self._cases[self._case.value].methods if m.sweep]
        chosen, self._swept.options = self._swept.value, swept
        self._swept.value = chosen if chosen in swept else next(iter(swept), None)

    def _switch_case(self) -> None:
        with self._together():
            self._offer()

    def _chart(self, case: str, swept: str | None, run: str | None) -> Picture:
        for records in self._runs(case):
            if records[0].run == run:
                return run_chart(records, swept, self._cases[case].memory_bound)
        return Sheet(f"{self._cases[case].title}: not measured yet", 0.1).finish()
