"""`cluster.users`: the users who may connect to the cluster remotely."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from statemachine.client.api.base import Api
from statemachine.client.rpc import credentials
from statemachine.client.sync import Blocking, blocking
from statemachine.kernel.errors import Conflict, Invalid, OutcomeUnknown
from statemachine.model.cluster import users
from statemachine.model.cluster.nodes import MANAGER
from statemachine.model.cluster.users import Role, User, UserInfo
from statemachine.model.names import check_name
from statemachine.protocol.requests import cluster as requests
from statemachine.runtime import files


class AsyncUsers(Api):
    """Adds, lists and removes remote users."""

    async def add(
        self, name: str, *, role: Literal["reader", "writer", "operator", "admin"], output: str | os.PathLike[str]
    ) -> UserInfo:
        """Add a user, and write its credentials to a new file. The private key is made locally, and never sent."""
        from transports import certificates

        check_name("user", name)
        if role not in tuple(Role):
            raise Invalid(f"a role is one of {', '.join(Role)}")
        if os.path.lexists(output):
            raise Conflict(f"{output} exists already, and may be the only copy of a key.\nPick another file.")
        key = certificates.new_key()
        user = User(name, Role(role), certificates.key_fingerprint(key))
        certificate, authority = await self._caller.request(requests.Certify(name, certificates.public_key(key)))
        found = await self._caller.request(requests.ListNodes())
        managers = [node.address for node in found if node.address and node.role == MANAGER]
        pems = authority.decode(), certificate.decode(), key.decode()
        content = msgspec.json.format(
            msgspec.json.encode(credentials.Credentials(credentials.FORMAT, name, managers, *pems))
        )
        try:
            with files.replacing(Path(output)) as file:
                file.write(content + b"\n")
                file.flush()
                await self._caller.call(users.add, user)
        except OutcomeUnknown as error:
            raise OutcomeUnknown(f"{error}\nIf `raftctl user ls` shows {name}, remove it and add it again.") from None
        except OSError as error:
            raise Invalid(f"cannot write {output}: {error.strerror}") from None
        return users.describe(user)

    async def list(self) -> list[UserInfo]:
        """Return every user, with its role."""
        return await self._caller.read(users.everyone)

    async def remove(self, name: str) -> None:
        """Remove a user. Its requests are refused from now on, and its locks and sessions expire at their TTL."""
        await self._caller.call(users.remove, name)


class Users(Blocking[AsyncUsers]):
    """The blocking form of `AsyncUsers`."""

    add = blocking(AsyncUsers.add)
    list = blocking(AsyncUsers.list)
    remove = blocking(AsyncUsers.remove)
