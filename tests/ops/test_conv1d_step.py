import itertools
import random

import pytest
import torch

import labkit
from labkit import causal_conv1d, causal_conv1d_step, reference


def garbage(*shape, device="cpu", dtype=torch.float32):
    return torch.full(shape, torch.nan, device=device, dtype=dtype)


def test_one_to_six_through_a_ring_of_four(device):
    ring, weight = garbage(1, 4, 1, device=device), torch.ones(3, device=device)
    inputs = torch.arange(1.0, 7, device=device).view(6, 1, 1, 1)
    outputs = [causal_conv1d_step(x, ring, [t], weight).item() for t, x in enumerate(inputs)]
    assert outputs == [1, 3, 6, 9, 12, 15]
    assert ring.flatten().tolist() == [5, 6, 3, 4]


@pytest.mark.parametrize("seed", range(10))
def test_any_split_gives_the_result_of_one_call(device, seed):
    """Into chunks with a state, into steps through a ring, and packed, all to the bit."""
    rng = random.Random(seed)
    batch, steps, channels, width = (
        rng.randint(1, 3),
        rng.randint(1, 20),
        rng.randint(2, 9),
        rng.randint(1, 6),
    )
    dtype = [torch.float32, torch.bfloat16, torch.half, torch.float64][seed % 4]
    x = torch.randn(batch, steps, channels, device=device).to(dtype)
    x = x.mT.contiguous().mT if seed % 3 == 0 else x
    weights = torch.randn(channels, width, device=device), torch.randn(channels, device=device)
    options = {"activation": rng.choice([None, "silu"])}
    whole, last = causal_conv1d(x, *weights, **options, return_state=True)

    def cuts():
        return [0, *sorted(rng.choices(range(steps + 1), k=3)), steps]

    state, pieces = None, []
    for a, b in itertools.pairwise(cuts()):
        y, state = causal_conv1d(x[:, a:b], *weights, **options, state=state, return_state=True)
        pieces.append(y)
    torch.testing.assert_close((torch.cat(pieces, 1), state), (whole, last), rtol=0, atol=0)

    ring = garbage(batch + 2, width - 1 + rng.randint(0, 3), channels, device=device, dtype=dtype)
    slots = torch.tensor(rng.sample(range(batch + 2), batch), device=device)
    pieces = [
        causal_conv1d_step(x[:, a:b], ring, [a] * batch, *weights, slots=slots, **options)
        for a, b in itertools.pairwise(range(steps + 1) if seed % 2 else cuts())
    ]
    assert torch.equal(torch.cat(pieces, 1), whole)

    state, pieces = None, []
    for spans in zip(*(itertools.pairwise(cuts()) for _ in x), strict=True):
        chunks = [row[a:b] for row, (a, b) in zip(x, spans, strict=True)]
        packing = {"cu_seqlens": [0, *itertools.accumulate(map(len, chunks))], "state": state}
        y, state = causal_conv1d(
            torch.cat(chunks), *weights, **options, **packing, return_state=True
        )
        pieces.append(y.split([len(chunk) for chunk in chunks]))
    assert torch.equal(torch.stack([torch.cat(row) for row in zip(*pieces, strict=True)]), whole)
    assert torch.equal(state, last)


@pytest.mark.parametrize(("steps", "length"), [(1, 3), (2, 5), (7, 3), (0, 3)])
def test_the_ring_and_the_output_are_the_references(device, steps, length):
    x, weight = torch.randn(4, steps, 6, device=device).half(), torch.randn(4, device=device)
    ring = torch.randn(5, 6, length, device=device).mT
    expected_ring, pos = ring.clone(), torch.tensor([0, -7, 2**40 + 1, 2], device=device)
    y = causal_conv1d_step(x, ring, pos, weight, slots=[4, -1, 0, 2])
    expected = reference.causal_conv1d_step(x, expected_ring, pos, weight, slots=[4, -1, 0, 2])
    torch.testing.assert_close(y, expected)
    assert torch.equal(ring, expected_ring)


