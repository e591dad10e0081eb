"""`cluster.kv`: keys and values."""

from statemachine.client.caller import Caller
from statemachine.kernel.errors import Invalid
from statemachine.model import kv
from statemachine.model.kv import Entry


class AsyncKv:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def put(self, key: str, value: bytes | str, *, if_revision: int | None = None) -> int:
        """Set a key, and return the new revision. `if_revision` makes it conditional; 0 means absent."""
        try:
            data = value.encode() if isinstance(value, str) else value
        except UnicodeEncodeError as error:
            raise Invalid(f"the value is not valid text: {error.reason}") from None
        if isinstance(key, str) and isinstance(data, bytes):  # Other types are named when the call is packed.
            kv.check_limits(key, data)
        return await self._caller.call(kv.put, key, data, if_revision)

    async def get(self, key: str, *, stale: bool = False) -> Entry | None:
        """The entry, or None. With `stale`, it may be out of date, but needs no quorum."""
        return await (self._caller.read_stale(kv.get, key) if stale else self._caller.read(kv.get, key))

    async def delete(self, key: str, *, if_revision: int | None = None) -> bool:
        """Remove a key, and return whether it was there."""
        return await self._caller.call(kv.delete, key, if_revision)

    async def list(self, prefix: str = "") -> list[Entry]:
        """The entries under `prefix`, in key order. Each page of them is read at its own moment."""
        entries: list[Entry] = []
        start: str | None = ""
        while start is not None:
            page, start = await self._caller.read(kv.page, prefix, start)
            entries += page
        return entries
