"""`labkit check SCRIPT`."""

import runpy
import sys
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from labkit.sim.errors import KernelError
from labkit.sim.internals.patching import Patch
from labkit.sim.report import Report

_INTERRUPTED = 130


def run_script(
    report: Report, script: Path, arguments: Sequence[str], strict: bool, **options: Any
) -> int:
    """Run it as Python would, print the report, and give the exit status."""
    if not script.is_file():
        raise ValueError(f"{script} is not a file")
    if script.suffix == ".ipynb":
        raise ValueError(f"{script} is a notebook. There, put the code in `with labkit.check():`")
    path, others = str(script.absolute()), set(threading.enumerate())
    stopped: BaseException | None = None
    session, children, start = report.session(**options), [], BaseProcess.start

    def start_child(process: BaseProcess) -> None:
        children.append(process)
        start(process)

    as_main = {
        (sys, "argv"): [path, *arguments],
        (sys, "path"): [str(script.resolve().parent), *sys.path],
        (BaseProcess, "start"): start_child,
    }
    with Patch(as_main), report.showing_progress(session), session:
        try:
            runpy.run_path(path, run_name="__main__")
            _await_threads(others)
        except BaseException as error:
            stopped = error
    sys.stdout.flush()
    status = _explain(stopped, path)
    if not status:
        report.forgive_refusals()
    print(f"\n{report}")
    if children:
        print("The script started other processes. Any launches of theirs are not in this report.")
    if isinstance(stopped, KeyboardInterrupt):
        print("The script was interrupted, and the rest of it was not checked.")
    elif status:
        by_a_kernel = isinstance(stopped, KernelError)
        print("The script stopped there." if by_a_kernel else "The script did not end well.")
    return 1 if report.failures() else status or int(strict and bool(report.warnings()))


def _await_threads(others: set[threading.Thread]) -> None:
    """As Python does before it exits. A pool's idle workers would wait for ever."""
    for thread in set(threading.enumerate()) - others:
        if not thread.daemon and not thread.name.startswith("ThreadPoolExecutor"):
            thread.join()


def _explain(stopped: BaseException | None, path: str) -> int:
    if stopped is None:
        return 0
    if isinstance(stopped, KeyboardInterrupt):
        return _INTERRUPTED
    if isinstance(stopped, SystemExit):
        if stopped.code is None or isinstance(stopped.code, int):
            return stopped.code or 0
        print(stopped.code, file=sys.stderr)
    elif not isinstance(stopped, KernelError):
        frames = stopped.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(stopped), stopped, frames)
    return 1
