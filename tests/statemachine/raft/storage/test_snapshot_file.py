import pytest
from hypothesis import given, strategies as st

from statemachine.raft.storage import snapshot_file
from statemachine.raft.storage.snapshot_file import MAX_PAGE, SnapshotEncoder, read_pages
from tests.errors import raises_code
from tests.fuzzing import damaged, flipped

PAGES = [b"first", b"", bytes(5000), b"last"]


def pieces(pages):
    """The file's start, a block for each page, and its end."""
    writer = SnapshotEncoder()
    return [writer.pack([]), *(writer.pack([page]) for page in pages), writer.end()]


FILE = b"".join(pieces(PAGES))


def reading(data):
    return read_pages(lambda offset, size: data[offset : offset + size])


def refusal(data):
    """Why `data` is refused. No page that was handed out before that may be wrong."""
    pages = []
    with pytest.raises(ValueError) as caught:
        pages.extend(reading(data))
    assert pages == PAGES[: len(pages)]
    return str(caught.value)


def test_pages_come_back_as_written_however_they_were_batched():
    writer = SnapshotEncoder()

    assert writer.pack(PAGES) + writer.end() == FILE
    assert list(reading(FILE)) == PAGES


def test_every_flipped_bit_is_noticed_before_its_page_is_used():
    assert all(refusal(flipped(FILE, position, bit)) for position in range(len(FILE)) for bit in range(8))


def test_a_file_that_is_cut_anywhere_says_so():
    assert {refusal(FILE[:length]) for length in range(len(FILE))} == {"it is cut short"}


@pytest.mark.parametrize(
    "order", ["01345", "0123345", "021345", "01235"], ids=["missing", "twice", "swapped", "no last"]
)
def test_whole_blocks_out_of_place_are_noticed(order):
    assert refusal(b"".join(pieces(PAGES)[int(position)] for position in order)) == "a block fails its checksum"


def test_bytes_after_the_end_are_noticed():
    assert refusal(FILE + b"\0") == "it goes on past its end"


def test_another_kind_of_file_is_named_as_such():
    assert refusal(b"SQLite format 3\0" + bytes(100)) == "it is not a raftctl snapshot"


def test_a_newer_format_is_refused_by_its_number(monkeypatch):
    with monkeypatch.context() as newer_release:
        newer_release.setattr(snapshot_file, "FORMAT", 2)
        newer = b"".join(pieces(PAGES))

    with raises_code("format_too_new", "format 2"):
        next(reading(newer))


def test_a_page_or_a_block_past_the_limit_is_not_read_into_memory():
    assert "inflate past the limit" in refusal(b"".join(pieces([bytes(MAX_PAGE + 1)])))
    assert refusal(pieces([])[0] + b"\xff" * 8) == "a block is too long"


@given((damaged(FILE) | st.binary()).filter(lambda data: data != FILE))
def test_any_other_damage_is_noticed_too(data):
    assert refusal(data)
