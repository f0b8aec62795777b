"""labkit.dropin against a plain statement of causal-conv1d's contract, and inside real models."""

import inspect
import itertools
import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import labkit
from labkit._runtime import launch
from labkit.bench.suites.conv1d import dropin_cases
from labkit.dropin import causal_conv1d_fn, causal_conv1d_update
from labkit.dropin.convolve import causal_conv1d_bwd_function, causal_conv1d_fwd_function
from labkit.dropin.varlen import causal_conv1d_varlen_states
from labkit.sim import relative_error
from tests.caches import forget

close = partial(assert_close, rtol=1e-4, atol=1e-5)


def plain_fn(x, weight, bias=None, seq_idx=None, initial_states=None, activation=None):
    """The result and the final states. A tap counts if its token has the output's id."""
    (batch, channels, steps), kept = x.shape, weight.shape[1] - 1
    before = x.new_zeros(batch, channels, kept) if initial_states is None else initial_states
    inputs = torch.cat([before, x], 2)
    terms = torch.stack([inputs[..., j : j + steps] for j in range(kept + 1)], 3).double()
    if seq_idx is not None:
        ids = torch.cat([seq_idx[:, :1].expand(-1, kept), seq_idx], 1).unfold(1, kept + 1, 1)
        terms = terms * (ids == seq_idx[..., None])[:, None]
    y = (terms * weight[:, None]).sum(3) + (0 if bias is None else bias[:, None])
    y = F.silu(y) if activation else y
    y = y if seq_idx is None else y * (seq_idx >= 0)[:, None]
    return y.to(x.dtype), inputs[..., steps:].to(x.dtype)


def plain_update(x, state, weight, bias=None, activation=None, seen=None, rows=None):
    """One sequence and one token at a time."""
    tokens = x[..., None] if x.ndim == 2 else x
    y, length, kept = torch.zeros_like(tokens), state.shape[2], weight.shape[1] - 1
    for b, t in itertools.product(range(len(x)), range(tokens.shape[2])):
        if (row := b if rows is None else int(rows[b])) < 0:
            continue
        token, oldest = tokens[b, :, t, None], 0 if seen is None else int(seen[b]) + t
        history = state[row].roll(-oldest, 1)
        before = history[None, :, length - kept :]
        y[b, :, t] = plain_fn(token[None], weight, bias, None, before, activation)[0].flatten()
        history = torch.cat([history, token], 1)[:, 1:]
        state[row] = history if seen is None else history.roll(oldest + 1, 1)
    return y.view(x.shape)


@pytest.fixture
def randn(device):
    def make(*shape, layout="time", **options):
        """`layout` names the contiguous dimension; "slice" is channels, out of a wider tensor."""
        if layout == "time":
            return torch.randn(shape, device=device, **options)
        batch, channels, steps = shape
        if layout == "mamba":  # half of a projection that has channels slowest
            whole = torch.randn(2 * channels, batch, steps, device=device, **options)
            return whole[:channels].transpose(0, 1)
        if layout == "steps":  # time slowest
            return torch.randn(steps, batch, channels, device=device, **options).permute(1, 2, 0)
        wide = torch.randn(
            batch, steps, channels + 3 * (layout == "slice"), device=device, **options
        )
        return wide[..., -channels:].mT

    return make


@pytest.fixture
def ints(device):
    return partial(torch.tensor, dtype=torch.int32, device=device)


@pytest.fixture
def kernels(monkeypatch):
    """The names of the kernels that were launched. On a GPU, repeated calls are not listed."""
    names, call = [], launch.Plan.__call__

    def listed(plan, *tensors):
        names.append(plan._kernel.__name__)
        call(plan, *tensors)

    forget()
    monkeypatch.setattr(launch.Plan, "__call__", listed)
    return names


def assert_same_gradients(results, expected, leaves):
    close(results, expected)
    grads = [torch.randn_like(result) for result in results]
    close(*(torch.autograd.grad(outputs, leaves, grads) for outputs in (results, expected)))


