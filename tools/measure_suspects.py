"""Breaks right kernels on one line, and counts how often `labkit.compare` suspects that line.

python -m tools.measure_suspects [--sample N N] [--seed SEED] [--verbose] [CASE ...]

The kernels are the book's model answers and those of tools/compare_cases.py. A mutant counts only
if it breaks no rule and gives a wrong result. N of those are taken for each kernel of each sort.
"""

import argparse
import ast
import copy
import random
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch

import labkit
from labkit.sim.source import Site
from tools import mutate
from tools.cells import defined, solution_code
from tools.compare_cases import CASES

TOP = 3
_TRIES = 6  # mutants, for each that is wanted
SORTS = ("index", "arithmetic")  # the first is any change to an index, a mask, a bound or a stride
_OTHER_OPERATOR = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv,
}  # fmt: skip
_OTHER_FUNCTION = {"exp": "exp2", "exp2": "exp", "max": "min", "rsqrt": "sqrt", "log": "log2"}
_ACCESSES = ("load", "store", "atomic_add")


class Mutant(NamedTuple):
    case: str
    sort: str
    line: int
    source: str


def _steering(function: ast.FunctionDef) -> set[ast.AST]:
    """The syntax that goes into an address, a mask, a condition or a bound."""
    roots: list[ast.AST] = []
    for node in ast.walk(function):
        if isinstance(node, ast.For | ast.If | ast.While):
            roots.append(node.iter if isinstance(node, ast.For) else node.test)
        elif isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            roots += [k.value for k in node.keywords if k.arg in ("mask", "boundary_check")]
            roots += node.args[:1] if name in (*_ACCESSES, "where") else []
            roots += node.args if name.startswith("make_") or name == "advance" else []
    found: set[ast.AST] = set()
    while new := {each for root in roots for each in ast.walk(root)} - found:
        found |= new
        names = {each.id for each in found if isinstance(each, ast.Name)}
        for node in ast.walk(function):
            if isinstance(node, ast.Assign | ast.AugAssign) and "load(" not in ast.unparse(node):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                roots += [node.value] * any(getattr(n, "id", "") in names for n in ast.walk(target))
    return found


def _slips(node: ast.AST, sizes: list[str], rng: random.Random) -> Iterator[ast.AST]:
    match node:
        case ast.BinOp(left, op, right) if type(op) in _OTHER_OPERATOR:
            yield from (ast.BinOp(left, _OTHER_OPERATOR[type(op)](), right), left)
        case ast.Name(name, ast.Load()) if name in sizes:
            yield ast.Name(rng.choice([each for each in sizes if each != name] or sizes))
            yield ast.BinOp(node, ast.Sub(), ast.Constant(1))
        case ast.Constant(float(value)):
            yield ast.Constant(value + 1)
        case ast.Call(ast.Attribute(_, "program_id") as function, [ast.Constant(int(axis))]):
            yield ast.Call(function, [ast.Constant(1 - axis)], [])
        case ast.Attribute(module, name) if name in _OTHER_FUNCTION:
            yield ast.Attribute(module, _OTHER_FUNCTION[name])


def mutants(case: str, code: str, rng: random.Random) -> list[Mutant]:
    """Of the jitted functions in `code`, in a random order."""
    tree, found = ast.parse(ast.unparse(ast.parse(code))), []
    for function in (f for f in tree.body if isinstance(f, ast.FunctionDef) and f.decorator_list):
        arguments, steering = [each.arg for each in function.args.args], _steering(function)
        sizes = [name for name in arguments if not name.endswith("_ptr")]
        for node in (each for statement in function.body for each in ast.walk(statement)):
            changes = [
                *mutate.changes(node, arguments),
                *(("", n) for n in _slips(node, sizes, rng)),
            ]
            for what, new in changes:
                is_index = node in steering or isinstance(node, ast.For) or "drop mask" in what
                changed = ast.fix_missing_locations(copy.deepcopy(tree, {id(node): new}))
                line = getattr(node, "lineno", 0)
                found.append(Mutant(case, SORTS[not is_index], line, ast.unparse(changed)))
    rng.shuffle(found)
    return found


def _in_a_case(mutant: Mutant) -> list[Site] | None:
    case, launch = CASES[mutant.case], defined(mutant.source)["launch"]
    torch.manual_seed(0)
    inputs = case.inputs()
    copies = [each.clone() for each in inputs]
    if labkit.sim.run(lambda: launch(*copies), fake_gpu=False, arch=None, max_steps=9999).exception:
        return None  # this is much quicker than a compile
    comparison = labkit.compare(launch, case.reference, *inputs)
    return None if comparison.index is None else comparison.suspects


def _in_a_task(mutant: Mutant) -> list[Site] | None:
    verdict = mutate.exercises()[mutant.case].check(defined(mutant.source)[mutant.case])
    broke_a_rule = verdict.cause not in ("wrong", "unwritten") or not verdict.picture
    return None if broke_a_rule else list(verdict.suspects)


def trials(names: list[str], each: dict[str, int], seed: int) -> Iterator[tuple[Mutant, list[int]]]:
    """Mutants that count, so many of `each` sort for a kernel, and the lines suspected in each."""
    for name in names:
        code = CASES[name].source if name in CASES else solution_code(mutate.exercises()[name])
        shuffled = mutants(name, code, random.Random(f"{name} {seed}"))
        for sort, wanted in each.items():
            tried = [mutant for mutant in shuffled if mutant.sort == sort][: _TRIES * wanted]
            judged = ((m, (_in_a_case if name in CASES else _in_a_task)(m)) for m in tried)
            counted = ((mutant, suspects) for mutant, suspects in judged if suspects is not None)
            for mutant, suspects in islice(counted, wanted):
                yield mutant, [site.line if site.file[0] == "<" else 0 for site in suspects[:TOP]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help='or "book", or "others"')
    parser.add_argument("--sample", type=int, nargs=2, default=(12, 4), metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="show each mutant that is missed")
    options = parser.parse_args()
    groups = {"others": [*CASES], "book": [*mutate.exercises()]}
    names = [name for word in options.cases or groups for name in groups.get(word, [word])]
    found, total = Counter[str](), Counter[str]()
    for mutant, lines in trials(names, dict(zip(SORTS, options.sample, strict=True)), options.seed):
        group = f"{'others' if mutant.case in CASES else 'book'}, {mutant.sort}"
        total[group] += 1
        found[group] += mutant.line in lines
        if options.verbose and mutant.line not in lines:
            texts = (mutant.source.splitlines()[n - 1].strip() for n in (mutant.line, *lines))
            print(f"{mutant.case}, {mutant.sort}:", *texts, sep="\n    ")
    for group in sorted(total):
        print(f"{group}: {found[group]} of {total[group]} ({found[group] / total[group]:.0%})")


if __name__ == "__main__":
    main()
