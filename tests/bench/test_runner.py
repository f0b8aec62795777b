import pytest
import torch

import labkit
from labkit import bench
from labkit.bench.runner import error_of
from labkit.lessons.atomics import benchmarks as atomics
from labkit.lessons.barriers import benchmarks as barriers
from labkit.lessons.basics import benchmarks as basics
from labkit.lessons.conv1d import benchmarks as conv1d
from labkit.lessons.conv1d import model_cases
from labkit.lessons.gather import benchmarks as gather
from labkit.lessons.tiles import benchmarks as tiles
from labkit.lessons.tiles import native

SMALL = [
    basics._case("small", 100, "wall"),
    conv1d.shared_weights(8, 16, 4, "shared"),
    conv1d.per_channel((2, 8, 16), "per-channel"),
    conv1d.shared_gradients(8, 16, 4, "shared-backward"),
    model_cases.forward("by-time", (2, 8, 16), by_time=True),
    model_cases.gradients("backward", (2, 8, 16)),
    *(model_cases.packed((2, 8, 16), 1, 5), model_cases.step(3, 16, "wall")),
    *gather.random_rows("rows", 8, 16, 24, torch.float32, None),
    tiles.transpose("transpose", (8, 12), torch.float32, None),
    *(tiles.copy(8), tiles.one_program(32), tiles.library_copy(8), tiles.library_matmul(16)),
    *(atomics.bincount("bincount", 3000, 16, 8), atomics.diagonals("diagonals", 2, 16)),
    *(atomics.position_table(2, 128), atomics.orderings(1, 64)),
    *(barriers.scan("scan", (512,)), barriers.stencil(32, 1, count=5, programs=3)),
]


def test_one_bad_element_is_enough():
    expected = torch.full((1000,), 4.0)
    result = expected.clone()
    assert error_of(result, expected) == 0
    result[7] = 5
    assert error_of(result, expected) == 0.25
    assert error_of((expected, result), (expected, expected)) == 0.25
    assert error_of((expected,), (expected, expected)) == error_of(None, expected) == torch.inf
    result[7] = torch.nan
    assert error_of(result, expected) == torch.inf
    assert error_of(expected[:1], expected) == error_of(expected.half(), expected) == torch.inf


@pytest.mark.filterwarnings("ignore:.*make_block_ptr is deprecated")
@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_the_methods_of_a_case_agree(case, device):
    inputs = case.inputs(device)
    expected = case.expected(*inputs)
    for method in case.methods:
        missing = method.package or (method.name == tiles.THEIRS and not native.AVAILABLE)
        missing = missing or (method.name == barriers.GRAPH and device.type == "cpu")
        if not missing and method.name != "torch.compile":
            assert error_of(method.prepare(*inputs)(), expected) <= case.tolerance, method.name


@pytest.mark.gpu
@pytest.mark.parametrize("clock", ["device", "held", "graph", "wall", "enqueue"])
def test_only_right_answers_are_timed(clock):
    def missing(x):
        raise ModuleNotFoundError("No module named 'rival'")

    methods = {
        "right": lambda x: lambda: x * 2,
        "writes nothing": lambda x: lambda: torch.empty_like(x),
        "wasteful": lambda x: lambda: x.clone() * 2,
        "broken": lambda x: lambda: x[None, 1, 2],
        "absent": missing,
    }
    case = bench.Case(
        "test",
        "double",
        "double",
        bytes=2**23,
        inputs=lambda device: (torch.randn(2**20, device=device),),
        expected=lambda x: x + x,
        methods=[bench.Method(name, "peer", prepare) for name, prepare in methods.items()],
        clock=clock,
    )
    records = list(bench.measure(case))
    assert [r.status for r in records] == ["ok", "ok", "wrong", "ok", "failed", "missing"]
    assert [r.median_us is not None for r in records] == [r.status == "ok" for r in records]
    assert (records[1].extra_bytes, records[3].extra_bytes) == (0, 2**22)
    assert {r.versions["triton-labkit"] for r in records} == {labkit.__version__}