def test_the_signatures_are_the_packages():
    assert labkit.dropin.causal_conv1d_fn is causal_conv1d_fn
    required = inspect.Parameter.empty
    wanted = {
        causal_conv1d_fn: {
            **dict.fromkeys(["x", "weight"], required),
            **dict.fromkeys(["bias", "seq_idx", "initial_states"]),
            "return_final_states": False,
            **dict.fromkeys(["final_states_out", "activation"]),
        },
        causal_conv1d_update: {
            **dict.fromkeys(["x", "conv_state", "weight"], required),
            **dict.fromkeys(["bias", "activation", "cache_seqlens", "conv_state_indices"]),
        },
    }
    for function, defaults in wanted.items():
        parameters = inspect.signature(function).parameters.values()
        assert [(p.name, p.default) for p in parameters] == list(defaults.items())


class TestFn:
    @pytest.mark.parametrize(
        ("layout", "steps", "width", "activation"),
        [("time", 9, 4, "swish"), ("channels", 2, 4, "silu"), ("slice", 19, 2, None)],
    )
    def test_results_states_and_gradients(self, randn, layout, steps, width, activation):
        leaves = (
            randn(2, 5, steps, layout=layout),
            randn(5, width),
            randn(5),
            randn(2, 5, width - 1),
        )
        x, weight, bias, state = (leaf.requires_grad_() for leaf in leaves)
        y, last = causal_conv1d_fn(x, weight, bias, None, state, True, None, activation)
        assert y.stride(2 if layout == "time" else 1) == last.stride(1) == 1
        assert_same_gradients((y, last), plain_fn(x, weight, bias, None, state, activation), leaves)

    @pytest.mark.parametrize("steps", [0, 1, 7])
    def test_the_history_is_zeros_by_default(self, randn, steps):
        x, weight = randn(2, 5, steps), randn(5, 4)
        close(causal_conv1d_fn(x, weight, return_final_states=True), plain_fn(x, weight))
        close(causal_conv1d_fn(x, weight), plain_fn(x, weight)[0])

    def test_one_buffer_carries_the_state_from_chunk_to_chunk(self, randn):
        x, weight, state = randn(2, 5, 6), randn(5, 4), randn(2, 5, 3)
        whole, final = plain_fn(x, weight, initial_states=state)
        for chunk, expected in zip(x.split(2, 2), whole.split(2, 2), strict=True):
            y, last = causal_conv1d_fn(chunk, weight, None, None, state, True, state)
            close(y, expected)
            assert last is state
        assert torch.equal(state, final)
        causal_conv1d_fn(x + 1, weight, final_states_out=state)
        assert torch.equal(state, final), "it is written only if it is returned"

    def test_gradients_pass_through_a_buffer_that_is_used_again(self, randn):
        weight, state = randn(5, 4).requires_grad_(), randn(2, 5, 3)
        for _ in range(2):
            x = randn(2, 5, 2).requires_grad_()
            expected = plain_fn(x, weight, initial_states=state)
            results = causal_conv1d_fn(x, weight, None, None, state, True, state)
            assert results[1].data_ptr() == state.data_ptr() and not state.requires_grad
            assert_same_gradients(results, expected, (x, weight))

    @pytest.mark.parametrize(
        ("layout", "ids"),
        [
            ("slice", [[0, 0, 0, 1, 2, 2, 2], [2, 2, 0, 0, 0, 0, 0]]),
            ("time", [[-1, -1, 5, 5, 3, -2, -1], [4, 4, -1, -1, -1, 4, 4]]),
            ("channels", [[0, 1, 2, 3, 4]]),
            ("channels", [[7], [7], [-1]]),
            ("channels", [[0, 0, -1, 0], [0, 1, 1, 0]]),
            ("mamba", [random.Random(row).choices([-1, 0, 1, 1], k=140) for row in range(2)]),
        ],
    )
    @pytest.mark.parametrize("stateful", [False, True])
    def test_seq_idx(self, randn, ints, layout, ids, stateful):
        x, weight, bias = randn(len(ids), 5, len(ids[0]), layout=layout), randn(5, 4), randn(5)
        states = [randn(len(ids), 5, 3)] * stateful
        leaves = [leaf.requires_grad_() for leaf in (x, weight, bias, *states)]
        arguments = x, weight, bias, ints(ids).T.contiguous().T, *states
        activation = None if layout == "time" else "silu"
        y = causal_conv1d_fn(*arguments, activation=activation)
        assert y.stride() == torch.empty_like(x).stride()
        assert_same_gradients([y], plain_fn(*arguments, activation=activation)[:1], leaves)

    def test_what_padding_holds_reaches_nothing(self, randn, ints):
        seq_idx, weight = ints([[0, 0, -1, 0, 1, -1]]), randn(5, 4).requires_grad_()
        x, dy = randn(1, 5, 6).requires_grad_(), randn(1, 5, 6)

        def results():
            y = causal_conv1d_fn(x, weight, seq_idx=seq_idx, activation="silu")
            return y, *torch.autograd.grad(y, [x, weight], dy)

        clean = results()
        x.data[..., 2::3] = dy[..., 2::3] = torch.nan
        assert all(map(torch.equal, results(), clean))

    @pytest.mark.parametrize(
        ("layout", "shape"),
        [
            ("mamba", (2, 4, 16)),
            ("mamba", (3, 4, 13)),
            ("mamba", (2, 3, 5)),
            ("mamba", (1, 4, 7)),
            ("steps", (3, 5, 6)),
        ],
    )
    def test_the_result_and_the_gradient_have_the_strides_of_empty_like(self, randn, layout, shape):
        leaves = [t.requires_grad_() for t in (randn(*shape, layout=layout), randn(shape[1], 4))]
        y = causal_conv1d_fn(*leaves, activation="silu")
        (dx,) = torch.autograd.grad(y, leaves[0], y, retain_graph=True)
        assert y.stride() == dx.stride() == torch.empty_like(leaves[0]).stride()
        assert_same_gradients([y], plain_fn(*leaves, activation="silu")[:1], leaves)

    def test_a_second_derivative_is_refused(self, randn):
        x = randn(2, 5, 3).requires_grad_()
        (dx,) = torch.autograd.grad(causal_conv1d_fn(x, randn(5, 4)).sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            dx.sum().backward()

    @pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
    def test_seq_idx_of_no_tokens(self, randn, shape):
        x = randn(shape[0], 5, shape[1])
        assert causal_conv1d_fn(x, randn(5, 4), seq_idx=x[:, 0].int()).shape == x.shape

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_the_result_has_the_dtype_of_x_under_autocast(self, randn, device, dtype):
        x, weight, state = randn(2, 5, 6, dtype=dtype), randn(5, 3).requires_grad_(), randn(2, 5, 2)
        with torch.autocast(device.type, torch.bfloat16):
            results = causal_conv1d_fn(x, weight, initial_states=state, return_final_states=True)
        assert_close(results, plain_fn(x, weight, initial_states=state))
        assert torch.autograd.grad(results[0].sum(), weight)[0].dtype == torch.float32


class TestThePassesOneByOne:
    @pytest.mark.parametrize(
        ("layout", "place"),
        [
            ("slice", lambda whole: whole.view(2, 19, 8)[:, :16, 2:6].mT),
            ("mamba", lambda whole: whole[:256].view(8, 2, 16)[:4].transpose(0, 1)),
            ("time", lambda whole: whole.view(2, 8, 19)[:, :4, :16]),
            ("time", lambda whole: whole.view(2, 19, 8)[:, :16, :4].mT),
            ("channels", lambda whole: whole.view(2, 8, 19)[:, 1:5, 3:]),
        ],
    )
    def test_dx_is_written_where_the_caller_says_and_nowhere_else(self, randn, layout, place):
        leaves = randn(2, 4, 16, layout=layout), randn(4, 3), randn(4), randn(2, 4, 2)
        x, weight, bias, state = (leaf.requires_grad_() for leaf in leaves)
        expected = plain_fn(x, weight, bias, None, state, "silu")
        last, whole = torch.empty_like(state), randn(304)
        y = causal_conv1d_fwd_function(x, weight, bias, None, state, last, True)
        close((y, last), expected)

        dy, dlast, before, dx = torch.randn_like(y), randn(2, 4, 2), whole.clone(), place(whole)
        found = causal_conv1d_bwd_function(x, weight, bias, dy, None, state, dlast, dx, True, True)
        close(found, torch.autograd.grad(expected, leaves, (dy, dlast)))
        place(before).copy_(dx)
        assert found[0] is dx and torch.equal(whole, before)

    def test_what_is_not_given_has_no_gradient(self, randn, ints):
        x, weight, dy = randn(1, 5, 4), randn(5, 4), randn(1, 5, 4)
        leaves, ids = [x.requires_grad_(), weight.requires_grad_()], ints([[0, 0, -1, 0]])
        expected = plain_fn(x, weight, None, ids)[0]
        close(causal_conv1d_fwd_function(x, weight, None, ids, None, None, False), expected)
        arguments = x, weight, None, dy, ids, None, None
        found = causal_conv1d_bwd_function(*arguments, None, False, False)
        close(found, (*torch.autograd.grad(expected, leaves, dy), None, None))
        with pytest.raises(ValueError, match="dx shares memory"):
            causal_conv1d_bwd_function(*arguments, dy, False, False)


def test_the_states_of_packed_sequences(device, ints):
    x = torch.arange(1.0, 8, device=device)[:, None].expand(7, 2)
    states = causal_conv1d_varlen_states(x, ints([0, 1, 1, 6]), 3)
    assert states[:, 1].tolist() == [[0, 0, 1], [0, 0, 0], [4, 5, 6]] and states.stride(1) == 1
    for offsets in ([0, 8], [0, 3, 2], [-1, 2]):
        with pytest.raises(ValueError, match="cu_seqlens must never fall, and must lie between"):
            causal_conv1d_varlen_states(x.cpu(), torch.tensor(offsets), 3)


class TestUpdate:
    @pytest.mark.parametrize("circular", [False, True])
    @pytest.mark.parametrize(
        ("width", "length", "steps"),
        [(4, 3, 1), (4, 4, 1), (2, 1, 3), (3, 13, 2), (4, 5, 5), (4, 4, 6), (1, 0, 2), (1, 2, 1)],
    )
    def test_any_state_length_and_any_number_of_tokens(
        self, randn, ints, width, length, steps, circular
    ):
        x, state = randn(3, 5, steps), randn(3, 5, length)
        rest = randn(5, width), randn(5), "swish", ints([0, 1, 22]) if circular else None
        expected_state = state.clone()
        close(causal_conv1d_update(x, state, *rest), plain_update(x, expected_state, *rest))
        assert torch.equal(state, expected_state)

    @pytest.mark.parametrize("circular", [False, True])
    @pytest.mark.parametrize("layout", ["time", "slice"])
    def test_indices_pick_rows_and_negative_ones_skip(self, randn, ints, layout, circular):
        x, state = randn(4, 5, 2, layout=layout), randn(6, 5, 4, layout=layout)
        seen = ints([2, -1, 9, 0]) if circular else None
        rest = randn(5, 3), randn(5), None, seen, ints([5, -1, 0, -7])
        expected_state = state.clone()
        y = causal_conv1d_update(x, state, *rest)
        close(y, plain_update(x, expected_state, *rest))
        assert torch.equal(state, expected_state) and y.stride() == torch.empty_like(x).stride()

    @pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float32])
    def test_decoding_gives_the_bits_of_one_call(self, randn, state_dtype):
        x, weight = randn(2, 5, 6, dtype=torch.bfloat16), randn(5, 4)
        first, state = causal_conv1d_fn(x[..., :2], weight, return_final_states=True)
        state = state.to(state_dtype)
        later = [causal_conv1d_update(x[..., t], state, weight) for t in range(2, 6)]
        assert torch.equal(torch.dstack([first, *later]), causal_conv1d_fn(x, weight))

    def test_it_is_one_launch_on_the_callers_own_tensors(self, randn):
        """Only such a call can be repeated without its checks."""
        x, state, weight = randn(2, 5), randn(2, 5, 4), randn(5, 4)
        token = launch.launches_seen.set(seen := [])
        y = causal_conv1d_update.__wrapped__(x, state, weight)
        launch.launches_seen.reset(token)
        ((_, tensors),) = seen
        assert {id(t) for t in tensors} == {id(t) for t in (x, state, weight, y, None)}

    def test_it_runs_with_gradients_on_and_refuses_only_the_backward(self, randn):
        x, state, weight = randn(2, 5), randn(2, 5, 3), randn(5, 4).requires_grad_()
        expected = plain_update(x, state.clone(), weight.detach())
        close(y := causal_conv1d_update(x, state, weight), expected)
        with pytest.raises(NotImplementedError, match="causal_conv1d_update has no backward"):
            y.sum().backward()

    @pytest.mark.parametrize(
        ("seen", "rows", "words"),
        [
            ([0, -5], [0, 1], "cache_seqlens is negative"),
            ([0, 0], [0, 300], "past conv_state's last row"),
            ([0, 0], [1, 1], "a row twice"),
            ([0] * 260, [*range(259), 257], "a row twice"),
        ],
    )
    def test_the_kernel_asserts_what_the_host_checks(self, monkeypatch, seen, rows, words):
        """That is all the check that indices on a GPU get."""
        monkeypatch.setattr(labkit.dropin.update, "_check_on_host", lambda *_: None)
        floats = torch.ones(len(rows), 2), torch.ones(300, 2, 1), torch.ones(2, 2)
        with pytest.raises(labkit.KernelError, match=words):
            causal_conv1d_update(*floats, None, None, torch.tensor(seen), torch.tensor(rows))

    @pytest.mark.gpu
    @pytest.mark.parametrize(
        ("mistake", "how", "words"),
        [
            ("pos[1] = -5", "eager", "cache_seqlens is negative"),
            ("slots[1] = 3", "eager", "past conv_state's last row"),
            ("slots[1] = 3", "compiled", "past conv_state's last row"),
            ("slots[1] = 2", "graph", "a row twice"),
        ],
    )
    def test_a_bad_index_fails_an_assertion(self, failing_step, mistake, how, words):
        call = "labkit.dropin.causal_conv1d_update(x.mT, ring.mT, weight, None, None, pos, slots)"
        assert words in failing_step(call, mistake, how)

    @pytest.mark.gpu
    def test_a_large_batch_with_padding_passes_the_assertions(self, randn):
        rows = torch.randperm(5000, device="cuda")[:3001]
        rows[::3] = -1
        x, state, weight = randn(3001, 40), randn(5000, 40, 3).zero_(), randn(40, 4)
        y = causal_conv1d_update(x, state, weight, None, None, rows.clone(), rows)
        close(y, x * weight[:, 3] * (rows >= 0)[:, None])

    @pytest.mark.sweep
    @pytest.mark.parametrize(("channels", "length", "steps"), [(256, 4, 1), (5, 11, 2), (40, 3, 5)])
    def test_it_compiles_and_no_warps_race(self, arch, channels, length, steps):
        x, state = torch.randn(1, channels, steps), torch.randn(1, channels, length)
        with labkit.simulate(arch=arch) as trace:
            causal_conv1d_update(x, state, torch.randn(channels, 4), activation="silu")
        assert trace.launches[0].compile(arch).spills == 0


