"""A text file, compressed or not, as blocks of whole lines of UTF-8."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from streamhash.formats.limits import MAX_LINE_BYTES
from streamhash.formats.sources import Source

_MOST_LINES_IN_CELL = 200


def _zstandard(file: Any) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _zstandard}


def count(data: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def record_end(data: bytes, stop: int) -> int:
    """Where the last whole record before `stop` ends, or 0. A line that ends inside quotes ends no record."""
    last = end = data.rfind(b"\n", 0, stop) + 1
    quotes = count(data[:end], '"') if b'"' in data else 0
    for _ in range(_MOST_LINES_IN_CELL):
        if quotes % 2 == 0:
            return end
        earlier = data.rfind(b"\n", 0, end - 1) + 1
        quotes, end = quotes - data.count(b'"', earlier, end), earlier
    return last  # the odd quote is part of some cell's text


def undecodable(where: str, encoding: str) -> ValueError:
    return ValueError(
        f"{where} is not {encoding} text. Pass the file's encoding, such as encoding='cp1252' or encoding='utf-16'."
    )


def decoded(data: bytes, source: Source, first_line: int) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        raise undecodable(f"{source} line {line}", "UTF-8") from None


def _reads(source: Source, encoding: str, size: int) -> Iterator[bytes]:
    with ExitStack() as stack:
        file = stack.enter_context(source.open())
        if decompress := _DECOMPRESSORS.get(PurePosixPath(source.location.lower()).suffix):
            file = stack.enter_context(decompress(file))
        recoded = codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig")
        stream: Any = io.TextIOWrapper(file, encoding, newline="") if recoded else file
        try:
            while data := stream.read(size):
                yield data.encode() if recoded else data
        except UnicodeError:
            raise undecodable(str(source), encoding) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{source} is cut short or damaged: {error}") from None


def blocks(source: Source, encoding: str, size: int) -> Iterator[tuple[int, int, bytes]]:
    """Each block, after the number of its first line and its count of lines."""
    line, rest, bare_returns = 1, b"", None
    for data in _reads(source, encoding, size):
        if bare_returns is None:
            data, bare_returns = data.removeprefix(codecs.BOM_UTF8), b"\n" not in data and b"\r" in data[:-1]
            if b"\0" in data[:4096]:
                raise undecodable(str(source), encoding)
            data = data.replace(b"\r\r\n", b"\n")  # so that the header's lines are counted alike everywhere
        data = rest + (data.replace(b"\r", b"\n") if bare_returns else data)
        end = record_end(data, len(data))
        if (data.find(b"\n") if end else len(data)) > MAX_LINE_BYTES:
            raise ValueError(f"{source} line {line} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
        data, rest = data[:end], data[end:]
        if data:
            yield line, (lines := count(data, "\n")), data
            line += lines
    if rest:
        yield line, count(rest, "\n") + 1, rest + b"\n"
