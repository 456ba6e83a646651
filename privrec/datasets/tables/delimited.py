"""CSV and its relatives. Arrow reads the regular blocks, and the `csv` module the untidy ones.

Values may be separated by commas, tabs, semicolons, `|`, `::` or spaces, and titles may stand above
the table. A quote inside a quoted value may be doubled or follow a backslash, and `"Tall Jo" Marsh`
keeps its quotes. A quote that stays open, or whose value has lines that look like rows, needs
`--quoting`. Empty rows and values of several lines make a block untidy, and slower.
"""

import csv
import io
import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from privrec.core.data_settings import ReadSettings
from privrec.core.errors import InputError
from privrec.datasets.sources import Source
from privrec.datasets.tables.grid import GridTable, named_header, take_columns, width
from privrec.datasets.tables.table import HeaderScore, NumberedRow, Rejects, Rows
from privrec.datasets.tables.text import MAX_LINE_BYTES, Block, read_blocks

#: In order of preference: the later ones also turn up inside values.
_SEPARATORS = {"::": "'::'", "\t": "tab", ";": "semicolon", ",": "comma", "|": "'|'", " ": "space"}
_UNIT_SEPARATOR = "\x1f"  # stands in for "::", as both parsers take a single character


class DelimitedText:
    """A text file as rows of cells, before any row is taken for the header."""

    def __init__(
        self,
        source: Source,
        settings: ReadSettings,
        score: HeaderScore,
        head: list[str],
        separator: str | None = None,
    ) -> None:
        # The csv module's own limit, which is global, is too low for some reviews.
        csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
        self.label, self._source, self._settings = source.label, source, settings
        separator = settings.separator or separator
        if hint := re.fullmatch(r'"?sep=([\t!#-~])"?', head[0]):  # Excel's
            separator, head = settings.separator or hint[1], ["", *head[1:]]
        if head[0].startswith("%%MatrixMarket"):
            head = _matrix_market_entries(self.label, head)
        text = "\n".join([*head, ""]).encode()
        quoted = not source.name.endswith((".inter", ".item"))
        quoted = settings.quoting == "csv" if settings.quoting else quoted
        self.separator = separator or _guess_separator(text, quoted, score)
        self.dialect = _Dialect(self.separator, quoted)
        self.head, self.has_quotes = self.dialect.head_rows(text), self.dialect.has_quotes(text)
        self.point_is_decimal = self.separator != ";"
        name = _SEPARATORS.get(self.separator, repr(self.separator))
        self.description = f"{name}-separated text"

    def rows(self) -> Iterator[NumberedRow]:
        for block in self.blocks(self.head[0][0] if self.head else 1):
            yield from self.rows_of(block)

    def rows_of(self, block: Block) -> Iterator[NumberedRow]:
        check = self._settings.quoting is None and self.dialect.has_quotes(block.text)
        for line, cells in self.dialect.rows(block.text, block.first_line):
            if check and self.dialect.holds_rows(cells):
                raise InputError(
                    f"{self.label}, line {line}, opens a quote that takes in the rows below it: "
                    "set --quoting none if quotes are ordinary text in this file, or --quoting csv "
                    "if the value does have several lines"
                )
            yield line, cells

    def blocks(self, first_line: int) -> Iterator[Block]:
        """The text from this line on, cut so that no quoted value spans two blocks."""
        rest, rest_lines = b"", 0
        for text, line, count in read_blocks(self._source, self._settings.encoding):
            if (above := min(count, first_line - line)) > 0:
                text, line, count = text.split(b"\n", above)[-1], line + above, count - above
            line, count = line - rest_lines, count + rest_lines
            records, rest = self.dialect.whole_records(rest + self.dialect.tidy(text))
            rest_lines = rest.count(b"\n")
            open_line = line + count - rest_lines
            if records and not records.isspace():
                yield Block(records, line, count - rest_lines)
            if len(rest) > MAX_LINE_BYTES:
                break
        if rest:
            raise InputError(
                f"{self.label}, line {open_line}, opens a quote that is not closed: close it, "
                "or set --quoting none if quotes are ordinary text in this file"
            )


