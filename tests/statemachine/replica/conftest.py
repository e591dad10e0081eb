from tests.statemachine.simulated import cluster, form

__all__ = ["cluster", "form"]
