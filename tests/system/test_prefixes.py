"""Two teams share a cluster, and neither can see, change or delete what is the other's."""

import json
import secrets
from functools import partial

import pytest

import statemachine as sm
from statemachine.protocol.requests.store import NextChanges, NextEntries, Scan
from statemachine.protocol.rpc import ask
from statemachine.replica.watch import history
from tests.errors import raises_code
from tests.system.harness import TIMEOUT, eventually


class Team:
    """A writer with a prefix of its own, who may also read what is under `shared`."""

    def __init__(self, node, root, name):
        self.name, self.prefix, self.shared = f"{root}-{name}", f"{root}/{name}/", f"{root}/shared/"
        self.cli = node.as_user("writer", self.name, ("--prefix", self.prefix, "--read-prefix", self.shared))
        self.file = node.data_dir.parent / f"{self.name}.json"
        self.client = self.cli.connect(timeout=TIMEOUT)
        self.kv = self.client.kv

    def __truediv__(self, name):
        return self.prefix + name


@pytest.fixture(scope="module")
def teams(shared):
    node, root = shared.nodes[0], f"teams-{secrets.token_hex(4)}"
    red, blue = Team(node, root, "red"), Team(node, root, "blue")
    with red.client, blue.client:
        yield root, red, blue


@pytest.fixture
def owner(node, teams):
    with node.connect() as client:
        yield client
        client.kv.delete_prefix(teams[0])


@pytest.fixture
def red(teams, owner):
    return teams[1]


@pytest.fixture
def blue(teams, owner):
    return teams[2]


def keys_of(entries):
    return [entry.key for entry in entries]


def assert_all_refused(code, *attempts):
    for attempt in attempts:
        with raises_code(code):
            attempt()


def enter(context):
    with context:
        pass


def test_a_team_sees_only_its_own_keys_in_listings_counts_and_the_past(owner, red, blue):
    for key in (red / "1", red / "2", red.shared + "x", blue / "1", blue / "gone", red.prefix[:-1]):
        then = owner.kv.put(key, "old")
    owner.kv.transact({red / "2": None, blue / "gone": None, blue / "1": "new"})
    own = [red / "1", red.shared + "x"]

    assert keys_of(red.kv.list()) == own
    assert keys_of(red.kv.list(reverse=True, limit=1)) == own[1:]
    assert keys_of(red.kv.list(after=own[0], limit=1)) == own[1:]
    assert keys_of(red.kv.list(revision=then)) == [red / "1", red / "2", red.shared + "x"]
    assert (red.kv.count(), red.kv.count(revision=then), blue.kv.count()) == (2, 3, 2)
    assert_all_refused(
        "outside_prefixes",
        partial(red.kv.get, blue / "1"),
        partial(red.kv.get, blue / "absent"),
        partial(red.kv.get, blue / "1", stale=True),
        partial(red.kv.get, blue / "gone", revision=then),
        partial(red.kv.list, blue.prefix),
        partial(red.kv.count, blue.prefix),
    )


def test_paging_backward_ends_without_an_error_at_a_key_that_equals_the_prefix(red):
    red.kv.put(red.prefix, "")

    assert keys_of(red.kv.list(reverse=True, limit=1)) == [red.prefix]
    assert red.kv.list(reverse=True, limit=1, after=red.prefix) == []


async def test_the_scans_and_watches_of_release_0_1_are_narrowed_too(owner, red, blue):
    start = owner.kv.put(blue / "k", "") - 1
    owner.kv.transact(dict.fromkeys(own := [red / "k", red.shared + "k"], ""))

    async with sm.connect_async(credentials=red.file) as client:
        await client.kv.get(own[0])  # A watch does not wait for its manager to catch up, as a read does.
        changes = await client._caller.request(NextChanges("", start, 0))
        with await client._caller.cursor(Scan("", "")) as (channel, cursor):
            pages = [await ask(channel, NextEntries(cursor)) for _ in own]

    assert keys_of(changes.changes) == own
    assert [(keys_of(page.entries), page.more) for page in pages] == [(own[:1], True), (own[1:], False)]


