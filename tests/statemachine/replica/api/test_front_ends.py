"""What a front end learns from its manager, and when."""

from msgspec.structs import replace

from statemachine.protocol.requests.front_ends import STATE_INTERVAL, ManagerState, NextManagerState


def test_only_a_front_end_that_has_the_latest_trust_document_waits(cluster):
    caller = cluster.caller(cluster.leader())

    def seconds_to_answer(known):
        began = cluster.clients.time()
        cluster.complete(caller.request(NextManagerState(known)))
        return cluster.clients.time() - began

    cluster.world.run(2)
    state = cluster.complete(caller.request(NextManagerState(ManagerState("", "", None, 0, 0, 0))))

    assert seconds_to_answer(state) >= STATE_INTERVAL
    assert seconds_to_answer(replace(state, trust_serial=state.trust_serial + 1)) < STATE_INTERVAL / 10
