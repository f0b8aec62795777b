"""Inline PTX. The tests that take `device` hold the simulator and a GPU to one answer."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit import sim
from labkit.lessons.atomics import inline
from labkit.sim import run_on
from labkit.sim.internals.ir import reader
from tools.cells import edited


@triton.jit
def apply(
    x_ptr, out_ptr, TEXT: tl.constexpr, LETTERS: tl.constexpr, N: tl.constexpr, PACK: tl.constexpr
):
    i = tl.arange(0, N)
    x = tl.load(x_ptr + i)
    y = tl.inline_asm_elementwise(TEXT, LETTERS, [x], out_ptr.dtype.element_ty, False, PACK)
    tl.store(out_ptr + i, y)


def applied(text, x, letters="=r,r", pack=1, dtype=None, **options):
    out = torch.zeros_like(x, dtype=dtype)
    with run_on(x):
        apply[(1,)](x, out, text, letters, len(x), pack, **options)
    return out


def ints(n, device="cpu"):
    return torch.arange(n, dtype=torch.int32, device=device)


def kinds(function, **options):
    trace = sim.run(function, **{"fake_gpu": False} | options)
    assert trace.exception is None or trace.errors, trace.exception
    return [finding.kind for finding in trace.all_findings]


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(reader, "lower", lambda *_: pytest.fail("it asked the compiler"))


STEPS_TO_ONE = """{
    .reg .b32 n, half<2>;  // a comment; with a semicolon
    .reg .pred odd, done;
    mov.b32 n, $1; mov.b32 $0, 0;
AGAIN:
    setp.le.s32 done|odd, n, 1;
    @done bra END;
    { .reg .b32 n; and.b32 n, 1, 1; add.s32 $0, $0, n; }  /* another n */
    and.b32 half0, n, 0x1U;
    setp.ne.b32 odd, half0, 0;
    @odd mad.lo.s32 n, n, 3, 1;
    @!odd shr.s32 n, n, 1;
    bra.uni AGAIN;
END: }"""


def test_each_element_takes_its_own_way_through_a_loop(device, no_compiler):
    steps = applied(STEPS_TO_ONE, ints(8, device) + 1)
    assert steps.tolist() == [0, 1, 7, 2, 5, 8, 16, 3]


def twice(x):
    return x.repeat_interleave(2).view(torch.int64)


@pytest.mark.parametrize(
    ("text", "letters", "pack", "dtype", "to", "right"),
    [
        ("add.rn.f16x2 $0, $1, $1;", "=r,r", 2, torch.half, torch.half, lambda x: 2 * x),
        ("fma.rn.f16 $0, $1, $1, $1;", "=h,h", 1, torch.half, torch.half, lambda x: x * x + x),
        ("xor.b32 $0, $1, 0x01010101;", "=r,r", 4, torch.int8, torch.int8, lambda x: x ^ 1),
        ("mul.f32 $0, $1, 0f3F000000;", "=f, f", 1, torch.float, torch.float, lambda x: x / 2),
        ("add.f64 $0, $1, -2.0;", "=d,d,~{memory}", 1, torch.double, torch.double, lambda x: x - 2),
        ("add.s32 $0, $0, 010;", "=r,0", 1, torch.int32, torch.int32, lambda x: x + 8),
        ("setp.gt.s32 $0, $1, -3;", "=b,r", 1, torch.int32, torch.bool, lambda x: x > -3),
        ("mov.b32 $0, $1;", "=r,r", 1, torch.int16, torch.int32, lambda x: x.int() & 0xFFFF),
        ("mov.b32 $0, $1;", "=r,r", 1, torch.bool, torch.int32, lambda x: -x.int()),
        ("mov.b64 $0, {$1, $1};", "=l,r", 1, torch.int32, torch.int64, twice),
        (
            "{ .reg .b8 b<4>; mov.b32 {b0, b1, b2, b3}, $4; cvt.rn.f32.s8 $0, b0; "
            "cvt.rn.f32.s8 $1, b1; cvt.rn.f32.s8 $2, b2; cvt.rn.f32.s8 $3, b3; }",
            "=f,=f,=f,=f,r", 4, torch.int8, torch.float, lambda x: x.float(),
        ),
    ],
)  # fmt: skip
@pytest.mark.parametrize("count", [4, 1024])
def test_constraints_and_packs(device, no_compiler, text, letters, pack, dtype, to, right, count):
    x = (ints(count, device) % 31 - 15).to(dtype)
    assert torch.equal(applied(text, x, letters, pack, to), right(x))


@triton.jit
def quotient_and_remainder(x_ptr, out_ptr, by):
    i = tl.arange(0, 4)
    TEXT: tl.constexpr = (
        "div.s32 $0, $2, $3; { .reg .b32 r; rem.s32 r, $2, $3; cvt.s64.s32 $1, r; }"
    )
    q, r = tl.inline_asm_elementwise(
        TEXT, "=&r,=l,r,r", [tl.load(x_ptr + i), by], (tl.int32, tl.int64), True, 1
    )
    tl.store(out_ptr + i, 10 * q + r)


def test_several_results_and_a_scalar_input(device):
    x = 4 * ints(4, device) - 7
    with run_on(x):
        quotient_and_remainder[(1,)](x, x, 3)
    assert x.tolist() == [-21, -10, 1, 12]


def test_the_threads_are_the_compilers(device):
    x = ints(1024, device)
    assert torch.equal(applied("mov.b32 $0, %tid.x;", x), x // 4 % 128)
    assert torch.equal(applied("mov.b32 $0, %laneid;", x[:64], num_warps=2), x[:64] % 32)
    assert applied("add.s32 $0, $1, 1; mov.b32 $0, %ntid.x;", x, num_warps=8).unique() == 256


@triton.jit
def on_memory(x_ptr, out_ptr, TEXT: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr):
    """$1 and $2 point into the two tensors, and $3 is the element's number. N=0 is a scalar."""
    i = tl.arange(0, N) if N else tl.program_id(0) * 0
    inputs = [x_ptr + STEP * i, out_ptr + STEP * i, i]
    tl.inline_asm_elementwise(TEXT, "=r,l,l,r", inputs, tl.int32, False, 1)


