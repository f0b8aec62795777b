"""`pytest --labkit`. It stands outside the package, so as to import nothing without the flag."""

import pickle
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from labkit.sim import Session
    from labkit.sim.report import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("labkit")
    group.addoption("--labkit", action="store_true", help="check Triton kernels on a fake GPU")
    group.addoption("--labkit-arch", default="sm_90", help="the GPU to stand for (sm_90)")
    group.addoption("--labkit-max-steps", type=int, help="the most steps of one launch")
    group.addoption("--labkit-max-lanes", type=int, help="the most elements that it may access")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This early, because a conftest.py may ask whether there is a GPU."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option)


def _start(config: pytest.Config, options: Any) -> None:
    if not options.labkit or config.pluginmanager.has_plugin("labkit-check"):
        return
    from labkit.sim.report import Report

    report = Report(options.labkit_arch)
    try:
        session = report.session(
            max_steps=options.labkit_max_steps, max_lanes=options.labkit_max_lanes
        )
    except ValueError as error:
        raise pytest.UsageError(f"--labkit: {error}") from None
    session.__enter__()
    config.add_cleanup(session.__exit__)
    config.pluginmanager.register(_Checking(session, report), "labkit-check")


class _Checking:
    def __init__(self, session: "Session", report: "Report") -> None:
        self._session, self._report = session, report

    @pytest.hookimpl(wrapper=True)
    def _watch(self) -> Generator[None, Any, Any]:
        """An error fails its test even if it was caught, or was raised in another thread."""
        __tracebackhide__ = True
        from labkit.sim.errors import error_for

        since = len(self._report.findings)
        result = yield
        self._report.forgive_refusals(since)
        if failures := self._report.failures(since):
            raise error_for(failures[0])
        return result

    pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _watch

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._session.judge_outputs()
        if hasattr(session.config, "workeroutput"):  # this is one of pytest-xdist's processes
            session.config.workeroutput["labkit"] = pickle.dumps(self._report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if report := getattr(node, "workeroutput", {}).get("labkit"):
            self._report.add(pickle.loads(report))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("labkit")
        terminalreporter.write_line(str(self._report))