def test_refusals_name_the_argument_and_write_nothing():
    x, weight, state = torch.randn(2, 5, 4), torch.randn(5, 4), torch.randn(2, 5, 3)
    ids, before = torch.zeros(2, 4, dtype=torch.int32), state.clone()
    both = [
        (NotImplementedError, {"activation": "gelu"}),
        (ValueError, {"x": x[0, 0]}),
        (TypeError, {"x": x.long()}),
        (ValueError, {"weight": weight[:, None]}),
        (ValueError, {"weight": torch.ones(5, 65)}),
        (ValueError, {"bias": torch.ones(4)}),
    ]
    whole = [
        (NotImplementedError, {"return_final_states": True, "seq_idx": ids}),
        (ValueError, {"seq_idx": ids[:1]}),
        (TypeError, {"seq_idx": ids.float()}),
        (ValueError, {"initial_states": state.mT}),
        (ValueError, {"final_states_out": state[:1], "return_final_states": True}),
    ]
    step = [
        (ValueError, {"conv_state": state[..., :2]}),
        (ValueError, {"conv_state": state[:1]}),
        (ValueError, {"conv_state": state[:1].expand(2, 5, 3)}),
        (TypeError, {"conv_state": state.half()}),
        (ValueError, {"x": state[..., 0]}),
        (TypeError, {"cache_seqlens": [0, 0]}),
        (ValueError, {"cache_seqlens": torch.tensor([0, -1])}),
        (ValueError, {"conv_state_indices": torch.tensor([0])}),
        (IndexError, {"conv_state_indices": torch.tensor([0, 2])}),
        (ValueError, {"conv_state_indices": torch.tensor([1, 1])}),
    ]
    update = partial(causal_conv1d_update, conv_state=state)
    for function, mistakes in ((causal_conv1d_fn, both + whole), (update, both + step)):
        for error, arguments in mistakes:
            with pytest.raises(error, match=rf"\b{next(iter(arguments))}\b"):
                function(**{"x": x, "weight": weight, **arguments})
    assert torch.equal(state, before)


