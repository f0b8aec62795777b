"""Keeps an explorer's work apart from the reader's own code.

A fake GPU answers for the whole process, and explorers run in other threads than cells do. So an
explorer simulates only while no cell runs, and a cell starts only when the simulation has ended.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from IPython.core.getipython import get_ipython

from labkit import sim

_changed = threading.Condition()  # held during a simulation, and told when a cell ends
_running: set[threading.Thread] = set()  # those that are in a cell, or in a widget's callback
_last_end = 0.0  # of a cell or a callback, by `time.monotonic`


def _started() -> None:
    with _changed:
        _running.add(threading.current_thread())


def _ended() -> None:
    global _last_end
    with _changed:
        if threading.current_thread() in _running:
            _running.remove(threading.current_thread())
            _last_end = time.monotonic()
        _changed.notify_all()


@cache
def _follow_the_shell() -> None:
    """The first caller is in a cell. A script counts as one cell that never ends."""
    _started()
    if shell := get_ipython():
        shell.events.register("pre_execute", _started)
        shell.events.register("post_execute", _ended)


def none_running() -> bool:
    with _changed:
        return not any(thread.is_alive() for thread in _running)


def idle_for(seconds: float) -> bool:
    """Whether no cell has run for so long, as is never so between the cells of Run All."""
    with _changed:
        return none_running() and time.monotonic() - _last_end >= seconds


def in_a_notebook() -> bool:
    return get_ipython() is not None


@contextmanager
def paused() -> Iterator[None]:
    """Inside the block, the cell of this thread only waits, so it does not count as running."""
    _follow_the_shell()
    was_running = threading.current_thread() in _running
    _ended()
    try:
        yield
    finally:
        if was_running:
            _started()


@contextmanager
def held_back() -> Iterator[None]:
    """Wait for other threads' cells, measurements and fake GPUs to end, and let none start."""
    with _changed, paused():
        _changed.wait_for(none_running)
        with sim.no_other_fake_gpu():
            yield
