"""Points `triton.language` at the interpreter for the length of one launch, and back."""

import traceback
from collections.abc import Callable, Iterator, Mapping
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
    mistakes,
    numerics,
    shortcuts,
    syntax,
)
from labkit.sim.internals.interpreter.builder import Builder
from labkit.sim.internals.interpreter.contract import Machine
from labkit.sim.internals.interpreter.marks import is_unknown
from labkit.sim.internals.interpreter.recording import RecordingBuilder
from labkit.sim.internals.interpreter.taint import TaintingBuilder
from labkit.sim.internals.interpreter.values import plain, scalar
from labkit.sim.internals.launches import language_lock
from labkit.sim.internals.patching import Patch, despite_interrupt
from labkit.sim.internals.tensors import tensor_behind
from labkit.sim.source import Site

# The attributes that Triton lacks, in some or all of its releases. Any other must be there.
_ADDED = {
    "marks", "is_bits", "__get__", "__getattr__", "__setitem__", "__index__", "__bool__",
    "__rlshift__", "__rrshift__", "__rmod__", "__rand__", "__ror__", "__rxor__",
}  # fmt: skip
_running: dict[int, Callable[..., Any]] = {}  # this launch's functions, by id of their JITFunction


def interpret(
    kernel: Any,
    grid: tuple[int, ...],
    arguments: Mapping[str, Any],
    machine: Machine,
    watchers: Mapping[Any, Any],
) -> None:
    """Run a launch on `machine`.

    The `watchers` get the arguments of each call to a jitted function, by its module and name.
    """
    check_options(kernel, dict(arguments))
    with language_lock, _interpreting(machine, grid, arguments):
        interpreter.interpreter_builder.substitutes = {_name(tl.flip): combining.flip}
        interpreter.interpreter_builder.watchers = watchers
        values = {}
        for p in kernel.params:
            value = arguments[p.name]
            if not p.is_constexpr:
                value = _argument(machine, p.name, value, p.annotation_type)
            values[p.name] = value
        machine.run(partial(_python(kernel), **values))


