"""Finds what a class has handed in. Each file is either a notebook to grade, or has a problem."""

import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from labkit.bench.labbook.entries import DEFAULT_BOOK
from labkit.copies import Version

_MOST_NESTED = 3  # zips, such as a student's inside the class's
_NOT_HANDED_IN = (".", "__MACOSX", "__pycache__", DEFAULT_BOOK)  # how their names start


class HandIn(NamedTuple):
    name: Path  # as the teacher knows it, which may lead into a zip
    file: Path
    problem: str = ""
    cells: Sequence[tuple[str, str]] = ()  # the kind and the text of each that is not empty


def find(paths: Sequence[Path], scratch: Path) -> list[HandIn]:
    """The files at these paths, once each. Zips are unpacked into the folder `scratch`."""
    found: dict[object, HandIn] = {}
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        if not (inside := list(_at(path, path, scratch, _MOST_NESTED))):
            raise ValueError(f"{path} has no notebooks")
        for each in inside:
            found.setdefault(each.name.resolve(), each)
    return list(found.values())


def _at(name: Path, path: Path, scratch: Path, zips_left: int) -> Iterator[HandIn]:
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            within = file.relative_to(path)
            if any(part.startswith(_NOT_HANDED_IN) for part in within.parts):
                continue
            if not file.is_dir():
                yield from _at(name / within, file, scratch, zips_left)
            elif all(each.name.startswith(_NOT_HANDED_IN) for each in file.glob("*")):
                yield HandIn(name / within, file, "is a folder with no hand-in in it")
    elif path.suffix.lower() == ".zip" and zips_left:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        try:
            with zipfile.ZipFile(path) as archive:
                archive.extractall(folder)
        except Exception as error:  # each kind of compression has errors of its own
            yield HandIn(name, path, f"cannot be unzipped ({error})")
        else:
            inside = list(_at(name, folder, scratch, zips_left - 1))
            yield from inside or [HandIn(name, path, "has no notebooks")]
    elif cells := Version.of(path).cells:
        yield HandIn(name, path, cells=cells)
    elif path.suffix.lower() == ".ipynb":
        yield HandIn(name, path, "is empty, or cannot be read as a notebook")
    else:
        yield HandIn(name, path, "is not a notebook, so it was not graded")
