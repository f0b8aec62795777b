import threading
import tracemalloc
import warnings

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import labkit
from labkit.sim.internals.interpreter.builder import Builder


@triton.jit
def fill(y_ptr, n, BLOCK: tl.constexpr, VALUE: tl.constexpr = 1):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, VALUE, mask=i < n)


def state_of_triton():
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.extra.libdevice, triton.JITFunction]
    return [dict(vars(owner)) for owner in owners] + [set(fill.fn.__globals__)]


def test_the_trace_records_each_access():
    with labkit.simulate(resident=1) as trace:
        fill[(2,)](torch.zeros(2, 5), 10, BLOCK=8)
    (launch,) = trace.launches
    first, second = launch.accesses
    assert (first.program, first.kind, first.argument, first.masked) == (0, "store", "y_ptr", 0)
    assert (second.offsets.tolist(), second.masked) == ([8, 9], 6)
    assert second.indices.tolist() == [[1, 1], [3, 4]]
    assert (launch.counts().bytes_stored, launch.counts().sectors_stored) == (40, 2)
    with pytest.raises(ValueError, match="y_ptr"):
        launch.counts("x_ptr")


def test_sectors_and_atomic_conflicts():
    @triton.jit
    def kernel(x_ptr, bins_ptr):
        i = tl.arange(0, 8)
        tl.load(x_ptr + i * 8)
        tl.atomic_add(bins_ptr + i % 3, 1)

    with labkit.simulate() as trace:
        kernel[(2,)](torch.zeros(64), torch.zeros(3))
    counts = trace.launches[0].counts()
    assert (counts.bytes_loaded, counts.sectors_loaded) == (64, 16)
    assert (counts.atomics, counts.atomic_conflicts, counts.busiest_address) == (16, 13, 6)


def test_autotune_takes_one_configuration_and_runs_once():
    def prune(configs, arguments, **_):
        return [config for config in configs if config.kwargs["BLOCK"] >= arguments["n"]]

    configs = [triton.Config({"BLOCK": block}, num_warps=2) for block in (2, 8, 16)]

    @triton.autotune(configs, key=["n"], prune_configs_by={"early_config_prune": prune})
    @triton.heuristics({"VALUE": lambda arguments: arguments["BLOCK"] + 1})
    @triton.jit
    def add(y_ptr, n, BLOCK: tl.constexpr, VALUE: tl.constexpr):
        i = tl.arange(0, BLOCK)
        tl.atomic_add(y_ptr + i, VALUE, mask=i < n)

    y = torch.zeros(5)
    with labkit.simulate() as trace:
        add[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](y, 5)
    assert y.tolist() == [9] * 5
    assert not add.cache, "a later launch on a GPU must still tune"
    assert labkit.compile(add, y, 5).ptx == trace.launches[0].compile().ptx


def test_a_three_dimensional_grid():
    @triton.jit
    def ids(y_ptr):
        x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
        tl.store(
            y_ptr + (z * tl.num_programs(1) + y) * tl.num_programs(0) + x, x + 10 * y + 100 * z
        )

    y = torch.zeros(2, 3, 4)
    with labkit.simulate():
        ids[(4, 3, 2)](y)
    assert y[1, 2].tolist() == [120, 121, 122, 123]
    with pytest.raises(labkit.OutOfBoundsError, match=r"program \(3, 2, 1\)"), labkit.simulate():
        ids[(4, 3, 2)](y.flatten()[:-1])


def test_a_masked_lane_with_no_other_is_undefined():
    @triton.jit
    def kernel(x_ptr):
        i = tl.arange(0, 2)
        tl.store(x_ptr + i, tl.load(x_ptr + i, mask=i < 1) + tl.load(x_ptr, mask=False, other=0))

    floats, ints = torch.ones(2), torch.ones(2, dtype=torch.int8)
    with pytest.warns(labkit.KernelWarning, match="other="), labkit.simulate(undefined=1e30):
        kernel[(1,)](floats)
        kernel[(1,)](ints)
    assert (floats.tolist(), ints.tolist()) == ([1, pytest.approx(1e30)], [1, 127])


def test_descriptors():
    @triton.jit
    def double(source, y_ptr):
        target = tl.make_tensor_descriptor(y_ptr, [3, 8], [8, 1], [4, 8])
        target.store([0, 0], 2 * source.load([0, 0]))

    x, y = torch.randn(3, 8), torch.zeros(3, 8)
    with labkit.simulate():
        double[(1,)](TensorDescriptor.from_tensor(x, [4, 8]), y)
    assert torch.equal(y, 2 * x)


def test_tritons_own_block_pointers():
    @triton.jit
    def rows(y_ptr, CHECK: tl.constexpr):
        block = tl.make_block_ptr(y_ptr, (6,), (1,), (0,), (4,), (0,))
        tl.store(tl.advance(block, (4,)), tl.full([4], 1, tl.float32), boundary_check=CHECK)

    y = torch.zeros(6)
    with warnings.catch_warnings(action="ignore"):
        try:
            labkit.compile(rows, y, (0,))
        except triton.CompilationError:
            pytest.skip("this Triton has no block pointers")
        with labkit.simulate():
            rows[(1,)](y, (0,))
        assert y.tolist() == [0, 0, 0, 0, 1, 1]
        with pytest.raises(labkit.OutOfBoundsError), labkit.simulate():
            rows[(1,)](y, ())


