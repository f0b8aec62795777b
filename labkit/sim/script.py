"""`labkit check SCRIPT`, and `labkit check -m MODULE`."""

import contextlib
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from labkit.sim.errors import KernelError
from labkit.sim.findings import Finding
from labkit.sim.internals.patching import Patch
from labkit.sim.report import FAILED, Report
from labkit.sim.session import Session

_OURS = str(Path(__file__).parent), "<frozen runpy>", contextlib.__file__  # left out of tracebacks
_INTERRUPTED = 128 + signal.SIGINT


def run_script(
    report: Report, target: str, arguments: Sequence[str], is_module: bool, **options: Any
) -> int:
    """Run it as Python would, print the report, and give the exit status."""
    script = Path(target)
    if not is_module and not script.is_file():
        raise ValueError(f"{script} is not a file")
    if not is_module and script.suffix == ".ipynb":
        raise ValueError(f"{script} is a notebook. There, put the code in `with labkit.check():`")
    session = report.session(keeps_going=True, **options)
    folder = Path.cwd() if is_module else script.resolve().parent
    as_main = {(sys, "argv"): [target, *arguments], (sys, "path"): [str(folder), *sys.path]}
    stopped: BaseException | None = None
    with Patch(as_main), report.showing_progress(session), session:
        try:
            with _nothing_lost(session):
                if is_module:
                    runpy.run_module(target, run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(str(script.absolute()), run_name="__main__")
        except BaseException as error:
            stopped = error
    sys.stdout.flush()
    own_status = _explain(stopped)
    if not own_status:
        report.forgive_refusals()
    print(f"\n{report}")
    if isinstance(stopped, KeyboardInterrupt):
        print("The script was interrupted, and the rest of it was not checked.")
    elif isinstance(stopped, KernelError):
        print("The script stopped there.")
    elif own_status:
        print("The script did not end well.")
    # If the fake GPU had to give up in the middle of the script, the script is not to blame.
    gave_up = any(e.finding and e.finding.severity == "unchecked" for e in session.trace.errors)
    if report.status() == FAILED or (gave_up and own_status != _INTERRUPTED):
        return report.status()
    return own_status or report.status()


@contextlib.contextmanager
def _nothing_lost(session: Session) -> Iterator[None]:
    """Wait for the script's threads and jobs as Python would, and note what it leaves undone."""
    others, process = set(threading.enumerate()), os.getpid()
    jobs: list[futures.Future[Any]] = []
    submit, exit_at_once = futures.ThreadPoolExecutor.submit, os._exit

    def submit_and_note(*args: Any, **kwargs: Any) -> Any:
        jobs.append(job := submit(*args, **kwargs))
        job.add_done_callback(jobs.remove)
        return job

    def interrupt(*_: object) -> None:
        text = "The script was interrupted, and what it would have done was not checked."
        session.report([Finding("interrupted", text)])
        raise KeyboardInterrupt

    def leave(status: int) -> None:
        if os.getpid() != process:
            exit_at_once(status)
        sys.exit(status)  # which leaves time for the report

    on_interrupt = signal.signal(signal.SIGINT, interrupt)
    with Patch({(futures.ThreadPoolExecutor, "submit"): submit_and_note, (os, "_exit"): leave}):
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, on_interrupt)
            if not isinstance(sys.exception(), KeyboardInterrupt):
                _await(jobs, others, session)


def _await(
    jobs: list[futures.Future[Any]], others: set[threading.Thread], session: Session
) -> None:
    while True:
        threads = set(threading.enumerate()) - others
        if pending := [job for job in jobs.copy() if not job.done()]:
            futures.wait(pending)
        elif thread := next((t for t in threads if not t.daemon and not _serves_a_pool(t)), None):
            thread.join()
        else:
            break
    if session.running:
        text = f"The script ended while a daemon thread was launching {session.running.name}."
        session.report([Finding("interrupted", text)])


def _serves_a_pool(thread: threading.Thread) -> bool:
    """Such a thread would wait for ever for more jobs."""
    owner = getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__)
    return bool(owner.startswith("concurrent.futures"))


def _explain(stopped: BaseException | None) -> int:
    """Show what ended the script as Python would, and give the status that Python would."""
    if stopped is None:
        return 0
    if isinstance(stopped, KeyboardInterrupt):
        return _INTERRUPTED
    if isinstance(stopped, SystemExit):
        if stopped.code is None or isinstance(stopped.code, int):
            return stopped.code or 0
        print(stopped.code, file=sys.stderr)
    elif not isinstance(stopped, KernelError):
        shown = traceback.TracebackException.from_exception(stopped)
        shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(_OURS)]
        print(*shown.format(), sep="", end="", file=sys.stderr)
        if str(stopped) == "'function' object is not subscriptable":
            print("If that function is a kernel, put @triton.jit above it.", file=sys.stderr)
    return 1
