"""What a launch says when there is neither a GPU nor a simulation."""

import importlib
from typing import Any

from labkit.sim.internals.launches import PlainError


class NoGpuError(PlainError, RuntimeError):
    pass


def explain_missing_gpu() -> None:
    """From now on, a launch with neither a GPU nor a simulation says what to do."""
    module: Any = importlib.import_module("triton.runtime.driver")
    create = module._create_driver

    def create_or_explain() -> Any:
        try:
            return create()
        except RuntimeError as error:
            if not str(error).startswith("0 active drivers"):
                raise
            raise NoGpuError(
                "Triton has 0 active drivers, as there is no GPU. Put the launch inside "
                "`with labkit.simulate():` to run it on CPU tensors."
            ) from None

    module._create_driver = create_or_explain
