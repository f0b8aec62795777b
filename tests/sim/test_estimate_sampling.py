"""A sample finds the work of a launch whose trips or programs differ among themselves."""

import pytest
import torch
import triton
import triton.language as tl

import labkit

ROW = 4 * 512  # bytes


def read_by(launch):
    estimate = labkit.estimate(launch)
    assert estimate.microseconds, estimate.unknown
    work = estimate.launches[0].profile.work
    return work.programs * work.memory_read


@triton.jit
def row(x, i, mask=None):
    return tl.load(x + i * 512 + tl.arange(0, 512), mask)


@triton.jit
def rows(x, y, lengths, n, HOW: tl.constexpr):
    p, total = tl.program_id(0), tl.zeros([512], tl.float32)
    if HOW == "triangle":
        for i in range(n):
            for j in range(i + 1):
                total += row(x, (p * n + i) * n + j)
    elif HOW == "masked":
        length = tl.load(lengths + p)
        for i in range(n):
            total += tl.where(i < length, row(x, p * n + i, i < length), 0)
    elif HOW == "offsets":
        for i in range(tl.load(lengths + p), tl.load(lengths + p + 1)):
            total += row(x, i)
    elif HOW == "groups":
        for g in range(n):
            for i in range(tl.load(lengths + g), tl.load(lengths + g + 1)):
                total += row(x, i * tl.num_programs(0) + p)
    elif p < n:
        total += row(x, p)
    tl.store(y + p, tl.sum(total))


def offsets(count, usual, long, at):
    lengths = torch.full((count,), usual)
    lengths[at] = long
    return torch.cat([torch.zeros(1), lengths.cumsum(0)]).int()


@pytest.mark.parametrize(
    ("how", "programs", "lengths", "n", "read"),
    [
        ("triangle", 132, None, 48, 132 * 48 * 49 // 2),
        ("masked", 1024, torch.full((1024,), 64), 256, 1024 * 64),
        ("offsets", 512, offsets(512, 8, 2**16, 13), 0, 511 * 8 + 2**16),
        ("groups", 132, offsets(32, 2, 1000, 29), 32, 132 * (31 * 2 + 1000)),
        ("few work", 2**20, None, 2**15, 2**15),
    ],
)
def test_the_bytes_are_those_of_the_whole_launch(how, programs, lengths, n, read):
    x, y = torch.empty(2**28), torch.empty(programs)
    found = read_by(lambda: rows[(programs,)](x, y, lengths, n, how))
    assert found == pytest.approx(read * ROW, rel=0.15)


@triton.jit
def by_expert(weights, experts, y, LOADS: tl.constexpr):
    p = tl.program_id(0)
    expert = tl.load(experts + p // 512) if LOADS else p // 512
    total = tl.zeros([512], tl.float32)
    for i in range(64):
        total += row(weights, (expert * 64 + p % 64) * 64 + i)
    tl.store(y + p, tl.sum(total))


def test_programs_share_what_they_find_through_a_loaded_index():
    weights, experts, y = torch.empty(2**26), torch.arange(32), torch.empty(2**14)
    computed, loaded = (
        read_by(lambda loads=loads: by_expert[(2**14,)](weights, experts, y, loads))
        for loads in (False, True)
    )
    assert loaded == pytest.approx(computed, rel=0.05) and loaded < 2 * weights.nbytes


@triton.jit
def add_to_columns(y):
    tl.atomic_add(y + tl.program_id(0) * 32 + tl.arange(0, 32), 1.0, sem="relaxed")


def test_a_queue_that_no_two_sampled_programs_share_has_its_length():
    (launch,) = labkit.estimate(lambda: add_to_columns[(256, 512)](torch.zeros(8192))).launches
    assert launch.profile.atomics[0].longest_queue == pytest.approx(512, rel=0.05)


@triton.jit
def lower_half(a, b, c, n):
    p, square = tl.program_id(0), tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    left, total = tl.load(a + p * 4096 + square), tl.zeros([64, 64], tl.float32)
    for j in range(n):
        if j <= p:
            total += tl.dot(left, tl.load(b + j * 4096 + square))
    tl.store(c + p * 4096 + square, total)


@pytest.mark.broad
def test_a_product_under_a_branch_in_a_loop_is_followed():
    a, b, c = torch.empty(3, 128 * 4096, dtype=torch.float16)
    (launch,) = labkit.estimate(lambda: lower_half[(128,)](a, b, c, 128)).launches
    assert launch.profile.flops == pytest.approx(2 * 64**3 * 128 * 129 / 2, rel=0.1)
