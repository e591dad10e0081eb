"""Clients that come with credentials."""

import asyncio
import contextlib
import json
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import statemachine as sm
from statemachine.model.cluster import join
from tests.system.harness import RAFTCTL, TIMEOUT
from tests.system.library.rigs import add_user

ROLES = ["reader", "writer", "operator", "admin"]


def is_allowed(action):
    with contextlib.suppress(sm.Denied):
        action()
        return True
    return False


def test_a_user_is_added_listed_used_and_removed_from_the_command_line(node, client, key, tmp_path):
    path = tmp_path / "user.json"

    def remotely(*args, **env):
        return subprocess.run([RAFTCTL, *args], env=node.env | env, capture_output=True, text=True, timeout=TIMEOUT)

    client.kv.put(key, "10")
    node.run("user", "add", key, "--role", "reader", "--output", path)

    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert {user["name"]: user["role"] for user in node.json("user", "ls")}[key] == "reader"
    assert remotely("--credentials", path, "kv", "get", key).stdout == "10"
    node.run("user", "rm", key)
    refusal = remotely("kv", "get", key, RAFTCTL_CREDENTIALS=str(path))
    assert refusal.returncode == 1
    assert "has been removed" in refusal.stderr


@pytest.mark.parametrize("role", ROLES)
def test_a_role_allows_what_those_below_it_do_and_none_reaches_the_clusters_secrets(replicas, tmp_path, role):
    with sm.connect(credentials=add_user(replicas.bootstrap(), role, tmp_path)[1]) as user:

        def lock():
            with user.lock("migrations"):
                pass

        def watch_join_codes():
            user._runner.run(lambda: anext(user._inner._caller.watch(join.codes, "")))

        actions = {
            "reader": [lambda: user.kv.get("rate"), user.kv.list, user.kv.mirror, user.nodes.list, user.jobs.list],
            "writer": [lambda: user.kv.put("rate", "1"), lambda: user.kv.delete("rate"), lock],
            "operator": [lambda: user.jobs.submit(sm.Job(name="j", command=["true"])), lambda: user.jobs.stop("j")],
            "admin": [user.users.list, user.nodes.invite, lambda: add_user(user, "reader", tmp_path)],
        }

        for needed, group in actions.items():
            assert {is_allowed(action) for action in group} == {ROLES.index(role) >= ROLES.index(needed)}, needed
        assert not is_allowed(lambda: user.save_snapshot(tmp_path / "backup"))
        assert not is_allowed(watch_join_codes)


async def test_a_refused_call_does_not_fail_the_others_in_its_batch(client, key, tmp_path):
    async with sm.connect_async(credentials=add_user(client, "writer", tmp_path)[1]) as user:
        calls = user.kv.put(f"{key}/a", "1"), user.users.remove("nobody"), user.kv.put(f"{key}/b", "2")
        outcomes = await asyncio.gather(*calls, return_exceptions=True)

    assert [type(outcome) for outcome in outcomes] == [int, sm.Denied, int]
    assert [entry.value for entry in client.kv.list(key)] == [b"1", b"2"]


def test_revocation_bites_at_once_on_an_open_link_and_an_open_watch(client, key, tmp_path):
    name, credentials = add_user(client, "writer", tmp_path)
    with ThreadPoolExecutor() as pool, sm.connect(credentials=credentials) as user:
        user.kv.put(key, "public")
        changes = user.kv.watch(key)
        assert next(changes).value == b"public"
        upcoming = pool.submit(next, changes)

        client.users.remove(name)
        client.kv.put(key, "private")

        assert not is_allowed(lambda: user.kv.get(key))
        assert not is_allowed(lambda: user.kv.put(key, "mine"))
        assert not is_allowed(lambda: upcoming.result(TIMEOUT))


@pytest.mark.thorough
def test_a_client_and_its_watch_move_on_when_their_only_known_gateway_is_frozen_or_killed(replicas, cluster):
    owner = replicas.bootstrap(app=None)
    replicas.join(owner, "b", app=None)
    gateway = cluster.node()
    gateway.join(cluster.node(data_dir=replicas.root / "a"))
    _, path = add_user(owner, "writer", cluster.root)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"managers": [gateway.address]}))

    for fault in (gateway.pause, gateway.kill):
        gateway.resume()
        with sm.connect(credentials=path, timeout=TIMEOUT) as user:
            user.kv.put("gateway", "well")
            changes = user.kv.watch()
            assert next(changes).value == b"well"

            fault()
            user.kv.put("gateway", "gone")

            assert next(changes).value == b"gone"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_credentials_work_as_windows_saves_them(client, key, tmp_path, encoding):
    _, path = add_user(client, "reader", tmp_path)
    client.kv.put(key, "10")

    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")

    with sm.connect(credentials=path) as user:
        assert user.kv.get(key).value == b"10"


def test_damaged_credentials_are_refused_by_name(client, tmp_path):
    _, path = add_user(client, "reader", tmp_path)
    text, another = path.read_text(), json.loads(add_user(client, "reader", tmp_path)[1].read_text())
    fields = [("key", "x"), ("key", another["key"]), ("certificate", ""), ("authority", "é"), ("authority", "")]
    fields += [("managers", []), ("managers", ["a:b:c d"]), ("managers", 7), ("format", 2)]

    for damaged in ["", "[]", text[:300], *(json.dumps(json.loads(text) | {name: value}) for name, value in fields)]:
        path.write_text(damaged)
        with pytest.raises(sm.Invalid, match=path.name):
            sm.connect(credentials=path)
