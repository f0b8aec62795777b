"""`labkit check` and `pytest --labkit`."""

import json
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
    x, out = torch.ones(size, device="cuda"), torch.empty(1, device="cuda")
    total[(programs,)](x, out, n, 16)
    return out.item()
"""


@pytest.fixture(autouse=True)
def not_on_github(monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)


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
    assert f"row_norms.py\n{capsys.readouterr().out}```" in Path("README.md").read_text()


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
        "import concurrent.futures as f, time; p = f.ThreadPoolExecutor(1)\n"
        "p.submit(time.sleep, 0.2), p.submit(run, 10, 12)",
        "import labkit\ntry:\n with labkit.simulate(): run(10, 12)\nexcept Exception: pass",
        "import os\ntry: run(10, 12)\nfinally: os._exit(0)",
    ],
)
def test_an_error_fails_even_if_the_script_hides_it(check, monkeypatch, code):
    monkeypatch.setattr("threading.excepthook", id)
    status, out, _ = check(code)
    assert status == 1 and out.count("my script.py:7: error [out-of-bounds]") == 1


def test_it_goes_on_past_an_error_until_it_needs_a_result(check):
    code = """
        x, out = torch.ones(10, device="cuda"), torch.ones(1, device="cuda")
        total[(1,)](x, out, 12, 16)
        assert out == 10
        total[(1,)](x, x[:0], 10, 16)
        out.item()
        print("never")
    """
    status, out, _ = check(code)
    assert status == 1 and "2 launches" in out and "never" not in out
    assert "[assertion-skipped]" in out and "[value-needed]" in out


NOT_CLEAN = {
    "sampled": "run(16, 16, 10**8)",
    "other-process": "import multiprocessing as m; m.get_context('fork').Pool(1).map(abs, [1])",
    "interrupted": "import signal\ntry: signal.raise_signal(2)\nexcept KeyboardInterrupt: pass",
    "unsupported": "try: torch.eye(2, device='cuda').half().det()\nexcept Exception: exit(9)",
    "threads-unknown": """
        @triton.jit(noinline=True)
        def apart(x):
            tl.store(x, tl.load(x) + 1)
        @triton.jit
        def outer(x):
            apart(x)
        outer[(1,)](torch.ones(1, device="cuda"))
    """,
}


@pytest.mark.parametrize("kind", NOT_CLEAN)
def test_what_was_not_checked_is_named_and_makes_the_status_3(check, kind, tmp_path):
    code = f"run(16, 16)\n{textwrap.dedent(NOT_CLEAN[kind])}"
    status, out, err = check(code, "--json", str(tmp_path / "out.json"))
    written = json.loads((tmp_path / "out.json").read_text())
    assert status == written["status"] == 3 and "NOT checked" in out, (out, err)
    assert ("unchecked", kind) in [(each["severity"], each["kind"]) for each in written["findings"]]
    assert written["launches"]["checked"] == 1


def test_findings_go_to_json_and_to_github_with_their_place(check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    out = check("run(10, 12)", "--json", "out.json")[1]
    error = json.loads(Path("out.json").read_text())["findings"][0]
    place = {"file": "my script.py", "line": 7, "argument": "x", "index": [10]}
    assert error.items() >= (place | {"severity": "error", "kind": "out-of-bounds"}).items()
    (line,) = [each for each in out.splitlines() if each.startswith("::error ")]
    assert line.startswith("::error file=my script.py,line=7,") and "%0A" in line
    assert check("", "--json", "other.py")[0] == 2


@pytest.mark.parametrize(("kind", "status"), [("masked-lanes", 0), ("tf32", 1)])
def test_a_comment_accepts_one_kind_of_warning_on_its_line(check, monkeypatch, kind, status):
    commented = KERNEL.replace("i < n)))", f"i < n)))  # labkit: ignore[{kind}, out-of-bounds]")
    monkeypatch.setitem(globals(), "KERNEL", commented)
    assert check("run(10, 10)", "--strict")[0] == status and check("run(10, 12)")[0] == 1


def test_a_module_runs_by_its_name(tmp_path, monkeypatch, capsys):
    (tmp_path / "a_module.py").write_text(KERNEL + "print(run(16, 16), sys.argv[1:])")
    monkeypatch.chdir(tmp_path)
    assert main(["check", "--arch", "L4", "-m", "a_module", "-x"]) == 0
    assert "16.0 ['-x']" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "cure"),
    [
        ("total(x, x, 16, 16)", "total[(4,)](...)"),
        ("run[(1,)](16, 16)", "put @triton.jit above it"),
        ("total[(3)](x, x, 16, 16)", "with its comma"),
        ("total[(1,)](x, x, 16, BLOK=16)", "Did you mean BLOCK for BLOK?"),
    ],
)
def test_a_slip_in_a_launch_gets_its_cure_and_no_long_traceback(check, code, cure):
    status, _, err = check(f"x = torch.ones(16, device='cuda')\n{code}")
    assert status == 1 and cure in err and len(err.splitlines()) <= 8, err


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


def test_the_scripts_own_failure_is_passed_on(check):
    status, out, err = check("assert run(16, 16) == 0, 'wrong sum'")
    assert status == 1 and "wrong sum" in err and "runpy" not in err and "1 launch" in out
    assert check("sys.exit(4)")[0] == 4
    assert check("raise KeyboardInterrupt")[0] == 130
    assert "No Triton kernel was launched" in check("")[1] and check("")[0] == 3
    assert main(["check", "no-such-script.py"]) == 2 and check("", "--arch", "h1000")[0] == 2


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
@pytest.mark.parametrize(
    ("code", "options", "status", "words"),
    [
        ("def test_it(): run(16, 16)", ["--labkit-max-lanes", "1"], 3, "1 skipped"),
        ("def test_it(): run(16, 16)", ["--labkit-max-steps=1", "--labkit-strict"], 1, "1 failed"),
        ("def test_it(): run(10, 10)", ["--labkit-strict"], 1, "1 failed"),
        ("def test_it(): run(16, 16)", ["--labkit-strict", "-n1"], 0, "1 passed"),
        ("def test_it():\n try: run(10, 12)\n except Exception: pytest.skip()", [], 1, "1 failed"),
        ("try: run(10, 12)\nexcept Exception: pass\ndef test_it(): pass", [], 1, "1 error,"),
        ("@pytest.mark.xfail\ndef test_it(): run(10, 12)", [], 0, "1 xfailed"),
    ],
)
def test_only_a_test_that_was_checked_whole_is_a_plain_pass(tmp_path, code, options, status, words):
    (tmp_path / "test_it.py").write_text(f"import pytest{KERNEL}{code}")
    result = run_pytest(tmp_path, "--labkit", *options)
    assert result.returncode == status and words in result.stdout, result.stdout


def test_the_plugin_does_nothing_without_its_flag(tmp_path):
    test = "import sys\ndef test_it(): assert not {'labkit', 'torch'} & sys.modules.keys()"
    (tmp_path / "test_it.py").write_text(test)
    result = run_pytest(tmp_path)
    assert result.returncode == 0 and "labkit" not in result.stdout
