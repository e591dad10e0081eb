"""For users, a cluster in one process. For the project, a deterministic simulator of the real code under faults."""

from statemachine.testing.determinism import NotDeterministic
from statemachine.testing.invariants import Violated
from statemachine.testing.linearizability import Operation, Violation, find_violation
from statemachine.testing.local import LocalCluster
from statemachine.testing.simulation import simulate

__all__ = ["LocalCluster", "NotDeterministic", "Operation", "Violated", "Violation", "find_violation", "simulate"]
