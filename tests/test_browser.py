"""Real JupyterLab, started by `make lab`'s own command, in headless Chromium."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from functools import partial
from pathlib import Path

import nbformat
import pytest

from labkit import bench
from labkit.bench.labbook import entries

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(path.name for path in ROOT.glob("notebooks/*.ipynb"))
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
MINUTES = 60_000
LAPTOP = {"width": 1366, "height": 768}
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # so that every cell is in the page
    "apputils-extension/notification": {"fetchNews": "false"},
}
CHAPTERS = {
    "basics": ["lanes", "warps", "sectors", "occupancy", "blocks", "threads"],
    "conv1d": ["turning", "ring"],
    "gather": ["rows"],
    "tiles": ["window", "tiles"],
    "atomics": ["bins"],
    "barriers": ["waits"],
    "limits": ["softmax", "matmul", "attention"],
}
EXPLORERS = [
    *(
        f"from labkit.lessons.{chapter}.explorer import explore_{name}\nexplore_{name}()"
        for chapter, names in CHAPTERS.items()
        for name in names
    ),
    f"""import sys; sys.path.append({str(ROOT)!r})
import pytest
from tests.ui.fake_gpu import FakeGpu
from tests.ui.test_explore import double, twice, ui, vector
FakeGpu(pytest.MonkeyPatch())
choices = dict(BLOCK=[64, 100, 256], num_warps=[1, 2])
ui.explore(double, vector, **choices, reference=twice, book="mine.jsonl")
""",
]


def expect(locator):
    from playwright import sync_api  # which a GPU host need not have

    sync_api.expect.set_options(timeout=MINUTES)
    return sync_api.expect(locator)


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
    for plugin, values in SETTINGS.items():
        file = (
            home / f"JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        )
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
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


def open_page(browser, server, name):
    page = browser.new_page(viewport=LAPTOP)
    page.set_default_timeout(2 * MINUTES)
    page.goto(f"{server['url']}lab/workspaces/{name[:2]}/tree/{name}?token={server['token']}")
    page.wait_for_function(
        """() => {
            const panel = window.jupyterapp?.shell.currentWidget;
            return panel?.sessionContext?.session?.kernel?.status === 'idle';
        }"""
    )
    return page


def command(page, name, **arguments):
    page.evaluate("async ([n, a]) => {await jupyterapp.commands.execute(n, a)}", [name, arguments])


def open_and_run(browser, server, name):
    """A page on which the whole notebook has just been run, and the notebook's code cells."""
    page = open_page(browser, server, name)
    command(page, "notebook:clear-all-cell-outputs")
    command(page, "notebook:run-all-cells")
    cells = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
    code = [cell for cell in cells if cell["cell_type"] == "code" and cell["source"]]
    assert [o for cell in code for o in cell["outputs"] if o["output_type"] == "error"] == []
    assert all(cell["execution_count"] for cell in code)
    return page, code


def close(page):
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.close()


def answers(box, move):
    """Make a move, and wait until the explorer shows something else and is done working."""
    handle = box.element_handle()
    shown = "box => [...box.querySelectorAll('img, pre')].map(e => e.outerHTML).join()"
    before = handle.evaluate(shown)
    move()
    box.page.wait_for_function(
        f"([box, before]) => ({shown})(box) != before && !box.innerText.includes('Working')",
        arg=[handle, before],
    )
    expect(box.locator(".labkit-explorer > :nth-child(3)")).to_have_css("opacity", "1")


def expect_stills(page, count):
    stills = page.locator(".labkit-still:visible")
    expect(stills).to_have_count(count)
    expect(stills.filter(has_text="To bring it to life")).to_have_count(count)
    expect(page.locator(".jp-OutputArea .jupyter-widgets:visible")).to_have_count(0)
    assert "model not found" not in page.inner_text("body")
    return stills


def test_the_lab_is_on_loopback_and_needs_its_token(server):
    assert server["hostname"] == "127.0.0.1"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="403"):
        direct.open(f"{server['url']}api/contents", timeout=30)


