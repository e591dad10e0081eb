"""Users: remote clients, each pinned to one key and given one role."""

import enum

import msgspec

from statemachine.kernel.app import App
from statemachine.kernel.errors import Conflict, NotFound
from statemachine.kernel.public import public
from statemachine.kernel.records import Record
from statemachine.kernel.steps import Steps, collect
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model.names import check_name
from statemachine.model.texts import quoted

app = App("raftctl.users")

USER = "user"
"""What a user's certificate is marked as. The role is not in it, so that it can be taken away."""


class Role(enum.StrEnum):
    """Each may do all that those before it may."""

    READER = "reader"
    WRITER = "writer"
    OPERATOR = "operator"
    ADMIN = "admin"

    def covers(self, other: "Role") -> bool:
        return _RANKS[self] >= _RANKS[other]


_RANKS = {role: rank for rank, role in enumerate(Role)}


class User(Record):
    name: str
    role: Role
    key: str
    """The fingerprint of the user's public key."""


@public
class UserInfo(msgspec.Struct, frozen=True):
    name: str
    role: str
    key: str


users = app.table("users", User)


def describe(user: User) -> UserInfo:
    return UserInfo(user.name, str(user.role), user.key)


@app.command(name="add", role="admin", quota=False)
def add(tx: Transaction, user: User) -> None:
    check_name("user", user.name)
    if tx.get(users, user.name):
        raise Conflict(f"there is a user called {user.name} already.\nTo replace its key, first run `raftctl user rm`.")
    tx.put(users, user.name, user)


@app.command(name="remove", role="admin")
def remove(tx: Transaction, name: str) -> None:
    if tx.delete(users, name) is None:
        raise NotFound(f"there is no user called {quoted(name)}")


@app.long_query(name="everyone", role="admin")
def everyone(view: View) -> Steps[list[UserInfo]]:
    return (yield from collect(map(describe, view.values(users))))
