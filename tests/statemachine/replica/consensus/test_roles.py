"""Promoting and demoting in place, and what a runner may and may not do."""

import contextlib
from functools import partial

import pytest

import statemachine as sm
from statemachine.kernel.batch import Call, Proposal
from statemachine.kernel.errors import Demoted, Removed
from statemachine.model.cluster import heartbeats, nodes, roles
from statemachine.model.cluster.record import authority
from statemachine.model.jobs import commands as job_commands, reconciler, tasks
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.kv import store as kv
from statemachine.protocol import handshake
from statemachine.protocol.handshake import Hello
from statemachine.protocol.requests import cluster as requests, store as store_requests
from statemachine.protocol.requests.runner_commands import runner_command
from statemachine.protocol.rpc import refuse_requests
from statemachine.runtime.concurrency import running
from statemachine.testing.simulator.network import NetworkPort
from tests.errors import raises_code
from tests.statemachine.simulated import await_calm, followers, leaders_view, record, runners, spread, stop
from transports.channel import Channel
from transports.link import Identity


def operator(cluster, sparing):
    """A client of a manager other than the one that is acted on."""
    return cluster.client(next(node for node in cluster.managers() if node.is_up and node is not sparing))


def demote(cluster, node):
    return cluster.complete(operator(cluster, node).nodes.demote(node.name))


def promote(cluster, node):
    return cluster.complete(operator(cluster, node).nodes.promote(node.name))


def voters(cluster):
    return set(cluster.leader().member.engine.voters)


def test_a_promoted_runner_votes_has_the_state_and_takes_its_share_of_runners(attended):
    cluster = attended(2, 4)
    cluster.complete(cluster.client().kv.put("k", "v"))
    node = runners(cluster)[0]

    assert promote(cluster, node).voting

    await_calm(cluster)
    assert kv.get(node.member.store.view, "k").value == b"v"
    assert spread(cluster) == [1, 1, 1]


