"""Promises about the repository as a whole."""

import ast
import json
import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tools import update_tables

ROOT = Path(__file__).parents[1]
SOURCES = sorted(ROOT.glob("labkit/**/*.py"))
LAYERS = {"sim": 0, "language": 0, "ops": 1, "bench": 2, "ui": 3, "lessons": 4}
PRIVATE = ("triton.runtime", "triton.compiler", "triton.backends", "triton._", "triton.knobs")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCES:
        layer = LAYERS.get(path.relative_to(ROOT).parts[1])
        for name in imports(path):
            if layer is not None and name.startswith("labkit."):
                assert LAYERS.get(name.split(".")[1], 0) <= layer, f"{path} imports {name}"


def test_tritons_private_names_stay_in_one_place():
    users = {path.parent for path in SOURCES if any(n.startswith(PRIVATE) for n in imports(path))}
    assert users == {ROOT / "labkit/sim/_triton"}


def test_the_kernels_and_the_command_need_no_jupyter_and_start_no_gpu(in_child):
    result = in_child(
        """
        import sys, torch, labkit, labkit.cli
        labkit.cli.all_cases()
        lab = {"matplotlib", "IPython", "ipywidgets", "ipykernel", "jupyterlab", "nbformat"}
        print(sorted(lab & sys.modules.keys()), torch.cuda.is_initialized())
        """
    )
    assert result.stdout.strip() == "[] False", result.stderr


def test_the_pins_agree_with_the_ranges_and_with_binder():
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.txt").read_text(), re.M))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["lab"]
    ):
        assert pins[wanted.name] in wanted.specifier
    binder = re.findall(r"- ([\w-]+)==(\S+)", (ROOT / "binder/environment.yml").read_text())
    assert {"triton", "jupyterlab"} <= dict(binder).keys()
    assert set(binder) <= pins.items()


@pytest.mark.parametrize("page", update_tables.PAGES, ids=lambda path: path.name)
def test_a_page_shows_the_shipped_recordings_and_its_links_lead_somewhere(page):
    text = page.read_text()
    assert update_tables.updated(text) == text, "run `make docs`"
    for target in re.findall(r"(?<!\[grid)\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_reads_well_without_a_kernel(path):
    cells = json.loads(path.read_text())["cells"]
    for cell in cells:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            for target in re.findall(r"\]\((\w+\.ipynb)", source):
                assert (path.parent / target).exists()
            continue
        assert cell["execution_count"], "run `make notebooks`"
        assert len(cell["source"]) <= 25
        shown = {kind for output in cell["outputs"] for kind in output.get("data", {})}
        assert not any("widget" in kind for kind in shown), "run `make notebooks`"
        assert "image/png" in shown or not re.search(r"explore_|Explorer\(", source)
    assert sum(".check(" in "".join(cell["source"]) for cell in cells) >= 4
