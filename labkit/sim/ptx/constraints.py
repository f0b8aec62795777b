"""Which registers a call's values go in. A mistake here makes LLVM end the whole process."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# How many bits each letter's register has. An "n" is a constant, written into the text.
_BITS = {"b": 1, "c": 16, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64, "q": 128, "n": 64, "i": 64}


class Register(NamedTuple):
    name: str  # such as "$0". An input that is tied to a result has that one's name
    bits: int
    elements: slice  # those of a pack that it holds, the first in its lowest bits


def registers_of(
    text: str, constraints: str, results: Sequence[int], inputs: Sequence[int], pack: int, size: int
) -> list[list[Register]]:
    """The registers of each result and then each input, from their elements' bits and number."""
    if pack < 1 or size % pack:
        raise ValueError(f"pack={pack} must divide the number of elements, which is {size}")
    widths = [*results, *inputs]
    together = [min(max(32 // bits, 1), pack) for bits in widths]
    wanted = [
        "=" * (i < len(results)) + {1: "b", 8: "h", 16: "h", 32: "r"}.get(bits * count, "l")
        for i, (bits, count) in enumerate(zip(widths, together, strict=True))
        for _ in range(pack // count)
    ]

    def refuse(problem: str) -> ValueError:
        packing = " Elements of under 32 bits share a register." * (max(together) > 1)
        return ValueError(
            f'the constraints "{constraints}" {problem}. With pack={pack}, these results and '
            f'inputs need "{",".join(wanted)}".{packing}'
        )

    given = [each for each in constraints.split(",") if not each.startswith("~{")]
    if any(re.match(r"\s+[=~]", each) for each in given):
        raise refuse('have a space before "=" or "~", which LLVM cannot read')
    if [each[:1] == "=" for each in given] != [each[0] == "=" for each in wanted]:
        outputs = sum(each[:1] == "=" for each in given)
        raise refuse(f'have {outputs} with "=" and {len(given) - outputs} without')
    found: list[list[Register]] = []
    for bits, count in zip(widths, together, strict=True):
        found.append([])
        for first in range(0, pack, count):
            number = sum(map(len, found))
            letter = given[number].strip(" =&\t\n")
            if letter.isdigit() and int(letter) < number and given[int(letter)][0] == "=":
                number, letter = int(letter), given[int(letter)].strip(" =&\t\n")
            if letter[:1] not in _BITS:
                raise refuse(f'have "{letter}", which is no register of an NVIDIA GPU')
            if count > 1 and _BITS[letter[0]] < 8 * (bits // 8) * count:
                raise refuse(f'put {count} elements of {bits} bits in "{letter}"')
            found[-1].append(Register(f"${number}", _BITS[letter[0]], slice(first, first + count)))
    for name in re.findall(r"\$(?!\{:)\{?(\w*)", text.replace("$$", "")):
        if not name.isdigit() or int(name) >= len(wanted):
            raise ValueError(
                f"the PTX uses ${name}, but its operands are $0 to ${len(wanted) - 1}: first the "
                "results, and then the inputs"
            )
    return found
