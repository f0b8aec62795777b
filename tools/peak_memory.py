"""Run a command, and fail if it and its children ever hold more than so many MB together.

python tools/peak_memory.py 1500 pytest --nbval notebooks/00_start_here.ipynb
"""

import contextlib
import sys
import time

import psutil


def main(limit: str, *command: str) -> int:
    process, peak = psutil.Popen(command), 0
    while (status := process.poll()) is None:
        # A child that has been forked, and has not yet started its own program, is not a second
        # copy of its parent. So pages that are shared are counted once.
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.1)
    print(f"{command[-1]}: at most {peak / 1e6:,.0f} MB, where {limit} are allowed")
    return int(status or peak > 1e6 * float(limit))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
