import random

import numpy as np
import pytest
import torch

import labkit
from labkit import copy_rows, gather_rows, reference
from labkit._runtime import indices, layout
from labkit._runtime.alarms import Alarm
from labkit.ops.rows import buckets, check_rows

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint32),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def table(device, rows=4, width=3):
    """Row i is full of i + 1."""
    return torch.arange(1.0, rows + 1, device=device)[:, None].repeat(1, width)


def on(device, *indices):
    return torch.tensor(indices, device=device)


def random_view(rng, shape, device):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))
    steps, lead = [rng.choice([1, 1, 1, 2]) for _ in shape], rng.choice([0, 0, 1])
    base = torch.randn([shape[a] * steps[a] + lead for a in order], device=device)
    base = base.permute([list(order).index(a) for a in range(len(shape))])
    return base[tuple(slice(lead, None, step) for step in steps)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [5, 32])
def test_every_bit_pattern_of_every_dtype_survives(device, dtype, width):
    raw = torch.randint(256, (6, width * dtype.itemsize), dtype=torch.uint8, device=device)
    raw[1] = 0xFF  # NaNs with a payload
    src, dst = raw.view(dtype), torch.zeros_like(raw)
    assert torch.equal(gather_rows(src, [5, 1, 1]).view(torch.uint8), raw[[5, 1, 1]])
    copy_rows(dst.view(dtype), [0, 3], src, [1, 2])
    assert torch.equal(dst[[0, 3]], raw[[1, 2]])
    assert not dst[[1, 2, 4, 5]].any()


@pytest.mark.parametrize("seed", range(24))
def test_any_rank_strides_and_block_sizes(device, seed):
    rng = random.Random(seed)
    row = [rng.choice([1, 2, 3, 4, 8]) for _ in range(seed % 4)]
    src, dst = random_view(rng, [7, *row], device), random_view(rng, [9, *row], device)
    src = src[:1].expand_as(src) if seed % 7 == 6 else src
    count, pad = rng.randint(1, 9), rng.choice([None, 2])
    sources = torch.randint(7, (2 * count,), device=device)[::2]
    targets = torch.randperm(9, device=device)[:count].int()
    config = {"BLOCK_R": rng.choice([1, 4]), "BLOCK_C": rng.choice([2, 64])} if seed % 3 else None
    expected = reference.gather_rows(src, sources, pad=pad)
    assert torch.equal(gather_rows(src, sources, pad=pad, config=config), expected)

    storage = dst.new_empty(0).set_(dst.untyped_storage())
    expected = storage.clone()
    view = expected.as_strided(dst.shape, dst.stride(), dst.storage_offset())
    reference.copy_rows(view, targets, src, sources, pad=pad)
    assert copy_rows(dst, targets, src, sources, pad=pad, config=config) is dst
    assert torch.equal(storage, expected), "and nothing between the view's elements changed"


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float64])
@pytest.mark.parametrize(("width", "config"), [(1001, None), (511, {"BLOCK_C": 256, "BLOCK_R": 2})])
def test_long_odd_rows_at_every_alignment(device, dtype, width, config):
    src = torch.randint(100, (34, width), device=device).to(dtype)
    rows = torch.randperm(34, device=device)
    assert torch.equal(gather_rows(src, rows, config=config), src[rows])
    dst = copy_rows(torch.full_like(src, -1), rows[:17], src, rows[17:], config=config)
    assert torch.equal(dst[rows[:17]], src[rows[17:]])
    assert (dst[rows[17:]] == -1).all()


@pytest.mark.parametrize(
    "rows",
    [
        [3, 1],
        (3, 1),
        range(3, 0, -2),
        np.array([1, 3], np.uint8)[::-1],
        [np.int64(3), np.int64(1)],
        torch.tensor([3, 1], dtype=torch.int32),
    ],
)
def test_kinds_of_index(device, rows):
    assert gather_rows(table(device), rows)[:, 0].tolist() == [4, 2]
    dst = copy_rows(torch.zeros(4, 3, device=device), rows, table(device), on(device, 0, 1))
    assert dst[:, 0].tolist() == [0, 2, 0, 1]


