"""A busy client sends its writes straight to the leader, and loses nothing when that fails."""

import itertools

import pytest

from statemachine.client.rpc.leader_link import BUSY_BATCHES
from statemachine.testing.simulator.workloads import kv as workload
from tests.statemachine.client.rpc.test_writer import marks
from tests.statemachine.simulated import followers


class Client:
    """A client that moves between gateways, and begins with a follower."""

    def __init__(self, cluster):
        self._cluster, self._numbers, self.written = cluster, itertools.count(), []
        self.gateway = followers(cluster)[0]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cluster, "managers", lambda: [self.gateway])
            self._caller = cluster.caller()
            self.write()

    def write(self, count=1):
        """Write one after another, and return the seconds that it took."""
        began = self._cluster.clients.time()
        for number in itertools.islice(self._numbers, count):
            self._cluster.complete(self._caller.call(workload.mark, number))
            self.written.append((number, 1))
        return self._cluster.clients.time() - began

    def is_forwarded(self):
        """Whether the next write passes through the gateway."""
        router, forwarded = self.gateway.member.router, []
        with pytest.MonkeyPatch.context() as patch:
            ask = router.ask_leader
            patch.setattr(router, "ask_leader", lambda request: forwarded.append(repr(request)) or ask(request))
            self.write()
        return any(workload.mark.name in request for request in forwarded)

    def get_busy(self):
        self.write(BUSY_BATCHES)
        self._cluster.world.run(0.1)


@pytest.fixture
def client(cluster):
    return Client(cluster)


def test_only_a_busy_client_has_a_link_to_the_leader(cluster, client):
    for _ in range(BUSY_BATCHES + 2):
        assert client.is_forwarded()
        cluster.world.run(0.3)

    client.get_busy()
    assert not client.is_forwarded()

    cluster.world.run(61)
    assert client.is_forwarded()


def test_a_frozen_leader_holds_a_write_up_only_until_the_gateway_gives_that_leader_up(cluster, client):
    client.get_busy()
    frozen, engine = cluster.leader(), client.gateway.member.engine
    direct = client._caller._loop_clients[cluster.clients].writer._leader_link._direct
    frozen.loop.paused = True
    write = cluster.clients.create_task(client._caller.call(workload.mark, 100))

    cluster.await_(lambda: engine.leader != frozen.name)
    cluster.world.run(0.05)

    assert direct.link.closed.done()
    cluster.await_(write.done)
    frozen.loop.resume()
    cluster.world.run(2)
    assert marks(cluster) == [*client.written, (100, 1)]


def test_a_write_whose_answer_from_the_leader_is_lost_takes_effect_once(cluster, client):
    client.get_busy()
    cluster.network.cut([cluster.leader().name], ["client"], one_way=True)

    assert client.write() < 3

    cluster.network.heal()
    assert marks(cluster) == client.written


def test_a_client_that_cannot_reach_the_leader_never_waits_for_it(cluster, client):
    cluster.network.cut([cluster.leader().name], ["client"])

    assert max(client.write() for _ in range(3 * BUSY_BATCHES)) < 0.2
    assert client.is_forwarded()
