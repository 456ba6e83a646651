"""Decides what each column of a ratings table holds: by flag, by name or by position."""

import re
import unicodedata
from collections.abc import Sequence

from privrec.core.data_settings import ReadSettings
from privrec.core.errors import InputError
from privrec.datasets.quoting import quote, quote_all
from privrec.datasets.tables.grid import HeaderScore
from privrec.datasets.tables.table import Table

_PEOPLE = "user customer reviewer visitor member person account profile reader listener"
_THINGS = "item movie product business book song track article game anime recipe video film"
ITEM_IDS = " ".join(f"{thing}id" for thing in _THINGS.split()) + " iid asin isbn sku stockcode"
ITEM_WORDS = _THINGS
#: The usual names of each role, in ranks. A better rank wins; a tie within one is ambiguous.
_USUAL_NAMES = {
    "user": (
        "userid uid",
        " ".join(f"{person}id" for person in _PEOPLE.split()),
        f"{_PEOPLE} username sessionid",
    ),
    "item": ("itemid parentasin", ITEM_IDS, f"{_THINGS} artistid", "artist itemname"),
    "rating": (
        "rating ratings",
        "stars overall score starrating bookrating userrating ratingvalue rate",
        "count counts plays playcount weight clicks views quantity value label liked",
    ),
    "time": (
        "timestamp unixreviewtime unixtime ts",
        "datetime ratedat createdat eventtime",
        "date reviewtime reviewdate ratingdate",
        "time",
    ),
    "split": ("split part",),
    "client": (),  # only by flag: a "client_id" is as likely to be a customer
}
_BY_POSITION = ("user", "item", "rating", "time")
_TIME_LIKE = re.compile(r"\s*(\d{9,}(\.\d*)?|\d{1,4}[-/.]\d\d?[-/.]\d.*|.*[A-Za-z]{3}.*\d{4}.*)\s*")


def simplify(name: str) -> str:
    """A column's name without case, spaces, punctuation or RecBole's `:type`."""
    name = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r":(token|float)(_seq)?$|[\W_]+", "", name)


def named_column(table: Table, wanted: str, flag: str) -> int:
    """The column that a flag names, by its name or its number."""
    exact = [column for column, name in enumerate(table.names) if name == wanted]
    loose = [
        column for column, name in enumerate(table.names) if simplify(name) == simplify(wanted)
    ]
    matches = exact or loose
    if len(matches) > 1:
        raise InputError(
            f"{table.label} has several columns {quote(wanted)}: give {flag} the column's number"
        )
    if matches:
        return matches[0]
    if re.fullmatch(r"[0-9]{1,6}", wanted) and 1 <= int(wanted) <= len(table.names):
        return int(wanted) - 1
    raise InputError(
        f"{table.label} has no column {quote(wanted)}: give {flag} one of {quote_all(table.names)}"
    )


def usual_column(
    table: Table, ranks: Sequence[str], flag: str, taken: Sequence[int] = ()
) -> int | None:
    """The column with the best of the usual names, if there is one."""
    free = {
        column: simplify(name) for column, name in enumerate(table.names) if column not in taken
    }
    for rank in ranks:
        matches = [column for column, name in free.items() if name in rank.split()]
        if len(matches) > 1:
            names = quote_all([table.names[column] for column in matches])
            raise InputError(f"{table.label} has the columns {names}: choose one with {flag}")
        if matches:
            return matches[0]
    return None


def header_score(settings: ReadSettings) -> HeaderScore:
    """Recognises the header of a ratings table by the roles that it names."""
    names = {role: set(" ".join(ranks).split()) for role, ranks in _USUAL_NAMES.items()}
    for role, wanted in _flags(settings).items():
        if not wanted.isdigit() and wanted != "none":
            names[role].add(simplify(wanted))

    def score(cells: Sequence[str]) -> int:
        simple = set(map(simplify, cells))
        roles = sum(not simple.isdisjoint(each) for each in names.values())
        # One name alone could be an id, or a line such as "User: Ann" above the table.
        sure = any(name.endswith("id") for name in simple & (names["user"] | names["item"]))
        return roles if roles > 1 or sure else 0

    return score


def assign_roles(table: Table, settings: ReadSettings, item_first: bool = False) -> dict[str, int]:
    """The column of each role that the table has. A user and an item are a must."""
    flags = _flags(settings)
    roles = {
        role: named_column(table, wanted, f"--{role}-column")
        for role, wanted in flags.items()
        if wanted != "none"
    }
    if len(set(roles.values())) < len(roles):
        given = " and ".join(f"--{role}-column" for role in roles)
        raise InputError(f"{given} name one column twice: give each its own")
    if table.has_header:
        for role in (role for role in _USUAL_NAMES if role not in flags):
            column = usual_column(table, _USUAL_NAMES[role], f"--{role}-column", [*roles.values()])
            if column is not None:
                roles[role] = column
    else:
        roles |= _by_position(table, roles, flags, item_first)
    for role in "user", "item":
        if role not in roles:
            raise InputError(
                f"{table.label} ({table.description}) has no {role} column among "
                f"{quote_all(table.names) or 'its columns'}: name it with --{role}-column; if the "
                "columns are misread, set --separator or --header-line"
                + ("; an item file goes after --items" if "item" in roles else "")
            )
    return roles


def _flags(settings: ReadSettings) -> dict[str, str]:
    values = {role: getattr(settings, f"{role}_column") for role in _USUAL_NAMES}
    return {role: value for role, value in values.items() if value is not None}


def _by_position(
    table: Table, named: dict[str, int], flags: dict[str, str], item_first: bool
) -> dict[str, int]:
    """Deal the columns that no flag took to user, item, rating and time, in that order."""
    free = [column for column in range(len(table.names)) if column not in named.values()]
    order = ("item", "user", *_BY_POSITION[2:]) if item_first else _BY_POSITION
    open_roles = [role for role in order if role not in named]
    if len(free) > len(open_roles):
        if "user" in named and "item" in named:
            return {}
        raise InputError(
            f"{table.label} has {len(table.names)} columns and no header that privrec knows: "
            "number them with --user-column, --item-column and --rating-column, "
            "or set --header-line"
        )
    if "rating" in open_roles and "time" in open_roles:
        position = open_roles.index("rating")
        if position < len(free) and _holds_times(table, free[position]):
            open_roles[position:] = "time", "rating"
    dealt = zip(open_roles, free, strict=False)
    return {role: column for role, column in dealt if role not in flags}


def _holds_times(table: Table, column: int) -> bool:
    cells = [row[column] for row in table.sample if column < len(row) and row[column].strip()]
    return bool(cells) and all(_TIME_LIKE.fullmatch(cell[:60]) for cell in cells)
