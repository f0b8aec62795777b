"""The chapters' step-by-step kernels, on sizes that fit no block."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import labkit
from labkit.lessons.atomics import steps as atomics
from labkit.lessons.basics import steps as basics
from labkit.lessons.conv1d import steps as conv1d
from labkit.lessons.gather import steps as gather
from labkit.lessons.tiles import steps as tiles
from tests.lessons.notebook_cells import kernel_in

CONV1D = [
    (conv1d.reload_taps, {"BLOCK_T": 4}),
    (conv1d.where_ring, {}),
    (conv1d.register_ring, {"UNROLL": 3}),
    (conv1d.halo_ring, {"BLOCK_T": 4, "UNROLL": 3}),
]
GATHER = [
    (gather.index_per_element, {"BLOCK": 16}),
    (gather.index_per_row, {"BLOCK_C": 4}),
    (gather.tile_of_rows, {"BLOCK_R": 2, "BLOCK_C": 4}),
]
TILES = [
    (tiles.block_of_pointers, (8, 16)),
    (tiles.block_pointer, (8, 16)),
    (kernel_in("03_block_pointers", "walk"), (19, 13)),
    (tiles.grid_of_tiles, (19, 37)),
    (tiles.transposed_tiles, (19, 37)),
]


@pytest.mark.parametrize(("kernel", "config"), CONV1D)
@pytest.mark.parametrize(("shape", "width"), [((11, 13), 4), ((1, 1), 1), ((3, 9), 8)])
def test_conv1d(device, kernel, config, shape, width):
    x, w = torch.randn(shape, device=device), torch.randn(width, device=device)
    y = conv1d.run(kernel, x, w, BLOCK_N=8, **config)
    torch.testing.assert_close(y, labkit.reference.causal_conv1d(x, w))


@pytest.mark.parametrize(("kernel", "config"), GATHER)
def test_gather(device, kernel, config):
    dst, src = torch.randn(2, 6, 7, device=device)
    targets, sources = torch.tensor([[5, 0, 2], [1, 1, 4]], device=device)
    expected = labkit.reference.copy_rows(dst.clone(), targets, src, sources)
    assert torch.equal(gather.run(kernel, dst, targets, src, sources, **config), expected)


@pytest.mark.parametrize(("kernel", "shape"), TILES)
def test_tiles(device, kernel, shape):
    src = torch.randn(shape, device=device)
    expected = src.T if kernel is tiles.transposed_tiles else src
    dst = tiles.run(kernel, src.new_zeros(expected.shape), src, BLOCK_M=8, BLOCK_N=16)
    assert torch.equal(dst, expected)


def test_the_tiled_matmul(device):
    a, b = (torch.randint(-3, 4, shape, device=device).half() for shape in ((19, 37), (37, 21)))
    c = tiles.matmul(tiles.matmul_kernel, a, b, BLOCK_M=16, BLOCK_N=16, BLOCK_K=16)
    assert torch.equal(c.float(), a.float() @ b.float())


def test_every_step_compiles(arch):
    x, rows = torch.randn(8, 16), torch.arange(8)
    with labkit.simulate() as trace:
        for kernel, config in CONV1D:
            conv1d.run(kernel, x, torch.randn(4), BLOCK_N=16, **config)
        for kernel, config in GATHER:
            gather.run(kernel, x.clone(), rows, x, rows, **config)
        for kernel, _ in TILES:
            tiles.run(kernel, x.clone(), x, BLOCK_M=8, BLOCK_N=16)
        a, b = x.half(), x.T.contiguous().half()
        tiles.matmul(tiles.matmul_kernel, a, b, BLOCK_M=16, BLOCK_N=16, BLOCK_K=16)
        basics.add_relu(x[0], x[1])
        basics.strided_copy[(1,)](x, x.clone(), 4, 2, BLOCK=4, MASK=True)
    assert all(launch.compile(arch).opcodes()["STG"] for launch in trace.launches)


def test_the_gluon_kernel_compiles_to_shared_atomics_and_is_right(device):
    if not hasattr(gl.shared_memory_descriptor, "atomic_scatter_add"):
        pytest.skip("needs Triton 3.8")
    kernel = kernel_in("04_atomics", "gluon_atomics", gluon=gluon, gl=gl)
    index, values = atomics.skewed(5000, 128, 8, device), torch.ones(5000, device=device)
    compiled = labkit.compile(kernel, values, index, values, 5000, 128, 512)
    assert "ATOMS.CAST" in compiled.sass
    if device.type == "cuda":
        sums = atomics.run(kernel, index, values, 128, programs=3, BLOCK=512)
        assert torch.equal(sums, torch.bincount(index, values, 128))
