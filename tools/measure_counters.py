"""Measure the launches of `counter_cases.py` with Nsight Compute, for the profile's tests.

    python -m tools.measure_counters tests/sim/data/counters.json

It needs a GPU and `ncu`. The file keeps one set of values for each Triton and architecture.
"""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import triton

from labkit._runtime.driver import programs_per_sm
from labkit.sim import Compiled
from tools.counter_cases import CASES

METRICS = {
    "load_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    "load_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "store_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum",
    "store_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "atomic_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_atom.sum",
    "reduction_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_red.sum",
    "shared_atomic_turns": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_atom.sum",
}
KERNELS = "small|shifts|spread|copy|tile|gather|outer|row_sums|stencil|branches|increment|"
KERNELS += "matmul|histogram|described"


def resources(arch: str) -> list[dict[str, int]]:
    """Launch every case, and ask the driver how many of its programs fit on an SM."""
    found = []
    for case in CASES.values():
        kernel = case("cuda")
        compiled = Compiled(kernel, arch)
        found.append(
            {
                "warps": kernel.metadata.num_warps,
                "registers": compiled.registers,
                "shared": compiled.shared,
                "programs_per_sm": programs_per_sm(kernel),
            }
        )
    return found


def counters() -> list[dict[str, int]]:
    with tempfile.NamedTemporaryFile("r") as log:
        command = [
            "ncu",
            "--clock-control",
            "none",
            "--csv",
            "--page",
            "raw",
            "--print-units",
            "base",
        ]
        command += ["--metrics", ",".join(METRICS.values()), "-k", f"regex:^({KERNELS})$"]
        command += ["--log-file", log.name, sys.executable, "-m", "tools.measure_counters"]
        subprocess.run(command, check=True, timeout=600)
        _units, *rows = csv.DictReader(line for line in log if line.startswith('"'))
    return [{k: int(row[name].replace(",", "")) for k, name in METRICS.items()} for row in rows]


def main() -> None:
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    if len(sys.argv) == 1:  # inside ncu
        for case in CASES.values():
            case("cuda")
        return
    measured = zip(CASES, resources(arch), counters(), strict=True)
    path = Path(sys.argv[1])
    runs: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    runs[f"{triton.__version__} {arch}"] = {
        "card": torch.cuda.get_device_name(),
        "cases": {name: fit | counted for name, fit, counted in measured},
    }
    # One case a line.
    path.write_text(
        json.dumps(runs).replace('}, "', '},\n"').replace('"cases": {', '"cases": {\n') + "\n"
    )


if __name__ == "__main__":
    main()
