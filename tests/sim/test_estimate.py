"""`labkit.estimate`: what it names, what it declines, and what it leaves alone."""

import gc
import resource
import weakref

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.sim.cards import MODELS
from labkit.sim.internals.ir import lowering, reader
from labkit.sim.profile.limits import times
from labkit.sim.report import Report

N = 2**24


@triton.jit
def copy(x, y, n, BLOCK: tl.constexpr, STRIDE: tl.constexpr = 1):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i * STRIDE, i < n), i < n)


def copying(block, n=N, stride=1):
    x, y = torch.empty(n * stride), torch.empty(n)
    return lambda: copy[(triton.cdiv(n, block),)](x, y, n, block, stride)


@triton.jit
def row_sums(x, y, width, BLOCK: tl.constexpr, SINES: tl.constexpr = 0):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        values = tl.load(x + tl.program_id(0) * width + start + tl.arange(0, BLOCK))
        for _ in tl.static_range(SINES):
            values = tl.sin(values)
        total += values
    tl.store(y + tl.program_id(0), tl.sum(total))


def summing(rows, block, **more):
    x, y = torch.empty(N), torch.empty(rows)
    return lambda: row_sums[(rows,)](x, y, N // rows, block, **more)


@triton.jit
def count(values, counts, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts + tl.load(values + i), 1, sem="relaxed")


def counting(bins):
    values = torch.randint(bins, (2**20,), generator=torch.Generator().manual_seed(0))
    return lambda: count[(2**13,)](values, torch.zeros(bins, dtype=torch.int32), 128)


@triton.jit
def matmul(a, b, c, n, B_ROWS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns, k = tl.program_id(1) * BN + tl.arange(0, BN)[None, :], tl.arange(0, 64)
    total = tl.zeros([BM, BN], tl.float32)
    for start in range(0, n, 64):
        along = start + k[:, None]
        right = tl.load(b + (along * n + columns if B_ROWS else along + columns * n))
        total = tl.dot(tl.load(a + rows * n + start + k[None, :]), right, total)
    tl.store(c + rows * n + columns, total.to(tl.float16))


def multiplying(bm, bn, dtype=torch.float16, b_rows=True, n=4096, **options):
    a, b = torch.zeros(n, n, dtype=dtype), torch.zeros(n, n, dtype=dtype)
    c = torch.empty(n, n, dtype=torch.float16)
    return lambda: matmul[n // bm, n // bn](a, b, c, n, b_rows, bm, bn, **options)


def profile_of(function, card="H100"):
    return labkit.estimate(function, card).launches[0].profile


def kinds(profile):
    return [remark.kind for remark in profile.remarks]


@pytest.mark.parametrize(
    ("limit", "make"),
    [
        ("memory", lambda: copying(1024)),
        ("starting programs", lambda: copying(32)),
        ("launching", lambda: copying(1024, n=2**12)),
        ("too few programs", lambda: summing(8, 1024)),
        ("atomics", lambda: counting(4)),
        pytest.param("instructions", lambda: summing(4096, 256, SINES=8), marks=pytest.mark.broad),
        pytest.param("L2 cache", lambda: multiplying(64, 16), marks=pytest.mark.broad),
        pytest.param(
            "tensor cores", lambda: multiplying(128, 256, num_warps=8), marks=pytest.mark.broad
        ),
    ],
)
def test_the_limit_is_named_with_a_cause_and_a_cure(limit, make):
    estimate = labkit.estimate(make())
    assert estimate.limited_by == limit == max(estimate.limits, key=estimate.limits.get)
    assert estimate.limits[limit] <= estimate.microseconds
    assert estimate.causes.keys() == estimate.limits.keys()
    assert all(cause.text and cause.cure for cause in estimate.causes.values())
    for shown in (repr(estimate), estimate._repr_html_()):
        assert f"limited by {limit}" in shown and "This is an estimate" in shown


def test_the_sample_scales_up_to_the_whole_launchs_counts():
    function = summing(512, 256)
    profile = profile_of(function)
    load = profile.lines[0]
    assert (load.bytes, load.sectors) == pytest.approx((4 * N, N // 8), rel=0.001)
    assert load.distinct == pytest.approx(N // 8, rel=0.01)
    assert "tl.load" in labkit.estimate(function).causes["memory"].site.text


def test_distinct_sectors_tell_strides_apart_and_count_shared_ones_once():
    loads = [profile_of(copying(1024, 2**20, stride)).lines[0] for stride in (2, 8)]
    assert [load.distinct for load in loads] == pytest.approx([2**18, 2**20], rel=0.01)
    with labkit.simulate() as trace:
        copying(1024, 4001)()
    assert trace.launches[0].profile().distinct_sectors == 2 * 501


def test_where_the_cpu_put_a_tensor_makes_no_difference():
    memory = bytearray(4 * 2**20 + 192)
    first = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % 128
    x, shifted = (
        torch.frombuffer(memory, dtype=torch.float32, count=2**20, offset=first + offset)
        for offset in (0, 64)
    )
    one, other = (profile_of(lambda t=t: copy[(2**13,)](t, t, 2**20, 128)) for t in (x, shifted))
    assert one.work == other.work


@triton.jit
def look_up(table, indices, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(table + tl.load(indices + i)))


def test_slices_of_one_allocation_are_estimated_as_tensors_of_their_own():
    whole = torch.randint(2**16, (3, N), generator=torch.Generator().manual_seed(0)).int()
    sliced, apart = (
        labkit.estimate(lambda tensors=tensors: look_up[(N // 1024,)](*tensors, 1024))
        for tensors in (whole, [each.clone() for each in whole])
    )
    assert sliced.limits == pytest.approx(apart.limits)
    assert sliced.launches[0].profile.lines[1].distinct <= 2**16 // 8


def test_a_scattered_load_costs_what_sorting_its_indices_saves():
    table, y = torch.empty(2, 2**25)
    indices = torch.randint(2**25, (2**22,), generator=torch.Generator().manual_seed(0)).int()
    scattered, in_order = (
        labkit.estimate(lambda each=each: look_up[(2**12,)](table, each, y, 1024))
        for each in (indices, torch.arange(2**22, dtype=torch.int32))
    )
    (remark,) = (each for each in scattered.launches[0].profile.remarks if each.kind == "scattered")
    assert remark.cost == pytest.approx(
        1 - in_order.microseconds / scattered.microseconds, abs=0.15
    )
    assert "scattered" not in kinds(in_order.launches[0].profile)


@triton.jit
def around_a_table(x, table, y, n):
    own = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    total = tl.load(x + own)
    for start in range(0, n, 1024):
        total += tl.load(table + start + tl.arange(0, 1024))
    tl.store(y + own, total * tl.load(x + (own ^ 512)))


def test_a_table_that_all_programs_share_pushes_nothing_out_of_l2():
    x, table, y = torch.empty(N), torch.empty(2**16), torch.empty(N)
    work = profile_of(lambda: around_a_table[(N // 1024,)](x, table, y, 2**16)).work
    assert work.programs * work.memory_read == pytest.approx(x.nbytes, rel=0.1)


@triton.jit
def forces(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    here, total = tl.load(x + i), tl.zeros([BLOCK], tl.float32)
    for j in range(n):
        total += tl.abs(tl.load(x + j) - here)
    tl.store(y + i, total)


@pytest.mark.parametrize(("block", "is_idle"), [(32, True), (512, False)])
def test_threads_are_called_idle_by_the_block_and_not_by_a_scalar_beside_it(block, is_idle):
    x, y = torch.empty(2, 2**17)
    profile = profile_of(lambda: forces[(2**17 // block,)](x, y, 2**17, block))
    assert ("idle-threads" in kinds(profile)) == is_idle


def test_launches_add_up_and_tensors_may_be_made_on_the_fake_gpu():
    def twice():
        x = torch.empty(N, device="cuda")
        for _ in range(2):
            copy[(N // 1024,)](x, x := torch.empty_like(x), N, 1024)

    once = labkit.estimate(copying(1024)).microseconds
    assert labkit.estimate(twice).microseconds == pytest.approx(2 * once)


def test_a_card_with_slower_memory_takes_longer_and_says_that_it_is_unmeasured():
    h100, t4 = (labkit.estimate(copying(1024), card) for card in ("H100", "T4"))
    assert t4.microseconds / h100.microseconds == pytest.approx(3352 / 320, rel=0.15)
    assert "unmeasured" in t4.accuracy and "unmeasured" not in h100.accuracy
    work = h100.launches[0].profile.work
    assert all(times(work, card)[0] > 0 for card in MODELS)


def test_nothing_is_written_and_no_tensor_is_kept():
    x, y = torch.ones(2**12), torch.zeros(2**12)
    estimate = labkit.estimate(lambda x=x: copy[(4,)](x, y, 2**12, 1024))
    gone = weakref.ref(x)
    del x
    gc.collect()
    assert estimate.microseconds and not y.any() and gone() is None


@triton.jit
def locked(lock, total):
    while tl.atomic_cas(lock, 0, 1) != 0:
        pass
    tl.store(total, tl.load(total) + 1)
    tl.atomic_xchg(lock, 0)


@triton.jit
def chained(flags):
    while tl.load(flags + tl.program_id(0), volatile=True) == 0:
        pass
    tl.store(flags + tl.program_id(0) + 1, 1)


def after_another_kernel():
    values = torch.zeros(2**20, dtype=torch.int64)
    copy[(2**10,)](torch.zeros_like(values), values, 2**20, 1024)
    count[(2**13,)](values, torch.zeros(4, dtype=torch.int32), 128)


def unwritten_indices():
    values = torch.empty(2**20, dtype=torch.int64, device="cuda")
    count[(2**13,)](values, torch.zeros(4, dtype=torch.int32, device="cuda"), 128)


def needs_a_result():
    y = torch.zeros(2**12)
    copy[(4,)](torch.ones(2**12), y, 2**12, 1024)
    return y.sum().item()


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda: locked[(64,)](*torch.zeros(2, 4, dtype=torch.int32)), "wait for each other"),
        (lambda: chained[(64,)](torch.eye(65, dtype=torch.int32)[0]), "wait for each other"),
        (after_another_kernel, "copy was only sampled"),
        (unwritten_indices, "nothing has written values"),
        (lambda: if_positive[(4,)](*torch.empty(2, 4, device="cuda")), "nothing has written x"),
        (needs_a_result, "needs a kernel's result"),
        (lambda: None, "no Triton kernel was launched"),
    ],
)
def test_where_it_cannot_know_it_says_why_and_gives_no_number(function, why):
    estimate = labkit.estimate(function)
    assert (estimate.microseconds, estimate.limited_by, estimate.limits) == (None, None, {})
    assert why in estimate.unknown and "µs" not in repr(estimate)


@triton.jit
def banded_sums(x, y, tiles, band, BRANCHES: tl.constexpr):
    pid, lanes, total = tl.program_id(0), tl.arange(0, 1024), tl.zeros([1024], tl.float32)
    for tile in range(0 if BRANCHES else max(pid - band, 0), tiles if BRANCHES else pid + 1):
        if not BRANCHES or (tile <= pid) & (tile >= pid - band):
            total += tl.sin(tl.load(x + tile * 1024 + lanes))
    tl.store(y + pid * 1024 + lanes, total)


def test_a_branch_that_skips_trips_leaves_the_work_that_the_loops_bounds_would():
    def estimate(band, branches):
        x, y = torch.zeros(2, 2**21)
        return labkit.estimate(lambda: banded_sums[(2048,)](x, y, 2048, band, branches))

    bounded, branching = (estimate(2048, branches).limits for branches in (False, True))
    for limit in ("instructions", "L2 cache"):  # the whole time also depends on the registers
        assert branching[limit] == pytest.approx(bounded[limit], rel=0.15)
    assert "so few of its trips" in estimate(4, True).unknown


@triton.jit
def maxima(x, y):
    tl.store(y + tl.program_id(0), tl.max(tl.load(x + tl.program_id(0) * 64 + tl.arange(0, 64))))


@triton.jit
def if_positive(x, y):
    if tl.load(x + tl.program_id(0)) > 0:
        tl.store(y + tl.program_id(0), 1.0)


@pytest.mark.parametrize("fill", [torch.randn, torch.zeros])
def test_a_large_fill_is_left_out_and_is_named_if_its_values_matter(fill):
    def copying_much():
        x = fill(2**30, device="cuda")
        copy[(2**20,)](x, torch.ones_like(x), 2**30, 1024)

    def branching(size):
        return labkit.estimate(lambda: if_positive[(64,)](*fill(2, size, device="cuda")))

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert labkit.estimate(copying_much).limited_by == "memory"
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 2**20  # KiB
    assert branching(64).microseconds and "beforehand" in branching(2**26).unknown


@pytest.mark.filterwarnings("error")
def test_floats_that_nothing_has_written_need_no_values():
    def launch():
        maxima[(1024,)](torch.empty(2**16, device="cuda"), torch.empty(1024, device="cuda"))

    assert labkit.estimate(launch).microseconds


def test_bad_input_and_a_faulty_kernel_raise():
    with pytest.raises(TypeError, match="takes a function"):
        labkit.estimate(torch.ones(3))
    with pytest.raises(ValueError, match="card='H1000' must be one of"):
        labkit.estimate(copying(1024), "H1000")
    with pytest.raises(labkit.OutOfBoundsError):
        labkit.estimate(lambda: copy[(N // 1024,)](torch.zeros(N - 1), torch.empty(N), N, 1024))


def test_a_check_around_an_estimate_does_not_count_it_as_checked():
    report = Report("sm_90")
    with report.session():
        assert labkit.estimate(copying(1024)).microseconds
    assert not report.launches and report.status() == 3


def tuned_copy(x):
    configs = [triton.Config({"BLOCK": block}) for block in (32, 1024)]
    tuned, n = triton.autotune(configs, key=["n"])(copy), len(x)
    tuned[lambda meta: (n // meta["BLOCK"],)](x, torch.empty_like(x), n)


def test_an_autotuned_kernel_takes_its_fastest_configuration():
    (launch,) = labkit.estimate(lambda: tuned_copy(torch.empty(N))).launches
    assert [each.configuration[:10] for each in launch.ranking] == ["BLOCK=1024", "BLOCK=32, "]
    assert launch.microseconds == launch.ranking[0].microseconds


def test_the_commands_profile_ranks_every_configuration():
    report = Report("sm_90", profiles={})
    with report.session(max_lanes=2**16):
        tuned_copy(torch.zeros(N, device="cuda"))
    table = str(report).partition("\nconfiguration")[2]
    assert (
        0 < table.index("BLOCK=1024") < table.index("BLOCK=32") < table.index("starting programs")
    )


@triton.jit
def softmax(x, y, width, BLOCK: tl.constexpr):
    row, i = tl.program_id(0) * width, tl.arange(0, BLOCK)
    total = 0.0
    for start in range(0, width, BLOCK):
        total += tl.sum(tl.exp(tl.load(x + row + start + i, start + i < width, -1e9)))
    for start in range(0, width, BLOCK):
        values = tl.exp(tl.load(x + row + start + i, start + i < width))
        tl.store(y + row + start + i, values / total, start + i < width)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (32, ["idle-threads"]),
        (128, ["not-vectorised"]),
        (1024, []),
        pytest.param(16384, ["masked"], marks=pytest.mark.broad),
    ],
)
def test_a_worse_block_is_told_why_and_the_costliest_remark_comes_first(block, expected):
    x = torch.empty(2**14, 1024)
    profile = profile_of(lambda: softmax[(2**14,)](x, torch.empty_like(x), 1024, block))
    costs = [remark.cost for remark in profile.remarks]
    assert kinds(profile)[:1] == expected and costs == sorted(costs, reverse=True)


def test_one_stage_loads_nothing_ahead_and_is_slower():
    one, three = (labkit.estimate(multiplying(64, 64, num_stages=n)) for n in (1, 3))
    plain, pipelined = (each.launches[0].profile for each in (one, three))
    (dot,) = pipelined.dots
    assert (dot.shape, dot.instruction, dot.pipelined) == ((64, 64, 64), "wgmma", True)
    assert dot.flops == pytest.approx(2 * 4096**3) and "tl.dot" in dot.site.text
    assert plain.dots[0].pipelined is False and "not-pipelined" in kinds(plain)
    assert one.microseconds > three.microseconds and "not-pipelined" not in kinds(pipelined)
    assert [each.shape for each in pipelined.conversions] == [(64, 64)]


@pytest.mark.broad
@pytest.mark.parametrize(
    ("kind", "card", "poor", "good"),
    [
        ("no-wgmma", "H100", {"bm": 32}, {}),
        ("operand-order", "H100", {"dtype": torch.float8_e4m3fn}, {"b_rows": False}),
        ("no-tensor-cores", "T4", {}, None),
    ],
)
def test_a_slow_kind_of_product_is_named_at_any_size(kind, card, poor, good):
    poor = {"bm": 64, "bn": 64, "n": 256} | poor
    assert kind in kinds(profile_of(multiplying(**poor), card))
    if good is not None:
        assert kind not in kinds(profile_of(multiplying(**poor | good | {"bm": 64}), card))


@triton.jit
def gather(x, rows, y, WIDTH: tl.constexpr, HINT: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    offsets = tl.load(rows + i // WIDTH) + i % WIDTH
    if HINT:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, 8), 8)
    tl.store(y + i, tl.load(x + offsets))


@pytest.mark.broad
def test_the_hint_that_a_remark_advises_widens_the_load():
    x, starts = torch.empty(N, dtype=torch.float16), torch.randperm(N // 64) * 64
    plain, hinted = (
        profile_of(lambda hint=hint: gather[(N // 1024,)](x, starts, x.clone(), 64, hint))
        for hint in (False, True)
    )
    assert "tl.max_contiguous(tl.multiple_of(offsets, 8), 8)" in str(plain.remarks[0])
    assert hinted.lines[1].vector_bytes == 16 and "not-vectorised" not in kinds(hinted)


@triton.jit
def persistent(a, b, c, tiles, depth, FLATTEN: tl.constexpr, UNROLL: tl.constexpr):
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
        total = tl.zeros([64, 64], tl.float32)
        for k in tl.range(depth, loop_unroll_factor=UNROLL):
            left = tl.load(a + (tile % 8 * depth + k) * 4096 + square)
            total = tl.dot(left, tl.load(b + k * 4096 + square), total)
        tl.store(c + tile * 4096 + square, total.to(tl.float16))


@pytest.mark.broad
@pytest.mark.parametrize(("flatten", "unroll"), [(False, 1), (True, 1), (False, 2)])
def test_loops_that_the_compiler_fuses_or_unrolls_keep_their_trips(flatten, unroll):
    a, b, c = torch.zeros(3, 1320 * 4096, dtype=torch.float16)
    profile = profile_of(lambda: persistent[(132,)](a, b, c, 1320, 32, flatten, unroll))
    flops = 2 * 64**3 * 32 * 1320
    assert profile.flops == pytest.approx(flops, rel=0.01)
    assert 132 * profile.work.tensor_cycles == pytest.approx(flops / 4096, rel=0.15)
    assert profile.work.alone_cycles >= profile.work.tensor_cycles


@triton.jit
def all_in_one(x, y, n):
    for start in range(0, n * (tl.program_id(0) == 0), 1024):
        tl.store(y + start + tl.arange(0, 1024), tl.load(x + start + tl.arange(0, 1024)))


@pytest.mark.broad
def test_work_that_one_program_does_alone_is_seen():
    x = torch.empty(N)
    estimate = labkit.estimate(lambda: all_in_one[(N // 1024,)](x, x.clone(), N))
    assert estimate.limited_by == "too few programs"
    assert estimate.microseconds > 10 * labkit.estimate(copying(1024)).microseconds


def test_a_function_that_opens_its_own_simulation_is_still_only_sampled():
    def inside():
        with labkit.simulate():
            copying(1024)()

    assert labkit.estimate(inside).microseconds == labkit.estimate(copying(1024)).microseconds


def test_a_new_process_finds_the_lowered_kernel_in_tritons_cache(monkeypatch):
    first = labkit.estimate(copying(1024)).microseconds
    monkeypatch.setattr(reader, "_outlines", {})
    monkeypatch.setattr(lowering, "lower", None)
    assert labkit.estimate(copying(1024)).microseconds == first
