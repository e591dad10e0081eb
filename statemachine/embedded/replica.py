"""`AsyncReplica`, a cluster member that runs on the caller's event loop, and is also a client of its cluster."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Sequence
from types import UnionType
from typing import Any, Protocol, TypeVar

from statemachine.client.api.nodes import Invite
from statemachine.client.api.sessions import SessionRenewer
from statemachine.client.cluster import AsyncCluster
from statemachine.client.rpc.client import DEFAULT_TIMEOUT, Caller
from statemachine.embedded.lifecycle import Lifecycle
from statemachine.kernel import App, View
from statemachine.kernel.errors import Error, Invalid, NotFound
from statemachine.kernel.public import public
from statemachine.kernel.views import FrozenView
from statemachine.model import builtin
from statemachine.node import join
from statemachine.node.directory import DataDirectory
from statemachine.node.encryption import EncryptionOptions
from statemachine.node.startup import Bootstrap, Join, StartupPlan
from statemachine.protocol.join_code import JoinCode
from statemachine.protocol.requests import store as store_requests
from statemachine.replica.member import Member
from statemachine.replica.shared_secret import StaticCluster
from transports.address import Address, ListenAddress

T = TypeVar("T")
Path = str | os.PathLike[str]


class MemberOwner(Protocol):
    """Whatever runs a replica's member: a `Lifecycle` in real use, or a simulated node in tests."""

    def name(self) -> str: ...
    def member(self) -> Member: ...
    async def end(self) -> None: ...


@public
class Opening:
    """The result of `AsyncReplica.open` and the like. Await it, or enter it with `async with`, to open the replica."""

    def __init__(self, open_: Callable[[], Awaitable["AsyncReplica"]]) -> None:
        self._open = open_

    def __await__(self) -> Generator[Any, None, "AsyncReplica"]:
        return self._open().__await__()

    async def __aenter__(self) -> "AsyncReplica":
        self._replica = await self._open()
        return self._replica

    async def __aexit__(self, *_: object) -> None:
        await self._replica.close()


