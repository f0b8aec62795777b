"""Compiles a kernel so that each instruction can be traced back to one call in the source.

Triton's own locations would not do: all the copies of an unrolled line share one. So each call
gets a number in place of its line. Later, each line of TTGIR becomes its own location.
"""

import ast
import atexit
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton import knobs
from triton._C.libtriton import gluon_ir, ir, nvidia, passes
from triton.compiler import code_generator, make_backend

from labkit.sim.internals.interpreter.contract import Ints, Mask, Place
from labkit.sim.internals.patching import in_this_thread

NUMBERED = "labkit-places"  # the file name of a location whose line is a call's number
LAID_OUT = (
    "tt.load",
    "tt.store",
    "tt.atomic_",
    "tt.elementwise_inline_asm",
    "ttg.async_copy_global",
)


@dataclass(frozen=True)
class Layout:
    """For each bit of a register's number, and of a thread's: its bit of an element's number.

    Elements are numbered row by row. A 0 is a bit that makes no difference, so that several
    registers or threads hold the same element.
    """

    registers: tuple[int, ...]
    threads: tuple[int, ...]

    @staticmethod
    @cache
    def in_order(size: int, threads: int) -> "Layout":
        """Thread `t` holds the elements `t`, `t + threads` and so on, or a copy of an earlier's."""
        bits = [1 << i for i in range(max(size, threads).bit_length() - 1)]
        return Layout(
            tuple(bit for bit in bits if bit >= threads),
            tuple(bit * (bit < size) for bit in bits if bit < threads),
        )

    @property
    def size(self) -> int:
        """How many elements there are."""
        return 1 << max(self.registers + self.threads).bit_length()

    def elements(self, distinct: bool = True) -> Ints:
        """What each thread holds: a row per thread, and a column per register, or distinct one."""
        registers = tuple(bit for bit in self.registers if bit or not distinct)
        return _spanned(self.threads)[:, None] ^ _spanned(registers)[None, :]

    def first_holders(self) -> Mask:
        """For each thread: whether no earlier one holds the same elements."""
        spare = sum(1 << i for i, bit in enumerate(self.threads) if not bit)
        return np.array([not thread & spare for thread in range(1 << len(self.threads))])


def _spanned(bits: tuple[int, ...]) -> Ints:
    values = np.zeros(1, np.int64)
    for bit in bits:
        values = np.concatenate([values, values ^ bit])
    return values


@dataclass(frozen=True)
class Lowered:
    places: list[Place]  # by number; each is one call, within its own function
    written: str  # the kernel's IR before any optimisation
    ttgir: str
    layouts: list[Layout | None]  # of the `LAID_OUT` operations in order; None for a scalar
    llvm: str  # MLIR's LLVM dialect, whose locations are the lines of `ttgir`
    kernel: Any  # if it was assembled: like Triton's compiled kernel, with those lines too


