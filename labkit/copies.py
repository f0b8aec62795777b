"""A reader's copies of the notebooks: which are as we gave them, and how to renew those safely.

A notebook has two digests: of its bytes, and of its cells' text alone. `released.txt` has those of
the notebooks that labkit copied before it kept a list. Since then, each folder has its own list.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

RELEASED = Path(__file__).with_name("released.txt")
LIST = ".labkit-copies"  # a digest and a file's name on each line, as in RELEASED
EARLIER = "earlier"  # the folder for notebooks that were replaced, and had been run or saved
_PART = ".labkit-part"  # a file gets its own name only once it is whole


class Version(NamedTuple):
    """What is in a file."""

    data: bytes
    cells: list[tuple[str, str]]  # the kind and the text of each; none if it is not a notebook

    @classmethod
    def of(cls, path: Path) -> "Version":
        """Whatever cannot be read counts as empty, and so as none of ours."""
        data = b""
        with contextlib.suppress(OSError):
            data = path.read_bytes() if path.is_file() else b""
        return cls(data, _cells(data))

    @classmethod
    def of_ours(cls, notebook: Path) -> "Version":
        if not (ours := cls.of(notebook)).cells:
            raise ValueError(f"{notebook} is not a notebook that can be read; install labkit again")
        return ours

    @property
    def of_bytes(self) -> str:
        return hashlib.sha256(self.data).hexdigest()[:32]

    @property
    def of_cells(self) -> str:
        return hashlib.sha256(json.dumps(self.cells).encode()).hexdigest()[:32]


def _cells(data: bytes) -> list[tuple[str, str]]:
    """Without what changes unasked: line ends, and the empty cell that follows the last one run."""
    try:
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(data)["cells"]]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    return [
        (str(kind), text.replace("\r\n", "\n").rstrip()) for kind, text in cells if text.strip()
    ]


def _listed(path: Path) -> set[tuple[str, ...]]:
    """A list that is lost or damaged only makes more notebooks count as changed."""
    lines = Version.of(path).data.decode(errors="replace").splitlines()
    return {tuple(words) for words in map(str.split, lines) if len(words) == 2}


def _names(path: Path, mark: str) -> Iterator[Path]:
    """`a.ipynb`, and then for the mark `.new`: `a.new.ipynb`, `a.new-2.ipynb`, and so on."""
    yield path
    if mark:
        yield path.with_stem(path.stem + mark)
    yield from (path.with_stem(f"{path.stem}{mark}-{n}") for n in itertools.count(2))


class Copies:
    """A reader's folder. `add` and `update` take one of our notebooks, and say what they did."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._given = _listed(folder / LIST)
        self._known = {digest for digest, _ in self._given | _listed(RELEASED)}

    def add(self, notebook: Path) -> str:
        target = self._folder / notebook.name
        if target.exists() and target.samefile(notebook):  # `make lab` opens them in place
            return f"kept    {target}"
        ours = Version.of_ours(notebook)
        if not os.path.lexists(target):
            self._put(target, ours)
            return f"copied  {target}"
        theirs = Version.of(target)
        if theirs.cells == ours.cells:
            self._note(target, ours)
            return f"kept    {target}"
        if self._began_as(ours, target, theirs):
            return f"kept    {target} (with your changes)"
        return f"kept    {target} (it differs from ours: --update gets ours, and loses nothing)"

    def update(self, notebook: Path) -> str:
        """Ours goes under the first of its names that holds no change of the reader's."""
        ours, lines = Version.of_ours(notebook), []
        for target in _names(self._folder / notebook.name, ".new"):
            if done := self._renew(target, ours):
                break
            lines.append(f"kept      {target} (you have changed it)")
        return "\n".join([*lines, str(done)])

    def _renew(self, target: Path, ours: Version) -> str | None:
        if not os.path.lexists(target):
            self._put(target, ours)
            return f"added     {target}"
        theirs, linked = Version.of(target), target.is_symlink()
        if theirs.of_bytes in self._known and theirs.data != ours.data and not linked:
            self._put(target, ours, over=theirs)
            return f"replaced  {target}"
        if theirs.cells == ours.cells:
            self._note(target, ours)
            return f"current   {target}"
        if theirs.of_cells in self._known and not linked:
            # Its outputs may hold the reader's own measurements.
            names = _names(self._folder / EARLIER / target.name, "")
            saved = next(name for name in names if not os.path.lexists(name))
            self._put(target, ours, moving_to=saved)
            return f"replaced  {target} (yours, with its outputs, is now {saved})"
        if self._began_as(ours, target, theirs):
            return f"current   {target} (with your changes)"
        return None

    def _began_as(self, ours: Version, target: Path, theirs: Version) -> bool:
        """We put this very notebook there, and no other has taken its place since."""
        shared = len(set(ours.cells) & set(theirs.cells))
        return (ours.of_cells, target.name) in self._given and 2 * shared > len(ours.cells)

    def _put(
        self,
        target: Path,
        ours: Version,
        over: Version | None = None,
        moving_to: Path | None = None,
    ) -> None:
        try:
            with self._written(ours.data) as part:
                if moving_to:
                    moving_to.parent.mkdir(exist_ok=True)
                    target.rename(moving_to)
                elif os.path.lexists(target) and Version.of(target) != over:
                    raise OSError("it was saved just now")
                part.replace(target)
        except OSError as error:
            raise OSError(
                f"could not write {target}: {error.strerror or error}. "
                "Nothing of yours is lost, and it is safe to run this again."
            ) from error
        self._note(target, ours)

    def _note(self, target: Path, ours: Version) -> None:
        """List `ours` as given under this name. A folder that is read-only can do without."""
        entries = {(digest, target.name) for digest in (ours.of_bytes, ours.of_cells)}
        if entries <= self._given:
            return
        self._given |= entries
        text = "".join(f"{digest} {name}\n" for digest, name in sorted(self._given))
        with contextlib.suppress(OSError), self._written(text.encode()) as part:
            part.replace(self._folder / LIST)

    @contextlib.contextmanager
    def _written(self, data: bytes) -> Iterator[Path]:
        part = self._folder / _PART
        part.unlink(missing_ok=True)  # left by a run that was killed
        try:
            with part.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield part
        finally:
            part.unlink(missing_ok=True)


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[Copies]:
    """Makes the folder if need be, and keeps other runs of labkit waiting."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; name a folder for the notebooks")
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # a network's file system may have no such locks
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield Copies(folder)
    finally:
        os.close(handle)
