"""Reads an item file: the catalogue, with titles, categories, tags, text and numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from privrec.core.data_settings import ReadSettings
from privrec.core.errors import InputError
from privrec.datasets.cells import parse_labels, parse_numbers
from privrec.datasets.columns import ITEM_IDS, ITEM_WORDS, named_column, simplify, usual_column
from privrec.datasets.publishers import ItemLayout, item_layout
from privrec.datasets.quoting import quote, quote_all
from privrec.datasets.records import Item
from privrec.datasets.tables.grid import HeaderScore
from privrec.datasets.tables.table import LIST_MARK, Rejects, Table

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
    id_column = _id_column(table, settings, id_name)
    title_column = _title_column(table, settings, id_column)
    state_column = usual_column(table, ["state"], "--state") if settings.state else None
    chosen = {
        kind: _feature_columns(table, settings, layout, kind, title_column) for kind in _KINDS
    }
    switches = [column for column, name in enumerate(table.names) if name in layout.switches]
    wanted = [id_column, title_column, state_column, *switches]
    wanted += [column for columns in chosen.values() for column in columns]
    used = [column for column in dict.fromkeys(wanted) if column is not None]

    rejects = Rejects(settings.skip_bad_rows)
    rows = table.read(used, rejects)
    count = len(rows.columns[id_column])
    if not count:
        raise InputError(f"{table.label} lists no items: check the file, or set --items none")

    def texts(column: int | None) -> list[str]:
        if column is None:
            return [""] * count
        return rows.columns[column].cast(pa.string()).fill_null("").to_pylist()

    titles, states, prose = texts(title_column), texts(state_column), [*map(texts, chosen["text"])]
    categories = [_split_lists(texts(c), table.names[c]) for c in chosen["categories"]]
    categories += [[[table.names[c]] * (on == "1") for on in texts(c)] for c in switches]
    tags = {simplify(table.names[column]): texts(column) for column in chosen["tags"]}
    numbers = {}
    for column in chosen["numbers"]:
        values, unreadable = parse_numbers(
            rows.columns[column], rows.place, settings.decimal, table.point_is_decimal
        )
        numbers[simplify(table.names[column])] = values
        rejects.counts["unreadable_number"] += int(unreadable.sum())

    ids = parse_labels(rows.columns[id_column])
    items: dict[str, Item] = {}
    for row, code in enumerate(ids.codes.tolist()):
        item_id = ids.names[code]
        if not item_id or item_id in items:
            rejects.counts["repeated_item" if item_id else "missing_item"] += 1
            continue
        item = Item(
            title=_one_line(titles[row]),
            categories=tuple(name for column in categories for name in column[row]),
            tags=tuple(
                f"{name}={value}"
                for name, column in tags.items()
                for entry in column[row].split(LIST_MARK)
                if (value := _one_line(entry))
            ),
            text=" ".join(column[row] for column in prose),
            numbers={name: each[row] for name, each in numbers.items() if np.isfinite(each[row])},
            state=states[row].strip().upper(),
        )
        items[item_id] = layout.finish(item)

    notes = {"item file": f"{table.label} ({table.description}), {len(items):,} items"}
    described = {"id": [id_column], **chosen, "categories": chosen["categories"] + switches}
    notes["item columns"] = "; ".join(
        f"{kind} = {quote_all([table.names[column] for column in columns])}"
        for kind, columns in described.items()
        if columns
    )
    if unused := [name for column, name in enumerate(table.names) if column not in used]:
        notes["unused item columns"] = quote_all(unused)
    if skipped := +rejects.counts:
        notes["skipped in item file"] = ", ".join(f"{why} {n:,}" for why, n in skipped.items())
    return ItemFile(items, notes)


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
