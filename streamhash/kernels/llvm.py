"""The processor's own instructions for bits and memory, and the LLVM helpers that the vector kernels share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba.extending
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature

intrinsic: Any = numba.extending.intrinsic  # its own annotations count the typing context as an argument


@intrinsic
def popcount(typing_context: object, word: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
    """Count the set bits of a word."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), emit


@intrinsic
def lowest_bit(typing_context: object, word: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
    """Return the position of the lowest set bit of a word that is not zero."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.uint64), emit


@intrinsic
def prefetch(typing_context: object, array: types.Type, index: types.Type) -> tuple[Signature, Callable[..., None]]:
    """Start to bring an entry of a 1-D array into the processor's cache."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        array, index = unpack_arrays(context, builder, signature, args)
        entry = builder.bitcast(address(builder, array.data, index), cgutils.voidptr_t)
        reading, to_nearest_cache, data = map(cgutils.int32_t, (0, 3, 1))
        kind = ir.FunctionType(ir.VoidType(), [entry.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch")
        builder.call(function, [entry, reading, to_nearest_cache, data])

    return types.void(array, types.int64), emit


@intrinsic
def add_scaled(typing_context: object, out: Any, values: Any, factor: Any) -> Any:
    """Add `factor * values` to the first entries of `out`. On short arrays, LLVM's own loop takes twice as long."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        (out, values, factor), start = unpack_arrays(context, builder, signature, args), cgutils.intp_t(0)
        for lanes in (16, 4, 1):
            kind, stop = ir.VectorType(factor.type, lanes), builder.and_(values.nitems, cgutils.intp_t(-lanes))
            with cgutils.for_range_slice(builder, start, stop, cgutils.intp_t(lanes)) as (first, _):
                sums, terms = (
                    builder.bitcast(address(builder, one.data, first), kind.as_pointer()) for one in (out, values)
                )
                products = builder.fmul(splat(builder, factor, lanes), load_vector(builder, terms, kind))
                builder.store(builder.fadd(load_vector(builder, sums, kind), products), sums, align=1)
            start = stop

    is_possible = out.dtype == values.dtype and out.layout == values.layout == "C"
    return (types.void(out, values, out.dtype), emit) if is_possible else None


def call_llvm(builder: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic whose result has the type of its first argument."""
    signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Iterable[int]) -> ir.Value:
    """Pick lanes from two vectors, which are numbered as if the second followed the first."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def splat(builder: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    """Repeat a value in each of `count` lanes."""
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, ir.IntType(32)(0))
    return shuffle(builder, single, single, [0] * count)


def address(builder: ir.IRBuilder, pointer: ir.Value, *terms: int | ir.Value) -> ir.Value:
    """Move a pointer on by the sum of `terms`."""
    for term in terms:
        pointer = builder.gep(pointer, [ir.IntType(64)(term) if isinstance(term, int) else term])
    return pointer


def load_vector(builder: ir.IRBuilder, pointer: ir.Value, vector_type: ir.VectorType) -> ir.Value:
    """Load a vector from an address that need not be aligned."""
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)


def unpack_arrays(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
) -> list[Any]:
    """Return an intrinsic's arguments, with each array opened to give its `data` and `shape`."""
    return [
        context.make_array(kind)(context, builder, arg) if isinstance(kind, types.Array) else arg
        for kind, arg in zip(signature.args, args, strict=True)
    ]
