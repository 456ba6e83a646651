"""A client's own record of the budget that it has spent, and of what it may repeat for free.

A charge is synced to disk before its reply leaves: on Ray by the driver, and on the local engine
for several clients at once. A ledger keeps to the budget and δ that it was begun with, and damage
to it refunds nothing.

**A charge carries a tag:** an HMAC, under the client's secret, of the run, the settings, the
request, the broadcast state, the event and the clipped sum. The noise's key follows from the secret
and the tag, so only a release with the same tag gets the same noise, and it is the same release.
Because the request is in the tag, a free repeat does not show that two different requests have the
same sum. A reply holds the noised vector and the device's name, and under `secure` also the tag.

**Under `dp-sgd`** the noise enters at every step, so the tag covers the raw records and what the
client keeps. The client also records a digest of the outcome before it replies. If other code or
another device makes something else of the same noise, that is thrown away and the round is charged
again.

**Under `ldp`** the tag covers the raw records, so all rounds and processes read the same flips for
one charge.

**Under `secure`** a share of noise may be in one opened sum only: two sums that differ in one
client, or in one client's noise, show that difference with too little noise. Before it helps to
unmask, a client records the survivors and a digest of their tags, and it refuses any others for
that noise. That is not enough, as the clients who helped before a crash may be the ones who are
missing after it. So the server, which follows the protocol, records each sum before it asks for
help. A repeated round then has exactly the recorded inputs, or all new ones, or releases nothing.
Inputs that were never unmasked showed nothing, and may go into any sum.

Its file has a line with the client's budget, and then one for each charge: its `release`, its event
and the `tag` of its inputs. Where a ledger serves many runs, it also has the `run`.
`client-N.secret` has the secret behind the noise and the tags, and then the outcome that each noise
is bound to.
"""

import hmac
import math
import secrets
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.poly1305 import Poly1305

from privrec.core.errors import BudgetExceededError
from privrec.core.files import RESTORE, damaged
from privrec.privacy.accounting.events import Event, epsilon_spent, fits_budget
from privrec.privacy.ledger.journal import JOURNAL_FORMAT, SYNCS_AT_ONCE, Journal, Record

_SECRET_SUFFIX = ".secret"
SECRET_BYTES = 32


def ledger_path(folder: Path, client: int) -> Path:
    return folder / f"client-{client}.jsonl"


@dataclass(frozen=True)
class Charge:
    """A release that has been paid for."""

    #: How often a release of this name was charged before.
    number: int
    #: The secret key of its noise.
    key: bytes = field(repr=False)


class LedgerRecords(NamedTuple):
    """Records on their way between a ledger on disk and its copy in another process's memory."""

    charges: list[Record]
    secret: list[Record]