def run(text, x, out, n, step=1, programs=1, **options):
    with run_on(x):
        on_memory[(programs,)](
            x, out, f"{{ .reg .b32 a, b, c, d; .reg .pred p; {text} }}", n, step, **options
        )
    return out


@pytest.mark.parametrize(("n", "times"), [(0, 128), (8, 16), (128, 1), (512, 1)])
def test_an_atomic_is_made_by_every_thread_that_holds_the_element(device, n, times):
    out = run("red.global.add.s32 [$2], 1;", ints(1, device), ints(n or 1, device) * 0, n)
    assert out.unique().tolist() == [times]


@pytest.mark.parametrize(
    ("text", "dtype", "after"),
    [
        ("atom.global.inc.u32 a, [$2], 9;", torch.int32, [(5 + 128) % 10, 5]),
        ("atom.global.dec.u32 a, [$2], 9;", torch.int32, [(5 - 128) % 10, 5]),
        ("neg.s32 b, $3; atom.min.s32 a, [$2], b;", torch.int32, [-127, 5]),
        ("neg.s32 b, $3; atom.max.u32 a, [$2 + 4], b;", torch.int32, [5, -1]),
        ("add.s32 b, $3, 9; atom.acq_rel.sys.cas.b32 a, [$2], 4, b;", torch.int32, [5, 5]),
        ("atom.exch.b32 a, [$2], 7; red.or.b32 [$2+4], $3;", torch.int32, [7, 127]),
        ("red.global.add.f32 [$2], 0.25;", torch.float, [37, 5]),
        ("mov.b32 a, 0x40003C00; red.global.add.noftz.f16x2 [$2], a;", torch.half, [133, 261]),
    ],
)
def test_atomics(device, text, dtype, after):
    out = torch.full((2,), 5, dtype=dtype, device=device)
    assert run(text, out, out, 128, step=0).tolist() == after


