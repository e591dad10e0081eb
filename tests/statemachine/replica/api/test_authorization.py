"""Who may do what from another machine."""

import pytest

import statemachine as sm
from statemachine.model import builtin
from statemachine.model.cluster import users
from statemachine.model.kv import store as kv
from statemachine.protocol.requests.store import Read
from tests.errors import raises_code
from tests.statemachine.replica.api import permissions


def test_each_kind_of_peer_may_do_exactly_what_is_listed():
    assert permissions.lines() == permissions.LIST.read_text().splitlines()


@pytest.mark.parametrize("kind", ["command", "query", "long_query"])
def test_an_apps_declared_role_is_required(kind):
    app = sm.App("billing")
    refund = getattr(app, kind)(name="refund", role="operator")(lambda view: None)
    request = permissions.submit(refund.name) if kind == "command" else Read(refund.name, b"")

    allowed = permissions.allowed_peers(permissions.world_with_peers(), builtin.combined_with([app]), request)

    assert allowed == ["operator", "admin"]


def test_a_command_cannot_be_hidden_behind_one_that_needs_a_lower_role():
    request = permissions.submit(kv.put.name, users.add.name)

    assert permissions.allowed_peers(permissions.world_with_peers(), builtin.combined_with([]), request) == ["admin"]


@pytest.mark.parametrize(
    ("kind", "role"), [("command", "reader"), ("command", "runner"), ("query", "Admin"), ("query", "")]
)
def test_a_role_that_cannot_work_is_refused_where_it_is_declared(kind, role):
    with raises_code("bad_role", "billing.refund", repr(role)):
        getattr(sm.App("billing"), kind)(name="refund", role=role)(lambda view: None)
