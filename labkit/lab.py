"""`labkit lab`: put the notebooks in a folder of the reader's, and open JupyterLab there."""

import contextlib
import importlib.util
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from labkit import copies

_PACKAGE = Path(__file__).parent
_VISITED = ".labkit-visited"  # left in a folder once JupyterLab has been opened there
_OUR_FLAGS = ("--", "--copy-only", "--update", "--help")
ADD_THE_EXTRA = (
    'Install labkit again with [lab], as you did before: pip install ".[lab]" in a clone, '
    '"FILE.whl[lab]" for a wheel, or "triton-labkit[lab] @ git+URL".'
)


def notebooks() -> list[Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    for folder in (_PACKAGE / "notebooks", _PACKAGE.parent / "notebooks"):
        if found := sorted(folder.glob("*.ipynb")):
            return found
    raise FileNotFoundError("this installation of labkit has no notebooks; install it again")


def copy(folder: Path) -> None:
    """Add the notebooks that `folder` lacks. A file that is there already is never touched."""
    with copies.opened(folder) as book:
        for notebook in notebooks():
            print(book.add(notebook))


def update(folder: Path | None) -> None:
    """Give `folder`, or the current one, every notebook as it is now, and lose nothing in it."""
    signs = [copies.LIST, *(notebook.name for notebook in notebooks())]
    if not any(os.path.lexists((folder or Path()) / name) for name in signs):
        if folder is None:
            raise ValueError(
                "the notebooks are not here; name their folder: labkit lab DIR --update"
            )
        problem = "has none of the notebooks" if folder.is_dir() else "is not a folder"
        raise ValueError(
            f"{folder} {problem}, so there is nothing to update. Check the name, or start a new "
            f"book there: labkit lab {shlex.quote(str(folder))}"
        )
    with copies.opened(folder or Path()) as book:
        for notebook in notebooks():
            print(book.update(notebook), flush=True)
    print(f"Open the book with: labkit lab {shlex.quote(str(folder or '.'))}")


def start(folder: Path, options: Sequence[str]) -> None:
    """Become JupyterLab. The first visit opens chapter 0, and later ones what was left open."""
    words = command(folder, options, first_visit=not (folder / _VISITED).exists())
    with contextlib.suppress(OSError):  # a folder that is read-only can still be read
        (folder / _VISITED).touch()
    sys.stdout.flush()
    os.execv(words[0], words)


def command(folder: Path, options: Sequence[str], first_visit: bool = False) -> list[str]:
    """JupyterLab on this machine only and behind a token, unless `options` say otherwise."""
    needs_the_extra("opening the notebooks", "jupyterlab")
    given = {option.split("=")[0] for option in options}
    defaults = ["--ip=127.0.0.1", *["--allow-root"] * (os.geteuid() == 0)]
    defaults += [f"--LabApp.default_url=/lab/tree/{notebooks()[0].name}"] * first_visit
    defaults = [option for option in defaults if option.split("=")[0] not in given]
    return [sys.executable, "-m", "jupyterlab", str(folder.absolute()), *defaults, *options]


def with_values_attached(words: Sequence[str]) -> list[str]:
    """`--port 9000` as `--port=9000`, so that no option's value is taken for the folder."""
    attached = list(words[:1])
    for word in words[1:]:
        if not word.startswith("-") and _takes_a_value(attached[-1]):
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached


def _takes_a_value(word: str) -> bool:
    if not word.startswith("--") or "=" in word or word in _OUR_FLAGS:
        return False
    needs_the_extra("opening the notebooks", "jupyterlab")
    from jupyter_server.serverapp import flags
    from jupyterlab.labapp import LabApp

    return word[2:] not in {*flags, *LabApp.flags}


def needs_the_extra(doing: str, *modules: str) -> None:
    """Say how to install the lab extra, if the widgets' modules or these others are missing."""
    if not all(map(importlib.util.find_spec, (*modules, "ipywidgets", "matplotlib"))):
        raise ValueError(f"{doing} needs the lab extra. {ADD_THE_EXTRA}")
