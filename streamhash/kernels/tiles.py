"""Hamming distances from a query to 64 codes at once.

A tile holds 64 codes as byte planes: byte 0 of every code, then byte 1 of every code, and so on. One vector
operation then serves all 64. A processor that counts the bits of bytes (NEON, AVX-512) does just that. AVX2
cannot, so there each half byte is looked up in a table of its distances to the query's half byte.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from streamhash.kernels.jit import frozen, kernel
from streamhash.kernels.llvm import address, call_llvm, intrinsic, load_vector, shuffle, splat, unpack_arrays

LANES = 64  # codes in a tile
TOGETHER = 4  # queries that `any_within` takes; more would not fit AVX2's registers
SATURATED = 255  # where a distance held in a byte stops growing

_I8, _I16, _I64 = ir.IntType(8), ir.IntType(16), ir.IntType(64)
_BYTES, _SHORTS = ir.VectorType(_I8, LANES), ir.VectorType(_I16, LANES)
_HALF_BYTE_DISTANCES = bytes(
    (half ^ other).bit_count() for byte in range(256) for half in (byte & 15, byte >> 4) for other in range(16)
)


def to_tiles(codes: np.ndarray) -> np.ndarray:
    """Turn (n, words) codes into (tiles, bytes, 64), padded with zero codes, starting on a cache line."""
    tiles = empty_tiles((len(codes) + LANES - 1) // LANES, codes.shape[1])
    transpose(frozen(codes), tiles)
    return tiles


def empty_tiles(n_tiles: int, n_words: int) -> np.ndarray:
    """Allocate tiles that start on a cache line."""
    size = n_tiles * n_words * 8 * LANES
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].reshape(n_tiles, n_words * 8, LANES)


@kernel
def transpose(codes: np.ndarray, tiles: np.ndarray) -> None:
    """Write codes into tiles."""
    words = np.empty(LANES, np.uint64)
    for tile in range(len(tiles)):
        rows = codes[tile * LANES : (tile + 1) * LANES]
        words[len(rows) :] = 0
        for word in range(codes.shape[1]):
            for lane in range(len(rows)):
                words[lane] = rows[lane, word]
            for byte in range(8):
                plane = tiles[tile, word * 8 + byte]
                for lane in range(LANES):
                    plane[lane] = words[lane] >> np.uint64(8 * byte)


def _count_by_table(context: Any, builder: Any, plane: Any, query_byte: Any) -> list[Any]:
    tables = context.insert_const_bytes(builder.module, _HALF_BYTE_DISTANCES, "half_byte_distances")
    row = builder.mul(builder.zext(query_byte, _I64), _I64(32))
    counts = []
    for side, halves in enumerate([builder.and_(plane, _BYTES(15)), builder.lshr(plane, _BYTES(4))]):
        table = load_vector(builder, address(builder, tables, row, 16 * side), ir.VectorType(_I8, 16))
        table = shuffle(builder, table, table, [*range(16)] * 2)
        low, high = (
            call_llvm(builder, "llvm.x86.avx2.pshuf.b", table, shuffle(builder, halves, halves, lanes))
            for lanes in (range(32), range(32, 64))
        )
        counts.append(shuffle(builder, low, high, range(LANES)))
    return counts


def _add_plane(context: Any, builder: Any, total: Any, plane: Any, query_byte: Any) -> None:
    """Add the mismatches in one byte plane to the byte counters at `total`."""
    features = context.codegen().magic_tuple()[2].split(",")
    if "+avx2" in features and "+avx512bitalg" not in features:
        counts = _count_by_table(context, builder, plane, query_byte)
    else:
        mismatches = builder.xor(plane, splat(builder, query_byte, LANES))
        counts = [call_llvm(builder, "llvm.ctpop.v64i8", mismatches)]
    for count in counts:
        builder.store(call_llvm(builder, "llvm.uadd.sat.v64i8", builder.load(total), count), total)


def _add_word(context: Any, builder: Any, totals: list[Any], arrays: list[Any], numbers: list[Any], word: Any) -> None:
    """Add the mismatches in one word of a tile's codes to the counters of the queries with these numbers."""
    tiles, tile, queries = arrays[:3]
    n_bytes = builder.extract_value(tiles.shape, 1)
    query_bytes = builder.bitcast(queries.data, _I8.as_pointer())
    start = builder.mul(word, _I64(8))
    planes = address(builder, tiles.data, builder.mul(builder.add(builder.mul(tile, n_bytes), start), _I64(LANES)))
    for byte in range(8):
        plane = load_vector(builder, address(builder, planes, byte * LANES), _BYTES)
        for number, total in zip(numbers, totals, strict=True):
            query_byte = builder.load(address(builder, query_bytes, builder.mul(number, n_bytes), start, byte))
            _add_plane(context, builder, total, plane, query_byte)


