"""`labkit lab`: put the notebooks in a folder of the reader's, and open JupyterLab there."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_PACKAGE = Path(__file__).parent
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
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; name a folder for the notebooks")
    folder.mkdir(parents=True, exist_ok=True)
    for notebook in notebooks():
        target, ours = folder / notebook.name, notebook.read_bytes()
        if os.path.lexists(target):
            same = target.is_file() and target.read_bytes() == ours
            remark = "" if same else " (it differs from ours: rename it to get a fresh one)"
            print(f"kept    {target}{remark}")
            continue
        file = open(target, "xb")  # noqa: SIM115 (only a file that we made may be removed)
        try:
            with file:
                file.write(ours)
        except BaseException:  # half a notebook would pass for the reader's own next time
            target.unlink()
            raise
        print(f"copied  {target}")


def command(folder: Path, options: Sequence[str], first_visit: bool = False) -> list[str]:
    """JupyterLab on this machine only and behind a token, unless `options` say otherwise."""
    if not all(map(importlib.util.find_spec, ("jupyterlab", "ipywidgets", "matplotlib"))):
        raise ValueError(f"the notebooks need the lab extra. {ADD_THE_EXTRA}")
    given = {option.split("=")[0] for option in options}
    defaults = ["--ip=127.0.0.1", *["--allow-root"] * (os.geteuid() == 0)]
    defaults += [f"--LabApp.default_url=/lab/tree/{notebooks()[0].name}"] * first_visit
    defaults = [option for option in defaults if option.split("=")[0] not in given]
    return [sys.executable, "-m", "jupyterlab", str(folder.absolute()), *defaults, *options]
