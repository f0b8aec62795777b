"""A call of each operation, and a GPU for the launch caches that needs no GPU."""

import ctypes
from typing import NamedTuple

import pytest
import torch

import labkit
from labkit._runtime import indices, launch, layout, simulated
from tests.caches import forget


class Call(NamedTuple):
    name: str
    tensors: dict
    options: dict
    differentiable: tuple = ()
    writes: str | None = None

    def __call__(self, *tensors, module=labkit):
        arguments = dict(zip(self.tensors, tensors, strict=True))
        return getattr(module, self.name)(**arguments, **self.options)

    def fresh(self):
        return [tensor.clone() for tensor in self.tensors.values()]

    def expected(self, *tensors):
        return self(*(tensors or self.fresh()), module=labkit.reference)


def calls(device):
    def data(*shape):
        return torch.randint(1, 9, shape, device=device).float()

    def index(*values):
        return torch.tensor(values, device=device)

    conv = {"weight": data(4, 3), "bias": data(4)}
    packed = {"x": data(5, 4), **conv, "state": data(2, 2, 4), "cu_seqlens": index(0, 2, 5)}
    step = {"x": data(2, 1, 4), "ring": data(3, 2, 4), "pos": index(5, 1), "slots": index(2, 0)}
    copy = {"dst": data(4, 3), "dst_rows": index(3, 0), "src": data(5, 3), "src_rows": index(4, 1)}
    return [
        Call("causal_conv1d", packed, {}, ("x", "weight", "bias", "state")),
        Call("causal_conv1d_step", step | conv, {}, writes="ring"),
        Call("gather_rows", {"src": data(5, 3), "rows": index(4, 1, 4)}, {}, ("src",)),
        Call("copy_rows", copy, {}, writes="dst"),
        Call("copy_tiles", {"dst": data(4, 3), "src": data(4, 3)}, {}, writes="dst"),
        Call("transpose", {"x": data(4, 3)}, {}, ("x",)),
        Call("bincount", {"index": index(2, 0, 2), "weights": data(3)}, {"bins": 4}, ("weights",)),
        Call("diagonal_sums", {"grad": data(2, 3, 4)}, {}),
        Call("cumsum", {"x": data(2, 5)}, {}, ("x",)),
    ]


@pytest.fixture(params=[call.name for call in calls("cpu")])
def call(request, device):
    return next(call for call in calls(device) if call.name == request.param)


@pytest.fixture(params=[call.name for call in calls("cpu") if call.differentiable])
def differentiable_call(request, device):
    return next(call for call in calls(device) if call.name == request.param)


@pytest.fixture
def launches(device, monkeypatch):
    """How each launch went: through "triton", or "direct". The caches start empty.

    With no GPU, CPU tensors take the GPU's path. Its direct launcher is then the simulator, given
    nothing but the addresses, so a cache that repeats the wrong launch gives a wrong result.
    """
    log, through_triton, real_launcher = [], launch.Plan._through_triton, launch.direct_launcher

    def first(plan, tensors):
        log.append("triton")
        if device.type == "cuda":
            return through_triton(plan, tensors)
        with labkit.simulate():
            through_triton(plan, tensors)
        forms = [
            t if t is None else (t.dtype, t.shape, t.stride(), layout.extent(t)) for t in tensors
        ]
        return plan, forms

    def at_address(address, form):
        dtype, shape, strides, size = form
        memory = (ctypes.c_char * size).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)

    def direct_launcher(compiled, *rest):
        def simulated_launcher(addresses):
            plan, forms = compiled
            pairs = zip(addresses, forms, strict=True)
            with labkit.simulate():
                through_triton(plan, [form and at_address(at, form) for at, form in pairs])

        launcher = real_launcher(compiled, *rest) if device.type == "cuda" else simulated_launcher
        return lambda addresses: (log.append("direct"), launcher(addresses))

    def in_range(*arguments, on_host=indices.in_range):
        if (seen := launch.launches_seen.get()) is not None:
            seen.append((None, ()))  # on a GPU, validating or uploading indices takes a launch
        return on_host(*arguments)

    monkeypatch.setattr(launch.Plan, "_through_triton", first)
    monkeypatch.setattr(launch, "direct_launcher", direct_launcher)
    if device.type == "cpu":
        monkeypatch.setattr(indices, "in_range", in_range)
        monkeypatch.setattr(simulated, "takes", lambda _: simulated.session() is not None)
        monkeypatch.setattr(launch, "current_device", lambda: -1)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    forget()
    yield log
    forget()
