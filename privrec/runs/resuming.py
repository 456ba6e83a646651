"""What lets a run go on after it has stopped: a record of its inputs, and its checkpoints.

`private/inputs.json` has the settings, the budgets, and digests of the data and shards. A data file
may move, but where rows have no times, each user's must keep their order. `private/checkpoint/`
has:

- `state.safetensors`: the last checkpoint's arrays, a `layout` in JSON with the `format_version`,
  and a CRC-32 `checksum`. It holds the state of the model, the strategy and early stopping, the
  rounds so far, a privately chosen catalogue, and the user rows and optimiser moments that each
  client keeps. The engine adds that last part, and the ServerApp never sees it.
- `sums.jsonl`: for each secure sum that was opened, its round, and its clients with their tags.
- `threads.json`: the BLAS threads of the server and of a client. Their number changes how a sum
  rounds, so rounds that were paid for run on the old number, even above `--cores`.
- `migration.json`: for a run of format 1, the rounds `done` and each client's number of `charges`
  when it was first resumed.

A checkpoint follows a round once training has run for 40 times as long as the last one took. One
always follows a round with a fault, which might end differently if it were repeated.

A finished run whose `result.json` is lost is refused, and keeps its model.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from privrec.core.errors import InputError
from privrec.core.files import damaged, read_json, sync, write_json, writing
from privrec.core.options import Tag
from privrec.core.settings import Settings
from privrec.core.snapshots import read_snapshot, write_snapshot
from privrec.core.threads import blas_threads, exact_threads, meanwhile
from privrec.datasets.load import load_as_format_1
from privrec.datasets.types import Dataset
from privrec.engines.base import DirectGrid
from privrec.privacy.ledger.journal import Record, was_begun
from privrec.privacy.ledger.ledger import Ledger, ledger_path
from privrec.privacy.plan import PrivacyPlan
from privrec.runs.claiming import INPUTS
from privrec.runs.federation import Federation, federate
from privrec.runs.fingerprints import array_digest, class_digests, dataset_digest
from privrec.runs.folder import CHECKPOINT, LEDGER, PRIVATE
from privrec.runs.item_text import reads_text
from privrec.runs.migration import Migration, paid_under_format_1
from privrec.runs.own_files import own_paths, remove_own
from privrec.server.checkpoints import Checkpoint, releases_left, schedule_of
from privrec.strategies.rounds import UnmaskedSums

INPUTS_FORMAT, _THREADS_FORMAT = 2, 1
_THREADS, _MIGRATION = "threads.json", "migration.json"
#: Training runs this many times as long as the last checkpoint took, before the next is written.
_TRAINING_PER_CHECKPOINT = 40
_FIRST_GUESS_SECONDS = 0.005


def inputs_of(federation: Federation) -> dict[str, Any]:
    """All that a resumed run must have in common with the one that it continues."""
    histories = federation.split.seen.train
    train = histories.matrix
    with_text = reads_text(federation.settings)
    with meanwhile(lambda: _describe(federation.dataset, with_text)) as data:
        by_row = None if federation.dataset.tiebreaks is None else histories.order()
        described = data()
    return {
        "settings": to_jsonable_python(federation.settings.comparable()),
        "data": described,
        "budgets": ",".join(map(str, federation.budgets)),
        "shards": array_digest(train.indptr, train.indices, *federation.shards)[:16],
        "order of the users' rows": array_digest(histories.times, by_row)[:16],
        "classes": class_digests(federation.settings),
    }


def federate_again(private: Path, settings: Settings, dataset: Dataset | None) -> Federation:
    """The federation of the run that wrote this folder, whatever the defaults have since become."""
    inputs = _read_inputs(private)
    stored, former = inputs["settings"], Settings.former_defaults().items()
    unchanged = {n: v for n, v in former if n not in settings.model_fields_set and stored[n] == v}
    settings = settings.replace(**unchanged)
    if inputs["format_version"] == 1:  # its splits went by the latest row of a repeated pair
        dataset = replace(
            _read_as_before(settings, dataset, inputs["data"]),
            first_times=None,
            counts_as_ratings=False,
            splits_as_format_1=True,
        )
    federation = federate(settings, dataset)
    # A file may have moved, as its content is compared.
    paths = (name for name in Settings.tagged(Tag.HASHED) if getattr(settings, name))
    moved = {name: stored[name] for name in paths if stored[name]}
    federation = replace(federation, settings=federation.settings.replace(**moved))
    check_same_inputs(private, federation)
    return federation


def _read_as_before(settings: Settings, given: Dataset | None, described: str) -> Dataset:
    """The data of a run of format 1, which assumed no scale and knew fewer names of columns."""

    def readings() -> Iterator[Dataset]:
        yield dataset
        for unused in ["time_column"], ["rating_column"], ["time_column", "rating_column"]:
            with suppress(InputError):
                yield given or load_as_format_1(settings.replace(**dict.fromkeys(unused, "none")))

    dataset = given or load_as_format_1(settings)
    for each in readings():
        for former in each, replace(each, rating_scale=each.rating_range, public_scale=False):
            if _describe(former) == described:
                return former
    return dataset


def _describe(dataset: Dataset, with_text: bool = False) -> str:
    sizes = len(dataset.user_ids), len(dataset.catalogue), len(dataset.user_index)
    described = "{} users, {} items and {} interactions".format(*sizes)
    return f"{described} with the digest {dataset_digest(dataset, with_text=with_text)[:16]}"


def _read_inputs(private: Path) -> dict[str, Any]:
    inputs = read_json(private / INPUTS, INPUTS_FORMAT)
    stored = inputs.get("settings")
    if not (isinstance(stored, dict) and {"data", "budgets", "shards"} <= set(inputs)):
        raise damaged(private / INPUTS, "it lacks a part")
    # A setting that is newer than the run had its first default.
    return inputs | {"settings": Settings(**Settings.former_defaults()).comparable() | stored}


def check_same_inputs(private: Path, federation: Federation) -> None:
    """Raise an `InputError` that names what differs from the run that wrote this folder."""
    then, now = _read_inputs(private), inputs_of(federation)
    pairs = [
        (federation.settings.spell(name), value, now["settings"].get(name))
        for name, value in then["settings"].items()
    ]
    # Each of these follows from those before it, so only the first to differ is worth naming.
    names = (name for name in now if name in then and name not in ("settings", "classes"))
    rest = [(f"the {name}", then[name], now[name]) for name in names]
    differences = [p for p in pairs if p[1] != p[2]] or [p for p in rest if p[1] != p[2]][:1]
    if differences:
        named = "; ".join(f"{what}: was {old}, is now {new}" for what, old, new in differences)
        raise InputError(
            f"--resume needs the data and settings that the run began with ({named}). Restore "
            "them, or start a new run in another --out"
        )
    check_same_classes(private, federation.settings)


def check_same_classes(private: Path, settings: Settings) -> None:
    """A notebook's class is often edited under one name, and is then not what a run trained."""
    if not ((now := class_digests(settings)) and (private / INPUTS).exists()):
        return
    for name, digest in _read_inputs(private).get("classes", {}).items():
        if now.get(name, digest) != digest:
            raise InputError(
                f"the code of {name.split()[0]} has changed since the run in {private.parent} "
                "began: restore its definition, or train again"
            )


