"""Users: the remote clients that may use the cluster, each with one public key and one role."""

import enum

import msgspec

from statemachine.kernel import App, Record, Steps, Transaction, View
from statemachine.kernel.errors import Conflict, NotFound
from statemachine.kernel.public import public
from statemachine.kernel.steps import collect
from statemachine.model.cluster import trust
from statemachine.model.names import check_name
from statemachine.model.texts import quoted

app = App("raftctl.users")

USER = "user"
"""The marker in a certificate which says that its holder is a user, and not a node.

The user's role is not in the certificate, so that the role can be revoked.
"""


class Role(enum.StrEnum):
    """A remote user's role. Each role has all the permissions of the roles that are listed before it."""

    READER = "reader"
    WRITER = "writer"
    OPERATOR = "operator"
    ADMIN = "admin"

    def covers(self, other: "Role") -> bool:
        return _RANKS[self] >= _RANKS[other]


_RANKS = {role: rank for rank, role in enumerate(Role)}


class User(Record):
    """The stored record of a user."""

    name: str
    role: Role
    key: str
    """The fingerprint of the user's public key."""


@public
class UserInfo(msgspec.Struct, frozen=True):
    """A user's name and role, and the fingerprint of the user's public key."""

    name: str
    role: str
    key: str


users = app.table("users", User)


def describe(user: User) -> UserInfo:
    return UserInfo(user.name, str(user.role), user.key)


@app.command(name="add", role="admin", quota=False)
def add(tx: Transaction, user: User) -> None:
    """Add a user, unless the name is taken."""
    check_name("user", user.name)
    if tx.get(users, user.name):
        raise Conflict(f"there is a user called {user.name} already.\nTo replace its key, first run `raftctl user rm`.")
    tx.put(users, user.name, user)


@app.command(name="remove", role="admin")
def remove(tx: Transaction, name: str) -> None:
    """Delete a user, whose credentials then stop working."""
    if tx.delete(users, name) is None:
        raise NotFound(f"there is no user called {quoted(name)}")
    tx.delete(trust.user_progress, name)


@app.long_query(name="everyone", role="admin")
def everyone(view: View) -> Steps[list[UserInfo]]:
    """Return all users, in order of name."""
    return (yield from collect(map(describe, view.values(users))))
