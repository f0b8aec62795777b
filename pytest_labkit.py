"""`pytest --labkit`. It stands outside the package, so as to import nothing without the flag."""

import pickle
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from labkit.sim import Session
    from labkit.sim.report import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("labkit")
    group.addoption("--labkit", action="store_true", help="check Triton kernels on a fake GPU")
    group.addoption("--labkit-arch", default="sm_90", help="the GPU, such as L4 or sm_90")
    group.addoption("--labkit-strict", action="store_true", help="fail a test that is not clean")
    group.addoption("--labkit-json", type=Path, help="write the findings to this file too")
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

    report = Report(options.labkit_arch, options.labkit_strict)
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
        self._test_start = 0  # how many findings there were when the running test began

    @pytest.hookimpl(wrapper=True)
    def _watch(self) -> Generator[None, Any, Any]:
        """An error fails its test even if it was caught, or if the test then skipped itself."""
        __tracebackhide__ = True
        since = len(self._report.findings)
        try:
            result = yield
        except pytest.skip.Exception:
            self._raise_first_failure(since)
            raise
        self._raise_first_failure(since)
        return result

    pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _watch

    def _raise_first_failure(self, since: int) -> None:
        __tracebackhide__ = True
        from labkit.sim.errors import error_for

        self._report.forgive_refusals(since)
        if failures := self._report.failures(since):
            raise error_for(failures[0])

    def pytest_runtest_logstart(self) -> None:
        self._test_start = len(self._report.findings)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        """A test that was not checked whole counts as skipped, or in strict mode as failed."""
        outcome, report, since = (yield), self._report, self._test_start
        if hasattr(outcome, "wasxfail"):  # its errors are known
            known = report.failures(since)
            report.findings[since:] = [f for f in report.findings[since:] if f not in known]
        elif (omissions := report.omissions(since)) and not report.failures(since):
            gave_up = call.excinfo and getattr(call.excinfo.value, "finding", None) in omissions
            if gave_up or (outcome.passed and call.when == "call"):
                reason = f"NOT checked [{omissions[-1].kind}]: {omissions[-1]}"
                place = str(item.path), (item.location[1] or 0) + 1
                outcome.outcome = "failed" if report.strict else "skipped"
                outcome.longrepr = reason if report.strict else (*place, reason.splitlines()[0])
        return outcome

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._session.judge_outputs()
        if session.exitstatus == pytest.ExitCode.OK:
            self._report.forgive_refusals()
        if hasattr(session.config, "workeroutput"):  # this is one of pytest-xdist's processes
            session.config.workeroutput["labkit"] = pickle.dumps(self._report)
            return
        if session.exitstatus == pytest.ExitCode.OK and not session.config.option.collectonly:
            session.exitstatus = self._report.status()
        if path := session.config.option.labkit_json:
            path.write_text(self._report.as_json(int(session.exitstatus)))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self) -> None:
        """The process that pytest-xdist has just started makes its own check."""
        findings = self._report.findings
        findings[:] = [each for each in findings if each.kind != "other-process"]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if report := getattr(node, "workeroutput", {}).get("labkit"):
            self._report.add(pickle.loads(report))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("labkit")
        terminalreporter.write_line(str(self._report))
