"""Races between the warps of one program."""

import warnings

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import labkit
import labkit.language as ll
from labkit.sim.internals.ir import reader
from tools import race_rates

N = tl.constexpr(1024)
# Triton 3.9, which brought atomic_poll, puts barriers around releases and acquires.
FENCES = hasattr(tl, "atomic_poll")
# From 3.8, it waits until a descriptor store has been written.
AWAITS_TMA = not triton.__version__.startswith(("3.6.", "3.7."))


def verdict(kernel, *args, programs=1, arch="sm_90", **options):
    """The kinds of the findings and warnings."""
    x, y = torch.arange(8 * N.value, dtype=torch.int32), torch.zeros(8 * N.value, dtype=torch.int32)
    with warnings.catch_warnings(action="ignore"), labkit.simulate(strict=False, arch=arch) as t:
        kernel[(programs,)](x, y, *args, **options)
    return sorted({each.kind for each in [*t.findings, *t.warnings]} - {"same-value"})


@pytest.mark.parametrize("kind", race_rates.KINDS)
def test_each_kind_that_fails_on_a_gpu_is_caught_and_its_cure_is_clean(kind, arch):
    launch, by_tma = race_rates.KINDS[kind], "descriptor" in kind
    with labkit.simulate(arch=arch):
        launch(2, "cpu", True)
    harmless = (FENCES and "releases" in kind) or (by_tma and (AWAITS_TMA or arch == "sm_80"))
    with labkit.simulate(arch=arch, strict=False) as trace:
        launch(2, "cpu", False)
    assert [finding.kind for finding in trace.findings] == ([] if harmless else ["race"])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", race_rates.KINDS)
def test_the_cure_holds_on_a_gpu(kind):
    launch = race_rates.KINDS[kind]
    with labkit.simulate():
        right = launch(1, "cpu", True)
    assert (launch(2048, "cuda", True, 16).cpu() == right).all()


def test_the_error_names_both_lines_the_address_the_warps_and_the_cure():
    with pytest.raises(labkit.RaceError) as caught, labkit.simulate() as trace:
        race_rates.run(race_rates.stored_block, 1, "cpu", False)
    error, (store, load) = caught.value, trace.findings[0].accesses
    assert (error.argument, error.index, error.programs) == ("x_ptr", (0, 0), (0,))
    assert trace.findings[0].warps == (0, 3) and error.site == load.site
    for words in ("warp 0 and warp 3", "x_ptr[0, 0]", str(store.site), str(load.site)):
        assert words in str(error)
    assert f"tl.debug_barrier() between the two, such as before line {load.site.line}" in str(error)


def test_a_race_between_trips_says_where_in_the_loop_the_barrier_belongs():
    with (
        pytest.raises(labkit.RaceError, match=r"(?s)later trip.*inside the loop"),
        labkit.simulate(),
    ):
        race_rates.run(race_rates.across_trips, 1, "cpu", False)


def test_lanes_of_one_warp_get_one_warning():
    with pytest.warns(labkit.KernelWarning) as issued, labkit.simulate() as trace:
        for _ in range(2):
            race_rates.run(race_rates.stored_block, 2, "cpu", False, warps=1)
    (warning,) = trace.warnings
    assert [each.message.site for each in issued] == [warning.site] and not trace.findings
    assert warning.kind == "lane-race" and "N - 1 - i" in warning.site.text
    assert "thread 0 and thread 31" in warning.message == str(warning)


