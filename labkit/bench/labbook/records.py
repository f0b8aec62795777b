"""The lab book's file format: JSON Lines, one measurement a line. See docs/lab-book.md."""

import codecs
import contextlib
import dataclasses
import fcntl
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

FORMAT = 1
RECORDINGS = Path(__file__).parents[1] / "recordings"
_BAD = (TypeError, ValueError, RecursionError, OverflowError)
_SHORTEST_US, _LONGEST_US = 1e-6, 1e12  # a picosecond, and eleven days


@dataclass(frozen=True, kw_only=True)
class Record:
    """One method on one case. The records of a `run` were measured together."""

    format: int = FORMAT
    run: str
    run_size: int | None = None  # how many records the run has when it is whole
    date: str
    card: str
    versions: dict[str, str]
    chapter: str
    case: str
    title: str
    bytes: int
    memory_bound: bool | None = None  # as in its Case. Before labkit 0.3 it was not recorded.
    method: str
    role: str
    config: dict[str, int] | None = None  # None: the method chose for itself
    clock: str
    cache: str
    status: str = "ok"  # or "wrong", "failed", "missing" or "skipped", with a reason and no time
    reason: str | None = None
    median_us: float | None = None
    p10_us: float | None = None
    p90_us: float | None = None
    repeats: int | None = None
    copy_us: float | None = None
    error: float | None = None
    extra_bytes: int | None = None  # peak memory beyond the inputs and the result
    code: str | None = None  # labkit 0.1 kept a digest of its kernels here
    shipped: bool | None = None  # True for the reader's copy of one of labkit's recordings
    saved: str | None = None  # when the reader saved it, with these words and this chart:
    prediction: str | None = None
    note: str | None = None
    against: str | None = None  # the digest of the entry that it was drawn against, or ""
    swept: str | None = None  # the method that was drawn at each block size

    @property
    def ratio(self) -> float | None:
        """Its time over that of a plain copy of the same bytes."""
        return self.median_us / self.copy_us if self.median_us and self.copy_us else None

    @property
    def machine(self) -> str:
        """The card and the versions that it was measured on."""
        versions = ", ".join(f"{name} {self.versions.get(name)}" for name in ("torch", "triton"))
        if ours := self.versions.get("triton-labkit"):
            versions += f", labkit {ours}"
        return f"{self.card}, {versions}"

    @property
    def origin(self) -> str:
        """Where and when it was measured."""
        return f"{self.machine}, {self.date[:10]}"


