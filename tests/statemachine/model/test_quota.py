import pytest

from statemachine import TooLarge
from statemachine.kernel import blobs
from statemachine.model import kv, nodes, reconciler
from statemachine.model.jobs import JobState
from statemachine.model.nodes import NodeState
from statemachine.model.specs import JobSpec
from statemachine.model.tasks import TaskState


def test_the_state_may_fill_its_quota_exactly(world):
    world.call(kv.put, "key", b"x")
    world.state.quota = world.state.size + 1

    world.call(kv.put, "key", b"xx")
    with pytest.raises(TooLarge, match=f"quota of {world.state.quota} bytes"):
        world.call(kv.put, "key", b"xxx")


@pytest.mark.parametrize(
    "call", [(kv.put, "key", b""), (blobs.write, b"data"), (reconciler.submit, JobSpec("job", ("true",)))]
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
    world.call(nodes.leave, "b")
    world.call(nodes.forget, "b")
    world.call(nodes.stop, "c")

    assert [node.state for node in world.view.values(nodes.nodes)] == [NodeState.READY, NodeState.STOPPED]


def test_jobs_that_have_begun_run_to_their_end_or_can_be_stopped(world):
    world.submit("job", slots=5, retries=1)
    world.submit("other")
    world.state.quota = 0

    world.call(reconciler.stop, "other")
    world.settle()
    world.end_running(TaskState.FAILED)
    while world.running():
        world.end_running()

    assert (world.job("job").state, world.job("other").state) == (JobState.SUCCEEDED, JobState.STOPPED)
