import pytest
import torch
import triton
import triton.language as tl

import labkit


@triton.jit
def copy(x_ptr, y_ptr, n, stride, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(y_ptr + i, tl.load(x_ptr + i * stride, mask=i < n), mask=i < n)


def test_it_is_compiled_for_the_gpu_that_was_named(arch):
    x = torch.zeros(1024)
    compiled = labkit.compile(copy, x, x, 1024, 1, BLOCK=1024, arch=arch)
    assert f".target {arch}" in compiled.ptx
    assert "LDG.E.128" in compiled.sass
    assert compiled.opcodes()["STG"] == 2
    assert 8 <= compiled.registers < 64
    assert (compiled.spills, compiled.shared, compiled.opcodes(loop=True)) == (0, 0, {})


@pytest.mark.parametrize(
    ("start", "n", "stride", "width"),
    [(0, 1024, 1, 16), (1, 1024, 1, 4), (0, 1001, 1, 4), (0, 512, 2, 4)],
)
def test_arguments_specialise_as_in_a_real_launch(start, n, stride, width):
    x = torch.zeros(2048)
    assert labkit.compile(copy, x[start:], x, n, stride, BLOCK=1024).load_width == width


def test_spills_and_shared_memory():
    @triton.jit
    def centre(x_ptr, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        x = tl.load(x_ptr + i)
        tl.store(x_ptr + i, x - tl.sum(x))

    small, large = (labkit.compile(centre, torch.zeros(4), n, num_warps=2) for n in (256, 2**15))
    assert small.spills == 0 < small.shared
    assert large.spills > 0


def test_the_arguments_of_a_print_are_no_spill(arch):
    @triton.jit
    def show(x_ptr):
        tl.device_print("x", tl.load(x_ptr))

    compiled = labkit.compile(show, torch.zeros(1), arch=arch)
    assert compiled.opcodes()["STL"] > 0 == compiled.spills


def test_shared_memory_that_inline_ptx_declares():
    @triton.jit
    def kernel(x_ptr):
        asm: tl.constexpr = "{ .shared .align 4 .b32 bins[100]; mov.u32 $0, bins; }"
        tl.store(x_ptr, tl.inline_asm_elementwise(asm, "=r", [], tl.int32, False, 1))

    assert labkit.compile(kernel, torch.zeros(1)).shared == 400


def test_errors():
    x = torch.zeros(4)
    with pytest.raises(triton.CompilationError, match="power of 2"):
        labkit.compile(copy, x, x, 4, 1, BLOCK=3)
    for name in ("h1000", "sm_91", 90):
        with pytest.raises(ValueError, match="sm_90"):
            labkit.compile(copy, x, x, 4, 1, BLOCK=4, arch=name)
    with pytest.raises(TypeError, match=r"@triton\.jit"):
        labkit.compile(copy.fn, x, x, 4, 1, BLOCK=4)


@pytest.mark.gpu
def test_it_matches_what_a_real_launch_compiles():
    x = torch.zeros(1024, device="cuda")
    real = copy[(1,)](x, x, 1024, 1, BLOCK=1024)
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    compiled = labkit.compile(copy, x.cpu(), x.cpu(), 1024, 1, BLOCK=1024, arch=arch)
    assert (compiled.ptx, compiled.registers) == (real.asm["ptx"], real.n_regs)


def test_compiling_gives_no_warning_and_fuses_as_a_launch_would(in_child):
    result = in_child(
        """
        import torch, labkit

        with labkit.simulate() as trace:
            labkit.cumsum(torch.ones(4))
        launch = trace.launches[0]
        launch.arguments.pop("enable_fp_fusion", None)
        assert launch.compile().registers
        """
    )
    assert (result.returncode, result.stderr) == (0, "")

    @triton.jit
    def square_plus_one(x_ptr):
        x = tl.load(x_ptr)
        tl.store(x_ptr, x * x + 1)

    x = torch.zeros(1)
    assert labkit.compile(square_plus_one, x).opcodes()["FFMA"] == 1
    assert labkit.compile(square_plus_one, x, enable_fp_fusion=False).opcodes()["FFMA"] == 0
