"""Tools for testing: `LocalCluster` for users' apps, and the project's own deterministic simulator.

Read `local.py` first. `async_local.py` offers it to async tests and `fixtures.py` to pytest, and `determinism.py`
checks the app's commands. `memory.py` is a cluster in real time, for development. `simulator/` is not public. This
package may import the whole library, and nothing in the library imports it.
"""

from statemachine.testing.async_local import AsyncLocalCluster
from statemachine.testing.determinism import NotDeterministic
from statemachine.testing.local import LocalCluster
from statemachine.testing.memory import in_memory, in_memory_async
from statemachine.testing.simulator.invariants import Violated

__all__ = ["AsyncLocalCluster", "LocalCluster", "NotDeterministic", "Violated", "in_memory", "in_memory_async"]
