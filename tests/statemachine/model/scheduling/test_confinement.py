import pytest
from msgspec.structs import replace

from statemachine.model.cluster import config, nodes, roles, users
from statemachine.model.cluster.record import StoredAuthority
from statemachine.model.containers import registries
from statemachine.model.jobs import commands as job_commands, records as jobs
from statemachine.model.jobs.spec import Container, Schedule
from statemachine.model.scheduling import confinement
from tests.errors import raises_code
from tests.statemachine.model.disk_world import SHARED, DiskWorld, batch
from tests.statemachine.model.jobs.test_schedules import come_due
from tests.statemachine.model.service_world import service
from tests.statemachine.model.world import spec

OPERATOR, ADMIN = "user:olga", "user:ada"


@pytest.fixture
def world():
    """Three managers whose daemons are root and have every driver. An operator makes the calls."""
    made = DiskWorld()
    made.call(users.add, users.User("olga", users.Role.OPERATOR, "key"))
    made.call(users.add, users.User("ada", users.Role.ADMIN, "key"))
    drivers = tuple(nodes.DriverStatus(driver, "ready") for driver in ("container", "registry"))
    for node_id in "abc":
        nodes.save(made.transaction(), replace(made.node(node_id), user="root", driver_statuses=drivers))
    made.caller = OPERATOR
    return made


def as_admin(world, action, *args):
    world.caller = ADMIN
    action(*args)
    world.caller = OPERATOR


def nodes_used(world):
    return {task.node for task in world.running()}


def refused():
    return raises_code("operator_on_manager", "runner", "admin", "operators-on-managers")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"user": "root"},
        {"user": "0"},
        {"user": "000"},
        {"mode": "global"},
        {"schedule": Schedule("@daily")},
        {"is_registry": True, "user": "nobody"},
        {"operator_role": "starter"},
    ],
    ids=str,
)
def test_an_operators_job_that_only_managers_could_run_is_refused_at_once(world, fields):
    with refused():
        world.submit(**fields)
    with refused():
        world.apply_jobs(spec(**fields))
    with refused():
        world.await_change(world.begin_apply(spec(**fields)))


@pytest.mark.parametrize("fields", [{"user": "nobody"}, {"container": Container("web"), "user": "root"}], ids=str)
def test_a_manager_takes_an_operators_task_that_is_isolated(world, fields):
    world.start(**fields)

    [task] = world.running()
    assert confinement.is_confined(world.view, task.id) == ("container" not in fields)


def test_a_manager_that_is_not_root_takes_no_operators_task_as_its_own_user(world):
    for node_id in "abc":
        nodes.save(world.transaction(), replace(world.node(node_id), user="raftctl"))

    with refused():
        world.submit(user="raftctl")


@pytest.mark.parametrize("wanted", [spec(slots=8), spec(mode="global"), service(replicas=4)])
def test_an_operators_tasks_go_to_runners(world, wanted):
    world.join("r", role=nodes.RUNNER)

    world.apply_jobs(wanted)

    assert nodes_used(world) == {"r"}


def test_the_gate_refuses_an_operators_task_on_a_manager_whoever_plans_it(world):
    world.join("r", role=nodes.RUNNER)
    world.submit()

    assert not world.place(*world.tasks(), "a")


def test_a_job_whose_runner_is_gone_says_why_it_waits_and_runs_once_operators_are_allowed(world):
    world.join("r", role=nodes.RUNNER)
    world.submit()
    world.remove_node("r")
    assert world.reason("no_suitable_node", "operators-on-managers").nodes == {"operator_on_manager": 3}

    as_admin(world, world.call, config.change, "operators-on-managers", True)
    world.settle()

    assert len(nodes_used(world)) == 1


@pytest.mark.parametrize(
    "edit", [{"command": ("evil",)}, {"concurrency": 2}, {"schedule": Schedule("@hourly")}], ids=str
)
def test_an_admins_job_becomes_the_operators_when_an_operator_edits_it(world, edit):
    as_admin(world, world.apply_jobs, spec(schedule=Schedule("@daily")))
    come_due(world)
    world.end_running()
    edited = spec(**{"schedule": Schedule("@daily")} | edit)
    with refused():
        world.call(job_commands.force_apply, (edited,))
    world.join("r", role=nodes.RUNNER)

    world.call(job_commands.force_apply, (edited,))
    come_due(world)
    assert nodes_used(world) == {"r"}
    world.end_running()
    as_admin(world, world.rerun)
    assert nodes_used(world) == {"r"}


def test_an_operator_who_applies_an_admins_unchanged_file_changes_nothing(world):
    as_admin(world, world.apply_jobs, spec())

    assert world.apply_jobs(spec()) == ()


def test_an_operators_rerun_of_an_admins_pipeline_stays_off_managers_and_the_next_scheduled_run_does_not(world):
    as_admin(world, world.apply_jobs, spec("x", schedule=Schedule("@daily")), spec("y", after=("x",), mode="global"))
    with refused():
        world.rerun("x")
    world.join("r", role=nodes.RUNNER)

    world.rerun("x")
    assert [task.node for _ in "xy" for task in world.end_running()] == ["r", "r"]

    come_due(world, "x")
    world.end_running()
    assert nodes_used(world) == {*"abcr"}


@pytest.mark.parametrize("command", [job_commands.rollback, job_commands.rerun])
def test_an_operator_cannot_restart_or_roll_back_an_admins_service_on_managers(world, command):
    for version in "12":
        as_admin(world, world.apply_jobs, service(version))
        world.converge()

    with refused():
        world.call(command, "web", *([None] if command is job_commands.rerun else []))


def test_an_admins_edit_for_the_next_run_does_not_free_the_operators_run_under_way(world):
    world.join("r", role=nodes.RUNNER)
    world.apply_jobs(spec(schedule=Schedule("@daily"), slots=4, concurrency=1))
    come_due(world)

    as_admin(
        world,
        world.call,
        job_commands.force_apply,
        (spec(command=("safe",), schedule=Schedule("@daily"), concurrency=4),),
    )
    world.settle()

    assert [task.node for task in world.running()] == ["r"] * 4


def test_an_admin_takes_over_an_operators_job_only_by_force(world):
    world.join("r", role=nodes.RUNNER)
    world.apply_jobs(spec(slots=8, concurrency=1))

    as_admin(world, world.apply_jobs, spec(slots=8, concurrency=1))
    assert jobs.current_spec(world.view, world.job()).operator_role == "author"
    as_admin(world, world.call, job_commands.force_apply, (spec(slots=8, concurrency=1),))
    assert jobs.current_spec(world.view, world.job()).operator_role is None


def test_a_container_on_a_manager_mounts_only_a_shared_path_that_an_admin_has_chosen(world):
    world.make("host", SHARED)
    wanted = batch(on=("host",), container=Container("web"))
    with refused():
        world.apply_jobs(wanted)

    as_admin(world, world.create, "host", SHARED)
    world.apply_jobs(wanted)

    assert len(nodes_used(world)) == 1


def test_an_operator_cannot_run_the_registry_on_a_manager(world):
    world.make("images")

    with refused():
        world.call(registries.enable, "images", StoredAuthority(b"", b""))


def test_a_runner_that_has_run_an_operators_task_is_promoted_only_by_force(world):
    world.join("r", role=nodes.RUNNER)
    world.start()
    world.end_running()

    with raises_code("node_ran_operators_tasks", "--force"):
        world.call(roles.promote, "r")
    world.call(roles.force_promote, "r")

    assert world.node("r").role == nodes.MANAGER
