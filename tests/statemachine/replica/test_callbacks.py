from dataclasses import replace

from statemachine.model import nodes, ring
from statemachine.testing.cluster import SimulatedCluster
from tests.statemachine.simulated import followers


def test_a_runner_that_was_sent_to_a_gateway_and_never_arrived_is_still_called_on():
    with SimulatedCluster(attending=True) as cluster:
        leader = cluster.form(3).leader()
        runner = cluster.complete(cluster.join(leader, role=nodes.RUNNER))

        def state():
            return leader.member.store.view.get(nodes.nodes, runner.name).state

        cluster.await_(lambda: state() == "ready")
        runner.stop()
        cluster.await_(lambda: not runner.is_up)
        cluster.complete(
            cluster.caller(leader).call(ring.seat, runner.name, followers(cluster)[0].name, ring.Wish.STAY)
        )

        runner.profile = replace(runner.profile, managers={})
        runner.start()

        assert cluster.world.run(30, lambda: state() == "ready")
