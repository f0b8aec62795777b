"""The turns that each of the compiler's own accesses to shared memory takes.

Their addresses are worked out from the thread's number by a few integer instructions, so those are
run here for the first warp. A value that all threads share, such as where a buffer starts, moves
every address alike and is taken as 0.
"""

import operator
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from labkit.sim.cards import WARP
from labkit.sim.internals.ir.assembly import Sass
from labkit.sim.profile.requests import bank_turns

_WORD = 2**32 - 1
_SHARED_BY_ALL = re.compile(r"RZ|UR\w+|SR_CgaCtaId|SRZ")
_TESTS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}


def turns(code: Iterable[Sass]) -> dict[Sass, int]:
    """For each plain load and store of shared memory whose addresses are known."""
    threads = np.arange(WARP)
    values: dict[str, Any] = {"SR_TID.X": threads, "SR_LANEID": threads, "PT": np.True_}

    def value(operand: str) -> Any:
        """Raises `KeyError` if it is not known."""
        if operand[0] in "-~!":
            return -value(operand[1:]) & _WORD if operand[0] == "-" else _inverted(value(operand[1:]))
        if operand.startswith("0x"):
            return np.int64(int(operand, 16))
        return np.int64(0) if _SHARED_BY_ALL.fullmatch(operand) else values[operand]

    found = {}
    for each in code:
        operands = each.operands.replace(".reuse", "").replace(" ", "").split(",")
        try:
            on = value(each.guard) if each.guard else np.True_
        except KeyError:
            on = np.True_
        if each.opcode in ("LDS", "STS"):
            try:
                found[each] = _turns(_address(each.operands, value), on, each.width)
            except KeyError:
                pass
        try:
            results = _results(each, operands, value)
            if each.guard:
                results = {k: np.where(on, v, values.get(k, v)) for k, v in results.items()}
        except (KeyError, ValueError, IndexError):
            results = {}
        values.pop(operands[0], None) if operands[0] != "PT" else None
        values |= {name: result for name, result in results.items() if name != "PT"}
    return found


def _inverted(value: Any) -> Any:
    return ~value if value.dtype == bool else value ^ _WORD


def _address(operands: str, value: Any) -> Any:
    parts = re.findall(r"(R\w+)(?:\.X(\d+))?", operands[operands.index("[") : operands.index("]")].replace("UR", "u"))
    return sum(value(name) * int(scale or 1) for name, scale in parts) + np.zeros(WARP, np.int64)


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
                a, b, c = (x if row >> bit & 1 else ~x for x, bit in zip(sources, (2, 1, 0), strict=True))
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