def _lanes_within(builder: Any, distances: Any, limit: Any) -> Any:
    limits = splat(builder, builder.trunc(limit, distances.type.element), LANES)
    return builder.bitcast(builder.icmp_unsigned("<=", distances, limits), _I64)


def _any_within(context: Any, builder: Any, arrays: list[Any], numbers: list[Any], limits: Any) -> Any:
    totals = [cgutils.alloca_once_value(builder, _BYTES(0)) for _ in numbers]
    with cgutils.for_range(builder, builder.extract_value(arrays[2].shape, 1)) as words:
        _add_word(context, builder, totals, arrays, numbers, words.index)
    flags = _I64(0)
    for step, (number, total) in enumerate(zip(numbers, totals, strict=True)):
        limit = builder.load(address(builder, limits.data, number))
        hit = builder.icmp_unsigned("!=", _lanes_within(builder, builder.load(total), limit), _I64(0))
        flags = builder.or_(flags, builder.shl(builder.zext(hit, _I64), _I64(step)))
    return flags


@intrinsic
def any_within(typing_context: Any, tiles: Any, tile: Any, queries: Any, first: Any, limits: Any) -> Any:
    """Bit i is set if the tile has a code within the limit of query `first + i`, for 4 queries.

    The limits must not exceed SATURATED.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        arrays = unpack_arrays(context, builder, signature, args)
        numbers = [builder.add(arrays[3], _I64(step)) for step in range(TOGETHER)]
        return _any_within(context, builder, arrays, numbers, arrays[4])

    return types.int64(tiles, types.int64, queries, types.int64, limits), emit


@intrinsic
def listed_within(
    typing_context: Any, tiles: Any, tile: Any, queries: Any, listed: Any, first: Any, limits: Any
) -> Any:
    """The same for the queries whose numbers are at `first + i` in the int64 array `listed`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        arrays = unpack_arrays(context, builder, signature, args)
        listed, first, limits = arrays[3:]
        numbers = [builder.load(address(builder, listed.data, first, step)) for step in range(TOGETHER)]
        return _any_within(context, builder, arrays, numbers, limits)

    return types.int64(tiles, types.int64, queries, listed, types.int64, limits), emit


@intrinsic
def within(typing_context: Any, tiles: Any, tile: Any, queries: Any, query: Any, limit: Any, out: Any) -> Any:
    """Write a query's 64 exact distances to the uint16 `out`. Bit i is set if code i is within `limit`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        arrays = unpack_arrays(context, builder, signature, args)
        _, _, queries, query, limit, out = arrays
        distances = cgutils.alloca_once_value(builder, _SHORTS(0))
        with cgutils.for_range(builder, builder.extract_value(queries.shape, 1)) as words:
            total = cgutils.alloca_once_value(builder, _BYTES(0))
            _add_word(context, builder, [total], arrays, [query], words.index)
            widened = builder.zext(builder.load(total), _SHORTS)
            builder.store(builder.add(builder.load(distances), widened), distances)
        builder.store(builder.load(distances), builder.bitcast(out.data, _SHORTS.as_pointer()), align=1)
        return _lanes_within(builder, builder.load(distances), limit)

    return types.uint64(tiles, types.int64, queries, types.int64, types.int64, out), emit


@intrinsic
def at_most(typing_context: Any, distances: Any, limit: Any) -> Any:
    """Bit i is set if distance i, of 64 that are uint16, is within `limit`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        distances, limit = unpack_arrays(context, builder, signature, args)
        return _lanes_within(builder, load_vector(builder, distances.data, _SHORTS), limit)

    return types.uint64(distances, types.int64), emit


@intrinsic
def within_margins(typing_context: Any, distances: Any, margins: Any, tile: Any, limit: Any) -> Any:
    """Bit i is set if distance i is within `limit` plus the margin of the tile's code i. Both arrays are uint16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        distances, margins, tile, limit = unpack_arrays(context, builder, signature, args)
        own_margins = load_vector(builder, address(builder, margins.data, builder.mul(tile, _I64(LANES))), _SHORTS)
        excess = call_llvm(builder, "llvm.usub.sat.v64i16", load_vector(builder, distances.data, _SHORTS), own_margins)
        return _lanes_within(builder, excess, limit)

    return types.uint64(distances, margins, types.int64, types.int64), emit
