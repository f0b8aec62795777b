import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.sim.profile.occupancy import occupancy
from tools.counter_cases import CASES

RUNS = json.loads(Path(__file__).with_name("data").joinpath("counters.json").read_text())
MEASURED = RUNS.get(f"{triton.__version__} sm_90", {}).get("cases")
COUNTERS = ("load_requests", "load_sectors", "store_requests", "store_sectors")
INEXACT = {"loop, unrolled"}
QUICK = {
    "copy, odd length", "copy, block of 16", "transpose, odd", "gather, rows of 13", "loop",
    "stencil", "branches", "scalars", "dot, pipelined past the end", "shared bins, copies",
}  # fmt: skip


def launch_of(name):
    with labkit.simulate(strict=False) as trace:
        CASES[name]("cpu")
    return trace.launches[0]


def kinds(profile):
    return {remark.kind for remark in profile.remarks}


@pytest.mark.skipif(not MEASURED, reason="the counters have not been measured with this Triton")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.broad) for name in CASES]
)
def test_the_counts_are_nsight_computes(name):
    profile, measured = launch_of(name).profile("sm_90"), MEASURED[name]
    counted = {counter: getattr(profile, counter) for counter in COUNTERS}
    if name in INEXACT:
        assert "inexact" in kinds(profile)
    else:
        assert counted == {counter: measured[counter] for counter in COUNTERS}
    atomics = measured["atomic_requests"] + measured["reduction_requests"]
    assert sum(line.requests for line in profile.atomics) == atomics
    turns = sum(line.requests + line.bank_conflicts for line in profile.bins)
    assert turns == measured["shared_atomic_turns"]
    assert profile.occupancy.shared == measured["shared"]


def test_occupancy_is_the_drivers():
    limits = set()
    for run in RUNS.values():
        for case in run["cases"].values():
            fit = occupancy(SimpleNamespace(arch="sm_90", spills=0, **case), case["warps"])
            assert fit.programs_per_sm == case["programs_per_sm"]
            limits.add(fit.limited_by)
    assert limits == {"warps", "programs", "registers", "shared memory"}


def test_a_t4_reserves_no_shared_memory_and_allocates_it_256_bytes_at_a_time():
    kernel = SimpleNamespace(arch="sm_75", spills=0, registers=32, shared=4992)
    assert occupancy(kernel, 1).programs_per_sm == 65536 // 5120


def test_an_odd_copy_asks_for_more_sectors_than_it_touches(arch):
    launch = launch_of("copy, odd length")
    profile = launch.profile(arch)
    assert (launch.counts().sectors_loaded, profile.load_sectors) == (501, 2001)
    load, store = profile.lines
    assert (load.kind, load.argument, load.vector_bytes, store.kind) == ("load", "x", 4, "store")
    assert load.wanted == pytest.approx(0.25, abs=0.001) and "tl.load" in load.site.text
    assert profile.arch == arch and "mask depends on n=4001" in str(profile.remarks[0])


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("copy, stride 2", "strided", "8 bytes apart"),
        ("copy, float16", "not-vectorised", "fewer warps"),
        ("gather, rows of 13", "not-vectorised", "address depends on width=13"),
        ("gather, single floats", "scattered", "Sort the indices"),
        ("transpose, flat", "short-runs", "25%"),
        ("global atomics", "queue", "atomics queue on one address of y"),
        ("shared bins, few", "bank-conflicts", "copies="),
        ("copy", "small-grid", "4 of the 132 SMs"),
    ],
)
def test_a_remark_names_the_cause(name, kind, words):
    remarks = launch_of(name).profile().remarks
    assert any(remark.kind == kind and words in remark.text for remark in remarks)


@triton.jit
def scaled(x, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i)
    tl.store(y + i, values / tl.sum(values))


def test_a_misaligned_store_gets_a_remark_and_a_load_that_costs_nothing_gets_none():
    shifted = torch.ones(132 * 1024 + 1)[1:]
    with labkit.simulate() as trace:
        scaled[(132,)](shifted, shifted, 1024)
    assert "does not start on a multiple of 16" in trace.launches[0].profile().remarks[0].text
    assert kinds(launch_of("copy, odd offset").profile()) == {"small-grid"}


@triton.jit
def look_up(x, rows, y, WIDTH: tl.constexpr):
    i, c = tl.program_id(0) * 1024 + tl.arange(0, 1024)[:, None], tl.arange(0, WIDTH)
    tl.store(y + i * WIDTH + c, tl.load(x + tl.load(rows + i) * 8 + c))


@pytest.mark.parametrize(("width", "short"), [(1, []), (2, ["x"])])
def test_short_rows_get_a_remark_and_contiguous_wide_indices_get_none(width, short):
    x, y = torch.empty(2**16), torch.empty(2**25)
    rows = torch.randint(2**13, (2**24,), generator=torch.Generator().manual_seed(0))
    (launch,) = labkit.estimate(lambda: look_up[(2**14,)](x, rows, y, width)).launches
    remarks = [each.text for each in launch.profile.remarks if each.kind == "short-runs"]
    assert [text.split()[3] for text in remarks] == short


def test_a_good_kernel_gets_no_remark_and_a_huge_block_spills():
    x = torch.ones(132 * 512)
    with labkit.simulate() as trace:
        scaled[(132,)](x, x.clone(), 512)
        scaled[(1,)](x, x.clone(), 2**14, num_warps=1, maxnreg=64)
    good, huge = (launch.profile() for launch in trace.launches)
    assert not good.remarks and all(line.wanted == 1 for line in good.lines)
    assert "spills" in kinds(huge) and huge.occupancy.spills == trace.launches[1].compile().spills


@triton.jit
def either(x, y, which):
    i = tl.arange(0, 512)
    one, other = x + i, y + i
    tl.store(one, tl.load(one) if which > 0 else tl.load(other))
    tl.store(other, i)


@pytest.mark.parametrize("which", [0, 2])
def test_two_branches_that_the_compiler_merges_each_keep_their_load(which):
    with labkit.simulate() as trace:
        either[(1,)](*torch.ones(2, 1024), which)
    assert trace.launches[0].profile().load_sectors == 64


def test_the_tma_is_listed_apart_where_there_is_one():
    launch = launch_of("descriptor")
    hopper, ampere = launch.profile("sm_90"), launch.profile("sm_80")
    assert [(line.kind, line.bytes) for line in hopper.apart] == [("TMA load", 4096)]
    assert (hopper.load_sectors, ampere.lines[0].bytes, ampere.apart) == (0, 4096, [])


def test_where_the_cpu_put_a_tensor_makes_no_difference():
    raw = torch.ones(2048).numpy()
    x = torch.from_numpy(raw[4:1028])  # a storage that starts in the middle of a sector
    with labkit.simulate() as trace:
        scaled[(1,)](x, x.clone(), 1024)
    assert trace.launches[0].profile().load_sectors == 128


def test_it_prints_as_tables_and_names_stay_text():
    profile = launch_of("shared bins, few").profile()
    profile.lines[0].argument = "<b>x"
    text, page = str(profile), profile._repr_html_()
    for shown in (text, page):
        assert all(words in shown for words in ("sectors", "bank conflicts", "limited by warps"))
    assert "&lt;b&gt;x" in page and page.count("<table") == 3
    assert max(map(len, text.splitlines())) <= 100
