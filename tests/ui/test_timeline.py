"""What a timeline makes of flags: its arrows, its locks and its names."""

import importlib

import pytest
import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit import ui
from labkit.lessons.barriers import pieces

timeline = importlib.import_module("labkit.ui.timeline")


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def simulated(kernel, programs, *arguments, seed=0, **constants):
    with labkit.simulate(seed, strict=False, arch=None) as trace:
        kernel[(programs,)](*arguments, **constants)
    return trace.launches[0]


def arrows(launch):
    return [(release.program, acquire.program) for release, acquire in timeline._hand_overs(launch)]


@pytest.mark.parametrize("piece", ["nothing", "the release", "the acquire"])
def test_an_arrow_needs_both_a_release_and_an_acquire(piece):
    launch = simulated(pieces.rally, 3, zeros(4), zeros(1), 4, 4, **pieces.WITHOUT[piece])
    assert arrows(launch) == ([(0, 1), (1, 2), (2, 0)] if piece == "nothing" else [])
    assert ("arrow" in ui.timeline(launch).notes[0]) == (piece == "nothing")
    assert not timeline._locks(launch)


@pytest.mark.parametrize("seed", range(3))
def test_a_lock_is_told_from_its_unlock_and_handed_to_the_next_holder(seed):
    whole = pieces.WITHOUT["nothing"]
    launch = simulated(pieces.scramble, 4, zeros(4), zeros(1), 4, 4, seed=seed, **whole)
    holders = [access.program for access in launch.select("box_ptr", "store")]
    assert arrows(launch) == [(holders[i], holders[i + 1]) for i in range(3)]
    kinds = timeline._kinds(launch, timeline._hand_overs(launch), timeline._locks(launch))
    done = [kind for kind in kinds.values() if kind != timeline._POLL]
    assert done == ["lock", "load", "store", "unlock"] * 4


@pytest.mark.parametrize("seed", range(3))
def test_a_wait_for_a_block_of_flags_gets_an_arrow_from_each(seed):
    @triton.jit
    def gather(flags_ptr):
        if tl.program_id(0) == 4:
            ll.wait(flags_ptr + tl.arange(0, 4))
        else:
            ll.signal(flags_ptr + tl.program_id(0))

    assert sorted(arrows(simulated(gather, 5, zeros(4), seed=seed))) == [(p, 4) for p in range(4)]


def test_a_wait_that_never_ends_acquires_nothing():
    @triton.jit
    def meet(count_ptr):
        ll.grid_barrier(count_ptr)

    with pytest.raises(labkit.DeadlockError), labkit.simulate(resident=2) as trace:
        meet[(3,)](zeros(1))
    assert not timeline._acquired(trace.launches[0])


def test_plain_atomics_are_no_flags_and_accesses_are_named_by_their_elements():
    @triton.jit
    def add(table_ptr, total_ptr):
        i = tl.arange(0, 2)
        tl.load(table_ptr + 4 + i)
        tl.load(table_ptr + 2 * i)
        tl.load(table_ptr + i, mask=i < 0)
        tl.atomic_add(total_ptr, 1)

    launch = simulated(add, 2, zeros(2, 4), zeros(1))
    assert not arrows(launch) and not timeline._locks(launch)
    names = [timeline._address(access) for access in launch.accesses if access.program == 0]
    assert names == ["table[1, 0:2]", "table[0, 0…2]", "table, masked", "total[0]"]
