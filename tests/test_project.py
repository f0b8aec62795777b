"""Promises about the repository as a whole."""

import ast
import graphlib
import json
import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import labkit
from tools import update_tables

ROOT = Path(__file__).parents[1]
SOURCES = sorted(ROOT.glob("labkit/**/*.py"))
# What each part of labkit may import, besides itself.
BASE = {"_platform", "_runtime"}
MAY_IMPORT = {
    "_runtime": BASE,
    "language": BASE,
    "ops": BASE | {"language"},
    "reference": BASE | {"ops"},
    "dropin": BASE | {"ops"},
    "sim": {"_tables"},
    "bench": BASE | {"_tables", "dropin", "reference", "sim"},
    "tasks": BASE | {"_tables", "bench", "copies", "lab", "lessons", "sim", "ui"},
    "ui": BASE | {"_tables", "bench", "sim"},
}
HANDS_OVER = ROOT / "labkit/_runtime/simulated.py"
PRIVATE = ("triton.runtime", "triton.compiler", "triton.backends", "triton._", "triton.knobs")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCES:
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        allowed = MAY_IMPORT.get(part)
        for name in imports(path):
            if allowed is not None and name.startswith("labkit."):
                lazy = {"sim"} if path == HANDS_OVER else set()
                assert name.split(".")[1] in {part, *allowed, *lazy}, f"{path} imports {name}"


def test_tritons_private_names_stay_in_one_place():
    inside = re.compile(r"\b(tl|triton)\.(core|runtime|compiler|knobs|_\w+(?<!__))\b|\.handle\b")
    users = {
        re.sub(r"(?<=^sim/internals/).*", "", str(path.relative_to(ROOT / "labkit")))
        for path in SOURCES
        if any(name.startswith(PRIVATE) for name in imports(path))
        or inside.search(path.read_text())
    }
    assert users == {"sim/internals/", "_runtime/driver.py", "language/_internals.py"}


def test_no_modules_import_each_other_in_a_ring():
    def module(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    modules = set(map(module, SOURCES))
    needs = {
        module(path): {n if n in modules else n.rpartition(".")[0] for n in imports(path)} & modules
        for path in SOURCES
    }
    graphlib.TopologicalSorter(needs).prepare()


def test_the_simulator_loads_on_first_use(in_child):
    result = in_child(
        """
        import sys, torch, labkit
        def loaded():
            return [name in sys.modules for name in ("labkit.sim", "greenlet")]
        if torch.cuda.is_available():
            x = torch.ones(8, 8, device="cuda", requires_grad=True)
            labkit.causal_conv1d(labkit.gather_rows(x, [1, 2]), x[0]).sum().backward()
            arguments = x, x.clone(), 8, 8, (8, 1), (8, 1), 8, 8
            labkit.launch_resident(labkit.ops.tiles.pointers_kernel, (1,), *arguments)
        assert loaded() == [False, False] and set(labkit.__all__) <= set(dir(labkit))
        assert not hasattr(labkit, "no_such_name") and loaded() == [False, False]
        assert labkit.RaceError is labkit.sim.RaceError and loaded() == [True, True]
        from labkit import *
        """
    )
    assert result.returncode == 0, result.stderr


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
    assert project["version"] == labkit.__version__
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