class Ledger:
    """Charges releases against (ε, δ), and refuses the one that would go over.

    The file holds a header line and then one JSON line for each charge. The budget in the header
    binds too, so opening a ledger with a larger one gains nothing. A second file holds the secret
    behind tags and noise, and the outcome that each noise is bound to. With no path both are in
    memory, which suits a model that is thrown away, or a copy whose new `records` are stored.
    """

    _advice = RESTORE

    def __init__(
        self, path: Path | None, epsilon: float, delta: float, unit: str, *, run_id: str = ""
    ) -> None:
        self.path, self.epsilon, self.delta, self.unit = path, epsilon, delta, unit
        self.run_id = run_id
        #: The tag of the charge that `charge_once` last returned.
        self.latest_tag = ""
        self._charges = Journal(path, serves_one_run=not run_id, advice=self._advice)
        secret = path and path.with_suffix(_SECRET_SUFFIX)
        self._secret = Journal(secret, may_restart=True, advice=self._advice)
        self._events: list[Event] = []

    def events(self) -> list[Event]:
        with self._charges.held():
            self._read()
            return list(self._events)

    def charge_once(
        self, release: str, event: Event, inputs: Iterable[object], shares: int = 1
    ) -> Charge:
        """Record a release durably, before it is made.

        It is free if this run has paid for this very release of these very inputs. `shares` is
        the number of parts that the event's noise is in, of which this client adds one.
        """
        with self._secret.held():
            secret = self._read_secret()
        tag = tag_of(secret, (self.run_id, release, event, *inputs))
        number = self._charge(release, event, tag, shares)
        self.latest_tag = tag
        return Charge(number, hmac.digest(secret, b"noise " + tag.encode(), "sha256"))

    def bind(self, tag: str, outcome: Iterable[object]) -> bool:
        """Durably tie a charge's noise to one outcome. False if it is tied to another."""
        with self._secret.held():
            binding = {"tag": tag, "outcome": tag_of(self._read_secret(), outcome)}
            earlier = next((r for r in self._secret.records if r.get("tag") == tag), None)
            if earlier is None:
                self._secret.append([binding])
            return earlier in (None, binding)

    def records(self, after: tuple[int, int] = (0, 0)) -> LedgerRecords:
        """All records past these counts. A copy that is given them repeats this ledger's noise."""
        with self._secret.held(), self._charges.held():
            self._read_secret()
            self._read()
            return LedgerRecords(
                self._charges.records[after[0] :], self._secret.records[after[1] :]
            )

    def add_records(self, copied: LedgerRecords) -> None:
        """Durably record what a copy of this ledger has."""
        for journal, records in zip((self._charges, self._secret), copied, strict=True):
            if records:
                with journal.held():
                    journal.append(records)

    def _charge(self, release: str, event: Event, tag: str, shares: int) -> int:
        with self._charges.held():
            budgets = self._read()
            tags = [r.get("tag") for r in self._charges.records[1:] if r["release"] == release]
            if tag in tags:
                return tags.index(tag)
            for epsilon, delta in budgets:
                if not fits_budget([*self._events, event], epsilon, delta):
                    is_own = (epsilon, delta) == (self.epsilon, self.delta)
                    origin = "" if is_own else f" at δ = {delta:g}, which its ledger was begun with"
                    spent = epsilon_spent(self._events, delta)
                    raise BudgetExceededError(
                        f"release {release!r} would take this client past its budget of ε = "
                        f"{epsilon:g}{origin}; it has spent {spent:.4g}"
                    )
            run = {"run": self.run_id} if self.run_id else {}
            line = {"release": release, **event.to_json(), **run, "tag": tag}
            line |= self._admit(release, event, shares)
            self._charges.append([line] if self._charges.records else [self._header(), line])
            return len(tags)

    def _admit(self, release: str, event: Event, shares: int) -> Record:
        """Further fields for the line of a charge that fits the budget. It may still refuse."""
        return {}

    def _header(self) -> Record:
        budget = {"epsilon": None if self.epsilon == math.inf else self.epsilon}
        return {"format_version": JOURNAL_FORMAT, **budget, "delta": self.delta, "unit": self.unit}

    def _read(self) -> list[tuple[float, float]]:
        """Take in new charges. Returns each (ε, δ) that binds."""
        records, path, own = self._charges.records, self.path or Path(), (self.epsilon, self.delta)
        if not records:
            return [own]
        header = records[0]
        if header.get("unit") != self.unit:
            raise damaged(path, f"it counts for another unit than {self.unit!r}")
        try:
            epsilon = math.inf if header["epsilon"] is None else float(header["epsilon"])
            first = (epsilon, float(header["delta"]))
            for record in records[1 + len(self._events) :]:
                if not isinstance(record["release"], str):
                    raise ValueError("a charge names no release")
                self._events.append(Event.from_json(record))
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(path, error) from None
        return [own] if first == own else [own, first]

    def _read_secret(self) -> bytes:
        journal, path = self._secret, self._secret.path or Path()
        if not journal.records:
            secret = secrets.token_bytes(SECRET_BYTES)
            journal.append([{"format_version": JOURNAL_FORMAT, "secret": secret.hex()}])
        try:
            secret = bytes.fromhex(journal.records[0]["secret"])
            if len(secret) != SECRET_BYTES:
                raise ValueError("its secret has the wrong length")
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(path, error) from None
        return secret


def begin_together(ledgers: Iterable[Ledger]) -> None:
    """Make the files of those that have none side by side, as that is mostly waiting for the disk.

    An error is left for the ledger's first charge to meet again.
    """
    new = [each for each in ledgers if each.path and not each._secret.records]
    if len(new) < 2:
        return
    threads = ThreadPoolExecutor(SYNCS_AT_ONCE)
    try:
        wait([threads.submit(each.records) for each in new])
    finally:  # after Ctrl-C the folder may hold another run, so no thread may go on writing
        threads.shutdown(cancel_futures=True)


def tag_of(secret: bytes, values: Iterable[object]) -> str:
    """A keyed digest that tells whether two releases had the same inputs.

    `values` are arrays, bytes, values with a stable repr, and tuples, lists and mappings of those.
    Poly1305 hashes them, as it is several times faster than SHA-256 on a large model. Its key can
    be used again because its result is never shown: only an HMAC of that is.
    """
    digest = Poly1305(hmac.digest(secret, b"condense", "sha256"))
    for value in values:
        for kind, data in _parts(value):
            digest.update(f"{kind} {len(data)}:".encode())
            digest.update(data)
    return hmac.digest(secret, b"tag " + digest.finalize(), "sha256")[:16].hex()


def _parts(value: object) -> Iterator[tuple[str, bytes | memoryview]]:
    """An array's repr leaves entries out, so containers are opened."""
    if isinstance(value, np.ndarray):
        flat = np.ascontiguousarray(value).reshape(-1)
        yield f"array {value.dtype.str} {value.shape}", flat.view(np.uint8).data
    elif isinstance(value, bytes):
        yield "bytes", value
    elif isinstance(value, Mapping):
        yield from _parts(sorted(value.items(), key=lambda item: item[0]))
    elif isinstance(value, tuple | list):
        yield f"sequence {len(value)}", b""
        for each in value:
            yield from _parts(each)
    else:
        yield "repr", repr(value).encode()
