"""A task gets the results of one run, and a result that is lost is made again before the task that needs it starts."""

import pytest
from msgspec.structs import replace

from statemachine import Conflict, Invalid, View
from statemachine.kernel.transaction import SECOND
from statemachine.model.cluster import drains, heartbeats, nodes, roles
from statemachine.model.inputs import commands, gate, queries, recomputations, sources
from statemachine.model.jobs import commands as job_commands, records as jobs, tasks
from statemachine.model.jobs.archive import history, receipts
from statemachine.model.jobs.spec import Input, Schedule, ShippedFile
from statemachine.model.jobs.tasks import TaskState
from statemachine.protocol.requests.inputs import ListResult, ReadResult, Selection
from tests.statemachine.model.world import World, spec
from tests.statemachine.replica.api.test_disk_access import may


def stage(name, *inputs, **fields):
    inputs = tuple(Input(each) if isinstance(each, str) else each for each in inputs)
    after = (*dict.fromkeys(each.job for each in inputs), *fields.pop("after", ()))
    return spec(name, inputs=inputs, after=after, **{"outputs": ("out",)} | fields)


def same(job):
    return Input(job, is_same_slot=True)


@pytest.fixture
def world():
    """The manager `a` takes no tasks. The runners `b` and `c` have two cores each."""
    world = World()
    world.call(nodes.cordon, "a", True)
    for name in "bc":
        world.join(name, role=nodes.RUNNER)
    return world


def live(world, name):
    return [task for task in world.running() if task.job == name]


def made(world, name):
    return [task for task in world.tasks() if task.job == name]


def read_by(world, task, entry=0):
    """Return the tasks whose results one input of a task is given."""
    found = queries.locate(world.view, task.id, entry, 0, queries.PAGE)
    return [world.view.get(tasks.tasks, each.task or "") for each in found]


def run_to_end(world, *names):
    for name in names:
        while live(world, name):
            world.end(name)


def paused_before(world, *stages, last):
    """Run these stages, and leave the last one waiting for the job `pause`, which runs on `c`."""
    world.apply_jobs(*stages, last, spec("pause", constraints=(("node", "c"),), after=(stages[-1].name,)))
    run_to_end(world, *(each.name for each in stages))


def lose(world, node):
    world.call(roles.begin_removal, node, True)
    world.settle()


def damage(world, task, entry=0):
    """Do as the task's node does when the first result of an input fails its checksum."""
    unusable = commands.Unusable(entry, read_by(world, task, entry)[0].id, "it is damaged")
    world.call(commands.report_unusable, task.node, task.id, (unusable,))
    world.call(commands.give_back, task.node, task.id, entry, "its input is damaged")
    world.settle()
    world.wait_out_back_offs()


def test_a_task_gets_every_slot_or_only_its_own_and_runs_where_its_input_is(world):
    world.apply_jobs(stage("x", slots=4), stage("y", same("x"), slots=4), stage("z", "y"))
    world.end("x")

    assert [(read_by(world, task), task.node) for task in live(world, "y")] == [([x], x.node) for x in made(world, "x")]
    world.end("y")
    assert read_by(world, *live(world, "z")) == made(world, "y")


def test_the_node_with_the_data_is_preferred_only_while_it_has_a_core(world):
    world.apply_jobs(stage("x", constraints=(("node", "c"),)), stage("y", "x", slots=4))
    world.end("x")

    assert [task.node for task in live(world, "y")] == ["c", "c", "b", "b"]


