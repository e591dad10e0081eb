import os
import zlib

import pytest
from hypothesis import given, strategies as st

from statemachine.protocol import encryption
from statemachine.protocol.encryption import HEADER_BYTES, SEGMENT, Cipher, FileEncryptor, Key, read_decrypted
from tests.errors import raises_code
from tests.fuzzing import damaged, flipped

KEY, OTHER = Key(bytes(range(32)), "the.key"), Key(bytes(range(1, 33)), "other.key")
CIPHER = Cipher.create(KEY)
CONTENT = os.urandom(3 * SEGMENT + 100)
START, STORED = HEADER_BYTES + 16, SEGMENT + 44


def encrypted(*pieces, cipher=CIPHER):
    encryptor = FileEncryptor(cipher)
    return b"".join(map(encryptor.update, pieces)) + encryptor.finish()


def decrypted(file, offset=0, size=2**20, keys=(KEY,)):
    cipher = Cipher.unlock(file[:HEADER_BYTES], keys, "the file")
    return read_decrypted(cipher, lambda at, count: file[at : at + count], offset, size)


FILE = encrypted(CONTENT)
NEAR_A_BOUNDARY = st.builds(lambda count, by: max(0, count * SEGMENT + by), st.integers(0, 3), st.integers(-2, 2))


@given(length=NEAR_A_BOUNDARY, split=NEAR_A_BOUNDARY, offset=NEAR_A_BOUNDARY, size=NEAR_A_BOUNDARY)
def test_any_part_of_a_file_reads_as_it_was_written(length, split, offset, size):
    content, offset = CONTENT[:length], min(offset, length)

    assert decrypted(encrypted(content[:split], content[split:]), offset, size) == content[offset : offset + size]


@given(
    damaged(FILE, encrypted(b"short")) | st.binary() | st.integers(0, len(FILE) - 1).map(lambda at: flipped(FILE, at))
)
def test_a_damaged_file_is_called_damaged_and_never_gives_other_content(file):
    try:
        assert decrypted(file) in (CONTENT, b"short")
        assert len(file) in (len(FILE), START + 49)
    except ValueError:
        pass


@pytest.mark.parametrize(
    "change",
    [
        lambda start, parts: [start, *parts[:-1]],
        lambda start, parts: [start],
        lambda start, parts: [start, parts[1], parts[0], *parts[2:]],
        lambda start, parts: [start, parts[0], *parts[2:]],
        lambda start, parts: [start, *parts, b"more"],
        lambda start, parts: [start, encrypted(CONTENT)[START:][:STORED], *parts[1:]],
    ],
    ids=["last dropped", "all dropped", "swapped", "middle dropped", "extended", "from another file"],
)
def test_whole_segments_cannot_be_dropped_or_moved(change):
    parts = [FILE[at : at + STORED] for at in range(START, len(FILE), STORED)]
    assert decrypted(b"".join([FILE[:START], *parts])) == CONTENT

    with pytest.raises(ValueError, match=r"cut short|authentication"):
        decrypted(b"".join(change(FILE[:START], parts)))


def test_a_missing_or_wrong_key_is_named_and_a_damaged_header_is_not_blamed_on_the_key():
    with raises_code("encryption_key_missing"):
        decrypted(FILE, keys=[Key.from_passphrase("not a key at all")])
    with raises_code("encryption_key_wrong", "other.key"):
        decrypted(FILE, keys=[OTHER])
    assert decrypted(FILE, keys=[OTHER, KEY]) == CONTENT
    for position in range(HEADER_BYTES):
        with pytest.raises(ValueError, match="checksum"):
            decrypted(flipped(FILE, position))


def test_a_header_cannot_ask_for_unlimited_memory():
    fields = CIPHER.header[:18] + bytes([40]) + CIPHER.header[19:-4]

    with pytest.raises(ValueError, match="not valid"):
        Cipher.unlock(fields + zlib.crc32(fields).to_bytes(4), [Key.from_passphrase("long enough")], "the file")


def test_a_subkey_is_replaced_at_each_start_and_after_its_share_of_messages(monkeypatch):
    monkeypatch.setattr(encryption, "_MESSAGES_PER_SUBKEY", 2)
    starts = [Cipher.unlock(CIPHER.header, [KEY], "") for _ in range(2)]

    messages = [cipher.encrypt(b"place", b"same") for cipher in starts for _ in range(4)]

    assert len({message[:16] for message in messages}) == 4
    assert len({message[16:28] for message in messages}) == 8
    assert {CIPHER.decrypt(b"place", message) for message in messages} == {b"same"}


def test_a_passphrase_is_the_same_however_its_file_ends():
    forms = "pass phrase é", "pass phrase é\n", "\ufeffpass phrase é\r\n".encode()

    assert {Key.from_passphrase(form).material for form in forms} == {"pass phrase é".encode()}
    assert "pass phrase" not in repr(Key.from_passphrase(forms[0]))
    for bad in ("", "\n", "short\n\n\n", "x" * 5000):
        with raises_code("bad_passphrase"):
            Key.from_passphrase(bad)
