"""What this machine can do: versions, GPU and a self-test, with the fix for anything wrong."""

import importlib.metadata
import os
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

import labkit
from labkit import _platform
from labkit.lab import ADD_THE_EXTRA

_FOR_NOTEBOOKS = ("ipywidgets", "matplotlib")
_OLDEST_GPU = (7, 5)
_WITHOUT_THE_GPU = "Set CUDA_VISIBLE_DEVICES= to use the simulator."
_REINSTALL = (
    "Install labkit in a new virtual environment; in a checkout, delete .venv and `make lab`."
)


class Check(NamedTuple):
    name: str
    found: str
    fix: str = ""
    required: bool = True  # if not, a fix is only advice


@dataclass(frozen=True)
class Checkup:
    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        return not any(check.fix and check.required for check in self.checks)

    def __repr__(self) -> str:
        lines = []
        for check in self.checks:
            mark = "ok" if not check.fix else "FAIL" if check.required else "note"
            lines.append(f"{mark:5}{check.name:11}{check.found}")
            if check.fix:
                lines.append(f"{'':16}{check.fix}")
        return "\n".join(lines)


def examine() -> Checkup:
    """Run every check. None of them raises."""
    checks = [
        Check("labkit", labkit.__version__),
        Check("Python", f"{platform.python_version()} on {platform.system()}"),
        _version("PyTorch", torch.__version__),
        _triton(),
        _notebooks(),
        _gpu(),
    ]
    if _interpreting():  # every self-test would fail, for that one reason
        return Checkup(tuple(checks))
    checks += [
        _self_test("simulator", "runs a kernel, and gets the right answer", lambda: _run("cpu")),
        _self_test("compiler", "compiles a kernel for an H100", _compile),
    ]
    if torch.cuda.is_available() and not torch.version.hip:
        fix = _WITHOUT_THE_GPU if torch.cuda.get_device_capability() < _OLDEST_GPU else _REINSTALL
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            fix = "Triton builds its launcher in C: install gcc and Python's headers."
        checks.append(_self_test("GPU run", "gets the right answer", lambda: _run("cuda"), fix))
    return Checkup(tuple(checks))


def _interpreting() -> bool:
    """As Triton reads the variable."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")


def _triton() -> Check:
    version = triton.__version__
    if _interpreting():
        fix = "Unset TRITON_INTERPRET, and run this again: labkit simulates without it."
        return Check("Triton", f"{version}, with TRITON_INTERPRET set", fix)
    return _version("Triton", version)


def _version(package: str, version: str) -> Check:
    if _platform.supported(package, version):
        return Check(package, version)
    return Check(package, version, f"labkit needs {_platform.tested(package)}. {_REINSTALL}")


def _notebooks() -> Check:
    try:
        found = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _FOR_NOTEBOOKS)
    except importlib.metadata.PackageNotFoundError as error:
        fix = f"The kernels work without it, but not the notebooks. {ADD_THE_EXTRA}"
        return Check("notebooks", f"{error.name} is not installed", fix, required=False)
    try:
        return Check("notebooks", f"jupyterlab {importlib.metadata.version('jupyterlab')}, {found}")
    except importlib.metadata.PackageNotFoundError:
        return Check("notebooks", f"{found}; no JupyterLab, which only `labkit lab` needs")


def _gpu() -> Check:
    try:
        _platform.refuse_amd()
    except RuntimeError as error:
        return Check("GPU", "AMD, which labkit does not support", str(error))
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        found = f"{torch.cuda.get_device_name()} (sm_{major}{minor})"
        return Check("GPU", found, _what_it_lacks(major, minor), required=False)
    if not shutil.which("nvidia-smi"):
        return Check("GPU", "none: kernels run in the simulator, and timings are recordings")
    fix = "Install a CUDA build of PyTorch."
    if torch.version.cuda:
        fix = f"Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}."
    return Check(
        "GPU", "an NVIDIA driver is installed, but PyTorch sees no GPU", fix, required=False
    )


def _what_it_lacks(major: int, minor: int) -> str:
    if (major, minor) < _OLDEST_GPU:
        return f"labkit's kernels are compiled for sm_75 and later. {_WITHOUT_THE_GPU}"
    if major < 8:
        return "It has no native bfloat16 and no TMA. Benchmarks in bfloat16 are skipped."
    return ""


def _self_test(name: str, passed: str, test: Callable[[], None], fix: str = _REINSTALL) -> Check:
    try:
        test()
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        return Check(name, f"{type(error).__name__}: {last_line}", fix)
    return Check(name, passed)


def _run(device: str) -> None:
    x, weight = torch.arange(32.0, device=device).view(4, 8), torch.ones(2, device=device)
    expected = labkit.reference.causal_conv1d(x, weight)
    torch.testing.assert_close(labkit.causal_conv1d(x, weight), expected)


def _compile() -> None:
    with labkit.simulate() as trace:
        _run("cpu")
    if not trace.launches[0].compile("sm_90").opcodes()["STG"]:
        raise RuntimeError("the disassembly has no store in it")
