"""Subscribes to the manager's changes on a caller's behalf, and has them arrive as etcd's events."""

from collections import deque
from collections.abc import AsyncGenerator
from typing import NamedTuple

from raftctl.api.etcd.services import operations
from raftctl.api.manager import Session
from statemachine.client.rpc.watches import Multiplexer, Subscription
from statemachine.kernel.errors import TooLarge
from statemachine.model.kv.keys import Range
from statemachine.protocol.etcd import Message, pb
from statemachine.protocol.requests.watches import MAX_WATCHES, KeyEvent

_EVENT_OVERHEAD = 600
_MAX_LINKS = 8


class Event(NamedTuple):
    """One write, as an `Event` message that all of the watches which get it share."""

    revision: int
    is_delete: bool
    message: Message
    size: int


def _event_of(event: KeyEvent) -> Event:
    message = pb.Event()
    if event.current:
        operations.fill(message.kv, event.current)
    else:
        message.type, message.kv.key, message.kv.mod_revision = pb.EventType.DELETE, event.key, event.transaction
    if event.previous:
        operations.fill(message.prev_kv, event.previous)
    return Event(event.transaction, event.current is None, message, message.ByteSize())


class EventMultiplexer(Multiplexer[Event]):
    """Carries some of one caller's subscriptions, on a link of its own."""

    def _convert(self, events: list[KeyEvent]) -> tuple[list[Event], int]:
        converted = list(map(_event_of, events))
        return converted, sum(each.size for each in converted) + _EVENT_OVERHEAD * len(converted)


class Multiplexers:
    """All of one caller's multiplexers. It has several if it needs more watches than one link carries."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._all: list[EventMultiplexer] = []

    def with_room(self) -> EventMultiplexer:
        """Return a multiplexer that has room for another subscription, or raise `TooLarge`."""
        if (found := next((each for each in self._all if each.count < MAX_WATCHES), None)) is None:
            if len(self._all) == _MAX_LINKS:
                raise TooLarge(f"a caller may have {_MAX_LINKS * MAX_WATCHES:,} watches open at one manager")
            self._all.append(found := EventMultiplexer(self._session.new_caller()))
        return found


async def events_after(session: Session, span: Range, revision: int) -> AsyncGenerator[Message, None]:
    """Yield the events in a range after a revision that a read has returned."""
    events: deque[Event] = deque()
    subscription = Subscription(session.shared(Multiplexers).with_room(), span, False, events)
    try:
        subscription.start(revision)
        while await subscription.updated.until(lambda: events or subscription.error):
            while events:
                yield events.popleft().message
            if subscription.error:
                raise subscription.error
            subscription.ask_for_more()
    finally:
        subscription.close()
