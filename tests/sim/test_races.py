import itertools
import random

import pytest
import torch
import triton
import triton.language as tl

import labkit

SEEDS = range(8)


def ints(n):
    return torch.zeros(n, dtype=torch.int32)


def kinds(kernel, programs, *args, seed=0, **meta):
    with labkit.simulate(seed, strict=False) as trace:
        kernel[(programs,)](*args, **meta)
    return [finding.kind for finding in trace.findings]


@triton.jit
def increment(total_ptr):
    old = tl.load(total_ptr)
    tl.store(total_ptr, old + 1)


@pytest.mark.parametrize("resident", [1, 132])
def test_load_add_store_is_a_race_even_when_nothing_is_lost(resident):
    with pytest.raises(labkit.RaceError) as caught, labkit.simulate(resident=resident):
        increment[(2,)](ints(1))
    error = caught.value
    assert (error.argument, error.index, set(error.programs)) == ("total_ptr", (0,), {0, 1})
    assert "programs 0 and 1 race on total_ptr[0]" in str(error)
    assert "old = tl.load(total_ptr)" in str(error)
    assert "tl.store(total_ptr, old + 1)" in str(error)


def test_without_strict_updates_are_really_lost_and_a_seed_repeats():
    def run(seed):
        total = ints(1)
        with labkit.simulate(seed, strict=False) as trace:
            increment[(32,)](total)
        assert trace.findings[0].kind == "race"
        return total.item(), [access.program for access in trace.launches[0].accesses]

    assert run(3) == run(3)
    assert run(3)[1] != run(4)[1]
    assert all(run(seed)[0] < 32 for seed in SEEDS)


def test_a_launch_boundary_orders_everything():
    total = ints(1)
    with labkit.simulate() as trace:
        for _ in range(3):
            increment[(1,)](total)
    assert (total.item(), trace.findings) == (3, [])


@triton.jit
def hand_over(
    data_ptr, flag_ptr, out_ptr, SET: tl.constexpr, GET: tl.constexpr, SCOPE: tl.constexpr
):
    if tl.program_id(0) == 0:
        tl.store(data_ptr, 42)
        tl.atomic_xchg(flag_ptr, 1, sem=SET, scope=SCOPE)
    else:
        if GET == "volatile":
            while tl.load(flag_ptr, volatile=True) == 0:
                pass
        else:
            while tl.atomic_add(flag_ptr, 0, sem=GET, scope=SCOPE) == 0:
                pass
        tl.store(out_ptr, tl.load(data_ptr))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("set_", "get", "scope", "argument", "advice"),
    [
        ("release", "relaxed", "gpu", "data_ptr", 'sem="acquire"'),
        ("release", "volatile", "gpu", "data_ptr", 'sem="acquire"'),
        ("relaxed", "acquire", "gpu", "data_ptr", 'sem="release"'),
        ("acquire", "release", "sys", "data_ptr", 'sem="release"'),
        ("release", "acquire", "cta", None, 'scope="cta"'),
    ],
)
def test_a_weak_flag_is_a_race_on_every_schedule(seed, set_, get, scope, argument, advice):
    with pytest.raises(labkit.RaceError, match=advice) as caught, labkit.simulate(seed) as trace:
        hand_over[(2,)](ints(1), ints(1), ints(1), set_, get, scope)
    if argument:
        assert caught.value.argument == argument
        assert len(trace.findings) == 1, "the flag itself is atomic on both sides"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("sems", [("release", "acquire"), ("acq_rel", "acq_rel"), (None, None)])
def test_release_and_acquire_hand_over(seed, sems):
    out = ints(1)
    assert kinds(hand_over, 2, ints(1), ints(1), out, *sems, "gpu", seed=seed) == []
    assert out.item() == 42


@pytest.mark.parametrize("seed", SEEDS)
def test_a_release_publishes_only_what_came_before_it(seed):
    @triton.jit
    def too_early(data_ptr, flag_ptr):
        if tl.program_id(0) == 0:
            tl.atomic_xchg(flag_ptr, 1)
            tl.store(data_ptr, 42)
        else:
            while tl.atomic_add(flag_ptr, 0) == 0:
                pass
            tl.load(data_ptr)

    assert kinds(too_early, 2, ints(1), ints(1), seed=seed) == ["race"]


@triton.jit
def locked_add(cells_ptr, lock_ptr, SEM: tl.constexpr):
    i = tl.arange(0, 64)
    while tl.atomic_cas(lock_ptr, 0, 1, sem=SEM) == 1:
        pass
    tl.store(cells_ptr + i, tl.load(cells_ptr + i) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0, sem="release")


