"""Bad traffic on the leader's port costs it neither the leadership nor a write."""

from random import Random

import pytest

from tests.system.faults.bad_connections import dial, dial_tls, flood, hello, is_welcomed, undisturbed
from transports.frames import MAX_FRAME
from transports.tls import MAX_ANONYMOUS_FRAME

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("connect", [dial, dial_tls])
def test_garbage_is_hung_up_on(trio, connect):
    random = Random(1)
    with undisturbed(trio) as leader:
        for _ in range(20):
            with connect(leader) as connection:
                assert not is_welcomed(connection, random.randbytes(4096))


@pytest.mark.parametrize(
    ("certified", "limit", "compress"),
    [(False, MAX_ANONYMOUS_FRAME, False), (True, MAX_FRAME, False), (True, MAX_FRAME, True)],
    ids=["from a stranger", "from a manager", "once inflated"],
)
def test_a_frame_is_taken_only_within_its_limit(trio, certified, limit, compress):
    holder = trio.followers()[0] if certified else None
    with undisturbed(trio) as leader:
        with dial_tls(leader, certificate_of=holder) as connection:
            assert is_welcomed(connection, hello(limit - 100, compress=compress))
        with dial_tls(leader, certificate_of=holder) as connection:
            assert not is_welcomed(connection, hello(limit, compress=compress))


def test_a_frame_that_trickles_in_is_cut_off(trio):
    with undisturbed(trio) as leader, dial_tls(leader) as connection:
        assert not is_welcomed(connection, hello(200), seconds_per_byte=0.1)


def test_a_flood_of_idle_connections_takes_few_descriptors_and_blocks_no_join(cluster):
    figures = flood(cluster.form(3), connections=1000)

    assert figures["more descriptors"] > 0