def _is_migrated(private: Path, settings: Settings) -> bool:
    return settings.mechanism.noises_updates and _read_inputs(private)["format_version"] == 1


def had_float_noise(private: Path, settings: Settings) -> bool:
    """Whether the unfinished run of this `private/` will be no release, for its earlier noise."""
    stored, ledgers = private / Path(CHECKPOINT).name / _MIGRATION, private / Path(LEDGER).name
    return _is_migrated(private, settings) and paid_under_format_1(stored, ledgers)


def remove_leftovers(folder: Path) -> None:
    """What only resuming needed, once the run has finished."""
    # Without the secrets, nobody can work out the noise of a release, or repeat one.
    for name in own_paths(folder, LEDGER):
        if not name.endswith(".jsonl"):
            (folder / name).unlink()
    remove_own(folder, CHECKPOINT)


def _lengths(folder: Path, pattern: str) -> dict[str, int]:
    """By their paths within `private/`."""
    return {f"{folder.name}/{path.name}": path.stat().st_size for path in folder.glob(pattern)}


class Checkpoints:
    """The server's checkpoints, each stored with what the nodes keep, which the server never sees.

    Rounds after the last checkpoint are repeated for free, so not every round needs one.
    """

    def __init__(self, folder: Path, federation: Federation, grid: DirectGrid) -> None:
        self._ledgers, self._grid = folder / LEDGER, grid
        self._path = folder / CHECKPOINT / "state.safetensors"
        self.earlier: Checkpoint | None = None
        #: The training time that the checkpoint to go on from stands for.
        self.seconds_before = 0.0
        #: The releases that some client has already paid for.
        self._charged: set[str] = set()
        self._migration: Migration | None = None
        if (folder / PRIVATE / INPUTS).exists():
            check_same_inputs(folder / PRIVATE, federation)
            self._load(federation)
        with writing(folder / PRIVATE):
            if not (folder / PRIVATE / INPUTS).exists():
                document = {"format_version": INPUTS_FORMAT, **inputs_of(federation)}
                write_json(folder / PRIVATE / INPUTS, document, owner_only=True)
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            sync(folder / PRIVATE)
            sync(folder)
        void: set[str] = self._migration.tags if self._migration else set()
        self.sums = UnmaskedSums(self._path.with_name("sums.jsonl"), void)
        self._held = ExitStack()
        self._hold_threads()
        self._opened = time.monotonic()
        self._due = self._opened + _TRAINING_PER_CHECKPOINT * _FIRST_GUESS_SECONDS

    def amended(self, plan: PrivacyPlan) -> PrivacyPlan:
        if self._migration is None:
            return plan
        amended = self._migration.amended(plan)
        if self.earlier and self.earlier["schedule"] == schedule_of(plan):
            self.earlier["schedule"] = schedule_of(amended)
        return amended

    def offer(self, checkpoint: Callable[[], Checkpoint], *, is_needed: bool) -> None:
        if self._grid.fixed_threads and not self._charged & releases_left(checkpoint()):
            self._write(checkpoint())
            self._record_threads()
            self.close()
        elif is_needed or time.monotonic() >= self._due:
            self._write(checkpoint())

    def close(self) -> None:
        self._held.close()
        self._grid.fixed_threads = None

    def _hold_threads(self) -> None:
        """Rounds that were paid for must repeat to the last bit, so they get their old threads."""
        self._threads = {"server": blas_threads(), "clients": self._grid.client_threads()}
        path = self._path.with_name(_THREADS)
        if not (self._charged and path.exists()):
            self._record_threads()
            return
        stored = read_json(path, _THREADS_FORMAT)
        if not all(isinstance(stored.get(side), int) for side in self._threads):
            raise damaged(path, "it lacks a part")
        if any(stored[side] != count for side, count in self._threads.items()):
            self._held.enter_context(exact_threads(stored["server"]))
            self._grid.fixed_threads = stored["clients"]

    def _record_threads(self) -> None:
        with writing(path := self._path.with_name(_THREADS)):
            write_json(path, {"format_version": _THREADS_FORMAT, **self._threads}, owner_only=True)

    def _write(self, checkpoint: Checkpoint) -> None:
        began = time.monotonic()
        sums = _lengths(self._path.parent, "sums.jsonl")
        content = {
            "server": checkpoint,
            "kept": self._grid.kept(),
            "lengths": _lengths(self._ledgers, "client-[0-9]*") | sums,
            "seconds": self.seconds_before + began - self._opened,
        }
        try:
            write_snapshot(self._path, content)
        except TypeError as error:
            raise InputError(
                f"--strategy: {error} in a checkpoint. The attributes in `checkpointed` may hold "
                "arrays, numbers, text, and dicts, lists, tuples and sets of those"
            ) from None
        ended = time.monotonic()
        self._due = ended + _TRAINING_PER_CHECKPOINT * (ended - began)

    def _load(self, federation: Federation) -> None:
        if self._path.exists():
            content = read_snapshot(self._path)
            for name, length in content["lengths"].items():
                path = self._ledgers.parent / name
                if (path.stat().st_size if path.exists() else 0) < length:
                    raise damaged(path, "it held more at the last checkpoint")
            self.earlier, self.seconds_before = content["server"], content["seconds"]
            self._grid.restore(content["kept"])
        # Found by its client, a damaged ledger would only leave that client out.
        settings, charges = federation.settings, list[list[Record]]()
        for client, epsilon in enumerate(federation.budgets):
            path = ledger_path(self._ledgers, client)
            ledger = Ledger(path, epsilon, settings.delta, settings.unit)
            charges.append(ledger.records().charges[1:] if was_begun(path) else [])
        self._charged = {line["release"] for own in charges for line in own}
        if _is_migrated(self._ledgers.parent, settings):
            done = self.earlier["done"] if self.earlier else None
            self._migration = Migration.of(
                self._path.with_name(_MIGRATION), settings, done, charges
            )
