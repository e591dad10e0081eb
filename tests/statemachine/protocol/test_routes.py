import pytest

from statemachine.protocol.routes import ANY_MANAGER, all_routes, routes
from transports.address import Address

OWN, OTHERS = Address("192.0.2.1", 7444), Address("192.0.2.2", 7444)
FORWARDED, NAMED = Address("198.51.100.1", 9000), Address("cluster.test", 7444)


def test_the_address_that_a_joiner_dialled_goes_before_the_advertised_one():
    assert routes("a", OWN, {"a": FORWARDED}) == [FORWARDED, OWN]
    assert routes("b", OTHERS, {"a": FORWARDED}) == [OTHERS]


@pytest.mark.parametrize("loopback", ["127.0.0.1", "::1", "localhost"])
def test_a_managers_loopback_is_rewritten_with_the_dialled_host(loopback):
    assert routes("a", Address(loopback, 7444), {"a": FORWARDED}) == [FORWARDED, Address(FORWARDED.host, 7444)]


def test_no_address_is_tried_twice():
    assert routes("a", OWN, {"a": OWN, ANY_MANAGER: OWN}) == [OWN]


def test_an_address_that_an_operator_gave_for_any_manager_is_tried_last():
    assert routes("a", OWN, {ANY_MANAGER: NAMED}) == [OWN, NAMED]
    assert routes("a", None, {ANY_MANAGER: NAMED}) == [NAMED]


def test_a_name_that_led_to_a_manager_that_has_gone_is_still_tried_after_the_others():
    assert all_routes({"b": OTHERS, "a": OWN}, {"gone": NAMED, "a": FORWARDED}) == [OTHERS, FORWARDED, OWN, NAMED]
