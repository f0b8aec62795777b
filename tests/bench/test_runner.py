from dataclasses import replace

import pytest
import torch

import labkit
from labkit import bench, cli
from labkit.bench import runner
from labkit.bench.suites.conv1d import model_cases
from labkit.lessons.atomics import benchmarks as atomics
from labkit.lessons.barriers import benchmarks as barriers
from labkit.lessons.basics import benchmarks as basics
from labkit.lessons.conv1d import benchmarks as conv1d
from labkit.lessons.gather import benchmarks as gather
from labkit.lessons.tiles import benchmarks as tiles
from labkit.lessons.tiles import native
from labkit.sim import comparison, relative_error

SMALL = [
    basics._case("small", 100, "wall"),
    conv1d.shared_weights(8, 16, 4, "shared"),
    model_cases.forward("per-channel", (2, 8, 16)),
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
    assert relative_error(result, expected) == 0
    result[7] = 5
    assert relative_error(result, expected) == 0.25
    assert relative_error((expected, result), (expected, expected)) == 0.25
    assert (
        relative_error((expected,), (expected, expected))
        == relative_error(None, expected)
        == torch.inf
    )
    result[7] = torch.nan
    assert relative_error(result, expected) == torch.inf
    assert (
        relative_error(expected[:1], expected)
        == relative_error(expected.half(), expected)
        == torch.inf
    )


@pytest.mark.filterwarnings("ignore:.*make_block_ptr is deprecated")
@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_the_methods_of_a_case_agree(case, device):
    inputs = case.inputs(device)
    expected = case.expected(*inputs)
    for method in case.methods:
        missing = method.package or (method.name == tiles.THEIRS and not native.AVAILABLE)
        missing = missing or (method.name == barriers.GRAPH and device.type == "cpu")
        if not missing and method.name != "torch.compile":
            assert relative_error(method.prepare(*inputs)(), expected) <= case.tolerance, (
                method.name
            )


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64])
def test_a_large_result_is_compared_a_part_at_a_time(dtype, monkeypatch):
    sizes, whole = [], comparison.absolute_errors
    monkeypatch.setattr(comparison, "_AT_A_TIME", 100)
    monkeypatch.setattr(
        comparison, "absolute_errors", lambda *pair: sizes.append(pair[0].numel()) or whole(*pair)
    )
    expected = torch.arange(1001, dtype=dtype).expand(2, -1).T
    result = expected.clone()
    result[500, 1] += 250
    assert relative_error(result, expected) == 0.25
    assert sum(sizes) == result.numel() and max(sizes) <= 100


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


def too_large(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.25 GiB.")


@pytest.fixture
def small_card(monkeypatch):
    """A card that times everything at 100 µs and finds it right, if it gets that far."""
    answers = {"is_available": True, "current_device": 0, "get_device_name": "RTX 4060"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(runner, "_plain_copy", lambda *_: None)
    monkeypatch.setattr(runner, "_checked", lambda record, *_: record)
    monkeypatch.setattr(runner, "_timed", lambda record, _: replace(record, median_us=100.0))
    methods = [bench.Method(name, "labkit", lambda: None) for name in "ab"]
    return bench.Case("basics", "fits", "fits", 8, lambda _: (), lambda: None, methods, target=0.5)


@pytest.mark.parametrize(
    ("where", "statuses"),
    [
        ("copy", "skipped ok ok"),
        ("inputs", "ok skipped skipped"),
        ("expected", "ok skipped skipped"),
        ("method", "ok skipped ok"),
    ],
)
def test_what_does_not_fit_is_skipped_and_the_next_case_is_measured(
    small_card, where, statuses, monkeypatch, capsys, tmp_path
):
    large = replace(small_card, name="large", bytes=2**40)
    if where == "copy":
        monkeypatch.setattr(runner, "_plain_copy", lambda size, _: size > 8 and too_large())
    elif where == "method":
        large = replace(large, methods=[bench.Method("a", "labkit", too_large), large.methods[1]])
    else:
        large = replace(large, **{where: too_large})
    monkeypatch.setattr(
        cli, "all_cases", lambda _: {"basics/large": large, "basics/fits": small_card}
    )
    assert cli.main(["bench", "--out", str(tmp_path / "book")]) == 0
    records = bench.read(tmp_path / "book")
    assert [r.status for r in records] == [*statuses.split(), "ok", "ok", "ok"]
    assert {r.run_size for r in records} == {3}
    out = capsys.readouterr().out
    assert "this GPU ran out of memory" in out and "target" not in out


def test_a_mistake_in_the_set_up_is_a_failure_and_no_skip(small_card):
    _, first, _ = bench.measure(replace(small_card, inputs=lambda _: 1 / 0))
    assert (first.status, first.median_us) == ("failed", None)
    assert "making the inputs" in first.reason and "ZeroDivisionError" in first.reason


@pytest.mark.gpu
def test_inputs_too_large_for_this_card_are_skipped():
    case = replace(SMALL[0], inputs=lambda device: (torch.empty(2**42, device=device),))
    assert [record.status for record in bench.measure(case)] == ["ok", "skipped", "skipped"]
    assert {record.status for record in bench.measure(SMALL[0])} == {"ok"}
