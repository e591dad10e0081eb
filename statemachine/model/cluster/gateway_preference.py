"""A runner's gateway preference, which it sends in its handshake.

This is separate from `gateways.py` so that a client can import the handshake without importing the model's tables.
"""

import enum


class GatewayPreference(enum.StrEnum):
    """What a runner asks of the gateway that it has dialled."""

    ANY = "any"
    """The runner goes to whichever gateway the cluster assigns."""
    STAY = "stay"
    """The runner asks to be served by the gateway that it dialled."""
    STUCK = "stuck"
    """The runner must stay, because it could not reach the gateway that it was assigned."""
