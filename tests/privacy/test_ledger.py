import os
import stat
import threading
import time
import uuid

import pytest
from helpers import COUNTS, federation

from privrec import InputError
from privrec.core.errors import BudgetExceededError, StorageError
from privrec.engines.local import LocalGrid
from privrec.privacy.accounting.events import Event
from privrec.privacy.accounting.gaussian import gaussian_multiplier
from privrec.privacy.ledger.journal import grouped_syncs, seal_path
from privrec.privacy.ledger.ledger import Ledger, begin_together
from privrec.runs.training import host_of, train_on

A_THIRD = Event("gaussian", gaussian_multiplier(1, 1e-5) * 3**0.5 * (1 + 1e-9))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger" / "client.jsonl"


def open_ledger(path, unit="user"):
    return Ledger(path, 1.0, 1e-5, unit)


def charge(ledger, release, event):
    """Pay for a release of new inputs. Returns how often its name was charged before."""
    return ledger.charge_once(release, event, [uuid.uuid4()]).number


@pytest.mark.parametrize("on_disk", [True, False])
def test_it_stops_at_the_budget(path, on_disk):
    ledger = open_ledger(path if on_disk else None)
    assert [charge(ledger, name, A_THIRD) for name in ("a", "b", "a")] == [0, 0, 1]
    with pytest.raises(BudgetExceededError, match="past its budget of ε = 1"):
        charge(ledger, "c", Event("gaussian", 1000.0))
    assert ledger.events() == [A_THIRD] * 3


def test_processes_that_take_turns_share_one_budget(path):
    first, second = open_ledger(path), open_ledger(path)
    for ledger in (first, second, first):
        charge(ledger, "a", A_THIRD)
    for ledger in (second, open_ledger(path)):
        with pytest.raises(BudgetExceededError):
            charge(ledger, "b", A_THIRD)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def zeroed(text, kept_lines):
    kept = "".join(text.splitlines(keepends=True)[:kept_lines])
    return kept.ljust(len(text), "\0")


def without_line(text, index):
    lines = text.splitlines(keepends=True)
    del lines[index]
    return "".join(lines)


#: What shows in the lines themselves, and so in a ledger of format 1, which has no seal.
PLAIN_DAMAGE = {
    "a line cut": lambda text: text[:-9] + "\n",
    "no record": lambda text: text + "[]\n",
    "a tail zeroed": lambda text: zeroed(text, 1),
    "all zeroed": lambda text: zeroed(text, 0),
    "a tail overwritten": lambda text: text[:-200] + "\xff" * 200,
    "a tail cut": lambda text: text[:-9],
}
SEALED_DAMAGE = {
    "emptied": lambda text: "",
    "the last line deleted": lambda text: without_line(text, -1),
    "a middle line deleted": lambda text: without_line(text, 1),
    "a multiplier edited": lambda text: text.replace('multiplier": ', 'multiplier": 9'),
    "the budget edited": lambda text: text.replace('"epsilon": 1.0', '"epsilon": 9.0'),
}


@pytest.mark.parametrize(
    ("damage", "is_sealed"),
    [(name, True) for name in PLAIN_DAMAGE | SEALED_DAMAGE]
    + [(name, False) for name in PLAIN_DAMAGE],
)
def test_a_damaged_ledger_pays_for_nothing_and_is_left_as_it_is(path, damage, is_sealed):
    for name in "ab":
        charge(open_ledger(path), name, A_THIRD)
    whole = path.read_text()
    path.write_text(broken := (PLAIN_DAMAGE | SEALED_DAMAGE)[damage](whole))
    if not is_sealed:
        seal_path(path).unlink()
    ledger = Ledger(path, 1.0, 1e-5, "user", run_id="a node's")
    for _ in range(2):
        with pytest.raises(InputError, match=r"client\.jsonl is damaged"):
            charge(ledger, "c", A_THIRD)
    assert path.read_text() == broken
    path.write_text(whole)
    assert ledger.events() == [A_THIRD] * 2


