import io

import pytest
from hypothesis import given, strategies as st

from statemachine import Invalid, TooLarge
from statemachine.client.jobspec import text_files
from statemachine.client.jobspec.text_files import read_items
from tests.fuzzing import damaged

ITEMS = ["plain.txt", " spaces kept ", "naïve 日本", "form\x0cfeed\u2028too"]


def from_bytes(data):
    return read_items(io.BytesIO(data))


@pytest.mark.parametrize(
    ("encoding", "mark"), [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
def test_a_list_reads_the_same_whichever_editor_saved_it(tmp_path, encoding, mark, newline):
    (tmp_path / "list").write_bytes((mark + newline.join(ITEMS) + newline).encode(encoding))

    assert read_items(str(tmp_path / "list")) == ITEMS


@pytest.mark.parametrize(
    "data",
    [
        b"a\nb",
        b"\n\na\n \t\n\r\nb\n\n",
        b"a\r\nb\r\n\x1a",
        b"\xef\xbb\xbfa\n\xef\xbb\xbfb\n",
        b"a\n" + b" " * 300_000 + b"\nb",
        b"a" + b"\r" * 300_000 + b"b",
    ],
    ids=["no final newline", "blank lines", "DOS end mark", "joined files", "a long blank line", "a long run of CRs"],
)
def test_only_the_items_are_read(data):
    assert from_bytes(data) == ["a", "b"]


@pytest.mark.parametrize("data", [b"", b"\n", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file_has_no_items(data):
    assert from_bytes(data) == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"one\r\ntwo\r\ncaf\xe9\r\n", "line 3: this is not UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: this is not UTF-16"),
        (b"one\n./first\0./second\0", "line 2: there is a NUL"),
        (b"1\x002\x003\x00", "line 1: there is a NUL"),
        ("one\ntwo".encode("utf-16-le"), "line 1: there is a NUL"),
        ("one\ntwo".encode("utf-32"), "line 1: there is a NUL"),
    ],
)
def test_what_is_not_text_is_refused_with_its_line(data, message):
    with pytest.raises(Invalid, match=f"the file, {message}"):
        from_bytes(data)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("", "Is a directory")])
def test_a_path_that_cannot_be_read_is_named(tmp_path, name, cause):
    with pytest.raises(Invalid, match=f"cannot read {tmp_path / name}: {cause}"):
        read_items(str(tmp_path / name))


def test_a_list_over_the_limit_is_refused_not_cut(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_BYTES", 3)

    assert from_bytes(b"a\nb") == ["a", "b"]
    with pytest.raises(TooLarge):
        from_bytes(b"a\nbc")


def test_a_list_may_have_as_many_items_as_a_job_has_slots(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_SLOTS", 2)

    assert from_bytes(b"a\n\nb\n") == ["a", "b"]
    with pytest.raises(TooLarge, match="2 slots"):
        from_bytes(b"a\nb\nc")


@given(damaged(*("\r\n".join(ITEMS).encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-be"))) | st.binary())
def test_any_bytes_are_refused_or_give_items_that_can_be_arguments(data):
    try:
        items = from_bytes(data)
    except Invalid:
        return
    assert all(item.strip() and not set(item.encode()) & set(b"\0\r\n") for item in items)


def test_a_dash_is_a_file_name_and_stdin_is_never_read(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"from stdin")))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-").write_text("from the file")

    assert read_items("-") == ["from the file"]