def everything(x, weight, seq_idx, state, seen, rows):
    packed = causal_conv1d_fn(x, weight, seq_idx=seq_idx)
    y, _ = causal_conv1d_fn(packed, weight, None, None, state, True, state, "swish")
    shifted = causal_conv1d_update(y[..., 0], state, weight)
    return causal_conv1d_update(shifted, state, weight, None, None, seen, rows)


@pytest.fixture
def arguments(randn, ints):
    """Makes equal sets of arguments for `everything`."""
    floats = randn(2, 5, 3, layout="channels"), randn(5, 4)
    tensors = *floats, ints([[0, 1, 1], [0, 0, -1]]), randn(2, 5, 3), ints([1, 8]), ints([1, 0])
    return lambda: [tensor.clone() for tensor in tensors]


@pytest.mark.broad
def test_torch_compile(arguments, device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled, eager = arguments(), arguments()
    close(torch.compile(everything, fullgraph=True, backend=backend)(*compiled), everything(*eager))
    close(compiled, eager)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["update", "fn", "fn_backward", "varlen_states"])
def test_opcheck(arguments, ints, name):
    x, weight, seq_idx, state, _, _ = arguments()
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, weight[:, 0], state)]
    given = {
        "update": (x, state, weight, None, None, None, True),
        "fn": (*leaves, seq_idx, True, True),
        "fn_backward": (x.clone(), x, weight, None, state, seq_idx, x, None, True),
        "varlen_states": (weight, ints([0, 2, 5]), 3),
    }[name]
    report = torch.library.opcheck(getattr(torch.ops.labkit, f"causal_conv1d_{name}"), given)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_cuda_graph_captures_every_form(arguments):
    graphed, eager, graph = arguments(), arguments(), torch.cuda.CUDAGraph()
    everything(*arguments())
    with torch.cuda.graph(graph):
        y = everything(*graphed)
    for _ in range(3):
        graph.replay()
        assert torch.equal(y, everything(*eager))
        for _, _, seq_idx, _, seen, _ in (graphed, eager):
            seq_idx.copy_(seq_idx.flip(1))
            seen += 1


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["time", "channels"])
@pytest.mark.parametrize("length", [3, 4, 21])
def test_a_large_batch_shifts_without_a_race(randn, layout, length):
    x, weight = randn(96, 2056, 30, layout="channels"), randn(2056, 4)
    state = randn(96, 2056, length, layout=layout).zero_()
    ys = [causal_conv1d_update(x[..., t], state, weight) for t in range(30)]
    assert torch.equal(torch.dstack(ys), causal_conv1d_fn(x, weight))
    assert torch.equal(state, x[..., -length:])


