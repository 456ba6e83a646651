"""Any text file as blocks of whole lines: UTF-8, with a line feed after each line.

Byte-order marks, UTF-16, Windows-1252 and any line ending need no flag. Other text needs
`--encoding`, such as `cp1251` or `cp932`. Much of it passes for Windows-1252, so a note says
whenever that is used. Western text that is dense with accents or symbols may be refused without
`--encoding cp1252`.
"""

import io
from codecs import BOM_UTF8
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from charset_normalizer import from_bytes

from privrec.core.errors import InputError
from privrec.datasets.sources import MIB, Source
from privrec.datasets.tables.table import HEAD_LINES, EmptyTableError

MAX_LINE_BYTES = 4 * MIB
_UNICODE = ["ascii", "utf_8", "utf_16", "utf_32"]
#: Given the choice of all encodings, the library takes some Western files for others.
_UNLESS_NAMED = ["cp1252", "utf_16_le", "utf_16_be"]
#: How unlike prose a reading may be. Ids are far from prose, and valid UTF-8 is seldom chance.
_MOST_CHAOS = dict.fromkeys(_UNICODE, 3.0) | dict.fromkeys(_UNLESS_NAMED, 0.7)


class Block(NamedTuple):
    text: bytes
    first_line: int
    line_count: int


def head_lines(source: Source, encoding: str | None) -> list[str]:
    """The first lines of a file, to recognise its format by."""
    lines: list[bytes] = []
    with closing(read_blocks(source, encoding)) as blocks:
        for block in blocks:
            lines += block.text.split(b"\n", HEAD_LINES)[:-1]
            if len(lines) >= HEAD_LINES or sum(map(len, lines)) > MIB:
                break
    if not any(line.strip() for line in lines):
        raise EmptyTableError(
            f"{source.label} is empty at its start: check that it was saved in full"
        )
    return [line.decode() for line in lines]


def read_blocks(source: Source, encoding: str | None) -> Generator[Block, None, None]:
    """Stream the file. `encoding` is for text that turns out not to be Unicode."""
    line, rest = 1, b""
    for chunk in _utf8_chunks(source, encoding):
        first_end = chunk.find(b"\n")
        if len(rest) + (len(chunk) if first_end < 0 else first_end) > MAX_LINE_BYTES:
            raise InputError(
                f"{source.label}, line {line}, is longer than the limit of "
                f"{MAX_LINE_BYTES // MIB} MiB: put each record on a line of its own"
            )
        end = chunk.rfind(b"\n") + 1
        if not end:
            rest += chunk
            continue
        text, rest = b"".join([rest, memoryview(chunk)[:end]]), chunk[end:]
        count = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
        yield Block(text, line, count)
        line += count
    if rest := rest.removesuffix(b"\x1a"):  # DOS's end-of-file mark
        yield Block(rest + b"\n", line, 1)


def _has_utf8_line(chunk: bytes) -> bool:
    lines = (line for line in chunk.splitlines() if not line.isascii())
    return any(line.decode(errors="ignore").encode() == line for line in lines)


def _utf8_chunks(source: Source, encoding: str | None) -> Iterator[bytes]:
    """The text, a few MiB at a time: Yelp's reviews alone would take over 20 GB as one string."""
    encodings = _UNICODE + ([encoding] if encoding else _UNLESS_NAMED)
    most_chaos = {} if encoding else _MOST_CHAOS
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    mark = b""
    with source.open() as stream:
        while chunk := stream.read(MAX_LINE_BYTES):
            chunk = chunk.removeprefix(BOM_UTF8)  # also before text that is not UTF-8
            # In each encoding, a character ends after four ASCII bytes at a multiple of four.
            tail = bytearray(chunk[-4:])
            while not tail[-4:].isascii() and len(tail) < MIB and (more := stream.read(4)):
                tail += more
            if source.encodings == {"ascii"} and chunk.isascii() and b"\0" not in chunk:
                # More of the same. Only UTF-16 and UTF-32, which have zeros, could hide in it.
                has_return = b"\r" in chunk or line_ends.getstate()[1]
                yield line_ends.decode(chunk.decode()).encode() if has_return else chunk
                continue
            matches = from_bytes(
                mark + chunk + bytes(tail[4:]), cp_isolation=encodings, threshold=np.inf
            )
            fits = [each for each in matches if each.chaos < most_chaos.get(each.encoding, np.inf)]
            match = min(fits, key=lambda each: each.encoding not in _UNICODE, default=None)
            if match is None:
                raise InputError(
                    f"{source.label} does not look like {encoding or 'Unicode or Western'} text, "
                    "nor like another format that privrec reads: name its encoding, as in "
                    "--encoding cp1252 (Western European), cp1251 (Cyrillic) or cp932 (Japanese), "
                    "or save it as CSV in UTF-8, JSON Lines, Parquet or xlsx"
                )
            mark = bytes(match.raw[: len("".encode(match.encoding))])  # UTF-16's or UTF-32's
            source.encodings.add(match.encoding)
            if not match.encoding.startswith(("ascii", "utf")) and _has_utf8_line(chunk):
                source.encodings.add("utf_8")  # as that line would be read alone
            yield line_ends.decode(str(match).removeprefix("\ufeff")).encode()
