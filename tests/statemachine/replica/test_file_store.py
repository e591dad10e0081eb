"""The file store on the simulated cluster: acceptance, repair, changes of managers, collection and access."""

import asyncio
from random import Random

import pytest
from msgspec.structs import replace

import statemachine as sm
from statemachine.client.files import throttle
from statemachine.client.files.throttle import IN_FLIGHT, Throttle
from statemachine.client.files.upload import uploaded
from statemachine.client.jobspec import shipping
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import Connection
from statemachine.kernel import SECOND
from statemachine.kernel.encoding.records import encode
from statemachine.model.files import manifest, sets, views
from statemachine.model.jobs import commands as job_commands, tasks
from statemachine.model.jobs.spec import JobSpec
from statemachine.protocol.requests import files as requests, store as store_requests
from statemachine.protocol.rpc import ask
from statemachine.replica.api import backup
from statemachine.replica.files import handlers, replicator
from statemachine.testing import LocalCluster
from statemachine.testing.simulator.workloads.files import file_set, read_back, submit
from tests.errors import raises_code
from tests.statemachine.simulated import followers, isolate, leaders_view, runners

CONTENTS = [Random(number).randbytes(50_000) for number in range(6)]
FILES = file_set(*CONTENTS)
ROOT, PAGE, BLOCK, *_ = FILES.listings


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(sets, "GRACE", 20 * SECOND)
    monkeypatch.setattr(sets, "RESUME_WINDOW", 40 * SECOND)


def has_copy(node, packed=FILES):
    return packed.listings.items() <= node.disk.blocks.blocks.items()


def holders(cluster):
    return set(leaders_view(cluster).get(sets.sets, ROOT).holders)


def store_everywhere(cluster):
    cluster.complete(submit(cluster.caller(cluster.leader()), "job", FILES))
    cluster.await_(lambda: len(holders(cluster)) == len(cluster.managers()))


def crash(cluster, node):
    node.crash()
    cluster.world.run(0.1)


def damage(cluster, node, address=BLOCK):
    crash(cluster, node)
    node.disk.blocks.blocks[address] = b"damaged"
    node.start()


def read(cluster, node):
    return cluster.complete(read_back(cluster.caller(node), "job", FILES.files), 120)


def files_check(cluster):
    cluster.await_(cluster.leader)
    status = cluster.complete(cluster.client(cluster.leader()).status())
    return next(check.detail for check in status.checks if check.name == "files")


def test_a_job_is_accepted_only_once_a_majority_has_synced_its_files(cluster):
    leader = cluster.leader()
    cluster.complete(submit(cluster.caller(leader), "job", FILES))
    for node in cluster.managers():
        node.crash()
        node.disk.blocks.lose_unsynced()

    assert sum(map(has_copy, cluster.managers())) >= 2


def test_a_spec_cannot_refer_to_files_that_were_only_announced(cluster):
    caller, spec = cluster.caller(), JobSpec("job", ("work",), stored_files=FILES.files)
    with pytest.raises(sm.NotFound):
        cluster.complete(caller.call(job_commands.submit, spec))
    cluster.complete(caller.call(sets.announce, ROOT, FILES.files.size))

    with raises_code("files_not_replicated"):
        cluster.complete(caller.call(job_commands.submit, spec))


def test_one_full_manager_is_reported_and_catches_up_once_it_has_room(cluster):
    full = followers(cluster)[0]
    full.disk.blocks.capacity = 100_000
    cluster.complete(submit(cluster.caller(cluster.leader()), "job", FILES))

    assert "not every manager has the files of job" in files_check(cluster)
    assert read(cluster, full) == CONTENTS
    full.disk.blocks.capacity = 2**30
    cluster.await_(lambda: len(holders(cluster)) == 3)
    assert has_copy(full)


@pytest.mark.parametrize("is_gateway_full", [True, False])
def test_a_full_store_refuses_the_job_and_frees_what_was_uploaded(cluster, short_grace, is_gateway_full):
    full = [cluster.leader(), followers(cluster)[0]] if is_gateway_full else followers(cluster)
    for node in full:
        node.disk.blocks.capacity = 100_000

    with raises_code("file_store_full") as refusal:
        cluster.complete(submit(cluster.caller(cluster.leader()), "job", FILES))

    assert any(node.name in str(refusal.value) for node in full)
    cluster.await_(lambda: not any(node.disk.blocks.blocks for node in cluster.managers()), 30)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_full_gateway_passes_an_upload_on_to_a_manager_with_room(cluster, is_resumed):
    gateway, others = cluster.leader(), followers(cluster)
    gateway.disk.blocks.capacity = 0
    if is_resumed:
        others[0].disk.blocks.blocks |= {address: FILES.listings[address] for address in (ROOT, PAGE, BLOCK)}

    cluster.complete(submit(cluster.caller(gateway), "job", FILES), 30)

    assert all(map(has_copy, others)) and read(cluster, gateway) == CONTENTS


