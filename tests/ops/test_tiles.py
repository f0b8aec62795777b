import random

import pytest
import torch

import labkit
from labkit import copy_tiles, reference, transpose

each_addressing = pytest.mark.parametrize("addressing", ["pointers", "block_ptr", "descriptor"])
DTYPES = [
    *(torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def copy_and_check(dst, src, **options):
    """Compares the whole storage, so that a store outside the view shows."""
    storage = dst.new_empty(0).set_(dst.untyped_storage())
    expected = storage.clone()
    view = expected.as_strided(dst.shape, dst.stride(), dst.storage_offset())
    reference.copy_tiles(view, src)
    assert copy_tiles(dst, src, **options) is dst
    assert torch.equal(storage, expected)


def random_view(rng, shape, device, dtype=torch.float32, aligned=False):
    by_columns = rng.random() < 0.5
    rows, columns = shape[::-1] if by_columns else shape
    lead, step, spare = (16, 1, -columns % 16) if aligned else rng.choices([1, 1, 2, 3], k=3)
    base = torch.randint(100, (rows + 2, lead + columns * step + spare), device=device).to(dtype)
    view = base[1:-1, lead::step][:, :columns]
    return view.T if by_columns else view


@each_addressing
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_pattern_of_every_dtype_survives(device, dtype, addressing):
    raw = torch.randint(256, (16, 32, dtype.itemsize), dtype=torch.uint8, device=device)
    raw[1] = 0xFF  # NaNs with a payload
    x = raw.view(dtype)[..., 0]
    if (dtype, addressing) == (torch.complex128, "descriptor"):
        with pytest.raises(ValueError, match="elements of at most 8 bytes"):
            transpose(x, addressing=addressing)
        return
    copied = copy_tiles(torch.empty_like(x), x, addressing=addressing)
    assert torch.equal(copied.view(torch.uint8), raw.flatten(1))
    turned = transpose(x, addressing=addressing)
    assert torch.equal(turned.view(torch.uint8), raw.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("seed", range(24))
def test_any_strides_and_block_sizes(device, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 7, 16, 33]) for _ in "mn"]
    dst, src = (random_view(rng, shape, device) for _ in "ds")
    src = (src, src, src[:1].expand(shape), src[:, :1].expand(shape))[seed // 3 % 4]
    config = {"BLOCK_M": rng.choice([4, 32]), "BLOCK_N": rng.choice([8, 16])} if seed % 2 else None
    options = {"addressing": ["auto", "pointers", "block_ptr"][seed % 3], "config": config}
    copy_and_check(dst, src, **options)
    turned = transpose(src, **options)
    assert torch.equal(turned, reference.transpose(src)) and turned.is_contiguous()


@pytest.mark.parametrize("seed", range(24))
def test_descriptors_on_any_view_that_the_hardware_takes(device, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 3, 16, 37, 300]) for _ in "mn"]
    dtype = [torch.int8, torch.float16, torch.float32, torch.float64][seed % 4]
    dst, src = (random_view(rng, shape, device, dtype, aligned=True) for _ in "ds")
    config = {"BLOCK_M": 32, "BLOCK_N": 16} if seed % 3 == 0 else None
    copy_and_check(dst, src, addressing="descriptor", config=config)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32])
@pytest.mark.parametrize("config", [None, {"BLOCK_M": 1}])
def test_a_tile_that_is_widened_for_a_descriptor_still_fits(device, dtype, config):
    src = torch.randint(100, (8192, 16), device=device).to(dtype)[:, :1].T
    copy_and_check(src.new_zeros(1, 8192), src, addressing="descriptor", config=config)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32])
def test_rows_too_short_for_a_descriptor_need_no_config(device, dtype):
    src = torch.randint(100, (3, 8192), device=device).to(dtype).T
    copy_and_check(src.new_zeros(8192, 16)[:, :3], src, addressing="descriptor")


def test_a_descriptor_never_stores_past_a_view(device):
    dst = torch.zeros(8, 16, device=device)
    copy_tiles(dst[:, :5], torch.ones(8, 16, device=device)[:, :5], addressing="descriptor")
    assert dst.tolist() == [[1] * 5 + [0] * 11] * 8


@pytest.mark.parametrize("width", [3, 4, 5, 14])
def test_a_descriptor_that_is_stored_through_ends_on_16_bytes(width):
    """The simulator does not overshoot as the hardware does, so this looks at the descriptor."""
    dst, src = torch.zeros(2, 8, 16)[..., :width]
    with labkit.simulate() as trace:
        copy_tiles(dst, src, addressing="descriptor")
    described = [run.arguments["dst"].shape[1] for run in trace.launches if "dst" in run.arguments]
    assert sum(described) == width // 4 * 4


