"""Says, before anything else is imported, if this system or this Triton is not supported."""

import importlib.util
import sys
import warnings

OLDEST, NEWEST = (3, 6), (3, 9)
TRITONS = "Triton {}.{} to {}.{}".format(*OLDEST, *NEWEST)


def supported(version: str) -> bool:
    return OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST


if sys.platform != "linux" and importlib.util.find_spec("triton") is None:
    raise ImportError(
        "labkit needs Triton, which exists only for Linux. Open the book on Binder, which needs "
        "only a browser; or install it in a Linux container (docker run -it python:3.12 bash); or, "
        "on Windows, in WSL. The README has the steps, and none of them needs a GPU."
    )

import torch  # noqa: E402
import triton  # noqa: E402

if not supported(triton.__version__):
    warnings.warn(
        f"labkit is tested with {TRITONS}, and this is {triton.__version__}. Its kernels and its "
        "simulator may fail. Install a PyTorch that comes with one of those (2.11 to 2.16).",
        stacklevel=2,
    )


def refuse_amd() -> None:
    """Call before compiling for a GPU: on our inline PTX, AMD's compiler aborts the process."""
    if torch.version.hip:
        raise RuntimeError(
            f"labkit's kernels need an NVIDIA GPU, and this PyTorch is built for ROCm "
            f"{torch.version.hip}. Use CPU tensors, which are simulated, or labkit.reference."
        )
