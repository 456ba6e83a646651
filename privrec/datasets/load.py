"""The two ways in. Readers are imported late: every worker imports this, and few read files."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from privrec.core.data_settings import ReadSettings
from privrec.core.errors import InputError
from privrec.core.options import Tag
from privrec.datasets.assemble import apply_filters, assemble
from privrec.datasets.likes import mark_likes
from privrec.datasets.published import find_local, published_set
from privrec.datasets.synthetic_set import synthetic
from privrec.datasets.types import Dataset

if TYPE_CHECKING:
    import pandas as pd

_NOT_ABOUT_FILES = {"data", "likes", "min_rating", "min_count", "public_items"}
#: Files up to this size take about as long to read as privrec does to import.
_SMALL_BYTES = 32 * 2**20
#: How long a thread waits for Python's lock. A reader needs it often, and only for a moment.
_SWITCH_SECONDS = 1e-4
_read_ahead: dict[ReadSettings, Dataset] = {}


def load_dataset(settings: ReadSettings | str | os.PathLike[str]) -> Dataset:
    """Read and filter ratings, so that several runs can share them.

    Args:
        settings: Its `data` names a path, a published set or "synthetic". Only the settings for
            reading and filtering are used.

    Returns:
        What `run`, `study` and `audit` take as `dataset`. Of the settings for reading, only
        `likes="all"` may then be given again.

    Raises:
        InputError: If a file is missing, ambiguous or has a bad row. The message names the fix.
    """
    if not isinstance(settings, ReadSettings):
        settings = ReadSettings(data=settings)
    if _read_ahead and (ready := _read_ahead.pop(settings.only(ReadSettings), None)) is not None:
        return ready
    return apply_filters(load_unfiltered(settings), settings)


@contextmanager
def reading_ahead(settings: ReadSettings) -> Iterator[None]:
    """Read small files on another core during the block, for the next `load_dataset` to take.

    An error is dropped, as that call raises it again in its turn.
    """
    settings = settings.only(ReadSettings)
    if not _is_small(settings):
        yield
        return
    import_module("privrec.datasets.reading")  # two threads must not import one package at once
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        with ThreadPoolExecutor(1) as thread:
            reading = thread.submit(load_dataset, settings)
            import_module("scipy.sparse")  # the only one that the reader still needs
            yield
    finally:
        sys.setswitchinterval(interval)
    with suppress(Exception):
        _read_ahead[settings] = reading.result()


def _is_small(settings: ReadSettings) -> bool:
    """False for a folder, and for a pipe, which can be read only once."""
    names = {name: getattr(settings, name) for name in settings.tagged(Tag.PATH)}
    with suppress(OSError, ValueError, InputError):
        if not os.path.lexists(settings.data) and (published := published_set(settings.data)):
            names["data"] = find_local(published, published.files[0]) or settings.data
        paths = [Path(each) for each in names.values() if each not in (None, "none")]
        sizes = (path.stat().st_size for path in paths)
        return all(path.is_file() for path in paths) and sum(sizes) <= _SMALL_BYTES
    return False


def load_as_format_1(settings: ReadSettings) -> Dataset:
    """As `load_dataset`, but an item file that holds users' data is marked, and not refused."""
    from privrec.datasets.item_checks import UsersInItemFileError

    try:
        return load_dataset(settings)
    except UsersInItemFileError:
        dataset = apply_filters(load_unfiltered(settings, refuses_users=False), settings)
        return replace(dataset, has_users_in_item_file=True)


def load_unfiltered(settings: ReadSettings, *, refuses_users: bool = True) -> Dataset:
    """As `load_dataset`, with the rows that `min_rating` and `min_count` would drop."""
    if settings.data == "synthetic":
        for name, field in ReadSettings.model_fields.items():
            if name not in _NOT_ABOUT_FILES and getattr(settings, name) != field.default:
                raise InputError(
                    f"{settings.spell(name)} does not apply to the synthetic set: "
                    "give your file with --data"
                )
        return mark_likes(synthetic(), settings)

    from privrec.datasets.reading import read_path

    published = None if os.path.lexists(settings.data) else published_set(settings.data)
    if published is None:
        return assemble(read_path(settings.data, settings, refuses_users), settings)
    path = find_local(published, published.files[0])
    if path is None:
        raise InputError(
            f"{published.name} is not on this machine: run `privrec data fetch {published.name}`, "
            "or give --data the path of your copy"
        )
    records = read_path(str(path), settings, refuses_users)
    return assemble(replace(records, name=published.name), settings)


def from_frame(
    frame: "pd.DataFrame",
    items: "pd.DataFrame | str | os.PathLike[str] | None" = None,
    **settings: Any,
) -> Dataset:
    """Read ratings from a pandas frame, by the same rules as a file.

    Args:
        frame: One row for each interaction.
        items: A frame of items, or the path of an item file.
        settings: How to read and filter, as for a run: `user_column="who"` or `min_count=5`.

    Returns:
        A data set, as `load_dataset` gives.
    """
    from privrec.datasets.reading import read_frame

    if isinstance(items, str | os.PathLike):
        settings["items"], items = os.fspath(items), None
    read_settings = ReadSettings(**settings)
    records = read_frame(frame, items, read_settings)
    return apply_filters(assemble(records, read_settings), read_settings)
