"""The turns that each of the compiler's own accesses to shared memory takes.

Their addresses are worked out from the thread's number by a few integer instructions, so those are
run here for the first warp. A value that all threads share, such as where a buffer starts, moves
every address alike and is taken as 0.
"""

import operator
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from labkit.sim.cards import WARP
from labkit.sim.internals.ir.assembly import Sass
from labkit.sim.profile.requests import bank_turns

_WORD = 2**32 - 1
_SHARED_BY_ALL = re.compile(r"RZ|UR\w+|SR_CgaCtaId|SRZ")
_IN_ADDRESS = re.compile(r"\b(R\w+)(?:\.X(\d+))?")  # a register, and what it is multiplied by
_TESTS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}


class _Registers(dict[str, Any]):
    """A value for each thread, or one for all. An operand that is not known raises `KeyError`."""

    def __missing__(self, operand: str) -> Any:
        if operand.startswith("-"):
            return -self[operand[1:]] & _WORD
        if operand.startswith("~"):
            return self[operand[1:]] ^ _WORD
        if operand.startswith("!"):
            return ~self[operand[1:]]
        if operand.startswith("0x"):
            return np.int64(int(operand, 16))
        if _SHARED_BY_ALL.fullmatch(operand):
            return np.int64(0)
        raise KeyError(operand)


@np.errstate(over="ignore")  # only the low word of a product is kept
def turns(code: Iterable[Sass]) -> dict[Sass, int]:
    """For each plain load and store of shared memory whose addresses are known."""
    threads, found = np.arange(WARP), {}
    registers = _Registers({"SR_TID.X": threads, "SR_LANEID": threads})
    for each in code:
        registers["PT"] = on = np.True_
        with suppress(KeyError):
            on = registers[each.guard]
        if each.opcode in ("LDS", "STS"):
            with suppress(KeyError):
                terms = _IN_ADDRESS.findall(each.operands.partition("[")[2].partition("]")[0])
                address = sum(registers[name] * int(scale or 1) for name, scale in terms)
                found[each] = _turns(address + 0 * threads, on, each.width)
        operands, results = each.operands.replace(".reuse", "").replace(" ", "").split(","), {}
        with suppress(KeyError, ValueError, IndexError):  # another form of the instruction
            results = _results(each, operands, registers.__getitem__)
        if each.guard:
            results = {k: np.where(on, v, registers.get(k, v)) for k, v in results.items()}
        registers.pop(operands[0], None)
        registers |= results
    return found


def _turns(addresses: Any, on: Any, width: int) -> int:
    """Wide accesses go half or a quarter of a warp at a time, or twice that if pairs are alike."""
    starts = np.where(on, addresses, -1)
    groups = max(width // 4, 1)
    if groups > 1 and any((starts == starts[np.arange(WARP) ^ bit]).all() for bit in (1, 2)):
        groups //= 2
    return max(bank_turns(np.sort(starts.reshape(groups, -1)), width), 1)


def _results(each: Sass, operands: list[str], value: Any) -> dict[str, Any]:
    """The registers that an instruction sets. It is empty for one that is not about addresses."""
    out, *inputs = operands
    flags = each.name.split(".")[1:]
    match each.opcode:
        case "S2R" | "MOV":
            result = value(inputs[0])
        case "IMAD" if not {"HI", "WIDE", "X"} & {*flags}:
            result = value(inputs[0]) * value(inputs[1]) + value(inputs[2])
        case "IADD3" | "IADD" | "VIADD":
            result = sum(value(name) for name in inputs if "P" not in name)
        case "LEA" if "HI" in flags:
            a, b, high, shift = map(value, inputs)
            result = ((high << 32 | a) >> 32 - shift) + b
        case "LEA":
            result = (value(inputs[0]) << value(inputs[2])) + value(inputs[1])
        case "SHF":
            low, shift, high = map(value, inputs)
            both = high << 32 | low
            result = (both << shift if "L" in flags else both >> shift) >> 32 * ("HI" in flags)
        case "SGXT":
            sign = 1 << value(inputs[1]) - 1
            result = value(inputs[0]) & 2 * sign - 1
            result = result if "U32" in flags else (result ^ sign) - sign
        case "SEL":
            result = np.where(value(inputs[2]), value(inputs[0]), value(inputs[1]))
        case "LOP3":  # any function of three bits, from its table of truth
            *sources, table = map(value, inputs[-5:-1])
            result = np.int64(0)
            for row in (row for row in range(8) if table >> row & 1):
                a, b, c = (
                    x if row >> bit & 1 else ~x for x, bit in zip(sources, (2, 1, 0), strict=True)
                )
                result = result | a & b & c
            if out[0] == "P":
                return {out: result & _WORD != 0, inputs[0]: result & _WORD}
        case "ISETP" if "EX" not in flags and "UR" not in each.operands:
            holds, other = _TESTS[flags[0]](value(inputs[1]), value(inputs[2])), value(inputs[3])
            return {out: holds & other if "AND" in flags else holds | other}
        case "R2P":
            bits = value(inputs[0])
            return {f"P{i}": bits >> i & 1 == 1 for i in range(7) if value(inputs[1]) >> i & 1}
        case _:
            return {}
    return {out: result & _WORD}
