"""Launches too large to run whole, and the unknown values that they leave."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import labkit
import labkit.language as ll
from labkit import sim
from labkit.sim.internals.ir.writes import only_read

pytestmark = pytest.mark.filterwarnings("ignore::labkit.KernelWarning")


def sampled(program, **options):
    """With low limits, small tensors stand for large ones."""
    return sim.run(program, **{"samples": True, "max_lanes": 20_000} | options)


def kinds(trace):
    return list(dict.fromkeys(finding.kind for finding in trace.all_findings))


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i, mask=i < n, other=0), mask=i < n)


def doubled(x, n=None):
    out = torch.empty_like(x)
    double[(triton.cdiv(x.numel(), 64),)](x, out, n or x.numel(), 64)
    return out


def unknown(n=16, **options):
    return doubled(ones(50_000, **options))[:n]


def test_a_large_launch_is_sampled_and_says_how_many_programs_ran():
    with pytest.warns(labkit.KernelWarning, match="19 of its 782 programs ran"):  # noqa: SIM117
        with labkit.check(max_lanes=20_000) as trace:
            doubled(ones(50_000))
    (found,) = trace.warnings
    assert (found.kind, found.severity) == ("sampled", "unchecked")
    assert {0, 1, 780, 781} < set(found.programs) and len(found.programs) == 19


def test_without_sampling_a_large_launch_is_refused_before_it_runs():
    trace = sampled(lambda: doubled(ones(50_000)), samples=False)
    assert kinds(trace) == ["too-large"] and not trace.launches[0].accesses


@triton.jit
def tiles(x, M, N, BUG: tl.constexpr):
    row = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
    column = tl.program_id(1) * (0 if BUG == "axis" else 8) + tl.arange(0, 8)
    inside = ((row < M) | (BUG == "rows")) & ((column < N) | (BUG == "columns"))
    at = x + row * (N + 5) + column
    tl.store(at, tl.load(at, mask=inside) + 1, mask=inside)


@pytest.mark.parametrize(
    ("bug", "kind"),
    [(None, "sampled"), ("rows", "out-of-bounds"), ("columns", "out-of-bounds"), ("axis", "race")],
)
def test_the_sample_finds_what_goes_wrong_at_any_edge(bug, kind):
    trace = sampled(lambda: tiles[(38, 26)](ones(300, 206)[:, :201], 300, 201, bug))
    assert kinds(trace)[0] == kind


def test_an_offset_past_32_bits_is_found_on_the_real_tensor():
    def program():
        x = torch.empty(2**31 + 4096, dtype=torch.int8, device="cuda")  # its pages stay untouched
        double[(triton.cdiv(x.numel(), 1024),)](x, x, x.numel(), 1024)

    trace = sampled(program)
    assert kinds(trace)[-1] == "out-of-bounds" and "to(tl.int64)" in str(trace.exception)


@triton.jit
def long_loops(x, n, SHAPE: tl.constexpr):
    k = 0
    if SHAPE == "while":
        while k < n:
            k += tl.num_programs(0)
    elif SHAPE == "doubling":
        while k < n:
            k += k + 1
    elif SHAPE == "causal":
        for _ in range(n * tl.program_id(0)):
            k += 1
    else:
        for i in range(n):
            for _ in range(i):
                k += 1
    tl.store(x + tl.program_id(0), k)


@pytest.mark.parametrize(("shape", "n"), [("while", 10**8), ("causal", 10**8), ("triangle", 10**4)])
def test_programs_with_long_loops_are_cut_short(shape, n):
    assert kinds(sampled(lambda: long_loops[(3,)](ones(3), n, shape))) == ["sampled"]
    assert kinds(sampled(lambda: long_loops[(3,)](ones(3), 10**8, "doubling"))) == []


@triton.jit
def chain(flags, x):
    me, i = tl.program_id(0), tl.arange(0, 64)
    if me > 0:
        ll.wait(flags + me - 1, 1)
    tl.store(x + (me + 1) * 64 + i, tl.load(x + me * 64 + i) + 1)
    ll.signal(flags + me, 1)


def test_waiting_for_a_program_that_was_not_run_is_no_deadlock():
    def program():
        (x := torch.empty(1001, 64, device="cuda"))[0] = 0
        chain[(1000,)](ones(1000, dtype=torch.int32) * 0, x)

    assert kinds(sampled(program)) == ["sampled"]


@triton.jit
def uses(values, out, HOW: tl.constexpr):
    i = tl.arange(0, 16)
    v = tl.load(values + i)
    if HOW == "address":
        tl.store(out + i, tl.load(out + v.to(tl.int32) * 1000 - 7))
    elif HOW == "through memory":
        tl.store(out + i, v)
        tl.debug_barrier()
        tl.store(out + tl.load(out).to(tl.int32) + 99, 0.0)
    elif HOW == "atomic":
        tl.store(out + tl.atomic_add(values, 1).to(tl.int32) + 99, 0.0)
    elif HOW == "loop":
        while tl.sum(v) != 32:
            v += 0
        tl.store(out + i, v)
    else:
        assert tl.sum(v) == 32
        tl.store(out + i, 1 / (v - v) + tl.log(-v))


@pytest.mark.parametrize("how", ["address", "through memory", "atomic", "loop", "arithmetic"])
def test_unknown_values_raise_no_alarm_in_a_later_launch(how):
    def program():
        uses[(1,)]((unknown() + 0).clone(), out := ones(16), how)
        return repr(out)

    trace = sampled(program)
    assert kinds(trace) == ["sampled"] and trace.result == "<unknown, of shape (16,)>"


def test_bugs_are_still_found_in_a_launch_on_unknown_values():
    assert kinds(sampled(lambda: doubled(unknown(10), 11))) == ["sampled", "out-of-bounds"]
    racing = sampled(lambda: tiles[(1, 2)](unknown(104), 8, 8, "axis"))
    assert "race" in kinds(racing)


def test_assertions_on_unknown_values_are_passed_and_named():
    def program():
        y = unknown()
        assert torch.allclose(y, ones(16) * 2)
        assert not y.isnan().any()
        assert (y.cpu() - 2).abs().max() < 1e-6
        assert (y - 2).abs().max().item() <= 1e-6
        assert (y == 2).all().item()
        torch.testing.assert_close(y, ones(16) * 2)
        return f"{y.sum():.3f}"

    trace = sampled(program)
    assert trace.result == "<unknown>"
    assert [each.kind for each in trace.warnings] == ["sampled", *["assertion-skipped"] * 6]


def test_an_assertion_that_cannot_be_passed_stops_the_program_and_does_not_fail():
    def program():
        assert bool(unknown().isnan().any()) is False

    assert kinds(sampled(program)) == ["sampled", "value-needed"]


@pytest.mark.parametrize(
    "need",
    [
        lambda y: y.sum().item(),
        lambda y: y.cpu().numpy(),
        lambda y: y.tolist(),
        lambda y: y[y > 0],
        lambda y: y.to_sparse(),
        lambda y: 1 if torch.allclose(y, y) else 0,
        lambda y: int(ones(16).add_(y)[0]),
    ],
)
def test_the_program_stops_where_it_needs_an_unknown_value(need):
    trace = sampled(lambda: need(unknown()))
    assert kinds(trace) == ["sampled", "value-needed"]
    assert "double was only sampled" in str(trace.exception) and "lambda y" in str(trace.exception)


def test_inputs_stay_known_and_a_result_is_known_again_once_overwritten():
    def program():
        y = doubled(x := ones(50_000))
        return x.sum().item(), torch.zeros_like(y).sum().item(), y.fill_(3).sum().item()

    assert sampled(program).result == (50_000, 0, 150_000)


@pytest.mark.parametrize(("source", "n", "result"), [(0, 64, 128), (0, 63, None), (1, 64, None)])
def test_a_result_is_known_again_once_a_whole_launch_has_filled_it(source, n, result):
    def program():
        out = unknown(64).clone()
        double[(1,)]([ones(64), out][source], out, n, 64)
        return out.sum().item()

    assert sampled(program).result == result


def test_a_backward_pass_goes_on_through_unknown_values():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: doubled(x))
        backward = staticmethod(lambda _, gradient: doubled(gradient.contiguous(), 50_001))

    trace = sampled(lambda: Double.apply(ones(50_000, requires_grad=True)).sin().sum().backward())
    assert kinds(trace) == ["sampled", "out-of-bounds"]


def test_every_autotune_configuration_is_sampled():
    configs = [triton.Config({"BLOCK": block}) for block in (64, 128)]
    kernel = triton.autotune(configs, key=["n"])(double)
    grid = lambda meta: (triton.cdiv(50_000, meta["BLOCK"]),)  # noqa: E731
    trace = sampled(lambda: kernel[grid](x := ones(50_000), x, 50_000))
    assert kinds(trace) == ["sampled"]
    assert {launch.arguments["BLOCK"] for launch in trace.launches} == {64, 128}


def test_a_configurations_hook_may_set_a_descriptors_block():
    def set_block(arguments):
        arguments["rows"].block_shape = [1, arguments["BLOCK"]]

    @triton.autotune([triton.Config({"BLOCK": n}, pre_hook=set_block) for n in (32, 64)], key=[])
    @triton.jit
    def clear(rows, BLOCK: tl.constexpr):
        rows.store([tl.program_id(0), 0], tl.zeros([1, BLOCK], tl.float32))

    trace = sampled(lambda: clear[(900,)](TensorDescriptor.from_tensor(ones(900, 32), [1, 1])))
    assert kinds(trace) == ["sampled"] and trace.exception is None


def test_a_long_benchmark_is_sampled_and_still_shows_an_overrun():
    def program():
        for size in (2000, 3000, 4000):
            triton.testing.do_bench(lambda size=size: doubled(ones(size)))
        assert doubled(ones(4000)).sum().item() == 8000
        triton.testing.do_bench(lambda: doubled(ones(5000), 5001))

    trace = sampled(program)
    assert [len(each.routes) for each in trace.launches[:4]] == [32, 2, 2, 63]
    assert kinds(trace) == ["untimed", "sampled", "out-of-bounds"]


def test_a_sweep_is_a_benchmark_outside_its_timers_too(monkeypatch):
    def sweep(self, *_, **__):  # Triton's own needs pandas, for its table
        return [self.fn(ones(size)) for size in (2000, 3000)]

    monkeypatch.setattr(triton.testing.Mark, "_run", sweep)
    benchmark = triton.testing.Benchmark(["n"], [], "by", [], [], "plot", {})
    trace = sampled(lambda: triton.testing.perf_report(benchmark)(doubled).run())
    assert [len(each.routes) for each in trace.launches] == [32, 2]


def test_labkits_own_operations_are_sampled_too():
    assert kinds(sampled(lambda: labkit.transpose(ones(300, 300)))) == ["sampled"]


def test_labkits_own_operations_pass_unknown_values_on():
    def program():
        y = unknown(64).view(8, 8)
        return [repr(labkit.transpose(each)) for each in (y, y.cpu())]

    trace = sampled(program, allows_cpu=False)
    assert kinds(trace) == ["sampled"] and all("unknown" in each for each in trace.result)


def test_a_copy_into_the_transposed_shape_may_walk_both_tensors_flat():
    def program(out):
        double[(1,)](ones(4, 16), out().T, 64, 64)

    assert kinds(sim.run(lambda: program(lambda: ones(4, 16)))) == []
    assert kinds(sim.run(lambda: program(lambda: ones(16, 4)))) == ["not-contiguous"]


@triton.jit
def seldom_writes(x, table, out, rare, counter, n):
    cursor = out
    for i in range(n):
        tl.store(cursor + tl.load(table + i), tl.load(x + i))
        cursor += 1
    while tl.load(x) > 0:
        tl.atomic_add(counter, 1)
    if tl.program_id(0) == 12345:
        tl.store(rare, tl.load(rare) + 1)


def test_what_any_program_could_write_is_read_from_the_compiled_kernel():
    x, whole = torch.ones(4), torch.ones(4, dtype=torch.int32)
    code = labkit.compile(seldom_writes, x, whole, x, x, whole, 4).kernel.asm["ttir"]
    assert only_read(code, seldom_writes.arg_names[:-1]) == {"x", "table"}


def test_an_allocation_too_large_to_watch_is_named_as_not_checked():
    def program(fill):
        x = torch.empty(2**28 + 64, dtype=torch.int8, device="cuda")
        double[(1,)](x.zero_() if fill else x, ones(64), 64, 64)

    assert kinds(sampled(lambda: program(False))) == ["unwatched"]
    assert kinds(sampled(lambda: program(True))) == []