def test_a_full_gateway_does_not_depend_on_a_frozen_manager(form):
    cluster = form(5)
    (gateway := cluster.leader()).disk.blocks.capacity = 0
    min(followers(cluster), key=lambda node: node.name).loop.paused = True

    cluster.complete(submit(cluster.caller(gateway), "job", FILES), 30)

    assert len(holders(cluster)) == 3


def test_a_later_releases_files_are_not_collected(form, monkeypatch):
    store_everywhere(cluster := form(1))
    crash(cluster, node := cluster.leader())
    monkeypatch.setattr(manifest, "FORMAT", manifest.FORMAT - 1)
    node.start()

    cluster.await_(lambda: "Upgrade raftctl" in files_check(cluster))
    cluster.world.run(20)
    assert has_copy(node)


def test_an_upload_continues_through_another_gateway(cluster):
    caller = cluster.caller()
    work = cluster.clients.create_task(submit(caller, "job", FILES))
    cluster.await_(lambda: any(len(node.disk.blocks.blocks) > 2 for node in cluster.managers()))
    gateway = max(cluster.managers(), key=lambda node: len(node.disk.blocks.blocks))
    gateway.crash()
    cluster.await_(work.done)

    work.result()
    assert all(has_copy(node) for node in cluster.managers() if node is not gateway)


def test_a_frozen_manager_does_not_hold_up_an_upload(cluster):
    followers(cluster)[0].loop.paused = True

    cluster.complete(submit(cluster.caller(cluster.leader()), "job", FILES), 20)

    assert len(holders(cluster)) == 2


def test_more_uploads_than_a_gateway_can_buffer_take_turns(form, monkeypatch):
    monkeypatch.setattr(handlers, "_PARTIAL_BLOCKS", 2)
    monkeypatch.setattr(throttle, "_FAST", 0)
    cluster = form(1)

    cluster.complete(submit(cluster.caller(), "job", FILES), 10)

    assert has_copy(cluster.leader())


def test_files_that_a_job_already_has_in_the_state_stay_there(attended, tmp_path, monkeypatch):
    """Release 0.1 kept far more in the state, and an upgrade must not make such a job count as changed."""
    cluster = attended(1)
    client, job = cluster.client(), sm.Job(name="job", command="true", files=[tmp_path / "data"])
    (tmp_path / "data").write_bytes(CONTENTS[0])
    cluster.complete(client.jobs.apply(job))
    monkeypatch.setattr(shipping, "SMALL_SET", (1, 1000))

    assert [change.action for change in cluster.complete(client.jobs.apply(job))] == ["none"]
    assert views.needed_sets(leaders_view(cluster)) == {}
    (tmp_path / "data").write_bytes(CONTENTS[1])
    assert [change.action for change in cluster.complete(client.jobs.apply(job))] == ["update"]
    assert list(views.needed_sets(leaders_view(cluster)).values()) == [["job"]]


def test_a_manager_that_was_down_and_a_new_one_catch_up(cluster):
    crash(cluster, late := followers(cluster)[0])
    cluster.complete(submit(cluster.caller(cluster.leader()), "job", FILES))
    late.start()
    new = cluster.complete(cluster.join(cluster.leader()))

    cluster.await_(lambda: len(holders(cluster)) == 4)
    assert has_copy(late) and has_copy(new)


@pytest.mark.parametrize("address", [ROOT, PAGE, BLOCK], ids=["manifest", "page", "content"])
def test_a_damaged_block_is_never_served_and_is_replaced(cluster, address):
    store_everywhere(cluster)
    damage(cluster, node := followers(cluster)[0], address)

    assert read(cluster, node) == CONTENTS
    cluster.await_(lambda: has_copy(node))


def test_a_scrub_finds_damage_that_nobody_reads(form, monkeypatch):
    monkeypatch.setattr(replicator, "SCRUB_INTERVAL", 10)
    store_everywhere(cluster := form())
    (node := followers(cluster)[0]).disk.blocks.blocks[BLOCK] = b"damaged"

    cluster.await_(lambda: has_copy(node))


def test_files_that_no_manager_has_are_reported_until_they_are_uploaded_again(form):
    store_everywhere(cluster := form(1))
    damage(cluster, node := cluster.leader())

    with raises_code("files_missing"):
        read(cluster, node)
    cluster.await_(lambda: not holders(cluster))
    assert "no manager has the files of job" in files_check(cluster)

    async def upload():
        async with uploaded(cluster.caller(), "job", FILES):
            pass

    cluster.complete(upload())
    assert read(cluster, node) == CONTENTS