def expanded(path: str | os.PathLike[str]) -> Path:
    """`path`, with a leading `~` spelt out."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError(f"{path} starts in the home of a user who does not exist") from None


def append(path: str | os.PathLike[str], records: Iterable[Record]) -> None:
    """Add records to the end of a lab book, creating it if need be: all of them, or none."""
    lines = b"".join(map(_line, records))
    with open(expanded(path), "a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        if not _starts_like_a_book(os.pread(file.fileno(), 2**20, 0)):
            raise ValueError(f"{path} is not a lab book, so nothing was added; name another file")
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            lines = b"\n" + lines
        try:
            while lines:
                lines = lines[file.write(lines) :]
            os.fsync(file.fileno())
        except BaseException:  # a full disk, say: take back our own half, while we hold the lock
            with contextlib.suppress(OSError):
                file.truncate(size)
            raise


def _line(record: Record) -> bytes:
    fields = {"config": None} | {k: v for k, v in vars(record).items() if v is not None}
    try:
        _parse(fields)
    except ValueError as error:
        raise ValueError(f"the record of {record.method!r} cannot be written: {error}") from None
    return json.dumps(fields, sort_keys=True).encode() + b"\n"


def _starts_like_a_book(start: bytes) -> bool:
    """A lab book starts with a record, or with a line that was cut short, or is empty."""
    first_bytes = start.removeprefix(codecs.BOM_UTF8).strip()[:8]
    return b'"chapter":' in start or b'{"bytes"'.startswith(first_bytes)


def read(path: str | os.PathLike[str]) -> list[Record]:
    """Every good record of a lab book. A bad line is skipped, with a warning that numbers it."""
    records, problems = scan(path)
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return records


def scan(path: str | os.PathLike[str]) -> tuple[list[Record], list[str]]:
    """The good records, and what is wrong with each bad line."""
    records, problems = [], []
    for number, line in enumerate(expanded(path).read_bytes().splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                records.append(_parse(json.loads(text)))
        except json.JSONDecodeError:
            records += (whole := list(_salvaged(text)))
            outcome = f"is not valid JSON; kept the whole records in it ({len(whole)})"
            problems.append(f"line {number} {outcome if whole else 'skipped: not valid JSON'}")
        except UnicodeDecodeError:
            problems.append(f"line {number} skipped: cannot decode it; save the file as UTF-8")
        except _BAD as error:
            problems.append(f"line {number} skipped: {error}")
    if problems and not records:
        return [], [f"{path} is not a lab book of one record a line ({problems[0]})"]
    return records, [f"{path}, {problem}" for problem in problems]


def _salvaged(line: str) -> Iterator[Record]:
    """Joining two books puts records on one line, if the first does not end with a newline."""
    for start in re.finditer(r'\{\s*"', line):
        with contextlib.suppress(*_BAD):
            yield _parse(json.JSONDecoder().raw_decode(line, start.start())[0])


def _parse(fields: Any) -> Record:
    if not isinstance(fields, dict) or "format" not in fields:
        raise ValueError("not a record with a format number")
    if _is_whole_number(fields["format"]) and fields["format"] > FORMAT:
        raise ValueError(f"format {fields['format']} needs a newer labkit; this one reads {FORMAT}")
    if absent := _REQUIRED - fields.keys():
        raise ValueError(f"it has no {min(absent)!r}")
    known = {name: value for name, value in fields.items() if name in _RULES}
    for name, value in known.items():
        fits, wanted = _RULES[name]
        if not fits(value) and not (value is None and name in _OPTIONAL):
            raise ValueError(f"{name}={value!r:.80} is not a valid value; it must be {wanted}")
    return Record(**known)


def _is_text(value: object) -> bool:
    # JSON can spell half of a surrogate pair, which no screen or file can hold.
    return isinstance(value, str) and (value.isascii() or not re.search("[\ud800-\udfff]", value))


def _is_whole_number(value: object) -> bool:
    return isinstance(value, int) and abs(value) < 2**63


def _is_size(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= sys.float_info.max


def _is_time(value: object) -> bool:
    return isinstance(value, int | float) and (value == 0 or _SHORTEST_US <= value <= _LONGEST_US)


def _names_to(fits: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda v: isinstance(v, dict) and all(map(_is_text, v)) and all(map(fits, v.values()))


# What each field may hold: a test, and the same in words.
_FIELDS = dataclasses.fields(Record)
_RULES: dict[str, tuple[Callable[[object], bool], str]] = {
    **{field.name: (_is_text, "text, of whole characters") for field in _FIELDS},
    **dict.fromkeys(
        ("format", "run_size", "bytes", "repeats", "extra_bytes"),
        (_is_whole_number, "a whole number, with no point or quotes"),
    ),
    **dict.fromkeys(
        ("median_us", "p10_us", "p90_us", "copy_us"),
        (_is_time, f"a time from {_SHORTEST_US:g} to {_LONGEST_US:g} µs"),
    ),
    **dict.fromkeys(("memory_bound", "shipped"), (lambda v: isinstance(v, bool), "true or false")),
    "error": (_is_size, "a finite number, 0 or more"),
    "versions": (_names_to(_is_text), "names, each with text"),
    "config": (_names_to(_is_whole_number), "names, each with a whole number"),
}
_REQUIRED = {field.name for field in _FIELDS if field.default is dataclasses.MISSING}
_OPTIONAL = {field.name for field in _FIELDS if field.default is None}


@cache
def _shipped() -> tuple[Record, ...]:
    return tuple(record for path in sorted(RECORDINGS.glob("*.jsonl")) for record in read(path))


def recordings(chapter: str | None = None) -> list[Record]:
    """The measurements that ship with labkit, of one chapter or of all."""
    return [record for record in _shipped() if chapter in (None, record.chapter)]