def test_indices_of_any_shape(device):
    src, tokens = torch.randn(5, 2, 3, device=device), torch.randint(5, (4, 3), device=device).T
    assert torch.equal(gather_rows(src, tokens), src[tokens])
    assert torch.equal(gather_rows(src, tokens[0, 0]), src[tokens[0, 0]])


@pytest.mark.parametrize(
    ("shape", "rows"), [((4, 3), []), ((0, 3), []), ((4, 0), [1]), ((1,), [0])]
)
def test_empty_inputs_and_sizes_of_one(device, shape, rows):
    src = torch.randn(shape, device=device)
    rows = torch.tensor(rows, dtype=torch.int64, device=device)
    assert torch.equal(gather_rows(src, rows), src[rows])
    assert torch.equal(copy_rows(src.clone(), rows, src, rows), src)
    assert gather_rows(src, [-1], pad=-1).count_nonzero() == 0
    assert gather_rows(src, range(0)).shape == (0, *shape[1:])


def test_padding_is_never_used_as_an_index(device):
    src = table(device)
    assert gather_rows(src, on(device, 0, -1, 2), pad=-1)[:, 0].tolist() == [1, 0, 3]
    assert gather_rows(src, on(device, 0, 1), pad=np.int64(0))[:, 0].tolist() == [0, 2]
    dst = copy_rows(
        -table(device), on(device, 0, -1, 2, -1, 0), src, on(device, 3, 3, 3, 0, -1), pad=-1
    )
    assert dst[:, 0].tolist() == [4, -2, 4, -4]


def test_offsets_past_32_bits(device):
    storage = torch.empty(2**31 + 8, dtype=torch.int8, device=device)
    src = storage.as_strided((3, 8), (2**30, 1)).copy_(torch.arange(24).view(3, 8))
    assert gather_rows(src, on(device, 2).int()).tolist() == [list(range(16, 24))]
    assert gather_rows(src.T, [1]).tolist() == [[1, 9, 17]]
    copy_rows(src, [2], src, [0])
    assert src[2].tolist() == list(range(8))
    copy_rows(storage, on(device, 2**31 + 7, 0), src[0].clone(), on(device, 5, 6))
    assert gather_rows(storage, on(device, 2**31 + 7, 0)).tolist() == [5, 6]


@pytest.mark.parametrize("copy", [copy_rows, reference.copy_rows])
@pytest.mark.parametrize(
    ("targets", "sources", "error", "words"),
    [
        ([0, 1, 0], [1, 2, 3], ValueError, r"dst_rows\[0\] and dst_rows\[2\] are both 0"),
        ([0, 4], [1, 2], IndexError, r"dst_rows\[1\] is 4, but dst has 4 rows"),
        ([0, 1], [1, -1], IndexError, r"src_rows\[1\] is -1.*pass pad=-1"),
        ([0, 1], [1, 2**32], IndexError, "is 4294967296"),
    ],
)
def test_a_bad_index_raises_and_nothing_is_written(device, copy, targets, sources, error, words):
    dst = table(device)
    for src in (-table(device), dst):
        with pytest.raises(error, match=words):
            copy(dst, on(device, *targets), src, on(device, *sources))
        assert torch.equal(dst, table(device))


def test_without_check_a_bad_index_is_skipped(device):
    with pytest.raises(IndexError, match=r"rows\[1\] is 4"):
        gather_rows(table(device), on(device, 1, 4))
    rows = on(device, 1, 4, -2, 2**40)
    assert gather_rows(table(device), rows, check=False)[:, 0].tolist() == [2, 0, 0, 0]
    dst = copy_rows(
        -table(device), on(device, 0, 1, 9, -3), table(device), rows.flip(0), check=False
    )
    assert torch.equal(dst, -table(device))


