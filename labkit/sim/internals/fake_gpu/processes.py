"""Notices when the program starts another Python process, which the fake GPU does not reach."""

import os
import re
import subprocess
from multiprocessing.process import BaseProcess
from typing import Any

from labkit.sim.internals.fake_gpu.state import is_in_use, report
from labkit.sim.internals.patching import Replacements

_PYTHON = re.compile(r"\b(python[\d.]*|torchrun|pytest)(?![\w./-])")


def _forking(start: Any, *args: Any, **kwargs: Any) -> Any:
    if is_in_use():
        report(
            "other-process",
            "The program starts another Python process, whose launches are not checked.",
            "If it launches any, check them there, inside `with labkit.check():`.",
        )
    return start(*args, **kwargs)


def _running_a_command(start: Any, *args: Any, **kwargs: Any) -> Any:
    words = [each for each in (*args, kwargs.get("args")) if isinstance(each, str | list | tuple)]
    is_python = _PYTHON.search(str(words))
    return _forking(start, *args, **kwargs) if is_python else start(*args, **kwargs)


WRAPPERS: Replacements = {
    (BaseProcess, "start"): _forking,
    (os, "fork"): _forking,
    (subprocess.Popen, "__init__"): _running_a_command,
    (os, "system"): _running_a_command,
}
