"""The worst case of every built-in command and query: the largest input and state that the limits allow.

A case is a function that is given a large state, prepares it further if need be, and returns the call's arguments.
`test_bounded_work.py` counts the rows that each call touches, and `make bench ROWS=commands` times it. A command or
query that touches a fixed few rows, whatever its input and the state, can use the default state, `small`.
"""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from statemachine.kernel import App, Record, blobs, dedup
from statemachine.kernel.commands import Command, LongQuery, Procedure
from statemachine.kernel.state import State
from statemachine.kernel.steps import TooMuchWork, finish
from statemachine.kernel.transaction import SECOND
from statemachine.kernel.versions import shapes, stored
from statemachine.kernel.views import View
from statemachine.model import events
from statemachine.model.apps import migrations, views as app_views
from statemachine.model.cluster import (
    config,
    disk_space,
    drains,
    front_ends,
    gateways,
    heartbeats,
    identity,
    join,
    nodes,
    record as cluster,
    roles,
    rotation,
    tokens,
    trust,
    upgrades,
    users,
)
from statemachine.model.cluster.instances import Instance
from statemachine.model.containers import images, registries, subnets
from statemachine.model.disks import leases, migration, provisioning, records as disks, views as disk_views
from statemachine.model.files import sets as file_sets, views as file_views
from statemachine.model.inputs import commands as input_commands, queries as input_queries
from statemachine.model.jobs import (
    bound_jobs,
    change_record,
    commands as job_commands,
    dependencies,
    edits,
    fetches,
    history,
    iterations,
    large_changes,
    plan,
    receipts,
    reconciler,
    records as jobs,
    retention,
    schedules,
    secrets,
    spec as specs,
    tasks,
    views as job_views,
)
from statemachine.model.jobs.spec import Schedule, ShippedFile
from statemachine.model.jobs.tasks import HealthStatus, Report, TaskState
from statemachine.model.kv import (
    barriers,
    closing,
    expiry,
    imports,
    leases as key_leases,
    lock_views,
    locks,
    queues,
    ranges,
    sessions,
    store as kv,
    transactions,
)
from statemachine.model.kv.keys import Range
from statemachine.model.kv.transactions import Delete, Get, Put, Txn
from statemachine.model.resources import Resources
from statemachine.model.scheduling import confinement, ready_gate, scheduler
from statemachine.model.services import endpoints
from statemachine.replica.dispatcher.batcher import RENEWALS_AT_ONCE
from tests.statemachine.kernel.bench import record_with
from tests.statemachine.model import rotating
from tests.statemachine.model.containers.test_images import serve_registry
from tests.statemachine.model.disk_world import DIR, SHARED, DiskWorld, batch
from tests.statemachine.model.service_world import service
from tests.statemachine.model.world import World, join_request, spec
from transports.address import Address

NODES = 1000
"""The largest cluster that the manual advises."""
DUE_AT_ONCE = 256
"""The most keys that `leader.deadlines` yields together."""
REPORTS_AT_ONCE = 128
"""The most reports that a runner sends together."""
REPLICAS = 1000
STAGE = specs.MAX_LISTED
HEALTHY = HealthStatus(True, (("http", Address("a.test", 20000)),))


class Case(NamedTuple):
    procedure: Procedure
    state: Callable
    prepare: Callable

    @property
    def name(self):
        short = self.procedure.name.removeprefix("raftctl.").removesuffix("@1")
        return "-".join([short, self.state.__name__, self.prepare.__name__]).removesuffix("-<lambda>")

    def run(self, world, arguments):
        """Make the call. This yields wherever a replica could do other work: at a long query's pauses, and the end."""
        procedure = self.procedure
        unpacked = procedure.unpack(arguments)
        if isinstance(procedure, LongQuery):
            yield from procedure.run_in_steps(world.view, unpacked)
        else:
            with contextlib.suppress(TooMuchWork):  # The client then sends it as a large change.
                procedure.run(world.transaction() if isinstance(procedure, Command) else world.view, unpacked)
        yield

    @contextlib.contextmanager
    def prepared(self):
        """The world and the call's packed arguments. Cases share their states, so each is put back afterwards."""
        world = self.state()
        state = world.state
        past, clock, counter, quota = state.remember(), state.clock, state.counter, state.quota
        try:
            yield world, self.procedure.pack(*self.prepare(world))
        finally:
            state.undo_logs.remove(past)
            for (table, key), record in past.records.items():
                state.write(table, key, record)
            state.clock, state.counter, state.quota = clock, counter, quota
            world.elect()


CASES = []


def case(procedure, state=None):
    def add(prepare):
        CASES.append(Case(procedure, state or small, prepare))
        return prepare

    return add


def given(procedure, *arguments, state=None):
    """A case that needs no preparation."""
    case(procedure, state)(lambda _: arguments)


# The large states.


@cache
def small():
    """Three managers, a runner, a disk and a shared disk, and a job that holds both."""
    world = DiskWorld()
    world.join("r", role=nodes.RUNNER)
    world.make("data")
    world.make("shared", SHARED)
    world.make("idle")
    world.ask_for(batch("job", on=("data", "shared")))
    return world


def with_runners():
    world = DiskWorld()
    for node_id in "abc":
        world.call(nodes.declare, node_id, nodes.CommandSet(()))
    for number in range(NODES):
        world.join(f"r{number}", role=nodes.RUNNER)
    return world


@cache
def many_nodes():
    return with_runners()


