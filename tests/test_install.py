"""What a reader gets from pip, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from labkit import _platform, cli, copies, lab

ROOT = Path(__file__).parents[1]
NAMES = sorted(path.name for path in ROOT.glob("notebooks/*.ipynb"))


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.sweep
def test_an_installed_labkit_has_the_notebooks_and_recordings(tmp_path, source):
    pytest.importorskip("hatchling")
    tree, site = tmp_path / "tree", tmp_path / "site"
    for folder in ("labkit", "notebooks"):
        shutil.copytree(ROOT / folder, tree / folder)
    for name in ("pyproject.toml", "README.md", ".gitignore", *ROOT.glob("jupyter_labkit.*")):
        shutil.copy(ROOT / name, tree)
    (tree / "notebooks/labbook.jsonl").write_text("private")
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, tree)
        wanted = f"{next(tmp_path.glob('*.whl'))}[lab]"
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-verify", "--message=all"]):
            run(*git, *step, cwd=tree)
        wanted = f"triton-labkit[lab] @ git+file://localhost{tree}"
    run(*pip, "install", *offline, "--target", site, wanted)
    shutil.rmtree(tree)

    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}}
    run(site / "bin/labkit", "lab", "my book", "--copy-only", **outside)
    assert sorted(p.name for p in (tmp_path / "my book").iterdir()) == [copies.LIST, *NAMES]
    assert (site / "labkit/released.txt").read_bytes() == copies.RELEASED.read_bytes()
    assert sorted(p.name for p in (site / "labkit/notebooks").iterdir()) == NAMES
    assert (site / "etc/jupyter/jupyter_server_config.d/labkit.json").exists()
    assert (site / "jupyter_labkit.py").exists()
    recorded = {path.stem for path in site.glob("labkit/bench/recordings/*.jsonl")}
    assert recorded == {path.stem for path in ROOT.glob("labkit/bench/recordings/*.jsonl")}
    assert recorded >= set(cli.BENCHMARKED)
    assert len(list(site.glob("labkit/lessons/*/peers.cu"))) == 2
    switch = (
        "import importlib.metadata, labkit; labkit.dropin.install();"
        "import causal_conv1d.cpp_functions as passes;"
        "print(importlib.metadata.version('causal-conv1d'), passes.__file__)"
    )
    assert run(sys.executable, "-c", switch, **outside).startswith(f"1.7.0 {site}")


def test_a_readers_files_are_never_overwritten(tmp_path, capsys):
    assert cli.main(["lab", str(tmp_path), "--copy-only"]) == 0
    edited, removed, linked = (tmp_path / name for name in NAMES[:3])
    edited.write_text("my answers")
    removed.unlink()
    linked.unlink()
    linked.symlink_to(tmp_path / "elsewhere")
    capsys.readouterr()
    assert cli.main(["lab", str(tmp_path), "--copy-only"]) == 0
    assert edited.read_text() == "my answers" and not (tmp_path / "elsewhere").exists()
    assert removed.read_bytes() == (ROOT / "notebooks" / removed.name).read_bytes()
    assert f"{edited} (it differs from ours" in capsys.readouterr().out


def test_a_file_in_the_way_and_a_missing_extra(tmp_path, capsys, monkeypatch):
    (tmp_path / "file").touch()
    assert cli.main(["lab", str(tmp_path / "file")]) == 2
    assert "is a file" in capsys.readouterr().err
    monkeypatch.setattr(lab.importlib.util, "find_spec", lambda name: None)
    assert cli.main(["lab", str(tmp_path)]) == 2
    assert '".[lab]"' in capsys.readouterr().err


def test_options_reach_jupyterlab_in_place_of_our_own(tmp_path, monkeypatch):
    monkeypatch.setattr(lab.importlib.util, "find_spec", lambda name: True)
    assert "--ip=127.0.0.1" in lab.command(tmp_path, ["--port=9000"])
    assert [o for o in lab.command(tmp_path, ["--ip=::1"]) if "--ip" in o] == ["--ip=::1"]
    with pytest.raises(SystemExit):
        cli.main(["lab", str(tmp_path), "--copy-only", "--port=9000"])


def test_only_the_first_visit_opens_chapter_0(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(lab.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(" ".join(command)))
    assert cli.main(["lab", str(tmp_path)]) == cli.main(["lab", str(tmp_path)]) == 0
    assert [NAMES[0] in command for command in commands] == [True, False]


def test_the_kernels_alone_bring_no_jupyter_and_install_anywhere():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = {r.name: r for r in map(Requirement, project["dependencies"])}
    assert needs.keys() == {"torch", "triton", "numpy", "greenlet", "ml_dtypes"}
    assert not needs["triton"].marker.evaluate({"sys_platform": "darwin"})


def test_on_colab_pip_has_nothing_to_replace_and_only_greenlet_to_add():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    colab = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "tests/colab.txt").read_text(), re.M))
    for extra, more in (("notebooks", set()), ("lab", {"jupyterlab", "nbclient", "nbval"})):
        needs = [
            *map(Requirement, project["dependencies"] + project["optional-dependencies"][extra])
        ]
        assert {need.name for need in needs} - colab.keys() == {"greenlet", *more}
        assert all(colab[need.name] in need.specifier for need in needs if need.name in colab)


@pytest.mark.parametrize(("package", "name"), [("PyTorch", "torch"), ("Triton", "triton")])
def test_the_versions_that_pip_admits_are_those_that_ci_tests(package, name):
    def pinned(path):
        found = re.search(rf"^{name}==(\d+)\.(\d+)", (ROOT / path).read_text(), re.M)
        return int(found[1]), int(found[2])

    oldest, newest = _platform.TESTED[package]
    assert (oldest, newest) == (pinned("tests/colab.txt"), pinned("requirements-newest.txt"))
    admitted = "{}>={}.{},<{}.{}".format(name, *oldest, newest[0], newest[1] + 1)
    assert f'"{admitted}' in (ROOT / "pyproject.toml").read_text()


def test_the_image_is_built_for_the_user_that_we_check_it_with():
    for path in ("docs/setup.md", "tools/check_binder.sh"):
        assert "--user-id 1000 --user-name jovyan" in (ROOT / path).read_text()


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_systems_are_told_what_works(in_child, platform):
    result = in_child(
        f"import sys; sys.platform = {platform!r}; sys.modules['triton'] = None; import labkit"
    )
    last = result.stderr.splitlines()[-1]
    assert last.startswith("ImportError") and all(w in last for w in ("Binder", "container", "WSL"))


@pytest.mark.parametrize(
    ("module", "version", "tested"),
    [
        ("torch", "2.17.0+cpu", "PyTorch 2.11 to 2.16"),
        ("triton", "3.5.1", "Triton 3.6 to 3.9"),
        ("triton", "3.10.0+git1", "Triton 3.6 to 3.9"),
        ("triton", "3.9.0", None),
    ],
)
@pytest.mark.sweep
def test_a_version_outside_the_range_gets_one_warning(in_child, module, version, tested):
    code = f"import {module}; {module}.__version__ = {version!r}; import labkit, labkit.cli"
    warned = in_child(code).stderr
    assert warned.count(f"tested with {tested}, and this is {version}") == bool(tested)
    assert warned.count("Warning") == bool(tested)
