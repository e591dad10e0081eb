"""Result files, from a task's directory to the folder that they are fetched into."""

import os
import random

import msgspec
import pytest

import statemachine as sm
from raftctl.runner.output import results
from raftctl.runner.output.receipts import ReceiptSender
from raftctl.runner.output.results import ResultFiles, matches
from raftctl.runner.output.server import OutputServer
from raftctl.runner.task_directory import Launch, LaunchUser
from statemachine.client.api.results import Fetcher
from statemachine.model.cluster.nodes import NodeState
from statemachine.model.jobs.tasks import Report, TaskState
from statemachine.protocol.requests.cluster import FilePiece, Files, ReadFiles


class OneNode:
    """Stands in for the cluster and for a task's node, whose answers come from `page`."""

    node, node_name, node_state = "id", "n1", NodeState.READY

    def __init__(self, page):
        self._page = page

    async def read(self, *_):
        return self

    async def request(self, request):
        answer = msgspec.msgpack.encode(self._page(*request.start))
        assert len(answer) < 2 * 2**20
        return msgspec.msgpack.decode(answer, type=Files)


async def fetch(page, folder):
    async def ended():
        yield sm.TaskInfo("task", "job", 1, 0, 1, "n1", "succeeded", 0, 1, None, None, None)

    return await Fetcher(OneNode(page), folder, False, lambda *_: None, None).copy(ended())


def saying(*pieces):
    return lambda *_: Files(list(pieces), [], None)


def whole(name, data=b"x"):
    return FilePiece(name, 0, data, True, False)


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("*.jpg", "a.jpg", True),
        ("*.jpg", "sub/a.jpg", False),
        ("*.jpg", "a.JPG", False),
        ("**/*.jpg", "a.jpg", True),
        ("**/*.jpg", "a/b/c.jpg", True),
        ("out", "out/deep/file", True),
        ("out", "outer", False),
        ("out/?.[ch]", "out/a.c", True),
        ("*", ".hidden", True),
    ],
)
def test_a_pattern_matches_name_by_name(pattern, path, expected):
    assert matches(pattern, path) is expected


async def test_large_empty_many_and_oddly_named_files_arrive_whole(work, out):
    contents = {
        "large": random.Random(0).randbytes(5 * 2**20 + 1),
        "a page": bytes(2**20),
        "empty": b"",
        os.fsdecode(b"caf\xe9"): b"latin-1",
        "line\nbreak": b"\n",
        "n" * 255: b"long",
        **{f"many/{n}": b"%d" % n for n in range(300)},
    }
    (work / "many").mkdir()
    for name, data in contents.items():
        (work / name).write_bytes(data)
    (work / "large").chmod(0o4755)

    fetched = await fetch(ResultFiles(work, ["*"], None).page, out)

    assert tree(out / "0") == contents
    assert (fetched.files, fetched.size, fetched.missing) == (len(contents), sum(map(len, contents.values())), {})
    assert ((out / "0/large").stat().st_mode & 0o4100, (out / "0/empty").stat().st_mode & 0o100) == (0o100, 0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.symlink_to("../private/key"), "'bad' is a link"),
        (lambda path: path.symlink_to("../private"), "'bad' is a link"),
        (os.mkfifo, "'bad' is not a regular file"),
    ],
    ids=["link to a file", "link to a folder", "pipe"],
)
async def test_what_is_not_a_plain_file_is_named_and_the_rest_arrives(work, out, tmp_path, make, cause):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("key")
    (work / "good").write_text("good")
    make(work / "bad")

    fetched = await fetch(ResultFiles(work, ["**"], None).page, out)

    assert (tree(out), fetched.missing) == ({"0/good": b"good"}, {0: cause})


async def test_a_folder_that_becomes_a_link_after_it_was_listed_is_not_followed(work, out, tmp_path):
    (work / "sub").mkdir()
    (work / "sub/key").write_text("key")
    listed = ResultFiles(work, ["sub"], None)
    (work / "sub").rename(tmp_path / "private")
    (work / "sub").symlink_to(tmp_path / "private")

    assert (await fetch(listed.page, out)).missing == {0: "'sub/key' is a link"}
    assert tree(out) == {}


