"""The GPUs that the simulator can stand for: one well-known card for each architecture."""

import re
from typing import NamedTuple

WARP = 32  # threads
SECTOR = 32  # bytes: the unit in which a GPU moves global memory


class Card(NamedTuple):
    """The limits are the architecture's own. Memory sizes and clock rates are round figures."""

    name: str
    sms: int
    warps: int  # that one SM can hold
    programs: int  # that one SM can hold
    shared_kib: int  # of one SM
    memory_gib: int
    l2_mib: int
    clock_mhz: int
    memory_clock_mhz: int
    bus_bits: int
    reserved_shared: int = 1024  # bytes of shared memory that the driver keeps for each program
    shared_unit: int = 128  # a program's shared memory is rounded up to so many bytes

    @property
    def shared_per_program(self) -> int:
        """The most bytes of shared memory that one program can have."""
        return 1024 * self.shared_kib - self.reserved_shared


CARDS = {
    75: Card("a T4", 40, 32, 16, 64, 15, 4, 1590, 5001, 256, reserved_shared=0, shared_unit=256),
    80: Card("an A100", 108, 64, 32, 164, 80, 40, 1410, 1593, 5120),
    86: Card("an RTX 3090", 82, 48, 16, 100, 24, 6, 1695, 9751, 384),
    87: Card("a Jetson AGX Orin", 16, 48, 16, 164, 64, 4, 1300, 3200, 256),
    89: Card("an RTX 4090", 128, 48, 24, 100, 24, 72, 2520, 10501, 384),
    90: Card("an H100", 132, 64, 32, 228, 80, 50, 1980, 2619, 5120),
    100: Card("a B200", 148, 64, 32, 228, 180, 126, 1965, 3996, 7680),
    103: Card("a B300", 148, 64, 32, 228, 270, 126, 2032, 3996, 7680),
    120: Card("an RTX 5090", 170, 48, 24, 100, 32, 96, 2407, 14001, 512),
    121: Card("a GB10", 48, 48, 24, 100, 120, 24, 2418, 4266, 256),
}


def arch_number(arch: str) -> int:
    """90 for "sm_90". It refuses other names, since LLVM would abort the process on them."""
    number = re.fullmatch(r"sm_(\d{2,3})a?", arch) if isinstance(arch, str) else None
    if not number or int(number[1]) not in CARDS:
        known = ", ".join(f"sm_{n}" for n in CARDS)
        raise ValueError(f"arch={arch!r} must be one of {known}")
    return int(number[1])


def card_of(arch: str) -> Card:
    return CARDS[arch_number(arch)]