@public
class AsyncReplica(AsyncCluster):
    """A manager in this process, and a client of its cluster.

    Create one with `bootstrap`, `join`, `open` or `start`. If the directory holds a node already, each of these reopens
    it, with the options that it was last given. `listen` is `HOST:PORT`, by default port 7444 on every interface, and
    `advertise` is the address at which other nodes can dial this one. `encryption_key` is the path of a file with
    the key that encrypts the replica's log and snapshots.

    Several worker processes may open one directory with the same arguments. One of them holds the replica and runs its
    hooks, and the others use it through its socket. If the holder ends, another takes over.
    """

    def __init__(self, owner: MemberOwner, caller: Caller, renewer: SessionRenewer | None = None) -> None:
        super().__init__(caller, renewer)
        self._owner = owner

    @staticmethod
    def bootstrap(
        data_dir: Path,
        app: App | None = None,
        *,
        listen: str | None = None,
        advertise: str | None = None,
        name: str | None = None,
        quota: int | None = None,
        encryption_key: Path | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Opening:
        """Start a new cluster, whose state may grow to `quota` bytes (512 MiB by default)."""
        _check_type("quota", quota, int | None, "a number of bytes")
        return _opening(
            data_dir, app, Bootstrap(quota=quota), listen, advertise, name, EncryptionOptions(encryption_key), timeout
        )

    @staticmethod
    def join(
        data_dir: Path,
        app: App | None = None,
        *,
        peer: str,
        code: str,
        listen: str | None = None,
        advertise: str | None = None,
        name: str | None = None,
        encryption_key: Path | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Opening:
        """Join a cluster, with the `peer` and `code` of an invitation. The replica opens once it has caught up."""
        origin = Join(_parse(Address.parse, "peer", peer), _parse(JoinCode.parse, "code", code), timeout)
        return _opening(data_dir, app, origin, listen, advertise, name, EncryptionOptions(encryption_key), timeout)

    @staticmethod
    def open(
        data_dir: Path,
        app: App | None = None,
        *,
        listen: str | None = None,
        advertise: str | None = None,
        encryption_key: Path | None = None,
        old_encryption_key: Path | None = None,
        decrypt: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Opening:
        """Reopen an existing replica. This waits up to five seconds for a quorum, and then opens without one.

        With `old_encryption_key`, its files are changed from that key to `encryption_key`. With `decrypt`, they are
        stored unencrypted from now on.
        """
        encryption = EncryptionOptions(encryption_key, old_encryption_key, decrypt)
        return _opening(data_dir, app, None, listen, advertise, None, encryption, timeout)

    @staticmethod
    def start(
        data_dir: Path,
        app: App | None = None,
        *,
        peers: Sequence[str],
        secret: str,
        listen: str | None = None,
        advertise: str | None = None,
        name: str | None = None,
        encryption_key: Path | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Opening:
        """Form a cluster with `peers`, this replica's own address among them, or join or reopen the one they have.

        A new cluster forms only when every peer answers and is empty. Until then, this waits.
        """
        if isinstance(peers, str) or not isinstance(peers, Iterable) or not isinstance(secret, str):
            raise Invalid("`peers` takes a list of addresses, and `secret` a string")
        origin = StaticCluster.of([_parse(Address.parse, "peers", peer) for peer in peers], secret)
        return _opening(data_dir, app, origin, listen, advertise, name, EncryptionOptions(encryption_key), timeout)

    @property
    def name(self) -> str:
        """The node name of this replica."""
        return self._owner.name()

    @property
    def is_holder(self) -> bool:
        """Whether this process holds the replica now, and is not one of the other workers that use it."""
        with contextlib.suppress(Error):
            return bool(self._owner.member())
        return False

    @property
    def is_leader(self) -> bool:
        """Whether this replica leads. The answer can be out of date at once, so do a leader's work in a hook."""
        with contextlib.suppress(Error):
            return self._owner.member().engine.leading
        return False

    async def close(self) -> None:
        """Release locks and sessions, hand over leadership, and stop. The replica remains a member of its cluster."""
        try:
            await self._keeper.close()
        finally:
            await self._owner.end()  # First, so that a hook's teardown can still use this replica.
            await self._caller.close()

    async def invite(self, *, ttl: float = 3600, uses: int = 1) -> Invite:
        """Create an invitation, with the `peer` and `code` that another replica needs to join."""
        return await self.nodes.invite(ttl=ttl, uses=uses)

    @contextlib.asynccontextmanager
    async def read(self, *, stale: bool = False) -> AsyncIterator[View]:
        """Give a point-in-time view of the state that includes every write acknowledged before the call.

        With `stale`, the view is of whatever this replica has applied, and no other node is asked. Only the process
        that holds the replica has a view, so a service with several workers uses `query`.
        """
        if not stale:
            await self._caller.request(store_requests.Barrier())
        with contextlib.closing(FrozenView(self._owner.member().store.state)) as view:
            yield view


def _check_type(what: str, value: object, kind: type | UnionType, described: str = "a string") -> None:
    if not isinstance(value, kind):
        raise Invalid(f"`{what}` takes {described}")


def _parse(parse: Callable[[str], T], what: str, text: str) -> T:
    _check_type(what, text, str)
    try:
        return parse(text)
    except ValueError as error:
        raise Invalid(f"bad `{what}`: {error}") from None


def _opening(
    data_dir: Path,
    app: App | None,
    origin: Bootstrap | Join | StaticCluster | None,
    listen: str | None,
    advertise: str | None,
    name: str | None,
    encryption: EncryptionOptions,
    timeout: float,
) -> Opening:
    """Check the arguments of `bootstrap`, `join`, `open` or `start` at once, and return an `Opening` to await."""
    _check_type("advertise", advertise, str | None)
    _check_type("name", name, str | None)
    address = None if listen is None else _parse(ListenAddress.parse, "listen", listen)
    _check_type("data_dir", data_dir, str | os.PathLike, "a path")
    _check_type("encryption_key", encryption.key_file, str | os.PathLike | None, "the path of a file")
    _check_type("old_encryption_key", encryption.old_key_file, str | os.PathLike | None, "the path of a file")
    _check_type("decrypt", encryption.decrypt, bool, "True or False")
    apps = () if app is None else (app,)
    builtin.combined_with(apps)
    plan = StartupPlan(
        origin, address, advertise, name, embedded=True, apps=tuple(each.name for each in apps), encryption=encryption
    )

    async def open_() -> AsyncReplica:
        directory = DataDirectory(data_dir)
        if origin is None and directory.node() is None:
            raise NotFound(f"there is no replica in {directory.path}.\nMake one with `bootstrap`, `join` or `start`.")
        if isinstance(origin, Join) and directory.node():
            await join.require_same_cluster(directory, origin.peer, origin.code)
        lifecycle = Lifecycle(directory, plan, apps, timeout)
        await lifecycle.begin()
        return AsyncReplica(lifecycle, lifecycle.caller)

    return Opening(open_)
