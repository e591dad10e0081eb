from dataclasses import replace

import pytest

from statemachine.model import events
from statemachine.model.cluster import gateways, nodes
from statemachine.testing.simulator.cluster import SimulatedCluster
from tests.statemachine.simulated import followers


def test_a_runner_that_was_sent_to_a_gateway_and_never_arrived_is_still_called_on():
    with SimulatedCluster(with_agents=True) as cluster:
        leader = cluster.form(3).leader()
        runner = cluster.complete(cluster.join(leader, role=nodes.RUNNER))

        def state():
            return leader.member.store.view.get(nodes.nodes, runner.name).state

        cluster.await_(lambda: state() == "ready")
        runner.stop()
        cluster.await_(lambda: not runner.is_up)
        cluster.complete(
            cluster.caller(leader).call(
                gateways.assign, runner.name, followers(cluster)[0].name, gateways.GatewayPreference.STAY
            )
        )

        runner.config = replace(runner.config, managers={})
        runner.start()

        assert cluster.world.run(30, lambda: state() == "ready")


@pytest.mark.parametrize("seed", range(6))
def test_the_runners_of_a_leader_that_stops_are_not_turned_away_by_its_hand_over(seed):
    with SimulatedCluster(seed, with_agents=True) as cluster:
        leader = cluster.form(3).leader()
        runners = [cluster.complete(cluster.join(leader, role=nodes.RUNNER)) for _ in range(6)]
        cluster.world.run(3)

        leader.stop()
        cluster.world.run(1)

        history = [event.message for event in events.page(cluster.leader().member.store.view, 0)]
        assert [message for message in history if "could not reach" in message] == []
        assert all(runner.gateway_link.gateway for runner in runners)
