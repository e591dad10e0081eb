"""Which address a node advertises. The machine's interfaces and routes are made up."""

import socket
from types import SimpleNamespace

import pytest

from statemachine import Invalid
from statemachine.node.endpoint import Endpoint
from tests.errors import raises_code
from transports import interfaces
from transports.address import Address, ListenAddress

PORT = 7500
FIRST, SECOND, SIX = "192.0.2.1", "198.51.100.1", "2001:db8::1"
NEIGHBOUR, SIX_NEIGHBOUR = Address("198.51.100.2", 1), Address("2001:db8::2", 1)
LOCAL, UNROUTED = Address("127.0.0.1", 1), Address("203.0.113.1", 1)
ALIAS = Address("alias-of-loopback.test", 1)
ROUTES = {NEIGHBOUR: SECOND, SIX_NEIGHBOUR: SIX, LOCAL: "127.0.0.1", ALIAS: "127.0.0.1"}


@pytest.fixture(autouse=True)
def hosts(monkeypatch):
    own = [FIRST, SECOND, SIX]

    def machine_hosts(family):
        return [
            host for host in own if family in (socket.AF_UNSPEC, socket.AF_INET6 if ":" in host else socket.AF_INET)
        ]

    monkeypatch.setattr(interfaces, "machine_hosts", machine_hosts)
    monkeypatch.setattr(interfaces, "source_host_for", lambda peer, family: ROUTES.get(peer))
    return own


def endpoint(host="", advertise=None):
    bound = SimpleNamespace(family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    return Endpoint(bound, ListenAddress(host, PORT), advertise)


@pytest.mark.parametrize(
    ("peers", "host"),
    [
        ([], FIRST),
        ([NEIGHBOUR], SECOND),
        ([SIX_NEIGHBOUR], SIX),
        ([UNROUTED, NEIGHBOUR], SECOND),
        ([UNROUTED], FIRST),
        ([LOCAL], "127.0.0.1"),
        ([LOCAL, NEIGHBOUR], SECOND),
        ([ALIAS], FIRST),
    ],
)
def test_a_node_advertises_the_address_that_faces_its_peers_and_loopback_only_if_all_are_there(peers, host):
    assert endpoint().address(peers) == Address(host, PORT)


@pytest.mark.parametrize(("bound", "host"), [("0.0.0.0", FIRST), ("::", SIX), (SECOND, SECOND)])
def test_a_node_advertises_only_what_its_socket_can_be_reached_at(bound, host):
    assert endpoint(bound).address() == Address(host, PORT)


def test_a_node_keeps_its_former_host_for_as_long_as_the_machine_has_it(hosts):
    former = Address(SIX, 1)
    assert endpoint().address([NEIGHBOUR], former) == Address(SIX, PORT)

    hosts.remove(SIX)

    assert endpoint().address([NEIGHBOUR], former) == Address(SECOND, PORT)


@pytest.mark.parametrize(("given", "port"), [("node.test", PORT), ("node.test:9000", 9000)])
def test_an_address_that_was_given_goes_before_all_else(given, port):
    assert endpoint(FIRST, given).address([NEIGHBOUR], Address(SIX, 1)) == Address("node.test", port)


@pytest.mark.parametrize("given", [":8444", "0.0.0.0", "[::]:7444", "node.test:0"])
def test_an_address_that_nobody_could_dial_is_never_advertised(given):
    with pytest.raises(Invalid, match="--advertise"):
        endpoint(advertise=given).address()


def test_a_machine_with_no_address_is_told_to_give_one(hosts):
    hosts.clear()

    with pytest.raises(Invalid, match="--advertise"):
        endpoint().address([UNROUTED])


def test_the_port_that_was_really_bound_is_advertised_and_cannot_be_bound_again():
    bound = Endpoint.bind(ListenAddress("127.0.0.1", 0), None)

    with bound.socket:
        assert bound.address() == Address(*bound.socket.getsockname())
        with raises_code("cannot_listen", "--listen"):
            Endpoint.bind(bound.listen, None)
