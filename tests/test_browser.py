"""Real JupyterLab, started by `make lab`'s own command, in headless Chromium."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from labkit import bench

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(path.name for path in ROOT.glob("notebooks/*.ipynb"))
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
MINUTES = 60_000


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `chromium` on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    """Serves a copy of the notebooks, and gives the server's own description of itself."""
    home = tmp_path_factory.mktemp("lab")
    shutil.copytree(ROOT / "notebooks", home / "notebooks")
    recipe = ["make", "--dry-run", "--silent", "lab", f"BIN={Path(sys.executable).parent}"]
    lines = subprocess.check_output(recipe, cwd=ROOT, text=True).splitlines()
    command = shlex.split(next(line for line in lines if "labkit lab" in line))
    command += [
        "--no-browser",
        "--port=0",
        "--expose-app-in-browser",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(home / name) for name in folders}
    environment.pop("JUPYTER_TOKEN", None)
    with open(home / "log", "w") as log:
        process = subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in (home / "log").read_text():
            assert process.poll() is None and time.monotonic() < deadline, (
                home / "log"
            ).read_text()
            time.sleep(0.2)
        yield json.loads(next(home.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")).read_text())
    finally:
        process.terminate()
        process.wait(60)


def open_and_run(browser, server, name):
    """A page on which the whole notebook has just been run."""
    page = browser.new_page(viewport={"width": 1280, "height": 1000})
    page.set_default_timeout(2 * MINUTES)
    page.goto(f"{server['url']}lab/workspaces/{name[:2]}/tree/{name}?token={server['token']}")
    page.wait_for_function(
        """() => {
            const panel = window.jupyterapp?.shell.currentWidget;
            return panel?.sessionContext?.session?.kernel?.status === 'idle';
        }"""
    )
    page.evaluate(
        """async () => {
            const panel = jupyterapp.shell.currentWidget;
            panel.content.notebookConfig = {...panel.content.notebookConfig, windowingMode: 'none'};
            await jupyterapp.commands.execute('notebook:clear-all-cell-outputs');
            jupyterapp.commands.execute('notebook:run-all-cells').then(() => window.ran = true);
        }"""
    )
    page.wait_for_function("window.ran", timeout=5 * MINUTES)
    return page


def test_the_lab_is_on_loopback_and_needs_its_token(server):
    assert server["hostname"] == "127.0.0.1"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="403"):
        direct.open(f"{server['url']}api/contents", timeout=30)


@pytest.mark.parametrize("name", NOTEBOOKS)
@pytest.mark.sweep
def test_run_all_then_move_a_slider_choose_a_benchmark_and_save_it(browser, server, name):
    from playwright.sync_api import expect

    page = open_and_run(browser, server, name)
    cells = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
    code = [cell for cell in cells if cell["cell_type"] == "code" and cell["source"]]
    assert [o for cell in code for o in cell["outputs"] if o["output_type"] == "error"] == []
    assert all(cell["execution_count"] for cell in code)

    explorers = page.locator(".widget-vbox:has(.labkit-picture)")
    with_sliders = sum("explore_" in cell["source"] for cell in code)
    expect(explorers).to_have_count(with_sliders + 1, timeout=MINUTES)
    moves = [
        *[lambda box: box.locator(".noUi-handle").first.press("ArrowRight")] * with_sliders,
        lambda box: box.locator("select").first.select_option(index=1),
    ]
    for box, move in zip(explorers.all(), moves, strict=True):
        picture = box.locator(".labkit-picture")
        expect(picture).to_have_js_property("naturalWidth", 900, timeout=MINUTES)
        before, source = picture.screenshot(), picture.get_attribute("src")
        move(box)
        expect(picture).not_to_have_attribute("src", source, timeout=MINUTES)
        expect(box.locator(".widget-html-content").first).to_be_empty(timeout=MINUTES)
        assert picture.screenshot() != before

    note = "<b>bold</b> $x^2$ & *so* on"
    box.locator("textarea").fill(note)
    box.get_by_role("button", name="Save this run").click()
    expect(box.locator("pre")).to_have_text(f"Note: {note}", timeout=MINUTES)
    assert bench.read(Path(server["root_dir"]) / "labbook.jsonl")[-1].note == note
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.close()