def test_a_read_says_so_if_the_only_holders_do_not_answer(cluster):
    leader, (holder, other) = cluster.leader(), followers(cluster)
    other.disk.blocks.capacity = 0
    cluster.complete(submit(cluster.caller(leader), "job", FILES))
    damage(cluster, leader)
    isolate(cluster, holder)

    with raises_code("files_unreachable") as refusal:
        read(cluster, other)

    assert holder.name in str(refusal.value)


@pytest.mark.parametrize("change", ["demote", "remove"])
def test_the_last_copy_is_not_given_up_with_its_manager(attended, change):
    cluster = attended(1)
    store_everywhere(cluster)
    first, new = cluster.leader(), cluster.complete(cluster.join(cluster.leader()))
    new.disk.blocks.capacity = 0
    new.disk.blocks.blocks.clear()
    cluster.await_(lambda: len(first.member.engine.voters) == 2)
    leave = getattr(cluster.client(new).nodes, change)

    with raises_code("last_copy_of_files"):
        cluster.complete(leave(first.name))

    new.disk.blocks.capacity = 2**30
    cluster.await_(lambda: len(holders(cluster)) == 2)
    cluster.complete(leave(first.name))
    assert read(cluster, new) == CONTENTS


def test_only_the_blocks_that_no_job_needs_are_collected(attended, short_grace):
    cluster, other = attended(), file_set(CONTENTS[0], b"its own")
    store_everywhere(cluster)
    client = cluster.client()
    cluster.complete(submit(cluster.caller(), "other", other))
    cluster.complete(client.jobs.wait("job"))
    cluster.complete(client.jobs.remove("job"))

    cluster.await_(lambda: all(node.disk.blocks.blocks == other.listings for node in cluster.managers()), 40)


def files_in_backup(data):
    """Return a backup's format, its blocks with their addresses, and its whole sets."""
    pages = backup.read_pages(lambda offset, size: data[offset : offset + size], (), "the backup")
    header, _ = backup.read_header(pages), list(backup.read_state(pages))
    found = list(backup.read_files(pages))
    blocks = sorted((each.address, each.data) for each in found if isinstance(each, backup.SavedBlock))
    return header.format, blocks, {root for each in found for root in getattr(each, "manifests", ())}


def damage_everywhere(cluster):
    for node in cluster.managers():
        node.disk.blocks.blocks[BLOCK] = b"damaged"
        node.member.files._own._recent.clear()


def test_a_backup_has_each_block_once_and_keeps_the_rest_if_no_manager_has_one(cluster, tmp_path):
    other, path = file_set(CONTENTS[1], b"its own"), tmp_path / "backup"
    cluster.complete(cluster.client().save_snapshot(path))
    assert files_in_backup(path.read_bytes()) == (1, [], set())
    store_everywhere(cluster)
    cluster.complete(submit(cluster.caller(), "other", other))
    damage_everywhere(cluster)
    path.write_bytes(b"")

    with pytest.warns(RuntimeWarning, match=r": job\."):
        cluster.complete(cluster.client().save_snapshot(path))

    rest = sorted(block for block in (FILES.listings | other.listings).items() if block[0] != BLOCK)
    assert files_in_backup(path.read_bytes()) == (2, rest, {other.files.manifest})


def test_a_backup_that_lacks_files_does_not_replace_an_earlier_one(cluster, tmp_path):
    client, path = cluster.client(), tmp_path / "backup"
    store_everywhere(cluster)
    for _ in range(2):
        cluster.complete(client.save_snapshot(path))
    earlier = path.read_bytes()
    damage_everywhere(cluster)

    with raises_code("backup_incomplete") as refusal:
        cluster.complete(client.save_snapshot(path))

    assert ": job." in str(refusal.value)
    assert path.read_bytes() == earlier
    assert list(tmp_path.iterdir()) == [path]


def test_a_slow_backup_fetches_files_from_other_managers_although_their_job_has_been_removed(attended, short_grace):
    cluster = attended()
    (full := followers(cluster)[0]).disk.blocks.capacity = 0
    cluster.complete(submit(cluster.caller(cluster.leader()), "job", FILES))
    cluster.complete((client := cluster.client()).jobs.wait("job"))
    cluster.world.run(25)

    async def save():
        with await cluster.caller(full).cursor(store_requests.Backup()) as (channel, cursor):
            await client.jobs.remove("job")
            await asyncio.sleep(50)
            data = b""
            while (more := await ask(channel, store_requests.NextBytes(cursor))) != b"":
                data += more or b""
            return data

    assert files_in_backup(cluster.complete(save(), 120)) == (2, sorted(FILES.listings.items()), {ROOT})
    cluster.await_(lambda: not any(node.disk.blocks.blocks for node in cluster.managers()), 40)


