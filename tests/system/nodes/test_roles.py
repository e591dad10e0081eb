"""`node promote`, `demote`, `cordon`, `label` and `inspect`."""

import pytest

import statemachine as sm
from tests.system.faults.checks import assert_agreement, get, put
from tests.system.harness import eventually
from tests.system.nodes.helpers import assert_runs_a_task, records, submit, undisturbed_tasks
from tests.system.nodes.issuer import certificate_of


def await_role(node, role):
    status = eventually(lambda: (found := node.status()) and found.healthy and found.node.role == role and found)
    assert (status.node.pid, status.node.id) == (node.pid, node.id)
    assert certificate_of(node).identity.role == role
    assert (node.data_dir / "raft").exists() == (role == "manager")


@pytest.mark.parametrize("times", [1, pytest.param(2, marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_promotion_and_demotion_keep_the_process_and_its_tasks(pair, manager, gate, times):
    node = pair.add_runner()

    with undisturbed_tasks(manager, gate, node):
        for _ in range(times):
            assert manager.json("node", "promote", node.name)["voting"]
            await_role(node, "manager")
            put(node, "written on", node.name)

            assert manager.json("node", "demote", node.name)["role"] == "runner"
            await_role(node, "runner")
            with pytest.raises(sm.Denied):
                put(node, "written on", "a runner")

    assert "may speak Raft" not in manager.log() + node.log()


@pytest.mark.thorough
def test_a_founder_can_be_demoted_while_it_leads_but_the_last_manager_cannot(cluster, gate):
    founder, heir = cluster.add(), cluster.add_runner()
    put(founder, "colour", "blue")
    assert "only voting manager" in founder.run("node", "demote", founder.name, code=1).stderr
    founder.run("node", "promote", heir.name)

    with undisturbed_tasks(heir, gate, founder, heir):
        heir.run("node", "demote", founder.name)

        await_role(founder, "runner")
        assert get(founder, "colour") == b"blue"
        assert_agreement(heir)
        heir.run("user", "add", "ada", "--role", "reader", "--output", cluster.root / "ada.json")


@pytest.mark.thorough
def test_a_manager_that_is_demoted_while_it_is_down_starts_as_a_runner(cluster):
    first, _, absent = cluster.form(3).nodes
    absent.stop()

    first.run("node", "demote", absent.name)
    absent.start()

    await_role(absent, "runner")
    assert_runs_a_task(first, absent)


def test_a_cordoned_node_keeps_its_tasks_and_is_given_no_more(manager, runner, gate):
    with manager.connect() as client, undisturbed_tasks(manager, gate, runner):
        assert manager.json("node", "cordon", runner.name)["state"] == "cordoned"
        held_back = submit(client, ["true"], constraints={"node": runner.name})
        free = submit(client, ["true"], completions=4)

        assert client.jobs.wait(free).state == "succeeded"
        assert {task.node for task in client.jobs.tasks(free)} == {manager.name}
        assert client.jobs.inspect(held_back).state == "pending"

        assert manager.json("node", "uncordon", runner.name)["state"] == "ready"
        assert client.jobs.wait(held_back).state == "succeeded"


@pytest.mark.thorough
def test_labels_steer_jobs_and_outlast_a_restart(pair, manager):
    node = pair.add_runner("--label", "zone=west", "--label", "rack=1")
    with manager.connect() as client:
        job = submit(client, ["true"], constraints={"zone": "east"})

        assert manager.json("node", "label", node.name, "zone=east", "rack-")["labels"] == {"zone": "east"}

        assert client.jobs.wait(job).state == "succeeded"
        assert [task.node for task in client.jobs.tasks(job)] == [node.name]
    node.restart()
    assert records(manager)[node.name].labels == {"zone": "east"}


def test_inspect_finds_a_node_by_its_name_or_the_start_of_its_id(manager, runner):
    found = manager.json("node", "inspect", runner.id[:6])
    shown = dict(line.split(None, 1) for line in runner.run("node", "inspect", runner.name).stdout.splitlines())

    expected = {"id": runner.id, "address": runner.address, "role": "runner", "state": "ready", "gateway": manager.name}
    assert found.items() >= (expected | {"labels": {"disk": "ssd"}}).items()
    assert {name: shown[name].strip() for name in expected} == expected
    assert "nobody" in manager.run("node", "inspect", "nobody", code=1).stderr
