"""A lab book as its reader sees it: entries, each a run with all that was written about it."""

import contextlib
import dataclasses
import datetime
import hashlib
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from labkit.bench.labbook.records import Record, append, expanded, recordings, scan

DEFAULT_BOOK = "labbook.jsonl"  # in the kernel's folder, which is the notebook's
SHIPPED, IN_THE_BOOK, NOT_SAVED = "shipped", "your book", "not saved"  # where an entry comes from

_MOST_PROBLEMS = 5
_watchers: dict[Path, list[weakref.WeakMethod[Callable[[], None]]]] = {}


class ChartChoice(NamedTuple):
    """What the reader chose to draw with a run. None stands for no choice."""

    against: str | None = None  # another entry's digest, or "" for nothing
    swept: str | None = None


NO_CHOICE = ChartChoice()


class Words(NamedTuple):
    """What the reader wrote at one time, and the chart that was on show."""

    saved: str | None
    prediction: str | None
    note: str | None
    chart: ChartChoice


@dataclass(frozen=True)
class Entry:
    """One run of one case, and the reader's words about it."""

    records: tuple[Record, ...]
    words: tuple[Words, ...]  # oldest first
    source: str = IN_THE_BOOK

    @property
    def first(self) -> Record:
        """The record to ask for what they all share: the run's id, the case and the card."""
        return self.records[0]

    @property
    def key(self) -> tuple[str, ...]:
        """Tells the entry from all others, and stays the same when a note is added."""
        return self.source, *_key(self.first)

    @cached_property
    def digest(self) -> str:
        """Stands for the measurements, so a run has the same one as every saved copy of it."""
        measured = sorted({ascii(_measurement(record)) for record in self.records})
        return hashlib.sha256(ascii((self.name, measured)).encode()).hexdigest()[:12]

    @property
    def is_ours(self) -> bool:
        """Whether labkit's authors measured it, and not the reader."""
        return all(r.shipped or _measurement(r) in _shipped_measurements() for r in self.records)

    @property
    def to_show(self) -> tuple[Record, ...]:
        """The records, with no copy to compare them with if a copy is no ceiling for the case."""
        said = self.first.memory_bound
        if said is None:  # an older book, so our recording of the case decides
            ours = shipped(self.first.chapter, self.first.case)
            said = all(entry.first.memory_bound is not False for entry in ours)
        if said:
            return self.records
        return tuple(dataclasses.replace(record, copy_us=None) for record in self.records)

    @property
    def chart(self) -> ChartChoice:
        """The last choice that was saved."""
        return next((w.chart for w in reversed(self.words) if w.chart != NO_CHOICE), NO_CHOICE)

    @property
    def name(self) -> str:
        """The case, as the command line spells it."""
        return f"{self.first.chapter}/{self.first.case}"

    @property
    def when(self) -> str:
        """When it was saved or, if the book does not say, when it was measured."""
        saved = self.first.saved
        return f"saved {_minute(saved)}" if saved else f"measured {_minute(self.first.date)}"

    @property
    def prediction(self) -> str:
        return self._joined("prediction")

    @property
    def note(self) -> str:
        return self._joined("note")

    @property
    def gap(self) -> str:
        """A warning if the run was cut short, and else nothing."""
        have, whole = len(self.records), self.first.run_size or 0
        return (
            f"Incomplete: only {have} of this run's {whole} measurements." if have < whole else ""
        )

    def _joined(self, field: str) -> str:
        """What was saved with the run, and then each addition, after its date."""
        lines = []
        for saved, text in dict.fromkeys((w.saved, getattr(w, field)) for w in self.words):
            if text:
                later = saved and saved != self.first.saved
                lines.append(f"Added {_minute(saved or '')}: {text}" if later else text)
        return "\n".join(lines)


class Contents(NamedTuple):
    entries: tuple[Entry, ...]  # newest first
    problems: tuple[str, ...]  # the first few bad lines, and how many more there are


def grouped(records: Iterable[Record], source: str = IN_THE_BOOK) -> list[Entry]:
    """Entries, newest first. A measurement that is there twice, as in joined books, counts once."""
    runs: dict[tuple[str, str, str], list[Record]] = {}
    for record in records:
        runs.setdefault(_key(record), []).append(record)
    entries = []
    for run in runs.values():
        measurements: dict[object, Record] = {}
        for record in run:
            measurements.setdefault(_measurement(record), record)
        words = sorted(
            dict.fromkeys(map(_words, run)), key=lambda words: _in_utc(words.saved or "")
        )
        entries.append(Entry(tuple(measurements.values()), tuple(words), source))
    return sorted(entries, key=lambda entry: _in_utc(entry.first.saved or entry.first.date))[::-1]