def lower(source: Any, target: Any, options: Any, assemble: bool) -> Lowered:
    backend, context = make_backend(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    metadata = {"target": target, **vars(options)}

    def as_ttgir(places: list[Place]) -> tuple[Any, str, str]:
        """The module, whose locations are now its own lines; its text before, and now."""
        with in_this_thread(code_generator, "CodeGenerator", _numbering(places)):
            helpers = backend.get_codegen_implementation(options), backend.get_module_map()
            module = source.make_ir(target, options, *helpers, context)
        written = str(module)
        module = stages["ttgir"](stages["ttir"](module, metadata), metadata)
        with tempfile.TemporaryDirectory() as folder:
            module.create_location_snapshot(str(path := Path(folder, "kernel.ttgir")))
            return module, written, path.read_text()

    def convert_and_stop(pipeline: Any, *args: Any) -> None:
        convert(pipeline, *args)
        pipeline.run(module, "make_llir")
        raise _FarEnough

    places: list[Place] = []
    convert, kernel = nvidia.passes.ttgpuir.add_to_llvmir, None
    # The user did not ask for this compile, and should not get its warnings.
    with warnings.catch_warnings(action="ignore"), knobs.compilation.scope():
        knobs.compilation.disable_line_info = False
        module, written, ttgir = as_ttgir(places)
        layouts = _layouts(module, context, options)
        # The inliner and the later passes merge branches that look alike, and lose one's lines.
        with (
            suppress(_FarEnough),
            in_this_thread(passes.gluon, "add_inliner", lambda _: None),
            in_this_thread(nvidia.passes.ttgpuir, "add_to_llvmir", convert_and_stop),
        ):
            stages["llir"](module, metadata)
        if assemble:  # that module is spent, so it is made again
            ptx = stages["ptx"](stages["llir"](as_ttgir([])[0], metadata), metadata)
            ptx = re.sub(r"(?s)// begin inline asm.*?// end inline asm", _on_one_line, ptx)
            code = {"ptx": ptx, "cubin": stages["cubin"](ptx, metadata)}
            kernel = SimpleNamespace(asm=code, metadata=SimpleNamespace(**metadata))
    return Lowered(places, written, ttgir, layouts, str(module), kernel)


def _on_one_line(asm: re.Match[str]) -> str:
    """Triton 3.9's LLVM counts the lines of inline PTX on from that of their operation."""
    head, *rest = re.split(r"(\s*\.loc\s.*)", asm[0])
    return "".join([head, *rest[:1], *rest[1::2]])


class _FarEnough(Exception):
    pass


def _numbering(places: list[Place]) -> type:
    """A code generator that lists each call, branch and loop in `places`, and uses its number."""

    class Numbering(code_generator.CodeGenerator):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._copies: dict[ast.AST, int] = {}  # by the first node of each unrolled body
            super().__init__(*args, **kwargs)

        def visit(self, node: Any) -> Any:
            if node in self._copies:
                self._copies[node] += 1
            outer = self.builder.get_loc()
            result = super().visit(node)
            self.builder.set_loc(outer)  # older Tritons leave that of the last argument
            return result

        def _number(self, node: ast.expr) -> None:
            end = node.end_lineno or 0, node.end_col_offset or 0
            self.builder.set_loc(self.builder.create_loc(NUMBERED, len(places), 0))
            places.append(Place((end,), tuple(self._copies.values())))

        @contextmanager
        def _unrolling(self, first: ast.AST) -> Iterator[None]:
            self._copies[first] = -1
            yield
            del self._copies[first]

        def visit_Call(self, node: ast.Call) -> Any:
            self._number(node)
            return super().visit_Call(node)

        def visit_If(self, node: ast.If) -> Any:
            self._number(node.test)
            return super().visit_If(node)

        def visit_if_top_level(self, *args: Any) -> Any:
            self.builder.get_int1(True)  # the branch takes the location of the operation before it
            return super().visit_if_top_level(*args)

        def visit_IfExp(self, node: ast.IfExp) -> Any:
            self._number(node.test)
            return super().visit_IfExp(node)

        def visit_While(self, node: ast.While) -> Any:
            self._number(node.test)
            return super().visit_While(node)

        def visit_For(self, node: ast.For) -> Any:
            if isinstance(node.iter, ast.Call) and self.visit(node.iter.func) is tl.static_range:
                with self._unrolling(node.body[0]):
                    return super().visit_For(node)
            self._number(node.iter)
            return super().visit_For(node)

        def visit_ListComp(self, node: ast.ListComp) -> Any:
            with self._unrolling([*node.generators[0].ifs, node.elt][0]):
                return super().visit_ListComp(node)

    return Numbering


def _layouts(module: Any, context: Any, options: Any) -> list[Layout | None]:
    try:
        builder = gluon_ir.GluonOpBuilder(context, options.arch)
    except TypeError:  # before Triton 3.8
        builder = gluon_ir.GluonOpBuilder(context)
    blocks = []

    def note(op: Any) -> None:
        if (name := op.get_name()).startswith(LAID_OUT):
            blocks.append(op.get_result(0) if "inline_asm" in name else op.get_operand(0))

    module.walk(note)
    by_type = {str(block.get_type()): block for block in blocks}
    layouts = {name: _layout(builder, block, name) for name, block in by_type.items()}
    return [layouts[str(block.get_type())] for block in blocks]


def _layout(builder: Any, block: Any, type_name: str) -> Layout | None:
    if not type_name.startswith("tensor<"):
        return None
    shape = [int(size) for size in type_name[len("tensor<") :].split(",")[0].split("x")[:-1]]
    linear = builder.to_linear_layout(
        builder.get_gluon_layout_from_tensor(block)._to_ir(builder), shape
    )

    def numbers(bases: list[list[int]]) -> tuple[int, ...]:
        return tuple(int(np.ravel_multi_index(tuple(basis), shape)) for basis in bases)

    return Layout(numbers(linear.reg_bases), numbers(linear.lane_bases + linear.warp_bases))


@atexit.register
def _let_go_of_gluon() -> None:
    """Triton's C++ holds on to Gluon's layouts, which 3.9 would report at length as a leak."""
    for name, module in list(sys.modules.items()):
        if name.startswith("triton.experimental.gluon"):
            vars(module).clear()
