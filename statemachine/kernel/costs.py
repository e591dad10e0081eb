"""Estimates of how long commands take to apply, so that the leader does not put too much work in one log entry.

All costs are in microseconds. Only the leader uses them, and they have no effect on a command's result.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from statemachine.kernel.commands import Command
from statemachine.kernel.roles import BUILT_IN_PREFIX
from statemachine.kernel.views import View

C = TypeVar("C", bound=Command[..., Any])

ENTRY = 20_000
"""The most work that one log entry may hold, in estimated microseconds to apply it."""
HEAVY = ENTRY // 2
"""The cost, in microseconds, that is assumed for a built-in command that has no estimate."""
LIGHT = 10
"""The cost of writing one row, in microseconds. It is also assumed for every command of a user's app."""


def estimate(cost: int | Callable[[View, Any], int]) -> Callable[[C], C]:
    """Give a built-in command its cost: a constant, or a function of the state and the unpacked arguments."""

    def decorate(command: C) -> C:
        command.cost = cost
        return command

    return decorate


def of_call(view: View, command: Command[..., Any], arguments: Any) -> int:
    """Return the estimated cost of one call."""
    if command.cost is None:
        return HEAVY if command.name.startswith(BUILT_IN_PREFIX) else LIGHT
    return command.cost if isinstance(command.cost, int) else command.cost(view, arguments)
