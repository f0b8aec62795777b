"""A Jupyter Server extension that saves a notebook with its explorers' latest stills.

A kernel updates a still by its display id, which a page forgets when it is reloaded. So
`labkit.ui.live` also leaves each new still in a folder of the server's, and this puts it into the
notebook as that is saved. It lies beside the package, so that the server never imports PyTorch.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

FOLDER = "LABKIT_STILLS_FOLDER"  # the environment variable by which kernels find the folder
NAME = "labkit_still"  # the key, in an output's metadata, of its still's name


class Stills:
    """A folder of stills, which is removed when the server ends."""

    def __init__(self, root: Path) -> None:
        self._root = root  # of the notebooks
        self.folder = tempfile.TemporaryDirectory(prefix="labkit-stills-")
        self._notebooks: dict[str, Path] = {}  # where each still was first saved

    def renew(self, model: dict[str, Any], path: str, **_: object) -> None:
        """Put the latest stills into a notebook. A duplicate of it keeps those that it has."""
        if model.get("type") != "notebook":
            return
        notebook = self._root / path.strip("/")
        files = {file.name: file for file in Path(self.folder.name).iterdir()}
        for cell in model["content"]["cells"]:
            for output in cell.get("outputs", ()):
                if name := output.get("metadata", {}).get(NAME):
                    first = self._notebooks.setdefault(name, notebook)
                    if name in files and (first == notebook or not first.exists()):
                        output["data"] = json.loads(files[name].read_text())


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    stills = Stills(Path(server.root_dir))
    os.environ[FOLDER] = stills.folder.name
    server.contents_manager.register_pre_save_hook(stills.renew)
