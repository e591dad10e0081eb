from typing import NamedTuple


class Mutation(NamedTuple):
    """A fix, the edit that takes it out, and the test that must notice. `source` is relative to `statemachine/`."""

    test: str
    source: str
    fix: str
    without: str
