"""Points `triton.language` at the interpreter for the length of one launch, and back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import triton.language as tl
import triton.language.extra.cuda
import triton.language.extra.libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from labkit.sim.internals.compiler import check_options
from labkit.sim.internals.interpreter import (
    combining,
    functions,
    hints,
    inline,
    numerics,
    shortcuts,
    syntax,
)
from labkit.sim.internals.interpreter.builder import Builder
from labkit.sim.internals.interpreter.contract import is_unknown
from labkit.sim.internals.interpreter.numerics import plain, scalar
from labkit.sim.internals.interpreter.recording import RecordingBuilder
from labkit.sim.internals.interpreter.taint import TaintingBuilder
from labkit.sim.internals.launches import language_lock
from labkit.sim.internals.patching import Patch, Replacements, wrapped
from labkit.sim.internals.tensors import tensor_behind

_REFLECTED = "lshift", "rshift", "mod", "and", "or", "xor"  # as in `1 << CONSTANT`
_MATH = [name for name, each in vars(tl.math).items() if tl.core.is_builtin(each)]
# The attributes that Triton lacks, in some or all of its releases. Any other must be there.
_ADDED = {"marks", "is_bits", "__get__", "__getattr__", "__setitem__", "__index__", "__bool__"}
_ADDED |= {f"__r{name}__" for name in _REFLECTED}


def interpret(
    kernel: Any, grid: tuple[int, ...], arguments: Mapping[str, Any], machine: Any
) -> None:
    """Run a launch on a `machine.Machine`."""
    check_options(kernel, dict(arguments))
    with language_lock, _patch()[0], _builder_for(machine, grid, arguments):
        values = {}
        for p in kernel.params:
            value = arguments[p.name]
            if not p.is_constexpr:
                value = _argument(machine, p.name, value, p.annotation_type)
            values[p.name] = value
        machine.run(partial(_python(kernel), **values))


def _argument(machine: Any, name: str, value: Any, annotation: str = "") -> Any:
    """A launch argument as the kernel sees it."""
    if hasattr(value, "data_ptr") and (tensor := tensor_behind(value)) is not None:
        pointer = machine.pointer_to(name, tensor) + value.data_ptr() - tensor.data_ptr()
        return scalar(pointer, tl.str_to_ty(annotation or mangle_type(value), None))
    if isinstance(value, int | float):
        kind = "u1" if isinstance(value, bool) else mangle_type(value)
        return scalar(value, tl.str_to_ty(annotation or kind, None))
    if isinstance(value, tuple):
        items = [_argument(machine, f"{name}[{i}]", item) for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, TensorDescriptor):
        return interpreter.interpreter_semantic.make_tensor_descriptor(
            base=_argument(machine, name, value.base),
            shape=[scalar(size, tl.int32) for size in value.shape],
            strides=[*(scalar(stride, tl.int64) for stride in value.strides[:-1]), tl.constexpr(1)],
            block_shape=[tl.constexpr(size) for size in value.block_shape],
            padding_option=value.padding,
        )
    if value is None or isinstance(value, str | tl.constexpr | tl.dtype | JITFunction):
        return value
    raise TypeError(f"{name} is a {type(value).__name__}; a kernel takes torch tensors and numbers")


def _python(function: Any) -> Any:
    """What runs in the place of a jitted function, for the length of this launch."""
    if function is tl.flip:
        return combining.flip
    builder = interpreter.interpreter_builder
    if (python := builder.functions.get(id(function))) is None:
        python = functions.as_python(function, syntax.NAMES, _adapted)
        name = function.fn.__module__, function.fn.__qualname__
        if watcher := builder.machine.shared.watchers.get(name):
            python = partial(_watched, watcher, function, python)
        builder.functions[id(function)] = python
    return python


def _adapted(value: Any) -> Any:
    """Patching misses a module's own builtins, and its names for Triton's, as in `exp = tl.exp`."""
    if id(value) in _patch()[1]:
        return _patch()[1][id(value)]
    if isinstance(value, FunctionType) and tl.core.is_builtin(value):
        return partial(value, _semantic=interpreter.interpreter_semantic)
    return value


def _watched(watcher: Any, function: Any, python: Any, *args: Any, **named: Any) -> Any:
    given = dict(zip(function.arg_names, args, strict=False), **named)
    if not any(is_unknown(v.handle).any() for v in given.values() if isinstance(v, tl.tensor)):
        watcher(**{name: plain(value) for name, value in given.items()})
    return python(*args, **named)


@contextmanager
def compiling() -> Iterator[None]:
    """Gives `triton.language` back to the compiler for a moment, in the middle of a launch."""
    _patch()[0].restore()
    try:
        yield
    finally:
        _patch()[0].apply()


@cache
def _patch() -> tuple[Patch, dict[int, Any]]:
    """Triton's own patches and ours; and each replacement by the id of the function it replaces.

    They are worked out once, since that is the slow part.
    """
    # Triton imports its code generator on first use, and that keeps the builtins it finds then.
    import_module("triton.compiler.code_generator")
    mangle_type(0)  # imports Gluon, which does the same
    own = set(vars(tl.tensor))
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        cuda, generic = triton.language.extra.cuda, triton.language.extra.libdevice
        for module in (cuda, cuda.libdevice):
            interpreter._patch_builtin(module, interpreter.interpreter_builder, scope)
        for name, function in vars(cuda.libdevice).items():
            if callable(function) and hasattr(generic, name):
                scope.set_attr(generic, name, function)
        changed = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
        changed |= _replacements()
    finally:
        scope.restore()
        for name in vars(tl.tensor).keys() - own:  # inherited ones come back as the class's own
            delattr(tl.tensor, name)
    originals = {where: vars(where[0]).get(where[1]) for where in changed}
    by_id = {id(old): changed[where] for where, old in originals.items() if callable(old)}
    return Patch(changed, adds=_ADDED), by_id


def _replacements() -> Replacements:
    """What takes the place of the interpreter's own patches, or adds to them."""
    language: dict[str, Any] = {
        "range": syntax.run_time_range,
        "static_range": syntax.static_range,
        "device_assert": syntax.check,
        "map_elementwise": syntax.map_elementwise,
        "inline_asm_elementwise": inline.inline_asm_elementwise,
    }
    wrappers: dict[str, Any] = {
        "dot": syntax.dot,
        "dot_scaled": numerics.dot_scaled,
        "make_tensor_descriptor": syntax.descriptor,
        "reduce": combining.reduction,
        "associative_scan": combining.scan,
        **{name: partial(hints.tested, name) for name in hints.PROMISES},
    }
    language |= {name: partial(each, getattr(tl, name)) for name, each in wrappers.items()}
    semantic, matching = interpreter.interpreter_semantic, "binary_op_type_checking_impl"
    return {
        **{(owner, name): each for owner in (tl, tl.core) for name, each in language.items()},
        **{(tl.constexpr, f"__r{name}__"): syntax.reflected(name) for name in _REFLECTED},
        # Triton's interpreter misses the methods that come from tl.math, such as `x.exp()`.
        **{(tl.tensor, name): getattr(tl.math, name) for name in _MATH if hasattr(tl.tensor, name)},
        (tl.constexpr, "__getattr__"): syntax.of_dtype,
        (interpreter.TensorHandle, "marks"): None,
        (interpreter.TensorHandle, "is_bits"): False,  # if so, it may wrap and narrow
        (tl.tensor, "__init__"): shortcuts.sharing_shapes(tl.tensor.__init__),
        (tl.tensor, "T"): property(lambda self: tl.permute(self, (1, 0))),
        (tl.tensor, "__index__"): lambda self: int(self.handle.data.item()),
        **wrapped({(tl.tensor, "__getitem__"): syntax.subscript}),
        (tl.tensor, "__setitem__"): syntax.refuse_indexing,
        (tl.tensor, "__bool__"): lambda self: True,  # Triton's own `if other`
        (semantic, matching): partial(shortcuts.matching_operands, getattr(semantic, matching)),
        (interpreter, "_get_np_dtype"): numerics.numpy_dtype,
        (interpreter.ReduceOps, "sum"): numerics.reduce_sum,
        (interpreter.ScanOps, "cumsum"): numerics.running_sum,
        (interpreter.ReduceOps, "generic_reduce"): combining.reduce_by_halves,
        (interpreter.ScanOps, "generic_scan"): combining.scan_by_doubling,
        (JITFunction, "__call__"): lambda self, *args, **named: _python(self)(*args, **named),
        (JITFunction, "__get__"): _bind,
    }


def _bind(function: Any, instance: Any, _: type | None = None) -> Any:
    """Makes `block.sum()` work, where `sum` is itself a `@triton.jit` function."""
    return function if instance is None else MethodType(function, instance)


def _builder_for(machine: Any, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> Patch:
    """Triton's patches hold on to its one builder, so that very object is turned into ours."""
    builder = interpreter.interpreter_builder
    options = SimpleNamespace(**vars(builder.options))
    options.sanitize_overflow = False  # it only feeds assertions that are off, and triples the time
    options.allowed_dot_input_precisions += ("bf16x3", "bf16x6")
    options.num_warps = arguments.get("num_warps", 4)
    options.num_ctas = arguments.get("num_ctas", 1)
    options.backend_name, options.arch = "cuda", f"sm{machine.arch}"
    state = {"machine": machine, "options": options, "grid_dim": (*grid, 1, 1)[:3], "functions": {}}
    kind = TaintingBuilder if machine.tracks_taint else Builder
    kind = kind if machine.tape is None else RecordingBuilder
    return Patch({(builder, "__dict__"): vars(builder) | state, (builder, "__class__"): kind})
