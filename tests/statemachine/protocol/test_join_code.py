import pytest
from hypothesis import given, strategies as st

from statemachine import Invalid
from statemachine.protocol.join_code import FINGERPRINT_BYTES, SECRET_BYTES, JoinCode
from tests.errors import raises_code
from tests.fuzzing import damaged

CODE = JoinCode(bytes(range(FINGERPRINT_BYTES)), b"s" * SECRET_BYTES)
TEXT = CODE.text()


@pytest.mark.parametrize(
    "pasted",
    [
        TEXT,
        f"  {TEXT}\r\n",
        f"{TEXT[:30]}\r\n  {TEXT[30:]}",
        f"'{TEXT}'",
        f'"{TEXT}"',
        f"`{TEXT}`",
        f"\u201c{TEXT}\u201d",
        f"\ufeff{TEXT}\u00a0",
        TEXT.upper(),
    ],
)
def test_a_code_survives_being_pasted(pasted):
    assert JoinCode.parse(pasted) == CODE


def test_a_code_that_is_cut_short_anywhere_says_so():
    for length in range(4, len(TEXT)):
        with raises_code("join_code_incomplete", f"{length} of 68"):
            JoinCode.parse(TEXT[:length])


def test_any_one_mistyped_character_is_caught():
    for position in range(4, len(TEXT)):
        for typo in set("abcdefghijklmnopqrstuvwxyz0123456789=é") - {TEXT[position]}:
            with raises_code("join_code_mistyped"):
                JoinCode.parse(TEXT[:position] + typo + TEXT[position + 1 :])


def test_a_code_that_was_pasted_twice_is_refused():
    with raises_code("join_code_mistyped"):
        JoinCode.parse(TEXT * 2)


@pytest.mark.parametrize("text", ["", "192.0.2.1:7444", TEXT[4:]])
def test_other_text_is_not_taken_for_a_code(text):
    with raises_code("not_a_join_code"):
        JoinCode.parse(text)


def test_a_code_of_a_later_release_says_to_upgrade():
    with raises_code("join_code_too_new"):
        JoinCode.parse(TEXT.replace("rc1-", "rc2-"))


def test_printing_a_code_does_not_show_its_secret():
    assert "sss" not in f"{CODE} {CODE!r}"


@given(damaged(TEXT) | st.text())
def test_no_text_is_read_as_another_code(text):
    try:
        code = JoinCode.parse(text)
    except Invalid:
        return
    assert code == CODE
