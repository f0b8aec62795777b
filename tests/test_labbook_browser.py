"""The lab book in real JupyterLab: save, read, compare, export, restart and reopen."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest

from labkit import bench
from labkit.bench.labbook import entries

pytestmark = pytest.mark.broad

ROOT = Path(__file__).parents[1]
NOTE = "<b>bold</b> $x^2$ & *so* on"
CELLS = [
    "from labkit import ui\nfrom labkit.lessons.basics import benchmarks",
    "ui.BenchmarkExplorer(benchmarks.CASES)",
    "ui.LabBookView()",
]
OPTIONS = [
    "--no-browser",
    "--expose-app-in-browser",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `chromium` on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        page = browser.new_page(viewport={"width": 1280, "height": 1600})
        page.set_default_timeout(60_000)
        yield page


@pytest.fixture
def folder(tmp_path):
    """A notebook, and a book with a run of each case on another card."""
    folder = tmp_path / "my-book"
    folder.mkdir()
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in CELLS])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "mine.ipynb")
    recorded = [r for r in bench.recordings("basics") if r.case in ("large", "small")]
    runs = [dataclasses.replace(r, run=f"my{r.run}", card="Laptop") for r in recorded]
    bench.append(folder / "labbook.jsonl", runs)
    return folder


@pytest.fixture
def address(folder, tmp_path):
    command = [sys.executable, "-m", "labkit.cli", "lab", "--port", "0", folder, *OPTIONS]
    homes = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(tmp_path / name) for name in homes}
    log = tmp_path / "log"
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        server = json.loads(next(tmp_path.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")).read_text())
        yield f"{server['url']}lab/tree/mine.ipynb?token={server['token']}"
    finally:
        process.terminate()
        process.wait(60)


def test_save_read_compare_export_and_reopen(page, folder, address, tmp_path):
    from playwright.sync_api import expect

    def command(name, **arguments):
        page.evaluate(
            "async ([n, a]) => {await jupyterapp.commands.execute(n, a)}", [name, arguments]
        )

    page.goto(address)
    page.wait_for_function(IDLE)
    command("notebook:run-all-cells")
    explorer, view = page.locator(".labkit-live").first, page.locator(".labkit-book")
    case, run, against = (explorer.locator("select").nth(i) for i in range(3))
    expect(view.locator(".labkit-row")).to_have_count(2)

    run.select_option(index=1)
    against.select_option(index=1)
    case.select_option(index=3)
    alt = explorer.get_by_alt_text("4,096 float32, device time")
    expect(alt).to_have_attribute("alt", re.compile("The other run.*: Laptop"))
    explorer.get_by_label("prediction").fill("a tie")
    explorer.locator("textarea").fill(NOTE)
    explorer.get_by_role("button", name="Save this run").dblclick()
    expect(view.locator(".note")).to_have_text(f"Note: {NOTE}")
    expect(case.locator("option:checked")).to_contain_text("[2 in your book]")
    expect(run.locator("option:checked")).to_contain_text("<b>bold</b>")
    expect(against.locator("option:checked")).to_contain_text("Laptop")
    expect(explorer).not_to_contain_text("Working")
    explorer.screenshot(path=tmp_path / "explorer.png")

    view.get_by_label("find").fill("tie")
    expect(view.locator(".labkit-row")).to_have_count(1)
    view.get_by_role("button", name="Open").dblclick()
    view.get_by_role("button", name="Close").dblclick()
    view.get_by_label("find").fill("")
    expect(view.locator(".labkit-row")).to_have_count(3)
    expect(view.locator("img")).to_have_count(0)
    view.get_by_role("button", name="Open").first.dblclick()
    view.get_by_label("against").select_option(index=2)
    expect(view.get_by_alt_text("Laptop")).to_be_visible()
    view.locator("textarea").fill("And later.")
    view.get_by_role("button", name="Add to this entry").dblclick()
    expect(view.locator(".note")).to_contain_text("And later.")
    view.get_by_role("button", name="Export").dblclick()
    expect(view).to_contain_text("Wrote 3 entries")
    newest = entries.load(folder / "labbook.jsonl").entries[0]
    assert (newest.prediction, [w.note for w in newest.words]) == ("a tie", [NOTE, "And later."])
    view.screenshot(path=tmp_path / "view.png")
    command("apputils:change-theme", theme="JupyterLab Dark")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    view.screenshot(path=tmp_path / "view-dark.png")

    command("docmanager:save")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    still = page.locator(".labkit-still:has(.labkit-row)")
    expect(still.locator(".note")).to_contain_text(NOTE)
    expect(still.get_by_alt_text("Laptop")).to_be_visible()
    expect(page.get_by_text("model not found").locator("visible=true")).to_have_count(0)
    still.screenshot(path=tmp_path / "reopened.png")

    page.emulate_media(color_scheme="dark")
    page.goto((folder / "labbook.html").as_uri())
    expect(page.locator(".note")).to_contain_text(NOTE)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [900] * 3
    page.screenshot(path=tmp_path / "page-dark.png")


def test_a_change_after_a_reload_is_saved_in_the_still(page, folder, address):
    from playwright.sync_api import expect

    def saved():
        page.evaluate("async () => {await jupyterapp.commands.execute('docmanager:save')}")
        return nbformat.read(folder / "mine.ipynb", 4).cells[1].outputs[-1].data["text/html"]

    page.goto(address)
    page.wait_for_function(IDLE)
    page.evaluate("async () => {await jupyterapp.commands.execute('notebook:run-all-cells')}")
    expect(page.locator(".labkit-book .labkit-row")).to_have_count(2)
    title = "4,096 float32, device time"
    assert title not in saved()
    page.reload()
    explorer = page.locator(".labkit-live").first
    explorer.locator("select").first.select_option(index=3)
    expect(explorer.get_by_alt_text(title)).to_be_visible()
    page.wait_for_function(IDLE)
    assert title in saved()
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    assert title in saved()
    page.reload()
    expect(page.locator(".labkit-still").get_by_alt_text(title)).to_be_visible()
