"""Unused images are removed from nodes and from the registry, and needed ones never are."""

import contextlib
import json
import os
import tarfile
import threading
import time

import pytest

from statemachine.model.containers import registries
from tests.system.containers.rigs import IMAGE, Hosts, fill_registry, finish, inside, push_variant, web
from tests.system.harness import TIMEOUT, Cluster, eventually
from tests.system.services.rigs import apply

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def two(tmp_path_factory, layout):
    with Cluster(tmp_path_factory.mktemp("collection")) as made, contextlib.closing(Hosts(made)) as hosts:
        fill_registry(manager := hosts.add("--node-ttl", "2m"), layout)
        yield manager, hosts.add(role="runner")


@pytest.fixture
def manager(two):
    return two[0]


def push_new(node, layout, name):
    """Push an image with a layer of its own, and return its name by digest."""
    push_variant(node, layout, members=[tarfile.TarInfo(os.urandom(8).hex())], name=name)
    [digest] = (each["digest"] for each in node.json("image", "ls") if each["name"] == name)
    return f"{name.partition(':')[0]}@{digest}"


def blobs(node):
    return {path.parent.name for path in node.data_dir.glob("disks/*/docker/registry/v2/blobs/sha256/*/*/data")}


def copies(manager, node):
    return {
        each["name"]: each["in_use"] for each in manager.json("image", "ls", "--nodes") if each["node"] == node.name
    }


def layers(node):
    return len(list(node.data_dir.glob("containers/containerd/*snapshotter*/snapshots/*")))


def prune(node):
    return {each["store"]: each["removed"] for each in node.json("image", "prune")}


def test_a_node_keeps_an_image_while_any_stored_job_names_it(two, manager, layout):
    runner, names = two[1], [f"cluster.local/copy:{tag}" for tag in ("former", "current", "scheduled", "removed")]
    former, current, scheduled, removed = names
    there = {"constraints": {"node": runner.name}}
    for name in names:
        push_new(manager, layout, name)
    for name in (former, current):
        apply(manager, web(image=name, stop={"grace": 0}, **there), "--wait")
    for name in (scheduled, removed):
        manager.run("job", "rm", finish(manager, image=name, **there)[0].job)
    apply(manager, {"name": "yearly", "image": scheduled, "schedule": "0 0 29 2 *"})
    eventually(lambda: copies(manager, runner) == dict.fromkeys(names, True) | {removed: False})
    eventually(lambda: layers(runner) == 6)  # The base, one for each image, and the running task's.

    assert prune(manager) == {"cluster.local": 0, manager.name: 0, runner.name: 1}

    assert (sorted(copies(manager, runner)), layers(runner)) == (sorted(names[:3]), 5)
    assert finish(manager, image=removed, **there)[1] == "entry default\n"
    manager.run("job", "stop", "web")


def test_the_registry_keeps_tags_and_digests_that_jobs_name_and_frees_the_rest(manager, layout):
    before = blobs(manager)
    push_new(manager, layout, name := "cluster.local/moving:1")
    replaced = blobs(manager) - before
    pinned = push_new(manager, layout, name)
    apply(manager, {"name": "pinned", "image": pinned, "schedule": "0 0 29 2 *"})
    push_new(manager, layout, name)
    everything = blobs(manager)

    assert prune(manager)["cluster.local"] == 1

    assert len(replaced) == 3 and blobs(manager) == everything - replaced
    assert [finish(manager, image=each)[1] for each in (name, pinned)] == ["entry default\n"] * 2


def test_removing_a_tag_leaves_the_images_other_tags_and_is_refused_while_a_job_names_it(manager, layout):
    one, other = (f"cluster.local/twice:{tag}" for tag in "ab")
    for name in (one, other):
        manager.run("image", "push", layout, name)
    apply(manager, {"name": "user", "image": one, "schedule": "0 0 29 2 *"})
    manager.fails("image_in_use", "image", "rm", one)

    assert manager.json("image", "rm", one, "--force") == {"name": one}
    prune(manager)

    assert {each["name"] for each in manager.json("image", "ls")} & {one, other, IMAGE} == {other, IMAGE}
    assert finish(manager, image=other)[1] == "entry default\n"
    assert "no such image" in finish(manager, image=one)[0].reason
    assert "no image" in manager.run("image", "rm", one, code=None).stderr


def test_nothing_is_collected_during_a_push_which_may_rely_on_an_unused_layer(manager, layout, tmp_path):
    manager.run("image", "push", layout, name := "cluster.local/again:1")
    manager.run("image", "rm", name)
    has_begun, may_go_on = threading.Event(), threading.Event()

    def push():
        with inside(manager), manager.connect() as client:
            client.images.push(layout, name, on_progress=lambda *_: (has_begun.set(), may_go_on.wait(TIMEOUT)))

    (pushing := threading.Thread(target=push)).start()
    try:
        assert has_begun.wait(TIMEOUT)
        results = json.loads(manager.run("image", "prune", "--format", "json", code=1).stdout)
    finally:
        may_go_on.set()
        pushing.join()

    assert [each["store"] for each in results if "pushed" in (each["error"] or "")] == ["cluster.local"]
    assert finish(manager, image=name)[1] == "entry default\n"


def test_an_image_is_collected_by_itself_once_it_has_not_been_needed_for_a_day(manager, layout):
    by_digest = push_new(manager, layout, name := "cluster.local/old:1")
    manager.run("job", "rm", finish(manager, image=name, constraints={"node": manager.name})[0].job)
    eventually(lambda: copies(manager, manager).get(name) is False)
    manager.run("image", "rm", name)
    records = {manager.data_dir / "containers/unneeded-images.json": name}
    records[manager.data_dir / "containers/unneeded-in-registry.json"] = by_digest

    manager.restart()
    eventually(lambda: all(path.exists() and each in path.read_text() for path, each in records.items()))
    assert name in copies(manager, manager) and by_digest.rpartition(":")[2] in blobs(manager)

    manager.stop()
    for path, each in records.items():
        record = json.loads(path.read_text())
        path.write_text(json.dumps(record | {"since": {each: time.time() - 86400}}))
    manager.start()

    eventually(lambda: name not in copies(manager, manager) and by_digest.rpartition(":")[2] not in blobs(manager))
    assert manager.json("job", "addresses", registries.JOB)
