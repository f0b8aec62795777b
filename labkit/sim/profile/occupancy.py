"""How many programs of a kernel fit on one SM, by the rules of the CUDA driver."""

from typing import NamedTuple

from labkit._triton.threads.outline import WARP
from labkit.sim.compiled import Compiled, arch_number

_REGISTERS = 65_536  # on an SM, in four equal parts, each of which holds whole warps
_REGISTER_UNIT = 256  # a warp gets them in such lots
_SHARED_UNIT = 128  # bytes


class Card(NamedTuple):
    """An architecture's limits for one SM, and a well-known card that has it."""

    name: str
    sms: int
    warps: int
    programs: int
    shared_kib: int
    reserved_shared: int = 1024  # bytes that the driver keeps for each program


CARDS = {
    75: Card("a T4", 40, 32, 16, 64, reserved_shared=0),
    80: Card("an A100", 108, 64, 32, 164),
    86: Card("an RTX 3090", 82, 48, 16, 100),
    87: Card("a Jetson AGX Orin", 16, 48, 16, 164),
    89: Card("an RTX 4090", 128, 48, 24, 100),
    90: Card("an H100", 132, 64, 32, 228),
    100: Card("a B200", 148, 64, 32, 228),
    103: Card("a B300", 148, 64, 32, 228),
    120: Card("an RTX 5090", 170, 48, 24, 100),
    121: Card("a GB10", 48, 48, 24, 100),
}


class Occupancy(NamedTuple):
    warps: int  # per program
    registers: int  # per thread
    spills: int  # bytes per thread
    shared: int  # bytes per program
    programs_per_sm: int
    limited_by: str  # "warps", "programs", "registers" or "shared memory"
    card: Card


def occupancy(compiled: Compiled, warps: int) -> Occupancy:
    card = CARDS[arch_number(compiled.arch)]
    per_warp = _round_up(WARP * max(compiled.registers, 1), _REGISTER_UNIT)
    shared = _round_up(compiled.shared + card.reserved_shared, _SHARED_UNIT)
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
