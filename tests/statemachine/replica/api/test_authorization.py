"""Who may do what, and what a command is told about its caller."""

from tests.statemachine.replica.api import permissions


def test_each_kind_of_peer_may_do_exactly_what_is_listed():
    assert permissions.lines() == permissions.LIST.read_text().splitlines()
