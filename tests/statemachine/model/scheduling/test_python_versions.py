"""Placing a job that needs one version of Python."""

from statemachine.model.cluster import heartbeats, nodes
from statemachine.model.jobs.spec import PythonSpec
from statemachine.model.scheduling import python_versions
from tests.statemachine.model.world import World


def test_only_a_node_that_has_reported_the_version_gets_tasks():
    world = World()
    world.register("a")
    for node in ("other", "same"):
        world.join(node, nodes.RUNNER)
    world.call(heartbeats.report_driver_statuses, "other", (python_versions.status("3.11"),))

    world.start(python=PythonSpec("3.12"), slots=4)
    assert not any(task.node for task in world.tasks()) and "no_suitable_node" not in world.why()
    world.call(heartbeats.report_driver_statuses, "same", (python_versions.status("3.12"),))
    world.settle()

    assert {task.node for task in world.tasks()} == {"same"}