@pytest.mark.parametrize(
    ("view", "words"),
    [
        (
            lambda t: t[:, :16:2],
            r"a stride of 1 along one axis, but (src|dst) has strides \(32, 2\)",
        ),
        (lambda t: t[:, 1:9], "a multiple of 16, but (src|dst) starts 4 bytes past one"),
        (lambda t: t.as_strided((8, 8), (9, 1)), "multiple of 16 bytes apart.* 36 bytes apart"),
        (lambda t: t.as_strided((8, 8), (1, 10)), "40 bytes apart"),
    ],
)
def test_a_descriptor_is_refused_by_its_rule_and_auto_is_not(device, view, words):
    good, bad = torch.randn(8, 8, device=device), view(torch.randn(8, 32, device=device))
    before = good.clone(), bad.clone()
    for dst, src in ((good, bad), (bad, good)):
        with pytest.raises(ValueError, match=words):
            copy_tiles(dst, src, addressing="descriptor")
    assert torch.equal(good, before[0]) and torch.equal(bad, before[1])
    copy_and_check(bad, good)


def test_more_rules_of_a_descriptor():
    with pytest.raises(ValueError, match=r"those of the result are 20 bytes apart"):
        transpose(torch.ones(5, 8), addressing="descriptor")
    with pytest.raises(ValueError, match="do not overlap, but those of x are 0 bytes apart"):
        transpose(torch.ones(8).expand(8, 8), addressing="descriptor")
    long = torch.empty(1, 2**31, dtype=torch.int8)
    with pytest.raises(ValueError, match=r"sizes below 2\*\*31"):
        copy_tiles(long, long, addressing="descriptor")


@each_addressing
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1, 1), (1, 8), (8, 1)])
def test_empty_inputs_and_sizes_of_one(device, shape, addressing):
    x = torch.randn(shape, device=device)
    assert torch.equal(copy_tiles(torch.empty_like(x), x, addressing=addressing), x)
    assert torch.equal(transpose(x, addressing=addressing), x.T)


def test_a_transpose_is_always_a_new_tensor(device):
    x = torch.randn(4, 6, device=device).T
    for function in (transpose, reference.transpose):
        assert function(x).data_ptr() != x.data_ptr()


@each_addressing
def test_offsets_past_32_bits(device, addressing):
    storage = torch.empty(2**31 + 16, dtype=torch.int8, device=device)
    far = storage.as_strided((3, 16), (2**30, 1))
    near = torch.arange(48, dtype=torch.int8, device=device).view(3, 16)
    copy_tiles(far, near, addressing=addressing, config={"BLOCK_M": 2})
    assert storage[-16:].tolist() == list(range(32, 48))
    turned = torch.zeros(16, 16, dtype=torch.int8, device=device)[:, :3]
    assert torch.equal(copy_tiles(turned.T, far, addressing=addressing), near)
    assert torch.equal(transpose(far.T, addressing=addressing), near)


@each_addressing
def test_overlap_reads_everything_first(device, addressing):
    options = {"addressing": addressing, "config": {"BLOCK_M": 4, "BLOCK_N": 4}}
    x = torch.randn(12, 12, device=device)
    copy_and_check(x[1:], x[:-1], **options)
    copy_and_check(x, x.T, **options)
    with labkit.simulate() as trace:
        halves = torch.randn(4, 8)
        copy_tiles(halves[:, :4], halves[:, 4:], **options)
    assert len(trace.launches) == 1, "views that only interleave need no temporary"


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"src": [[1.0]]}, TypeError, "src must be a torch.Tensor"),
        ({"src": torch.ones(12)}, ValueError, r"\(12,\); it must have two dimensions"),
        ({"src": torch.ones(3, 4)}, ValueError, r"src has shape \(3, 4\) and dst \(4, 3\)"),
        ({"src": torch.ones(4, 3).half()}, TypeError, "src is torch.float16"),
        ({"src": torch.ones(4, 3, requires_grad=True)}, ValueError, "src requires a gradient"),
        ({"src": torch.ones(4, 3, dtype=torch.cfloat).conj()}, ValueError, "resolve_conj"),
        ({"dst": torch.zeros(3).expand(4, 3)}, ValueError, "can share memory"),
        ({"addressing": "tma"}, ValueError, "'tma' must be one of"),
        ({"config": {"BLOCK_M": 3}}, ValueError, "power of two"),
        ({"config": {"BLOCK_M": 256, "BLOCK_N": 256}}, ValueError, "at most 65,536 bytes"),
    ],
)
def test_bad_arguments(change, error, words):
    arguments = {"dst": torch.zeros(4, 3), "src": torch.ones(4, 3)} | change
    with pytest.raises(error, match=words):
        copy_tiles(**arguments)
    assert not arguments["dst"].any()