async def test_a_working_directory_that_was_replaced_by_a_link_is_not_followed(work, out, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("key")
    work.rmdir()
    work.symlink_to("private")

    assert (await fetch(ResultFiles(work, ["*"], None).page, out)).missing
    assert tree(out) == {}


async def test_another_users_file_is_not_read(work, out):
    (work / "a").touch()

    assert "another user" in (await fetch(ResultFiles(work, ["*"], os.getuid() + 1).page, out)).missing[0]


async def test_files_past_the_limit_are_reported(work, out, monkeypatch):
    monkeypatch.setattr(results, "MAX_FILES", 2)
    for name in "abc":
        (work / name).touch()

    assert "limit of 2 result files" in (await fetch(ResultFiles(work, ["*"], None).page, out)).missing[0]
    assert sorted(tree(out)) == ["0/a", "0/b"]


@pytest.mark.parametrize("name", ["../1/x", "../../x", "a/../../x", "{tmp}/x", "", ".", "a//b", "a\0b", "link/x"])
async def test_a_lying_node_writes_nothing_outside_its_slots_folder(out, tmp_path, name):
    (out / "0").mkdir(parents=True)
    (out / "0/link").symlink_to(tmp_path)

    fetched = await fetch(saying(whole(name.format(tmp=tmp_path).encode())), out)

    assert "would be outside" in fetched.missing[0]
    assert tree(tmp_path) == {}


async def test_a_link_in_the_folder_is_replaced_and_not_written_through(out, tmp_path):
    (tmp_path / "mine").write_text("mine")
    (out / "0").mkdir(parents=True)
    (out / "0/a").symlink_to(tmp_path / "mine")

    await fetch(saying(whole(b"a")), out)

    assert tree(tmp_path) == {"mine": b"mine", "out/0/a": b"x"}


@pytest.mark.parametrize(
    "pieces",
    [
        [FilePiece(b"a", 5, b"end", True, False)],
        [FilePiece(b"a", 0, b"start", False, False)],
        [FilePiece(b"a", 0, b"start", False, False), FilePiece(b"b", 5, b"end", True, False)],
    ],
    ids=["no start", "no end", "another's start"],
)
async def test_part_of_a_file_is_never_taken_for_the_whole(out, pieces):
    assert 0 in (await fetch(saying(*pieces), out)).missing
    assert tree(out) == {}


async def test_a_node_that_never_gets_further_is_given_up(out):
    answers = iter([Files([], [], (0, 0))] * 100)

    assert 0 in (await fetch(lambda *_: next(answers), out)).missing


async def test_a_folder_that_cannot_be_written_is_named(out):
    out.mkdir()
    (out / "0").touch()

    with pytest.raises(sm.Invalid, match=f"cannot write {out}/0"):
        await fetch(saying(whole(b"a")), out)


@pytest.mark.thorough
async def test_folders_that_are_nested_too_deeply_are_named_and_the_rest_arrives(work, out, nest):
    (work / "good").write_text("good")
    nest(work)

    fetched = await fetch(ResultFiles(work, ["*"], None).page, out)

    assert tree(out) == {"0/good": b"good"}
    assert "cannot be listed: it is more than 100 folders deep" in fetched.missing[0]


async def test_results_are_found_in_the_directory_that_was_made_for_another_user(host, state_store, tmp_path, out):
    directory, user = host.directory, LaunchUser(os.getuid(), os.getgid(), [])
    directory.path.mkdir()
    directory.clear_work(shared=True)
    try:
        directory.write_launch(Launch("t1", ["true"], {}, user=user, outputs=["*"]))
        (directory.work / "a").write_text("a")
        state_store.add({"t1": 0})
        state_store.end(Report("t1", TaskState.SUCCEEDED), has_stdout=False, has_files=True)

        page = await OutputServer(tmp_path, state_store, ReceiptSender(state_store)).read_files(
            ReadFiles("node", "t1", (0, 0))
        )
    finally:
        directory.remove()

    assert (page.refused, page.pieces) == ([], [whole(b"a", b"a")])
