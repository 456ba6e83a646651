"""Finds the ratings, and the files that belong with them, from a path."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from privrec.core.errors import InputError
from privrec.core.text import printable
from privrec.datasets.limits import MAX_ARCHIVE_DEPTH
from privrec.datasets.quoting import quote, quote_all
from privrec.datasets.sources import Source, folder_files, reading

_TABLE = r"\.(csv|tsv|txt|dat|data|json|jsonl|ndjson|parquet|pq|xlsx|inter)"
_ARCHIVE = r".*\.(zip|tar|tgz)"
_YELP_REVIEWS, YELP_BUSINESSES = r"yelp_.*review\.json", r"yelp_.*business\.json"
_NOT_RATINGS = rf"(readme|licen[cs]e).*|meta_.*|{YELP_BUSINESSES}"
_ITEMS = rf"(items?|movies|products|books|catalog(ue)?){_TABLE}"
#: Names of ratings files. The first pattern that any file matches decides.
_RATINGS = (
    rf"u\.data|{_YELP_REVIEWS}",
    rf"(.*[._-])?train{_TABLE}",
    rf".*\.inter|(ratings?|interactions|reviews)([._-].*)?{_TABLE}",
    rf"(?!{_ITEMS}).*{_TABLE}",
    _ARCHIVE,
)
_ITEM_FILES = (rf"u\.item|{YELP_BUSINESSES}|{_ITEMS}|meta_.*{_TABLE}|.*\.item", rf".*{_TABLE}")


@dataclass(frozen=True)
class Found:
    """A table, and what lies around it."""

    name: str
    source: Source
    neighbours: list[Source] = field(default_factory=list)
    picked: bool = False  # privrec chose it from a folder or an archive

    def beside(self, pattern: str) -> Source | None:
        """The file in the same folder whose name matches."""
        folder = self.source.label.removesuffix(printable(self.source.file_name))
        for other in self.neighbours:
            here = other.label == folder + printable(other.file_name)
            if here and other.label != self.source.label and re.fullmatch(pattern, other.name):
                return other
        return None

    def usual_item_file(self) -> Source | None:
        """RecBole's `.item` file; or, where a whole folder was given, a file of a usual name."""
        if self.source.name.endswith(".inter"):
            stem = re.sub(r"(\.train)?\.inter$", "", self.source.name)
            return self.beside(re.escape(stem) + r"\.item")
        return self.beside(_ITEMS) if self.picked else None

    def held_out(self, part: str) -> Source | None:
        """The `part` file that lies beside a training file picked from a folder."""
        before, train, after = self.source.name.rpartition("train")
        if not (self.picked and train):
            return None
        word = "(val|valid|validation|dev)" if part == "valid" else part
        return self.beside(re.escape(before) + word + re.escape(after))


def find_table(location: str, flag: str) -> Found:
    """The table at a path: a file, a folder, an archive, or `archive.zip/member`."""
    with reading(printable(location)):
        path = Path(location).expanduser()
        if path.is_dir():
            return _pick(path.resolve().name, printable(str(path)), folder_files(path), flag)
        if path.is_file():
            source = Source.from_path(path)
            if source.kind in ("zip", "tar"):
                return _pick(_stem(path.name), source.label, source.members(), flag)
            return Found(_stem(path.name), source, folder_files(path.parent, depth=1))
        if path.exists():
            raise InputError(f"{flag} {quote(location)} is a pipe or a device: save it to a file")
        holder = next((Source.from_path(up) for up in path.parents if up.is_file()), None)
        if holder is not None and holder.kind in ("zip", "tar"):
            members = list(holder.members())
            for member in members:
                if member.label == printable(str(path)):
                    return Found(_stem(path.name), member, members)
    raise InputError(f"there is no file or folder {location!r}: check the path given to {flag}")


def _pick(name: str, label: str, listing: Iterable[Source], flag: str, depth: int = 1) -> Found:
    files = _list(listing)
    if flag == "--items":
        patterns: tuple[str, ...] = _ITEM_FILES
        usable = [file for file in files if not file.name.startswith("readme")]
    else:
        patterns = _RATINGS
        usable = [file for file in files if not re.fullmatch(_NOT_RATINGS, file.name)]
    matches = ([file for file in usable if re.fullmatch(each, file.name)] for each in patterns)
    candidates = next(filter(None, matches), usable)
    if not candidates:
        raise InputError(f"{label} holds no table to read: check the path given to {flag}")
    if len(candidates) > 1:
        names = [file.label.removeprefix(label + "/") for file in candidates]
        raise InputError(
            f"{label} holds several files that could be meant ({quote_all(names)}): "
            f"name one, as in {flag} {candidates[0].label}"
        )
    (source,) = candidates
    if source.kind not in ("zip", "tar"):
        return Found(name, source, files, picked=True)
    if depth == MAX_ARCHIVE_DEPTH:
        raise InputError(f"{label} nests archives over {MAX_ARCHIVE_DEPTH} deep: unpack it first")
    return _pick(name, source.label, source.members(), flag, depth + 1)


def _list(listing: Iterable[Source]) -> list[Source]:
    if isinstance(listing, list):
        return listing
    # Listing a tar means unpacking it, and 8 GB of Yelp's follow the two headers that we need.
    files, awaited = [], {_YELP_REVIEWS, YELP_BUSINESSES}
    for file in listing:
        files.append(file)
        awaited = {pattern for pattern in awaited if not re.fullmatch(pattern, file.name)}
        if not awaited:
            break
    return files


def _stem(file_name: str) -> str:
    return re.sub(rf"({_TABLE}|\.(zip|tar|tgz|gz|bz2|xz))+$", "", file_name, flags=re.I)
