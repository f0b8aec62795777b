"""Reads the text of inline PTX."""

import ast
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from labkit.sim.internals.interpreter.contract import Array, Unsupported
from labkit.sim.ptx.formats import encode, is_float, is_type, storage

# A register or a number; or several, as in `{a, b}` and `p|q`; or the terms of `[base + 4]`.
Operand = str | tuple[str, ...]

_PIECE = re.compile(r"\s*(?:([{}])|([\w$%]+)\s*:(?!:)|([^;]*);|(\S.*))", re.DOTALL)
_STATEMENT = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_NAME = re.compile(r"(?<![\w.])[A-Za-z_$%][\w$]*")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.Invert: operator.invert, ast.LShift: operator.lshift, ast.RShift: operator.rshift,
}  # fmt: skip
_WRITE_NOTHING = ("st", "red", "bra", "nanosleep", "prefetch", "cp")


class Statement(NamedTuple):
    guard: str | None  # a predicate, perhaps after a "!"
    mnemonic: str  # such as "ld.global.b32"
    name: str  # its first word
    operands: tuple[Operand, ...]
    reads: frozenset[str]
    writes: frozenset[str]


@dataclass(eq=False)
class Code:
    """A declared name gets the number of its `{ }` block, as in "x@1", so that each is unique."""

    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # the statement that each stands before
    registers: dict[str, np.dtype[Any]] = field(default_factory=dict)
    arrays: dict[str, tuple[str, int]] = field(default_factory=dict)  # in shared memory: type, size
    names: frozenset[str] = frozenset()  # the first words of the statements


@lru_cache(1024)
def parse(text: str) -> Code:
    text = re.sub(r"//.*|(?s:/\*.*?\*/)|\$\{:uid\}", "", text)
    text = re.sub(r"\$\{(\d+)\}", r"$\1", text).replace("$$", "$")
    code = Code()
    found: list[tuple[re.Match[str], ChainMap[str, str]]] = []
    scope: ChainMap[str, str] = ChainMap({"": "0"})
    for count, (brace, label, statement, unended) in enumerate(_PIECE.findall(text), 1):
        if brace:
            scope = scope.new_child({"": str(count)}) if brace == "{" else scope.parents
        elif label:
            code.labels[_declare(label, scope)] = len(found)
        elif statement.startswith((".reg", ".shared")):
            _declaration(statement, scope, code)
        elif parts := _STATEMENT.fullmatch(statement):
            found.append((parts, scope))
        elif statement or unended:
            raise Unsupported(f"the PTX `{statement or unended}`")
    code.statements = [_statement(*each) for each in found]  # only now are all the labels known
    code.names = frozenset(each.name for each in code.statements)
    return code


def _declare(name: str, scope: ChainMap[str, str]) -> str:
    scope[name] = f"{name}@{scope.get('')}"
    return scope[name]


def _declaration(text: str, scope: ChainMap[str, str], code: Code) -> None:
    form = re.fullmatch(r"\.(\w+)\s*(?:\.align\s+\d+\s*)?\.(\w+)\s+([^.=]*)", text)
    if not form or not is_type(form[2]):
        raise Unsupported(f"the PTX declaration `{text}`")
    for name, count, sizes in re.findall(r"([\w$%]+)\s*(?:<(\d+)>)?((?:\[.*?\])*)", form[3]):
        if form[1] == "shared":
            size = np.prod([_number(each) for each in re.findall(r"\[(.*?)\]", sizes)])
            code.arrays[_declare(name, scope)] = form[2], int(size)
            continue
        for suffix in map(str, range(int(count))) if count else [""]:
            code.registers[_declare(name + suffix, scope)] = storage(form[2])


def _statement(parts: re.Match[str], scope: ChainMap[str, str]) -> Statement:
    def renamed(text: str) -> str:
        return _NAME.sub(lambda name: scope.get(name[0], name[0]), "".join(text.split()))

    operands: list[Operand] = []
    for text in map(renamed, _OPERAND.findall(parts[3])):
        if text[0] in "{[":
            operands.append(tuple(re.split(r"[,+]+", re.sub(r"(?<=\w)-", "+-", text[1:-1]))))
        else:
            operands.append(tuple(text.split("|")) if "|" in text and not operands else text)
    guard, name = parts[1] and renamed(parts[1]), parts[2].partition(".")[0]
    first = 0 if name in _WRITE_NOTHING or ".sync" in parts[2] else 1
    reads, writes = names_in([*operands[first:], guard or ()]), names_in(operands[:first])
    return Statement(guard, parts[2], name, tuple(operands), frozenset(reads), frozenset(writes))


def names_in(operands: list[Operand]) -> Iterator[str]:
    for operand in operands:
        yield from [operand.lstrip("!")] if isinstance(operand, str) else operand


@lru_cache(4096)
def constant(text: str, type: str) -> Array:
    """A number in the text, as an instruction of `type` reads it."""
    if bits := re.fullmatch(r"(-?)0[fFdD]([\da-fA-F]{8}|[\da-fA-F]{16})", text):
        value = np.frombuffer(bytes.fromhex(bits[2]), f">f{len(bits[2]) // 2}")
        if value.itemsize == storage(type).itemsize and not bits[1]:
            return np.array([[int(bits[2], 16)]], np.uint64).astype(storage(type))
        number = -value.item() if bits[1] else value.item()
    else:
        number = _number(text)
    if is_float(type) or isinstance(number, float):
        as_float = type if is_float(type) else f"f{type[1:]}"
        return encode(np.array([[number]], np.float64), as_float).view(storage(type))
    return np.array([[number % 2**64]], np.uint64).astype(storage(type))


def _number(text: str) -> Any:
    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.UnaryOp):
            return _OPERATORS[type(node.op)](value(node.operand))
        return ast.literal_eval(node)

    python = re.sub(r"(?<![\w.+-])0(?=\d)", "0o", re.sub(r"(?<=[\da-fA-F])U\b", "", text))
    try:
        return value(ast.parse(python.replace("WARP_SZ", "32"), mode="eval").body)
    except (SyntaxError, ValueError, KeyError):
        raise Unsupported(f"the PTX operand `{text}`") from None
