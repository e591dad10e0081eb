"""An error reaches another process with its class, its code and its message."""

import pickle

import pytest
from hypothesis import given, strategies as st

import statemachine as sm
from statemachine.kernel.errors import from_wire, to_wire


@given(st.text() | st.just("a user's text\n[not_found]"), st.sampled_from([None, "join_code_expired"]))
def test_no_message_changes_the_code_that_arrives(message, code):
    arrived = from_wire(*to_wire(sm.Conflict(message, code=code)))

    assert (type(arrived), str(arrived), arrived.code) == (sm.Conflict, message, code or "conflict")


@pytest.mark.parametrize(
    ("kind", "code"), [(sm.Error, "error"), (sm.NotFound, "not_found"), (sm.LockLost, "lock_lost")]
)
def test_an_error_with_no_specific_code_has_its_classs_and_is_sent_as_its_message_alone(kind, code):
    assert (kind("why").code, to_wire(kind("why"))[1]) == (code, "why")


def test_an_apps_error_with_a_code_of_another_type_arrives_as_its_base():
    class Declined(sm.Rejected):
        code = 402

    assert from_wire(*to_wire(Declined("no"))).code == "rejected"


def test_a_code_survives_pickling():
    assert pickle.loads(pickle.dumps(sm.Denied("no", code="role_too_low"))).code == "role_too_low"
