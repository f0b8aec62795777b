"""Block pointers, which Triton 3.9 removed, as a library.

A block pointer is a window on a strided tensor. Loading through one works out a block of
pointers and a mask, which is all that Triton's own compiler did with them.
"""

from typing import Any

import triton
import triton.language as tl

from labkit.language._internals import pointer_aggregate

_NONE = tl.constexpr("")  # Triton 3.6 cannot pass a bare string on as a default
_moves_a_copy = triton.must_use_result("It gives a new block pointer, so assign it: p = ...")


@pointer_aggregate
class BlockPointer:
    """What `make_block_ptr` returns. It can be passed to functions and carried round a loop."""

    base: tl.tensor
    shape: tl.tuple
    strides: tl.tuple
    offsets: tl.tuple
    block_shape: tl.tuple

    @triton.constexpr_function
    def __init__(self, base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any) -> None:
        self.base = base
        self.shape = tl.tuple(shape)
        self.strides = tl.tuple(strides)
        self.offsets = tl.tuple(offsets)
        self.block_shape = tl.tuple([tl.constexpr(side) for side in block_shape])

    @property
    def dtype(self) -> tl.dtype:
        sides = [side.value for side in self.block_shape]
        return tl.pointer_type(tl.block_type(self.base.dtype.element_ty, sides))

    @_moves_a_copy
    @triton.jit
    def advance(self, offsets: tl.tuple) -> "BlockPointer":
        steps = _int64(offsets)
        tl.static_assert(len(steps) == len(self.offsets), "advance needs one offset for each axis")
        moved: tl.tuple = ()
        for axis in tl.static_range(len(steps)):
            moved += (self.offsets[axis] + steps[axis],)
        return BlockPointer(self.base, self.shape, self.strides, moved, self.block_shape)  # type: ignore[no-any-return]

    @triton.jit
    def load(
        self, mask: None = None, other: None = None,
        boundary_check: tl.constexpr = None, padding_option: tl.constexpr = _NONE,
        cache_modifier: tl.constexpr = _NONE, eviction_policy: tl.constexpr = _NONE,
        volatile: tl.constexpr = False,
    ) -> tl.tensor:  # fmt: skip
        tl.static_assert(
            mask is None and other is None,
            "a block pointer takes boundary_check and padding_option, not mask and other",
        )
        AXES: tl.constexpr = _checked_axes(boundary_check, len(self.shape))
        FILL: tl.constexpr = _padding(padding_option, self.base.dtype.element_ty)
        return tl.load(
            _pointers(self), _inside(self, AXES) if AXES else None, FILL if AXES else None,
            cache_modifier=cache_modifier, eviction_policy=eviction_policy, volatile=volatile,
        )  # fmt: skip

    @triton.jit
    def store(
        self, value: tl.tensor, mask: None = None, boundary_check: tl.constexpr = None,
        cache_modifier: tl.constexpr = _NONE, eviction_policy: tl.constexpr = _NONE,
    ) -> None:  # fmt: skip
        tl.static_assert(mask is None, "a block pointer takes boundary_check, not mask")
        _check_value(value.type if hasattr(value, "dtype") else value, self.dtype.element_ty)
        AXES: tl.constexpr = _checked_axes(boundary_check, len(self.shape))
        tl.store(
            _pointers(self), value, _inside(self, AXES) if AXES else None,
            cache_modifier=cache_modifier, eviction_policy=eviction_policy,
        )  # fmt: skip


@triton.jit
def make_block_ptr(
    base: tl.tensor, shape: tl.tuple, strides: tl.tuple, offsets: tl.tuple,
    block_shape: tl.constexpr, order: tl.constexpr,
) -> BlockPointer:  # fmt: skip
    """A window of `block_shape`, at `offsets`, on the tensor at `base` with `shape` and `strides`.

    `order` lists the axes from the fastest to the slowest. It is checked and has no effect.
    """
    shape, strides, offsets = _int64(shape), _int64(strides), _int64(offsets)
    _check_window(base.type, block_shape, order, len(shape), len(strides), len(offsets))
    return BlockPointer(base, shape, strides, offsets, _constants(block_shape, "block_shape"))  # type: ignore[no-any-return]


@_moves_a_copy
@triton.jit
def advance(base: BlockPointer, offsets: tl.tuple) -> BlockPointer:
    """A new block pointer, `offsets` elements further along each axis. `base` does not move."""
    tl.static_assert(isinstance(base, BlockPointer), "advance takes a block pointer; add to others")
    return base.advance(offsets)  # type: ignore[no-any-return]


