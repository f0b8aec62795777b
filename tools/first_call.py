"""Print how long a gather's first backward pass takes on a GPU, for shapes that are new to it.

python -m tools.first_call
"""

import os
import tempfile
import time

import torch

import labkit

# How many rows are gathered, and from what table.
SHAPES = [
    (65536, (50257, 768), torch.bfloat16),
    (2048, (32000, 1000), torch.float32),
    (300_001, (4099, 37), torch.float16),
    (2**21, (100_000, 3), torch.float32),
]


def main() -> None:
    warm = torch.ones(1, device="cuda", requires_grad=True)
    (2 * warm).backward(warm)  # autograd's own start is not timed
    for count, shape, dtype in SHAPES:
        table = torch.zeros(shape, dtype=dtype, device="cuda", requires_grad=True)
        taken = labkit.gather_rows(table, torch.randint(len(table), (count,), device="cuda"))
        torch.cuda.synchronize()
        start = time.perf_counter()
        taken.backward(torch.ones_like(taken))
        torch.cuda.synchronize()
        print(f"{time.perf_counter() - start:.2f} s for {count:,} rows of {shape} {dtype}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = empty
        main()