COPY = "ld.global.nc.L1::no_allocate.v4.b32 {a,b,c,d}, [$1]; st.v4.b32 [$2], {d,c,b,a};"


def test_vectors(device, no_compiler):
    x = ints(512, device)
    assert torch.equal(run(COPY, x, 0 * x, 128, 4), x.view(-1, 4).flip(1).ravel())


def test_the_profile_counts_its_requests():
    with labkit.simulate() as trace:
        run(COPY, ints(512), ints(512), 128, 4)
    lines = [
        (x.kind, x.requests, x.sectors, x.vector_bytes) for x in trace.launches[0].profile().lines
    ]
    assert lines == [("load", 4, 64, 16), ("store", 4, 64, 16)]
    assert trace.launches[0].counts().bytes_loaded == 2048


@pytest.mark.parametrize(
    ("text", "programs", "found"),
    [
        ("ld.global.b32 a, [$1+4];", 1, "out-of-bounds"),
        ("ld.global.b32 a, [$1-4];", 1, "out-of-bounds"),
        ("setp.lt.s32 p, $3, 127; @p ld.global.b32 a, [$1+4];", 1, None),
        ("setp.lt.s32 p, $3, 127; @p ld.global.b32 a, [$1+2];", 1, "misaligned"),
        ("setp.lt.s32 p, $3, 9; @p ld.global.v2.b32 {a, b}, [$1];", 1, "misaligned"),
        ("mov.b32 a, %ctaid.x; st.global.b32 [$2], a;", 2, "race"),
        ("st.b32 [$2], 1; setp.lt.s32 p, $3, 64; @p ld.b32 a, [$2+256];", 1, "race"),
        ("st.b32 [$2], 1; bar.sync 0; setp.lt.s32 p, $3, 64; @p ld.b32 a, [$2+256];", 1, None),
        ("st.b32 [$2], 1; ld.b32 a, [$2];", 1, None),
        ("setp.eq.s32 p, $3, 99; @p trap;", 1, "assertion"),
        ("L: bra L;", 1, "endless-loop"),
    ],
)
def test_its_accesses_are_checked(text, programs, found):
    assert kinds(lambda: run(text, ints(128), ints(128), 128, 1, programs)) == [found] * bool(found)


@triton.jit
def add_in_place(x_ptr, TEXT: tl.constexpr):
    """Triton copies this call for a second layout, though it is not pure, and uses one result."""
    i = tl.arange(0, 256)
    x = tl.load(x_ptr + i)
    tl.store(
        x_ptr + i, x + tl.inline_asm_elementwise(TEXT, "=r,l", [x_ptr + i], tl.int32, False, 1)
    )


def test_a_copy_of_a_load_that_nothing_uses_is_no_race():
    x = ints(256)
    assert kinds(lambda: add_in_place[(1,)](x, "ld.global.b32 { $0 }, [ $1 + 0 ];")) == []
    assert torch.equal(x, 2 * ints(256))


def test_an_atomic_that_the_compiler_copies_is_never_clean():
    arguments = ints(256), "atom.global.add.s32 $0, [$1], 1;"
    copied = labkit.compile(add_in_place, *arguments).ptx.count("atom.") > 2
    assert ("threads-unknown" in kinds(lambda: add_in_place[(1,)](*arguments))) == copied


def turn(stride=1, barrier="bar.sync 0;", size=512):
    """Reverses 128 values through shared memory."""
    return f""".shared .align 4 .b8 tile[{size * stride}]; mov.b32 b, tile; ld.b32 a, [$1];
        mad.lo.s32 c, $3, {4 * stride}, b; st.shared.b32 [c], a; {barrier}
        mad.lo.s32 c, $3, {-4 * stride}, b; ld.shared.b32 a, [c+{508 * stride}]; st.b32 [$2], a;"""


def test_shared_memory(device):
    x = ints(128, device)
    assert torch.equal(run(turn(), x, 0 * x, 128), x.flip(0))