def test_lost_results_are_made_again_up_the_pipeline_without_using_a_retry(world):
    last = stage("z", "y", after=("pause",), on_lost="fail")
    paused_before(world, stage("x", slots=4), stage("y", same("x"), slots=4), last=last)
    lost, ended_at = [task.slot for task in made(world, "y") if task.node == "b"], world.info("y").ended_at
    lose(world, "b")
    world.end("pause")

    assert lost == [task.slot for task in world.running()] == [task.slot for task in live(world, "x")] != []
    world.reason("awaiting_inputs", "job y", "node b", job="z")
    world.reason("awaiting_inputs", "job x", "node b", job="y")
    assert "recomputing" in world.why("x")
    world.elect()
    run_to_end(world, "x", "y")
    (task,) = live(world, "z")
    assert task.attempt == 1
    assert [(each.slot, each.node) for each in read_by(world, task)] == [(slot, "c") for slot in range(4)]
    world.end("z")
    assert all(job.is_over and job.state == "succeeded" for job in world.view.values(jobs.jobs))
    assert (world.job("y").completed, world.job("y").iteration, world.info("y").ended_at) == (4, 1, ended_at)
    assert sorted(task.ordinal for task in made(world, "y") if task.node == "c") == [0, 1, 2, 3]


@pytest.mark.thorough
@pytest.mark.parametrize("wanted", [same("x"), Input("x")], ids=["same", "all"])
def test_more_results_than_fit_in_one_step_are_made_again(world, wanted):
    for name in "bc":
        world.register(name, cores=50)
    slots = 3 * tasks.TASKS_PER_STEP
    paused_before(world, stage("x", slots=slots), last=stage("z", wanted, slots=slots, after=("pause",)))
    lost = sum(task.node == "b" for task in made(world, "x"))
    lose(world, "b")
    world.end("pause")

    while world.running():
        world.end_running()

    assert lost > tasks.TASKS_PER_STEP
    assert (world.job("z").completed, len(made(world, "z")), len(made(world, "x"))) == (slots, slots, slots + lost)


def test_a_large_producer_is_looked_up_in_parts_and_none_is_skipped(world, monkeypatch):
    monkeypatch.setattr(gate, "_SURVEYED_AT_ONCE", 2)
    paused_before(world, stage("x", slots=9), last=stage("z", "x", after=("pause",)))
    for task in made(world, "x")[1::7]:
        world.transaction().put(tasks.tasks, task.id, replace(task, result_problem="it is damaged"))

    world.end("pause")

    assert [(task.job, task.slot) for task in world.running()] == [("x", 1), ("x", 8)]
    world.end("x")
    assert all(read_by(world, *live(world, "z")))


@pytest.mark.parametrize("how", ["silent", "stopped"])
def test_a_node_that_is_briefly_away_is_waited_for(world, how):
    paused_before(world, stage("x", slots=2), last=stage("z", "x", after=("pause",)))
    world.silence("b", 60) if how == "silent" else world.call(heartbeats.stop, "b")
    world.end("pause")

    assert world.running() == []
    world.reason("awaiting_inputs", "node b", "lost_after", job="z")
    world.register("b")
    world.settle()
    assert (len(live(world, "z")), len(made(world, "x"))) == (1, 2)


def test_a_silent_node_is_given_up_after_the_producers_lost_after(world):
    paused_before(world, stage("x", slots=2, lost_after=100.0), last=stage("z", "x", after=("pause",)))
    world.silence("b", 60)
    world.end("pause")
    assert world.running() == []

    world.silence("b", 41)
    world.settle()

    assert len(live(world, "x")) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"on_lost": "fail"}, "on_lost: fail"), ({"mode": "global"}, "its own node"), ({"slots": 2}, "no node could")],
)
def test_a_result_that_cannot_be_made_again_fails_the_consumer(world, fields, cause):
    if "slots" in fields:
        world.register("b", gpu="yes")
        fields |= {"constraints": (("gpu", "yes"),)}
    paused_before(world, stage("x", **fields), last=stage("z", "x", after=("pause",), retries=3))
    lose(world, "b")
    if "slots" in fields:
        world.call(roles.finish_removal, "b")
    world.end("pause")

    assert (world.job("z").state, len(made(world, "z")), world.job("x").state) == ("failed", 1, "succeeded")
    world.reason("slot_failed", "job x", "node b", cause, job="z")


