"""Which run an entry is drawn against, so that the view and an exported page draw one chart."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from labkit.bench.labbook.entries import ChartChoice, Entry, all_shipped

_LOST = "It was saved against a run that is not in this book, and that labkit does not ship."


class Comparison(NamedTuple):
    """An entry, and what else its chart has."""

    entry: Entry
    other: Entry | None
    swept: str | None  # the method to draw at each block size; None for the first that has several
    remark: str = ""


def comparisons(
    chosen: Iterable[Entry], book: Sequence[Entry], unsaved: Mapping[object, ChartChoice] = {}
) -> Iterator[Comparison]:
    """Each chosen entry as it was last saved, or as `unsaved` has it under its key.

    An entry that names no other run, or one that is gone, is drawn against ours of its case.
    """
    by_digest = cache(lambda: {entry.digest: entry for entry in (*all_shipped(), *book)})
    ours = {entry.name: entry for entry in reversed(all_shipped())}
    for entry in chosen:
        against, swept = unsaved.get(entry.key, entry.chart)
        other = by_digest().get(against) if against else None
        lost = bool(against and not other)
        if lost or against is None:
            other = ours.get(entry.name)
        itself = other is not None and other.digest == entry.digest
        yield Comparison(entry, None if itself else other, swept, _LOST if lost else "")