def test_a_later_format_and_another_unit_are_refused(path):
    charge(open_ledger(path), "a", A_THIRD)
    with pytest.raises(InputError, match="another unit"):
        open_ledger(path, "client").events()
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match="upgrade"):
        open_ledger(path).events()


def test_removing_the_file_does_not_refill_the_budget(path):
    ledger = open_ledger(path)
    charge(ledger, "a", A_THIRD)
    path.unlink()
    for each in (ledger, open_ledger(path)):
        with pytest.raises(InputError, match="removed"):
            charge(each, "b", A_THIRD)


def test_a_process_notices_the_loss_of_a_charge_that_it_never_read(path):
    charge(ledger := open_ledger(path), "a", A_THIRD)
    known = path.read_bytes()
    charge(open_ledger(path), "b", A_THIRD)
    path.write_bytes(known)
    with pytest.raises(InputError, match="removed"):
        charge(ledger, "c", A_THIRD)


@pytest.mark.parametrize("content", [b"", b"\0" * 100, b'{"format_version": 1}'])
def test_a_damaged_seal_is_refused(path, content):
    charge(open_ledger(path), "a", A_THIRD)
    seal_path(path).write_bytes(content)
    with pytest.raises(InputError, match=r"\.seal is damaged"):
        open_ledger(path).events()


def test_a_ledger_of_format_1_keeps_its_charges_and_is_sealed_when_opened(path):
    for name in "ab":
        charge(open_ledger(path), name, A_THIRD)
    seal_path(path).unlink()
    whole = path.read_text()
    path.write_text(whole + whole[:20])  # its run was killed in mid-write
    assert open_ledger(path).events() == [A_THIRD] * 2
    path.write_text(without_line(whole, -1))
    with pytest.raises(InputError, match="removed"):
        open_ledger(path).events()


@pytest.mark.slow
def test_a_cut_at_any_byte_is_a_torn_write_past_the_seal_and_damage_before_it(path):
    ledger = open_ledger(path)
    charge(ledger, "a", A_THIRD)
    answered, seal = path.stat().st_size, seal_path(path).read_bytes()
    charge(ledger, "b", A_THIRD)
    whole = path.read_bytes()
    for cut in range(len(whole)):
        path.write_bytes(whole[:cut])
        seal_path(path).write_bytes(seal)
        # A record that lacks only its newline is counted: an editor may have dropped that.
        if cut < answered - 1:
            with pytest.raises(InputError, match="damaged"):
                open_ledger(path).events()
        else:
            charge(open_ledger(path), "c", A_THIRD)
            assert len(open_ledger(path).events()) == 2 + (cut == len(whole) - 1)


@pytest.mark.parametrize(("epsilon", "delta"), [(5.0, 1e-5), (1.0, 1e-2), (float("inf"), 1e-5)])
def test_opening_it_with_a_larger_budget_gains_nothing(path, epsilon, delta):
    for name in "abc":
        charge(open_ledger(path), name, A_THIRD)
    with pytest.raises(BudgetExceededError, match="ε = 1 at δ = 1e-05, which its ledger was begun"):
        charge(Ledger(path, epsilon, delta, "user"), "d", A_THIRD)


def test_opening_it_with_a_smaller_budget_binds(path):
    charge(open_ledger(path), "a", A_THIRD)
    with pytest.raises(BudgetExceededError, match=r"ε = 0\.6;"):
        charge(Ledger(path, 0.6, 1e-5, "user"), "b", A_THIRD)


@pytest.fixture
def synced(monkeypatch):
    """Each file's size at its last sync, by inode."""
    sizes, fsync = {}, os.fsync

    def recording(file):
        before = os.fstat(file)
        fsync(file)
        sizes[before.st_ino] = before.st_size

    monkeypatch.setattr(os, "fsync", recording)
    return sizes


