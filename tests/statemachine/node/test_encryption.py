import base64
import contextlib
import hashlib

import pytest
from hypothesis import given, strategies as st

from statemachine.node.directory import DataDirectory
from statemachine.node.encryption import KeyFile, parse_key
from tests.errors import raises_code
from tests.fuzzing import damaged

KEY = hashlib.sha256(b"a key").digest()


def forms(key):
    return [
        key,
        key + b"\n",
        key.hex().encode(),
        key.hex().upper().encode() + b"\r\n",
        b"\xef\xbb\xbf" + key.hex().encode() + b"\n",
        key.hex("\n", -30).encode() + b"\n",
        base64.encodebytes(key),
        base64.urlsafe_b64encode(key).rstrip(b"="),
    ]


@pytest.mark.parametrize("key", [KEY, KEY[:-1] + b"\n", b" " + KEY[1:], hashlib.sha512(b"a long key").digest()])
def test_a_key_is_the_same_in_every_usual_form(key):
    assert {parse_key(form) for form in forms(key)} == {key}


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\n",
        b"hunter2\n",
        b"correct horse battery staple, and then many more words\n",
        "пароль который достаточно длинный для ключа".encode(),
        KEY[:16],
        KEY[:16].hex().encode() + b"\n",
        base64.b64encode(KEY[:24]),
        bytes(32),
        b"deadbeef" * 8,
        KEY * 200,
    ],
)
def test_a_weak_key_is_refused_and_is_not_repeated(content, tmp_path):
    (tmp_path / "key").write_bytes(content)

    with raises_code("bad_encryption_key", str(tmp_path / "key")) as raised:
        KeyFile.at(tmp_path / "key").read(DataDirectory(tmp_path / "data"))

    assert len(content) < 2 or content[:7] not in str(raised.value).encode()


@given(damaged(*forms(KEY)) | st.binary() | st.text().map(str.encode))
def test_any_file_gives_a_full_key_or_a_refusal(content):
    with contextlib.suppress(ValueError):
        assert len(parse_key(content)) >= 32


@pytest.mark.parametrize("text", [KEY.hex(), base64.b64encode(KEY).decode()])
def test_a_key_that_is_given_in_place_of_its_file_is_not_repeated(text, tmp_path):
    with raises_code("encryption_key_missing") as raised:
        KeyFile.at(text).read(DataDirectory(tmp_path))

    assert text[-12:] not in str(raised.value)


def test_a_key_inside_the_data_directory_is_refused(tmp_path):
    (tmp_path / "key").write_bytes(KEY)

    with raises_code("bad_encryption_key"):
        KeyFile.at(tmp_path / "key").read(DataDirectory(tmp_path))
