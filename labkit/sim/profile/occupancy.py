"""How many programs of a kernel fit on one SM, by the rules of the CUDA driver."""

from typing import NamedTuple

from labkit.sim.cards import WARP, Card, card_of
from labkit.sim.compiled import Compiled

_REGISTERS = 65_536  # on an SM, in four equal parts, each of which holds whole warps
_REGISTER_UNIT = 256  # a warp gets them in such lots


class Occupancy(NamedTuple):
    warps: int  # per program
    registers: int  # per thread
    spills: int  # bytes per thread
    shared: int  # bytes per program
    programs_per_sm: int
    limited_by: str  # "warps", "programs", "registers" or "shared memory"
    card: Card


def occupancy(compiled: Compiled, warps: int) -> Occupancy:
    card = card_of(compiled.arch)
    per_warp = _round_up(WARP * max(compiled.registers, 1), _REGISTER_UNIT)
    shared = _round_up(compiled.shared + card.reserved_shared, card.shared_unit)
    room = {
        "warps": card.warps // warps,
        "programs": card.programs,
        "registers": _REGISTERS // 4 // per_warp * 4 // warps,
        "shared memory": 1024 * card.shared_kib // max(shared, 1),
    }
    tightest = min(room, key=room.__getitem__)
    return Occupancy(
        warps, compiled.registers, compiled.spills, compiled.shared, room[tightest], tightest, card
    )


def _round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit
