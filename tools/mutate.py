"""Breaks each model answer in small ways, to show that the checker notices.

python -m tools.mutate [--sample N] [--seed SEED] [TASK ...]
"""

import argparse
import ast
import copy
import random
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from labkit.tasks import Task, catalogue
from tools.cells import defined, solution_code
from tools.equivalent_mutants import EQUIVALENT

Change = tuple[str, ast.AST]  # what was done, and the node to put in another's place

_DROPPED = ("mask", "other", "boundary_check", "padding_option", "update")
_WAITS = ("tl.debug_barrier", "ll.grid_barrier", "ll.wait", "ll.signal")
_WEAKER = {"ll.wait": "acquire", "ll.signal": "release"}
_SHIFTED = {ast.Lt: ast.LtE, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
# A row's stride, and the size that is mistaken for it.
_MISTAKEN = {"row_stride": "columns", "src_stride": "width", "x_stride": "N", "N": "T"}
_PTX_SLIPS = {
    "drop the condition": (r"@\$\d ", ""),
    "store instead": (r"\bred\.\S+", "st.shared.b32"),
    "add floats": (r"add\.s32", "add.f32"),
    "clear to 1": (r", 0;", ", 1;"),
    "halve the room": (r"\[1024\]", "[512]"),
}


class Mutant(NamedTuple):
    task: str
    label: str  # what was done, and to which part of the source
    source: str

    def answer(self) -> Any:
        return defined(self.source)[self.task]

    def why_equivalent(self) -> str | None:
        return EQUIVALENT.get(self.task, {}).get(self.label)


def exercises() -> dict[str, Task]:
    """The tasks whose answer is code."""
    tasks = {name: task for chapter in catalogue.tasks().values() for name, task in chapter.items()}
    return {name: task for name, task in tasks.items() if hasattr(task, "answer")}


def mutants() -> list[Mutant]:
    """Of each whole solution: its kernel, its helpers and its launcher."""
    found: dict[tuple[str, str], Mutant] = {}
    for name, exercise in exercises().items():
        tree = ast.parse(solution_code(exercise))
        arguments = [node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)]
        for node in ast.walk(tree):
            for what, new in changes(node, arguments):
                # Copying with a ready-made entry for `node` puts the new one in its place.
                source = ast.unparse(
                    ast.fix_missing_locations(copy.deepcopy(tree, {id(node): new}))
                )
                label = f"{what}: {_brief(node)}"
                while (name, label) in found:
                    label += " (again)"
                found[name, label] = Mutant(name, label, source)
    return list(found.values())


def _brief(node: ast.AST) -> str:
    """A call is known by its name and first argument, and a loop by its range."""
    if isinstance(node, ast.Call) and node.args and ast.unparse(node.func)[:3] in ("tl.", "ll."):
        return f"{ast.unparse(node.func)}({ast.unparse(node.args[0])})"
    return ast.unparse(node.iter if isinstance(node, ast.For) else node)


def changes(node: ast.AST, arguments: list[str]) -> Iterator[Change]:
    match node:
        case ast.Call():
            yield from _changes_to_call(node)
        case ast.Expr(ast.Call(function)) if ast.unparse(function) in _WAITS:
            yield "drop", ast.Pass()
        case ast.Compare(left, [op], right) if type(op) in _SHIFTED:
            yield "shift the bound", ast.Compare(left, [_SHIFTED[type(op)]()], right)
        case ast.BinOp(left, ast.BitAnd(), right):
            yield from (("drop the left", right), ("drop the right", left))
        case ast.BinOp(left, ast.Mult(), ast.Name(name)) if _MISTAKEN.get(name) in arguments:
            yield "swap the stride", ast.BinOp(left, ast.Mult(), ast.Name(_MISTAKEN[name]))
        case ast.BinOp(ast.Constant(4), ast.Mult(), right):
            yield "count elements, not bytes", right
        case ast.Constant(str(ptx)) if ptx.endswith((";", "; }")):
            for what, (old, new) in _PTX_SLIPS.items():
                if re.search(old, ptx):
                    yield what, ast.Constant(re.sub(old, new, ptx))
        case ast.For(target, ast.Call(function, bounds), body):
            zero, one = ast.Constant(0), ast.Constant(1)
            start, stop, *step = [zero, *bounds] if len(bounds) == 1 else bounds
            for what, ends in {
                "run once": (start, ast.BinOp(start, ast.Add(), one)),
                "start late": (ast.BinOp(start, ast.Add(), one), stop),
                "stop early": (start, ast.BinOp(stop, ast.Sub(), one)),
            }.items():
                yield what, ast.For(target, ast.Call(function, [*ends, *step], []), body, [])


def _changes_to_call(call: ast.Call) -> Iterator[Change]:
    name, named = ast.unparse(call.func), {each.arg or "": each.value for each in call.keywords}

    def with_(function: ast.expr = call.func, args: Any = call.args, **changed: Any) -> ast.Call:
        keywords = [ast.keyword(k, v) for k, v in (named | changed).items() if v is not None]
        return ast.Call(function, args, keywords)

    for keyword in _DROPPED:
        if keyword in named:
            unmasked = {"other": None} if keyword == "mask" else {}
            unmasked |= {"padding_option": None} if keyword == "boundary_check" else {}
            yield f"drop {keyword}", with_(call.func, call.args, **{keyword: None} | unmasked)
    if isinstance(call.func, ast.Attribute) and call.func.attr == "to":
        yield "drop the cast", call.func.value
    if name == "triton.cdiv":
        yield "round down", ast.BinOp(call.args[0], ast.FloorDiv(), call.args[1])
    if name == "tl.inline_asm_elementwise":
        yield "call it pure", with_(is_pure=ast.Constant(True))
    if name == "bins.add":
        yield "drop mask", with_(args=call.args[:2])
    if name in _WEAKER:
        yield "weaken", with_(**{_WEAKER[name]: ast.Constant(False)})
    if name.startswith("tl.atomic_"):
        yield "store instead", with_(ast.Name("tl.store"), sem=None)
        yield "narrow the scope", with_(scope=ast.Constant("cta"))
        if "sem" not in named:
            yield "weaken", with_(sem=ast.Constant("relaxed"))
    if name.endswith(("make_block_ptr", "make_tensor_descriptor")):
        base, shape, strides, *rest = call.args
        if isinstance(strides, ast.Tuple | ast.List) and len(strides.elts) == 2:
            yield (
                "swap the strides",
                with_(args=[base, shape, ast.Tuple(strides.elts[::-1]), *rest]),
            )


def sample(size: int, seed: int) -> list[Mutant]:
    return random.Random(seed).sample(mutants(), size)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    parser.add_argument("--sample", type=int, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chosen = sample(options.sample, options.seed) if options.sample else mutants()
    surprises = 0
    for mutant in chosen:
        if mutant.task in (options.tasks or [mutant.task]):
            verdict, why = exercises()[mutant.task].check(mutant.answer()), mutant.why_equivalent()
            surprises += (surprise := verdict.passed != bool(why))
            outcome = "SURPRISE" if surprise else f"equivalent: {why}" if why else ""
            print(f"{mutant.task:22}{mutant.label:64} {verdict.cause} {outcome}", flush=True)
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())
