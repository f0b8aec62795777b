import time
from types import SimpleNamespace

import pytest
from IPython.core.events import EventManager, available_events

from labkit.ui import cells, stopwatch
from labkit.ui.estimator import Estimator
from tests.ui.fake_gpu import FakeGpu


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(stopwatch, "gpu", lambda: None)


@pytest.fixture
def fake(monkeypatch, request):
    """A GPU to time on. Tests of timing make no estimates, unless they ask for `estimates`."""
    if "estimates" not in request.fixturenames:
        monkeypatch.setattr(Estimator, "ask", lambda *_: None)
    return FakeGpu(monkeypatch)


@pytest.fixture
def estimates():
    """See `fake`."""


@pytest.fixture
def events(monkeypatch):
    """Those of a notebook's shell, in the middle of a cell."""
    events = EventManager(None, available_events)
    monkeypatch.setattr(cells, "get_ipython", lambda: SimpleNamespace(events=events))
    cells._follow_the_shell.cache_clear()
    yield events
    events.trigger("pre_execute")
    monkeypatch.setattr(Estimator, "waiting", [])  # the thread that estimates drops such a queue
    time.sleep(0.1)
