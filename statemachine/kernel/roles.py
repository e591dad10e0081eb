"""The roles that commands, queries, requests and tables declare, to say who may use them from another machine."""

from typing import Literal

RoleName = Literal["reader", "writer", "operator", "admin", "runner"]
"""The least role that a user needs, or `runner` for what only runner nodes may use."""
