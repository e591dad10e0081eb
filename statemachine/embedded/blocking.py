"""`Replica`, the blocking API of an embedded replica. It runs an `AsyncReplica` on a thread of its own."""

import contextlib
from collections.abc import Iterator, Sequence

from statemachine.client.api.nodes import Invite
from statemachine.client.blocking import Cluster
from statemachine.client.rpc.client import DEFAULT_TIMEOUT
from statemachine.client.sync import entered
from statemachine.embedded.replica import AsyncReplica, Opening, Path
from statemachine.kernel import App, View
from statemachine.kernel.public import public
from statemachine.replica.leader.shared_view import SharedView
from statemachine.runtime import shutdown
from statemachine.runtime.threads import LoopThread


@public
class Replica(Cluster):
    """A manager in this process, and a client of its cluster. Threads may share it.

    Create one with `bootstrap`, `join`, `open` or `start`. `AsyncReplica` describes their common options.
    """

    _inner: AsyncReplica

    @property
    def name(self) -> str:
        """The node name of this replica."""
        return self._inner.name

    @property
    def is_holder(self) -> bool:
        """Whether this process holds the replica now, and is not one of the other workers that use it."""
        return self._inner.is_holder

    @property
    def is_leader(self) -> bool:
        """Whether this replica leads. The answer can be out of date at once, so do a leader's work in a hook."""
        return self._inner.is_leader

    def read(self, *, stale: bool = False) -> contextlib.AbstractContextManager[View]:
        """Give a point-in-time view of the state that includes every write acknowledged before the call.

        With `stale`, the view is of whatever this replica has applied, and no other node is asked. Only the process
        that holds the replica has a view, so a service with several workers uses `query`.
        """
        return self._read(stale)

    @contextlib.contextmanager
    def _read(self, stale: bool) -> Iterator[View]:
        with entered(self._runner, self._inner.read(stale=stale)) as view:
            yield SharedView(view, self._runner)

    # `python -m tests.surface.blocking` writes the rest of this class from `AsyncReplica`.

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
    ) -> "Replica":
        """Start a new cluster, whose state may grow to `quota` bytes (512 MiB by default)."""
        return _open(
            AsyncReplica.bootstrap(
                data_dir,
                app,
                listen=listen,
                advertise=advertise,
                name=name,
                quota=quota,
                encryption_key=encryption_key,
                timeout=timeout,
            )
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
    ) -> "Replica":
        """Join a cluster, with the `peer` and `code` of an invitation. The replica opens once it has caught up."""
        return _open(
            AsyncReplica.join(
                data_dir,
                app,
                peer=peer,
                code=code,
                listen=listen,
                advertise=advertise,
                name=name,
                encryption_key=encryption_key,
                timeout=timeout,
            )
        )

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
    ) -> "Replica":
        """Reopen an existing replica. This waits up to five seconds for a quorum, and then opens without one.

        With `old_encryption_key`, its files are changed from that key to `encryption_key`. With `decrypt`, they are
        stored unencrypted from now on.
        """
        return _open(
            AsyncReplica.open(
                data_dir,
                app,
                listen=listen,
                advertise=advertise,
                encryption_key=encryption_key,
                old_encryption_key=old_encryption_key,
                decrypt=decrypt,
                timeout=timeout,
            )
        )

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
    ) -> "Replica":
        """Form a cluster with `peers`, this replica's own address among them, or join or reopen the one they have.

        A new cluster forms only when every peer answers and is empty. Until then, this waits.
        """
        return _open(
            AsyncReplica.start(
                data_dir,
                app,
                peers=peers,
                secret=secret,
                listen=listen,
                advertise=advertise,
                name=name,
                encryption_key=encryption_key,
                timeout=timeout,
            )
        )

    def invite(self, *, ttl: float = 3600, uses: int = 1) -> Invite:
        """Create an invitation, with the `peer` and `code` that another replica needs to join."""
        return self._runner.run(lambda: self._inner.invite(ttl=ttl, uses=uses))


def _open(opening: Opening) -> Replica:
    """Open an `AsyncReplica` on a new thread, and return its blocking form."""
    thread = LoopThread()
    try:
        inner = thread.run(lambda: opening)
        thread.at_exit({shutdown.HOOKS: inner._keeper.close, shutdown.REPLICAS: inner.close})
        return Replica(thread, inner)
    except BaseException:
        thread.close()
        raise
