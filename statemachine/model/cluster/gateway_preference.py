"""Apart from the ring, because every greeting has one."""

import enum


class GatewayPreference(enum.StrEnum):
    """What a runner asks of the gateway that it has dialled."""

    ANY = "any"
    STAY = "stay"
    STUCK = "stuck"
    """It stays, because it could not reach the gateway that it was sent to."""