@pytest.fixture(params=["mamba2", "lfm2"])
def family(request):
    pytest.importorskip("transformers")
    small = {"vocab_size": 64, "hidden_size": 16, "initializer_range": 0.3, "eos_token_id": None}
    whole, sizes = {
        "mamba2": (dropin_cases.MAMBA2, {"num_heads": 4, "head_dim": 8, "state_size": 4}),
        "lfm2": (dropin_cases.LFM2, {"intermediate_size": 32, "num_attention_heads": 8}),
    }[request.param]
    return replace(whole, config=whole.config | small | sizes)


def on_both_paths(family, kernels, work):
    """What `work` gives on labkit and on the model's PyTorch path, which must not use labkit."""
    with family.using(family.pytorch_path()):
        expected = work()
    assert not kernels
    with family.using(labkit.dropin):
        return work(), expected


class TestInHuggingFaceModels:
    @pytest.mark.sweep
    @pytest.mark.parametrize("autocast", [False, True])
    def test_logits_and_gradients(self, autocast, family, kernels, device):
        model = family.build(device, torch.float32).train()
        tokens = torch.randint(64, (2, 11), device=device)

        def train():
            with torch.autocast(device.type, torch.bfloat16) if autocast else nullcontext():
                output = model(tokens, labels=tokens, use_cache=False)
            return output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))

        assert relative_error(*on_both_paths(family, kernels, train)) < (0.25 if autocast else 1e-3)
        assert sum("backward" in name for name in kernels) == 2

    @pytest.mark.parametrize("prompt", [5, pytest.param(1, marks=pytest.mark.broad)])
    def test_generated_tokens(self, prompt, family, kernels, device):
        model = family.build(device, torch.float32).eval()
        tokens = torch.randint(2, 64, (2, prompt), device=device)
        mask = torch.ones_like(tokens)
        mask[0, : prompt // 2] = 0
        options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        generate = partial(model.generate, tokens, attention_mask=mask, do_sample=False, **options)
        ours, theirs = on_both_paths(family, kernels, generate)
        assert torch.equal(ours.sequences, theirs.sequences)
        assert relative_error(ours.logits, theirs.logits) < 1e-3
        assert kernels.count("step_kernel") >= (2 * 5 if device.type == "cpu" else 1)

    @pytest.mark.broad
    @pytest.mark.parametrize("make", ["training", "decoding", "layer_decoding"])
    def test_the_methods_of_a_benchmark_agree(self, make, family, kernels, device):
        case = getattr(dropin_cases, make)(family, 2, 8)
        inputs = case.inputs(device)
        expected = case.expected(*inputs)
        for method in case.methods[:2]:
            kernels.clear()
            assert relative_error(method.prepare(*inputs)(), expected) <= case.tolerance
            assert bool(kernels) == (method.role == "labkit")
