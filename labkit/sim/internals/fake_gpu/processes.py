"""Notices when the program starts another Python process, which the fake GPU does not reach."""

import os
import re
import subprocess
from collections.abc import Callable
from functools import wraps
from multiprocessing.process import BaseProcess
from typing import Any

from labkit.sim.internals.fake_gpu.state import Replacements, is_in_use, report

_PYTHON = re.compile(r"\b(python[\d.]*|torchrun|pytest)(?![\w./-])")


def _noticed(start: Callable[..., Any], always: bool) -> Callable[..., Any]:
    @wraps(start)
    def call(*args: Any, **kwargs: Any) -> Any:
        words = [
            each for each in (*args, kwargs.get("args")) if isinstance(each, str | list | tuple)
        ]
        if is_in_use() and (always or _PYTHON.search(str(words))):
            report(
                "other-process",
                "The program starts another Python process, whose launches are not checked.",
                "If it launches any, check them there, inside `with labkit.check():`.",
            )
        return start(*args, **kwargs)

    return call


def replacements() -> Replacements:
    starts = {
        (BaseProcess, "start"): True,
        (os, "fork"): True,
        (subprocess.Popen, "__init__"): False,
        (os, "system"): False,
    }
    return {where: _noticed(getattr(*where), always) for where, always in starts.items()}