@pytest.mark.parametrize("leading", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_a_manager_can_be_demoted_and_promoted_again_and_again_each_time_as_a_new_voter(attended, seed, leading):
    cluster = attended(3, 1, seed)
    node = cluster.nodes["n2"]

    for tenure in (1, 2):
        cluster.complete(cluster.client(node).transfer_leadership("n2" if leading else "n1"))
        assert demote(cluster, node).role == nodes.RUNNER
        await_calm(cluster)
        assert (voters(cluster), spread(cluster), node.disk.entries) == ({"n1", "n3"}, [1, 1], {})

        promote(cluster, node)
        await_calm(cluster)
        assert voters(cluster) == {"n1", f"n2.{tenure}", "n3"}

    assert cluster.complete(cluster.client().check()).consistent


def test_a_manager_that_is_demoted_while_it_is_down_comes_back_as_a_runner(attended):
    cluster = attended()
    node = followers(cluster)[0]
    node.crash()
    demote(cluster, node)
    term = cluster.leader().member.engine.term

    node.start()
    await_calm(cluster)

    assert (node.role, spread(cluster), cluster.leader().member.engine.term) == (nodes.RUNNER, [1, 0], term)


def test_a_manager_that_slept_through_a_demotion_and_a_promotion_drops_its_old_log(attended):
    cluster = attended()
    node = followers(cluster)[0]
    old_disk = node.disk
    node.crash()
    demote(cluster, node)
    cluster.complete(cluster.caller(cluster.leader()).call(roles.promote, node.name))

    node.start()

    cluster.await_(lambda: f"{node.name}.1" in voters(cluster))
    assert node.disk is not old_disk
    assert node.name not in voters(cluster)


def test_an_assignment_from_before_its_demotion_does_not_promote_a_runner():
    def node_assignment(tenure):
        return requests.NodeAssignment(nodes.MANAGER, tenure, "ready", None, {}, "first")

    assert [node_assignment(tenure).promotes(1) for tenure in (0, 1)] == [False, True]


def test_a_demotion_that_would_leave_no_live_quorum_is_refused(attended):
    cluster = attended()
    dead, alive = followers(cluster)
    dead.crash()

    with raises_code("quorum_would_be_lost", "only 1"):
        demote(cluster, alive)

    assert not record(cluster, alive).gives_up_vote


@pytest.fixture
def mixed_cluster(attended):
    """One manager, `n1`, and the runners `n2` and `n3`. `n2` has stopped, so that the test can speak for it."""
    cluster = attended(1, 2)
    stop(cluster, cluster.nodes["n2"])
    return cluster


N2 = Identity("n2", nodes.RUNNER, "n2")


@contextlib.asynccontextmanager
async def speaking(cluster, identity, hello):
    link = await cluster.dial(NetworkPort("elsewhere", cluster.clients, identity), cluster.leader().config.address)
    await handshake.greet(link, hello)
    channel = Channel(link)
    async with running(channel.run(refuse_requests)):
        yield partial(requests.ask, channel)


def ask(cluster, request, identity=N2, **hello):
    async def converse():
        async with speaking(cluster, identity, Hello(**hello)) as ask_gateway:
            return await ask_gateway(request)

    return cluster.complete(converse())


def submit(command, *args):
    return store_requests.Submit(Proposal([Call(command.name, command.pack(*args))]))


def test_a_runner_may_read_and_follow_its_own_tasks(mixed_cluster):
    mixed_cluster.complete(mixed_cluster.client().kv.put("k", "v"))

    assert (
        kv.get.unpack_result(ask(mixed_cluster, store_requests.Read(kv.get.name, kv.get.pack("k")), runner="n2")).value
        == b"v"
    )
    assert isinstance(
        ask(mixed_cluster, store_requests.Watch(tasks.tasks.name, tasks.live_by_node.name, "n2"), runner="n2"), int
    )


def test_a_runner_may_do_nothing_more(mixed_cluster):
    for request in [
        submit(kv.put, "k", b"v"),
        submit(roles.promote, "n3"),
        submit(heartbeats.stop, "n3"),
        submit(reconciler.report, "n3", ()),
        store_requests.Watch(tasks.tasks.name, tasks.live_by_node.name, "n3"),
        store_requests.Watch(authority.name, None, ""),
        store_requests.Backup(),
        requests.RemoveNode("n3"),
        requests.DemoteNode("n1"),
        requests.Certify("eve", b"key"),
    ]:
        with pytest.raises(sm.Denied, match="may only read"):
            ask(mixed_cluster, request, runner="n2")


def test_a_runner_cannot_speak_raft(mixed_cluster):
    with raises_code("not_a_manager"):
        ask(mixed_cluster, store_requests.Barrier(), incarnation="first")


@pytest.mark.parametrize(
    "identity", [N2, None, Identity("n3", "user", "n3"), Identity("n3", nodes.RUNNER, "another key")], ids=str
)
def test_only_a_runner_itself_may_speak_for_it(mixed_cluster, identity):
    link = mixed_cluster.nodes["n3"].gateway_link.gateway.link

    with pytest.raises(sm.Denied):
        ask(mixed_cluster, requests.Deregister(), identity, runner="n3")

    assert (record(mixed_cluster, mixed_cluster.nodes["n3"]).state, link.closed.done()) == ("ready", False)


def test_a_runner_cannot_report_on_another_nodes_task(mixed_cluster):
    caller, view = mixed_cluster.caller(), leaders_view(mixed_cluster)
    mixed_cluster.complete(caller.call(job_commands.submit, JobSpec("job", ("true",), constraints=(("node", "n3"),))))
    mixed_cluster.await_(lambda: any(task.started_at for task in view.values(tasks.tasks)))
    (task,) = view.values(tasks.tasks)

    with pytest.raises(sm.Denied, match="only on its own tasks"):
        ask(
            mixed_cluster,
            runner_command(reconciler.report, (tasks.Report(task.id, tasks.TaskState.FAILED),)),
            runner="n2",
        )

    assert view.get(tasks.tasks, task.id) == task


def test_a_removed_runner_is_refused_on_the_link_that_it_has_and_on_any_other(mixed_cluster):
    async def be_removed_while_linked():
        async with speaking(mixed_cluster, N2, Hello(runner="n2")) as ask_gateway:
            await mixed_cluster.client().nodes.remove("n2")
            await ask_gateway(store_requests.Barrier())

    with pytest.raises(Removed):
        mixed_cluster.complete(be_removed_while_linked())
    with pytest.raises(Removed):
        ask(mixed_cluster, store_requests.Barrier(), runner="n2")


def test_a_removed_runner_is_told_and_stops_whether_it_was_up_or_not(mixed_cluster):
    for runner in runners(mixed_cluster):
        mixed_cluster.complete(mixed_cluster.client().nodes.remove(runner.name))

    mixed_cluster.nodes["n2"].start()

    assert mixed_cluster.world.run(
        5, lambda: all(isinstance(runner.halted, Removed) for runner in runners(mixed_cluster))
    )


@pytest.mark.parametrize("promoted_again", [False, True])
def test_a_demoted_managers_old_certificate_is_good_for_nothing(attended, promoted_again):
    cluster = attended()
    node = followers(cluster)[0]
    old = node.port.identity
    demote(cluster, node)
    if promoted_again:
        promote(cluster, node)

    with pytest.raises(Demoted):
        ask(cluster, store_requests.Barrier(), old, incarnation="first")
    with pytest.raises(sm.Denied, match="no manager with this certificate"):
        ask(cluster, submit(kv.put, "k", b"v"), old)


def test_a_manager_that_was_demoted_while_down_hears_of_it_although_all_that_it_knew_have_gone(attended):
    cluster = attended(3)
    absent, *known = cluster.managers()
    stop(cluster, absent)
    cluster.complete(cluster.client(known[0]).nodes.demote(absent.name))
    heir = cluster.complete(cluster.join(known[0]))
    await_calm(cluster)
    for manager in known:
        cluster.complete(cluster.client(heir).nodes.remove(manager.name))
    cluster.await_(lambda: not any(manager.is_up for manager in known))

    absent.start()

    cluster.await_(lambda: absent.role == nodes.RUNNER, 60)
    cluster.await_(lambda: record(cluster, absent).state is nodes.NodeState.READY, 90)