def explain(error: Exception) -> tuple[str, Site] | None:
    """What an error from inside a program comes to, and the kernel's own line. Or None."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    site = functions.site_among(iter(frames))
    if site is None:
        return None
    if not isinstance(error, numerics.Unsupported):
        own = next(f for f, n in frames if (f.f_code.co_filename, n) == (site.file, site.line))
        return mistakes.cause(own, site.text, error), site
    called = "this operation"
    for frame, _ in frames:
        if functions.is_kernel_frame(frame):
            break
        if frame.f_globals["__name__"] == tl.core.__name__ and frame.f_code.co_name != "wrapper":
            called = frame.f_code.co_qualname
    problem = f"uses {str(error) or called}, which the simulator cannot run."
    return f"{problem} labkit.compile can still compile it.", site


def _argument(machine: Machine, name: str, value: Any, annotation: str = "") -> Any:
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


def _name(function: Any) -> tuple[str, str]:
    return function.fn.__module__, function.fn.__qualname__


def _python(function: Any) -> Callable[..., Any]:
    function = interpreter.interpreter_builder.substitutes.get(_name(function), function)
    if not isinstance(function, JITFunction):
        return lambda *args, **named: function(*map(tl.core._unwrap_if_constexpr, args), **named)
    if id(function) not in _running:
        _running[id(function)] = functions.as_python(function, syntax.NAMES, _adapted)
        if watcher := interpreter.interpreter_builder.watchers.get(_name(function)):
            _running[id(function)] = partial(_watched, watcher, function, _running[id(function)])
    return _running[id(function)]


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
        for owner in (tl, tl.core):
            scope.set_attr(owner, "range", syntax.run_time_range)
            scope.set_attr(owner, "static_range", syntax.static_range)
            scope.set_attr(owner, "device_assert", syntax.check)
            scope.set_attr(owner, "map_elementwise", syntax.map_elementwise)
            scope.set_attr(owner, "dot_scaled", numerics.dot_scaled(owner.dot_scaled))
            scope.set_attr(owner, "inline_asm_elementwise", inline.inline_asm_elementwise)
            scope.set_attr(owner, "dot", syntax.dot(owner.dot))
            make = syntax.descriptor(owner.make_tensor_descriptor)
            scope.set_attr(owner, "make_tensor_descriptor", make)
            for name in hints.NAMES:
                scope.set_attr(owner, name, hints.tested(name, getattr(owner, name)))
        reduce, scan = combining.reducing(tl.reduce), combining.scanning(tl.associative_scan)
        for owner in (tl, tl.core):
            scope.set_attr(owner, "reduce", reduce)
            scope.set_attr(owner, "associative_scan", scan)
        for name in ("lshift", "rshift", "mod", "and", "or", "xor"):  # as in `1 << CONSTANT`
            scope.set_attr(tl.constexpr, f"__r{name}__", syntax.reflected(name))
        scope.set_attr(tl.constexpr, "__getattr__", syntax.of_dtype)
        scope.set_attr(interpreter.TensorHandle, "marks", None)
        scope.set_attr(interpreter.TensorHandle, "is_bits", False)  # if so, it may wrap and narrow
        scope.set_attr(tl.tensor, "__init__", shortcuts.sharing_shapes(tl.tensor.__init__))
        scope.set_attr(tl.tensor, "T", property(lambda self: tl.permute(self, (1, 0))))
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(tl.tensor, "__getitem__", syntax.subscript(tl.tensor.__getitem__))
        scope.set_attr(tl.tensor, "__setitem__", syntax.assign_item)
        scope.set_attr(tl.tensor, "__bool__", lambda self: True)  # Triton's own `if other`
        semantic, name = interpreter.interpreter_semantic, "binary_op_type_checking_impl"
        scope.set_attr(semantic, name, shortcuts.matching_operands(getattr(semantic, name)))
        scope.set_attr(interpreter, "_get_np_dtype", numerics.numpy_dtype)
        scope.set_attr(interpreter.ReduceOps, "sum", numerics.reduce_sum)
        scope.set_attr(interpreter.ScanOps, "cumsum", numerics.running_sum)
        scope.set_attr(interpreter.ReduceOps, "generic_reduce", combining.reduce_by_halves)
        scope.set_attr(interpreter.ScanOps, "generic_scan", combining.scan_by_doubling)
        scope.set_attr(JITFunction, "__call__", lambda self, *a, **k: _python(self)(*a, **k))
        scope.set_attr(JITFunction, "__get__", _bind)
        changed = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
        changed[tl.tensor, "T"] = vars(tl.tensor)["T"]
    finally:
        scope.restore()
        for name in vars(tl.tensor).keys() - own:  # inherited ones come back as the class's own
            delattr(tl.tensor, name)
    originals = {where: vars(where[0]).get(where[1]) for where in changed}
    by_id = {id(old): changed[where] for where, old in originals.items() if callable(old)}
    return Patch(changed, adds=_ADDED), by_id


def _bind(function: Any, instance: Any, _: type | None = None) -> Any:
    """Makes `block.sum()` work, where `sum` is itself a `@triton.jit` function."""
    return function if instance is None else MethodType(function, instance)


@contextmanager
def _interpreting(
    machine: Machine, grid: tuple[int, ...], arguments: Mapping[str, Any]
) -> Iterator[None]:
    builder = interpreter.interpreter_builder
    patch, own_type, own_state = _patch()[0], type(builder), dict(vars(builder))

    def restore() -> None:
        patch.restore()
        builder.__class__, builder.__dict__ = own_type, own_state
        _running.clear()

    try:
        patch.apply()
        builder.__class__ = TaintingBuilder if machine.tracks_taint else Builder
        if machine.tape is not None:
            builder.__class__ = RecordingBuilder
        builder.machine = machine
        builder.grid_dim = (*grid, 1, 1)[:3]
        # The overflow checks only feed assertions that are switched off, and triple the time.
        builder.options = SimpleNamespace(**vars(builder.options) | {"sanitize_overflow": False})
        builder.options.allowed_dot_input_precisions += ("bf16x3", "bf16x6")
        builder.options.num_warps = arguments.get("num_warps", 4)
        builder.options.num_ctas = arguments.get("num_ctas", 1)
        builder.options.backend_name, builder.options.arch = "cuda", f"sm{machine.arch}"
        yield
    finally:
        despite_interrupt(restore)
