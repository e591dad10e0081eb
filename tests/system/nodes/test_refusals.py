"""What a manager refuses, whatever certificate is shown to it."""

import asyncio
import contextlib

import pytest

import statemachine as sm
from statemachine.kernel.errors import Removed
from statemachine.model.cluster.gateways import GatewayPreference
from statemachine.model.jobs import reconciler
from statemachine.model.jobs.tasks import Report, TaskState
from statemachine.node.directory import DataDirectory
from statemachine.protocol import handshake
from statemachine.protocol.handshake import Hello
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.requests.runner_commands import runner_command
from statemachine.protocol.rpc import refuse_requests
from statemachine.runtime.concurrency import running
from tests.errors import raises_code
from tests.system.harness import eventually
from tests.system.nodes.helpers import undisturbed_tasks
from tests.system.nodes.issuer import Certifier, credential_of
from transports import certificates, tls
from transports.address import Address
from transports.channel import Channel


def say(manager, credential, hello, request=None):
    """Connect to the manager with this certificate and key, send `hello`, and then `request` if there is one."""

    async def talk():
        link = await tls.dial(Address.parse(manager.address), tls.client_context(None, credential))
        with contextlib.closing(link):
            welcome = await handshake.greet(link, hello)
            channel = Channel(link)
            async with running(channel.run(refuse_requests)):
                return await requests.ask(channel, request) if request else welcome

    return asyncio.run(talk())


def raft_hello(manager):
    return Hello(incarnation=DataDirectory(manager.data_dir).node().incarnation)


def test_a_strangers_certificate_is_hung_up_on_even_with_a_members_name_and_key(manager, runner):
    own = credential_of(runner)
    assert say(manager, own, Hello(), requests.ListNodes())

    for role, hello in [("runner", Hello()), ("runner", Hello(runner=runner.id)), ("manager", raft_hello(manager))]:
        with pytest.raises(OSError):
            say(manager, (Certifier.of_another_cluster().like(runner, role=role), own[1]), hello)


def test_a_peer_with_no_certificate_may_only_join(manager, runner):
    with raises_code("credentials_required"):
        say(manager, None, Hello(), requests.ListNodes())
    with raises_code("not_a_manager"):
        say(manager, None, raft_hello(manager))
    with raises_code("wrong_certificate"):
        say(manager, None, Hello(runner=runner.id))


def test_the_clusters_own_signature_is_not_enough_without_the_pinned_key(manager, runner, certifier):
    key = certificates.new_key()

    with raises_code("unknown_certificate", "runner"):
        say(manager, (certifier.like(runner, key=key), key), Hello(runner=runner.id))


@pytest.mark.parametrize("role", ["runner", pytest.param("manager", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_a_removed_nodes_certificate_is_refused(pair, manager, role):
    node = pair.add_runner() if role == "runner" else pair.add()
    credential = credential_of(node)
    assert say(manager, credential, Hello(), requests.ListNodes())

    manager.run("node", "rm", node.name)

    eventually(lambda: not node.is_running)
    with pytest.raises(Removed):
        say(manager, credential, Hello(), requests.ListNodes())
    with pytest.raises(Removed):
        say(manager, credential, Hello(runner=node.id) if role == "runner" else raft_hello(manager))


def test_a_runner_may_not_speak_raft_or_for_another_node(manager, runner):
    with raises_code("not_a_manager"):
        say(manager, credential_of(runner), raft_hello(manager))
    with raises_code("wrong_certificate"):
        say(manager, credential_of(runner), Hello(runner=manager.id))


def test_a_runner_may_not_report_on_another_nodes_task(manager, runner, gate):
    runner.stop()  # Or its daemon would take the link back.

    with undisturbed_tasks(manager, gate, manager), manager.connect() as client:
        (task,) = (task for task in client.jobs.tasks() if task.state in ("assigned", "running"))
        lie = runner_command(reconciler.report, (Report(task.id, TaskState.FAILED, exit_code=1),))

        with pytest.raises(sm.Denied, match="only on its own tasks"):
            say(manager, credential_of(runner), Hello(runner=runner.id, preference=GatewayPreference.STAY), lie)


def test_a_runners_socket_reads_and_does_not_write(manager, runner):
    manager.run("kv", "put", "colour", "blue")

    assert "may only read" in runner.run("kv", "put", "colour", "red", code=1).stderr
    assert runner.run("kv", "get", "colour").stdout == "blue"
    with runner.connect() as client, pytest.raises(sm.Denied):
        client.nodes.promote(runner.name)
