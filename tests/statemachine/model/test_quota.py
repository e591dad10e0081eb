import pytest

from statemachine import TooLarge
from statemachine.kernel import blobs
from statemachine.model.cluster import heartbeats, nodes, roles
from statemachine.model.cluster.nodes import NodeState
from statemachine.model.jobs import commands as job_commands, records as jobs
from statemachine.model.jobs.records import JobState
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import TaskState
from statemachine.model.kv import store as kv
from tests.errors import raises_code


def test_the_state_may_fill_its_quota_exactly(world):
    for _ in range(2):  # A key's second write adds its version and its create revision.
        world.call(kv.put, "key", b"x")
    world.state.quota = world.state.size + 1

    world.call(kv.put, "key", b"xx")
    with pytest.raises(TooLarge, match=f"quota of {world.state.quota} bytes"):
        world.call(kv.put, "key", b"xxx")


@pytest.mark.parametrize(
    "call", [(kv.put, "key", b""), (blobs.write, b"data"), (job_commands.submit, JobSpec("job", ("true",)))]
)
def test_users_growth_is_refused_and_changes_nothing(world, call):
    world.state.quota = 0
    before = world.state.digest

    with pytest.raises(TooLarge, match="quota"):
        world.call(*call)

    assert world.state.digest == before


def test_shrinking_and_deleting_go_on(world):
    world.call(kv.put, "key", b"a long value")
    world.state.quota = 0

    world.call(kv.put, "key", b"short")

    assert world.call(kv.delete, "key")


def test_renewals_and_membership_go_on(world):
    world.state.quota = 0

    world.join("b")
    world.join("c")
    world.pass_time(10_000)  # So that a renewed deadline takes more bytes.
    world.silence("b")
    world.call(roles.begin_removal, "b")
    world.call(roles.finish_removal, "b")
    world.call(heartbeats.stop, "c")

    assert [node.state for node in world.view.values(nodes.nodes)] == [NodeState.READY, NodeState.STOPPED]


def test_slots_that_have_begun_run_to_their_end_or_can_be_stopped(world):
    world.submit("job", slots=2, retries=1)
    world.submit("other")
    world.state.quota = 0

    world.call(job_commands.stop, "other")
    world.settle()
    world.end_running(TaskState.FAILED)
    while world.running():
        world.end_running()

    assert (world.job("job").state, world.job("other").state) == (JobState.SUCCEEDED, JobState.STOPPED)


def test_a_job_begins_no_slot_while_the_state_is_full_and_says_so(world):
    world.call(kv.put, "ballast", bytes(10_000))
    world.start(slots=1000, concurrency=1)
    world.state.quota = world.state.size + 2000

    while world.end_running():
        pass

    assert world.state.size < world.state.quota + 500
    assert "quota" in world.info().reason and "quota_reached" in world.why()
    world.call(kv.delete, "ballast")
    world.call(heartbeats.renew, ("a",))
    world.settle()
    assert world.running()


def test_an_ended_task_keeps_no_item_and_a_removed_job_leaves_nothing(world):
    world.start(slots=300, items=world.upload(["x" * 1000] * 300), concurrency=20)
    with raises_code("job_not_ended"):
        world.call(job_commands.remove, "job")
    while world.end_running():
        pass
    assert {task.item for task in world.tasks()} == {None}

    world.call(job_commands.remove, "job")
    world.settle()

    assert world.tasks() == list(world.view.items(jobs.jobs)) == list(world.view.items(jobs.specs)) == []
    assert [use.references for use in world.view.values(blobs.usage)] == [0]