def test_mistakes_in_shared_memory():
    with pytest.raises(labkit.RaceError, match=r"warp \d and warp \d .* race on shared tile"):
        run(turn(barrier=""), ints(128), ints(128), 128)
    with pytest.raises(labkit.OutOfBoundsError, match="byte 500 of its shared tile, which has 500"):
        run(turn(size=500), ints(128), ints(128), 128)
    with pytest.warns(labkit.KernelWarning, match="byte 508 of shared tile, which nothing has"):
        run(turn(), ints(128), ints(128), 64, num_warps=2)


@pytest.mark.parametrize(("stride", "conflicts"), [(1, 0), (2, 4), (32, 124), (33, 0)])
def test_bank_conflicts(stride, conflicts):
    with labkit.simulate() as trace:
        run(turn(stride), ints(128), ints(128), 128)
    lines = [(x.kind, x.requests, x.bank_conflicts) for x in trace.launches[0].profile().bins]
    assert lines == [("shared store", 4, conflicts), ("shared load", 4, conflicts)]


def by_hand(kernel, block, device="cpu"):
    """How many times chapter 4's kernel adds each value."""
    given = inline.arguments(BLOCK=block)
    right = given["bins_ptr"].index_add(0, given["index_ptr"], given["values_ptr"])
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}
    with run_on(given["bins_ptr"]):
        kernel[(4,)](**given)
    return (given["bins_ptr"].cpu() / right)[right > 0].unique().tolist()


@pytest.mark.parametrize(("block", "times"), [(512, 1), (128, 1), (64, 2), (32, 4)])
def test_bins_by_hand_add_a_small_block_several_times(device, block, times):
    assert by_hand(inline.by_hand, block, device) == [times]


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("tl.debug_barrier()  # every bin", "race"),
        ("tl.debug_barrier()  # every warp", "race"),
        ("clear(base, b)", "unwritten-read"),
    ],
)
def test_bins_by_hand_need_every_line(line, found):
    assert set(kinds(lambda: by_hand(edited(inline.by_hand, line, "# "), 128))) == {found}


@triton.jit
def hand_over(data_ptr, flag_ptr, SEND: tl.constexpr, RECEIVE: tl.constexpr):
    i = tl.arange(0, 128)
    if tl.program_id(0) == 1:
        tl.store(data_ptr + i, i)
        tl.debug_barrier()
        tl.inline_asm_elementwise(SEND, "=r,l,l", [flag_ptr, data_ptr], tl.int32, False, 1)
    else:
        tl.inline_asm_elementwise(RECEIVE, "=r,l", [flag_ptr], tl.int32, False, 1)
        tl.debug_barrier()
        tl.store(data_ptr + 128 + i, tl.load(data_ptr + i))


def handed(send, look, then="", device="cpu"):
    spin = f"{{ .reg .pred p; L: {look} $0, [$1]; setp.eq.s32 p, $0, 0; @p bra L; {then} }}"
    data = ints(256, device) * 0
    with run_on(data):
        hand_over[(2,)](data, ints(1, device), send, spin)
    return data


RELAXED, RELEASE = "red.relaxed.gpu.add.s32 [$1], 1;", "red.release.gpu.add.s32 [$1], 1;"


def test_a_spin_in_ptx_waits(device):
    assert torch.equal(handed(RELEASE, "ld.acquire.gpu.b32", "", device)[128:], ints(128, device))


