"""Whole rounds of the secure sum: what it releases, what the server sees, what clients refuse."""

import threading
from concurrent.futures import wait
from dataclasses import replace
from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from privrec.privacy.secure_sum import crypto
from privrec.privacy.secure_sum.client import ClientState, respond
from privrec.privacy.secure_sum.crypto import (
    KEY_BYTES,
    MASKING,
    SECRET_BYTES,
    Masks,
    RoundKeys,
    apply_masks,
)
from privrec.privacy.secure_sum.protocol import (
    INPUT_STAGE,
    STAGES,
    IndexSet,
    ProtocolError,
    TooFewSurvivorsError,
    Topology,
    read_records,
)
from privrec.privacy.secure_sum.server import SecureSum
from privrec.privacy.secure_sum.simulation import SharedWork

ROUND = "round 1"


def topology_of(count, dropouts, colluders):
    return Topology(tuple(range(count)), dropouts, colluders)


def secure_sum(topology, round_id, size, exchange):
    server = SecureSum(topology, round_id, size, exchange)
    for client, reply in exchange("input", server.request_inputs()):
        server.add_input(client, reply)
    total, included = server.unmask()
    return SimpleNamespace(total=total, included=tuple(included))


class Network:
    """Real clients behind an exchange that records everything, and can lose or alter replies."""

    def __init__(self, topology, size=5, lost=None, alter=None, shared=None):
        rng = np.random.default_rng(0)
        self.topology, self.size, self.shared = topology, size, shared
        self.lost = lost or {}  # client -> the stage whose reply does not arrive
        self.alter = alter or {}  # (stage, client) -> a function of the reply
        self.inputs = {c: rng.integers(2**64, size=size, dtype=np.uint64) for c in topology.clients}
        self.requests, self.replies, self.states_before = {}, {}, {}
        self.states, self.spent = {}, []

    def run(self):
        return secure_sum(self.topology, ROUND, self.size, self.exchange)

    def exchange(self, stage, requests):
        for client, request in reversed(requests.items()):
            state = self.states_before[stage, client] = self.states.get(client)
            reply, self.states[client] = self.ask(stage, client, request, state)
            self.requests[stage, client], self.replies[stage, client] = request, reply
            if self.lost.get(client) != stage:
                yield client, self.alter.get((stage, client), dict)(reply)

    def ask(self, stage, client, request, state, topology=None, round_id=ROUND):
        def vector():
            self.spent.append((stage, client))
            return self.inputs[client]

        topology = topology or self.topology
        return respond(stage, client, topology, round_id, request, state, vector, self.shared)

    def assert_sums(self, absent=()):
        result = self.run()
        assert result.included == tuple(sorted(set(self.topology.clients) - set(absent)))
        np.testing.assert_array_equal(result.total, sum(self.inputs[c] for c in result.included))

    def masked(self, client):
        return np.frombuffer(self.replies[INPUT_STAGE, client]["masked"], np.uint64).copy()

    def revealed_shares(self, owner):
        """The shares of `owner` that the server got in the last stage. Ids must equal indices."""
        found = {}
        for holder in self.topology.adjacent(owner):
            if reply := self.replies.get(("unmask", holder)):
                listed = IndexSet.read(reply, "owners", len(self.topology.clients))
                owners = [index for index in self.topology.clients if index in listed]
                found[holder] = read_records(reply, "shares", owners, SECRET_BYTES)[owner]
        return found


def flip(field):
    return lambda reply: {**reply, field: bytes(byte ^ 1 for byte in reply[field])}


