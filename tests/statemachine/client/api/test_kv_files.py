import contextlib

import pytest
from hypothesis import given, strategies as st

import statemachine as sm
from statemachine.client.api import kv_files
from statemachine.model.kv.transactions import Put
from tests.errors import raises_code

HEADER = '{"format": "raftctl-kv", "version": 1, "keys": 2}'
GOOD = '{"key": "a", "value": "1"}'


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('{"key": "b", "value": "1"', "truncated"),
        ('{"key": "b"}', "value_base64"),
        ('{"key": "b", "key_base64": "Yg==", "value": ""}', "exactly one"),
        ('{"key": "b", "value_base64": "***"}', "base64"),
        ('{"key": "b", "value": 1}', "`value`"),
        ('{"key": "b", "value": "MQ==", "revision": 7}', "revision"),
        ('{"key": "", "value": ""}', "empty"),
        ('{"key": "b", "value": "", "ttl": 0}', "ttl"),
        (GOOD, "line 2"),
    ],
)
def test_a_bad_line_is_named(line, named):
    with raises_code("bad_export", "keys.jsonl, line 4", named):
        kv_files.parse("keys.jsonl", f"{HEADER}\n{GOOD}\n\n{line}\n")


def test_a_file_that_was_cut_between_two_lines_or_is_of_a_later_format_is_refused():
    with raises_code("bad_export", "cut short"):
        kv_files.parse("keys.jsonl", f"{HEADER}\n{GOOD}\n")
    with raises_code("bad_export", "Upgrade"):
        kv_files.parse("keys.jsonl", HEADER.replace("1", "2"))


def test_a_file_needs_no_header():
    assert kv_files.parse("keys.jsonl", f"\r\n{GOOD}\r\n") == [Put(b"a", b"1")]


@given(
    st.lists(
        st.sampled_from([HEADER, GOOD, *'{}[]":,\\\n', '"key"', '"value_base64"', '"ttl"', "1e999", "\\ud800"])
        | st.text()
    )
)
def test_any_text_is_parsed_or_refused(pieces):
    with contextlib.suppress(sm.Invalid):
        assert all(put.key for put in kv_files.parse("keys.jsonl", "".join(pieces)))