class DelimitedTable(GridTable):
    def __init__(self, text: DelimitedText, score: HeaderScore, header_line: int | None) -> None:
        super().__init__(text.label, text.description, text.head, score, header_line)
        self._text, self.point_is_decimal = text, text.point_is_decimal
        self.has_quotes = text.has_quotes

    def read(self, columns: Sequence[int], rejects: Rejects) -> Rows:
        rows = Rows(self.label, columns)
        for block in self._text.blocks(self.first_data_line):
            regular = self._read_regular(block, columns)
            if regular is not None:
                rows.add(range(block.first_line, block.first_line + block.line_count), regular)
            else:
                cells = self._text.rows_of(block)
                rows.add(*take_columns(self.label, cells, len(self.names), columns, rejects))
        return rows

    def _read_regular(self, block: Block, columns: Sequence[int]) -> list[pa.ChunkedArray] | None:
        """Arrow's reading of a block, if every line of it is one full row."""
        dialect = self._text.dialect
        has_quotes = dialect.has_quotes(block.text)
        if dialect.is_padded(block.text, has_quotes):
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
                    newlines_in_values=has_quotes,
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

    @cached_property
    def _patterns(self) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
        """Of whole records and of a quoted cell. They are slow to compile, and seldom needed."""
        mark = re.escape(self.delimiter)
        # A value is quoted only if its closing quote ends it. Otherwise two stray quotes would
        # silently swallow the rows between them.
        ends = rf"(?= *[{mark}\n])"
        quoted_value = rf'"(?:[^"]++|"")*+"{ends}'
        cell = rf' *+(?:{quoted_value}|(?!"))[^{mark}\n]*+'
        escaped = rf'"(?P<escaped>(?:[^"\\]++|\\.)*+)"{ends}'
        literal = rf'(?P<literal>"(?:[^"\n]++|"")*+"[^{mark}\n]*+)'
        quoted_cell = rf'(?<![^{mark}\n]) *+(?:{quoted_value}|{escaped}|{literal}|".*)'
        records = rf"(?:{cell}(?:{mark}{cell})*+\n)*+"
        return re.compile(records.encode()), re.compile(quoted_cell.encode(), re.DOTALL)

    def tidy(self, text: bytes) -> bytes:
        if self._separator == "::":
            return _replaced(text, "::", _UNIT_SEPARATOR)
        return text.replace(b"\t", b" ") if self._separator == " " else text

    def has_quotes(self, text: bytes) -> bool:
        return self.quoted and b'"' in text

    def is_padded(self, text: bytes, has_quotes: bool) -> bool:
        """Whether there are spaces that Arrow would read differently from the `csv` module."""
        if self.delimiter == " ":
            return b"  " in text or b"\n " in text or text.startswith(b" ")
        return has_quotes and b' "' in text

    def whole_records(self, text: bytes) -> tuple[bytes, bytes]:
        """The text in standard CSV up to the first quote that stays open, and the rest."""
        if not self.has_quotes(text):
            return text, b""
        records, rest = self._cut(text)
        more, rest = self._cut(self._patterns[1].sub(_standard_quotes, rest))
        return records + more, rest

    def _cut(self, text: bytes) -> tuple[bytes, bytes]:
        match = self._patterns[0].match(text)
        end = match.end() if match else 0
        return text[:end], text[end:]

    def holds_rows(self, cells: list[str]) -> bool:
        """Whether the lines of a row with a quoted line break mostly look like rows themselves.

        They do if they have as many cells as the first, or start with ids of the same form.
        """
        first, _, rest = self.delimiter.join(cells).partition("\n")
        if not rest or not first.count(self.delimiter) + 1 >= len(cells) > 1:
            return False
        widths = len(cells), first.count(self.delimiter) + 1

        def start(line: str) -> list[str]:
            return re.sub(r"\d+", "0", line.replace(" ", "")).split(self.delimiter)[:2]

        def is_row(line: str) -> bool:
            is_prose = self.delimiter != "\t" and f"{self.delimiter} " in line
            is_full = line.count(self.delimiter) + 1 in widths and not is_prose
            return is_full or (start(line) == start(first) and "0" in start(line)[0])

        lines = [*filter(None, rest.split("\n"))]
        return sum(map(is_row, lines)) > len(lines) / 2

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
        text = b"".join(self.whole_records(self.tidy(text)))
        return [row for row in self.rows(text, 1) if width(row[1])]


def _replaced(text: bytes, old: str, new: str) -> bytes:
    """`bytes.replace`, but faster, and without Python's lock, so that imports go on meanwhile."""
    ends = pa.py_buffer(struct.pack("2q", 0, len(text)))
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, pa.py_buffer(text)])
    return pc.replace_substring(whole, old, new)[0].as_py()


def _standard_quotes(cell: re.Match[bytes]) -> bytes:
    r"""`"a \"b\""` and `"a" b`, which are not CSV, with their quotes doubled."""
    if cell["escaped"] is None and cell["literal"] is None:
        return cell[0]
    value = cell["literal"] or re.sub(rb'\\(["\\])', rb"\1", cell["escaped"])
    return b'"' + value.replace(b'"', b'""') + b'"'


def _matrix_market_entries(label: str, head: list[str]) -> list[str]:
    """The first lines, with the comments and the line of sizes blanked."""
    if not re.search(r"coordinate +\w+ +general", head[0], re.I):
        raise InputError(
            f"{label} is a Matrix Market file of another kind than 'coordinate ... general': "
            "save it as that kind, or as CSV"
        )
    sizes = next((at for at, line in enumerate(head) if line.strip()[:1] not in "%"), len(head))
    return [""] * (sizes + 1) + head[sizes + 1 :]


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
