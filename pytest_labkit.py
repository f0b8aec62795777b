"""`pytest --labkit`. It stands outside the package, so as to import nothing without the flag."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from labkit.sim.checker.report import Run


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("labkit")
    group.addoption("--labkit", action="store_true", help="check Triton kernels on a stand-in GPU")
    group.addoption("--labkit-arch", default="sm_90", help="the GPU to stand in for (sm_90)")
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
    from labkit.sim.checker.report import Run

    limits = {"max_steps": options.labkit_max_steps, "max_lanes": options.labkit_max_lanes}
    try:
        run = Run(options.labkit_arch, **{k: n for k, n in limits.items() if n is not None})
    except ValueError as error:
        raise pytest.UsageError(f"--labkit: {error}") from None
    run.__enter__()
    config.add_cleanup(run.__exit__)
    config.pluginmanager.register(_Checking(run), "labkit-check")


class _Checking:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._errors: list[Any] = []
        self._from_workers: list[dict[str, Any]] = []

    @pytest.hookimpl(wrapper=True)
    def _watch(self) -> Generator[None, Any, Any]:
        """An error fails its test even if it was caught, or was raised in another thread."""
        __tracebackhide__ = True
        since, ended_well = len(self._run.trace.errors), False
        try:
            result = yield
            ended_well = True
        finally:
            errors = self._run.errors(ended_well, since)
            self._errors += errors
        if errors:
            raise errors[0].with_traceback(None)
        return result

    pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _watch

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._run.judge_outputs()
        if hasattr(session.config, "workeroutput"):  # this is one of pytest-xdist's processes
            session.config.workeroutput["labkit"] = vars(self._run.report(self._errors))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if report := getattr(node, "workeroutput", {}).get("labkit"):
            self._from_workers.append(report)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        report = self._run.report(self._errors)
        for other in self._from_workers:
            report.add(type(report)(**other))
        terminalreporter.section("labkit")
        terminalreporter.write_line(str(report))
