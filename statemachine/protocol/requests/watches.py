"""The requests of watches on keys.

A client opens one stream, adds any number of watches to it, and keeps one `NextEvents` open for all of them. A stream
ends with its connection. The client then opens another, and adds each watch again from where it had reached.
"""

from typing import Annotated

import msgspec

from statemachine.model.kv.keys import Range
from statemachine.model.kv.ranges import KeyValue
from statemachine.protocol.rpc import Request

MAX_WATCHES = 2**14
"""The most watches that one connection may have open."""

_Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class OpenWatchStream(Request[int], tag="OpenWatchStream"):
    """Opens a cursor that carries the events of many watches. It has none at first."""

    required_role = "reader"


class AddWatch(Request[None], tag="AddWatch"):
    """Adds to a stream a watch of the writes to a range of keys after a revision. The client chooses its `number`."""

    required_role = "reader"
    cursor: int
    number: _Natural
    span: Range
    after: _Natural
    previous: bool = False
    """Whether each event also carries what its write replaced."""
    paused: bool = False
    within: tuple[str, ...] | None = None
    """The prefixes outside of which no key is shown. The gateway fills this in for a user who has prefixes."""


class CheckWatch(Request[None], tag="CheckWatch"):
    """Raises unless a range of keys can be watched after a revision, which must have been reached and still be kept."""

    required_role = "reader"
    span: Range
    after: _Natural


class AdjustWatches(Request[None], tag="AdjustWatches"):
    """Pauses, resumes and removes watches. A paused watch gets no events, and advances only up to its next one."""

    required_role = "reader"
    cursor: int
    pause: list[int]
    resume: list[int]
    remove: list[int]
    wants_progress: bool = False
    """Whether to send a page at once if the revision has advanced, even if it has no events."""


class KeyEvent(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One write to a key."""

    key: bytes
    revision: int
    transaction: int
    """The first revision of the write's transaction. etcd's API shows this as the event's revision."""
    current: KeyValue | None
    """The key after the write, or None if it was deleted."""
    previous: KeyValue | None
    """The key before the write, if it existed and the watch asked for it."""


class Delivery(msgspec.Struct, array_like=True):
    """The next events of some watches, which all get the same ones."""

    watches: list[int]
    events: list[KeyEvent]
    through: int
    """The revision up to which these watches have now been sent every event."""
    is_current: bool = False
    """Whether they have caught up. Until their next delivery, they then advance with each page's `through`."""
    is_partial: bool = False
    """Whether `through` lies inside a transaction, so that the next delivery may have more of its events."""
    floor: int | None = None
    """If set, the watches have ended because they fell behind. It is the oldest revision that can be watched from."""


class Events(msgspec.Struct):
    """One page of a stream."""

    deliveries: list[Delivery]
    through: int
    """The revision up to which every watch that has caught up has been sent every event, counting this page."""


class NextEvents(Request[Events], tag="NextEvents"):
    """Asks for a stream's next pages. Each is sent as a part of the answer as soon as it has events.

    The page that does not fit in a window of 8 KiB is the reply, and nothing more is sent until the client asks
    again. So the request is the client's acknowledgement, and bounds what can be on its way to the client.
    """

    required_role = "reader"
    cursor: int
    interval: float
    """The seconds between the empty pages that report a newer revision. They come sooner if history is moving on."""


ForWatch = OpenWatchStream | AddWatch | CheckWatch | AdjustWatches | NextEvents