@pytest.mark.parametrize("length", [40, 2**30])
@pytest.mark.parametrize("seed", range(20))
def test_the_validating_kernel_agrees_with_the_host(device, seed, length):
    rng = random.Random(seed)
    pad = rng.choice([None, -1, 3])
    pool = [0, 3, 31, 32, length - 1, 7, 8, 9, 10, 11, *rng.choice([[], [], [-1], [length]])]
    targets, sources = (on(device, *rng.choices(pool, k=3)) for _ in "ts")
    try:
        check_rows(targets, length, sources, length, pad)
        bad = 0
    except (IndexError, ValueError):
        bad = 1
    assert indices.validate(Alarm(device), sources, length, targets, length, pad) == bad


@pytest.mark.parametrize("length", [5000, 2**40])
@pytest.mark.parametrize("count", [200, 1100, 4500])
@pytest.mark.sweep
def test_one_repeat_is_found_among_many_destinations(device, count, length):
    targets = torch.randperm(count, device=device) * (length // count)
    for repeated in (False, True):
        assert indices.validate(Alarm(device), targets * 0, 1, targets, length, None) == repeated
        targets[-1] = targets[7]


@pytest.mark.gpu
@pytest.mark.parametrize("count", [8, 2**16])
def test_a_bad_index_raises_from_its_own_call_and_from_no_other(count):
    src, good = torch.randn(count, 64, device="cuda"), torch.randperm(count, device="cuda")
    bad, dst = torch.where(good == 3, count, good), torch.zeros_like(src)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):  # the later calls are repeats
                assert torch.equal(gather_rows(src, good), src[good])
                with pytest.raises(IndexError):
                    gather_rows(src, bad)
                assert torch.equal(copy_rows(dst, good, src, good), src)
                with pytest.raises(IndexError):
                    copy_rows(dst.zero_(), good, src, bad)
                assert not dst.any()


def test_a_new_pad_needs_no_new_compile():
    src, rows = torch.ones(4, 4, requires_grad=True), torch.arange(4)
    with labkit.simulate() as trace:
        for pad in (None, 0, 1, 16, -100, 2**40):
            gather_rows(src, rows, pad=pad).sum().backward()
    assert len({id(launch.compile()) for launch in trace.launches}) == len(trace.launches) // 6


@pytest.mark.parametrize("config", [None, {"BLOCK_R": 1}])
def test_overlap_reads_every_row_first(device, config):
    x = table(device)
    copy_rows(x, on(device, 0, 1, 2), x, on(device, 1, 2, 3), config=config)
    assert x[:, 0].tolist() == [2, 3, 4, 4]
    x = table(device)
    copy_rows(x[1:], [0, 1, 2], x, [0, -1, 2], pad=-1, config=config)
    assert x[:, 0].tolist() == [1, 1, 3, 3]
    x = torch.arange(9.0, device=device).view(3, 3)
    assert torch.equal(copy_rows(x.clone(), range(3), x.T, range(3)), x.T)
    assert copy_rows(x, range(3), x.T, range(3), config=config)[0].tolist() == [0, 3, 6]


def test_indices_that_are_themselves_overwritten(device):
    order = on(device, 1, 2, 3, 0)
    copy_rows(order, order, on(device, 10, 20, 30, 40), range(4), config={"BLOCK_R": 1})
    assert order.tolist() == [40, 10, 20, 30]


def test_no_staging_where_nothing_overlaps():
    cache = torch.randn(6, 2, 8)
    with labkit.simulate() as trace:
        copy_rows(cache[:, 0], [0, 1], cache[:, 1], [1, 0])
        copy_rows(cache, [4, 5], cache, [0, 0])
    assert len(trace.launches) == 2


