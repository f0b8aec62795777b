import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.sim.memory import Buffer


@triton.jit
def copy(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, tl.load(x_ptr + i, mask=i < n))


@triton.jit
def poke(x_ptr, offset):
    tl.store(x_ptr + offset, 7)


def fails(kernel, *args, **options):
    with pytest.raises(labkit.OutOfBoundsError) as caught, labkit.simulate(**options):
        kernel[(1,)](*args)
    return caught.value


def test_the_error_names_the_line_argument_index_and_program():
    storage = torch.zeros(16)
    with pytest.raises(labkit.OutOfBoundsError) as caught, labkit.simulate(resident=1):
        copy[(2,)](torch.ones(6), storage[:6], 6, BLOCK=4)
    error = caught.value
    assert (error.argument, error.index, error.programs) == ("y_ptr", (6,), (1,))
    assert "program 1 stores to y_ptr[6], but that tensor has shape (6,)" in str(error)
    assert "tl.store(y_ptr + i, tl.load(x_ptr + i, mask=i < n))" in str(error)
    assert f"test_bounds.py:{copy.fn.__code__.co_firstlineno + 3}" in str(error)
    assert storage.tolist() == [1] * 4 + [0] * 12, "not even the good lanes of that store landed"
    assert len(caught.traceback) <= 3


@pytest.mark.parametrize(
    ("view", "offset", "index"),
    [
        (lambda t: t[2:4], -1, (-1, 7)),
        (lambda t: t[2:4], 16, (2, 0)),
        (lambda t: t[:, :5], 13, (1, 5)),
        (lambda t: t[:, :5].T, 13, (5, 1)),
        (lambda t: t[:, ::2], 3, None),
        (lambda t: t[:, :1], 9, (1, 1)),
        (lambda t: t[0].expand(8, 8), 8, (0, 8)),
        (lambda t: t[0, 0], 1, (1,)),
        (lambda t: t[0, :0], 0, (0,)),
    ],
)
def test_a_view_is_judged_by_its_own_elements(view, offset, index):
    storage = torch.zeros(8, 8)
    assert fails(poke, view(storage), offset).index == index
    assert not storage.any()


@pytest.mark.parametrize("seed", range(40))
def test_membership_matches_brute_force_for_any_strides(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
    strides = [rng.choice([0, 1, 2, 3, 5, 7, 16]) for _ in shape]
    view = torch.arange(200, dtype=torch.int32).as_strided(shape, strides)
    buffer, offsets = Buffer("x", view, 1), np.arange(-3, 200)
    held = offsets[buffer.holds(4 * offsets, 4)]
    assert held.tolist() == view.unique().tolist()
    assert view[tuple(torch.tensor(buffer.locate(held)[0]))].tolist() == held.tolist()


def test_running_from_one_argument_into_another():
    storage = torch.ones(8)
    assert fails(copy, storage[:4], storage, 8, 8).argument == "x_ptr"


def test_a_wild_offset_is_an_error_and_no_crash():
    for offset in (2**40, -(2**40), 2**60, -(2**61) + 8):
        assert fails(poke, torch.zeros(4), offset).programs == (0,)


def test_32_bit_offsets_wrap_as_on_a_gpu():
    @triton.jit
    def last_row(x_ptr, stride):
        for row in range(2, 3):
            tl.load(x_ptr + row * stride)

    x = torch.empty(2**31 + 8, dtype=torch.int8).as_strided((3, 8), (2**30, 1))
    assert "int64" in str(fails(last_row, x, 2**30))


def test_each_lane_keeps_its_own_tensor_through_where():
    @triton.jit
    def join(a_ptr, b_ptr, y_ptr, split):
        i = tl.arange(0, 8)
        tl.store(y_ptr + i, tl.load(tl.where(i < split, a_ptr + i, b_ptr + i - split)))

    a, b, y = torch.ones(3), torch.zeros(5), torch.empty(8)
    with labkit.simulate():
        join[(1,)](a, b, y, 3)
    assert y.tolist() == [1] * 3 + [0] * 5
    assert fails(join, a, b, y, 2).argument == "b_ptr"


def test_pointers_of_another_width():
    @triton.jit
    def word(x_ptr, byte):
        tl.store((x_ptr + byte).to(tl.pointer_type(tl.int32)), -1)

    x = torch.zeros(10, dtype=torch.int8)
    with labkit.simulate():
        word[(1,)](x, 4)
    assert x.tolist() == [0] * 4 + [-1] * 4 + [0] * 2
    assert fails(word, x, 8).argument == "x_ptr"
    with pytest.raises(labkit.KernelError, match="no multiple of 4"), labkit.simulate():
        word[(1,)](x, 2)


@triton.jit
def through_table(table_ptr, offset):
    pointers = tl.load(table_ptr + tl.arange(0, 2)).to(tl.pointer_type(tl.float32))
    tl.store(pointers + offset, 1.0)


def test_a_pointer_table():
    storage = torch.zeros(8)
    pads = {"left": storage[:4], "right": storage[4:]}
    table = torch.tensor([pad.data_ptr() for pad in pads.values()])
    assert "tensors=" in str(fails(through_table, table, 0))
    assert fails(through_table, table, 4, tensors=pads).argument == "left"
    with labkit.simulate(tensors=pads.values()):
        through_table[(1,)](table, 3)
    assert storage.tolist() == [0, 0, 0, 1] * 2


def test_a_pointer_cast_to_an_integer_is_its_real_address():
    @triton.jit
    def address(x_ptr, y_ptr):
        tl.store(y_ptr, (x_ptr + 1).to(tl.int64))

    x, y = torch.zeros(2), torch.zeros(1, dtype=torch.int64)
    with labkit.simulate():
        address[(1,)](x, y)
    assert y.item() == x.data_ptr() + 4
