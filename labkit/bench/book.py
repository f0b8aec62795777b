"""The lab book's file format: JSON Lines, one measurement a line. See docs/benchmarks.md."""

import contextlib
import dataclasses
import fcntl
import json
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

FORMAT = 1
RECORDINGS = Path(__file__).with_name("recordings")
_BAD = (TypeError, ValueError, RecursionError, OverflowError)


@dataclass(frozen=True, kw_only=True)
class Record:
    """One method on one case. The records of a `run` were measured together."""

    format: int = FORMAT
    run: str
    date: str
    card: str
    versions: dict[str, str]
    chapter: str
    case: str
    title: str
    bytes: int
    method: str
    role: str
    config: dict[str, int] | None = None  # None: the method chose for itself
    clock: str
    cache: str
    status: str = "ok"  # or "wrong", "failed" or "missing", with a reason and no time
    reason: str | None = None
    median_us: float | None = None
    p10_us: float | None = None
    p90_us: float | None = None
    repeats: int | None = None
    copy_us: float | None = None
    error: float | None = None
    extra_bytes: int | None = None  # peak memory beyond the inputs and the result
    code: str | None = None  # labkit 0.1 kept a digest of its kernels here
    prediction: str | None = None  # the reader's words, the same in every record of a run
    note: str | None = None

    @property
    def ratio(self) -> float | None:
        """Its time over that of a plain copy of the same bytes."""
        return self.median_us / self.copy_us if self.median_us and self.copy_us else None

    @property
    def origin(self) -> str:
        """Where and when it was measured."""
        versions = ", ".join(f"{name} {self.versions.get(name)}" for name in ("torch", "triton"))
        if ours := self.versions.get("triton-labkit"):
            versions += f", labkit {ours}"
        return f"{self.card}, {versions}, {self.date[:10]}"


_FIELDS = {field.name: field for field in dataclasses.fields(Record)}


def append(path: str | os.PathLike[str], records: Iterable[Record]) -> None:
    """Add records to the end of a lab book, creating it if need be."""
    lines = []
    for record in records:
        fields = {k: v for k, v in dataclasses.asdict(record).items() if v is not None}
        lines.append(json.dumps({"config": None} | fields, allow_nan=False, sort_keys=True) + "\n")
    with open(path, "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write((b"\n" if torn else b"") + "".join(lines).encode())


def read(path: str | os.PathLike[str]) -> list[Record]:
    """Every good record of a lab book. A bad line is skipped, with a warning that numbers it."""
    records, problems = scan(path)
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return records


def scan(path: str | os.PathLike[str]) -> tuple[list[Record], list[str]]:
    """The good records, and what is wrong with each bad line."""
    records, problems = [], []
    for number, line in enumerate(Path(path).read_bytes().splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                records.append(_parse(json.loads(text)))
        except json.JSONDecodeError:
            records += (whole := list(_salvaged(text)))
            outcome = f"is not valid JSON; kept the whole records in it ({len(whole)})"
            outcome = outcome if whole else "skipped: not valid JSON"
            problems.append(f"{path}, line {number} {outcome}")
        except _BAD as error:
            problems.append(f"{path}, line {number} skipped: {error}")
    return records, problems


def _salvaged(line: str) -> Iterator[Record]:
    """Joining two books puts records on one line, if the first does not end with a newline."""
    for start in re.finditer(r'\{\s*"', line):
        with contextlib.suppress(*_BAD):
            yield _parse(json.JSONDecoder().raw_decode(line, start.start())[0])


def _parse(fields: Any) -> Record:
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise ValueError("not a record with a format number")
    if fields["format"] > FORMAT:
        raise ValueError(f"format {fields['format']} needs a newer labkit; this one reads {FORMAT}")
    for name, field in _FIELDS.items():
        if name not in fields:
            if field.default is dataclasses.MISSING:
                raise ValueError(f"it has no {name!r}")
        elif not _fits(fields[name], field.type):
            raise ValueError(f"{name}={fields[name]!r} is not a valid value")
    return Record(**{name: value for name, value in fields.items() if name in _FIELDS})


def _fits(value: object, annotation: Any) -> bool:
    if getattr(annotation, "__origin__", None) is dict:
        item = annotation.__args__[1]
        return isinstance(value, dict) and all(_fits(v, item) for v in value.values())
    if choices := getattr(annotation, "__args__", None):
        return any(_fits(value, choice) for choice in choices)
    if annotation is float:
        return isinstance(value, int | float) and math.isfinite(value) and value >= 0
    return isinstance(value, annotation)


@cache
def _shipped() -> tuple[Record, ...]:
    return tuple(record for path in sorted(RECORDINGS.glob("*.jsonl")) for record in read(path))


def recordings(chapter: str | None = None) -> list[Record]:
    """The measurements that ship with labkit, of one chapter or of all."""
    return [record for record in _shipped() if chapter in (None, record.chapter)]
