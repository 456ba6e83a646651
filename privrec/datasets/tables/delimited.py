"""CSV and its relatives. Arrow reads the regular blocks, and the `csv` module the untidy ones."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from privrec.core.data_settings import ReadSettings
from privrec.core.errors import InputError
from privrec.datasets.limits import MAX_LINE_BYTES
from privrec.datasets.sources import Source
from privrec.datasets.tables.grid import (
    HeaderScore,
    NumberedRow,
    find_header,
    named_header,
    take_columns,
    width,
)
from privrec.datasets.tables.table import Rejects, Rows, RowsBuilder, Table
from privrec.datasets.tables.text import Block, read_blocks

#: In order of preference: the later ones also turn up inside values.
_SEPARATORS = {"::": "'::'", "\t": "tab", ";": "semicolon", ",": "comma", "|": "'|'", " ": "space"}
_UNIT_SEPARATOR = "\x1f"  # stands in for "::", as both parsers take a single character


class DelimitedTable(Table):
    def __init__(
        self, source: Source, settings: ReadSettings, score: HeaderScore, head: list[str]
    ) -> None:
        # The csv module's own limit, which is global, is too low for some reviews.
        csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
        self.label, self._source, self._encoding = source.label, source, settings.encoding
        separator = settings.separator
        if hint := re.fullmatch(r'"?sep=([\t!#-~])"?', head[0]):  # Excel's
            separator, head = separator or hint[1], ["", *head[1:]]
        text = "\n".join([*head, ""]).encode()
        quoted = not source.name.endswith((".inter", ".item"))
        separator = separator or _guess_separator(text, quoted, score)
        self._dialect = _Dialect(separator, quoted)
        rows = self._dialect.head_rows(text)
        self._header = find_header(self.label, rows, score, settings.header_line)
        self.names, self.sample = self._header.names, self._header.sample
        self.has_header = bool(self._header.line)
        self.point_is_decimal = separator != ";"
        name = _SEPARATORS.get(separator, repr(separator))
        self.description = f"{name}-separated text, {self._header.describe()}"

    def read(self, columns: Sequence[int], rejects: Rejects) -> Rows:
        builder = RowsBuilder(self.label, columns)
        for block in self._whole_records():
            if block.text.isspace():
                continue
            regular = self._read_regular(block, columns)
            if regular is not None:
                builder.add(range(block.first_line, block.first_line + block.line_count), regular)
            else:
                rows = self._dialect.rows(block.text, block.first_line)
                builder.add(*take_columns(self.label, rows, len(self.names), columns, rejects))
        return builder.build()

    def _whole_records(self) -> Iterator[Block]:
        """The blocks below the header, cut so that no quoted value spans two."""
        rest, rest_lines = b"", 0
        for text, line, count in read_blocks(self._source, self._encoding):
            if (above := min(count, self._header.first_data_line - line)) > 0:
                text, line, count = text.split(b"\n", above)[-1], line + above, count - above
            text, line, count = (
                rest + self._dialect.tidy(text),
                line - rest_lines,
                count + rest_lines,
            )
            end = self._dialect.end_of_records(text)
            rest = text[end:]
            rest_lines = rest.count(b"\n")
            open_line = line + count - rest_lines
            if end:
                yield Block(text[:end], line, count - rest_lines)
            if len(rest) > MAX_LINE_BYTES:
                break
        if rest:
            raise InputError(
                f"{self.label}, line {open_line}, opens a quote that is not closed: close it, "
                'and write a quote inside a value as ""'
            )

    def _read_regular(self, block: Block, columns: Sequence[int]) -> list[pa.ChunkedArray] | None:
        """Arrow's reading of a block, if every line of it is one full row."""
        dialect = self._dialect
        if dialect.is_padded(block.text):
            return None
        names = [str(column) for column in range(len(self.names))]
        wanted = [names[column] for column in columns]
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(block.text),
                arrow_csv.ReadOptions(column_names=names),
                arrow_csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char=dialect.quoted and '"',
                    newlines_in_values=dialect.has_quotes(block.text),
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(wanted, pa.string()),
                    include_columns=wanted,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != block.line_count:
            return None
        may_have_empty_rows = pc.min(pc.binary_length(table[0])).as_py() == 0
        return None if may_have_empty_rows else table.columns


class _Dialect:
    """One separator, and how text is cut into cells with it."""

    def __init__(self, separator: str, quoted: bool) -> None:
        self._separator = separator
        self.delimiter = _UNIT_SEPARATOR if separator == "::" else separator
        self.quoted = quoted and separator != "::"
        mark = re.escape(self.delimiter)
        # A value may span lines only if its closing quote ends it. Otherwise two stray quotes
        # would silently swallow the rows between them.
        one_line, spanning = r'"(?:[^"\n]++|"")*+"', rf'"(?:[^"]++|"")*+"(?= *[{mark}\n])'
        cell = rf' *+(?:{one_line}|{spanning}|(?!"))[^{mark}\n]*+'
        self._records = re.compile(rf"(?:{cell}(?:{mark}{cell})*+\n)*+".encode())

    def tidy(self, text: bytes) -> bytes:
        if self._separator == "::":
            return text.replace(b"::", _UNIT_SEPARATOR.encode())
        return text.replace(b"\t", b" ") if self._separator == " " else text

    def has_quotes(self, text: bytes) -> bool:
        return self.quoted and b'"' in text

    def is_padded(self, text: bytes) -> bool:
        """Whether there are spaces that Arrow would read differently from the `csv` module."""
        if self.delimiter == " ":
            return b"  " in text or b"\n " in text or text.startswith(b" ")
        return self.has_quotes(text) and b' "' in text

    def end_of_records(self, text: bytes) -> int:
        match = self._records.match(text) if self.has_quotes(text) else None
        return len(text) if match is None else match.end()

    def rows(self, text: bytes, first_line: int) -> Iterator[NumberedRow]:
        reader = csv.reader(
            io.StringIO(text.decode()),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
        )
        line = first_line
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num

    def head_rows(self, text: bytes) -> list[NumberedRow]:
        return [row for row in self.rows(self.tidy(text), 1) if width(row[1])]


def _guess_separator(text: bytes, quoted: bool, score: HeaderScore) -> str:
    """The separator that reveals a header; failing that, the one that gives the evenest rows."""
    merits: dict[str, tuple[float, bool, int]] = {}
    for separator in _SEPARATORS:
        if separator == " " and merits:  # spaces are in every title and date
            break
        rows = _Dialect(separator, quoted).head_rows(text)
        header = named_header(rows, score)
        below = rows[header or 0 :]
        counts = Counter(len(cells) for _, cells in below if len(cells) > 1)
        if not counts:
            continue
        if header is not None and len(below[0][1]) > 1 and counts.total() > len(below) / 2:
            return separator
        cell_count, row_count = counts.most_common(1)[0]
        if row_count >= len(rows) / 2:
            merits[separator] = row_count / len(rows), separator not in ",|", cell_count
    return max(merits, key=merits.__getitem__, default=",")
