"""A text file, compressed or not, as blocks of whole lines of UTF-8."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import webencodings

from streamhash.formats.sources import Source
from streamhash.runtime.budget import current_budget
from streamhash.settings import option

T = TypeVar("T")
Parser = Callable[["TextBlock"], T]

MAX_LINE_BYTES = 32 << 20
_SMALL_BLOCK = 1 << 15  # bytes, which Python parses in a few milliseconds
_MAX_LINES_IN_CELL, _MAX_BYTES_IN_CELL = 200, 1 << 20  # a cell may exceed one of these
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
}


class TextBlock(NamedTuple):
    """Whole lines, each with its line break. Lines are numbered from 1."""

    first_line: int
    n_lines: int
    data: bytes

    def for_arrow(self) -> pa.BufferReader:
        """Return a copy that Arrow owns. Its threads let go of it late, which for Python's bytes can abort an exit."""
        copy = pa.allocate_buffer(len(self.data))
        memoryview(copy).cast("B")[:] = self.data
        return pa.BufferReader(copy)

    def decode(self, source: Source) -> str:
        try:
            return self.data.decode()
        except UnicodeDecodeError as error:
            line = self.first_line + self.data.count(b"\n", 0, error.start)
            raise _undecodable(f"{source} line {line}", "UTF-8") from None


def text_block(first_line: int, data: bytes) -> TextBlock:
    """Make a block, counting its lines."""
    return TextBlock(first_line, _count(data, "\n"), data)


def _count(data: bytes, character: str) -> int:
    """Do `bytes.count`, several times faster."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def record_end(data: bytes, stop: int, has_quoted_cells: bool = True) -> int:
    """Return where the last whole record before `stop` ends, or 0. A line that ends inside quotes ends no record."""
    last_line_end = end = data.rfind(b"\n", 0, stop) + 1
    n_quotes = _count(data[:end], '"') if has_quoted_cells and b'"' in data else 0
    n_lines = 0
    while n_quotes % 2:
        if n_lines >= _MAX_LINES_IN_CELL and last_line_end - end > _MAX_BYTES_IN_CELL:
            return last_line_end  # the odd quote is part of some cell's text
        earlier = data.rfind(b"\n", 0, end - 1) + 1
        n_quotes -= data.count(b'"', earlier, end)
        end, n_lines = earlier, n_lines + 1
    return end


def _undecodable(where: str, encoding: str) -> ValueError:
    return ValueError(
        f"{where} is not {encoding} text. Pass the file's encoding, such as {option('encoding', 'cp1252')} or "
        f"{option('encoding', 'utf-16-le')}."
    )


@contextmanager
def decompressed(source: Source) -> Iterator[IO[bytes]]:
    """Open a text file. Damage that shows while it is decompressed is a `ValueError`."""
    with source.open() as raw:
        try:
            with _DECOMPRESSORS.get(PurePosixPath(source.location.lower()).suffix, nullcontext)(raw) as file:
                yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{source} is cut short or damaged: {error}") from None


def _read_utf8(source: Source, encoding: str) -> Iterator[bytes]:
    """Yield a file's text as UTF-8. A byte order mark overrules `encoding`.

    Bytes that are no text pass through, so that the parser can name their line, or ignore them in a comment.
    """
    fallback = webencodings.Encoding(encoding, codecs.lookup(encoding))
    with decompressed(source) as file:
        reads = iter(partial(file.read, current_budget().batch), b"")
        try:
            for text in webencodings.iter_decode(reads, fallback, "surrogateescape")[0]:
                yield text.encode(errors="surrogateescape")
        except UnicodeError:
            raise _undecodable(str(source), encoding) from None


def _with_line_feeds(source: Source, encoding: str) -> Iterator[bytes]:
    """Yield the text with a line feed at the end of each line."""
    reads = _read_utf8(source, encoding)
    start = next(reads, b"")
    if b"\0" in start[:4096].lstrip().partition(b"\n")[0]:  # as in UTF-16 that has no mark
        raise _undecodable(str(source), encoding)
    if b"\n" not in start and b"\r" in start[:-1]:
        yield start.replace(b"\r", b"\n")
        yield from (data.replace(b"\r", b"\n") for data in reads)
    else:
        yield start.replace(b"\r\r\n", b"\n")  # so that the header's lines are counted alike everywhere
        yield from reads


def text_blocks(source: Source, encoding: str, has_quoted_cells: bool = True) -> Iterator[TextBlock]:
    """Yield a file's lines in blocks. No block ends inside a quoted cell."""
    line, rest = 1, b""
    for data in _with_line_feeds(source, encoding):
        data = rest + data
        if b"\xef" in data:  # files that were joined have a byte order mark each
            data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        end = record_end(data, len(data), has_quoted_cells)
        if (data.find(b"\n") if end else len(data)) > MAX_LINE_BYTES:
            raise ValueError(f"{source} line {line} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
        rest = data[end:]
        if end:
            block = text_block(line, data[:end])
            line += block.n_lines
            yield block
    if rest:
        yield text_block(line, rest + b"\n")


def parse_in_halves(
    texts: Iterable[TextBlock], quickly: Parser[T | None], slowly: Parser[T], has_quoted_cells: bool = True
) -> Iterator[T]:
    """Yield what some blocks hold. The quick way returns None where anything is amiss.

    A block that it refuses is halved until the half at fault is small. That half goes the slow way, which can give
    each bad row its line.
    """
    for text in texts:
        if (result := quickly(text)) is not None:
            yield result
        elif len(text.data) > _SMALL_BLOCK and (middle := record_end(text.data, len(text.data) // 2, has_quoted_cells)):
            above = text_block(text.first_line, text.data[:middle])
            below = TextBlock(text.first_line + above.n_lines, text.n_lines - above.n_lines, text.data[middle:])
            yield from parse_in_halves((above, below), quickly, slowly, has_quoted_cells)
        else:
            yield slowly(text)
