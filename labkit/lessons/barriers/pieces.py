"""A hand-over and a lock whose pieces can be taken out, and how often that went wrong on a GPU."""

import json
from pathlib import Path
from typing import Any, TypedDict

import torch
import triton
import triton.language as tl

RECORDING = Path(__file__).with_name("race_rates.json")
WARPS = (4, 16)
PROGRAMS, TURNS, BLOCK = 4, 64, 1024  # of one run on a GPU


class Recording(TypedDict):
    """What `python -m tools.race_rates --record` found."""

    card: str
    triton: str
    runs: int
    wrong: dict[str, list[int]]  # by kernel: how many of the runs, with each number of `WARPS`


def recording() -> Recording:
    found: Recording = json.loads(RECORDING.read_text(encoding="utf-8"))
    return found


@triton.jit
def rally(
    box_ptr: tl.tensor, flag_ptr: tl.tensor, turns: tl.tensor, BLOCK: tl.constexpr,
    BEFORE: tl.constexpr, SET: tl.constexpr, LOOK: tl.constexpr, AFTER: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, BLOCK)
    for turn in range(tl.program_id(0), turns, tl.num_programs(0)):
        while tl.atomic_cas(flag_ptr, turn, turn, sem=LOOK) != turn:
            pass
        if AFTER:
            tl.debug_barrier()
        tl.store(box_ptr + i, tl.load(box_ptr + i) + 1)
        if BEFORE:
            tl.debug_barrier()
        tl.atomic_xchg(flag_ptr, turn + 1, sem=SET)


@triton.jit
def scramble(
    box_ptr: tl.tensor, lock_ptr: tl.tensor, turns: tl.tensor, BLOCK: tl.constexpr,
    BEFORE: tl.constexpr, SET: tl.constexpr, LOOK: tl.constexpr, AFTER: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, BLOCK)
    for _ in range(tl.program_id(0), turns, tl.num_programs(0)):
        while tl.atomic_cas(lock_ptr, 0, 1, sem=LOOK) != 0:
            pass
        if AFTER:
            tl.debug_barrier()
        tl.store(box_ptr + i, tl.load(box_ptr + i) + 1)
        if BEFORE:
            tl.debug_barrier()
        tl.atomic_xchg(lock_ptr, 0, sem=SET)


KERNELS: dict[str, Any] = {"rally": rally, "scramble": scramble}
_WHOLE: dict[str, Any] = {"BEFORE": True, "SET": "release", "LOOK": "acquire", "AFTER": True}
WITHOUT: dict[str, dict[str, Any]] = {
    "nothing": _WHOLE,
    "the barrier before": _WHOLE | {"BEFORE": False},
    "the release": _WHOLE | {"SET": "relaxed"},
    "the acquire": _WHOLE | {"LOOK": "relaxed"},
    "the barrier after": _WHOLE | {"AFTER": False},
    "all four": {"BEFORE": False, "SET": "relaxed", "LOOK": "relaxed", "AFTER": False},
}


def label(kernel: str, piece: str) -> str:
    """A variant's name in the recording."""
    return f"{kernel}, without {piece}"


def wrong_runs(
    kernel: str, piece: str, runs: int, device: str, warps: int = 4, turns: int = TURNS
) -> int:
    """Launch a variant `runs` times, and count those in which some cell lost an update."""
    boxes = torch.zeros(runs, BLOCK, dtype=torch.int32, device=device)
    flags = boxes.new_zeros(runs, 32)  # a cache line each
    for box, flag in zip(boxes, flags, strict=True):
        KERNELS[kernel][(PROGRAMS,)](box, flag, turns, BLOCK, **WITHOUT[piece], num_warps=warps)
    return int((boxes != turns).any(1).sum())
