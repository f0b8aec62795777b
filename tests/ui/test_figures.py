import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit import ui
from labkit.ui.contention import global_queues, warp_queues
from labkit.ui.footprint import Footprint
from labkit.ui.threads import owners
from tools.cells import edited


@triton.jit
def tiles(
    x_ptr,
    rows,
    columns,
    row_stride,
    column_stride,
    STEP: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
):
    r = tl.program_id(0) * STEP + tl.arange(0, R)[:, None]
    c = tl.arange(0, C)[None, :]
    offsets = r.to(tl.int64) * row_stride + c * column_stride
    x = tl.load(x_ptr + offsets, mask=(r < rows) & (c < columns))
    tl.store(x_ptr + offsets, x, mask=r + c < 0)


def simulate(x, programs, step=2, shape=None):
    with labkit.simulate() as trace:
        tiles[(programs,)](x, *(shape or (*x.shape, *x.stride())), step, 2, 4)
    return trace.launches[0]


@pytest.mark.parametrize("x", [torch.ones(3, 3), torch.ones(3, 9)[:, :3]])
def test_owners_and_masked_lanes_are_laid_out_in_the_tensors_shape(x):
    footprint = Footprint(simulate(x, 2).select("x_ptr", "load"))
    assert footprint.last.tolist() == [[0, 0, 0, -1], [0, 0, 0, -1], [1, 1, 1, -1], [-1] * 4]
    beside, below = [[r, 3] for r in range(3)], [[3, c] for c in range(4)]
    assert footprint.masked.T.tolist() == beside + below
    assert not footprint.shared.any()


def test_a_block_that_lies_turned_over_keeps_its_masked_lanes_beside_it():
    footprint = Footprint(simulate(torch.ones(3, 3), 2, shape=(3, 3, 1, 3)).select("x_ptr", "load"))
    beside, below = [[r, 3] for r in range(3)], [[3, c] for c in range(4)]
    assert footprint.masked.T.tolist() == beside + below


def test_accesses_can_be_numbered_instead_of_programs():
    loads = simulate(torch.ones(4, 1), 2).select("x_ptr", "load")
    in_order = Footprint(sorted(loads, key=lambda load: -load.program), by="access")
    assert in_order.last[:, 0].tolist() == [1, 1, 0, 0]


def test_a_transposed_view_is_drawn_as_the_reader_indexes_it():
    footprint = Footprint(simulate(torch.ones(4, 3).T, 2, step=1).select("x_ptr", "load"))
    assert footprint.shared.tolist() == [[False] * 4, [True] * 4, [False] * 4]


@pytest.mark.parametrize("shape", [(), (0,), (5,), (1000,), (2, 3, 4), (2**16, 2**14)])
def test_any_tensor_can_be_drawn(shape):
    x = torch.empty(shape, dtype=torch.int8)
    launch = simulate(x, 1, shape=(1, min(x.numel(), 4), 0, 1))
    for picture in (ui.touched(launch), ui.timeline(launch)):
        data, metadata = picture._repr_mimebundle_()
        assert len(data["image/png"]) > 1000
        assert metadata["image/png"]["alt"] == picture.title


def test_a_deadlocked_launch_can_still_be_drawn():
    @triton.jit
    def wait(flag_ptr):
        while tl.atomic_add(flag_ptr, 0) == 0:
            pass

    with pytest.raises(labkit.DeadlockError), labkit.simulate(resident=2) as trace:
        wait[(3,)](torch.zeros(1))
    assert "never touched memory (1 of them)" in ui.timeline(trace).notes[0]
    assert "atomic conflicts" in ui.counts(trace).text


def test_asking_for_what_is_not_there():
    with labkit.simulate() as trace:
        pass
    with pytest.raises(ValueError, match="trace is empty"):
        ui.touched(trace)
    with pytest.raises(ValueError, match=r"'y_ptr' is not one of .*x_ptr"):
        ui.touched(simulate(torch.ones(2, 2), 1), "y_ptr")


def test_threads_hold_four_neighbours_each():
    @triton.jit
    def copy(x_ptr, y_ptr):
        offsets = tl.arange(0, 8)[:, None] * 32 + tl.arange(0, 32)[None, :]
        tl.store(y_ptr + offsets, tl.load(x_ptr + offsets))

    x = torch.ones(8, 32)
    owner = owners(labkit.compile(copy, x, x, num_warps=2), (8, 32))
    assert (owner == np.arange(256).reshape(8, 32) // 4).all()


def test_fails_lets_only_the_expected_error_through(capsys):
    broken = edited(tiles, "tl.arange(0, R)", "tl.arange(0, 3)")
    with ui.fails(at="power of 2"):
        labkit.compile(broken, torch.ones(1), 1, 1, 1, 1, 2, 2, 4)
    assert "tl.arange(0, 3)[:, None]" in capsys.readouterr().out
    with pytest.raises(KeyError), ui.fails(at="power of 2"):
        raise KeyError
    with ui.fails():
        pass
    assert "mended" in capsys.readouterr().out
    with pytest.raises(ValueError, match="is not in the source"):
        edited(tiles, "nowhere", "")


def test_queues_are_counted_by_bin_and_by_warp():
    index = torch.tensor([0] * 40 + [1] * 24 + [2, 3] * 32)
    with labkit.simulate() as trace:
        for method, copies in [("global", 1), ("replicated", 2), ("shared", 1), ("shared", 8)]:
            labkit.bincount(index, bins=4, method=method, config={"BLOCK": 32, "COPIES": copies})
    plain, replicated, shared, copied = trace.launches
    assert global_queues(plain, "table_ptr").tolist() == [40, 24, 32, 32]
    assert global_queues(replicated, "table_ptr").tolist() == [32, 24, 16, 16]
    assert global_queues(shared, "table_ptr").tolist() == [4] * 4
    assert [sorted(warp_queues(run)) for run in (plain, shared, copied)] == [
        [], [16, 16, 24, 32], [3, 4, 4, 4],
    ]  # fmt: skip
