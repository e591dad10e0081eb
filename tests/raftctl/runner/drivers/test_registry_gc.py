"""What a collection deletes from a registry's storage, which is written here as the registry lays it out."""

import os
import shutil
from types import SimpleNamespace

import pytest

from raftctl.runner.drivers import registry_gc
from raftctl.runner.drivers.registry_gc import RegistryCollector, Storage
from statemachine.client.oci import types as oci
from statemachine.kernel.errors import Conflict
from tests.statemachine.client.oci.test_archive import describe, digest, encode


class Disk:
    def __init__(self, path):
        self.path, self.top = path, path / "docker/registry/v2"

    def blob(self, data, repository="web", kind="_layers"):
        name = digest(data).removeprefix("sha256:")
        self._write(f"blobs/sha256/{name[:2]}/{name}/data", data)
        self._write(f"repositories/{repository}/{kind}/sha256/{name}/link", digest(data).encode())
        return describe(oci.MANIFEST, data)

    def image(self, *layers, platforms=(), tag=None, repository="web"):
        parts = {"layers": [self.blob(each, repository) for each in layers], "manifests": list(platforms)}
        found = self.blob(encode({"schemaVersion": 2} | parts), repository, "_manifests/revisions")
        if tag:
            self._write(f"repositories/{repository}/_manifests/tags/{tag}/current/link", found["digest"].encode())
        return found

    def age(self):
        for path in self.path.rglob("*"):
            os.utime(path, (0, 0))

    def collect(self):
        storage = Storage(self.path)
        count, folders = storage.garbage(set(storage.untagged()))
        for folder in folders:
            shutil.rmtree(folder)
        return count

    def layers(self):
        return {data for path in self.top.glob("blobs/*/*/*/data") if not (data := path.read_bytes()).startswith(b"{")}

    def _write(self, name, data):
        (self.top / name).parent.mkdir(parents=True, exist_ok=True)
        (self.top / name).write_bytes(data)


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "disk")


def test_the_platforms_of_a_tagged_index_stay_and_those_of_an_untagged_one_go_with_it(disk):
    disk.image(platforms=[disk.image(b"amd64"), both := disk.image(b"arm64")], tag="1")
    disk.image(platforms=[disk.image(b"old amd64"), both])

    assert (disk.collect(), disk.layers()) == (1, {b"amd64", b"arm64"})
    assert (disk.collect(), Storage(disk.path).untagged()) == (0, [])


def test_a_layer_stays_while_any_repository_needs_it(disk):
    disk.image(b"base", b"old")
    disk.image(b"base", tag="1", repository="web/nested")

    assert (disk.collect(), disk.layers()) == (1, {b"base"})


def test_the_layers_of_an_interrupted_push_stay_for_an_hour(disk):
    disk.blob(b"abandoned")
    disk.age()
    disk.blob(b"just uploaded")

    assert (disk.collect(), disk.layers()) == (0, {b"just uploaded"})


def test_an_interrupted_collection_leaves_no_manifest_without_its_layers(disk):
    disk.image(b"one", b"two")
    storage = Storage(disk.path)

    kinds = [folder.parts[-3] for folder in storage.garbage(set(storage.untagged()))[1]]

    assert kinds == ["revisions", "_layers", "_layers", "sha256", "sha256", "sha256"]


@pytest.mark.parametrize("content", [b"damaged", b'{"schemaVersion": 1, "fsLayers": []}'])
def test_nothing_is_deleted_if_a_tagged_manifest_cannot_be_read(disk, content):
    name = disk.image(b"layer", tag="1")["digest"].removeprefix("sha256:")
    (disk.top / f"blobs/sha256/{name[:2]}/{name}/data").write_bytes(content)
    disk.age()

    with pytest.raises(Conflict, match=name):
        disk.collect()


def test_a_link_on_the_disk_is_not_followed(disk, tmp_path):
    (other := Disk(tmp_path / "other")).image(b"elsewhere")
    disk.path.mkdir()
    (disk.path / "docker").symlink_to(other.path / "docker")

    with pytest.raises(Conflict, match="symbolic link"):
        disk.collect()


async def test_a_daemon_that_was_paused_past_its_permission_deletes_nothing(disk, tmp_path, monkeypatch):
    disk.image(b"layer")
    clock, requests = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(registry_gc, "suspend_aware_clock", lambda: clock.now)

    async def request(command):
        requests.append(command.name.rpartition(".")[2].removesuffix("@1"))

    async def read(_, names):
        clock.now += 60 * len(requests)
        return list(names)

    collector = RegistryCollector(SimpleNamespace(request=request, read=read), tmp_path / "record")
    collector.disk = disk.path
    with pytest.raises(Conflict, match="interrupted"):
        await collector.collect(0)

    assert (disk.layers(), requests) == ({b"layer"}, ["hold_collection", "end_collection"])
