"""`labkit check SCRIPT`."""

import runpy
import sys
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest.mock import patch

from labkit.sim.checker.report import Run
from labkit.sim.errors import KernelError

_INTERRUPTED = 130


def run_script(run: Run, script: Path, arguments: Sequence[str], strict: bool) -> int:
    """Run it as Python would, print the report, and give the exit status."""
    if not script.is_file():
        raise ValueError(f"{script} is not a file")
    if script.suffix == ".ipynb":
        raise ValueError(f"{script} is a notebook. There, put the code in `with labkit.check():`")
    path, others = str(script.absolute()), set(threading.enumerate())
    stopped: BaseException | None = None
    with (
        patch.object(sys, "argv", [path, *arguments]),
        patch.object(sys, "path", [str(script.resolve().parent), *sys.path]),
        patch.object(BaseProcess, "start", autospec=True, side_effect=BaseProcess.start) as forks,
        run.showing_progress(),
        run,
    ):
        try:
            runpy.run_path(path, run_name="__main__")
            _await_threads(others)
        except BaseException as error:
            stopped = error
    sys.stdout.flush()
    status = _explain(stopped, path)
    errors = run.errors(ended_well=not status)
    print(f"\n{run.report(errors)}")
    if forks.called:
        print("The script started other processes. Any launches of theirs are not in this report.")
    if isinstance(stopped, KeyboardInterrupt):
        print("The script was interrupted, and the rest of it was not checked.")
    elif status:
        print("The script stopped there." if stopped in errors else "The script did not end well.")
    return 1 if errors else status or int(strict and bool(run.trace.warnings))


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