def test_a_recomputation_uses_the_producers_retries_and_its_failure_fails_only_the_consumer(world):
    paused_before(world, stage("x", retries=1), last=stage("z", "x", after=("pause",)))
    lose(world, "b")
    world.end("pause")
    for _ in range(2):
        assert world.job("z").state == "pending"
        world.report(*live(world, "x"), TaskState.FAILED, reason="exit code 3")
        world.wait_out_back_offs()

    world.reason("slot_failed", "exit code 3", job="z")
    assert (world.job("x").state, world.job("x").is_over) == ("succeeded", True)
    world.rerun("z")
    run_to_end(world, "x", "z")
    assert world.job("z").state == "succeeded"


def test_the_back_off_of_a_recomputation_counts_only_its_own_attempts(world):
    world.apply_jobs(stage("x", retries=2), stage("z", "x"))
    for _ in range(3):
        world.end("x")
        damage(world, *live(world, "z"))
    delays = []

    for _ in range(2):
        world.report(*live(world, "x"), TaskState.FAILED)
        delays.append(made(world, "x")[-1].not_before - world.view.clock)
        world.wait_out_back_offs()

    assert delays == [SECOND // 2, SECOND]


def test_a_damaged_result_is_made_again_but_not_for_ever(world):
    world.apply_jobs(stage("x"), stage("z", "x", on_lost="fail"))
    for _ in range(recomputations.MAX_TIMES + 1):
        world.end("x")
        assert [task.failures for task in live(world, "z")] == [0]
        damage(world, *live(world, "z"))

    world.reason("slot_failed", "it is damaged", recomputations.MAX_TIMES, job="z")


def test_a_task_that_has_started_cannot_be_given_back(world):
    world.apply_jobs(stage("x"), stage("z", "x", on_lost="fail"))
    world.end("x")
    world.report(task := live(world, "z")[0], TaskState.RUNNING, pid=1)

    world.call(commands.give_back, task.node, task.id, 0, "late")

    assert [each.id for each in live(world, "z")] == [task.id]


@pytest.mark.parametrize("stopped", ["x", "z"])
def test_stopping_either_job_stops_a_recomputation(world, stopped):
    world.apply_jobs(stage("x"), stage("z", "x"))
    world.end("x")
    damage(world, *live(world, "z"))

    world.stop(stopped)

    assert [task.stop for task in live(world, "x")] == [True]
    world.end("x", TaskState.STOPPED)
    assert world.states() == {"x": "succeeded", "z": "stopped" if stopped == "z" else "failed"}
    assert all(job.is_over and not job.stops_recomputing for job in world.view.values(jobs.jobs))


def test_a_new_iteration_during_a_recomputation_leaves_the_old_counts_alone(world):
    world.apply_jobs(stage("x"), stage("z", "x"))
    world.end("x")
    damage(world, *live(world, "z"))

    world.apply_jobs(stage("x", command=("new",)))
    world.end("x", TaskState.STOPPED)

    old = history.select(world.view, "x@1")
    assert (old.completed, old.stopped, old.is_over) == (1, 0, True)
    world.reason("slot_failed", "another iteration", job="z")


def test_a_running_consumer_keeps_its_run_when_the_producer_moves_on(world):
    world.apply_jobs(stage("x", keep_runs=0), stage("z", "x", slots=2, concurrency=1))
    world.end("x")
    world.call(job_commands.note_fetched, "x", 1)
    for _ in range(2):
        world.rerun("x")
        world.end("x")
    world.end("z")

    assert [each.iteration for each in read_by(world, *live(world, "z"))] == [1]
    for command, *arguments in (job_commands.remove, "x"), (history.remove_iteration, "x", 1):
        with pytest.raises(Conflict, match="job z"):
            world.call(command, *arguments)
    world.end("z")
    world.rerun("z")
    assert [each.iteration for each in read_by(world, *live(world, "z"))] == [3]
    assert world.view.get(jobs.iterations, ("x", 1)) is None


def test_a_partial_rerun_stays_with_the_run_of_its_kept_results(world):
    world.apply_jobs(stage("x"), stage("z", "x", slots=2))
    world.end("x")
    world.report(live(world, "z")[0], TaskState.FAILED)
    world.end("z")
    world.rerun("x")
    world.end("x")

    world.rerun("z", failed=True)

    assert [each.iteration for each in read_by(world, *live(world, "z"))] == [1]


def test_results_that_a_partial_rerun_has_moved_are_still_found(world):
    world.apply_jobs(stage("x", slots=2), stage("z", "x"))
    world.end("x")
    before = [each.id for each in read_by(world, *live(world, "z"))]

    world.rerun("x", missing=True)

    assert [(each.id, each.iteration) for each in read_by(world, *live(world, "z"))] == [(id, 2) for id in before]


def test_inputs_that_would_mix_two_runs_fail_the_job(world):
    world.apply_jobs(stage("x"), stage("left", "x"), stage("right", "x"), stage("z", "left", "right"))
    run_to_end(world, "x", "left", "right", "z")
    for name in "x", "left", "z":
        world.rerun(name)
        world.end(name)

    world.reason("slot_failed", "two runs of job x", "--downstream x", job="z")
    world.call(job_commands.rerun_pipeline, "x", None)
    world.settle()
    run_to_end(world, "x", "left", "right", "z")
    assert world.job("z").state == "succeeded"


def test_the_advice_for_mixed_runs_leads_past_jobs_that_run_only_once(world):
    once = {"is_one_off": True}
    world.apply_jobs(stage("x"), stage("first", "x", **once), stage("next", "first", **once), stage("z", "x", "next"))
    run_to_end(world, "x", "first", "next", "z")

    for name, advised in ("x", "first"), ("first", "next"):
        world.call(job_commands.rerun_pipeline, name, None)
        world.settle()
        run_to_end(world, name)
        if name != "x":
            world.rerun("z")
        world.reason("slot_failed", "two runs of job x", f"--downstream {advised}`", job="z")

    world.call(job_commands.rerun_pipeline, "next", None)
    world.settle()
    run_to_end(world, "next", "z")
    assert world.job("z").state == "succeeded"


def test_a_scheduled_pipeline_reads_each_runs_own_results(world):
    world.apply_jobs(stage("x", schedule=Schedule("@daily")), stage("z", "x"))
    for _ in range(3):
        world.rerun("x")
        (task,) = live(world, "x")
        world.end("x")
        assert [each.id for each in read_by(world, *live(world, "z"))] == [task.id]
        world.end("z")


@pytest.mark.parametrize(("taken", "ending"), [(2, "succeeded"), (1, "succeeded"), (2, "failed")])
def test_results_count_as_read_once_all_were_taken_by_a_job_that_succeeded(world, taken, ending):
    world.apply_jobs(stage("x", slots=2), stage("z", "x"))
    ids = tuple(task.id for task in live(world, "x"))
    world.report(live(world, "x")[0], TaskState.SUCCEEDED)
    assert queries.still_needed(world.view, ids) == [ids[0]]
    world.end("x")
    for task in made(world, "x")[:taken] * 2:
        world.call(receipts.note_files_taken, task.node, (task.id,))
    assert world.job("x").unread

    world.end("z", TaskState(ending))

    assert world.job("x").unread == ((taken, ending) != (2, "succeeded"))
    assert queries.still_needed(world.view, ids) == (list(ids) if ending == "failed" else [])


def test_removing_a_consumer_removes_its_pins(world):
    world.apply_jobs(stage("x"), stage("z", "x"))
    run_to_end(world, "x", "z")

    world.remove("z")

    assert list(world.view.items(sources.pins)) == []


def test_a_drain_waits_until_its_deadline_for_results_to_be_taken(world):
    paused_before(world, stage("x"), last=stage("z", "x", after=("pause",)))
    world.call(drains.begin, "b", 60 * SECOND, False)
    assert drains.progress(world.view, "b").results == 1

    run_to_end(world, "pause", "z")

    assert drains.progress(world.view, "b").results == 0


def test_a_node_reads_only_what_a_task_that_is_placed_on_it_names(world):
    wanted = Input("x", ("out/{slot}",), is_same_slot=True)
    world.apply_jobs(stage("other"), stage("x", slots=2), stage("z", wanted, after=("other",)))
    run_to_end(world, "other", "x")
    (task,), (own, sibling), (other,) = live(world, "z"), made(world, "x"), made(world, "other")
    stranger = "c" if task.node == "b" else "b"

    def allowed(node=task.node, entry=0, result=own, patterns=("out/0",)):
        selection = Selection(task.id, entry, result.id, patterns)
        requests = ListResult("b", selection, 0), ReadResult("b", selection, b"", 0, 1)
        answers = {may(world, node, request) for request in requests}
        return answers.pop() if len(answers) == 1 else None

    assert allowed()
    refused = {"node": stranger}, {"entry": 1}, {"entry": -1}, {"result": sibling}, {"result": other}, {"patterns": ()}
    assert [allowed(**each) for each in refused] == [False] * len(refused)
    for node, result in (stranger, own), (task.node, other):
        world.call(commands.report_unusable, node, task.id, (commands.Unusable(0, result.id, "a lie"),))
    world.call(commands.give_back, stranger, task.id, 0, "a lie")
    assert (live(world, "z"), [each.result_problem for each in world.tasks()]) == ([task], [None] * 4)
    world.end("z")
    assert allowed() is False


@pytest.mark.parametrize("role", [None, "author"])
def test_an_operators_job_cannot_have_an_admins_job_run_again_on_a_manager(world, role):
    world.call(nodes.cordon, "a", False)
    world.apply_jobs(stage("x", constraints=(("node", "a"),)), stage("z", "x", constraints=(("node", "b"),)))
    jobs.store_spec(world.transaction(), world.job("z"), jobs.spec_of(world.view, "z", 1).written_by(operator=role))
    world.end("x")

    damage(world, *live(world, "z"))

    assert (len(live(world, "x")), world.job("z").state) == ((0, "failed") if role else (1, "running"))


@pytest.mark.parametrize(
    ("producer", "consumer", "cause"),
    [
        (spec("x"), stage("z", "x"), "no `outputs`"),
        (stage("x"), stage("z", same("x"), slots=2), "slots: same"),
        (stage("x"), stage("z", Input("x", ("../secret",))), "stays inside"),
        (stage("x"), stage("z", Input("x", ("/etc/passwd",))), "stays inside"),
        (stage("x"), stage("z", Input("x", ("a",) * 65)), "64"),
        (stage("x"), stage("z", "x", files=(ShippedFile("inputs", link="."),)), "called inputs"),
        (stage("x"), spec("z", inputs=(Input("x"),)), "must come after"),
    ],
)
def test_inputs_that_could_never_work_are_refused(world, producer, consumer, cause):
    with pytest.raises(Invalid, match=cause):
        world.call(job_commands.apply, (producer, consumer))


def test_inputs_wait_for_the_upgrade():
    with pytest.raises(Conflict, match="inputs"):
        World(upgraded=False).call(job_commands.apply, (stage("x"), stage("z", "x")))


@pytest.mark.parametrize("wanted", [same("x"), Input("x")], ids=["same", "all"])
def test_the_rows_read_grow_in_proportion_to_the_slots(monkeypatch, wanted):
    def rows_read(slots):
        world, seen, get = World(), [], View.get
        world.register("a", cores=20)
        world.apply_jobs(stage("x", slots=slots), stage("z", wanted, slots=slots))
        run_to_end(world, "x")
        is_of_x = {task.id for task in made(world, "x")}.__contains__
        world.elect()
        with monkeypatch.context() as patches:
            patches.setattr(View, "get", lambda view, table, key: seen.append(key) or get(view, table, key))
            patches.setattr(World, "running", lambda world: [task for _, task in world.view.find(tasks.live_by_node)])
            run_to_end(world, "z")
        assert world.job("z").completed == slots
        return sum(map(is_of_x, seen))

    assert 0 < rows_read(300) <= 2 * 300
