"""A manager whose files are damaged or gone, and an operator who does what the message says."""

import os
import secrets
import shutil

import pytest

from tests.system.faults.checks import assert_agreement, get, put

pytestmark = pytest.mark.thorough


@pytest.fixture
def value():
    return secrets.token_hex(16).encode()


@pytest.fixture
def victim(trio, value):
    """A follower with `value` in its log, which will come back at the address that it has now."""
    node = trio.followers()[0]
    node.listen = node.address
    put(node, "precious", value)
    assert get(node, "precious") == value
    return node


def tear_the_logs_end(node, value):
    node.kill()
    log = node.data_dir / "raft/log"
    os.truncate(log, log.read_bytes().index(value))
    return log


def flip_a_byte_in_the_log(node, value):
    node.stop()
    log = node.data_dir / "raft/log"
    log.write_bytes(log.read_bytes().replace(value, _flipped(value)))
    return log


def flip_a_byte_in_the_snapshot(node, _value):
    node.stop()
    (snapshot,) = node.data_dir.glob("raft/snapshot-*")
    snapshot.write_bytes(_flipped(snapshot.read_bytes()))
    return snapshot


def _flipped(data):
    changed = bytearray(data)
    changed[len(data) // 2] ^= 1
    return bytes(changed)


@pytest.mark.parametrize("damage", [tear_the_logs_end, flip_a_byte_in_the_log, flip_a_byte_in_the_snapshot])
def test_start_names_a_damaged_file_and_its_advice_works(trio, victim, value, damage):
    file = damage(victim, value)

    refusal = victim.run("start", code=1).stderr

    assert f"{file} is damaged" in refusal
    assert all(step in refusal for step in ("raftctl node rm", "delete this data directory", "raftctl join"))

    leader = trio.leader()
    leader.run("node", "rm", victim.name)
    shutil.rmtree(victim.data_dir)
    victim.join(leader)

    assert get(victim, "precious") == value
    assert_agreement(*trio.nodes)


def test_a_wiped_manager_is_never_taken_for_the_old_voter(trio, victim, value):
    leader, old_id = trio.leader(), victim.id
    victim.kill()
    shutil.rmtree(victim.data_dir)

    assert "raftctl node rm" in victim.run("start", code=1).stderr
    with leader.connect() as client:
        invite = client.nodes.invite()
        refusal = victim.run("join", invite.peer, "--code", invite.code, "--listen", victim.address, code=1).stderr
        assert f"raftctl node rm {victim.name}" in refusal
        assert {node.id for node in client.nodes.list()} == {node.id for node in trio.nodes}

    leader.run("node", "rm", victim.name)
    victim.join(leader)

    assert victim.id != old_id
    assert get(victim, "precious") == value
    assert_agreement(*trio.nodes)
