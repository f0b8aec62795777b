"""`labkit.check`: memory that was never written, autotuning, and what a card refuses."""

import threading
from contextlib import suppress

import pytest
import torch
import triton
import triton.language as tl

import labkit

pytestmark = pytest.mark.filterwarnings("ignore::labkit.KernelWarning")


def kinds(trace):
    return [warning.kind for warning in trace.warnings]


@triton.jit
def scale(x, out, n, factor: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n)
    tl.store(out + i, v if factor is None else v * factor, mask=i < n)


@triton.jit
def accumulate(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + i % 4, tl.load(x + i, mask=i < n), mask=i < n)


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(16, device="cuda"),
        lambda: torch.empty(16).cuda(),
        lambda: torch.empty_like(ones(16)),
        lambda: ones(1).new_empty(16),
        lambda: torch.empty(64, dtype=torch.uint8, device="cuda").view(torch.float32),
    ],
)
def test_reading_what_nothing_has_written_is_an_error(allocate):
    with labkit.check():
        x = allocate()
        x[:9] = 1
        scale[(1,)](x, ones(16), 9, 2, 16)
        with pytest.raises(labkit.KernelError, match=r"reads x\[9\], from torch.*test_check.py:"):
            scale[(1,)](x, ones(16), 10, 2, 16)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.int16, torch.int64])
def test_every_value_counts_as_written(dtype):
    with labkit.check() as trace:
        x, out = torch.empty(2, 1024, dtype=dtype, device="cuda")
        with pytest.raises(labkit.KernelError, match="nothing has written"):
            scale[(1,)](x, out, 1024, 2, 1024)
        x.copy_(torch.arange(32768 - 1024, 32768))
        scale[(1,)](x, out, 1024, 2, 1024)
    assert kinds(trace) == []


def test_adding_into_unwritten_memory_is_an_error_and_copying_it_a_warning():
    with labkit.check() as trace:
        with pytest.raises(labkit.KernelError, match=r"reads out\[0\]"):
            accumulate[(1,)](ones(16), torch.empty(4, device="cuda"), 16, 16)
        scale[(1,)](torch.empty(16, device="cuda"), ones(16), 16, None, 16)
    assert kinds(trace) == ["unwritten-read"] and len(trace.errors) == 1


def test_an_unwritten_value_that_is_dropped_is_no_alarm():
    @triton.jit
    def first_trip(state, out, fresh):
        i = tl.arange(0, 16)
        tl.store(out + i, tl.where(fresh > 0, 0, tl.load(state + i) * 2) + 1)

    with labkit.check() as trace:
        first_trip[(1,)](torch.empty(16, device="cuda"), out := ones(16) * 5, 2)
    assert kinds(trace) == [] and out.eq(1).all()