@pytest.mark.parametrize("name", NOTEBOOKS)
@pytest.mark.sweep
def test_run_all_move_each_explorer_save_restart_and_reopen(browser, server, name):
    page, code = open_and_run(browser, server, name)
    with_sliders = sum(bool(re.search(r"\.explore\w*\(", cell["source"])) for cell in code)
    benchmarks = int(name != "06_debug_and_tune.ipynb")
    widgets = with_sliders + benchmarks + sum("LabBookView(" in cell["source"] for cell in code)
    expect(page.locator(".labkit-live")).to_have_count(widgets)
    expect(page.locator(".labkit-still:visible")).to_have_count(0)
    boxes = page.locator(".labkit-live:has(.noUi-handle)")
    expect(boxes).to_have_count(with_sliders)
    for box in boxes.all():
        answers(box, partial(box.locator(".noUi-handle").first.press, "End"))

    if benchmarks:
        box = page.locator(".labkit-live:has-text('Save this run')")
        answers(box, partial(box.locator("select").first.select_option, index=1))
        note = "<b>bold</b> $x^2$ & *so* on"
        box.locator("textarea").fill(note)
        box.get_by_role("button", name="Save this run").dblclick()
        expect(page.locator(".labkit-live", has_text=f"Note: {note}").first).to_be_visible()
        assert bench.read(Path(server["root_dir"]) / "labbook.jsonl")[-1].note == note

    last_seen = boxes.first.locator("img").last.get_attribute("alt")
    command(page, "docmanager:save")
    close(page)
    page = open_page(browser, server, name)
    expect(page.get_by_text("model not found")).to_have_count(widgets)  # JupyterLab's, but hidden
    stills = expect_stills(page, widgets)
    expect(stills.first.locator("img").last).to_have_attribute("alt", last_seen)
    images = stills.locator("img").evaluate_all("all => all.map(i => [i.naturalWidth, i.alt])")
    assert len(images) >= with_sliders + benchmarks
    assert all(width and alt for width, alt in images)
    close(page)


@pytest.mark.broad
def test_every_control_in_both_themes_and_a_restart(browser, server, tmp_path):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, EXPLORERS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, Path(server["root_dir"], "explorers.ipynb"))
    page, _ = open_and_run(browser, server, "explorers.ipynb")
    expect(page.locator(".labkit-live")).to_have_count(len(EXPLORERS))
    room = page.locator(".jp-Notebook").bounding_box()["height"]
    for theme in ("Light", "Dark"):
        command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        for number, box in enumerate(page.locator(".labkit-live").all()):
            for there, back in moves(box):
                answers(box, there)
                assert box.bounding_box()["height"] <= room, box.inner_text()
                answers(box, back)
            box.screenshot(path=tmp_path / f"{number}-{theme}.png")

    box.get_by_role("button", name="Time all").dblclick()  # the last explorer has a GPU
    box.get_by_label("picture").select_option(label="all settings, ranked")
    for column in (3, 4):  # the measurements and the estimates
        cells = box.locator(f".labkit-ranking td:nth-child({column})", has_text=re.compile(r"\d"))
        expect(cells).to_have_count(4)
    expect(box.get_by_role("button", name="Stop")).to_be_disabled()
    box.get_by_label("note").fill("once")
    box.get_by_role("button", name="Save").dblclick()
    expect(box).to_contain_text("Saved to mine.jsonl")
    (entry,) = entries.load(Path(server["root_dir"], "mine.jsonl")).entries
    assert (entry.note, len(entry.records)) == ("once", 1 + 4)

    style = box.get_by_label("picture").evaluate("menu => ({...getComputedStyle(menu)})")
    assert style["color"] in style["backgroundImage"], "its arrow shows in the dark theme"
    page.set_viewport_size({"width": 800, "height": 768})
    shares = page.locator(".labkit-live img").evaluate_all(
        "all => all.map(image => image.width / image.naturalWidth)"
    )
    assert min(shares) > 0.8, "on a narrow page a picture scrolls, and stays large enough to read"

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(expect_stills(page, len(EXPLORERS)).last).to_contain_text("Measured here")
    close(page)


def test_a_control_that_python_has_not_yet_heard_of_shows_that_it_is_working(browser, server):
    sources = [EXPLORERS[1], "import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, Path(server["root_dir"], "busy.ipynb"))
    page = open_page(browser, server, "busy.ipynb")
    command(page, "notebook:run-cell-and-select-next")
    box = page.locator(".labkit-explorer")
    picture, go = box.locator("> :last-child"), Path(server["root_dir"], "go")
    expect(picture).to_have_css("opacity", "1")
    for there, _ in [*moves(box)]:  # a slider, and a menu
        go.unlink(missing_ok=True)
        page.locator(".jp-Cell .jp-InputPrompt").nth(1).click()
        page.evaluate("() => {jupyterapp.commands.execute('notebook:run-cell')}")
        there()
        expect(picture).to_have_css("opacity", "0.4")
        go.touch()
        expect(picture).to_have_css("opacity", "1")
    close(page)


def moves(box):
    """For each control, a step and the step back."""
    for handle in box.locator(".noUi-handle").all():
        keys = ["ArrowLeft", "ArrowRight"]
        at_the_left = float(handle.get_attribute("aria-valuenow")) == 0
        yield [partial(handle.press, key) for key in (keys[::-1] if at_the_left else keys)]
    for menu in box.locator("select").all():
        index = menu.evaluate("menu => menu.selectedIndex")
        yield [partial(menu.select_option, index=i) for i in (index - 1 if index else 1, index)]