@pytest.mark.parametrize("seed", range(5))
def test_overlap_is_never_missed(seed):
    rng, storage = random.Random(seed), torch.arange(400, dtype=torch.int32)
    for _ in range(200):
        a, b = (
            storage.as_strided(
                [rng.randint(1, 4), rng.randint(1, 4)],
                [rng.choice([0, 8, 12, 16]), rng.randint(1, 3)],
                rng.randrange(24),
            )
            for _ in "ab"
        )
        assert layout.overlap(a, b) or not torch.isin(a.contiguous(), b.contiguous()).any()
    shared = storage.numpy()
    assert layout.overlap(torch.from_numpy(shared[:9]), torch.from_numpy(shared[8:]))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"src": torch.ones(())}, ValueError, "src is 0-D"),
        ({"src": torch.ones(4, 2)}, ValueError, r"rows of shape \(2,\) and dst of shape \(3,\)"),
        ({"src": torch.ones(4, 3).half()}, TypeError, "src is torch.float16"),
        ({"src": torch.ones(4, 3, requires_grad=True)}, ValueError, "src requires a gradient"),
        ({"src": torch.ones(4, 3, dtype=torch.cfloat).conj()}, ValueError, "resolve_conj"),
        ({"dst": torch.ones(3).expand(4, 3)}, ValueError, "can share memory"),
        ({"src_rows": [0]}, ValueError, "each source row needs one destination"),
        ({"src_rows": [0.0, 1.0]}, TypeError, "src_rows holds torch.float32"),
        ({"src_rows": [True, False]}, TypeError, "src_rows holds torch.bool"),
        ({"src_rows": np.ones(2)}, TypeError, "src_rows is an array of float64"),
        ({"src_rows": ["a", 1]}, TypeError, "src_rows must hold 64-bit integers"),
        ({"src_rows": [2**70, 1]}, TypeError, "src_rows must hold 64-bit integers"),
        ({"dst_rows": {0, 1}}, TypeError, "not set"),
        ({"pad": 1.5}, TypeError, "pad=1.5"),
        ({"config": {"BLOCK_R": 3}}, ValueError, "power of two"),
        ({"config": {"BLOCK_R": 1024, "BLOCK_C": 4096}}, ValueError, "at most 65,536"),
    ],
)
def test_bad_arguments(change, error, words):
    good = {"dst": table("cpu"), "dst_rows": [0, 1], "src": table("cpu"), "src_rows": [0, 1]}
    with pytest.raises(error, match=words):
        copy_rows(**good | change)


def test_size_means_the_elements_touched():
    huge = torch.ones(1, 1).expand(2**20, 2**20)
    with pytest.raises(ValueError, match=r"labkit\.reference\.gather_rows"):
        gather_rows(huge, range(2**19))
    assert gather_rows(huge[:, :8], [2**20 - 1]).tolist() == [[1] * 8]


def test_autograd_notices_the_write(device):
    scale, x = torch.ones(4, 3, device=device), torch.ones(4, 3, device=device, requires_grad=True)
    loss = (scale * x).sum()
    copy_rows(scale, [0], table(device), [3])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_compile_sees_one_operation_each(device):
    def model(weight, cache, tokens):
        rows = gather_rows(weight, tokens, pad=-1)
        copy_rows(cache, [2, 0], rows.detach() + 1, range(2))
        return rows * gather_rows(weight, [0]) * gather_rows(weight, np.array([1]))

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    results = []
    for function in (model, torch.compile(model, fullgraph=True, backend=backend)):
        weight, cache = table(device).requires_grad_(), torch.zeros(3, 3, device=device)
        out = function(weight, cache, on(device, 3, -1, 3))
        out.sum().backward()
        results.append((out, cache, weight.grad))
    torch.testing.assert_close(*results)


def test_opcheck(device):
    src, rows = table(device).requires_grad_(), on(device, 1, 1, 0)
    options = (None, "raise", [0, 0, 0])
    gather = torch.library.opcheck(torch.ops.labkit.gather_rows, (src, rows, *options))
    copy = torch.library.opcheck(
        torch.ops.labkit.copy_rows, (table(device), rows[1:], src.detach(), rows[1:], *options)
    )
    assert {*gather.values(), *copy.values()} == {"SUCCESS"}