class TestMasksOnASpareCore:
    @pytest.fixture
    def threads(self, monkeypatch):
        """The thread on which each sum of masks was made."""
        made, total = [], Masks.total
        for module in ("simulation", "server"):
            monkeypatch.setattr(f"privrec.privacy.secure_sum.{module}.has_spare_core", lambda: True)
        monkeypatch.setattr("privrec.core.threads.has_spare_core", lambda: True)
        monkeypatch.setattr(
            Masks, "total", lambda *a: made.append(threading.current_thread()) or total(*a)
        )
        return made

    @pytest.mark.parametrize(
        "lost", [{}, {2: "shares"}, {2: INPUT_STAGE}, {5: "keys", 0: "shares"}]
    )
    def test_clients_send_what_each_would_alone(self, threads, lost):
        network = Network(topology_of(9, 2, 1), size=130_001, lost=lost, shared=SharedWork())
        network.assert_sums(absent=lost)
        assert set(threads) > {threading.current_thread()}
        assert not any(vars(network.shared)[name] for name in ("agreed", "_expected", "_begun"))
        network.shared = None
        for (stage, client), request in network.requests.items():
            if stage == INPUT_STAGE:
                alone, _ = network.ask(stage, client, request, network.states_before[stage, client])
                assert alone == network.replies[stage, client]

    def test_masks_made_ahead_serve_once_and_only_at_their_size(self, threads):
        first, second = (Masks((bytes([n]) * KEY_BYTES,), (bytes(KEY_BYTES),)) for n in (1, 2))
        shared, vector = SharedWork(), np.arange(300_000, dtype=np.uint64)
        shared.expect(second)
        shared.masked(vector, first)
        [made] = wait(shared._begun.values()).done
        for size in (299_999, 300_000, 300_000):
            expected = vector[:size] + second.total(size)
            assert np.array_equal(shared.masked(vector[:size], second), expected)
        assert np.array_equal(made.result(), expected)
        assert np.array_equal(vector, np.arange(300_000))

    def test_the_thread_ends_with_its_owner(self, threads):
        shared = SharedWork()
        [thread] = shared.meanwhile(lambda: [threading.current_thread()])()
        del shared
        thread.join(10)
        assert not thread.is_alive()


class TestKeyAgreement:
    def test_is_the_x25519_of_another_library(self):
        rng = np.random.default_rng(0)
        for _ in range(50):
            own, other = (X25519PrivateKey.from_private_bytes(rng.bytes(32)) for _ in "ab")
            public = crypto.public_key(other.private_bytes_raw())
            assert public == other.public_key().public_bytes_raw()
            assert crypto.agree(own.private_bytes_raw(), public) == own.exchange(other.public_key())

    @pytest.mark.parametrize(
        "public", [bytes(32), b"\x01" + bytes(31), (2**255 - 20).to_bytes(32, "little"), b"\x09"]
    )
    def test_refuses_a_point_of_low_order_or_a_short_one(self, public):
        with pytest.raises(ProtocolError, match="not valid"):
            crypto.agree(bytes(range(32)), public)


class TestKeysAgreedOnce:
    """A simulation's clients hand each other the keys that both would compute."""

    @staticmethod
    def share_request(network, client, work):
        request, state = network.requests["shares", client], network.states_before["shares", client]
        after = respond("shares", client, network.topology, ROUND, request, state, None, work)[1]
        return ClientState.from_bytes(after).peers

    def test_they_are_those_that_each_would_compute_and_none_is_left(self):
        network, work = Network(topology_of(12, 2, 2)), SharedWork()
        network.run()
        for client in range(12):
            shared = self.share_request(network, client, work)
            assert shared == self.share_request(network, client, None)
            assert bool(work.agreed) == (client < 11)

    def test_a_swapped_public_key_finds_none(self):
        network, work = Network(topology_of(2, 0, 0)), SharedWork()
        network.run()
        first = self.share_request(network, 0, work)
        network.requests["shares", 1]["keys"] = bytes(range(64))
        swapped = self.share_request(network, 1, work)
        assert swapped == self.share_request(network, 1, None)
        assert swapped[0] != first[1]