def test_an_upload_is_kept_while_its_client_lives_and_collected_afterwards(form, short_grace):
    cluster = form(1)

    async def upload_and_wait():
        async with uploaded(cluster.caller(), "job", FILES):
            await asyncio.sleep(50)

    cluster.complete(upload_and_wait())
    assert has_copy(cluster.leader())
    cluster.await_(lambda: not cluster.leader().disk.blocks.blocks, 50)


def test_a_set_that_lies_about_a_hash_is_refused(cluster):
    """Otherwise a job could be given another's file from a node's cache, for knowing only its SHA-256."""
    page = manifest.decode_page(FILES.listings[PAGE])
    (part,), (other,) = (file.parts for file in page.files[:2])
    lie = encode(manifest.Page((replace(page.files[0], parts=(replace(part, digest=other.digest),)),)))
    root = encode(manifest.Manifest(manifest.FORMAT, (manifest.PageRef(manifest.address_of(lie), -1, -1),)))
    packed = file_set(CONTENTS[0])
    packed.files = replace(packed.files, manifest=manifest.address_of(root))
    packed.listings = {manifest.address_of(block): block for block in (root, lie, CONTENTS[0])}

    with raises_code("bad_manifest"):
        cluster.complete(submit(cluster.caller(), "job", packed))


def test_a_runner_reads_only_the_files_of_jobs_that_are_placed_on_it(attended):
    cluster, secret = attended(1, runners=1), file_set(b"secret")
    (runner,), caller = runners(cluster), cluster.caller()
    _, secret_page, secret_block = secret.listings

    async def submit_to(name, node, packed):
        async with uploaded(caller, name, packed):
            spec = JobSpec(name, ("work",), 1000, constraints=(("node", node.name),), stored_files=packed.files)
            await caller.call(job_commands.submit, spec)

    async def open_link():
        return (await runner.gateway_link.open_reader()).link

    def ask(request):
        return runner.loop.complete(own.request(request))

    own = Caller(lambda: Connection(open_link))
    cluster.complete(submit_to("other", cluster.leader(), secret))
    cluster.complete(submit_to("job", runner, FILES))
    cluster.await_(lambda: any(leaders_view(cluster).find(tasks.live_by_node, runner.name)))

    assert ask(requests.ReadBlock("job", 1, PAGE, BLOCK, 0, 10)) == CONTENTS[0][:10]
    for job, page in [("other", secret_page), ("job", secret_page), ("job", PAGE), ("job", None)]:
        with raises_code("not_on_this_runner"):
            ask(requests.ReadBlock(job, 1, page, secret_block, 0, 10))
    for request in (requests.ReadOwnBlock(secret_block, 0, 10), requests.FindMissingBlocks([secret_block])):
        with pytest.raises(sm.Denied):
            ask(request)


@pytest.mark.parametrize("bytes_per_second", [100_000, 2_000_000, 100_000_000])
def test_transfers_fill_a_link_without_keeping_other_traffic_waiting(form, bytes_per_second):
    cluster, waits, free_at = form(1), [], 0.0

    async def ask(_offset, size):
        nonlocal free_at
        now = asyncio.get_running_loop().time()
        free_at = max(free_at, now) + size / bytes_per_second
        waits.append(free_at - now)
        await asyncio.sleep(free_at - now + 0.005)
        return b"x" * size

    async def transfer(shared):
        for _ in range(3):
            await shared.read(ask, 0, manifest.MAX_BLOCK if bytes_per_second > 100_000 else 50_000)

    async def transfer_all():
        shared = Throttle()
        await asyncio.gather(*(transfer(shared) for _ in range(2 * IN_FLIGHT)))

    started = cluster.world.now
    cluster.complete(transfer_all())

    assert max(waits) < 0.6
    assert cluster.world.now - started < 0.1 + 1.2 * 18 * manifest.MAX_BLOCK / bytes_per_second


def test_a_local_cluster_stores_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "SMALL_SET", (1, 1000))
    (tmp_path / "data").write_bytes(CONTENTS[0])

    with LocalCluster() as cluster:
        cluster.leader.jobs.submit(sm.Job(name="job", command="true", files=[tmp_path / "data"]))

        missing = []
        cluster.leader.save_snapshot(tmp_path / "backup", files=False, on_missing_files=missing.extend)
        assert missing == ["job"]
