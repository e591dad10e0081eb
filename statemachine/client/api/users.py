"""`cluster.users`: the users who may connect to the cluster remotely."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from statemachine.client.api.base import Api
from statemachine.client.rpc import credentials
from statemachine.client.sync import Blocking, blocking
from statemachine.kernel.errors import Conflict, Error, Invalid, OutcomeUnknown
from statemachine.model.cluster import rotation, trust, users
from statemachine.model.cluster.nodes import MANAGER
from statemachine.model.cluster.users import Prefixes, Role, User, UserInfo
from statemachine.model.names import check_name
from statemachine.protocol.requests import cluster as requests
from statemachine.runtime import files


class AsyncUsers(Api):
    """Adds, lists and removes remote users."""

    async def add(
        self,
        name: str,
        *,
        role: Literal["reader", "writer", "operator", "admin"],
        output: str | os.PathLike[str],
        prefixes: Iterable[str] | None = None,
        read_prefixes: Iterable[str] | None = None,
    ) -> UserInfo:
        """Add a user, and write its credentials to a new file. The private key is made locally, and never sent.

        With `prefixes` or `read_prefixes`, a reader or a writer can use only the keys, locks and queues whose names
        begin with one of those, and nothing else of the cluster. It can only read those under `read_prefixes`.
        """
        from transports import certificates

        check_name("user", name)
        if role not in tuple(Role):
            raise Invalid(f"a role is one of {', '.join(Role)}")
        limits = None
        if prefixes is not None or read_prefixes is not None:
            limits = Prefixes(_as_tuple(prefixes), _as_tuple(read_prefixes))
            users.check_prefixes(Role(role), limits)
        if os.path.lexists(output):
            raise Conflict(f"{output} exists already, and may be the only copy of a key.\nPick another file.")
        key = certificates.new_key()
        user = User(name, Role(role), certificates.key_fingerprint(key))
        certificate, authority, held = await self._certify(name, certificates.public_key(key))
        found = await self._caller.request(requests.ListNodes())
        managers = [node.address for node in found if node.address and node.role == MANAGER]
        written = credentials.Credentials(
            credentials.FORMAT, name, managers, authority, certificate, key.decode(), held
        )
        try:
            with files.replacing(Path(output)) as file:
                file.write(written.encode())
                file.flush()
                if limits:
                    await self._caller.call(users.add_with_prefixes, user, limits)
                else:
                    await self._caller.call(users.add, user)
        except OutcomeUnknown as error:
            raise OutcomeUnknown(f"{error}\nIf `raftctl user ls` shows {name}, remove it and add it again.") from None
        except OSError as error:
            raise Invalid(f"cannot write {output}: {error.strerror}") from None
        if held:
            with contextlib.suppress(Error):  # The file's first use tells the cluster the same.
                await self._caller.without_request_id().call(rotation.note_user, name, held.serial)
        return users.describe(user, limits)

    async def list(self) -> list[UserInfo]:
        """Return every user, with its role and its prefixes."""
        return await self._caller.read(users.everyone)

    async def remove(self, name: str) -> None:
        """Remove a user. Its requests are refused from now on, and its locks and sessions expire at their TTL."""
        await self._caller.call(users.remove, name)

    async def _certify(self, name: str, public_key: bytes) -> tuple[str, str, trust.Trust | None]:
        """Return a user's certificate, the CAs to trust, and the trust document that names the certificate's CA."""
        while True:
            held = None
            with contextlib.suppress(Invalid):  # A gateway of release 0.1 does not know the query.
                held = await self._caller.read(trust.current)
            certificate, issuer = await self._caller.request(requests.Certify(name, public_key))
            if held is None or held.authority == issuer.decode():
                return certificate.decode(), held.client_authorities if held else issuer.decode(), held


def _as_tuple(prefixes: Iterable[str] | None) -> tuple[str, ...]:
    if isinstance(prefixes, str | bytes) or not isinstance(prefixes, Iterable | None):
        raise Invalid('prefixes are given as a list, such as ["billing/"]')
    return tuple(prefixes or ())


class Users(Blocking[AsyncUsers]):
    """The blocking form of `AsyncUsers`."""

    add = blocking(AsyncUsers.add)
    list = blocking(AsyncUsers.list)
    remove = blocking(AsyncUsers.remove)