@triton.jit
def broken(y_ptr, HOW: tl.constexpr):
    i = tl.arange(0, 4)
    y = tl.load(y_ptr + i)
    if HOW == "asm":
        tl.inline_asm_elementwise("activemask.b32 $0;", "=r,r", [i], tl.int32, True, 1)
    if HOW == "descriptor":
        tl.make_tensor_descriptor(y_ptr, [4], [1], [4]).atomic_add([0], y.to(tl.float32))
    if HOW == "bessel":
        tl.extra.libdevice.j0(y)
    if HOW == "arange":
        tl.arange(0, 3)
    if HOW == "condition":  # noqa: SIM102
        if i > 0:
            pass
    if HOW == "index":
        y = y[1]
    if HOW == "pointer":
        y_ptr[i] = y
    if HOW == "one pointer":
        tl.atomic_add(y_ptr, y)
    if HOW == "assert":
        tl.device_assert(i < 3, "too far")


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("asm", "`activemask.b32`, which the simulator cannot run"),
        ("descriptor", "atomic_add, which the simulator cannot run"),
        ("bessel", "libdevice's j0, which the simulator cannot run"),
        ("arange", r"power of 2\n.*\n +tl\.arange\(0, 3\)"),
        ("condition", "not a block of 4"),
        ("index", "a block cannot be indexed"),
        ("pointer", "a pointer cannot be indexed"),
        ("one pointer", "4 values need as many pointers|cannot be block type"),
        ("assert", "fails an assertion: too far"),
    ],
)
def test_an_error_says_what_and_where_and_leaves_triton_as_it_was(how, words, monkeypatch):
    monkeypatch.delattr(Builder, "create_descriptor_reduce")  # as if a newer Triton had added it
    before = state_of_triton()
    with pytest.raises(labkit.KernelError, match=words), labkit.simulate():
        broken[(3,)](torch.zeros(4), how)
    assert state_of_triton() == before
    assert "st.global" in labkit.compile(fill, torch.zeros(4), 4, BLOCK=4).ptx


def test_a_keyboard_interrupt_leaves_triton_as_it_was():
    @triton.constexpr_function
    def interrupt():
        raise KeyboardInterrupt

    @triton.jit
    def kernel(y_ptr):
        if tl.atomic_add(y_ptr, 1) == 5:
            interrupt()
        tl.atomic_add(y_ptr, 0)

    before = state_of_triton()
    with pytest.raises(KeyboardInterrupt), labkit.simulate():
        kernel[(20,)](torch.zeros(1))
    assert state_of_triton() == before
    y = torch.zeros(4)
    with labkit.simulate():
        fill[(1,)](y, 4, BLOCK=4)
    assert y.tolist() == [1] * 4


def test_threads_keep_their_own_simulations():
    results = {}

    def work(value):
        y = torch.zeros(64)
        with labkit.simulate() as trace:
            for _ in range(5):
                fill[(16,)](y, 64, BLOCK=4, VALUE=value)
        results[value] = (len(trace.launches), y.unique().tolist())

    before = state_of_triton()
    threads = [threading.Thread(target=work, args=(value,)) for value in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert results == {value: (5, [value]) for value in (1, 2, 3)}
    assert state_of_triton() == before


def test_cost_does_not_depend_on_the_size_of_a_tensor():
    @triton.jit
    def far_apart(y_ptr):
        tl.store(y_ptr + tl.arange(0, 2).to(tl.int64) * 2**31 + tl.program_id(0), 1)

    y = torch.empty(2**31 + 8, dtype=torch.int8).as_strided((2, 8), (2**31, 1))
    with labkit.simulate():
        far_apart[(8,)](y)
        tracemalloc.start()
        far_apart[(8,)](y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**20
    assert y.tolist() == [[1] * 8] * 2


@pytest.mark.parametrize(
    ("launch", "error", "words"),
    [
        (lambda y: fill[4](y, 4, BLOCK=4), TypeError, "must be a tuple"),
        (lambda y: fill[(1.0,)](y, 4, BLOCK=4), TypeError, "triton.cdiv"),
        (lambda y: fill[(1, 65536)](y, 4, BLOCK=4), labkit.KernelError, "grid axis 1"),
        (lambda y: fill[(1,)](y, 4), TypeError, "missing a required argument: 'BLOCK'"),
        (lambda y: fill[(1,)](y, 4, BLOCK=4, warps=1), TypeError, "no argument .* 'warps'"),
        (lambda y: fill[(1,)](y, 4, BLOCK=4, num_warps=3), ValueError, "num_warps=3"),
        (lambda y: fill[(1,)](y.numpy(), 4, BLOCK=4), TypeError, "y_ptr is a ndarray"),
        (lambda y: fill[(1,)](y.to("meta"), 4, BLOCK=4), ValueError, "y_ptr is on meta"),
        (lambda y: labkit.simulate(resident=0), ValueError, "resident=0"),
        (lambda y: labkit.simulate(seed="a"), TypeError, "seed='a'"),
        (lambda y: labkit.simulate(tensors=[1]), TypeError, r"tensors\[0\] is int"),
    ],
)
def test_bad_launches(launch, error, words):
    with pytest.raises(error, match=words), labkit.simulate():
        launch(torch.zeros(4))
