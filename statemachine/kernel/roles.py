"""The roles that commands, queries, requests and watchable tables declare, to say who may use them remotely."""

from typing import Literal, NamedTuple, get_args

from statemachine.kernel.errors import Invalid

BUILT_IN_PREFIX = "raftctl."
"""The beginning of the name of every built-in table, command and query."""

RoleName = Literal["reader", "writer", "operator", "admin", "runner"]
"""The least role that a user needs or, for built-ins only, `runner` for what runner nodes use and no user may."""


class WatchRule(NamedTuple):
    """Who may watch a table or an index. With `own_rows`, a node may watch only the value that is its own ID."""

    role: RoleName
    own_rows: bool


def resolve_role(name: str, declared: RoleName | None, least: RoleName) -> RoleName | None:
    """Return the role that the command or query `name` requires, or None if only a manager's owner may use it.

    `least` is the default for a user's app, and also the lowest role that it may declare. A built-in has no default.
    """
    roles = get_args(RoleName)
    is_built_in = name.startswith(BUILT_IN_PREFIX)
    allowed = roles[roles.index(least) : None if is_built_in else roles.index("runner")]
    if declared is None:
        return None if is_built_in else least
    if declared not in allowed:
        raise Invalid(f"the role of {name} must be one of {', '.join(allowed)}, not {declared!r}", code="bad_role")
    return declared
