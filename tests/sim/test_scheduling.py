import pytest
import torch
import triton
import triton.language as tl

import labkit


def ints(n):
    return torch.zeros(n, dtype=torch.int32)


@triton.jit
def barrier(count_ptr):
    tl.atomic_add(count_ptr, 1)
    while tl.atomic_add(count_ptr, 0) < tl.num_programs(0):
        pass


@triton.jit
def ticket(count_ptr, order_ptr):
    tl.store(order_ptr + tl.atomic_add(count_ptr, 1), tl.program_id(0))


def test_a_barrier_finishes_when_every_program_is_resident():
    count = ints(1)
    with labkit.simulate():
        barrier[(132,)](count)
    assert count.item() == 132


@pytest.mark.parametrize("programs", [133, 100_000])
def test_a_deadlock_says_who_waits_where_and_who_never_started(programs):
    with pytest.raises(labkit.DeadlockError) as caught, labkit.simulate() as trace:
        barrier[(programs,)](ints(1))
    message = str(caught.value)
    assert "Waiting on count_ptr[0], which holds 132: programs 0 to 131" in message
    assert "while tl.atomic_add(count_ptr, 0) < tl.num_programs(0):" in message
    unstarted = "program 132." if programs == 133 else "programs 132 to 99999."
    assert f"Never started: {unstarted}" in message
    assert (caught.value.argument, caught.value.programs) == ("count_ptr", tuple(range(132)))
    assert len(trace.launches[0].accesses) < 30 * 132, "found without spinning"


def test_a_wait_that_counts_its_polls_is_still_a_deadlock():
    @triton.jit
    def wait(flags_ptr, polls_ptr):
        polls = 0
        seen = tl.zeros([4], tl.int32)
        while tl.min(seen) == 0:
            seen = tl.load(flags_ptr + tl.arange(0, 4), volatile=True)
            polls += 1
        tl.store(polls_ptr, polls)

    flags = torch.tensor([1, 1, 0, 1], dtype=torch.int32)
    words = r"flags_ptr\[0\] to flags_ptr\[3\], which hold 1, 1, 0, 1: program 0"
    with pytest.raises(labkit.DeadlockError, match=words), labkit.simulate():
        wait[(1,)](flags, ints(1))


def test_a_wait_that_gives_up_is_no_deadlock():
    @triton.jit
    def wait(flag_ptr, polls_ptr):
        polls = 0
        while tl.atomic_add(flag_ptr, 0) == 0 and polls < 300:
            polls += 1
        tl.store(polls_ptr, polls)

    polls = ints(1)
    with labkit.simulate():
        wait[(1,)](ints(1), polls)
    assert polls.item() == 300


def test_two_locks_taken_in_opposite_orders_deadlock_on_some_schedules():
    @triton.jit
    def both(locks_ptr):
        for i in range(2):
            while tl.atomic_xchg(locks_ptr + (i ^ tl.program_id(0)), 1) == 1:
                pass
        tl.atomic_xchg(locks_ptr + tl.arange(0, 2), 0)

    stuck = []
    for seed in range(20):
        try:
            with labkit.simulate(seed):
                both[(2,)](ints(2))
        except labkit.DeadlockError as error:
            stuck.append(str(error))
    assert 0 < len(stuck) < 20
    assert "locks_ptr[1], which holds 1: program 0" in stuck[0]
    assert "locks_ptr[0], which holds 1: program 1" in stuck[0]


def test_programs_start_in_id_order_unless_shuffled():
    def order(**options):
        result = ints(16)
        with labkit.simulate(resident=1, **options):
            ticket[(16,)](ints(1), result)
        return result.tolist()

    assert order() == order(seed=1) == list(range(16))
    assert order(shuffle=True) == order(shuffle=True) != order(shuffle=True, seed=1)
    assert sorted(order(shuffle=True)) == order() != order(shuffle=True)


def test_resident_limits_how_many_overlap():
    with labkit.simulate(resident=3) as trace:
        ticket[(40,)](ints(1), ints(40))
    alive = most = 0
    for access in trace.launches[0].accesses:
        alive += 1 if access.kind == "atomic" else -1
        most = max(most, alive)
    assert most == 3


@triton.jit
def forever(x_ptr, STEP: tl.constexpr):
    i = 0
    while i >= 0:
        i += STEP


def test_endless_loops():
    with pytest.raises(labkit.KernelError, match="endless loop"), labkit.simulate():
        forever[(1,)](ints(1), 0)
    stopped = pytest.raises(labkit.KernelError, match=r"100 times(.|\n)*while i >= 0")
    with stopped, labkit.simulate(max_steps=1000):
        forever[(1,)](ints(1), 1)


@pytest.mark.parametrize(
    ("programs", "trips", "limit"),
    [(1, 2**30, {"max_steps": 50}), (2**30, 1, {"max_steps": 50}), (1, 9, {"max_lanes": 64})],
)
def test_limits(programs, trips, limit):
    @triton.jit
    def busy(x_ptr, trips):
        for _ in range(trips):
            tl.load(x_ptr + tl.arange(0, 8))

    words = rf"past the simulator's limit \({next(iter(limit))}="
    with pytest.raises(labkit.KernelError, match=words), labkit.simulate(**limit):
        busy[(programs,)](ints(8), trips)


@pytest.mark.skipif(not hasattr(tl, "atomic_poll"), reason="this Triton has no tl.atomic_poll")
def test_tritons_own_poll():
    @triton.jit
    def relay(data_ptr, flag_ptr, value, TIMEOUT: tl.constexpr):
        if tl.program_id(0) == 0:
            tl.store(data_ptr, 5)
            tl.atomic_store(flag_ptr, 1)
        elif tl.atomic_poll(flag_ptr, value, timeout_ns=TIMEOUT):
            tl.store(data_ptr, tl.load(data_ptr) + 1)

    for value, timeout, expected in [(1, None, 6), (1, 10, 6), (2, 10, 5)]:
        data = ints(1)
        with labkit.simulate():
            relay[(2,)](data, ints(1), value, timeout)
        assert data.item() == expected
    with pytest.raises(labkit.DeadlockError), labkit.simulate():
        relay[(2,)](ints(1), ints(1), 2, None)
