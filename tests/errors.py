"""Asserting on an error's stable code, and on the names in its message, instead of on its sentences."""

import contextlib

import pytest

import statemachine as sm


@contextlib.contextmanager
def raises_code(code, *names):
    """Require an `sm.Error` with this code, whose message contains each of `names`."""
    with pytest.raises(sm.Error) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    assert [name for name in names if str(name) not in str(caught.value)] == [], caught.value