def stages(first=None):
    """As many jobs as one `apply` takes: one job, and then stages in which each job comes after all of the last."""
    found, previous = [first or spec("first")], ("first",)
    for start in range(1, edits.MAX_AT_ONCE, STAGE):
        names = tuple(f"job-{number}" for number in range(start, min(start + STAGE, edits.MAX_AT_ONCE)))
        found += (spec(name, after=previous) for name in names)
        previous = names
    return tuple(found)


LAST_STAGE = tuple(each.name for each in stages()[-STAGE:])


@cache
def pipeline():
    """The first job, which has a schedule, is running. All of the others wait for it."""
    world = DiskWorld()
    world.make("idle")
    world.call(secrets.put, "unused", b"")
    world.apply_jobs(*stages(spec("first", schedule=Schedule("@daily"))))
    world.rerun("first")
    return world


@cache
def backlog():
    """The most unfinished jobs that a cluster holds, on full nodes. Each has one task, which waits."""
    world = with_runners()
    world.make("idle")
    world.call(secrets.put, "unused", b"")
    tx = world.transaction()
    for node in list(tx.values(nodes.nodes)):
        nodes.save(tx, replace(node, used=node.capacity))
    for number in range(iterations.MAX_UNFINISHED - 1):
        reconciler.advance(tx, iterations.begin(tx, spec(f"job-{number}"), "it was submitted", jobs.Trigger()))
    return world


@cache
def large_service():
    world = with_runners()
    world.ask_for(service(replicas=REPLICAS, publish=8080))
    tx = world.transaction()
    for task in world.running():
        tx.put(
            tasks.tasks, task.id, task.with_report(Report(task.id, TaskState.RUNNING, 1, health_status=HEALTHY), tx.now)
        )
    world.call(reconciler.reconcile, ("web",))
    return world


@cache
def full_node():
    """Node `a` runs a thousand tasks, in jobs of ten."""
    world = World()
    world.register("a", cores=1000)
    world.apply_jobs(*(spec(f"job-{number}", slots=10) for number in range(100)))
    return world


@cache
def many_disks():
    """Node `a` has as many local disks as it may, and the others are shared."""
    world = with_runners()
    tx = world.transaction()
    for number in range(provisioning.MAX_DISKS - 1):
        name = f"disk-{number}"
        if number < migration.MAX_VOLUMES:
            tx.put(disks.volumes, name, disks.Volume(name, name, "a", DIR, disks.VolumeState.READY))
            tx.put(disks.disks, name, disks.Disk(name, DIR, name))
        else:
            tx.put(disks.disks, name, disks.Disk(name, disks.DiskSpec("shared", path=f"/mnt/{number}"), None))
    return world


def keys_of(world, table, most=DUE_AT_ONCE):
    return tuple(key for key, _ in world.view.items(table))[:most]


def after_a_day(world, table, most=DUE_AT_ONCE):
    world.pass_time(86400 * 3)
    return (keys_of(world, table, most),)


# Clients, keys, sessions and locks.

given(dedup.open_client, "nonce")
given(blobs.write, bytes(blobs.MAX_CHUNK))
given(kv.put, "k" * kv.MAX_KEY, bytes(kv.MAX_VALUE))
given(kv.transact, tuple((f"key-{number}", bytes(8000)) for number in range(kv.MAX_TRANSACTION)), (), None)
given(sessions.begin, "s-1", SECOND)
given(locks.acquire, "l" * locks.MAX_NAME, "s-1", SECOND, True)
given(locks.is_on_hold)


@case(dedup.expire)
def lapsed_clients(world):
    for _ in range(DUE_AT_ONCE):
        world.call(dedup.open_client, "nonce")
    return after_a_day(world, dedup.clients)


