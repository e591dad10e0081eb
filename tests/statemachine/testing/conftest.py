from statemachine.testing.fixtures import local_cluster

__all__ = ["local_cluster"]