@pytest.mark.parametrize("seed", range(3))
def test_a_lock(seed):
    cells = ints(64)
    assert kinds(locked_add, 200, cells, ints(1), "acquire", seed=seed) == []
    assert cells.tolist() == [200] * 64
    assert set(kinds(locked_add, 4, cells, ints(1), "relaxed", seed=seed)) == {"race"}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_last_program_may_read_what_all_the_others_added(seed):
    @triton.jit
    def last_one_out(sum_ptr, count_ptr, out_ptr, SEM: tl.constexpr):
        tl.atomic_add(sum_ptr, tl.program_id(0), sem="relaxed")
        if tl.atomic_add(count_ptr, 1, sem=SEM) == tl.num_programs(0) - 1:
            tl.store(out_ptr, tl.load(sum_ptr))

    out = ints(1)
    assert kinds(last_one_out, 10, ints(1), ints(1), out, "acq_rel", seed=seed) == []
    assert out.item() == 45
    assert kinds(last_one_out, 10, ints(1), ints(1), out, "release", seed=seed) == ["race"]


@triton.jit
def scatter(out_ptr, index_ptr, value_ptr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + tl.load(index_ptr + i), tl.load(value_ptr + i))


def test_storing_the_same_value_is_listed_and_does_not_raise():
    with labkit.simulate() as trace:
        scatter[(50,)](torch.zeros(1), ints(50), torch.full((50,), torch.nan), 1)
    assert [finding.kind for finding in trace.findings] == ["same-value"]


@pytest.mark.parametrize("seed", SEEDS)
def test_one_other_value_among_many_equal_ones_is_a_race(seed):
    values = torch.ones(20)
    values[seed] = 2
    assert kinds(scatter, 20, torch.zeros(1), ints(20), values, 1, seed=seed)[0] == "race"


def test_lanes_of_one_store():
    index = torch.tensor([0, 2, 1, 2])
    with pytest.raises(labkit.RaceError, match="several lanes") as caught, labkit.simulate():
        scatter[(1,)](torch.zeros(3), index, torch.arange(4.0), 4)
    assert caught.value.index == (2,)
    assert kinds(scatter, 1, torch.zeros(3), index, torch.ones(4), 4) == []


def test_two_arguments_over_the_same_memory():
    @triton.jit
    def shift(dst_ptr, src_ptr):
        tl.store(dst_ptr + tl.program_id(0), tl.load(src_ptr + tl.program_id(0)))

    x = torch.arange(4.0)
    assert kinds(shift, 4, x, x) == []
    assert set(kinds(shift, 3, x[:3], x[1:])) == {"race"}


def test_accesses_of_different_widths():
    @triton.jit
    def mixed(x_ptr, byte):
        if tl.program_id(0) == 0:
            tl.store(x_ptr, 1)
        else:
            tl.load(x_ptr.to(tl.pointer_type(tl.int8)) + byte)

    assert kinds(mixed, 2, ints(2), 3) == ["race"]
    assert kinds(mixed, 2, ints(2), 4) == []


@triton.jit
def scripted(x_ptr, script_ptr, STEPS: tl.constexpr):
    for step in tl.static_range(STEPS):
        at = script_ptr + (tl.program_id(0) * STEPS + step) * 3
        op, cell, value = tl.load(at), x_ptr + tl.load(at + 1), tl.load(at + 2)
        if op == 0:
            tl.load(cell)
        elif op == 1:
            tl.store(cell, value)
        elif op == 2:
            tl.atomic_add(cell, 1, sem="relaxed")
        else:
            tl.atomic_add(cell, 1, sem="acq_rel")


@pytest.mark.parametrize("seed", range(150))
def test_random_programs_against_the_definition(seed):
    """The definition, by brute force: every pair, and the transitive closure of the order."""
    rng = random.Random(seed)

    def instruction():
        if rng.random() < 0.6:
            return [rng.choice([2, 3, 3, 3]), 2, 0]
        return [rng.choice([0, 0, 1, 1, 2]), rng.randrange(2), rng.randrange(2)]

    script = torch.tensor([[instruction() for _ in range(4)] for _ in range(3)], dtype=torch.int32)
    with labkit.simulate(seed, resident=rng.randint(1, 3), strict=False) as trace:
        scripted[(3,)](ints(3), script, 4)
    pending = [iter(rows) for rows in script.tolist()]
    events = [(a.program, *next(pending[a.program])) for a in trace.launches[0].select("x_ptr")]
    after = []
    for p, op, cell, _ in events:
        direct = [
            i
            for i, e in enumerate(events[: len(after)])
            if e[0] == p or (e[1], e[2]) == (3, cell) == (op, cell)
        ]
        after.append(set(direct).union(*(after[i] for i in direct)))
    racy = any(
        a[2] == b[2]
        and i not in after[j]
        and max(a[1], b[1]) > 0
        and min(a[1], b[1]) < 2
        and not (a[1] == b[1] == 1 and a[3] == b[3])
        for (i, a), (j, b) in itertools.combinations(enumerate(events), 2)
    )
    assert any(finding.kind == "race" for finding in trace.findings) == racy