class TestSum:
    @pytest.mark.parametrize(
        "shape", [(1, 0, 0), (2, 0, 0), (2, 0, 1), (2, 1, 0), (3, 1, 1), (10, 0, 0), (50, 2, 3)]
    )
    def test_is_exact_and_leaves_no_secrets(self, shape):
        network = Network(topology_of(*shape), size=40_001)
        network.assert_sums()
        assert set(network.states.values()) == {None}
        assert sorted(network.spent) == [(INPUT_STAGE, client) for client in range(shape[0])]

    def test_takes_any_ids(self):
        topology = Topology((2**63 + 5, 17, 0, np.int64(900), 4), 2, 0)
        Network(topology, lost={17: "input", 900: "unmask"}).assert_sums(absent=[17])

    @pytest.mark.parametrize("stages", list(product(STAGES, repeat=2)), ids="+".join)
    def test_is_exact_for_any_two_dropouts_at_any_stages(self, stages):
        for clients in combinations(range(6), 2):
            lost = dict(zip(clients, stages, strict=True))
            absent = [client for client in lost if lost[client] != "unmask"]
            Network(topology_of(6, 2, 1), lost=lost).assert_sums(absent)

    @pytest.mark.parametrize("shape", [(2, 1, 0), (6, 5, 0), (7, 3, 3), (24, 6, 3)])
    def test_is_exact_when_the_most_allowed_drop_out_side_by_side(self, shape):
        for shift in range(len(STAGES)):
            lost = {client: STAGES[(client + shift) % len(STAGES)] for client in range(shape[1])}
            absent = [client for client in lost if lost[client] != "unmask"]
            Network(topology_of(*shape), lost=lost).assert_sums(absent)

    @pytest.mark.parametrize("stage", STAGES)
    @pytest.mark.parametrize(
        "damage",
        [
            lambda reply: {},
            lambda reply: {name: value[:-1] for name, value in reply.items()},
            lambda reply: {name: "x" * len(value) for name, value in reply.items()},
        ],
        ids=["empty", "short", "text"],
    )
    def test_counts_a_malformed_reply_as_a_dropout(self, stage, damage):
        network = Network(topology_of(6, 1, 1), alter={(stage, 2): damage})
        network.assert_sums(absent=[] if stage == "unmask" else [2])

    @pytest.mark.parametrize("start", [0, KEY_BYTES])
    def test_counts_a_weak_public_key_as_a_dropout(self, start):
        def weaken(reply):
            keys = reply["keys"]
            return {**reply, "keys": keys[:start] + bytes(KEY_BYTES) + keys[start + KEY_BYTES :]}

        Network(topology_of(6, 1, 1), alter={("keys", 2): weaken}).assert_sums(absent=[2])

    @pytest.mark.parametrize(("stage", "field"), [("shares", "boxes"), ("unmask", "seed")])
    def test_survives_damaged_ciphertexts_or_a_damaged_seed(self, stage, field):
        Network(topology_of(6, 1, 1), alter={(stage, 2): flip(field)}).assert_sums()

    @pytest.mark.parametrize("stage", ["input", "unmask"])
    def test_fails_rather_than_use_a_damaged_share(self, stage):
        alter = {("unmask", 1): flip("shares")}
        with pytest.raises(ProtocolError, match="client 2 was damaged"):
            Network(topology_of(6, 1, 1), lost={2: stage}, alter=alter).run()

    def test_ignores_repeated_and_unasked_replies(self):
        class Repeating(Network):
            def exchange(self, stage, requests):
                for client, reply in super().exchange(stage, requests):
                    yield from [(client, reply), (client, reply), (99, reply)]

        Repeating(topology_of(5, 1, 0)).assert_sums()

    @pytest.mark.parametrize("mode", [modes.GCM, crypto._counter_mode])
    @pytest.mark.parametrize("size", [1, 4095, 70_001])
    def test_masks_are_aes_counter_streams_of_any_length(self, monkeypatch, mode, size):
        monkeypatch.setattr(crypto, "_fastest_mode", lambda: mode)
        key, vector = bytes(range(32)), np.zeros(size, np.uint64)
        apply_masks(vector, Masks((key,), ()))
        counter = modes.CTR(key[16:28] + (2).to_bytes(4, "big"))
        stream = Cipher(algorithms.AES(key[:16]), counter).encryptor()
        assert vector.tobytes() == stream.update(bytes(vector.nbytes))


