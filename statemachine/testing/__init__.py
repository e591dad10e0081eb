"""For users, a cluster in one process. The rest of this package is the project's own simulator."""

from statemachine.testing.determinism import NotDeterministic
from statemachine.testing.local import LocalCluster
from statemachine.testing.simulator.invariants import Violated

__all__ = ["LocalCluster", "NotDeterministic", "Violated"]
