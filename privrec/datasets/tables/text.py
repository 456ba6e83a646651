"""Any text file as blocks of whole lines: UTF-8, with a line feed after each line."""

import codecs
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from typing import NamedTuple

import numpy as np

from privrec.core.errors import InputError
from privrec.datasets.limits import MAX_LINE_BYTES, MIB
from privrec.datasets.sources import Source

_FIRST_READ = 1 << 16
_HEAD_LINES = 200
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL_BYTES = re.compile(rb"[\x00\x02-\x08\x0e-\x1a]")


class Block(NamedTuple):
    text: bytes
    first_line: int
    line_count: int


def head_lines(source: Source, encoding: str | None) -> list[str]:
    """The first lines of a file, to recognise its format by."""
    lines: list[bytes] = []
    with closing(read_blocks(source, encoding)) as blocks:
        for block in blocks:
            lines += block.text.split(b"\n", _HEAD_LINES)[:-1]
            if len(lines) >= _HEAD_LINES or sum(map(len, lines)) > MIB:
                break
    if not any(line.strip() for line in lines):
        raise InputError(f"{source.label} is empty at its start: check that it was saved in full")
    return [line.decode() for line in lines]


def read_blocks(source: Source, encoding: str | None) -> Generator[Block, None, None]:
    """Stream the file. `encoding` is for text that turns out not to be Unicode."""
    decoder = _Decoder(source.label, encoding)
    line, rest = 1, b""
    for chunk in _with_line_feeds(_narrow_chunks(source, encoding)):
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
        yield Block(decoder.to_utf8(text, line), line, count)
        line += count
    if rest := rest.removesuffix(b"\x1a"):  # DOS's end-of-file mark
        yield Block(decoder.to_utf8(rest + b"\n", line), line, 1)


def _narrow_chunks(source: Source, encoding: str | None) -> Iterator[bytes]:
    """The bytes without a byte-order mark, and with UTF-16 or UTF-32 turned into UTF-8."""
    with source.open() as stream:
        head = stream.read(_FIRST_READ).removeprefix(codecs.BOM_UTF8)
        chunks = chain([head], iter(lambda: stream.read(MAX_LINE_BYTES), b""))
        wide = _wide_encoding(head, encoding)
        if wide is not None:
            yield from (text.encode() for text in codecs.iterdecode(chunks, wide))
        elif len(_CONTROL_BYTES.findall(head)) > 2 + len(head) // 50:
            raise InputError(
                f"{source.label} is neither text nor a format that privrec reads: "
                "save it as CSV, JSON Lines, Parquet or xlsx"
            )
        else:
            yield from chunks


def _wide_encoding(head: bytes, encoding: str | None) -> str | None:
    for mark, name in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return name
    # Without a mark, UTF-16 shows in the zero byte of every ASCII character.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 + 8 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    wide = encoding is not None and b"\0" in "a".encode(encoding) and b"\0" in head
    return encoding if wide else None


def _with_line_feeds(chunks: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for chunk in chunks:
        if after_return:  # a CR LF pair can straddle two chunks
            chunk = chunk.removeprefix(b"\n")
        after_return = chunk.endswith(b"\r")
        yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


class _Decoder:
    """Settles on UTF-8 or a legacy encoding at the first block that is not ASCII."""

    def __init__(self, label: str, encoding: str | None) -> None:
        self._label, self._given = label, encoding
        self._encoding: str | None = None

    def to_utf8(self, text: bytes, first_line: int) -> bytes:
        if text.isascii():
            return text
        self._encoding = self._encoding or self._guess(text)
        try:
            decoded = text.decode(self._encoding)
        except UnicodeDecodeError as error:
            line = first_line + text.count(b"\n", 0, error.start)
            raise InputError(
                f"{self._label}, line {line}, is not {self._encoding} text: save the file as "
                "UTF-8, or name its encoding, as in --encoding cp1251"
            ) from None
        return text if self._encoding == "utf-8" else decoded.encode(errors="replace")

    def _guess(self, text: bytes) -> str:
        decoded = text.decode(errors="surrogateescape")
        invalid = len(re.findall("[\udc80-\udcff]", decoded))
        if not invalid:
            return "utf-8"
        if self._given is not None:
            return self._given
        valid = len(decoded) - len(decoded.encode("ascii", "ignore")) - invalid
        # Western text has an accent here and there; other scripts are runs of high bytes.
        western = valid < invalid and not re.search(rb"[\x80-\xff]{4}", text)
        return "cp1252" if western else "utf-8"