def test_a_teams_watch_and_mirror_show_only_its_own_keys(teams, red, blue):
    start = blue.kv.put(blue / "1", "private")
    red.kv.put(red / "1", "first")
    changes, mirror = red.kv.watch(), red.kv.mirror()
    assert next(changes).key == red / "1"

    blue.kv.transact({blue / str(number): "private" for number in range(2 * history.BLOCK)})
    blue.kv.delete(blue / "1")
    red.kv.put(red / "2", "second")

    assert next(changes).key == red / "2"
    resumed = red.kv.watch(teams[0], after_revision=start - 1)  # No other watch has this range, so history is searched.
    assert keys_of([next(resumed), next(resumed)]) == [red / "1", red / "2"]
    eventually(lambda: red / "2" in mirror)
    assert dict(mirror) == {red / "1": b"first", red / "2": b"second"}
    assert_all_refused(
        "outside_prefixes",
        lambda: next(red.kv.watch(blue.prefix)),
        lambda: next(red.kv.watch(blue.prefix, after_revision=start - 1)),
        lambda: red.kv.mirror(blue.prefix),
    )


def test_a_team_cannot_change_or_delete_other_keys_and_a_wider_delete_does_nothing(owner, teams, red, blue):
    for key in (red / "k", blue / "k", red.shared + "k"):
        owner.kv.put(key, "1")
    before = owner.kv.list(teams[0])

    for key in (blue / "k", red.shared + "k"):
        assert_all_refused(
            "outside_prefixes",
            partial(red.kv.put, key, "2"),
            partial(red.kv.put, key, "2", ttl=1),
            partial(red.kv.delete, key),
            partial(red.kv.increment, key),
            partial(red.kv.delete_prefix, key),
            partial(red.kv.transact, {red / "k": "2", key: None}),
        )
    assert_all_refused(
        "outside_prefixes",
        partial(red.kv.delete_prefix, teams[0]),
        partial(red.kv.transact, {red / "k": "2"}, if_revisions={blue / "k": 0}),
        partial(red.kv.transact, {red / "k": "2"}, if_values={blue / "k": "1"}),
    )

    assert owner.kv.list(teams[0]) == before
    assert red.kv.transact({red / "k": "2"}, if_values={red.shared + "k": "1"})
    assert red.kv.put(red / "brief", "", ttl=60) and red.kv.increment(red / "k") == 3
    assert red.kv.delete_prefix(red.prefix) == 2


def test_a_teams_export_has_all_of_its_keys_with_their_ttls_and_no_others(owner, red, blue):
    red.kv.put(red / "brief", "1", ttl=600)
    owner.kv.put(red.shared + "brief", "2", ttl=600)
    blue.kv.put(blue / "k", "private")

    _, *lines = map(json.loads, red.cli.run("kv", "export").stdout.splitlines())

    assert [(line["key"], line["ttl"] > 500) for line in lines] == [(red / "brief", True), (red.shared + "brief", True)]


def test_an_import_whose_last_key_is_outside_the_prefixes_changes_nothing(red):
    names = [*(red / str(number) for number in range(1000)), red.shared + "k"]
    lines = [json.dumps({"key": name, "value": ""}) for name in names]

    red.cli.fails("outside_prefixes", "kv", "import", "-", input="\n".join(lines), naming=names[-1:])

    assert red.kv.count() == 0
    red.cli.run("kv", "import", "-", input="\n".join(lines[:-1]))
    assert red.kv.count() == 1000


def test_an_election_outside_the_prefixes_is_refused_before_its_block_runs(red):
    with raises_code("outside_prefixes"), red.client.elect(red.shared + "leader", lambda held: None):
        pytest.fail("the program would never be elected, and would not know")


def test_a_team_takes_only_its_own_locks_and_cannot_use_anothers_session(red, blue):
    with blue.client.lock(blue / "lock") as theirs, red.client.lock(red / "lock") as own:
        red.kv.put(red / "k", "", if_held=own, session=own)

        assert_all_refused(
            "outside_prefixes",
            lambda: enter(red.client.lock(blue / "lock", timeout=0)),
            lambda: enter(red.client.lock(red.shared + "lock")),
            partial(red.kv.put, red / "k", "", if_held=theirs),
            partial(red.kv.put, red / "k", "", session=theirs),
        )

    assert red.kv.get(red / "k") is None


