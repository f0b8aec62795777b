import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError

import labkit
import labkit.language as ll
from labkit import ui
from labkit.sim import run_on
from tools.cells import edited

BINS = tl.constexpr(24)


@triton.jit
def flush(out_ptr, bins):
    b = tl.arange(0, 32)
    tl.store(out_ptr + b, bins.read(), mask=b < BINS)


@triton.jit
def from_a_load(out_ptr, index_ptr, x_ptr, n, BLOCK: tl.constexpr, COPIES: tl.constexpr = 1):
    bins = ll.shared_bins(BINS, out_ptr.dtype.element_ty, COPIES)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        bins.add(tl.load(index_ptr + i, i < n), tl.load(x_ptr + i, i < n), i < n)
    flush(out_ptr, bins)


@triton.jit
def from_a_tile(out_ptr, x_ptr, HOW: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    """Each way to make a block leaves it in another layout, most with elements held twice."""
    bins = ll.shared_bins(BINS, out_ptr.dtype.element_ty)
    m, n = tl.arange(0, M), tl.arange(0, N)
    cell = m[:, None] * N + n[None, :]
    x = tl.load(x_ptr + cell)
    if HOW == "tile":
        bins.add(cell % BINS, x)
    elif HOW == "turned":
        bins.add(cell.T % BINS, x.T)
    elif HOW == "row sums":
        bins.add(m % BINS, tl.sum(x, 1))
    elif HOW == "column sums":
        bins.add(n % BINS, tl.sum(x, 0))
    elif HOW == "kept axis":
        bins.add(m[:, None] % BINS, tl.sum(x, 1, keep_dims=True))
    elif HOW == "scalar":
        bins.add(5, tl.sum(x))
    elif HOW == "broadcast values":
        bins.add(cell % BINS, tl.sum(x, 1)[:, None])
    elif HOW == "broadcast index":
        bins.add(n[None, :] % BINS, x)
    elif HOW == "constant":
        bins.add(3, 2, x > 0)
    elif HOW == "three axes":
        bins.add(m[:, None, None] % BINS, tl.join(x, x + 1))
    else:
        product = tl.dot(x.to(tl.float16), tl.load(x_ptr + n[:, None] * N + n).to(tl.float16))
        if HOW == "dot":
            bins.add(cell % BINS, product.to(x.dtype))
        else:
            bins.add(m % BINS, tl.sum(product, 1).to(x.dtype))
    flush(out_ptr, bins)


def expected_from_a_tile(how, x, rows, columns):
    square, x = x[:columns], x[:rows]
    m, n = torch.arange(rows), torch.arange(columns)
    cell = m[:, None] * columns + n
    index, values = {
        "tile": (cell, x),
        "turned": (cell, x),
        "row sums": (m, x.sum(1)),
        "column sums": (n, x.sum(0)),
        "kept axis": (m, x.sum(1)),
        "scalar": (torch.tensor(5), x.sum()),
        "broadcast values": (cell, x.sum(1, keepdim=True)),
        "broadcast index": (n, x),
        "constant": (torch.tensor(3), 2 * (x > 0)),
        "three axes": (m[:, None], 2 * x + 1),
        "dot": (cell, x @ square),
        "dot, then sums": (m, (x @ square).sum(1)),
    }[how]
    return added(*torch.broadcast_tensors(index % 24, values))


def added(index, values):
    sums = torch.zeros(24, dtype=torch.float64)
    return sums.index_add_(0, index.cpu().flatten(), values.cpu().flatten().double()).tolist()


def launch(kernel, dtype, *args, size=24, **meta):
    out = torch.full((size,), 99, dtype=dtype, device=args[0].device)
    with run_on(out):
        kernel[(1,)](out, *args, **meta)
    return out.tolist()


@pytest.mark.parametrize(
    ("dtype", "block", "warps", "copies"),
    [
        *((torch.int32, block, warps, 1) for block in (1, 4, 64, 1024) for warps in (1, 8)),
        *((torch.float32, block, 4, copies) for block in (2, 512) for copies in (1, 4, 32)),
        (torch.int32, 256, 32, 32),
        (torch.int64, 16, 2, 2),
        (torch.float64, 256, 4, 32),
    ],
)
def test_each_loaded_value_is_added_once(device, dtype, block, warps, copies):
    n = 3 * block + 1
    index, x = torch.randint(24, (n,), device=device), torch.randint(-9, 10, (n,), device=device)
    got = launch(from_a_load, dtype, index, x.to(dtype), n, block, copies, num_warps=warps)
    assert got == added(index, x)


PLAIN = ["tile", "turned", "row sums", "column sums", "kept axis", "scalar", "broadcast values"]
PLAIN += ["broadcast index", "constant", "three axes"]
LAYOUTS = [
    *((how, *shape) for how in PLAIN for shape in [(2, 4, 4), (128, 32, 4), (8, 64, 16)]),
    *(
        (how, *shape)
        for how in ("dot", "dot, then sums")
        for shape in [(16, 16, 1), (16, 16, 8), (64, 32, 4), (64, 16, 8), (128, 64, 8)]
    ),
]


@pytest.mark.parametrize(("how", "rows", "columns", "warps"), LAYOUTS)
def test_each_value_is_added_once_whatever_the_layout(device, how, rows, columns, warps):
    x = torch.randint(-3, 5, (max(rows, columns), columns))
    dtype = torch.int32 if warps == 4 else torch.float32
    got = launch(from_a_tile, dtype, x.to(device, dtype), how, rows, columns, num_warps=warps)
    assert got == expected_from_a_tile(how, x, rows, columns)


@triton.jit
def beside_a_matmul(out_ptr, a_ptr, K):
    counts, sums = ll.shared_bins(BINS, tl.int32), ll.shared_bins(BINS, tl.float32, 8)
    second = ll.shared_bins(BINS, tl.int32)  # the same arguments, and other storage
    m, k = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros([64, 64], tl.float32)
    for start in range(0, K, 32):
        a = tl.load(a_ptr + m[:, None] * K + start + k)
        total += tl.dot(a, tl.load(a_ptr + m * K + start + k[:, None]))
        counts.add(m % BINS)
        sums.add(m % BINS, tl.sum(a.to(tl.float32), 1))
    second.add((m[:, None] + m) % BINS, total.to(tl.int32))
    flush(out_ptr, counts)
    flush(out_ptr + BINS, sums)
    flush(out_ptr + 2 * BINS, second)


def test_three_sets_beside_a_matmul_and_a_reduction(device):
    a, m = torch.randint(-2, 3, (64, 160)), torch.arange(64)
    got = launch(beside_a_matmul, torch.float32, a.to(device, torch.half), 160, size=72)
    assert got[:24] == added(m % 24, torch.full((64,), 5))
    assert got[24:48] == added(m % 24, a.sum(1))
    assert got[48:] == added((m[:, None] + m) % 24, a @ a.T)


@triton.jit
def in_branches(out_ptr, x_ptr, n):
    """The compiler merges what the two arms have in common, inline PTX included."""
    bins, i = ll.shared_bins(BINS, tl.int32), tl.arange(0, 512)
    for k in range(n):
        if tl.load(x_ptr + k) > 0:
            bins.add(i % 8, k)
            bins.add(20)
        else:
            bins.add(i // 32, k)
            bins.add(21, mask=None)
    flush(out_ptr, bins)


def test_adds_in_both_arms_of_a_branch(device):
    x = torch.tensor([1, -1, -1, 1, -1], device=device)
    assert launch(in_branches, torch.int32, x, 5) == [416] * 8 + [224] * 8 + [0] * 4 + [2, 3, 0, 0]
    # The assembler can drop the check on the count of repeats only if they do share a register.
    assert labkit.compile(in_branches, x.int(), x, 5).opcodes()["BPT"] == 1


@triton.jit
def by_bytes(out_ptr, index_ptr):
    bins, index = ll.shared_bins(256, tl.float64), tl.load(index_ptr + tl.arange(0, 2))
    bins.add(index, 0.1)
    tl.store(out_ptr + tl.arange(0, 2), bins.read(index))


def test_narrow_indices_and_wide_constants(device):
    index = torch.tensor([255, 3], dtype=torch.uint8, device=device)
    assert launch(by_bytes, torch.float64, index, size=2) == [0.1, 0.1]
    assert not labkit.compile(by_bytes, index.double(), index).spills


def test_sets_that_are_too_large_together():
    kernel = edited(beside_a_matmul, "BINS, tl.int32", "8192, tl.int32")
    with pytest.raises(labkit.KernelError, match="65 KiB of shared bins"):
        launch(kernel, torch.float32, torch.zeros(64, 32).half(), 32, size=72)


@triton.jit
def read_and_clear(out_ptr, index_ptr):
    bins = ll.shared_bins(3, tl.int32, 2)
    for trip in range(2):
        bins.add(tl.load(index_ptr + tl.arange(0, 4)), trip + 1)
        tl.store(out_ptr + 5 * trip + tl.arange(0, 4), bins.read(tl.arange(0, 4) - 1))
        tl.store(out_ptr + 5 * trip + 4, bins.read(2))
        bins.clear()


def test_reading_by_index_and_clearing(device):
    index = torch.tensor([2, 0, 2, 2], device=device)
    assert launch(read_and_clear, torch.int32, index, size=10) == [0, 1, 0, 3, 3, 0, 2, 0, 6, 6]


@pytest.mark.parametrize("bad", [-1, 24, 2**32 + 1])
def test_an_index_outside_the_bins_is_caught_in_the_simulator(bad):
    with pytest.raises(labkit.OutOfBoundsError, match=f"adds to bin {bad} .* 0 to 23") as error:
        launch(from_a_load, torch.int32, torch.tensor([1, bad]), torch.ones(2).int(), 2, 4)
    assert error.value.argument == "shared bins"
    assert "bins.add(" in error.value.site.text


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bad"), [("int32", -1), ("float32", 24), ("int32", 2**32 + 1)])
def test_an_index_outside_the_bins_stops_the_kernel_on_a_gpu(dtype, bad, in_child):
    result = in_child(
        f"""
        import runpy, torch
        tests, index = runpy.run_path({__file__!r}), torch.tensor([1, 1, {bad}], device="cuda")
        ones = torch.ones(3, dtype=torch.{dtype}, device="cuda")
        for n in (2, 3):
            print(tests["launch"](tests["from_a_load"], ones.dtype, index, ones, n, 8)[1] == 2)
        """
    )
    assert result.stdout.split() == ["True"] and "CUDA error" in result.stderr


def test_shared_atomics_are_traced_apart_from_global_ones():
    with labkit.simulate() as trace:
        launch(from_a_load, torch.int32, torch.zeros(8).int(), torch.ones(8).int(), 8, 8, 4)
    (run,) = trace.launches
    assert run.counts().atomics == 0 and not run.select("shared bins", "store")
    assert (run.counts("shared bins").atomics, run.counts("shared bins").busiest_address) == (8, 2)


MAKE = "ll.shared_bins(BINS, out_ptr.dtype.element_ty, COPIES)"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (MAKE, "ll.shared_bins(8193, tl.int32)", "32,772 bytes .* budget is 32,768"),
        (MAKE, "ll.shared_bins(512, tl.float32, 32)", "65,536 bytes"),
        (MAKE, "ll.shared_bins(8, tl.float16)", "dtype=fp16 must be tl.int32, tl.float32"),
        (MAKE, "ll.shared_bins(8, tl.int32, 3)", "copies=3 must be"),
        (MAKE, "ll.shared_bins(0, tl.int32)", "at least 1"),
        ("tl.load(x_ptr + i, i < n)", "0.5", "would drop the fractions"),
        ("tl.load(index_ptr + i, i < n)", "i / 2", "must be an integer, not fp32"),
        ("), i < n)", "), i)", "mask of shared bins"),
    ],
)
def test_refusals_when_compiled_and_when_simulated(old, new, words):
    kernel, x = edited(from_a_load, old, new), torch.zeros(24, dtype=torch.int32)
    with pytest.raises(CompilationError) as error:
        labkit.compile(kernel, x, x, x, 24, 32)
    with pytest.raises(labkit.KernelError, match=words):
        launch(kernel, torch.int32, x, x, 24, 32)
    with pytest.raises(ValueError, match=words):
        raise ValueError(ui.text.describe(error.value))


def test_a_cluster_of_blocks_is_refused():
    x = torch.zeros(24, dtype=torch.int32)
    with pytest.raises(CompilationError) as error:
        labkit.compile(from_a_load, x, x, x, 24, 512, num_ctas=2)
    assert "num_ctas=1" in ui.text.describe(error.value)


def test_compiles_to_one_shared_atomic_for_each_lane_of_a_thread(arch):
    x = torch.zeros(24, dtype=torch.int32)
    compiled = labkit.compile(from_a_load, x, x, x, 4096, 512, 32, arch=arch)
    assert compiled.ptx.count("red.relaxed.cta.shared.add") == 4
    assert compiled.opcodes()["ATOMS"] >= 4 and compiled.load_width == 16
    assert compiled.shared >= 24 * 32 * 4
    beside = labkit.compile(beside_a_matmul, x, x.half(), 160, arch=arch)
    assert beside.ptx.count(".align 1024 .b8 labkit_bins[1024]") == 3
