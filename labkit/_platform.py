"""Says, before anything else is imported, if this system, PyTorch or Triton is not supported."""

import importlib.util
import sys
import warnings

# The oldest and the newest release of each that the tests run on.
TESTED = {"PyTorch": ((2, 11), (2, 16)), "Triton": ((3, 6), (3, 9))}


def tested(package: str) -> str:
    """Such as "Triton 3.6 to 3.9"."""
    oldest, newest = TESTED[package]
    return "{} {}.{} to {}.{}".format(package, *oldest, *newest)


def supported(package: str, version: str) -> bool:
    oldest, newest = TESTED[package]
    return oldest <= tuple(map(int, version.split(".")[:2])) <= newest


if sys.platform != "linux" and importlib.util.find_spec("triton") is None:
    raise ImportError(
        "labkit needs Triton, which exists only for Linux. Open the book on Binder, which needs "
        "only a browser; or install it in a Linux container (docker run -it python:3.12 bash); or, "
        "on Windows, in WSL. The README has the steps, and none of them needs a GPU."
    )

import torch  # noqa: E402
import triton  # noqa: E402

for _package, _version in ("PyTorch", torch.__version__), ("Triton", triton.__version__):
    if not supported(_package, _version):
        warnings.warn(
            f"labkit is tested with {tested(_package)}, and this is {_version}. Its kernels and "
            f"its simulator may fail. Install {tested('PyTorch')}, which brings its own Triton.",
            stacklevel=2,
        )


def refuse_amd() -> None:
    """Call before compiling for a GPU: on our inline PTX, AMD's compiler aborts the process."""
    if torch.version.hip:
        raise RuntimeError(
            f"labkit's kernels need an NVIDIA GPU, and this PyTorch is built for ROCm "
            f"{torch.version.hip}. Use CPU tensors, which are simulated, or labkit.reference."
        )
