"""Makes a public class report the package from which users import it, in tracebacks, reprs and pickles.

The module that defines a class is not part of the public interface, and may change in any release.
"""

from typing import TypeVar

C = TypeVar("C", bound=type)


def public(cls: C) -> C:
    """Mark a class that `statemachine` exports."""
    cls.__module__ = "statemachine"
    return cls


def public_in_testing(cls: C) -> C:
    """Mark a class that `statemachine.testing` exports."""
    cls.__module__ = "statemachine.testing"
    return cls
