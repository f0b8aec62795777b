"""Ordinary Triton kernels, each at one shape and a dozen or more settings, good and bad.

A third of them, drawn by a seeded shuffle within each family, are in `held_out*.py`. Those only
report the estimate's error: whoever works on the model must not read them, or fit to them.
"""

import importlib
import pkgutil

from tools.estimates.kernels.case import CASES, Case

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["CASES", "Case"]
