"""The requests that show which of an app's commands the managers' logs hold, and that empty those logs."""

import msgspec

from statemachine.kernel.public import public
from statemachine.protocol.rpc import Request


@public
class CommandInfo(msgspec.Struct, frozen=True):
    """One version of one of an app's commands. Managers are given by name."""

    name: str
    version: int
    missing_from: list[str]
    """The managers whose code lacks it. Calls are refused while there are any."""
    logged: int
    """The most calls to it that any manager's log holds."""
    needed_by: list[str]
    """The managers whose logs hold it, or that did not answer. With none, and no caller left, it can be deleted."""


class ListAppCommands(Request[list[CommandInfo]], tag="ListAppCommands"):
    """Returns the commands that any manager's app has, in order of name and version."""

    required_role = "reader"


class CompactLogs(Request[int], tag="CompactLogs"):
    """Waits until no manager's log holds an entry from before the request. Returns the index of the last of those."""

    required_role = "admin"


class CountLoggedCommands(Request[dict[str, int]], tag="CountLoggedCommands"):
    """Asks another manager for the number of calls to each of its app's commands that its log holds."""


class CompactLog(Request[None], tag="CompactLog"):
    """Asks another manager to drop its log's entries up to an index, and waits until it has."""

    index: int


AboutAllLogs = ListAppCommands | CompactLogs
AboutOneLog = CountLoggedCommands | CompactLog
