"""The leader hook that records each election as a cluster event, and copies new events to the leader's own log."""

from statemachine.kernel import App, AsyncLeadership
from statemachine.model import events
from statemachine.runtime.logs import logger

app = App("raftctl.event_log")


@app.while_leader
async def log_events(leader: AsyncLeadership) -> None:
    logged = events.latest(leader.view)
    await leader.call(events.note_election, leader.node_name, leader.term)
    async for _ in leader.changes(events.counts):
        while page := events.page(leader.view, logged):
            for each in page:
                level = "WARNING" if each.kind == "warning" else "INFO"
                logger.log(level, "an event", kind=each.kind, subject=each.subject, message=each.message)
            logged = page[-1].number