@pytest.mark.parametrize(
    ("send", "look", "then", "found"),
    [
        (RELAXED, "ld.acquire.gpu.b32", "", ["race"]),
        (RELEASE, "ld.volatile.b32", "", ["race"]),
        (f"membar.gl; {RELAXED}", "ld.relaxed.gpu.b32", "fence.acq_rel.gpu;", []),
        (f"membar.cta; {RELAXED}", "ld.acquire.gpu.b32", "", ["race"]),
        (f"{RELAXED} fence.sc.gpu;", "ld.acquire.gpu.b32", "", ["race"]),
        (RELEASE, "fence.sc.gpu; ld.relaxed.gpu.b32", "", ["race"]),
        (f"membar.gl; st.b32 [$2], 7; bar.sync 0; {RELAXED}", "ld.acquire.gpu.b32", "", ["race"]),
        ("", "ld.acquire.gpu.b32", "", ["deadlock"]),
    ],
)
def test_fences_order_what_they_do_on_a_gpu(send, look, then, found):
    for seed in range(3):
        assert sorted(set(kinds(lambda: handed(send, look, then), seed=seed))) == found


def test_a_loop_gives_up_only_when_nothing_else_can_happen():
    text = """mov.b32 a, %ctaid.x; setp.eq.s32 p, a, 1; @p st.volatile.b32 [$1], 7; @p bra END;
        mov.b32 b, 0; L: ld.volatile.b32 a, [$1]; add.s32 b, b, 1; setp.eq.s32 p, a, 0;
        setp.lt.and.s32 p, b, 1000000000, p; @p bra L; st.b32 [$2], a; st.b32 [$2+4], b; END:"""
    assert run(text, ints(1), ints(2), 0, programs=2)[0] == 7
    assert run(text, ints(1), ints(2), 0, programs=1).tolist() == [0, 10**9]


@triton.jit
def sleep(out_ptr, nanoseconds):
    start = tl.extra.cuda.globaltimer()
    while tl.extra.cuda.globaltimer() - start < nanoseconds:
        pass
    tl.store(out_ptr, tl.extra.cuda.globaltimer() - start >= nanoseconds)


def test_a_wait_for_the_clock_ends(device):
    with run_on(out := ints(1, device)):
        sleep[(1,)](out, 10**6)
    assert out.item() == 1


IF_TWO = "{ .reg .pred p; setp.eq.b16 p, $1, 2; "


@triton.jit
def partly(x_ptr, out_ptr, TEXT: tl.constexpr, PACK: tl.constexpr, stored):
    i = tl.arange(0, 8)
    LETTERS: tl.constexpr = "=h,h" if PACK == 1 else "=r,r"
    y = tl.inline_asm_elementwise(
        TEXT, LETTERS, [tl.load(x_ptr + i, i < 5)], tl.float16, True, PACK
    )
    tl.store(out_ptr + i, y, i < stored)


@pytest.mark.parametrize(
    ("text", "pack", "stored", "found"),
    [
        ("neg.f16 $0, $1;", 1, 5, []),
        ("neg.f16 $0, $1;", 1, 6, ["masked-lanes"]),
        ("neg.f16x2 $0, $1;", 2, 5, []),
        ("neg.f16x2 $0, $1;", 2, 6, ["masked-lanes"]),
        ("{ .reg .pred p; setp.eq.s32 p, 1, 2; selp.b16 $0, $1, 0, p; }", 1, 8, []),
        (IF_TWO + "mov.b16 $0, 0; @p mov.b16 $0, 1; }", 1, 8, ["masked-lanes"]),
        (IF_TWO + "@p bra L; L: mov.b16 $0, 0; }", 1, 5, ["masked-lanes"]),
    ],
)  # fmt: skip
def test_undefined_lanes_pass_through(text, pack, stored, found):
    x = torch.ones(8).half()
    assert kinds(lambda: partly[(1,)](x, x.clone(), text, pack, stored)) == found


