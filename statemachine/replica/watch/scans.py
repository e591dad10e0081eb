"""The entries under a prefix as they were at one moment, in pages."""

from statemachine.kernel.views import FrozenView
from statemachine.model.kv import store as kv
from statemachine.protocol.requests.cluster import Entries, Scan
from statemachine.replica.consensus.fsm import Store


class KeyScan:
    def __init__(self, store: Store, request: Scan) -> None:
        self._view, self._revision = FrozenView(store.state), store.state.counter
        self._prefix = request.prefix
        self._start: str | None = request.start

    def close(self) -> None:
        self._view.close()

    def next_entries(self) -> Entries:
        entries: list[kv.Entry] = []
        if self._start is not None:
            entries, self._start = kv.page(self._view, self._prefix, self._start)
        return Entries(entries, self._revision, more=self._start is not None)