def test_a_large_cpu_call_is_refused_before_it_allocates():
    with pytest.raises(ValueError, match=r"labkit\.reference\.transpose"):
        transpose(torch.ones(1, 1).expand(2**20, 2**20))


@each_addressing
def test_the_gradient_of_a_transpose(device, addressing):
    x = torch.randn(2, 4, dtype=torch.float64, device=device, requires_grad=True)

    def function(x):
        return transpose(x, addressing=addressing)

    assert torch.autograd.gradcheck(function, x) and torch.autograd.gradgradcheck(function, x)
    function(x).sum().backward()  # a gradient with strides of 0
    assert x.grad.tolist() == [[1] * 4] * 2


def test_autograd_notices_the_write(device):
    scale, x = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device, requires_grad=True)
    loss = (scale * x).sum()
    copy_tiles(scale, scale * 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_compile_sees_one_operation_each(device):
    def model(x, out):
        y = transpose(x * 2, addressing="descriptor")
        copy_tiles(out[:, :4], y.detach() + 1, addressing="block_ptr")
        return y * y

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    results = []
    for function in (model, torch.compile(model, fullgraph=True, backend=backend)):
        x = torch.arange(32.0, device=device).view(4, 8).requires_grad_()
        out = torch.zeros(8, 6, device=device)
        y = function(x, out)
        y.sum().backward()
        results.append((y, out, x.grad))
    torch.testing.assert_close(*results)


def test_opcheck(device):
    x, options = torch.randn(3, 5, device=device, requires_grad=True), ("auto", [0, 0, 0])
    turn = torch.library.opcheck(torch.ops.labkit.transpose, (x, *options))
    copy = torch.library.opcheck(
        torch.ops.labkit.copy_tiles, (x.detach() * 2, x.detach(), *options)
    )
    assert {*turn.values(), *copy.values()} == {"SUCCESS"}


@each_addressing
def test_compiles_to_wide_loads_or_to_tma(arch, addressing):
    x = torch.ones(128, 128, dtype=torch.bfloat16)
    with labkit.simulate() as trace:
        copy_tiles(x.clone(), x, addressing=addressing)
        transpose(x, addressing=addressing)
    copy, turn = (launch.compile(arch) for launch in trace.launches)
    # No spill is loaded back. (Triton 3.6 puts a driver call's argument on sm_120's stack.)
    assert copy.opcodes()["LDL"] == turn.opcodes()["LDL"] == 0 < turn.shared
    if addressing != "descriptor":
        assert copy.spills == turn.spills == 0
        assert (copy.load_width, turn.load_width, copy.shared) == (16, 16, 0)
    tma = addressing == "descriptor" and arch != "sm_80"
    assert ("UTMALDG" in copy.sass, "UTMASTG" in turn.sass) == (tma, tma)


@pytest.mark.gpu
@each_addressing
class TestOnTheGpu:
    def test_more_than_2_to_the_31_elements_and_no_memory_but_the_output(
        self, addressing, gpu_memory
    ):
        x = torch.randint(100, (2**16 + 16, 2**15), dtype=torch.int8, device="cuda")
        gpu_memory.start()
        y = transpose(x, addressing=addressing)
        assert gpu_memory.scratch() == 0
        assert torch.equal(y[-64:], x.T[-64:]) and torch.equal(y[:, -64:], x.T[:, -64:])
        assert torch.equal(copy_tiles(y.view_as(x), x, addressing=addressing), x)

    def test_a_repeated_call_uses_its_own_tensors(self, addressing):
        for _ in range(3):
            x, dst = torch.randn(2, 48, 80, device="cuda")
            assert torch.equal(transpose(x, addressing=addressing), x.T)
            copy_and_check(dst[:, :77], x[:, :77], addressing=addressing)

    def test_a_graph_on_another_stream(self, addressing):
        x, dst = torch.randn(48, 80, device="cuda"), torch.zeros(80, 48, device="cuda")

        def step():
            copy_tiles(dst, transpose(x, addressing=addressing), addressing=addressing)

        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        x.normal_()
        graph.replay()
        assert torch.equal(dst, x.T)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
@pytest.mark.parametrize("shape", [(66, 36), (40, 6), (17001, 5), (4099, 33)])
def test_narrow_elements_in_small_vectors_and_in_strips(device, monkeypatch, shape, dtype):
    monkeypatch.setattr("labkit.ops.tiles._LONG", 4096)
    x = torch.randint(100, shape, device=device, dtype=dtype)
    assert torch.equal(transpose(x), x.T)