def is_on_disk(path, synced):
    return synced.get(path.stat().st_ino) == path.stat().st_size


def test_a_group_syncs_at_its_end_and_seals_nothing_before(path, synced):
    ledger = open_ledger(path)
    with grouped_syncs():
        charge(ledger, "first", A_THIRD)
        assert is_on_disk(path, synced)
        assert is_on_disk(path.with_suffix(".secret"), synced)
        seal = seal_path(path).read_bytes()
        charge(ledger, "second", A_THIRD)
        charge(ledger, "third", A_THIRD)
        with pytest.raises(BudgetExceededError):
            charge(ledger, "fourth", A_THIRD)
        assert not is_on_disk(path, synced)
        assert seal_path(path).read_bytes() == seal
    assert is_on_disk(path, synced)
    assert seal_path(path).read_bytes() != seal


def test_a_free_repeat_syncs_the_charge_of_a_group_that_was_cut_short(path, synced):
    ledger = open_ledger(path)
    charge(ledger, "first", A_THIRD)

    def cut_short():
        with grouped_syncs():
            ledger.charge_once("second", A_THIRD, [])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cut_short()
    assert not is_on_disk(path, synced)
    with grouped_syncs():
        ledger.charge_once("second", A_THIRD, [])
    assert is_on_disk(path, synced)


@pytest.mark.parametrize("privacy", ["secure", "client"])
def test_no_reply_leaves_the_grid_before_every_ledger_is_on_disk(tmp_path, synced, privacy):
    waves = []

    class Watched(LocalGrid):
        def send_and_receive(self, messages, *, timeout=None):
            waves.append(super().send_and_receive(messages))
            journals = (*tmp_path.glob("*.jsonl"), *tmp_path.glob("*.secret"))
            assert all(is_on_disk(each, synced) for each in journals)
            return waves[-1]

    job = federation(model=COUNTS, options={"rounds": 3}, clients=3, privacy=privacy)
    train_on(Watched.of(host_of(job, tmp_path)), job)
    assert {len(wave) for wave in waves} == {3}
    assert len(list(tmp_path.glob("*.jsonl"))) == 3


def test_a_failed_sync_withholds_the_whole_wave(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(5, "Input/output error")

    def progress(done, _):
        rounds.append(done)
        if done == 1:
            monkeypatch.setattr(os, "fsync", fail)

    job, rounds = federation(model=COUNTS, options={"rounds": 3}, privacy="client"), []
    with pytest.raises(StorageError, match="Input/output"):
        train_on(LocalGrid.of(host_of(job, tmp_path)), job, progress)
    assert rounds == [0, 1]


def test_ledgers_begun_together_are_charged_as_any_other(tmp_path):
    ledgers = [open_ledger(tmp_path / f"client-{n}.jsonl") for n in range(6)]
    damaged = tmp_path / "client-0.secret"
    damaged.write_text("no record\n")
    begin_together([*ledgers, open_ledger(None)])
    with pytest.raises(InputError, match="damaged"):
        charge(ledgers[0], "a", A_THIRD)
    secrets = {each.path.with_suffix(".secret").read_bytes() for each in ledgers[1:]}
    assert len(secrets) == 5
    for ledger in ledgers[1:]:
        assert ledger.events() == []
        charge(ledger, "a", A_THIRD)
        assert open_ledger(ledger.path).events() == [A_THIRD]
        assert ledger.path.with_suffix(".secret").read_bytes() in secrets


def test_no_ledger_is_begun_after_an_interruption(tmp_path, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("privrec.privacy.ledger.ledger.wait", interrupted)
    monkeypatch.setattr(Ledger, "records", lambda each: time.sleep(0.05) or each.path.touch())
    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        begin_together(open_ledger(tmp_path / f"client-{n}.jsonl") for n in range(100))
    assert threading.active_count() == threads
    assert len([*tmp_path.iterdir()]) < 100
