"""A deterministic simulator that runs the real engine, replica and model on a virtual clock."""

from statemachine.testing.invariants import Violated
from statemachine.testing.linearizability import Operation, Violation, find_violation
from statemachine.testing.simulation import simulate

__all__ = ["Operation", "Violated", "Violation", "find_violation", "simulate"]