@cache
def all_shipped() -> Sequence[Entry]:
    """labkit's own recordings, newest first."""
    return grouped(recordings(), SHIPPED)


@cache
def shipped(chapter: str, case: str) -> Sequence[Entry]:
    """labkit's own recordings of one case."""
    return [entry for entry in all_shipped() if entry.name == f"{chapter}/{case}"]


@cache
def _shipped_measurements() -> frozenset[object]:
    return frozenset(map(_measurement, recordings()))


def load(path: str | os.PathLike[str]) -> Contents:
    """A book's entries. The file is read once, and again only when it has changed."""
    file = expanded(path)
    status = file.stat()
    return _load(file, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=2)
def _load(path: Path, version: tuple[int, ...]) -> Contents:
    records, problems = scan(path)
    if (more := len(problems) - _MOST_PROBLEMS) > 1:
        problems[_MOST_PROBLEMS:] = [f"... and {more:,} more lines"]
    return Contents(tuple(grouped(records)), tuple(problems))


def find(path: str | os.PathLike[str], run: Sequence[Record]) -> Entry | None:
    """The book's entry with just these measurements, if there is one."""
    book, wanted = load(path).entries if expanded(path).exists() else (), Entry(tuple(run), ())
    return next((e for e in book if e.name == wanted.name and e.digest == wanted.digest), None)


def save(
    path: str | os.PathLike[str],
    run: Sequence[Record],
    prediction: str,
    note: str,
    chart: ChartChoice = NO_CHOICE,
) -> Entry:
    """Append a run as a new entry, under an id of its own."""
    size = max(len(set(map(_measurement, run))), run[0].run_size or 0)
    stamp = {"run": uuid.uuid4().hex[:12], "run_size": size, **_now(prediction, note, chart)}
    stamp["shipped"] = Entry(tuple(run), ()).is_ours or None
    records = [dataclasses.replace(record, **stamp) for record in run]
    _append(path, records)
    return grouped(records)[0]


def add_words(
    path: str | os.PathLike[str],
    entry: Entry,
    prediction: str,
    note: str,
    chart: ChartChoice = NO_CHOICE,
) -> None:
    """Add to an entry. A book only grows, so this is its first record again, with the new words."""
    _append(path, [dataclasses.replace(entry.first, **_now(prediction, note, chart))])


def merge(path: str | os.PathLike[str], other: str | os.PathLike[str]) -> str:
    """Add what only the `other` book has, and say what that was. That book is not changed."""
    records, problems = scan(other)
    if problems and not records:
        raise ValueError(problems[0])
    have = scan(path)[0] if expanded(path).exists() else []
    known = {_line_key(record) for record in have}
    new = [record for record in records if _line_key(record) not in known]
    _append(path, new)
    changed = {_key(record) for record in new}
    added = changed - {_key(record) for record in have}
    counts = f"{len(added):,} new, and {len(changed - added):,} of yours with more notes or times"
    return "\n".join([f"Entries from {other}: {counts}.", *problems])


def watch(path: str | os.PathLike[str], method: Callable[[], None]) -> None:
    """Call `method` whenever this process saves an entry or words to that book."""
    _watchers.setdefault(expanded(path).absolute(), []).append(weakref.WeakMethod(method))


def _append(path: str | os.PathLike[str], records: Sequence[Record]) -> None:
    append(path, records)
    for watcher in _watchers.get(expanded(path).absolute(), []):
        if method := watcher():
            method()


def _now(prediction: str, note: str, chart: ChartChoice) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    return {"saved": now, "prediction": prediction or None, "note": note or None, **chart._asdict()}


def _key(record: Record) -> tuple[str, str, str]:
    return record.run, record.chapter, record.case


def _line_key(record: Record) -> object:
    return _key(record), _measurement(record), _words(record)


def _words(record: Record) -> Words:
    chart = ChartChoice(record.against, record.swept)
    return Words(record.saved, record.prediction, record.note, chart)


def _measurement(record: Record) -> object:
    config, us = tuple(sorted((record.config or {}).items())), float(record.median_us or 0)
    return record.method, config, record.status, us, record.card, record.date


def _in_utc(date: str) -> str:
    """A date in a form that sorts. What is not an ISO 8601 time with a zone is left as it is."""
    with contextlib.suppress(ValueError, OverflowError):
        if (time := datetime.datetime.fromisoformat(date)).tzinfo:
            return f"{time.astimezone(datetime.UTC):%Y-%m-%dT%H:%M:%S.%f} UTC"
    return date


def _minute(date: str) -> str:
    utc = _in_utc(date)
    return date if utc == date else f"{utc[:10]} {utc[11:16]} UTC"