@pytest.mark.parametrize(("skipped", "check"), [(-1, True), (-1, False), (3, False), (-2, False)])
def test_padding_is_never_used_as_a_slot(device, skipped, check):
    ring, x = torch.zeros(3, 2, 4, device=device), torch.ones(3, 1, 4, device=device)
    slots = torch.tensor([0, skipped, 2], device=device)
    y = causal_conv1d_step(x, ring, [0] * 3, x[0, 0, :3], x[0, 0], slots=slots, check=check)
    assert y[:, 0, 0].tolist() == [2, 0, 2] and ring.sum((1, 2)).tolist() == [4, 0, 4]


def test_the_kernel_asserts_that_a_position_is_not_negative(monkeypatch):
    """That is all the check that positions on a GPU get. Padding may have any position."""
    monkeypatch.setattr(labkit.ops.conv1d.step, "check_positions", lambda *_: None)
    arguments = torch.ones(2, 1, 4), torch.zeros(2, 2, 4), [0, -5], torch.ones(3)
    for options in ({"slots": [1, -1]}, {"check": False}):
        assert causal_conv1d_step(*arguments, **options)[:, 0, 0].tolist() == [1, 0]
    with pytest.raises(labkit.KernelError, match="pos or cache_seqlens is negative"):
        causal_conv1d_step(*arguments)


def test_offsets_past_32_bits(device):
    storage = torch.empty(2**31 + 8, dtype=torch.half, device=device)
    for strides in [(2**30, 1, 3), (1, 2**30, 3)]:
        ring, x = storage.as_strided((3, 3, 2), strides).fill_(1), storage.new_full((1, 1, 2), 5)
        y = causal_conv1d_step(x, ring, [5], torch.ones(4, device=device), slots=[2])
        assert y.tolist() == [[[8, 8]]] and ring[2, :, 1].tolist() == [1, 1, 5]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"slots": [0, 3]}, IndexError, r"slots\[1\] is 3, but ring has 3 slots"),
        ({"slots": [-2, 0]}, IndexError, r"slots\[0\] is -2"),
        ({"slots": [1, 1]}, ValueError, "both 1; each slot may appear only once"),
        ({"slots": [0]}, ValueError, r"slots has shape \(1,\)"),
        ({"pos": [0, 0, 0]}, ValueError, r"pos has shape \(3,\)"),
        ({"pos": [0.0, 1.0]}, TypeError, "pos holds torch.float32"),
        ({"weight": [1.0] * 4}, ValueError, "length L of at least K - 1 = 3"),
        ({"x": [[1.0]] * 2}, ValueError, r"must be \(B, T, N\)"),
        ({"x": [[[1.0]]] * 4, "pos": [0] * 4}, ValueError, "3 slots and x has 4 sequences"),
        ({"x": [[[1.0, 1.0]]] * 2}, ValueError, r"must be \(S, L, 2\)"),
    ],
)
def test_bad_arguments_leave_the_ring_untouched(device, change, error, words):
    arguments = {"x": [[[1.0]]] * 2, "pos": [0, 0], "weight": [1.0] * 3} | change
    ring = torch.zeros(3, 2, 1, device=device)
    with pytest.raises(error, match=words):
        causal_conv1d_step(
            ring=ring, **{k: torch.tensor(v, device=device) for k, v in arguments.items()}
        )
    assert not ring.any()


def test_other_refusals(device):
    x, ring = torch.ones(2, 1, 4, device=device), torch.zeros(2, 2, 4, device=device)
    weight = x[0, 0, :3]
    for arguments, error, words in [
        ((x, ring, [0, -1], weight), ValueError, r"pos\[1\] is -1"),
        ((x, ring.half(), [0, 0], weight), TypeError, "cannot hold x exactly"),
        ((ring[:, :1], ring, [0, 0], weight), ValueError, "x shares memory with ring"),
        ((x, ring[:1].expand(2, 2, 4), [0, 0], weight), ValueError, "elements can share memory"),
        ((x, ring, [0, 0], weight.clone().requires_grad_()), ValueError, "has no backward"),
    ]:
        with pytest.raises(error, match=words):
            causal_conv1d_step(*arguments)
    assert not ring.any()