@pytest.mark.parametrize(
    "use", [torch.sum, repr, lambda out: out.cpu().tolist(), lambda out: out[20:] + 1, id]
)
def test_an_output_left_partly_unwritten_is_named_with_its_range(use):
    with labkit.check() as trace:
        out = torch.empty(40, device="cuda")
        scale[(40 // 16,)](ones(40), out, 40, 2, 16)
        use(out)
    (warning,) = trace.warnings
    assert warning.kind == "unwritten-output" and "tl.store" in warning.site.text
    assert "8 of 40 elements, [32:40]" in warning.message or "[12:20]" in warning.message


@pytest.mark.parametrize(
    "then",
    [
        lambda out: scale[(1,)](ones(8), out[32:], 8, 2, 16) and out.sum(),
        lambda out: out[32:].zero_() is None or out.sum(),
        lambda out: scale[(2,)](out, ones(32), 32, 2, 16),
        lambda out: out[:32].sum(),
        lambda out: out.cpu()[:32].tolist(),
        lambda out: out[torch.arange(3)],
    ],
)
def test_workspaces_and_outputs_filled_in_parts_are_no_alarm(then):
    with labkit.check() as trace:
        out = torch.empty(40, device="cuda")
        scale[(2,)](ones(40), out, 40, 2, 16)
        then(out)
    assert kinds(trace) == []


def tuned(kernel, blocks=(16, 32), **options):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    return triton.autotune(configs, key=["n"], **options)(kernel)


def covering(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def test_every_configuration_runs_and_the_one_at_fault_is_named():
    @triton.jit
    def unmasked(x, out, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i) * 2)

    kernel = tuned(unmasked)
    with labkit.check() as trace:
        kernel[covering(64)](ones(64), out := torch.empty(64, device="cuda"), 64)
        assert out.eq(2).all() and {each.arguments["BLOCK"] for each in trace.launches} == {16, 32}
        before = len(trace.launches)
        kernel[covering(64)](ones(64), out, 64)
        assert len(trace.launches) == before + 1
        with pytest.raises(labkit.OutOfBoundsError, match="configuration BLOCK=32"):
            kernel[covering(48)](ones(48), ones(48), 48)
    assert kernel.cache == {} and kinds(trace) == []


def test_a_configuration_that_leaves_work_undone_is_named():
    with labkit.check() as trace:
        tuned(scale, (32, 16))[(1,)](ones(20), ones(20), 20, 2)
    (warning,) = trace.warnings
    assert warning.kind == "configurations-differ" and "with BLOCK=16" in warning.message


@pytest.mark.parametrize("cure", [None, "reset_to_zero", "restore_value"])
def test_accumulating_under_autotuning_needs_a_reset(cure):
    kernel = tuned(accumulate, **{cure: ["out"]} if cure else {})
    with labkit.check() as trace, suppress(labkit.KernelError):
        kernel[covering(40)](ones(40), out := ones(4) * 0, 40)
    if cure:
        assert out.eq(10).all() and not trace.errors
    else:
        assert "reset_to_zero=['out']" in str(trace.errors[0])


def test_updating_in_place_is_an_error_only_if_a_second_run_changes_it():
    with labkit.check():
        x = ones(40)
        tuned(scale)[covering(40)](x, x, 40, None)
        tuned(scale, (16,))[covering(40)](x, x, 40, 2)  # one configuration is never timed
        assert x.eq(2).all()
        with pytest.raises(labkit.KernelError, match="updates out in place"):
            tuned(scale)[covering(40)](x, x, 40, 2)


@triton.jit
def gemm(a, out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 8, "too thin")
    t, d = tl.arange(0, 64), tl.arange(0, BLOCK)
    acc = tl.zeros((64, 64), tl.float32)
    for k in tl.range(0, n, BLOCK, num_stages=5):
        left = tl.load(a + t[:, None] * n + (k + d)[None, :])
        acc += tl.dot(left, tl.load(a + (k + d)[:, None] * 64 + t[None, :]))
    tl.store(out + t[:, None] * 64 + t[None, :], acc)


def test_what_does_not_fit_the_card_is_refused_or_under_autotuning_passed_over():
    with labkit.check("sm_120") as trace:
        a, out = ones(64, 256, dtype=torch.float16), ones(64, 64)
        kernel = tuned(gemm, (8, 128, 16))
        kernel[(1,)](a, out, 256)
        assert out.eq(256).all() and kernel.best_config.kwargs == {"BLOCK": 16}
        assert not trace.errors
        with pytest.raises(triton.OutOfResources, match=r"shared memory.*101,376"):
            gemm[(1,)](a, out, 256, 128)
        with pytest.raises(labkit.KernelError, match="2,048 threads"):
            gemm[(1,)](a, out, 256, 16, num_warps=64)
        with pytest.raises(labkit.KernelError, match="grid axis 1"):
            gemm[(1, 70_000)](a, out, 256, 16)
        with pytest.raises(labkit.KernelError, match="resident programs"):
            scale[(10_000,)](out, out, 1, 2, 16, launch_cooperative_grid=True)


@triton.jit
def growing(n):
    total = 0
    for _ in range(n):
        total += tl.arange(0, 4)
    return total


def test_the_compilers_refusal_is_shown_at_the_line_of_the_helper():
    @triton.jit
    def kernel(out, n):
        tl.store(out + tl.arange(0, 4), growing(n))

    with pytest.raises(triton.CompilationError, match="Loop-carried") as error, labkit.check():
        kernel[(1,)](ones(4), 3)
    assert isinstance(error.value, labkit.KernelError)
    assert (error.value.site.function, error.value.site.text) == ("growing", "for _ in range(n):")


@triton.jit
def announce(out):
    tl.device_print("here", tl.program_id(0))
    tl.store(out + tl.program_id(0), 1.0)


def test_each_program_prints_once(capsys):
    with labkit.check():
        announce[(40,)](ones(40))
    assert capsys.readouterr().out.count("here") == 40


def test_an_allocation_in_a_notebook_is_named_by_its_line_alone():
    cell = compile("\nout = torch.empty(4, device='cuda')", "/tmp/ipykernel_7/2676.py", "exec")
    with pytest.raises(labkit.sim.KernelError, match=r"torch\.empty at line 2,"), labkit.check():
        exec(cell, names := {"torch": torch})
        accumulate[(1,)](ones(4), names["out"], 4, 4)


def test_an_error_in_a_worker_thread_or_a_backward_pass_is_found():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x * 2

        @staticmethod
        def backward(_, gradient):
            scale[(1,)](gradient, out := torch.empty_like(gradient), 16, 2, 16)
            return out

    def work():
        with suppress(labkit.OutOfBoundsError):
            Double.apply(ones(16, requires_grad=True)).sum().backward()  # a broadcast gradient

    with labkit.check() as trace:
        (thread := threading.Thread(target=work)).start()
        thread.join(60)
    assert "not contiguous" in str(*trace.errors)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_torch_and_triton_are_as_they_were(error):
    def state():
        owners = torch, torch.cuda, torch.Tensor, triton.testing, triton.JITFunction, tl
        return [dict(vars(owner)) for owner in owners]

    with labkit.check():  # imports what it needs
        scale[(1,)](ones(16), ones(16), 16, 2, 16)
    before = state()
    with pytest.raises(error), labkit.check():
        scale[(1,)](x := ones(16), x, 16, 2, 16)
        raise error
    assert state() == before and x.is_cpu


def test_tensors_reached_through_a_table_of_pointers_need_no_declaring():
    @triton.jit
    def fill(table, n):
        row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
        tl.store(row + tl.arange(0, 8), 2.0, mask=tl.arange(0, 8) < n)

    with labkit.check():
        rows = [ones(5), ones(6)]
        table = torch.tensor([row.data_ptr() for row in rows], device="cuda")
        fill[(2,)](table, 5)
        assert [row.sum() for row in rows] == [10, 11]
        with pytest.raises(labkit.OutOfBoundsError, match=r"data_ptr\(\) of test_check"):
            fill[(2,)](table, 6)


def test_a_table_of_pointers_to_tensors_of_several_sizes_can_be_autotuned():
    @triton.jit
    def fill(table, n, BLOCK: tl.constexpr):
        row, i = tl.program_id(0), tl.arange(0, BLOCK)
        tl.store(tl.load(table + row).to(tl.pointer_type(tl.float32)) + i, 2.0, mask=i < n + row)

    with labkit.check() as trace:
        rows = [ones(5), ones(6)]
        tuned(fill)[(2,)](torch.tensor([row.data_ptr() for row in rows], device="cuda"), 5)
    assert [row.sum() for row in rows] == [10, 12] and kinds(trace) == []


def test_accesses_of_one_shape_share_their_record():
    with labkit.simulate() as trace:
        scale[(3,)](torch.ones(5000), torch.ones(5000), 5000, 2, 2048)
    loads = sorted(trace.launches[0].select("x"), key=lambda access: access.program)
    assert [(a.offsets[0], a.offsets.size, a.masked) for a in loads] == [
        (0, 2048, 0), (2048, 2048, 0), (4096, 904, 1144),
    ]  # fmt: skip
    assert loads[0]._offsets_from_start.ctypes.data == loads[1]._offsets_from_start.ctypes.data


def test_an_in_place_call_whose_key_was_tuned_before_is_run_once():
    configs = [triton.Config({"BLOCK": block}) for block in (16, 32)]
    doubling = triton.autotune(configs, key=[])(scale)
    adding = triton.autotune(configs, key=[], reset_to_zero=["out"])(accumulate)
    with labkit.check():
        doubling[covering(48)](ones(48), ones(48), 48, 2)
        doubling[covering(40)](x := ones(40), x, 40, 2)
        adding[covering(48)](ones(48), out := torch.empty(4, device="cuda"), 48)
        adding[covering(40)](ones(40), out, 40)
        assert x.eq(2).all() and out.eq(22).all()
        with pytest.raises(labkit.KernelError, match="nothing has written"):
            adding[covering(32)](ones(32), torch.empty(4, device="cuda"), 32)


@pytest.mark.parametrize(
    "copy",
    [
        lambda out: out.half(),
        lambda out: out.to(torch.float64).type_as(out),
        lambda out: out.view(20, 2).T.contiguous().T.reshape(40),
        lambda out: ones(40).copy_(out),
    ],
)
def test_a_copy_of_an_output_is_judged_by_the_part_that_is_read(copy):
    for stop, expected in (32, []), (33, ["unwritten-output"]):
        with labkit.check() as trace:
            scale[(2,)](ones(40), out := torch.empty(40, device="cuda"), 40, 2, 16)
            ones(40).half().to(out).view_as(out)
            assert copy(out)[:stop].nansum() == 64
        assert kinds(trace) == expected


@triton.jit
def row_sums(x, out, n, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + row, tl.sum(tl.load(x + row * n + i, mask=i < n, other=0)))


@pytest.mark.parametrize("blocks", [(16,), (16, 32)])
def test_a_launch_that_raises_keeps_its_warnings(blocks):
    warns = pytest.warns(labkit.KernelWarning, match="contiguous")
    with labkit.check(resident=1) as trace, warns, pytest.raises(labkit.OutOfBoundsError):
        tuned(row_sums, blocks)[(5,)](ones(7, 5).T, ones(4), 7)
    assert kinds(trace) == ["not-contiguous"]


@pytest.mark.parametrize(("n", "expected"), [(10, ["not-contiguous"]), (3, []), (30, [])])
def test_a_channels_last_image_has_no_planes_to_walk(n, expected):
    with labkit.check() as trace:
        x = ones(2, 3, 2, 5).to(memory_format=torch.channels_last)
        row_sums[(60 // n,)](x, ones(60 // n), n, 32)
    assert kinds(trace) == expected


def test_a_descriptor_takes_its_last_stride_from_an_argument():
    @triton.jit
    def double(x, shape, strides):
        tiles = tl.make_tensor_descriptor(x, shape, strides, [16, 16])
        tiles.store([0, 0], tiles.load([0, 0]) * 2)

    with labkit.simulate():
        double[(1,)](x := torch.ones(12, 12), x.shape, x.stride())
        assert x.eq(2).all()
        with pytest.raises(labkit.KernelError, match="last dim must be 1 but got 12"):
            double[(1,)](x, x.shape, x.T.stride())
