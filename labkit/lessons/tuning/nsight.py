"""Nsight Compute's names for the profile's counters, and three launches that it measured."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labkit.sim import Launch
from labkit.ui.text import Markdown, table

METRICS = {
    "load_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    "load_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "store_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum",
    "store_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
}


def recording() -> Any:
    """An extract of what `tools/measure_counters.py` wrote."""
    return json.loads(Path(__file__).with_name("counters.json").read_text())


def beside_profile(launches: Mapping[str, Launch]) -> Markdown:
    """Each launch's profile, over the counts that were measured for the case of that name."""
    recorded = recording()
    rows = []
    for name, launch in launches.items():
        profile, measured = launch.profile(recorded["arch"]), recorded["cases"][name]
        rows.append([name, "the profile", *(getattr(profile, counter) for counter in METRICS)])
        rows.append(["", "Nsight Compute", *(measured[counter] for counter in METRICS)])
    header = ["launch", "counted by", *(counter.replace("_", " ") for counter in METRICS)]
    origin = f"Nsight Compute ran on an {recorded['card']}, with Triton {recorded['triton']}."
    return Markdown(f"{table(header, rows).text}\n\n{origin}")