class TestTooFewSurvivors:
    @pytest.mark.parametrize("stages", list(product(STAGES[:3], repeat=2)), ids="+".join)
    def test_stops_before_any_unmasking(self, stages):
        network = Network(topology_of(8, 1, 1), lost=dict(zip((0, 4), stages, strict=True)))
        with pytest.raises(TooFewSurvivorsError, match=r"released nothing: 6 of 8 .* needs 7"):
            network.run()
        assert all(stage != "unmask" for stage, _ in network.requests)
        assert bool(network.spent) == (INPUT_STAGE in stages)

    def test_fails_when_the_last_stage_leaves_too_few_shares(self):
        network = Network(topology_of(8, 1, 1), lost=dict.fromkeys(range(4), "unmask"))
        with pytest.raises(TooFewSurvivorsError, match="of the 2 shares needed"):
            network.run()

    def test_names_a_malformed_reply(self):
        network = Network(topology_of(3, 0, 0))
        with pytest.raises(TooFewSurvivorsError, match="'masked' is missing or is not 48 bytes"):
            secure_sum(network.topology, ROUND, 6, network.exchange)


def looks_uniform(words):
    """Chi-squared on each byte of the words. Wrongly false 8 times in a billion."""
    columns = words.view(np.uint8).reshape(-1, 8).T
    return all(stats.chisquare(np.bincount(c, minlength=256)).pvalue > 1e-9 for c in columns)


class TestServersView:
    """Client 5 has the neighbours 3, 4, 6 and 7. The input of client 4 arrives too late."""

    @pytest.fixture
    def network(self):
        network = Network(topology_of(12, 1, 2), size=20_000, lost={4: "input"})
        network.inputs = {c: np.full(network.size, c, np.uint64) for c in range(12)}
        network.assert_sums(absent=[4])
        return network

    @staticmethod
    def strip(network, client, colluders):
        """The reply of `client` less every mask known from the messages and the colluders."""
        topology, keys = network.topology, RoundKeys.of(network.topology, ROUND)
        secrets = {4: crypto.combine_shares(topology, 4, network.revealed_shares(4))}
        for colluder in colluders:
            state = ClientState.from_bytes(network.states_before["shares", colluder])
            secrets[colluder] = state.own[MASKING]
        add, subtract = [], []
        if reply := network.replies.get(("unmask", client)):
            subtract.append(keys.self_mask_key(client, reply["seed"]))
        for peer in topology.adjacent(client):
            known, other = (client, peer) if client in secrets else (peer, client)
            if known in secrets:
                private = keys.private_key(MASKING, known, secrets[known])
                public = network.replies["keys", other]["keys"][KEY_BYTES:]
                key = keys.pair_key(MASKING, known, private, other, public)
                (subtract if client < peer else add).append(key)
        view = network.masked(client)
        apply_masks(view, Masks(add, subtract))
        return view

    def test_each_reply_is_uniform(self, network):
        assert all(looks_uniform(network.masked(client)) for client in range(12))

    def test_a_survivor_stays_uniform_once_every_known_mask_is_stripped(self, network):
        assert looks_uniform(self.strip(network, 5, colluders=[3, 6]))

    def test_one_colluder_too_many_exposes_a_survivor(self, network):
        view = self.strip(network, 5, colluders=[3, 6, 7])
        np.testing.assert_array_equal(view, network.inputs[5])
        assert not looks_uniform(view)

    def test_a_late_input_stays_behind_its_self_mask(self, network):
        view = self.strip(network, 4, colluders=[])
        assert looks_uniform(view)
        seed = ClientState.from_bytes(network.states[4]).own["seed"]
        apply_masks(view, Masks((), [RoundKeys.of(network.topology, ROUND).self_mask_key(4, seed)]))
        np.testing.assert_array_equal(view, network.inputs[4])

    def test_only_one_kind_of_share_is_revealed_for_each_client(self, network):
        for owner in range(12):
            revealed = network.revealed_shares(owner)
            assert set(revealed) == set(network.topology.adjacent(owner)) - {4}
            for holder, share in revealed.items():
                held = ClientState.from_bytes(network.states_before["unmask", holder]).peers
                masking_share, seed_share = held[owner]
                wanted, other = (masking_share, seed_share)[:: 1 if owner == 4 else -1]
                assert share == wanted
                assert other not in b"".join(network.replies["unmask", holder].values())

    def test_shares_are_relayed_encrypted(self, network):
        held = ClientState.from_bytes(network.states_before["unmask", 5]).peers
        relayed = network.requests[INPUT_STAGE, 5]["boxes"]
        assert len(held) == 4
        assert not any(share in relayed for shares in held.values() for share in shares)

    def test_the_colluders_shares_do_not_give_a_secret(self, network):
        shares, seed = network.revealed_shares(5), network.replies["unmask", 5]["seed"]
        assert crypto.combine_shares(network.topology, 5, shares) == seed
        for pair in combinations(shares, 2):
            assert crypto.combine_shares(network.topology, 5, {c: shares[c] for c in pair}) != seed

    def test_a_repeated_round_has_new_masks(self, network):
        first = network.masked(5)
        network.assert_sums(absent=[4])
        assert looks_uniform(network.masked(5) - first)


