"""Menus that choose a run and another to draw it against, over the chart of the two."""

from collections import Counter
from collections.abc import Callable, Sequence

import ipywidgets as widgets

from labkit.bench import Case
from labkit.bench.labbook import display
from labkit.bench.labbook.comparisons import Comparison
from labkit.bench.labbook.entries import SHIPPED, ChartChoice, Entry
from labkit.ui.charts import comparison_chart, swept_methods
from labkit.ui.explorer import LABEL_STYLE, Explorer
from labkit.ui.picture import Picture, Sheet


def wide_menu(label: str) -> widgets.Dropdown:
    return widgets.Dropdown(description=label, style=LABEL_STYLE, layout={"width": "99%"})


def fill(menu: widgets.Dropdown, options: Sequence[tuple[str, object]], value: object) -> None:
    """Give a menu new (label, value) pairs, and choose `value` or else the first."""
    # A browser tells options apart by their labels alone.
    seen: Counter[str] = Counter()
    distinct = []
    for text, key in options:
        seen[text] += 1
        distinct.append((f"{text} ({seen[text]})" if seen[text] > 1 else text, key))
    values = [key for _, key in distinct]
    with menu.hold_sync():
        if tuple(distinct) != tuple(menu.options):
            menu.options = distinct
        menu.index = values.index(value) if value in values else 0 if values else None
    menu.send_state("index")  # even if this is the choice that the browser has just sent


class RunPicker(Explorer):
    """Its owner gives it entries with `list_runs`, and is told by `on_draw` of each new chart.

    When the entries change, it keeps to the cards that the reader last chose.
    """

    def __init__(self, on_draw: Callable[[], None]) -> None:
        self._case: Case | None = None
        self._entries: dict[object, Entry] = {}  # by key
        self._picked: dict[str, Entry | None] = {}  # what the reader last chose, by menu
        self.changed = False  # whether the reader has changed `choice`
        self._remark = ""  # on why the other run is not the one that was saved
        self._numbers, self._on_draw = widgets.HTML(), on_draw
        self._run, self._against, self._swept = map(wide_menu, ("run", "against", "sweep"))
        for menu in (self._run, self._against):
            menu.observe(lambda change: self._on_pick(change.owner), "value")
        for menu in (self._against, self._swept):
            menu.observe(self._on_change, "value")
        super().__init__(self._chart, run=self._run, against=self._against, swept=self._swept)

    def _under_the_controls(self) -> Sequence[widgets.Widget]:
        return self._status, self._image, self._numbers

    @property
    def shown(self) -> Entry | None:
        return self._entries.get(self._run.value)

    @property
    def choice(self) -> ChartChoice:
        """What is drawn with the run on show."""
        other = self._entries.get(self._against.value)
        return ChartChoice(other.digest if other else "", self._swept.value)

    def reopen(self, comparison: Comparison, rivals: Sequence[Entry]) -> None:
        """Draw just this comparison, whatever the reader chose before."""
        self._picked, self._remark = {"against": comparison.other}, comparison.remark
        self.changed = False
        with self._together():
            self.list_runs([comparison.entry], rivals)
            self._list_sweeps(comparison.swept)
        self.redraw()

    def list_runs(
        self,
        runs: Sequence[Entry],
        rivals: Sequence[Entry],
        case: Case | None = None,
        show: Entry | None = None,
    ) -> None:
        """Draw `show`, or another of `runs`, against one of `rivals`. `case` adds what it knows."""
        self._case, self._entries = case, {entry.key: entry for entry in (*rivals, *runs)}
        self._picked |= {"run": show} if show else {}
        shown = _like(self._picked.get("run"), runs) or next(iter(runs), None)
        # A run is drawn against ours until the reader says otherwise, but never against its copy.
        others = [each for each in rivals if shown and each.digest != shown.digest]
        ours = next((each for each in others if each.source == SHIPPED), None)
        other = _like(self._picked["against"], others) if "against" in self._picked else ours

        def option(entry: Entry) -> tuple[str, object]:
            of_case = "" if shown and entry.name == shown.name else f"{entry.name}, "
            return of_case + display.label(entry), entry.key

        with self._together():
            fill(self._run, [*map(option, runs)], shown and shown.key)
            fill(self._against, [("nothing", ()), *map(option, rivals)], other and other.key)
            self._list_sweeps(self._swept.value)
        self.redraw()

    def _on_pick(self, menu: widgets.Dropdown) -> None:
        if not self._held:
            self._picked[menu.description] = self._entries.get(menu.value)
            with self._together():
                self._list_sweeps(self._swept.value)

    def _on_change(self, _: object) -> None:
        if not self._held:
            self.changed, self._remark = True, ""

    def _list_sweeps(self, chosen: str | None) -> None:
        """Keep the chosen method if it is still there. A menu with no choice in it is hidden."""
        both = filter(None, [self.shown, self._entries.get(self._against.value)])
        methods = [m.name for m in self._case.methods if m.sweep] if self._case else []
        methods += swept_methods(record for entry in both for record in entry.records)
        fill(self._swept, [(name, name) for name in dict.fromkeys(methods)], chosen)
        self._swept.layout.display = None if len(self._swept.options) > 1 else "none"

    def _chart(self, run: object, against: object, swept: str | None) -> Picture:
        case, shown = self._case, self.shown
        other = self._entries.get(against) if against != run else None
        self._numbers.value = display.STYLE + display.numbers(shown, other) if shown else ""
        if not shown:
            return Sheet(f"{case.title}: not measured yet" if case else "No run", 0.1).finish()
        tried = {record.method for entry in (shown, other) if entry for record in entry.records}
        remarks = [
            f"{method.name} is not in this run. It is checked and timed when you measure on a GPU."
            for method in (case.methods if case else ())
            if method.role == "reader" and method.name not in tried
        ]
        cards = {entry.first.card for entry in self._entries.values()}
        picked = {entry.first.card for entry in self._picked.values() if entry}
        remarks += [f"There is no run of this case on {card}." for card in sorted(picked - cards)]
        return comparison_chart(Comparison(shown, other, swept, self._remark), remarks)

    def _update_stills(self) -> None:
        self._on_draw()


def _like(picked: Entry | None, entries: Sequence[Entry]) -> Entry | None:
    """That very entry if it is among these, or else the first from its card and its owner."""
    if picked is None:
        return None
    origin = picked.first.card, picked.source == SHIPPED
    alike = [each for each in entries if (each.first.card, each.source == SHIPPED) == origin]
    return min(alike, key=lambda entry: entry.key != picked.key, default=None)