def test_torch_compile_and_opcheck(device):
    x, weight = torch.randn(2, 1, 4, device=device), torch.randn(4, 3, device=device)
    pos, slots = torch.tensor([[5, 1], [2, 0]], device=device)
    rings = torch.randn(3, 2, 4, device=device).repeat(2, 1, 1, 1).unbind()

    def model(x, ring):
        return causal_conv1d_step(x + 1, ring, pos, weight, slots=slots) * 2

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert torch.equal(compiled(x, rings[0]), model(x, rings[1])) and torch.equal(*rings)
    arguments = x, rings[0].clone(), pos, weight, None, slots, True, "none", [0, 0]
    report = torch.library.opcheck(torch.ops.labkit.causal_conv1d_step, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("steps", "width"), [(1, 4), (3, 1)])
def test_compiles(arch, steps, width):
    x, ring = torch.ones(1, steps, 256), torch.ones(1, width - 1, 256)
    with labkit.simulate() as trace:
        causal_conv1d_step(x, ring, [0], torch.ones(256, width), activation="silu", slots=[0])
    assert trace.launches[0].compile(arch).spills == 0


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.mark.parametrize("graphed", [False, True])
    @pytest.mark.parametrize("with_slots", [False, True])
    def test_decoding_a_large_batch(self, graphed, with_slots):
        xs, weight = torch.randn(70_000, 9, 32, device="cuda"), torch.randn(32, 4, device="cuda")
        x, ring = xs[:, :1].clone(), garbage(70_000, 3, 32, device="cuda")
        pos = torch.zeros(70_000, dtype=torch.int32, device="cuda")
        slots = torch.randperm(70_000, device="cuda") if with_slots else None
        causal_conv1d_step(x, ring, pos, weight, slots=slots)
        graph, expected = torch.cuda.CUDAGraph(), causal_conv1d(xs, weight)
        with torch.cuda.graph(graph):
            y = causal_conv1d_step(x, ring, pos, weight, slots=slots)
        for t in range(9):
            x.copy_(xs[:, t : t + 1])
            version = ring._version
            if graphed:
                graph.replay()
            else:
                y = causal_conv1d_step(x, ring, pos, weight, slots=slots)
                assert ring._version > version
            pos += 1
            assert torch.equal(y[:, 0], expected[:, t])

    def test_a_repeated_call_still_refuses_an_input_inside_the_ring(self):
        both, pos = torch.zeros(2, 2, 1, 4, device="cuda"), torch.zeros(2).int().cuda()
        for _ in range(2):
            causal_conv1d_step(both[0], both[1], pos, torch.ones(2, device="cuda"))
        with pytest.raises(ValueError, match="shares memory"):
            causal_conv1d_step(both[1].view_as(both[1]), both[1], pos, torch.ones(2, device="cuda"))

    def test_without_slots_it_never_synchronises(self):
        x, ring = torch.ones(2, 1, 4, device="cuda"), torch.zeros(2, 2, 4, device="cuda")
        pos = torch.tensor([0, 3], device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            y = causal_conv1d_step(x, ring, pos, x[0, 0, :3])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert y[:, 0, 0].tolist() == [1, 1]

    @pytest.mark.parametrize(
        ("mistake", "how", "words"),
        [
            ("pos[1] = -5", "eager", "pos or cache_seqlens is negative"),
            ("pos[1] = -5", "graph", "pos or cache_seqlens is negative"),
            ("pos[1] = -5", "compiled", "pos or cache_seqlens is negative"),
            ("slots[1] = 3", "graph", "a slot is out of range"),
        ],
    )
    def test_a_bad_index_fails_an_assertion(self, failing_step, mistake, how, words):
        call = "labkit.causal_conv1d_step(x, ring, pos, weight, slots=slots)"
        assert words in failing_step(call, mistake, how)
