"""Work out the constants of `labkit/sim/rates.py` from the microbenchmarks' times.

python -m tools.estimates.constants tools/estimates/recordings/microbenchmarks.json
"""

import json
import sys
from pathlib import Path
from typing import Any

from labkit.sim.cards import Card, card_of
from labkit.sim.rates import rates_of

MIB = 2**20


def sharpness(a: float, b: float, together: float) -> float:
    """The power by which two limits come nearest to the time that they took together."""
    powers = [n / 10 for n in range(10, 100)]
    return min(powers, key=lambda p: abs((a**p + b**p) ** (1 / p) - together))


def derive(recording: dict[str, Any], card: Card) -> dict[str, float]:
    times: dict[str, float] = recording["microseconds"]
    published, launch = rates_of(card), times["launch"]
    us = {name: time - launch for name, time in times.items()}
    cycles = {name: time * card.clock_mhz for name, time in us.items()}

    def on_each_sm(name: str, count: int) -> float:
        """The cycles that one SM takes over each of so many things, which all SMs share out."""
        return cycles[name] * card.sms / count

    def chase(level: str) -> float:
        return (cycles[f"chase {level} further"] - cycles[f"chase {level}"]) / 2048

    def summing(warps: int) -> float:
        return cycles[f"2,048 sums over {warps} warps"] / 2048

    read_rate = 768 * MIB / (us["read 1024 MiB"] - us["read 256 MiB"])
    # A long read takes longer than its bytes explain, by the dirty bytes that it pushes out of L2.
    pushed_out = us["read 256 MiB"] * read_rate - 256 * MIB
    step = summing(1) / 5  # a shuffle, an add, and issuing both
    shuffle = step - 6
    in_flight = {n: next(t for k, t in us.items() if f"with {n} KiB in" in k) for n in (1, 8)}
    trips = 2**26 // (card.sms * 256)
    tensor_clock = recording["MHz while tensor cores work"] / card.clock_mhz
    tensor_peak = published.tensor_flops * card.sms * card.clock_mhz * tensor_clock
    products = f"{4 * card.sms} programs multiply 128 x 64 x 128 float16 128 times"
    wgmma = 4 * card.sms * 128 * 2 * 128 * 64 * 128 / us[products] / tensor_peak
    old = us[f"{64 * card.sms} warps make 4,096 mma"]
    mma = 64 * card.sms * 4096 * 2 * 16 * 8 * 16 / old / tensor_peak
    starting = us["start 2**18 programs of 8 warps"]
    # With 32 warps an SM holds two programs, so each of these waves takes one program's time.
    wave = us["copy 64 MiB, a byte for each thread of 32 warps"]
    scattered = "2**24 adds in runs of 1 to 1048576 cells"
    return {
        "launch_us": launch,
        "start_cycles": on_each_sm("start 2**18 programs of 4 warps", 2**18),
        "handover_cycles": 2 * on_each_sm("start 2**18 programs of 32 warps", 2**18),
        "one_way_share": read_rate / published.memory_peak,
        "copy_share": 2048 * MIB / us["copy 1024 MiB"] / published.memory_peak,
        "half_line_bytes": us["load 2**24 floats in random runs of 1"] * read_rate / 2**24,
        "l2_share": pushed_out / published.l2_size,
        "l2_write_bytes": 1
        / on_each_sm("store 2**25 floats in random runs of 32 within 4 MiB", 2**27),
        "l2_read_cycles": on_each_sm("load 2**25 floats in random runs of 1 within 4 MiB", 2**25),
        "l2_write_cycles": on_each_sm("store 2**25 floats in random runs of 1 within 4 MiB", 2**25),
        "atomic_cycles": on_each_sm(f"relaxed float32: {scattered}", 2**24),
        "returning_atomic_cycles": on_each_sm(f"acq_rel float32: {scattered}", 2**24),
        "slice_cycles": cycles["relaxed int32: 2**20 adds in runs of 1 to 1 cells"] / 2**20,
        "float_add_cycles": cycles["relaxed float32: 2**20 adds in runs of 1 to 1 cells"] / 2**20,
        "l1_lines": 1 / on_each_sm("load 2**27 floats from L1, 132 bytes apart", 2**27),
        "shared_latency": shuffle,
        # Four warps add two steps, two loads of shared memory and two barriers.
        "barrier_latency": (summing(4) - 7 * step) / 2 - shuffle,
        "l1_latency": chase("L1"),
        "l2_latency": chase("L2"),
        # A trip of that loop also has a reduction, of about three steps.
        "memory_latency": in_flight[1] * card.clock_mhz / trips - 3 * step,
        "fence_latency": cycles["acq_rel float32: one program adds 1,024 times"] / 1024
        - chase("L2"),
        "tensor_share": wgmma,
        "tensor_clock": tensor_clock,
        "mma_share": mma / wgmma,
        "queued_sharpness": sharpness(in_flight[1] / 8, us["read 256 MiB"], in_flight[8]),
        "side_by_side_sharpness": sharpness(
            starting, wave / 2, us["copy 64 MiB, a byte for each thread of 8 warps"]
        ),
    }


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    for name, value in derive(results, card_of(results["card"].split()[1])).items():
        print(f"{name} = {value:.3g}")
