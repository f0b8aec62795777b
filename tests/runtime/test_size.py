"""A CPU call that would take minutes is refused at once, with nothing written."""

import pytest
import torch

import labkit
from labkit.sim import Options, share_of_limits


def ones(*shape):
    return torch.ones(()).expand(shape)


LARGE = {
    "causal_conv1d": lambda: labkit.causal_conv1d(ones(2**14, 512), ones(64)),
    "gather_rows": lambda: labkit.gather_rows(ones(4, 2**20), range(2**19), check=False),
    "bincount": lambda: labkit.bincount(
        torch.zeros(2**20, dtype=torch.int32), bins=1, config={"BLOCK": 1, "PROGRAMS": 1}
    ),
    "transpose": lambda: labkit.transpose(ones(1024, 1024), config={"BLOCK_M": 1, "BLOCK_N": 1}),
    "diagonal_sums": lambda: labkit.diagonal_sums(ones(2**21, 2, 2)),
    "cumsum": lambda: labkit.cumsum(ones(2**20), config={"BLOCK": 2}),
}
LARGE_WRITES = {
    "causal_conv1d_step": lambda ring: labkit.causal_conv1d_step(
        ones(1, 2**20, 4), ring[None], [0], ones(2)
    ),
    "copy_rows": lambda dst: labkit.copy_rows(
        dst, [0] * 2**18, ones(1, 4), [0] * 2**18, check=False, config={"BLOCK_R": 1}
    ),
    "copy_tiles": lambda dst: labkit.copy_tiles(
        dst, ones(*dst.shape), config={"BLOCK_M": 1, "BLOCK_N": 1}
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_small_blocks_long_loops_and_arithmetic_all_count(name):
    with pytest.raises(ValueError, match=rf"times its limit.*labkit\.reference\.{name},"):
        LARGE[name]()


@pytest.mark.parametrize("name", LARGE_WRITES)
def test_nothing_is_written(name):
    dst = torch.zeros(2**17, 4)
    with pytest.raises(ValueError, match=rf"labkit\.reference\.{name},"):
        LARGE_WRITES[name](dst)
    assert not dst.any()


def test_a_simulations_own_limits_hold(call):
    tensors = [tensor.cpu() for tensor in call.fresh()]
    with pytest.raises(ValueError, match="times its limit"), labkit.simulate(max_steps=2) as trace:
        call(*tensors)
    assert not trace.launches


def test_a_dry_run_foresees_the_lanes_and_leaves_the_schedule_alone():
    x, weight, orders = torch.randn(256, 64), torch.randn(4), []
    for max_steps in (10**9, 10**4):  # only under the lower limit is it worth a dry run
        with labkit.simulate(3, max_steps=max_steps) as trace:
            labkit.causal_conv1d(x, weight, config={"BLOCK_T": 64, "UNROLL": 8})
        (launch,) = trace.launches
        orders.append([access.program for access in launch.accesses])
    assert orders[0] == orders[1]
    lanes = sum(access.offsets.size + access.masked for access in launch.accesses)
    options = Options(max_steps=10**9, max_lanes=lanes)
    assert share_of_limits(lambda: launch.kernel[launch.grid](**launch.arguments), options) == 1
