"""Where to dial a manager. What it advertises may not be what works from here."""

from collections.abc import Mapping

from transports.address import Address, is_loopback

ANY_MANAGER = ""
"""In place of an ID, for an address at which an operator said that some manager is."""


def routes(manager: str, advertised: Address | None, dialled: Mapping[str, Address]) -> list[Address]:
    """First the address at which this node joined through it, whatever it is bound to. Its loopback is not ours."""
    known = dialled.get(manager)
    if known and advertised and is_loopback(advertised.host):
        advertised = Address(known.host, advertised.port)
    return list(dict.fromkeys(filter(None, (known, advertised, dialled.get(ANY_MANAGER)))))


def all_routes(managers: Mapping[str, Address], dialled: Mapping[str, Address]) -> list[Address]:
    """In the order of `managers`. A name that led to one that has gone may lead to another now."""
    each = (route for manager, address in managers.items() for route in routes(manager, address, dialled))
    return list(dict.fromkeys([*each, *dialled.values()]))
