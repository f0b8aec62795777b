"""The server's half of keeping a still up to date. `test_labbook_browser.py` has the whole."""

from unittest.mock import Mock

import pytest

import jupyter_labkit
from labkit.ui import live


class Counter(live.Live):
    widget = live.widgets.HTML()
    count = 0

    def still(self):
        return f"count {self.count}", None


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Saves an output as a reloaded page would, which has the still from before the last change."""
    stills, display = jupyter_labkit.Stills(tmp_path), Mock()
    monkeypatch.setenv(jupyter_labkit.FOLDER, stills.folder.name)
    monkeypatch.setattr(live, "display", display)
    counter = Counter()
    counter._ipython_display_()
    counter.count = 1
    counter._update_stills()
    (data,), options = display.call_args

    def save(name, metadata=options["metadata"]):
        output = {"data": data, "metadata": metadata}
        stills.renew({"type": "notebook", "content": {"cells": [{}, {"outputs": [output]}]}}, name)
        (tmp_path / name).touch()
        return output["data"]["text/html"]

    yield save
    stills.folder.cleanup()


def test_a_notebook_gets_the_latest_still_and_its_duplicate_keeps_its_own(save, tmp_path):
    assert "count 1" in save("a.ipynb") and "count 0" in save("a-Copy1.ipynb")
    (tmp_path / "a.ipynb").unlink()
    assert "count 1" in save("renamed.ipynb")


@pytest.mark.parametrize("metadata", [{}, {jupyter_labkit.NAME: "from another day"}])
def test_other_outputs_are_left_alone(save, metadata):
    assert "count 0" in save("a.ipynb", metadata)
