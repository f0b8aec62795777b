"""`labkit check` and `pytest --labkit`."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from labkit.cli import main
from labkit.sim import report

KERNEL = """
import sys, threading, torch, triton, triton.language as tl

@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + i, mask=i < n)))

def run(size, n, programs=1):
    x, out = torch.ones(size, device="cuda:1"), torch.empty(1, device="cuda:1")
    total[(programs,)](x, out, n, 16)
    return out.item()
"""


@pytest.fixture
def check(tmp_path, capsys):
    def run(code, *options, arguments=()):
        (script := tmp_path / "my script.py").write_text(KERNEL + textwrap.dedent(code))
        status = main(["check", *options, str(script), *arguments])
        return status, *capsys.readouterr()

    return run


def test_a_clean_script_gets_its_arguments_and_prints_first(check):
    code = "print(__name__, sys.argv[1:], run(16, 16), torch.cuda.get_device_capability())"
    status, out, _ = check(code, "--arch", "sm_80", arguments=["--arch", "x", "-h"])
    assert status == 0
    assert out.splitlines() == [
        "__main__ ['--arch', 'x', '-h'] 16.0 (8, 0)",
        "",
        "labkit checked 1 launch for sm_80: 0 errors, 0 warnings.",
    ]


def test_the_readme_shows_the_real_report(capsys, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    assert main(["check", "examples/row_norms.py"]) == 1
    assert f"row_norms.py{capsys.readouterr().out}```" in Path("README.md").read_text()


def test_a_warning_is_shown_once_and_fails_only_on_request(check):
    status, out, err = check("run(10, 10), run(9, 9)")
    assert status == 0 and not err
    assert out.count("my script.py:7: warning [masked-lanes]") == 1 and "2 launches" in out
    assert check("run(10, 10)", "--strict")[0] == 1


@pytest.mark.parametrize(
    "code",
    [
        "run(10, 12)",
        "try: run(10, 12)\nexcept Exception: sys.exit(0)",
        "threading.Thread(target=run, args=(10, 12)).start()",
    ],
)
def test_an_error_fails_even_if_the_script_hides_it(check, monkeypatch, code):
    monkeypatch.setattr("threading.excepthook", id)
    status, out, _ = check(code)
    assert status == 1 and out.count("my script.py:7: error [out-of-bounds]") == 1


def test_a_launch_too_large_never_counts_as_clean(check):
    status, out, _ = check("try: run(16, 16, 10**8)\nexcept Exception: pass")
    assert status == 1 and "100,000,000 programs" in out and "1 too large to check" in out


def test_what_the_simulator_cannot_run_is_neither_an_error_nor_clean(check):
    code = """
        @triton.jit
        def copy(x):
            v = tl.load(x)
            v = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [v], tl.float32, True, 1)
            tl.store(x, v)
        copy[(1,)](torch.ones(1, device="cuda"))
    """
    status, out, _ = check(code)
    assert status == 1 and "0 launches" in out
    assert "0 errors, 0 warnings, and 1 that the simulator cannot run." in out


def test_tf32_is_one_warning_with_all_its_lines(check):
    code = """
        @triton.jit
        def cube(x, out):
            at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
            square = tl.dot(tl.load(x + at), tl.load(x + at))
            tl.store(out + at, tl.dot(square, tl.load(x + at)))
        cube[(1,)](*torch.ones(2, 16, 16, device="cuda"))
    """
    out = check(code)[1]
    assert "1 warning." in out and "script.py:17: warning [tf32]" in out and "script.py:18\n" in out


def test_other_processes_are_said_to_be_left_out(check):
    code = "import multiprocessing as m; (p := m.get_context('spawn').Process()).start(); p.kill()"
    assert "started other processes" in check(code + "; p.join()")[1]


def test_the_scripts_own_failure_is_passed_on(check):
    status, out, err = check("assert run(16, 16) == 0, 'wrong sum'")
    assert status == 1 and "wrong sum" in err and "runpy" not in err and "1 launch" in out
    assert check("sys.exit(3)")[0] == 3
    assert check("raise KeyboardInterrupt")[0] == 130
    assert "No Triton kernel was launched" in check("")[1]
    assert main(["check", "no-such-script.py"]) == 2 and check("", "--arch", "h100")[0] == 2


def test_timing_is_said_to_be_unmeasured_and_profiles_come_on_request(check):
    status, out, _ = check("print(triton.testing.do_bench(lambda: run(16, 16)))", "--profile")
    assert status == 0 and out.startswith("nan") and "No time was measured" in out
    assert "1 launch " in out and "sectors" in out


def test_a_long_run_shows_progress(check, monkeypatch):
    monkeypatch.setattr(report, "_QUIET", 0.01)
    assert "1 launch checked in" in check("run(16, 16); import time; time.sleep(0.3)")[2]


def run_pytest(folder, *options):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [(), ("-n", "1")])
def test_the_plugin_fails_the_test_in_which_an_error_happens(tmp_path, options):
    (tmp_path / "conftest.py").write_text("import torch; assert torch.cuda.device_count() > 1")
    tests = """
        import contextlib, pytest
        def test_warns(): assert run(10, 10) == 10
        def test_overruns(): run(10, 12)
        def test_hides_it():
            with contextlib.suppress(Exception): run(10, 12)
        def test_expects_a_refusal():
            with pytest.raises(triton.CompilationError): total[(1,)](torch.ones(3), None, 3, 3)
    """
    (tmp_path / "test_it.py").write_text(KERNEL + textwrap.dedent(tests))
    out = run_pytest(tmp_path, "--labkit", "-rf", *options).stdout
    assert "2 failed, 2 passed" in out, out
    assert "FAILED test_it.py::test_overruns" in out and "FAILED test_it.py::test_hides_it" in out
    assert "warning [masked-lanes]" in out and "checked 4 launches" in out


@pytest.mark.sweep
@pytest.mark.parametrize("limit", ["steps", "lanes"])
def test_the_plugin_fails_a_launch_past_its_limit(tmp_path, limit):
    (tmp_path / "test_it.py").write_text(KERNEL + "def test_it(): run(16, 16)")
    out = run_pytest(tmp_path, "--labkit", f"--labkit-max-{limit}", "1").stdout
    assert "1 failed" in out and f"max_{limit}=1" in out, out


def test_the_plugin_does_nothing_without_its_flag(tmp_path):
    test = "import sys\ndef test_it(): assert not {'labkit', 'torch'} & sys.modules.keys()"
    (tmp_path / "test_it.py").write_text(test)
    result = run_pytest(tmp_path)
    assert result.returncode == 0 and "labkit" not in result.stdout
