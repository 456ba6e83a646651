"""Reads an item file: the catalogue, with titles, categories, tags, text and numbers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from privrec.core.data_settings import ReadSettings
from privrec.core.errors import InputError
from privrec.datasets.arrow_arrays import as_text
from privrec.datasets.cells import is_totals_row, parse_labels, parse_numbers
from privrec.datasets.columns import ITEM_IDS, ITEM_WORDS, named_column, simplify, usual_column
from privrec.datasets.publishers import ItemLayout, item_layout
from privrec.datasets.quoting import quote, quote_all
from privrec.datasets.records import Item
from privrec.datasets.tables.grid import HeaderScore
from privrec.datasets.tables.table import LIST_MARK, Rejects, Rows, Table

_ID_NAMES = ("itemid parentasin", ITEM_IDS, "id", ITEM_WORDS)
_TITLE_NAMES = ("title", "movietitle booktitle itemname productname", "name")
_KINDS = ("categories", "tags", "text", "numbers")


@dataclass(frozen=True)
class ItemFile:
    items: dict[str, Item]
    notes: dict[str, str]


def item_header_score(settings: ReadSettings, id_name: str) -> HeaderScore:
    """Recognises an item file's header. `id_name` is what the ratings call the item column."""
    given = [simplify(name) for name in (id_name, settings.item_id_column or "")]
    ids = {*" ".join(_ID_NAMES[:3]).split(), *(name for name in given if not name.isdigit())} - {""}
    others = set(" ".join([*_TITLE_NAMES, *(getattr(ItemLayout, kind) for kind in _KINDS)]).split())

    def score(cells: Sequence[str]) -> int:
        names = list(map(simplify, cells))
        # Further right, a word such as "book" is more likely to be a category.
        has_id = not ids.isdisjoint(names) or names[0] in ITEM_WORDS.split()
        known = len(others.intersection(names))
        return 1 + known if has_id or known > 1 else 0

    return score


def read_item_file(table: Table, settings: ReadSettings, id_name: str) -> ItemFile:
    """Read the columns that the flags name, or else those with usual names.

    Other columns stay out: one such as an average rating would leak into the public features.
    """
    layout = item_layout(table)
    if layout.names is not None:
        table.names = list(layout.names)
    chosen = _choose_columns(table, settings, layout, id_name)
    rejects = Rejects(settings.skip_bad_rows)
    rows = table.read(sorted({column for each in chosen.values() for column in each}), rejects)
    id_cells = rows.columns[chosen["id"][0]]
    if not len(id_cells):
        raise InputError(f"{table.label} lists no items: check the file, or set --items none")

    numbers = {}
    for column in chosen["numbers"]:
        values, unreadable = parse_numbers(
            rows.columns[column], rows.place, settings.decimal, table.point_is_decimal
        )
        numbers[simplify(table.names[column])] = values.tolist()
        rejects.counts["unreadable_number"] += int(unreadable.sum())

    ids = parse_labels(id_cells)
    codes = ids.codes.tolist()
    if is_totals_row(ids):
        codes.pop()
        rejects.counts["totals_row"] += 1
    items: dict[str, Item] = {}
    for code, item in zip(codes, _items(table, rows, chosen, numbers), strict=False):
        item_id = ids.names[code]
        if not item_id or item_id in items:
            rejects.counts["repeated_item" if item_id else "missing_item"] += 1
        else:
            items[item_id] = layout.finish(item)
    return ItemFile(items, _describe(table, chosen, len(items), rejects))


def _items(
    table: Table, rows: Rows, chosen: dict[str, list[int]], numbers: dict[str, list[float]]
) -> Iterator[Item]:
    def texts(kind: str) -> list[tuple[str, list[str]]]:
        columns = ((table.names[column], rows.columns[column]) for column in chosen[kind])
        return [(name, as_text(cells).to_pylist()) for name, cells in columns]

    titles, states, prose = texts("title"), texts("state"), texts("text")
    categories = [_split_lists(cells, name) for name, cells in texts("categories")]
    categories += [[[name] * (on == "1") for on in cells] for name, cells in texts("switches")]
    tags = [(simplify(name), cells) for name, cells in texts("tags")]
    for row in range(len(rows.columns[chosen["id"][0]])):
        yield Item(
            title=_one_line(titles[0][1][row]) if titles else "",
            categories=tuple(name for lists in categories for name in lists[row]),
            tags=tuple(
                f"{name}={value}"
                for name, cells in tags
                for entry in cells[row].split(LIST_MARK)
                if (value := _one_line(entry))
            ),
            text=" ".join(cells[row] for _, cells in prose),
            numbers={name: each[row] for name, each in numbers.items() if math.isfinite(each[row])},
            state=states[0][1][row].strip().upper() if states else "",
        )


