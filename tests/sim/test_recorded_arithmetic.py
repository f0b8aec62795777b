"""The simulator's numbers against those that `tools/arithmetic_sweep.py` recorded on a GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch

import labkit
from tools.arithmetic_sweep import FLOATS, OPERATIONS, VALUES, sweep, values

RECORDED = np.load(Path(__file__).with_name("data") / "arithmetic.npz")


def spelt(numbers):
    """NaN then equals itself, and -0.0 is not 0.0."""
    return list(map(repr, numbers.tolist()))


@pytest.mark.filterwarnings(
    "ignore:program .* (makes|turns|has a product)"
)  # as the sweep means it to
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_and_casts_give_the_gpus_values(name):
    with labkit.simulate():
        results = sweep(name, "cpu")
    for form, ours in results.items():
        theirs = torch.from_numpy(RECORDED[f"{name} {form}"]).view(ours.dtype)
        if ours.ndim == 1:
            assert spelt(ours) == spelt(theirs), f"to {form}"
            continue
        for operation, mine, gpus in zip(OPERATIONS[name], ours, theirs, strict=True):
            if (name, operation) == ("float32", "/"):  # a GPU's is good to two of the last places
                torch.testing.assert_close(mine, gpus, rtol=2**-22, atol=0, equal_nan=True)
                continue
            if operation == "negative" and name in FLOATS:  # Triton 3.9 changed the sign of -0
                mine, gpus = mine + 0, gpus + 0
            if (name, operation) == ("uint8", "//"):  # that GPU gave 255 for a divisor of 1
                kept = values(name).repeat(VALUES) != 1
                mine, gpus = mine[kept], gpus[kept]
            assert spelt(mine) == spelt(gpus), f"{operation} on {form}"
