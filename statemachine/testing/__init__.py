"""Tools for testing: `LocalCluster` for users' apps, and the project's own deterministic simulator.

Read `local.py` first. `fixtures.py` offers it to pytest, and `determinism.py` checks the app's commands. `simulator/`
is not public. This package may import the whole library, and nothing in the library imports it.
"""

from statemachine.testing.determinism import NotDeterministic
from statemachine.testing.local import LocalCluster
from statemachine.testing.simulator.invariants import Violated

__all__ = ["LocalCluster", "NotDeterministic", "Violated"]