@case(blobs.collect)
def unused_chunks(world):
    for number in range(DUE_AT_ONCE):
        world.call(blobs.write, number.to_bytes(2) * (blobs.MAX_CHUNK // 4))
    return after_a_day(world, blobs.usage)


def with_file_sets(world, count=DUE_AT_ONCE):
    """Announce sets that every manager holds, and return their addresses."""
    addresses = [f"{number:064x}" for number in range(count)]
    for address in addresses:
        world.call(file_sets.announce, address, 2**40)
        for manager in nodes.managers(world.view):
            world.call(file_sets.report_copy, address, manager.voter, True)
    return addresses


given(file_sets.announce, "0" * 64, 2**40)
case(file_sets.abandon)(lambda world: with_file_sets(world, 1))
case(file_sets.report_copy)(lambda world: (*with_file_sets(world, 1), "a", False))
case(file_sets.accept)(lambda world: (*with_file_sets(world, 1), ("a", "b", "c")))
given(file_views.jobs_with_stored_files)
given(file_views.current_form, "job")


@case(file_sets.collect)
def unused_file_sets(world):
    with_file_sets(world)
    return after_a_day(world, file_sets.sets)


@case(blobs.read)
def largest_chunk(world):
    return (world.call(blobs.write, bytes(blobs.MAX_CHUNK)),)


@case(kv.get)
@case(kv.delete)
def largest_value(world):
    world.call(kv.put, "key", bytes(kv.MAX_VALUE))
    return ("key",)


@case(sessions.renew)
@case(closing.close)
@case(closing.decline)
def full_session(world):
    world.call(sessions.begin, "s-1", SECOND)
    for number in range(sessions.MAX_KEYS):
        world.call(kv.put, f"key-{number}", b"", session="s-1")
    return ("s-1",)


@case(expiry.expire_sessions)
def lapsed_full_session(world):
    due = full_session(world)
    world.pass_time(1)
    return (due,)


@cache
def many_keys():
    """Lease 1 has more keys than one command deletes, and the journal holds all of their writes."""
    world = World()
    world.call(key_leases.grant, SECOND, 1)
    for first in range(0, 3 * kv.MAX_ATOMIC, kv.MAX_TRANSACTION):
        puts = tuple(Put(b"%05d" % number, lease=1) for number in range(first, first + kv.MAX_TRANSACTION))
        world.call(transactions.run, Txn(success=puts), None)
    return world


def leases_of_keys_with_a_ttl(world):
    puts = tuple(Put(b"%d" % number, ttl=SECOND) for number in range(key_leases.RENEWALS_AT_ONCE))
    world.call(transactions.run, Txn(success=puts), None)
    return (keys_of(world, key_leases.leases, len(puts)),)


case(key_leases.renew)(leases_of_keys_with_a_ttl)
given(key_leases.grant, SECOND, 0)
given(key_leases.time_left, 1, state=many_keys)
given(key_leases.page, 0)
given(ranges.get, b"00001", state=many_keys)
given(users.own_prefixes)
given(ranges.get_past, b"00001", 0, state=many_keys)
given(ranges.count, Range(b"", b""), None, state=many_keys)
given(transactions.increment, b"k", 1, None)
given(transactions.compact, 1)
given(
    transactions.read,
    Txn(success=(Get(Range(b"", b""), ranges.Selection(kv.MAX_ATOMIC - 1, keys_only=True)),)),
    state=many_keys,
)
given(ranges.page_of_key, b"k", False)
given(ranges.first_page, Range(b"", b""), None, None, False, False, state=many_keys)
given(ranges.current_revision)
given(ranges.watchable, Range(b"", b""))
given(ranges.keys_of_lease, 1, b"", state=many_keys)
given(front_ends.announce, "a", front_ends.FrontEnds("https://a:2379"))
given(front_ends.of_node, "a")
given(front_ends.token_holder, "0" * 64, 0.0)
given(transactions.run, Txn(success=tuple(Put(b"%d" % number, bytes(8000)) for number in range(1000))), None)


@case(expiry.expire_key_leases)
def expired_keys(world):
    leases_of_keys_with_a_ttl(world)
    return after_a_day(world, key_leases.leases)


@case(transactions.delete_some, many_keys)
def atomic_step(_):
    return Range(b"", b""), None


@case(transactions.run, many_keys)
def atomic_delete(_):
    return Txn(success=(Delete(Range(b"", b"%05d" % kv.MAX_ATOMIC)),)), None


@case(closing.revoke, many_keys)
def atomic_end(_):
    return (1,)


@case(locks.end_hold)
def many_locks(world):
    cluster.put(world.transaction(), replace(cluster.get(world.view), hold_until=world.view.clock + 1))
    for number in range(1000):
        world.call(locks.acquire, f"lock-{number}", f"s-{number}", SECOND, True)
    world.pass_time(1)
    return ()


given(locks.contend, "l" * locks.MAX_NAME, "s-1", SECOND, True, 5, "v" * locks.MAX_VALUE, "host", 1)
given(locks.check_upgraded)
given(queues.put, "q" * locks.MAX_NAME, bytes(queues.MAX_VALUE))
given(queues.take, "q" * locks.MAX_NAME, "s-1", SECOND, True)


@case(lock_views.inspect)
def crowded_lock(world):
    for number in range(2 * locks.MAX_HOLDERS):
        world.call(locks.contend, "lock", f"s-{number}", SECOND, True, locks.SHARED, "v" * locks.MAX_VALUE)
    return ("lock",)


@case(locks.revoke)
def one_of_many_holders(world):
    return *crowded_lock(world), locks.token_of(world.view, "s-0")


@case(lock_views.page)
def small_locks_and_a_crowded_one(world):
    for number in range(399):
        world.call(locks.contend, f"a-{number}", f"s-a{number}", SECOND, True)
    crowded_lock(world)
    return "", ""


@case(locks.grant_more)
def readers_after_a_writer(world):
    world.call(locks.contend, "lock", "s-writer", SECOND, True)
    crowded_lock(world)
    world.call(closing.close, "s-writer")
    return ("lock",)


@case(barriers.withdraw)
def one_party(world):
    world.call(barriers.arrive, "barrier", "s-1", SECOND, True, 2)
    return ("s-1",)


@case(barriers.arrive)
def last_party(world):
    for number in range(barriers.MAX_PARTIES - 1):
        world.call(barriers.arrive, "barrier", f"s-{number}", SECOND, True, barriers.MAX_PARTIES)
    return "barrier", "s-last", SECOND, True, barriers.MAX_PARTIES


@case(queues.taken)
@case(queues.finish)
def largest_item(world):
    world.call(queues.put, "queue", bytes(queues.MAX_VALUE))
    world.call(queues.take, "queue", "s-1", SECOND, True)
    return ("s-1",)


given(queues.listing)


@case(queues.count)
@case(queues.clear)
def long_queue(world):
    for _ in range(2000):
        world.call(queues.put, "queue", bytes(4000))
    return ("queue",)


@case(queues.deliver_more)
def takers_after_a_hold(world):
    cluster.put(world.transaction(), replace(cluster.get(world.view), hold_until=world.view.clock + 1))
    for number in range(1000):
        world.call(queues.put, "queue", b"")
        world.call(queues.take, "queue", f"s-{number}", SECOND, True)
    world.pass_time(1)
    return ("queue",)


# Users' apps.


class Seat(Record):
    holder: str


box = App("box")
seats = box.table("seats", Seat, version=2, upgrade={1: lambda row: {"holder": row["who"]}})


@cache
def unmigrated_table():
    """A table whose storage version has just changed."""
    world = World(apps=[box])
    earlier = stored.Schema(1, shapes.shape_of(str, record_with(("who", str))))
    world.call(migrations.declare, "a", migrations.TableSet(((seats.name, earlier),)))
    tx = world.transaction()
    for number in range(5000):
        tx.put(seats, f"seat-{number}", Seat("ada"))
    world.call(migrations.declare, "a", migrations.own_tables(world.view))
    return world


case(migrations.declare, unmigrated_table)(lambda world: ("a", migrations.own_tables(world.view)))
given(migrations.migrate_rows, seats.name, state=unmigrated_table)
given(app_views.tables, state=unmigrated_table)
given(app_views.rows, seats.name, None, state=unmigrated_table)


# Imports from etcd.

_LEASE_TTLS = tuple((2**62 + number, SECOND) for number in range(imports.AT_ONCE))
_IMPORTED = tuple(imports.ImportedKey(b"%d" % lease, bytes(2000), lease, 1, 1) for lease, _ in _LEASE_TTLS)

given(imports.room)
given(imports.advance_revision, 10**6)
given(imports.check_leases, _LEASE_TTLS)
given(imports.hold_leases, _LEASE_TTLS)


@case(imports.put_keys)
def keys_with_a_lease_each(world):
    world.call(imports.advance_revision, 1)
    world.call(imports.hold_leases, _LEASE_TTLS)
    return 1, _IMPORTED, False


@case(imports.delete_keys)
def imported_keys(world):
    world.call(imports.put_keys, *keys_with_a_lease_each(world))
    return 1, tuple(each.key for each in _IMPORTED)


@case(imports.present_keys)
def range_of_imported_keys(world):
    imported_keys(world)
    return (Range(b"", b""),)


# Nodes and users.

LABELS = tuple((f"{number:0{nodes.MAX_LABEL}}", "v" * nodes.MAX_LABEL) for number in range(nodes.MAX_LABELS))
OFFER = heartbeats.NodeDescription(join_request("r1").address, "1.0", Resources(2000, 2**30), LABELS)

given(events.note_election, "a", 1)
given(config.listing)
given(config.change, "node-ttl", 1, state=many_nodes)
given(events.page, 0, state=many_nodes)
given(events.page_without_users, 0, state=many_nodes)
given(nodes.resolve, "r999", state=many_nodes)
given(nodes.cordon, "r1", True, state=many_nodes)
given(nodes.label, "r1", LABELS, state=many_nodes)
given(heartbeats.register, "r1", "a", OFFER, None, state=many_nodes)
given(
    heartbeats.report_driver_statuses,
    "a",
    tuple(nodes.DriverStatus(str(number), "failing", "why") for number in range(8)),
)
given(disk_space.report, "a", disk_space.DiskSpace(disk_space.FreeSpace(0, "it is full")))
given(identity.claim, "r1", Instance("new", OFFER.address, tuple(map(str, range(128)))), state=many_nodes)
given(heartbeats.stop, "b", state=many_nodes)
given(roles.promote, "r1", state=many_nodes)
given(roles.force_promote, "r1", state=many_nodes)
given(roles.begin_demotion, "b", state=many_nodes)
given(roles.begin_removal, "a", True, state=many_disks)
given(gateways.assign, "r1", "a", gateways.GatewayPreference.ANY, state=many_nodes)
given(join.invite, "code", nodes.RUNNER, SECOND, 1)
given(drains.begin, "a", SECOND, False, True, state=many_disks)
given(drains.progress, "a", state=full_node)
given(subnets.configure, "10.0.0.0/8", 22, state=backlog)
given(users.add_with_pem_files, users.User("ada", users.Role.ADMIN, "key"), None, trust.PemFiles(0, False))
given(users.add, users.User("ada", users.Role.ADMIN, "key"))
given(
    users.add_with_prefixes,
    users.User("ada", users.Role.WRITER, "key"),
    users.Prefixes(tuple(f"{number:04}" * 1024 for number in range(users.MAX_PREFIXES))),
)


NEW_CA = cluster.StoredAuthority(b"certificate", b"key")

given(trust.current)
given(rotation.begin, state=many_nodes)
given(rotation.confirm, "r1", 1, state=many_nodes)
given(rotation.note_peer_secret, "hash")


def rotate_until(world, action):
    world.call(rotation.begin)
    rotating.settle(world, until=action)


@case(rotation.stage, many_nodes)
def begun(world):
    rotate_until(world, rotation.Action.STAGE)
    return (NEW_CA,)


@case(rotation.finish, many_nodes)
def confirmed_by_all(world):
    rotate_until(world, rotation.Action.FINISH)
    return (NEW_CA,)


@case(rotation.advance, many_nodes)
def first_step_confirmed(world):
    world.call(rotation.stage, *begun(world))
    while not trust.current(world.view).step:
        rotating.act(world)
        rotating.settle(world, until=rotation.Action.ADVANCE)
    return ()


@case(rotation.endorse)
def a_draft(world):
    world.call(rotation.stage, *begun(world))
    rotating.act(world)
    return world.view.get(trust.drafts, "").trust.fingerprint, trust.Endorsement("a-key", b"key", b"signature")


@case(rotation.note_user)
@case(rotation.note_pem_files)
def a_user(world):
    world.call(users.add, users.User("ada", users.Role.ADMIN, "key"))
    return "ada", rotation.publish_first(world.transaction()).serial


@case(rotation.describe, many_nodes)
def rotating_with_many_users(world):
    world.call(rotation.begin)
    return many_users(world)


@case(nodes.declare)
def every_command(world):
    return "a", nodes.CommandSet(tuple((name, command.signature) for name, command in world.app.commands.items()))


@case(upgrades.upgrade)
def not_upgraded(world):
    world.transaction().delete(upgrades.upgrades, upgrades.RELEASE)
    for node_id in "abc":
        world.call(nodes.declare, node_id, every_command(world)[1])
    return ()


@case(heartbeats.renew, many_nodes)
def all_nodes(world):
    world.pass_time(1)
    return (keys_of(world, nodes.nodes, RENEWALS_AT_ONCE),)


@case(expiry.expire_sessions, many_nodes)
def silent_nodes(world):
    world.transaction().delete(gateways.loads, "a")  # Or the runners of this silent gateway would get a grace period.
    return (after_a_day(world, sessions.sessions, NODES)[0][-expiry.SESSIONS_AT_ONCE :],)


@case(roles.finish_demotion, many_nodes)
def demoted(world):
    world.call(roles.begin_demotion, "b")
    return ("b",)


@case(join.refund, many_disks)
@case(roles.finish_removal, many_disks)
def removed_with_its_disks(world):
    world.call(roles.begin_removal, "a", True)
    return ("a",)


@case(gateways.rebalance, many_nodes)
def closed_gateway(world):
    world.call(roles.begin_demotion, "b")
    return ()


@case(join.enrol, many_nodes)
def one_name_for_all(world):
    tx = world.transaction()
    for number in range(NODES):
        nodes.save(tx, replace(world.node(f"r{number}"), name=f"host-{number + 1}" if number else "host"))
    return world.invite(), join_request("new", "host")


@case(join.collect)
def expired_codes(world):
    for _ in range(DUE_AT_ONCE):
        world.invite()
    return after_a_day(world, join.codes)


@case(drains.evict_batch_tasks, full_node)
def overdue_drain(world):
    world.call(drains.begin, "a", 0, False)
    return ("a",)


@case(drains.progress, many_disks)
def moving_all_disks(world):
    world.call(drains.begin, "a", SECOND, False, True)
    return ("a",)


def assign_subnets(world):
    for number in range(NODES):
        cidr = f"10.{number // 256}.{number % 256}.0/24"
        world.transaction().put(subnets.subnets, f"r{number}", subnets.Subnet(f"r{number}", cidr, "192.0.2.1"))


@case(subnets.assign, many_nodes)
def last_subnet(world):
    world.call(subnets.configure, "10.0.0.0/14", 24)
    assign_subnets(world)
    return "a", "192.0.2.1"


IMAGES = tuple(f"cluster.local/web:{number}" for number in range(images.MAX_NAMES))
STORE = images.StoreReport(tuple(images.StoredImage(name, "sha256:" + 64 * "0", 1) for name in IMAGES))
given(images.unneeded, IMAGES, state=backlog)
given(images.jobs_using, IMAGES[0], state=backlog)
given(images.report, "a", False, STORE)
given(images.end_push, "push")
given(images.end_collection, "a", "collection")
given(images.begin_prune)
given(images.end_prune, "1")


@case(images.on_nodes, many_nodes)
def full_stores(world):
    for number in range(20):
        world.transaction().put(images.reports, f"r{number}", STORE)
    return ("",)


@case(images.prune_results, many_nodes)
def pruning_every_node(world):
    return (world.call(images.begin_prune),)


def begin_pushes(world):
    for number in range(DUE_AT_ONCE):
        world.transaction().put(images.activities, f"push/{number}", images.Activity("", 0))


@case(images.hold_push)
def one_push_too_many(world):
    begin_pushes(world)
    return ("push",)


@case(images.expire)
def all_pushes_abandoned(world):
    begin_pushes(world)
    return (tuple(f"push/{number}" for number in range(DUE_AT_ONCE)),)


@case(images.hold_collection)
def collecting_the_registry(world):
    return serve_registry(world), "collection"


@case(subnets.describe, many_nodes)
def all_subnets(world):
    assign_subnets(world)
    return ()


@case(users.everyone)
def many_users(world):
    for number in range(20_000):
        world.transaction().put(users.users, str(number), users.User(str(number), users.Role.READER, "key"))
    return ()


@case(users.remove)
@case(tokens.revoke)
def one_user(world):
    world.call(users.add, users.User("ada", users.Role.ADMIN, "key"))
    for number in range(tokens.MAX_PER_USER):
        world.transaction().put(tokens.tokens, str(number), tokens.Token("ada", "key", 0.0))
    return ("ada",)


@case(tokens.add)
def many_expired_tokens(world):
    for number in range(5000):
        world.transaction().put(tokens.tokens, f"old{number}", tokens.Token(str(number), "key", -1.0))
    return (*one_user(world), tokens.digest_of("new"))


# Disks.

given(provisioning.create, "new", disks.DiskSpec("shared", path="/mnt/new"), None, "a", state=many_disks)
given(provisioning.remove, "idle", state=pipeline)
given(provisioning.remove, "idle", state=backlog)
given(provisioning.remove_unmade, "idle")
given(migration.begin, "disk-0", "b", state=many_disks)
given(disk_views.inspect_disk, "data")
given(disk_views.disk_page, "", state=many_disks)
given(disk_views.is_being_deleted, "disk-0", state=many_disks)


@case(leases.claim)
def holder(world):
    return "a", world.lease().task


@case(leases.renew)
def renewing_holder(world):
    return *holder(world), False


@case(leases.report_unmount)
def ended_holder(world):
    world.end(world.task_of())
    return "a", "data", world.lease().token, None


@case(provisioning.report_mount)
def failed_mount(world):
    return "a", "shared", world.lease("shared").token, "it is not there"


@case(expiry.expire_leases)
def lapsed_leases(world):
    world.register("a", cores=1000)
    for number in range(expiry.LEASES_AT_ONCE):
        world.make(f"shared-{number}", disks.DiskSpec("shared", path=f"/srv/{number}"))
        world.ask_for(batch(f"job-{number}", on=(f"shared-{number}",)))
    return after_a_day(world, leases.deadlines, expiry.LEASES_AT_ONCE)


@case(migration.cancel)
def moving_disk(world):
    world.move("b", "idle")
    return "idle", "why"


@case(provisioning.report)
def finished_move(world):
    world.move("b", "idle")
    return "b", provisioning.VolumeReport(world.incoming("idle").id, disks.VolumeState.FILLING, is_done=True)


# Jobs.

MOST_VARIABLES = tuple((f"V{number}", "") for number in range(specs.MAX_VARIABLES))

given(job_commands.apply, stages())
given(job_commands.submit, spec("last", after=LAST_STAGE), state=pipeline)
given(job_commands.submit, spec("wide", slots=specs.MAX_SLOTS, concurrency=specs.MAX_SLOTS))
given(job_commands.submit, spec("everywhere", mode="global"), state=many_nodes)
given(job_commands.submit, spec("long", command=("x",) * specs.MAX_ARGUMENTS, env=MOST_VARIABLES))
given(job_commands.stop, "first", state=pipeline)
given(job_commands.stop, "web", state=large_service)
given(job_commands.rerun, "web", None, state=large_service)
given(job_commands.remove, LAST_STAGE[-1], state=pipeline)
given(job_commands.note_fetched, "job", 1)
given(job_commands.submit, spec("pip", python=specs.PythonSpec("3.12", "x" * specs.MAX_REQUIREMENTS_BYTES)))
given(plan.preview, stages(), state=many_nodes)
given(plan.preview, (spec("last", after=LAST_STAGE),), state=pipeline)
given(plan.preview, (spec("wide", slots=specs.MAX_SLOTS, concurrency=specs.MAX_SLOTS),), state=large_service)
given(jobs.resolve, "job-1", state=backlog)
given(job_views.inspect_job, "job-1", state=backlog)
given(job_views.job_page, "", state=backlog)
given(job_views.job_page, "", state=pipeline)
given(job_views.why, LAST_STAGE[-1], state=pipeline)
given(job_views.why, "job-1", state=backlog)
given(job_views.why, "web", state=large_service)
given(job_views.outputs_of, "job")
given(job_views.task_page, None, None, state=backlog)
given(job_views.live_tasks, "web", state=large_service)
given(endpoints.addresses, "web", state=large_service)
given(reconciler.reconcile, ("web",), state=large_service)
given(retention.policy)
given(retention.set_policy, 1, 1)
given(secrets.put, "key", b"x" * secrets.MAX_VALUE)
given(secrets.remove, "unused", state=pipeline)
given(secrets.remove, "unused", state=backlog)
given(registries.enable, "idle", cluster.StoredAuthority(b"", b""))
given(registries.disk_of_registry)
given(registries.log_in, "example.test", registries.Login("ada", "password"))
given(receipts.awaited, tuple(map(str, range(10_000))))
given(tasks.unknown, tuple(map(str, range(10_000))))


def many_files(world):
    addresses = (world.call(blobs.write, number.to_bytes(2)) for number in range(specs.MAX_FILES))
    return spec("files", files=tuple(ShippedFile(f"file-{n}", (address,)) for n, address in enumerate(addresses)))


@case(job_commands.submit)
def most_files(world):
    return (many_files(world),)


@case(jobs.spec_for_runner)
def spec_with_most_files(world):
    world.apply_jobs(many_files(world))
    return "files", 1


@case(reconciler.report, pipeline)
def first_job_fails(world):
    (task,) = world.running()
    return task.node, (Report(task.id, TaskState.FAILED),)


@case(large_changes.begin_rerun, pipeline)
@case(job_commands.rerun_pipeline, pipeline)
@case(job_commands.rerun, pipeline)
def failed_first_job(world):
    world.end_running(TaskState.FAILED)
    return "first", None


@case(reconciler.report, pipeline)
def whole_stage_succeeds(world):
    world.register("a", cores=1000)
    world.end_running()
    return "a", tuple(Report(task.id, TaskState.SUCCEEDED) for task in world.running() if task.node == "a")


@case(reconciler.report, full_node)
def many_endings(world):
    return "a", tuple(Report(task.id, TaskState.FAILED) for task in world.running()[::7][:REPORTS_AT_ONCE])


@cache
def with_inputs():
    """A job of 2,000 slots has succeeded on node `a`. A job that reads it 64 times over has tasks placed, and held."""
    world = World()
    world.register("a", cores=1000)
    inputs = tuple(specs.Input("made", (f"out/{number}",)) for number in range(specs.MAX_LISTED))
    world.apply_jobs(spec("made", slots=2000, outputs=("out",)))
    while live := [task for _, task in world.view.find(tasks.live_by_node)]:
        world.call(reconciler.report, "a", tuple(Report(task.id, TaskState.SUCCEEDED) for task in live))
        world.settle()
    world.apply_jobs(spec("placed", after=("made",), inputs=inputs))
    world.submit("held", slots=specs.MAX_SLOTS, after=("made",), inputs=inputs)
    return world


def ids_of(world, job, most=tasks.TASKS_PER_STEP):
    return tuple(task.id for _, task in world.view.find(tasks.by_slot, job))[:most]


@case(input_commands.decide, with_inputs)
def many_failures(world):
    return (tuple(input_commands.Decision(task, "fail", "x" * 500) for task in ids_of(world, "held")),)


@case(input_commands.recompute, with_inputs)
def many_lost_results(world):
    return "made", tuple((task, 2) for task in ids_of(world, "made", None)), True


@case(input_commands.stop_recomputing, with_inputs)
def many_recomputations(world):
    world.call(input_commands.recompute, *many_lost_results(world))
    for name in "placed", "held":
        jobs.save(world.transaction(), replace(world.job(name), state=jobs.JobState.STOPPED, queued=0, running=0))
    return ("made",)


@case(input_commands.report_unusable, with_inputs)
def many_damaged_results(world):
    damaged = tuple(input_commands.Unusable(0, task, "x" * 500) for task in ids_of(world, "made"))
    return "a", *ids_of(world, "placed"), damaged


case(input_commands.give_back, with_inputs)(lambda world: ("a", *ids_of(world, "placed"), 0, "x" * 500))
case(input_queries.locate, with_inputs)(lambda world: (*ids_of(world, "placed"), 0, 0, specs.MAX_SLOTS))
case(input_queries.still_needed, with_inputs)(lambda world: (ids_of(world, "made", input_queries.PAGE),))
case(receipts.note_files_taken, with_inputs)(lambda world: ("a", ids_of(world, "made")))


@case(receipts.note_output_read, full_node)
def many_receipts(world):
    ended = world.running()[::7][: receipts.MAX_TASKS]
    world.call(reconciler.report, "a", tuple(Report(task.id, TaskState.SUCCEEDED, pid=1) for task in ended))
    return "a", tuple(task.id for task in ended)


@case(reconciler.report, large_service)
def one_replica_ends(world):
    task = world.running()[0]
    return task.node, (Report(task.id, TaskState.FAILED),)


@case(reconciler.mark_lost, full_node)
def silent_node(world):
    world.silence("a")
    return ("a",)


@case(reconciler.end_back_offs, full_node)
def many_back_offs(world):
    world.call(job_commands.submit, spec("retried", slots=DUE_AT_ONCE, retries=1, concurrency=DUE_AT_ONCE))
    for task in (waiting := [task for task in world.tasks() if task.job == "retried"]):
        world.transaction().put(tasks.tasks, task.id, replace(task, not_before=1))
    world.pass_time(1)
    return (tuple(task.id for task in waiting),)


@case(reconciler.reconcile, many_nodes)
def global_job_after_a_node_change(world):
    world.apply_jobs(spec("everywhere", mode="global"))
    world.call(nodes.cordon, "r1", True)
    return (("everywhere",),)


@case(job_commands.submit, many_nodes)
def global_job_with_most_constraints(world):
    for node in list(world.view.values(nodes.nodes)):
        nodes.save(world.transaction(), replace(node, own_labels=LABELS))
    return (spec("picky", mode="global", constraints=(*LABELS[1:], ("node", "r999"))),)


@case(ready_gate.place, backlog)
def one_task_of_each_job(world):
    for number in range(scheduler.MAX_PLACEMENTS):
        nodes.save(world.transaction(), replace(world.node(f"r{number}"), used=Resources()))
    return (world.plan(),)


@case(job_commands.rollback, large_service)
def update_under_way(world):
    world.ask_for(service("2", replicas=REPLICAS, publish=8080))
    return ("web",)


@case(schedules.set_due, pipeline)
@case(schedules.fire, pipeline)
def failed_last_time(world):
    world.end_running(TaskState.FAILED)
    return "first", world.view.get(schedules.schedule_states, "first"), schedules.Due(86400, "tomorrow")


@case(schedules.run_queued, pipeline)
def queued_run(world):
    _, schedule_state, _ = failed_last_time(world)
    world.transaction().put(schedules.schedule_states, "first", replace(schedule_state, queued=True))
    return ("first",)


given(retention.collect_before_upgrade, LAST_STAGE[:16], state=pipeline)


@case(retention.collect, pipeline)
def old_pipeline(world):
    world.end_running(TaskState.FAILED)
    world.remove("first")
    world.pass_time(86400 * 8)
    return finish(retention.find_collectable(world.view)), dependencies.version(world.view)


@case(dependencies.continue_reviews, pipeline)
def failure_on_its_way(world):
    world.call(reconciler.report, *first_job_fails(world))
    for _ in range(10):
        world.call(dependencies.continue_reviews)
    return ()


@case(blobs.recount)
def references_to_count(world):
    world.call(job_commands.submit, many_files(world))
    return ()


@case(job_commands.force_apply)
@case(job_commands.apply)
def most_jobs_for_one_command(_):
    return (tuple(spec(f"new-{number}") for number in range(change_record.MAX_WRITES // 16)),)


given(dependencies.is_unsettled, "first", state=pipeline)
given(large_changes.begin_jobs, "apply", (bytes(8000),) * edits.MAX_AT_ONCE)
given(large_changes.begin_removal, "remove_secret", "unused", state=pipeline)


@case(large_changes.define_jobs, pipeline)
def jobs_after_a_whole_stage(world):
    new = [spec(f"new-{number}", after=LAST_STAGE) for number in range(STAGE)]
    return world.begin_apply(*new), tuple(
        map(edits.Edit, next(large_changes.batches(new, partial(job_commands.writes_for, world.view))))
    )


@case(large_changes.outcome)
def ended_change(world):
    world.await_change(change_id := world.begin_apply(spec("new")))
    return (change_id,)


@case(large_changes.end)
def largest_change(world):
    return world.call(large_changes.begin_jobs, "apply", (bytes(8000),) * edits.MAX_AT_ONCE), None


@case(large_changes.decide_run, pipeline)
def due_run(world):
    return change_record.start(world.transaction(), "run_schedule", "first").id, True


@case(large_changes.run_jobs, pipeline)
def stopped_jobs(world):
    names = next(large_changes.batches(LAST_STAGE, partial(schedules.writes_for, world.view)))
    for name in names:
        jobs.save(world.transaction(), replace(world.job(name), state=jobs.JobState.STOPPED))
    return due_run(world)[0], names


@case(large_changes.accept_rerun, pipeline)
def rerun_of_a_failed_pipeline(world):
    world.end_running(TaskState.FAILED)
    return (world.call(large_changes.begin_rerun, "first", None),)


@cache
def long_history():
    """A job that keeps the most iterations, the oldest of which had a thousand slots."""
    world = World()
    world.register("a", cores=1000)
    for slots in (1000, *[1] * specs.MAX_KEEP_RUNS):
        world.start(slots=slots, keep_runs=specs.MAX_KEEP_RUNS)
        for _, task in list(world.view.find(tasks.live_by_node)):
            world.report(task, TaskState.SUCCEEDED)
    return world


given(history.select, "job@1", state=long_history)
given(history.remove_iteration, "job", 1, state=long_history)
given(history.prune, tuple(("job", number) for number in range(1, 9)), state=long_history)
given(job_views.history_page, "job", None, state=long_history)
given(job_views.task_page, "job@1", None, state=long_history)
given(job_commands.remove, "job", state=long_history)
given(fetches.latest_fetch, "job")
given(fetches.record_fetch, "job", fetches.Fetch(1, "folder", bytes(specs.MAX_SLOTS // 8)))


@case(bound_jobs.bind, pipeline)
def job_to_bind(world):
    world.call(sessions.begin, "s-map", SECOND)
    return "s-map", "first", 1


@case(bound_jobs.stop_abandoned, pipeline)
def abandoned_job(world):
    world.call(bound_jobs.bind, *job_to_bind(world))
    world.call(closing.close, "s-map")
    return ("s-map",)


@case(history.prune, long_history)
def iteration_to_delete(world):
    world.call(history.remove_iteration, "job", 1)
    return ((("job", 1),),)


@case(job_views.ended_page, full_node)
def ended_slots(world):
    world.start("wide", slots=job_views.PAGE)
    for task in [task for task in world.running() if task.job == "wide"]:
        world.report(task, TaskState.SUCCEEDED)
    return "wide", 1, 0


@case(job_views.story)
def most_attempts(world):
    task = world.task_of()
    for attempt in range(2, specs.MAX_RETRIES + 2):
        world.transaction().put(tasks.tasks, str(attempt), replace(task, id=str(attempt), attempt=attempt))
    return (task.id,)


@case(confinement.is_confined)
def task_on_a_manager(world):
    return (world.task_of().id,)


@case(job_views.task_location)
def one_task(world):
    return world.task_of().id, None


@case(secrets.listing)
def many_secrets(world):
    for number in range(20_000):
        world.transaction().put(secrets.secrets, str(number), secrets.Secret(b"", 1))
    return ()


@case(registries.log_out)
def one_login(world):
    world.call(registries.log_in, "example.test", registries.Login("ada", "password"))
    return ("example.test",)


class Rows:
    """Counts the rows that are touched. A write counts as ten reads, which is about how much longer it takes."""

    MOST = 25_000
    """For one command, or a query between two pauses. It is about 20 ms of work."""

    MOST_IF_ATOMIC = 25 * kv.MAX_ATOMIC
    """For the cases named `atomic_…`. Users rely on that many keys being deleted at once, so it may take longer."""

    def __init__(self, monkeypatch):
        self._touched = 0
        get, write = View.get, State.write
        monkeypatch.setattr(View, "get", lambda *arguments: self._add(1) or get(*arguments))
        monkeypatch.setattr(State, "write", lambda *arguments: self._add(10) or write(*arguments))

    def _add(self, rows):
        self._touched += rows

    def take(self):
        """The count since the last call."""
        touched, self._touched = self._touched, 0
        return touched
