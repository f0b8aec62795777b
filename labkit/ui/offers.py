"""Runs as choices in a menu, and the chart of those that are chosen."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import ipywidgets as widgets

from labkit.bench.entries import Entry
from labkit.ui.charts import run_chart
from labkit.ui.explorer import choice
from labkit.ui.picture import Picture

SHIPPED, IN_THE_BOOK, NOT_SAVED = "shipped", "your book", "not saved"


@dataclass(frozen=True, eq=False)
class Offer:
    source: str  # one of the three above
    entry: Entry

    @property
    def label(self) -> str:
        """It depends on no other entry, so it stays the same when books are joined."""
        entry, first = self.entry, self.entry.first
        if self.source == SHIPPED:
            return f"{SHIPPED}: {first.card}, {first.date[:10]}"
        words = " ".join(" ".join(w.note or w.prediction or "" for w in entry.words).split())
        quoted = f" “{words[:40]}{'…' * (len(words) > 40)}”" if words else ""
        about = f"{first.card}, {entry.when}{', incomplete' * bool(entry.gap)}"
        return f"{self.source}: {about} [{first.run[:6]}]{quoted}"


def by_id(offers: Iterable[Offer]) -> dict[str, Offer]:
    """An id that is taken gets a star, since a book may hold a run with a shipped run's id."""
    found: dict[str, Offer] = {}
    for offer in offers:
        key = offer.entry.first.run
        while not key or key in found:
            key += "*"
        found[key] = offer
    return found


def wide_menu(label: str) -> widgets.Dropdown:
    menu = choice(label, [])
    menu.layout.width = "99%"
    return menu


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


def fill_sweeps(menu: widgets.Dropdown, methods: Sequence[str]) -> None:
    """Keep the chosen method if it is there. A menu with no choice in it is hidden."""
    fill(menu, [(method, method) for method in dict.fromkeys(methods)], menu.value)
    menu.layout.display = None if len(menu.options) > 1 else "none"


def chart(
    entry: Entry,
    other: Entry | None,
    swept: str | None,
    ceiling: bool = True,
    remarks: Sequence[str] = (),
) -> Picture:
    gaps = [entry.gap, f"The other run: {other.gap}" if other and other.gap else ""]
    against = other.records if other else ()
    return run_chart(entry.records, swept, ceiling, against, [*filter(None, gaps), *remarks])
