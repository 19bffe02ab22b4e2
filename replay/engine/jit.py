"""How kernels are declared, and the arrays that they work on.

A kernel lists its argument types, so it is compiled (or loaded from Numba's cache) when its module is
imported and can never be compiled inside a measured cycle. An operator's module is imported when a query first uses it.
"""

import math
import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import numpy.typing as npt
import pyarrow as pa
from llvmlite import ir
from numba.core import cgutils

from replay.engine.kernel_cache import KernelCache

type Array = npt.NDArray[Any]
type Kernel = Callable[..., Any]

INT, FLOAT, FLAG = numba.int64, numba.float64, numba.boolean
_POOLED_FROM_ROWS, _REUSED_UP_TO_POSITIONS = 2048, 32_000
_HUGE_PAGE_BYTES, _SPARSE_FROM_BYTES = 4 << 20, 512 << 20
# Kernels allocate nothing, so they need none of the reference counting that would slow their loops.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def reads(dtype: npt.DTypeLike, dimensions: int = 1) -> Any:
    """The type of an array argument that a kernel only reads."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C", readonly=True)


def writes(dtype: npt.DTypeLike, dimensions: int = 1) -> Any:
    """The type of an array argument that a kernel may change."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C")


# Positions (of rows, slots and key codes) are 32 bits wide; times and row ids are 64.
POSITIONS, INTS, FLOATS, MASK = reads(np.int32), reads(np.int64), reads(np.float64), reads(np.bool_)
NO_POSITIONS, NO_INTS = np.empty(0, np.int32), np.empty(0, np.int64)
ALL_VALID = np.empty(0, np.bool_)
"""Stands for the validity mask of a column that has no nulls."""


def kernel(*signatures: tuple[Any, ...]) -> Callable[[Kernel], Kernel]:
    """Compile a function now, for each of these tuples of argument types and for no others."""

    def compile_kernel(function: Kernel) -> Kernel:
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
        with suppress(RuntimeError, OSError):  # with no folder to write to, every process compiles for itself
            dispatcher._cache = KernelCache(function, _OPTIONS)
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher  # type: ignore[no-any-return]

    return compile_kernel


def inlined(function: Kernel) -> Kernel:
    """A helper that only kernels call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)  # type: ignore[no-any-return]


@inlined
def is_valid(valid: Array, row: int) -> bool:
    return len(valid) == 0 or valid[row]


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def prefetch(_typing_context: Any, array: Any, row: Any) -> Any:
    """Start loading a row of an array that a later turn of the loop will need. Any row number is safe."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        loaded = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(context.cast(builder, arguments[1], row, INT), builder.extract_value(loaded.strides, 0))
        address = builder.gep(builder.bitcast(loaded.data, cgutils.voidptr_t), [offset])
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # read; all cache levels; data

    return numba.void(array, row), generate


def allocate(length: int, dtype: npt.DTypeLike) -> Array:
    """An uninitialised array. Arrow's pool maps huge pages, which fill several times faster than NumPy's."""
    if length < _POOLED_FROM_ROWS:
        return np.empty(length, dtype)
    return np.frombuffer(pa.allocate_buffer(length * np.dtype(dtype).itemsize), dtype)


def new_positions(length: int) -> Array:
    """Uninitialised, and soon dropped. NumPy gives out the same memory again, at a tenth of the pool's cost a call."""
    return np.empty(length, np.int32) if length < _REUSED_UP_TO_POSITIONS else allocate(length, np.int32)


def _zeros(shape: tuple[int, ...], dtype: np.dtype[Any], *, is_sparse: bool) -> Array:
    """Takes memory only as it is used. NumPy's own zeros get no huge pages, and cost eight times as much to touch."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE_BYTES or (is_sparse and size > _SPARSE_FROM_BYTES) or sys.platform != "linux":
        return np.zeros(shape, dtype)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux may be built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def grown(array: Array, length: int, fill: int = 0) -> Array:
    """`array`, or a longer copy with room for `length` rows. Doubling keeps the cost per row constant."""
    if length <= len(array):
        return array
    longer = _zeros((max(length, 2 * len(array)), *array.shape[1:]), array.dtype, is_sparse=length > 4 * len(array))
    if fill:
        longer[len(array) :] = fill
    longer[: len(array)] = array
    return longer


def positions(mask: Array) -> Array:
    """The rows in which `mask` is true."""
    return mask.nonzero()[0].astype(np.int32)


def has_zero(integers: Array) -> bool:
    return bool(np.count_nonzero(integers) < len(integers))  # several times faster than `all`


def first_positions(length: int) -> Array:
    """The positions 0 to `length - 1`."""
    return np.arange(length, dtype=np.int32)


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _folded_product(_typing_context: Any, _one: Any, _other: Any) -> Any:
    """The high half of a 128-bit product, xor its low half."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word, wide = ir.IntType(64), ir.IntType(128)
        product = builder.mul(*(builder.zext(each, wide) for each in arguments))
        return builder.xor(builder.trunc(product, word), builder.trunc(builder.lshr(product, wide(64)), word))

    return INT(INT, INT), generate


@inlined
def mixed(low: int, high: int) -> int:
    """A hash of two words, whose low bits depend on all of theirs. It may be negative."""
    bits = _folded_product(low ^ 0x243F6A8885A308D3, high ^ 0x4F1BBCDCBFA53E0B)
    # Without this, keys whose low bits never change, such as whole floats, would fall into clusters.
    return bits ^ (bits >> 37)  # type: ignore[no-any-return]
