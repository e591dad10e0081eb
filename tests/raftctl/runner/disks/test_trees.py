"""Serialising and rebuilding directory trees, including malformed parts that a correct node would never send."""

import asyncio
import contextlib
import os
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import zstandard
from hypothesis import given, settings, strategies as st

from raftctl.runner.disks import transfer, trees
from raftctl.runner.disks.trees import Extent, TreeEntry
from raftctl.runner.disks.volumes import Volumes, reserve
from raftctl.runner.task_directory import remove_tree
from statemachine.kernel.errors import Conflict
from statemachine.model.disks.records import DiskSpec, Source, Volume
from statemachine.protocol.requests.cluster import VolumePage

MIB = 2**20
TOP = TreeEntry(b"", "folder", 0o755, None, None, 0)

names = st.sampled_from([b"...", b"-rf", b" ", b"a\nb", b"\xff\xfe", b"\\", "é".encode(), b"n" * 255]) | st.binary(
    min_size=1, max_size=6
).filter(lambda name: name not in (b".", b"..") and not set(name) & set(b"/\0"))
members = st.fixed_dictionaries(
    {
        "name": names,
        "kind": st.sampled_from(["file", "folder", "symlink", "hardlink", "pipe"]),
        "pick": st.integers(0, 20),
        "mode": st.integers(0, 0o7777),
        "owner": st.sampled_from([0, 1, 65534]),
        "time": st.integers(0, 2 * 10**18),
        "writes": st.lists(st.tuples(st.integers(0, 8 * MIB), st.binary(max_size=20)), max_size=3),
        "tail": st.sampled_from([0, 1, MIB]),
        "target": st.sampled_from([b"..", b"../outside", b"/absent", b".", b"\xff"]),
        "attributes": st.dictionaries(st.sampled_from([b"user.a", b"user.\xff"]), st.binary(max_size=9)),
    }
)


def entry(path, kind="file", **fields):
    return msgspec.structs.replace(TOP, path=path, kind=kind, **fields)


@contextlib.contextmanager
def scratch():
    try:
        yield (path := Path(tempfile.mkdtemp()))
    finally:
        remove_tree(path)


def build(top, wanted):
    top.mkdir()
    folders, others, made = [bytes(top)], [], {}
    for member in (SimpleNamespace(**each) for each in wanted):
        if os.path.lexists(path := os.path.join(folders[member.pick % len(folders)], member.name)):
            continue
        if member.kind == "hardlink" and others:
            os.link(others[member.pick % len(others)], path, follow_symlinks=False)
            continue
        make(path, member)
        (folders if member.kind == "folder" else others).append(path)
        made[path] = member
    for path, member in made.items():
        if not os.geteuid():
            os.chown(path, member.owner, member.owner, follow_symlinks=False)
        if member.kind != "symlink":
            os.chmod(path, member.mode | (0o500 if os.geteuid() else 0))  # Only root reads whatever the mode.
        os.utime(path, ns=(member.time, member.time), follow_symlinks=False)


def make(path, member):
    if member.kind == "symlink":
        return os.symlink(member.target, path)
    if member.kind == "pipe":
        return os.mkfifo(path)
    if member.kind == "folder":
        os.mkdir(path)
    else:
        with open(path, "wb", buffering=0) as file:
            for offset, data in member.writes:
                os.pwrite(file.fileno(), data, offset)
            file.truncate(os.path.getsize(path) + member.tail)
    with contextlib.suppress(OSError):  # Not every file system has them.
        for name, value in member.attributes.items():
            os.setxattr(path, name, value)
    return None


