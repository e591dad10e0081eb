"""The worst cases of the dashboard's queries."""

from statemachine.model.overview import details, slots
from tests.statemachine.model.worst_cases.base import (
    LAST_STAGE,
    case,
    full_node,
    given,
    large_service,
    many_nodes,
    pipeline,
)

given(slots.grid, "web", 0, None, None, state=large_service)
given(details.demands, "web", state=large_service)
given(details.pipeline, LAST_STAGE[0], state=pipeline)
given(details.tasks_on, "a", state=full_node)
given(details.latest_events, details.MAX_EVENTS, None, "node", "a", state=many_nodes)


@case(details.task_context, large_service)
def a_replica(world):
    return (world.running()[0].id,)