def test_an_unwritten_value_that_ptx_loads_and_stores_is_noticed():
    def launch():
        x = torch.empty(128, dtype=torch.int32, device="cuda")
        run("ld.b32 a, [$1]; st.b32 [$2], a;", x, torch.zeros_like(x), 128)

    assert kinds(launch, fake_gpu=True) == ["unwritten-read"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "`shfl.sync.bfly.b32`"),
        ("add.cc.u32 $0, $1, 1;", "`add.cc.u32`"),
        ("prmt.b32.f4e $0, $1, $1, 1;", "`prmt.b32.f4e`"),
        ("ld.local.b32 $0, [$1];", "`ld.local.b32`"),
        ("mov.b32 $0, %pm0;", "`%pm0`"),
        ("mov.b32 $0, elsewhere;", "`elsewhere`"),
        ("bar.sync 1, 64;", "`bar.sync` for only some threads"),
        ("mov.b32 $0, %tid.x;", "different results"),
    ],
)
def test_the_rest_is_named_as_not_checked(text, words):
    with pytest.raises(labkit.KernelError, match=words) as caught:
        applied(text, ints(8))
    assert caught.value.finding.kind == "unsupported"
    assert "inline_asm_elementwise" in caught.value.site.text


@pytest.mark.parametrize(
    ("text", "letters", "pack", "words"),
    [
        ("add.f16 $0, $2, $2; add.f16 $1, $3, $3;", "=h,=h,h,h", 2, 'need "=r,r"'),
        ("mov.b16 $0, $1;", "h,h", 1, 'need "=h,h"'),
        ("mov.b16 $0, $1;", "=h,h,", 1, 'need "=h,h"'),
        ("mov.b16 $0, $1;", "=h,h, ~{memory}", 1, "a space before"),
        ("mov.b16 $0, $1;", "=v,v", 1, '"v", which is no register'),
        ("mov.b16 $0, $1;", "=h,h", 2, 'put 2 elements of 16 bits in "h"'),
        ("mov.b16 $0, $1;", "=h,h", 512, "must divide the number of elements, which is 256"),
        ("mov.b16 $0, $2;", "=h,h", 1, r"uses \$2, but its operands are \$0 to \$1"),
    ],
)
def test_what_would_abort_the_compiler_is_refused_with_its_cure(text, letters, pack, words):
    x = torch.ones(256).half()
    with pytest.raises(triton.CompilationError, match=words):
        labkit.compile(apply, x, x, text, letters, 256, pack)
    for session in (labkit.check, labkit.simulate):
        with pytest.raises(labkit.KernelError, match=words) as caught, session():
            applied(text, x, letters, pack)
        assert "inline_asm_elementwise" in caught.value.site.text


def test_a_compiler_that_dies_all_the_same_leaves_the_kernel_and_the_line(in_child):
    result = in_child(
        f"""
        import os, runpy, labkit
        from triton.backends.nvidia.compiler import CUDABackend
        CUDABackend.make_ptx = lambda *_: os._exit(1)  # as LLVM does
        tests = runpy.run_path({__file__!r})
        with labkit.check():
            tests["applied"]("mov.b32 $0, $1; // never in the cache", tests["ints"](8))
        """
    )
    (line,) = (
        n for n, text in enumerate(apply.raw_src, apply.starting_line_number) if "_asm" in text
    )
    assert result.returncode and "died while Triton was compiling apply" in result.stderr
    assert f"test_ptx.py:{line}." in result.stderr


@triton.jit
def bins_beside_a_product(x_ptr, out_ptr, BINS: tl.constexpr):
    bins, i, j = ll.shared_bins(BINS, tl.int32), tl.arange(0, 128), tl.arange(0, 128)
    tile = tl.load(x_ptr + i[:, None] * 128 + j)
    narrow = tl.load(x_ptr + i[:, None] * 16 + tl.arange(0, 16)).to(tl.float16)
    bins.add(i)
    product = tl.dot(tile, narrow)
    tl.store(out_ptr + i[:, None] * 16 + tl.arange(0, 16), product + bins.read(3))


def test_bins_count_towards_the_shared_memory_of_a_launch(device):
    def launch(bins):
        x = torch.ones(128, 128, device="cuda").half()
        bins_beside_a_product[(1,)](x, out := torch.empty(128, 16, device="cuda"), bins)
        assert out.unique().tolist() == [129]

    with contextlib.nullcontext() if device.type == "cuda" else labkit.check():
        launch(2048)
        with pytest.raises(Exception, match=r"invalid argument|32,768 for shared bins.* 49,152"):
            launch(8192)
