"""Scaling a service, restarting one of its tasks, and the services that a job uses."""

import pytest

from statemachine.kernel.errors import Conflict, Invalid, NotFound
from statemachine.model.jobs import commands as job_commands
from statemachine.model.services import commands, discovery
from tests.statemachine.model.service_world import ServiceWorld, service
from tests.statemachine.model.world import spec


@pytest.fixture
def world():
    made = ServiceWorld()
    made.deploy(service(publish=8080))
    return made


def by_slot(world):
    return {task.slot: task.id for task in world.serving()}


def test_scaling_keeps_the_tasks_of_the_slots_that_remain(world):
    before = by_slot(world)

    world.do(commands.scale, "web", 5)
    world.converge()
    assert len(by_slot(world)) == 5
    world.do(commands.scale, "web", 2)
    world.converge()

    assert by_slot(world) == {0: before[0], 1: before[1]}


def test_a_restart_replaces_one_task_and_never_leaves_its_slot_unserved(world):
    before = by_slot(world)

    def every_slot_is_served():
        assert len(by_slot(world)) == 3

    world.do(commands.restart_task, before[1])
    world.do(commands.restart_task, before[1])
    world.converge(every_slot_is_served)

    assert [slot for slot, task in by_slot(world).items() if task != before[slot]] == [1]
    with pytest.raises(Conflict, match="not running"):
        world.do(commands.restart_task, before[1])


def test_only_a_running_replicated_service_is_scaled(world):
    world.ask_for(spec("batch"), service(name="everywhere", replicas=1, mode="global"))
    with pytest.raises(Invalid, match="replicas"):
        world.do(commands.scale, "web", -1)
    world.do(job_commands.stop, "web")

    for name, cause in (("batch", "batch job"), ("everywhere", "global"), ("web", "stopped")):
        with pytest.raises(Conflict, match=cause):
            world.do(commands.scale, name, 2)


def test_a_job_uses_only_services_that_publish_a_port(world):
    world.ask_for(spec("user", uses=("my-db", "web")), service(name="my-db", publish=5432), service(name="private"))
    world.do(job_commands.stop, "web")

    found = discovery.service_ports(world.view, ("my-db", "web"))
    assert found == {"RAFTCTL_SERVICE_MY_DB_HTTP": 5432, "RAFTCTL_SERVICE_WEB_HTTP": 8080}
    with pytest.raises(NotFound, match="missing"):
        world.ask_for(spec("other", uses=("missing",)))
    with pytest.raises(Invalid, match="private"):
        world.ask_for(spec("other", uses=("private",)))
    with pytest.raises(Invalid, match="RAFTCTL_SERVICE_MY_DB_HTTP"):
        world.ask_for(spec("other", uses=("my-db", "my.db")), service(name="my.db", publish=5433))
