from statemachine.model.cluster import nodes
from statemachine.model.jobs import views as job_views
from statemachine.model.jobs.tasks import TaskState
from statemachine.model.resources import Resources


def test_why_counts_the_nodes_by_what_rules_them_out(world):
    world.join("b")
    world.join("c", memory=2**33)
    world.call(nodes.cordon, "c", True)

    world.start(needs=Resources(100, 2**32))

    assert world.why() == ["no node can take a task: 2 nodes lack 4 GiB; 1 is cordoned"]
    assert job_views.why(world.view, "job").warning is None


def test_why_tells_a_full_node_from_one_that_is_too_small(world):
    world.start("hog", needs=Resources(1500))

    world.start(needs=Resources(1000))

    assert world.why() == ["no node can take a task: 1 node lacks 1 core that other tasks have taken"]


def test_a_job_that_no_node_could_ever_fit_is_accepted_with_a_warning(world):
    world.start(constraints=(("gpu", "yes"),))

    warning = job_views.why(world.view, "job").warning

    assert warning == "no node could ever take a task: 1 node lacks the label gpu=yes"


def test_why_names_the_concurrency_that_holds_slots_back(world):
    world.start(slots=5)

    assert world.why() == ["3 slots must wait for its concurrency of 2, which is the cores of the ready nodes"]


def test_why_says_when_a_slot_is_retried_and_how_it_failed_in_the_end(world):
    world.start(retries=2)
    world.end_running(TaskState.FAILED)

    world.report(world.running()[0], TaskState.FAILED, reason="exit code 3")
    assert world.why() == ["slot 0 is retried in 1s, after: exit code 3"]

    world.wait_out_back_offs()
    world.report(world.running()[0], TaskState.FAILED, reason="exit code 4")
    assert world.why() == ["1 of 1 slots failed", "slot 0 failed, at attempt 3: exit code 4"]


def test_why_explains_a_job_with_the_default_concurrency_while_every_node_is_cordoned(world):
    world.call(nodes.cordon, "a", True)

    world.start(slots=3)

    assert world.why() == ["no node can take a task: 1 node is cordoned"]


def test_why_names_the_slots_that_failed_and_not_those_that_were_stopped(world):
    world.start(slots=2, needs=Resources(2000))
    world.stop()

    world.end("job", TaskState.FAILED)

    assert [reason.partition(",")[0] for reason in world.why()[1:]] == ["slot 0 failed"]