def describe_tree(top):
    """Return everything that a move must preserve of a tree, without using the code under test."""
    found, first_names = {}, {}
    paths = [os.path.join(folder, name) for folder, *lists in os.walk(top) for names in lists for name in names]
    for path in sorted([str(top), *paths]):
        name, status = os.path.relpath(path, top), os.lstat(path)
        found[name] = [status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns]
        found[name] += [first_names.setdefault(status.st_ino, name)]
        if stat.S_ISLNK(status.st_mode):
            found[name] += [os.readlink(path)]
        else:
            found[name] += [{each: os.getxattr(path, each) for each in os.listxattr(path)}]
        if stat.S_ISREG(status.st_mode):
            found[name] += [hash(Path(path).read_bytes()), status.st_blocks * 512 < MIB // 2]
    return found


def unpack(top, parts):
    top.mkdir()
    with contextlib.closing(trees.TreeWriter(top)) as writer:
        for part in parts:
            writer.write(trees.decode(msgspec.msgpack.encode([part])))
        writer.finish()


def receive(root, data):
    """Fill a volume from a node that sends this one page. Beside the volumes is a folder that must stay as it is."""
    (outside := root / "outside").mkdir()
    (outside / "precious").write_text("untouched")
    before, descriptors = describe_tree(outside), len(os.listdir("/proc/self/fd"))

    async def request(_):
        return VolumePage(bytes([transfer.FORMAT]) + zstandard.compress(data), 0, 0, "no tree's digest")

    async def tell(*_):
        pass

    caller = SimpleNamespace(options=lambda **_: SimpleNamespace(request=request))
    volume = Volume("v", "disk", "here", DiskSpec("dir"))
    with pytest.raises((Conflict, OSError)) as refusal:  # Anything else would stop the daemon.
        asyncio.run(transfer.receive(caller, Volumes(root / "disks"), volume, Source("there", "w"), tell))

    assert (describe_tree(outside), sorted(os.listdir(root))) == (before, ["disks", "outside"])
    assert os.listdir(root / "disks") == [".v"]
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    return str(refusal.value)


@settings(max_examples=30)
@given(st.lists(members, max_size=10))
def test_a_tree_comes_back_with_its_names_modes_owners_times_links_holes_and_attributes(wanted):
    with scratch() as root:
        build(root / "old", wanted)

        unpack(root / "new", parts := list(trees.read(root / "old")))

        assert trees.measure(root / "old") == sum(len(part.data) for part in parts if isinstance(part, Extent))
        assert trees.digest_of(root / "new") == trees.digest_of(root / "old")
        assert describe_tree(root / "new") == describe_tree(root / "old")


def test_the_digest_sees_one_byte_a_mode_or_a_name_and_not_where_the_holes_are(tmp_path):
    (file := tmp_path / "file").touch()
    os.truncate(file, MIB)
    digests = [trees.digest_of(tmp_path)]
    file.write_bytes(bytes(MIB))
    assert trees.digest_of(tmp_path) == digests[0]

    for change in (
        lambda: file.write_bytes(bytes(MIB - 1) + b"x"),
        lambda: file.write_bytes(bytes(MIB - 4097) + b"x" + bytes(4096)),
        lambda: file.chmod(0o500),
        lambda: file.rename(tmp_path / "other"),
    ):
        change()
        digests.append(trees.digest_of(tmp_path))

    assert len(set(digests)) == len(digests)


def test_room_that_was_only_reserved_is_not_read(tmp_path):
    """ext4 reports reserved room as data once it is cached, as it is after reading ahead."""
    (image := tmp_path / "image").write_bytes(b"x" * MIB)
    reserve(image, 64 * MIB)
    with image.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    total = trees.measure(tmp_path)

    for _ in range(2):
        assert sum(len(part.data) for part in trees.read(tmp_path) if isinstance(part, Extent)) == total


@pytest.mark.parametrize(
    "parts",
    [
        lambda outside: [entry(b"../../outside/new")],
        lambda outside: [entry(outside + b"/new")],
        lambda outside: [entry(b"a", "folder"), entry(b"a/../../../outside/new")],
        lambda outside: [entry(b"..", "folder")],
        lambda outside: [entry(b"", "folder")],
        lambda outside: [entry(b"link", "symlink", target=outside), entry(b"link/new")],
        lambda outside: [entry(b"twin", "hardlink", target=outside + b"/precious")],
        lambda outside: [
            entry(b"link", "symlink", target=outside),
            entry(b"twin", "hardlink", target=b"link/precious"),
        ],
    ],
)
def test_a_member_that_would_escape_is_refused_with_its_name(tmp_path, parts):
    refusal = receive(tmp_path, msgspec.msgpack.encode([TOP, *parts(bytes(tmp_path / "outside"))]))

    assert "would be outside the disk's directory" in refusal


@pytest.mark.parametrize("kind", ["file", "folder", "pipe"])
def test_a_member_is_never_made_through_a_link_of_its_own_name(tmp_path, kind):
    link = entry(b"link", "symlink", target=b"../../outside/precious")

    assert "File exists" in receive(tmp_path, msgspec.msgpack.encode([TOP, link, entry(b"link", kind)]))


def test_an_attribute_that_cannot_be_is_refused_even_in_the_last_member(tmp_path):
    assert "refused" in receive(tmp_path, msgspec.msgpack.encode([TOP, entry(b"last", attributes={b"user.\0": b""})]))


def test_a_copy_that_differs_from_what_was_sent_is_not_kept(tmp_path):
    assert "differs" in receive(tmp_path, msgspec.msgpack.encode([TOP, entry(b"file")]))


paths = st.sampled_from([b"a", b"b", b"c", b"a/b", b"a/precious", b"../../outside", b"a/", b"", b".", b"\0"])
bytes_of_no_path = st.integers(0, 255).filter(lambda byte: byte not in b"/.")
numbers = st.sampled_from([0, 0, 0, 1, 4096, 2**32 - 1, 2**62 - 1])
odd_parts = st.builds(Extent, numbers, st.binary(max_size=3)) | st.builds(
    TreeEntry,
    path=paths,
    kind=st.sampled_from(["file", "folder", "symlink", "hardlink", "pipe"]),
    mode=st.sampled_from([0o700, 0o7777]),
    uid=st.none() | numbers,
    gid=st.none(),
    modified=st.sampled_from([0, -(2**63), 2**63 - 1]),
    size=st.sampled_from([0, 1, 4097]),
    target=paths,
    attributes=st.dictionaries(st.sampled_from([b"user.a", b"", b"\0"]), st.binary(max_size=2), max_size=1),
)


@given(st.lists(odd_parts, max_size=5), st.lists(st.tuples(st.integers(0, 200), bytes_of_no_path), max_size=1))
def test_no_page_writes_outside_its_volume_or_stops_the_daemon(parts, damage):
    data = bytearray(msgspec.msgpack.encode([TOP, *parts]))
    for at, byte in damage:
        data[at % len(data)] = byte

    with scratch() as root:
        receive(root, bytes(data))