def test_a_team_cannot_see_revoke_or_join_anothers_locks_semaphores_or_barriers(owner, red, blue):
    with (
        blue.client.lock(blue / "lock") as theirs,
        red.client.semaphore(red / "pool", 2) as own,
        owner.lock(red.shared + "lock", shared=True),
    ):
        assert [lock.name for lock in red.client.locks.list()] == [red / "pool", red.shared + "lock"]
        assert_all_refused(
            "outside_prefixes",
            partial(red.client.locks.list, blue.prefix),
            partial(red.client.locks.inspect, blue / "lock"),
            lambda: next(red.client.locks.watch(blue / "lock")),
            partial(red.client.locks.revoke, blue / "lock", token=theirs.token),
            partial(red.client.locks.revoke, red.shared + "lock"),
            lambda: enter(red.client.lock(blue / "lock", shared=True, timeout=0)),
            lambda: enter(red.client.semaphore(blue / "pool", 2)),
            lambda: red.client.barrier(blue / "start", 1).wait(),
        )

        blue.kv.put(blue / "k", "", if_held=theirs)
        assert [holder.token for holder in red.client.locks.inspect(red / "pool").holders] == [own.token]


def test_a_team_can_wait_at_its_own_barrier_and_watch_its_own_election(red):
    red.client.barrier(red / "start", 1).wait()
    with pytest.raises(sm.Timeout):
        red.client.barrier(red / "start", 2).wait(timeout=0.2)
    states = red.client.locks.watch(red / "leader")
    assert next(states).holders == ()

    with red.client.elect(red / "leader", lambda held: held.lost.wait(), value="here"):
        assert [(holder.user, holder.value) for holder in next(states).holders] == [(red.name, "here")]

    assert next(states).holders == ()


def test_a_team_cannot_fill_or_empty_anothers_queue(red, blue):
    blue.client.queue(blue / "mail").put(b"private")

    for name in (blue / "mail", red.shared + "mail"):
        queue = red.client.queue(name)
        assert_all_refused("outside_prefixes", partial(queue.put, b"spam"), partial(enter, queue.take(timeout=0)))

    with blue.client.queue(blue / "mail").take(timeout=0) as item:
        assert (item.value, item.attempt) == (b"private", 1)
    with pytest.raises(sm.Timeout):
        enter(blue.client.queue(blue / "mail").take(timeout=0))


@pytest.mark.thorough
def test_a_team_sees_nothing_else_of_the_cluster(red):
    commands = ["job ls", "job logs x", "node ls", "disk ls", "events", "config ls", "image ls", "user ls", "status"]

    for command in commands:
        red.cli.fails("denied", *command.split(), naming=[red.name])


def test_the_command_line_lists_a_users_prefixes_and_a_teams_own_keys(node, red, blue):
    blue.kv.put(blue / "k", "")
    red.cli.run("kv", "put", red / "k", "v")

    assert [each["key"] for each in red.cli.json("kv", "ls")] == [red / "k"]
    listed = {user["name"]: (user["prefixes"], user["read_prefixes"]) for user in node.json("user", "ls")}
    assert listed[red.name] == ([red.prefix], [red.shared])
    assert f"{red.prefix} {red.shared}" in " ".join(node.run("user", "ls").stdout.split())


def test_a_reader_with_a_prefix_still_only_reads(owner, red, tmp_path):
    owner.users.add(f"{red.name}-reader", role="reader", output=tmp_path / "file", prefixes=[red.prefix])
    red.kv.put(red / "k", "v")

    with sm.connect(credentials=tmp_path / "file") as reader:
        assert keys_of(reader.kv.list()) == [red / "k"]
        assert_all_refused("denied", partial(reader.kv.put, red / "k", ""))


@pytest.mark.parametrize("prefixes", ["billing/", [], [""], [b"billing/"], ["\udcff"], 7])
def test_a_mistake_in_the_prefixes_adds_no_user(owner, tmp_path, prefixes):
    with raises_code("invalid"):
        owner.users.add("mistaken", role="writer", output=tmp_path / "file", prefixes=prefixes)

    assert "mistaken" not in [user.name for user in owner.users.list()] and not (tmp_path / "file").exists()


@pytest.mark.thorough
def test_a_team_follows_a_rotation_and_a_failover_and_stays_within_its_prefixes(cluster):
    cluster.form(3)
    leader = cluster.leader()
    red = Team(leader, "teams", "red")
    first_authority = json.loads(red.file.read_text())["authority"]

    with red.client, red.client.lock(red / "lock", ttl=60) as held:
        with leader.connect() as owner:
            owner.kv.put("other", "private")
            owner.ca.rotate(timeout=TIMEOUT)
        eventually(lambda: first_authority not in json.loads(red.file.read_text())["authority"])
        leader.kill()
        red.kv.put(red / "k", "", if_held=held)

        assert keys_of(red.kv.list()) == [red / "k"]
        assert_all_refused("outside_prefixes", partial(red.kv.put, "other", ""))