@pytest.mark.parametrize(
    ("dtype", "width", "bytes_"),
    [(torch.float32, 20, 16), (torch.float8_e4m3fn, 128, 16), (torch.float32, 1001, 4)],
)
def test_compiles_to_the_widest_load_that_the_rows_allow(arch, dtype, width, bytes_):
    src, rows = torch.ones(64, width).to(dtype), torch.arange(64, dtype=torch.int32)
    with labkit.simulate() as trace:
        gather_rows(src, rows)
        copy_rows(src.clone(), rows, src, rows)
    for compiled in (launch.compile(arch) for launch in trace.launches):
        assert (compiled.spills, compiled.shared) == (0, 0)
        assert ("STG.E.128" in compiled.sass) == (bytes_ == 16)


def test_the_validating_kernel_compiles(arch):
    rows = torch.arange(8)
    with labkit.simulate() as trace:
        alarm, many = Alarm("cpu"), torch.arange(4097)
        indices.validate(alarm, rows, 8, None, 0, None)
        indices.validate(alarm, rows, 8, rows.int(), 8, 2**40)
        indices.validate(alarm, many, 8, many, 2**13, -1)
        indices.validate(alarm, many, 8, many, 2**30, None)
    assert [launch.compile(arch).spills for launch in trace.launches] == [0, 0, 0, 0]


@pytest.mark.gpu
class TestOnTheGpu:
    def test_more_than_2_to_the_31_elements(self):
        src = torch.randint(100, (2, 2**31 + 16), dtype=torch.int8, device="cuda")
        assert torch.equal(gather_rows(src, [1])[0], src[1])
        rows = torch.randperm(2**22, device="cuda").int()
        src = src.view(-1)[: 2**32].view(2**22, 2**10)
        assert torch.equal(copy_rows(torch.empty_like(src), rows, src, rows), src)

    def test_no_temporary_the_size_of_the_data(self, gpu_memory):
        src, rows = torch.randn(4096, 1024, device="cuda").T, torch.randperm(1024, device="cuda")
        dst = torch.empty_like(src)
        gpu_memory.start()
        copy_rows(dst, rows, src, rows)
        assert gpu_memory.peak() < src.nbytes // 1000

    def test_check_false_never_synchronises(self):
        src, rows = table("cuda").requires_grad_(), on("cuda", 1, 0)
        dst = table("cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            gather_rows(src, [1, 2], check=False).sum().backward()
            copy_rows(dst, rows, dst, range(2), check=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert dst[:, 0].tolist() == [2, 1, 3, 4]

    @pytest.mark.parametrize("check", [True, False])
    def test_a_graph_replays_with_new_indices(self, check):
        src, dst, rows = table("cuda"), torch.zeros(4, 3, device="cuda"), on("cuda", 0, 1)

        def step():
            return gather_rows(copy_rows(dst, rows, src, [2, 3], check=check), rows, check=check)

        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = step()
        for targets in ([3, 2], [1, 0]):
            dst.zero_()
            rows.copy_(torch.tensor(targets))
            gather_rows(src, [0, 0])  # other uploads must not disturb the graph's own
            graph.replay()
            assert dst[targets, 0].tolist() == out[:, 0].tolist() == [3, 4]

    def test_a_bad_index_in_a_graph_fails_an_assertion(self, in_child):
        error = in_child(
            """
            import labkit, torch
            src, rows = torch.ones(4, 3, device="cuda"), torch.tensor([1], device="cuda")
            labkit.gather_rows(src, rows)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                labkit.gather_rows(src, rows)
            rows += 3
            graph.replay()
            torch.cuda.synchronize()
            """
        )
        assert "device-side assert" in error.stderr


@pytest.mark.parametrize(("width", "in_order"), [(1, False), (11, False), (3, True)])
@pytest.mark.sweep
def test_many_narrow_rows_are_copied_bucket_by_bucket(device, monkeypatch, width, in_order):
    monkeypatch.setattr(buckets, "_MANY_ROWS", 3)
    monkeypatch.setattr(buckets, "_CACHED", 0)
    dst, src = torch.zeros(9000, width, device=device), torch.randn(700, width, device=device)
    dst_rows = torch.randperm(8999, device=device)[:600].int()
    src_rows = torch.randint(700, (1200,), device=device)[::2]
    dst_rows = dst_rows.sort().values if in_order else dst_rows
    src_rows[:5] = torch.tensor([-1, 5, 700, 2**32 + 1, -2])
    dst_rows[-3:] = torch.tensor([8999, 5, 9000]) if not in_order else dst_rows[-3:]
    options = {"pad": 5, "check": False}
    expected = reference.copy_rows(dst.clone(), dst_rows, src, src_rows, **options)
    assert torch.equal(copy_rows(dst, dst_rows, src, src_rows, **options), expected)
    shift = torch.arange(699, device=device)
    expected = torch.cat([src[:1], src[:-1]])
    assert torch.equal(copy_rows(src, shift + 1, src, shift), expected)


@pytest.mark.parametrize(
    ("dst_rows", "src_rows", "pad", "is_bad"),
    [
        ([8999, 31, 4, 31], [0, 1, 2, 3], None, True),
        ([8999, 31, 63, 0], [0, 0, 2, 3], None, False),
        ([30, 30, 31, 32], [0, 1, 2, 3], None, True),  # in order, and the carry goes on
        ([31] * 64, [0] * 64, None, True),
        ([7, 7, 7, 7], [0, -1, -1, -1], -1, False),
        ([3, 3, 1, 2], [0, 1, 2, 0], 3, False),
        ([3, -1, 1, 2], [0, 1, 2, 3], None, True),
        ([3, 9000, 1, 2], [0, -1, 2, 3], -1, True),
        ([3, -1, 1, 2], [0, 4, 2, 3], -1, True),
        ([3, 0, 1, 2], [0, 2**32, 2, 3], None, True),
    ],
)
@pytest.mark.sweep
def test_the_check_of_buckets(device, dst_rows, src_rows, pad, is_bad):
    alarm = Alarm(device)
    buckets.by_destination(on(device, *dst_rows), 9000, on(device, *src_rows), 4, pad, alarm)
    assert alarm.host_flag.item() == is_bad


@pytest.mark.broad
def test_the_largest_buckets_fit_in_shared_memory(arch):
    rows = torch.tensor([5, 2**27 - 2, 0])
    with labkit.simulate() as trace:
        buckets.by_destination(rows, 2**27 - 1, rows, 2**27, None, Alarm("cpu"))
    assert trace.findings == []
    assert max(launch.compile(arch).shared for launch in trace.launches) <= 48 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "width"), [(2**21 + 5, 6), (2**26 + 1, 1), (2**27, 1)])