def _describe(
    table: Table, chosen: dict[str, list[int]], count: int, rejects: Rejects
) -> dict[str, str]:
    named = {
        kind: [table.names[column] for column in each] for kind, each in chosen.items() if each
    }
    notes = {
        "item file": f"{table.label} ({table.description}), {count:,} items",
        "item columns": "; ".join(f"{kind} = {quote_all(names)}" for kind, names in named.items()),
    }
    if unused := [name for name in table.names if all(name not in each for each in named.values())]:
        notes["unused item columns"] = quote_all(unused)
    if skipped := +rejects.counts:
        notes["skipped in item file"] = ", ".join(f"{why} {n:,}" for why, n in skipped.items())
    return notes


def _choose_columns(
    table: Table, settings: ReadSettings, layout: ItemLayout, id_name: str
) -> dict[str, list[int]]:
    id_column = _id_column(table, settings, id_name)
    title = _title_column(table, settings, id_column)
    state = usual_column(table, ["state"], "--state") if settings.state else None
    switches = layout.switches if settings.item_categories is None else ()
    return {
        "id": [id_column],
        "title": [] if title is None else [title],
        **{kind: _feature_columns(table, settings, layout, kind, title) for kind in _KINDS},
        "switches": [column for column, name in enumerate(table.names) if name in switches],
        "state": [] if state is None else [state],
    }


def _id_column(table: Table, settings: ReadSettings, id_name: str) -> int:
    if settings.item_id_column is not None:
        return named_column(table, settings.item_id_column, "--item-id-column")
    if not table.has_header and table.names:
        return 0
    column = usual_column(table, [simplify(id_name), *_ID_NAMES], "--item-id-column")
    if column is None:
        raise InputError(
            f"{table.label} has no column {quote(id_name)} among {quote_all(table.names)}: "
            "name its column of ids with --item-id-column"
        )
    return column


def _title_column(table: Table, settings: ReadSettings, id_column: int) -> int | None:
    if settings.item_title_column is not None:
        return named_column(table, settings.item_title_column, "--item-title-column")
    return usual_column(table, _TITLE_NAMES, "--item-title-column", [id_column])


def _feature_columns(
    table: Table, settings: ReadSettings, layout: ItemLayout, kind: str, title_column: int | None
) -> list[int]:
    flag = getattr(settings, f"item_{kind}")
    if flag is not None:
        names = [] if flag == "none" else flag.split(",")
        return [named_column(table, name.strip(), f"--item-{kind}") for name in names]
    usual = getattr(layout, kind).split()
    return [
        column
        for column, name in enumerate(table.names)
        if ("title" if column == title_column else simplify(name)) in usual
    ]


def _split_lists(cells: list[str], column_name: str) -> list[list[str]]:
    """Each cell's entries. The first of the usual marks that the column has separates them."""
    if column_name.endswith(":token_seq"):  # RecBole's
        return [cell.split() for cell in cells]
    cells = [_unbracket(cell) for cell in cells]
    everything = "".join(cells)
    marks = [mark for mark in (LIST_MARK, "|", ";", ",") if mark in everything] or [","]
    return [[*filter(None, map(_one_line, cell.split(marks[0])))] for cell in cells]


def _unbracket(cell: str) -> str:
    """A list that pandas wrote into a CSV cell, such as `['a', 'b']`, as a flattened list."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    return "".join(entry.strip(" '\"[]") + LIST_MARK for entry in cell.split(","))


def _one_line(text: str) -> str:
    return " ".join(text.replace("\0", " ").split())
