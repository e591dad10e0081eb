from tests.statemachine.simulated import attended, cluster, form

__all__ = ["attended", "cluster", "form"]