def test_millions_of_narrow_rows_are_checked_before_any_is_written(length, width):
    count = 2**21 + 3
    dst, src = (torch.randn(n, width, device="cuda").half() for n in (length, count))
    dst_rows, src_rows = (torch.randperm(n, device="cuda")[:count] for n in (length, count))
    before = dst.clone()
    for rows, mistake, error in [
        (dst_rows, dst_rows[9], ValueError),
        (src_rows, count, IndexError),
    ]:
        right, rows[-1] = rows[-1].item(), mistake
        with pytest.raises(error):
            copy_rows(dst, dst_rows, src, src_rows)
        assert torch.equal(dst, before)
        rows[-1] = right
    before[dst_rows] = src[src_rows]
    assert torch.equal(copy_rows(dst, dst_rows, src, src_rows), before)


def test_much_of_a_transposed_table_is_taken_after_turning_it(monkeypatch):
    monkeypatch.setattr("labkit.ops.rows._MANY_ELEMENTS", 12)
    src, rows = torch.randn(3, 6).T.requires_grad_(), torch.tensor([5, 0, 5, 2])
    with labkit.simulate() as trace:
        taken = gather_rows(src, rows)
        gather_rows(src, rows[:2])
    names = [launch.kernel.__name__ for launch in trace.launches]
    assert names == ["pointers_kernel", "rows_kernel", "rows_kernel"]
    assert torch.equal(taken, src[rows])
    assert torch.autograd.grad(taken.sum(), src)[0][:, 0].tolist() == [1, 0, 1, 0, 0, 2]
