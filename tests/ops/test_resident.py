import pytest
import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit import launch_resident, resident_programs


@triton.jit
def rotate(x_ptr, rounds, barrier_ptr, BLOCK: tl.constexpr, status=None):
    """In each round, every block moves one program along and grows by 1."""
    programs = tl.num_programs(0) * tl.num_programs(1)
    me, i = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, BLOCK)
    for _ in range(rounds):
        x = tl.load(x_ptr + me * BLOCK + i)
        ll.grid_barrier(barrier_ptr, 0.05 if status is not None else 20.0, status)
        tl.store(x_ptr + (me + 1) % programs * BLOCK + i, x + 1)
        ll.grid_barrier(barrier_ptr, 0.05 if status is not None else 20.0, status)


def rows(programs, device="cpu", block=8):
    return torch.randint(99, (programs, block), device=device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32])
def test_one_counter_serves_any_rounds_launches_and_grids(device, dtype):
    counter = torch.zeros(1, dtype=torch.int32, device=device).view(dtype)
    for grid, rounds in [((5,), 3), ((1,), 2), ((3, 2), 1), ((7,), 0), ((2,), 5)]:
        x = rows(torch.Size(grid).numel(), device)
        expected = x.roll(rounds, 0) + rounds
        launch_resident(rotate, grid, x, rounds, counter, 8)
        assert torch.equal(x, expected)
    assert counter.item() == 0


@pytest.mark.parametrize("seed", range(4))
def test_any_schedule_and_a_counter_from_the_launcher(seed):
    x = rows(6)
    expected = x.roll(3, 0) + 3
    with labkit.simulate(seed, resident=6, shuffle=True):
        launch_resident(rotate, lambda meta: (x.numel() // meta["BLOCK"],), x, 3, BLOCK=8)
    assert torch.equal(x, expected)


def test_a_grid_that_cannot_be_resident_is_refused(device):
    x = rows(100_000, device)
    before, fit = x.clone(), resident_programs(rotate, x, 2, BLOCK=8)
    for programs in (fit + 1, 100_000):
        with pytest.raises(ValueError, match=f"{programs:,} programs, and only {fit:,} of rotate"):
            launch_resident(rotate, (programs,), x, 2, BLOCK=8)
    assert torch.equal(x, before)
    launch_resident(rotate, (fit,), x, 2, BLOCK=8)
    assert torch.equal(x[:fit], before[:fit].roll(2, 0) + 2)


def test_without_the_launcher_it_deadlocks_or_reports():
    counter, status = torch.zeros(2, 1, dtype=torch.int32)
    with pytest.raises(labkit.DeadlockError, match="Never started"), labkit.simulate(resident=3):
        rotate[(4,)](rows(4), 2, counter, 8)
    with labkit.simulate(resident=3, strict=False):
        assert resident_programs(rotate, rows(4), 2, BLOCK=8) == 3
        rotate[(4,)](rows(4), 2, counter.zero_(), 8, status)
    assert 1 <= status.item() <= 3


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"plain @triton\.jit"):
        launch_resident(triton.heuristics({})(rotate), (1,), rows(1), 1, BLOCK=8)
    with pytest.raises(TypeError, match="grid=4 must be a tuple"):
        launch_resident(rotate, 4, rows(4), 1, BLOCK=8)
    with pytest.raises(TypeError, match="no tensor"):
        launch_resident(rotate, (1,), 0, 1, BLOCK=8)


def test_compiles(arch):
    counter = torch.zeros(1, dtype=torch.int32)
    for status in (None, counter):
        compiled = labkit.compile(rotate, rows(1), 5, counter, 8, status, arch=arch)
        assert "atom.release.gpu" in compiled.ptx and "ld.acquire.gpu" in compiled.ptx


@pytest.mark.gpu
class TestOnTheGpu:
    def test_two_streams_at_once_and_graph_replays(self):
        xs = [rows(100, "cuda", 1024) for _ in range(2)]
        expected = [x.roll(4 * 333, 0) + 4 * 333 for x in xs]
        graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in xs]
        torch.cuda.synchronize()
        for x, stream in zip(xs, streams, strict=True):
            with torch.cuda.stream(stream):
                launch_resident(rotate, (100,), x, 333, BLOCK=1024)
        counter = torch.zeros(1, dtype=torch.int32, device="cuda")
        with torch.cuda.graph(graph):
            launch_resident(rotate, (100,), xs[0], 333, BLOCK=1024)
            launch_resident(rotate, (100,), xs[1], 333, counter, BLOCK=1024)
        for _ in range(3):
            graph.replay()
        assert all(map(torch.equal, xs, expected))

    def test_a_starved_barrier_reports_and_the_gpu_goes_on(self):
        counter, status = torch.zeros(2, 4, dtype=torch.int32, device="cuda")
        rotate[(100_000,)](rows(100_000, "cuda"), 5, counter, 8, status)
        assert 1 <= status[0].item() <= 100_000
