"""Run notebooks on the CPU and save their outputs, ready to commit: `make notebooks`."""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"
# Explorers estimate only while a notebook is idle, which this one never is.
_FINISH = "from labkit.ui.estimator import finish_all; finish_all()"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(_FINISH))
    client = NotebookClient(
        notebook, timeout=300, record_timing=False, store_widget_state=False, coalesce_streams=True
    )
    client.execute(cwd=path.parent, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    notebook.cells.pop()
    notebook.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
    for cell in notebook.cells:
        if cell.cell_type == "code":  # a saved widget is dead, and its still takes its place
            cell.outputs = [out for out in cell.outputs if WIDGET not in out.get("data", {})]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, flush=True)
        refresh(Path(name))
