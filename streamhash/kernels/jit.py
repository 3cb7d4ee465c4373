"""Numba's options, and the few LLVM helpers that the vector kernels share."""

from collections.abc import Callable
from typing import Any

import numba.extending
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

intrinsic: Any = numba.extending.intrinsic  # its own annotations count the typing context as an argument


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(nogil=True, error_model="numpy", cache=True, **options)(function)
        except RuntimeError:  # no cache folder is writable
            return numba.njit(nogil=True, error_model="numpy", **options)(function)

    return compile_lazily


kernel = _compiler(fastmath=False)  # said outright, or a kernel would take on its caller's setting
# May reorder a sum, so that it runs on vectors. NaN and infinity keep their meaning.
summing_kernel = _compiler(fastmath={"reassoc", "contract"})
# Cannot allocate, and so need not count references: threads that share an array would fight over its count.
lean_kernel = _compiler(_nrt=False, forceinline=False)
# The same, for a step so small that passing its arguments would cost more than its work.
inline_kernel = _compiler(_nrt=False, forceinline=True)


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view. Numba would compile a kernel twice if its input came both writable and not."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@intrinsic
def popcount(typing_context: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(typing_context: Any, word: Any) -> Any:
    """The position of the lowest set bit of a word that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.uint64), emit


def call_llvm(builder: Any, name: str, *args: Any) -> Any:
    """Call an LLVM intrinsic whose result has the type of its first argument."""
    signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def splat(builder: Any, value: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, ir.IntType(32)(0))
    return shuffle(builder, single, single, [0] * count)


def address(builder: Any, pointer: Any, *terms: Any) -> Any:
    """`pointer` moved on by the sum of `terms`, each an int or an LLVM value."""
    for term in terms:
        pointer = builder.gep(pointer, [ir.IntType(64)(term) if isinstance(term, int) else term])
    return pointer


def load_vector(builder: Any, pointer: Any, vector_type: Any) -> Any:
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)


def unpack_arrays(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """An intrinsic's arguments, with each array opened to give its `data` and `shape`."""
    return [
        context.make_array(kind)(context, builder, arg) if isinstance(kind, types.Array) else arg
        for kind, arg in zip(signature.args, args, strict=True)
    ]
