"""Chooses the addresses at which to dial a manager. The one that it advertises may not be reachable from this node."""

from collections.abc import Mapping

from transports.address import Address, is_loopback

ANY_MANAGER = ""
"""The key, in place of a manager's ID, for an address that an operator gave without saying which manager has it."""


def routes(manager: str, advertised: Address | None, dialled: Mapping[str, Address]) -> list[Address]:
    """Return the addresses to try for one manager, beginning with the one through which this node joined.

    If the manager advertises a loopback address, its host is replaced by the host that this node joined through.
    """
    known = dialled.get(manager)
    if known and advertised and is_loopback(advertised.host):
        advertised = Address(known.host, advertised.port)
    return list(dict.fromkeys(filter(None, (known, advertised, dialled.get(ANY_MANAGER)))))


def all_routes(managers: Mapping[str, Address], dialled: Mapping[str, Address]) -> list[Address]:
    """Return the addresses to try for all managers, in order, followed by every address that this node joined through.

    A host name that led to a manager that has since been removed may now lead to another.
    """
    each = (route for manager, address in managers.items() for route in routes(manager, address, dialled))
    return list(dict.fromkeys([*each, *dialled.values()]))