@triton.jit
def load(
    pointer: tl.tensor, mask: tl.tensor = None, other: tl.tensor = None,
    boundary_check: tl.constexpr = None, padding_option: tl.constexpr = _NONE,
    cache_modifier: tl.constexpr = _NONE, eviction_policy: tl.constexpr = _NONE,
    volatile: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """`tl.load`, for plain pointers and for block pointers.

    Lanes that are outside the tensor along an axis in `boundary_check` touch no memory. They give
    zeros or NaNs if `padding_option` is "zero" or "nan", and are otherwise undefined.
    """
    if isinstance(pointer, BlockPointer):
        return pointer.load(
            mask, other, boundary_check, padding_option, cache_modifier, eviction_policy, volatile
        )
    else:
        _check_plain(boundary_check, padding_option)
        return tl.load(
            pointer, mask, other,
            cache_modifier=cache_modifier, eviction_policy=eviction_policy, volatile=volatile,
        )  # fmt: skip


@triton.jit
def store(
    pointer: tl.tensor, value: tl.tensor, mask: tl.tensor = None,
    boundary_check: tl.constexpr = None,
    cache_modifier: tl.constexpr = _NONE, eviction_policy: tl.constexpr = _NONE,
) -> None:  # fmt: skip
    """`tl.store`, for plain pointers and for block pointers."""
    if isinstance(pointer, BlockPointer):
        pointer.store(value, mask, boundary_check, cache_modifier, eviction_policy)
    else:
        _check_plain(boundary_check, "")
        tl.store(
            pointer, value, mask, cache_modifier=cache_modifier, eviction_policy=eviction_policy
        )


@triton.jit
def _along(window: BlockPointer, AXIS: tl.constexpr) -> tl.tensor:
    """The lanes' coordinates along one axis, shaped to broadcast over the others."""
    index = window.offsets[AXIS] + tl.arange(0, window.block_shape[AXIS]).to(tl.int64)
    for other in tl.static_range(len(window.shape)):
        if other != AXIS:
            index = tl.expand_dims(index, other)
    return index


@triton.jit
def _pointers(window: BlockPointer) -> tl.tensor:
    offsets = _along(window, 0) * window.strides[0]
    for axis in tl.static_range(1, len(window.shape)):
        offsets = offsets + _along(window, axis) * window.strides[axis]
    return window.base + offsets


@triton.jit
def _inside(window: BlockPointer, AXES: tl.constexpr) -> tl.tensor:
    """The mask of the axes whose bits are set in `AXES`."""
    mask = True
    for axis in tl.static_range(len(window.shape)):
        if AXES >> axis & 1:
            index = _along(window, axis)
            mask = mask & ((index >= 0) & (index < window.shape[axis]))
    return mask


@triton.jit
def _int64(values: tl.tuple) -> tl.tuple:
    """A tuple of run-time integers. For one axis, a bare integer will do."""
    if hasattr(values, "__len__"):
        wide: tl.tuple = ()
        for i in tl.static_range(len(values)):
            wide += (_scalar(values[i]),)
        return wide
    else:
        return (_scalar(values),)


@triton.jit
def _scalar(value: tl.tensor) -> tl.tensor:
    value = value + 0  # a constant becomes a run-time value
    tl.static_assert(
        value.dtype.is_int() and len(value.shape) == 0,
        "shape, strides and offsets take one integer for each axis, not a block or a float",
    )
    return value.to(tl.int64)


@triton.constexpr_function
def _constants(values: Any, name: str) -> tuple[int, ...]:
    items = [getattr(v, "value", v) for v in (values if hasattr(values, "__len__") else [values])]
    if not all(isinstance(item, int) for item in items):
        raise TypeError(f"{name} must hold integers that are known at compile time")
    return tuple(items)


@triton.constexpr_function
def _check_window(base: Any, block_shape: Any, order: Any, *lengths: int) -> None:
    if not base.is_ptr():
        raise TypeError(f"base is {base}; it must be a single pointer")
    sides, axes = _constants(block_shape, "block_shape"), _constants(order, "order")
    if not sides or any(side < 1 or side & (side - 1) for side in sides):
        raise ValueError(f"block_shape={sides} must hold powers of two")
    if any(length != len(sides) for length in lengths):
        raise ValueError(
            f"block_shape has {len(sides)} axes, so shape, strides and offsets must too, "
            f"but their lengths are {lengths}"
        )
    if sorted(axes) != list(range(len(sides))):
        raise ValueError(f"order={axes} must name each axis from 0 to {len(sides) - 1} once")


@triton.constexpr_function
def _checked_axes(boundary_check: Any, rank: int) -> int:
    """One bit for each axis that is named."""
    axes = () if boundary_check is None else _constants(boundary_check, "boundary_check")
    if len(set(axes)) < len(axes) or not all(0 <= axis < rank for axis in axes):
        raise ValueError(f"boundary_check={axes} must name different axes from 0 to {rank - 1}")
    return sum(1 << axis for axis in axes)


@triton.constexpr_function
def _padding(option: str | None, dtype: Any) -> float | None:
    if not option:
        return None
    if option not in ("zero", "nan"):
        raise ValueError(f"padding_option={option!r} must be 'zero', 'nan' or ''")
    if dtype.is_floating():
        return 0.0 if option == "zero" else float("nan")
    if option == "nan":
        raise ValueError(f"padding_option='nan' needs floats, not {dtype}; use 'zero'")
    return 0


@triton.constexpr_function
def _check_value(value: Any, block: Any) -> None:
    """`value` is the type of what is stored, or else a constant, which takes the block's type."""
    if not isinstance(value, tl.dtype):
        if isinstance(value, float) and block.scalar.is_int():
            raise TypeError(f"the block pointer holds {block.scalar}, and the value is {value}")
        return
    if value.is_block() and (shape := _constants(value.shape, "shape")) != tuple(block.shape):
        raise ValueError(
            f"the block pointer has shape {tuple(block.shape)}, and the value {shape}; "
            "they must be the same, or the value a scalar"
        )
    as_bytes = (block.scalar, value.scalar) == (tl.int1, tl.int8)  # as Triton 3.7 stores bools
    if value.scalar != block.scalar and not as_bytes:
        raise TypeError(
            f"the block pointer holds {block.scalar}, and the value is {value.scalar}; "
            "convert it with .to(pointer.dtype.element_ty)"
        )


@triton.constexpr_function
def _check_plain(boundary_check: Any, padding_option: str | None) -> None:
    if padding_option or (
        boundary_check is not None and _constants(boundary_check, "boundary_check")
    ):
        raise ValueError(
            "boundary_check and padding_option need a block pointer; "
            "plain pointers take mask and other"
        )