@triton.jit
def in_place(x, y, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    for _ in range(3):
        tl.store(x + i, tl.load(x + i) + 1)


@triton.jit
def increments(x, y):
    tl.store(x, tl.load(x) + 1)
    tl.store(y, tl.load(x))
    if tl.load(y) == 1:
        tl.store(y, 2)
    total = 0
    for _ in range(2):
        total += tl.load(x + 1)
        tl.store(x + 1, total)


@triton.jit
def scalar_for_one_warp(x, y):
    old = tl.load(x)
    tl.store(y + tl.arange(0, 16), old)
    tl.debug_barrier()
    tl.store(x, old + 1)


@triton.jit
def normalises(x, y):
    i = tl.arange(0, N)
    values = tl.load(x + i)
    tl.store(x + N - 1 - i, values + tl.sum(values))


@triton.jit
def unused_load(x, y):
    i = tl.arange(0, N)
    tl.load(x + N - 1 - i)
    tl.store(x + i, i)


@triton.jit
def same_value_twice(x, y):
    i = tl.arange(0, N)
    tl.store(x + i, 7)
    tl.store(x + N - 1 - i, 7)


@triton.jit
def atomics_alone(x, y):
    i = tl.arange(0, N)
    tl.atomic_add(x + i, 1, sem="relaxed")
    tl.atomic_max(x + N - 1 - i, 5, sem="relaxed")


@pytest.mark.parametrize("warps", [1, 4])
@pytest.mark.parametrize(
    "launch",
    [
        (in_place, 1024),
        (in_place, 16),
        (increments,),
        (scalar_for_one_warp,),
        (normalises,),
        (unused_load,),
        (same_value_twice,),
        (atomics_alone,),
    ],
    ids=lambda launch: launch[0].__name__,
)
def test_silent(launch, warps, arch):
    assert verdict(*launch, num_warps=warps, arch=arch) == []


@triton.jit
def put(pointers, values):
    tl.store(pointers, values)


@triton.jit
def get(pointers):
    return tl.load(pointers)


@triton.jit
def through_helpers(x, y, BARRIER: tl.constexpr):
    """Each helper is inlined twice or more, and only the second load is out of step."""
    i = tl.arange(0, N)
    put(y + i, i)
    put(x + i, i)
    if BARRIER:
        tl.debug_barrier()
    put(y + N + i, get(y + i) + get(x + (i + 132) % N))


@triton.jit
def unrolled(x, y, SUM_AT: tl.constexpr):
    """Only the last copy loads what another warp stored, and one copy has a reduction."""
    i, total = tl.arange(0, N), 0
    for j in tl.static_range(3):
        tl.store(x + j * N + i, i)
        if j == SUM_AT:
            total += tl.sum(tl.load(y + i))
        tl.store(y + (j + 1) * N + i, tl.load(x + j * N + (i + 132 * (j == 2)) % N) + total)


@triton.jit
def comprehension(x, y):
    i = tl.arange(0, N)
    tl.store(x + i, i)
    rows = [tl.load(x + (i + shift) % N) for shift in (0, 132)]
    tl.store(y + i, rows[0] + rows[1])


@triton.jit
def sum_in(x, y, count, HOW: tl.constexpr):
    """The reduction's barrier lies between the two only if it runs."""
    i, total = tl.arange(0, N), 0
    tl.store(x + i, i)
    if HOW == "if":
        if count > 0:
            total = tl.sum(tl.load(y + i))
    elif HOW == "for":
        for trip in range(count):
            total += tl.sum(tl.load(y + i + trip * N))
    elif HOW == "while":
        while count > 0:
            total += tl.sum(tl.load(y + i + count * N))
            count -= 1
    else:
        total = sum_unless(y + i, count == 0)
    tl.store(y + 4 * N + i, tl.load(x + (i + 132) % N) + total)


@triton.jit
def sum_unless(pointers, skip):
    if skip:
        return 0
    return tl.sum(tl.load(pointers))


@triton.jit
def sum_within_warps(x, y):
    rows = tl.arange(0, 8)[:, None] * 128 + tl.arange(0, 128)[None, :]
    tl.store(x + rows, rows)
    sums = tl.sum(tl.load(y + rows), 1, keep_dims=True)
    tl.store(y + N + rows, tl.load(x + (rows + 128) % N) + sums)


@triton.jit
def cleared_bins(x, y):
    i = tl.arange(0, N)
    tl.store(x + i, 0)
    tl.atomic_add(x + i % 7, 1, sem="relaxed")


@triton.jit
def steers_a_loop(x, y):
    count = tl.load(x + 2)
    tl.store(x + 2, 0)
    for trip in range(count):
        tl.store(y + trip * N + tl.arange(0, N), 1)


@triton.jit
def other_type(x, y):
    i = tl.arange(0, N)
    tl.store(x + i, i)
    tl.store(y + i, tl.load(x.to(tl.pointer_type(tl.int8)) + i))


def test_helpers_are_told_apart_by_their_call_sites():
    assert verdict(through_helpers, False) == ["race"]
    assert verdict(through_helpers, True) == []
    with pytest.raises(labkit.RaceError) as caught, labkit.simulate():
        through_helpers[(1,)](*torch.zeros(2, 2 * N.value, dtype=torch.int32), False)
    assert "called from" in str(caught.value) and "put(x + i, i)" in str(caught.value)
    assert str(caught.value).endswith(f"line {through_helpers.fn.__code__.co_firstlineno + 8}.")


def test_unrolled_copies_are_told_apart():
    assert [verdict(unrolled, j) for j in range(3)] == [["race"], ["race"], []]
    assert verdict(comprehension) == ["race"]


@pytest.mark.parametrize("how", ["if", "for", "while", "return"])
def test_a_barrier_counts_only_if_it_runs(how):
    assert [verdict(sum_in, count, how) for count in (0, 2)] == [["race"], []]


@triton.jit
def sum_either(x, y, which):
    i = tl.arange(0, N)
    tl.store(x + i, i)
    low, high = y + i, y + N + i
    total = tl.sum(tl.load(low)) if which > 0 else tl.sum(tl.load(high))
    tl.store(high + N, tl.load(x + (i + 132) % N) + total + tl.load(low))


def test_two_branches_that_look_alike_each_keep_their_barrier():
    assert verdict(sum_either, 0) == verdict(sum_either, 2) == []


@triton.jit
def shifts_in_place(x, y):
    i = tl.arange(0, N)
    tl.store(x + i, tl.load(x + i + 1))


@triton.jit
def through_a_block_pointer(x, y):
    tile = ll.make_block_ptr(x, (32, 32), (32, 1), (0, 0), (32, 32), (1, 0))
    ll.store(tile, ll.load(tile) + 1)
    i = tl.arange(0, 32)
    lower = ll.load(tile.advance((1, 0)), boundary_check=(0,), padding_option="zero")
    tl.store(y + i[:, None] * 32 + i[None, :], lower)


@pytest.mark.parametrize(
    "kernel",
    [
        sum_within_warps,
        cleared_bins,
        steers_a_loop,
        other_type,
        shifts_in_place,
        through_a_block_pointer,
    ],
)
def test_more_races(kernel):
    assert verdict(kernel) == ["race"]


@triton.jit
def hands_over(x, y, SIZE: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr):
    i = tl.arange(0, SIZE)
    if tl.program_id(0) == 0:
        tl.store(x + i, -i)
        if BEFORE:
            tl.debug_barrier()
        tl.atomic_xchg(y, 1, sem="release")
    else:
        while tl.load(y, volatile=True) == 0:
            pass
        tl.atomic_add(y, 0, sem="acquire")  # its result is unused, so it brings no barrier
        if AFTER:
            tl.debug_barrier()
        tl.store(y + N + i, tl.load(x + i))


@triton.jit
def frees_a_buffer(x, y):
    i = tl.arange(0, N)
    if tl.program_id(0) == 0:
        tl.store(y + N + i, tl.load(x + i))
        tl.atomic_xchg(y, 1, sem="release")
    else:
        ll.wait(y)
        tl.store(x + i, -i)


@triton.jit
def nobody_waits(x, y):
    tl.store(x + tl.program_id(0) * N + tl.arange(0, N), 1)
    tl.atomic_add(y, 1)


@pytest.mark.parametrize(("before", "after"), [(False, True), (True, False)])
def test_a_release_or_an_acquire_speaks_for_one_thread(before, after):
    for size, expected in ((1, []), (16, ["lane-race"]), (1024, ["race"])):
        assert verdict(hands_over, size, before, after, programs=2) == ([] if FENCES else expected)
    assert verdict(hands_over, 1024, True, True, programs=2) == []


def test_loads_must_be_over_before_a_release_too():
    assert verdict(frees_a_buffer, programs=2) == ([] if FENCES else ["race"])


@triton.jit
def reloads(x, y, rows, PLAIN: tl.constexpr):
    i = tl.arange(0, 8)[:, None] * 128 + tl.arange(0, 128)[None, :]
    rows.store([0, 0], i)
    tl.debug_barrier()
    tl.store(y + i, tl.load(x + i) if PLAIN else rows.load([0, 0]))


@pytest.mark.parametrize(("plain", "expected"), [(True, "race"), (False, "descriptor-race")])
def test_a_barrier_does_not_wait_for_a_descriptor_store(plain, expected):
    x = torch.zeros(8, 128, dtype=torch.int32)
    with warnings.catch_warnings(action="ignore"), labkit.simulate(strict=False) as trace:
        reloads[(1,)](x, x.clone(), TensorDescriptor.from_tensor(x, [8, 128]), plain)
    found = [each.kind for each in trace.findings + trace.warnings]
    assert found == ([] if AWAITS_TMA else [expected])


@pytest.fixture
def compiles(monkeypatch):
    calls, lower = [], reader.lower
    monkeypatch.setattr(reader, "_outlines", {})
    monkeypatch.setattr(reader, "lower", lambda *args: (calls.append(args), lower(*args))[1])
    return calls


def test_it_compiles_only_for_a_possible_hazard_and_only_once(compiles):
    for launch in [(nobody_waits,), (atomics_alone,), (same_value_twice,)]:
        assert verdict(*launch, programs=1 + (launch[0] is nobody_waits)) == []
    assert verdict(hands_over, 1024, True, True, programs=2) == []
    assert verdict(through_helpers, True) == verdict(through_helpers, False, arch=None) == []
    assert not compiles
    assert verdict(in_place, 1024) == verdict(in_place, 1024) == []
    assert len(compiles) == 1


@triton.jit
def refused(x, y):
    tl.store(x, tl.load(x) + 1)
    for _ in range(2):
        x += tl.arange(0, 2)  # a variable may not change its shape in a loop


@triton.jit(noinline=True)
def apart(x):
    tl.store(x, tl.load(x) + 1)


@triton.jit
def calls_apart(x, y):
    apart(x)


@pytest.mark.parametrize(
    ("kernel", "options", "why"),
    [
        (refused, {}, "does not compile for sm_90"),
        (calls_apart, {}, "not inlined"),
        (increments, {"num_ctas": 2}, "num_ctas"),
    ],
)
def test_unknown_threads_are_reported_with_the_reason(kernel, options, why):
    x = torch.zeros(2, 4, dtype=torch.int32)
    warned = pytest.warns(labkit.KernelWarning, match=f"(?s)was not checked.*{why}")
    with warned, labkit.simulate() as trace:
        kernel[(1,)](*x, **options)
    assert [warning.kind for warning in trace.warnings] == ["threads-unknown"]
    with pytest.raises(labkit.KernelError, match=why):
        trace.launches[0].profile()


def test_looking_at_threads_leaves_the_schedule_alone():
    orders = []
    for arch in ("sm_90", None):
        with labkit.simulate(5, arch=arch, strict=False) as trace:
            for _ in range(2):
                race_rates.run(race_rates.rotated, 3, "cpu", False)
        orders.append([access.program for launch in trace.launches for access in launch.accesses])
    assert orders[0] == orders[1] != sorted(orders[0])


def test_an_unknown_architecture_is_refused_at_once():
    with pytest.raises(ValueError, match="arch='h1000' must be one of"):
        labkit.simulate(arch="h1000")


@triton.jit
def flag_each(x_ptr, flags_ptr, HOW: tl.constexpr):
    """Each of 128 threads writes one value, and releases a flag of its own."""
    i = tl.arange(0, 128)
    if tl.program_id(0) == 0:
        tl.store(x_ptr + i, i + 1)
        if HOW == "barrier, then the first":
            tl.debug_barrier()
        tl.atomic_xchg(flags_ptr + i, 1, sem="release")
    else:
        if HOW == "the first" or HOW == "barrier, then the first":
            ll.wait(flags_ptr)
        elif HOW == "all":
            ll.wait(flags_ptr + i)
        else:
            SPIN: tl.constexpr = (
                "{ .reg .pred p; L: ld.acquire.gpu.b32 $0, [$1]; setp.eq.s32 p, $0, 0; @p bra L; }"
            )
            tl.inline_asm_elementwise(SPIN, "=r,l", [flags_ptr + i], tl.int32, False, 1)
        tl.store(x_ptr + 128 + i, tl.load(x_ptr + (i ^ 64 if HOW == "another's" else i)))


@pytest.mark.parametrize(
    ("how", "races"),
    [
        ("the first", True),
        ("barrier, then the first", False),
        ("all", False),
        ("its own", False),
        ("another's", True),
    ],
)
def test_a_flag_speaks_only_for_the_thread_that_released_it(how, races):
    for seed in range(3):
        x, flags = torch.zeros(2, 256, dtype=torch.int32)
        with labkit.simulate(seed, strict=False) as trace:
            flag_each[(2,)](x, flags, how)
        assert [f.kind for f in trace.findings] == ["race"] * (races and not FENCES)


@triton.jit
def stored_for_the_tma(x_ptr, flag_ptr, tiles, FENCE: tl.constexpr, READER: tl.constexpr):
    cells = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    PTX: tl.constexpr = "fence.proxy.async;"
    if FENCE == "too early":
        tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, False, 1)
    if tl.program_id(0) == 0:
        tl.store(x_ptr + cells, cells + 1)
        if FENCE == "writer":
            tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, False, 1)
        tl.debug_barrier()
        tl.atomic_xchg(flag_ptr, 1, sem="release")
    if tl.program_id(0) == READER:
        while tl.atomic_add(flag_ptr, 0, sem="acquire") == 0:
            pass
        tl.debug_barrier()
        if FENCE == "reader":
            tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, False, 1)
        tl.store(x_ptr + 256 + cells, tiles.load([0, 0]))


@pytest.mark.parametrize("reader", [0, 1])
@pytest.mark.parametrize("fence", ["none", "too early", "writer", "reader"])
def test_a_descriptor_load_of_what_threads_stored_needs_a_proxy_fence(fence, reader):
    for arch, seed in [("sm_90", 0), ("sm_90", 1), ("sm_80", 0)][: 2 + (fence == "none")]:
        x, flag = torch.zeros(32, 16, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
        tiles = TensorDescriptor.from_tensor(x, [16, 16])
        with warnings.catch_warnings(action="ignore"), labkit.simulate(seed, arch=arch) as trace:
            stored_for_the_tma[(2,)](x, flag, tiles, fence, reader)
        unfenced = fence in ("none", "too early") and arch == "sm_90"
        assert [each.kind for each in trace.warnings] == ["descriptor-race"] * unfenced
        assert all("fence.proxy.async" in each.message for each in trace.warnings)