class TestClientRefuses:
    """Requests to client 0, replayed with changes from a round that client 4 never joined."""

    @pytest.fixture
    def network(self):
        network = Network(topology_of(9, 2, 1), lost={4: "keys"})
        network.run()
        network.spent.clear()
        return network

    @staticmethod
    def refused(network, message, stage, fields=None, **changes):
        request = network.requests[stage, 0] | (fields or {})
        arguments = {"client": 0, "state": network.states_before[stage, 0]} | changes
        with pytest.raises(ProtocolError, match=message):
            network.ask(stage, request=request, **arguments)
        assert not network.spent

    @staticmethod
    def without(*gone):
        return {"alive": IndexSet.of(set(range(9)) - set(gone)).to_bytes(9)}

    @pytest.mark.parametrize(
        ("stage", "due"), [(a, b) for a, b in product(STAGES[1:], repeat=2) if a != b]
    )
    def test_a_stage_skipped_or_repeated(self, network, stage, due):
        self.refused(network, f"next is '{due}'", stage, state=network.states_before[due, 0])

    def test_an_unknown_stage(self, network):
        with pytest.raises(ProtocolError, match="next is 'unmask'"):
            network.ask("other", 0, self.without(4), network.states_before["unmask", 0])

    @pytest.mark.parametrize("stage", STAGES[1:])
    def test_a_second_survivor_set_or_any_request_after_the_round(self, network, stage):
        self.refused(
            network, "no round is open", stage, self.without(4, 1), state=network.states[0]
        )

    @pytest.mark.parametrize("stage", STAGES[1:])
    def test_too_few_survivors(self, network, stage):
        self.refused(network, "Only 6 clients remain", stage, self.without(4, 1, 2))

    @pytest.mark.parametrize("stage", STAGES[2:])
    def test_a_dropout_that_returns(self, network, stage):
        self.refused(network, "had dropped out", stage, self.without())

    def test_survivors_padded_with_unknown_clients(self, network):
        self.refused(network, "never joined", "shares", {"alive": b"\x01\xfe"})

    @pytest.mark.parametrize("stage", STAGES[1:])
    def test_to_answer_as_a_dropout(self, network, stage):
        self.refused(network, "counted as a dropout", stage, self.without(4, 0))

    @pytest.mark.parametrize(("stage", "field"), [("shares", "keys"), ("input", "boxes")])
    def test_neighbours_left_out_without_being_counted(self, network, stage, field):
        self.refused(network, f"'{field}' is missing", stage, {field: b""})

    def test_a_weak_public_key(self, network):
        self.refused(network, "public key", "shares", {"keys": bytes(4 * 2 * KEY_BYTES)})

    @pytest.mark.parametrize("stage", STAGES)
    def test_another_round_or_topology(self, network, stage):
        self.refused(network, "topology", stage, round_id="round 2")
        self.refused(network, "topology", stage, topology=replace(network.topology, dropouts=3))

    def test_another_client(self, network):
        self.refused(network, "another id, topology or client", INPUT_STAGE, client=1)
        self.refused(network, "not in this round", "keys", client=9)

    def test_an_update_that_is_not_encoded(self):
        network = Network(topology_of(2, 0, 0))
        network.inputs[1] = np.zeros(5)
        with pytest.raises(TypeError, match="uint64"):
            network.run()

    def test_the_old_round_after_a_new_start(self, network):
        old = network.states_before["unmask", 0]
        reply, state = network.ask("keys", 0, network.requests["keys", 0], old)
        assert all(reply[name] != value for name, value in network.replies["keys", 0].items())
        self.refused(network, "next is 'shares'", "unmask", state=state)
