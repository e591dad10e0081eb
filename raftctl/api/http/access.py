"""Who is calling: the visitor that a request stands for, and the cookie with which a browser stays logged in."""

import base64
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol, Self, cast

from cryptography.fernet import Fernet, InvalidToken
from litestar.datastructures import Cookie
from litestar.di import NamedDependency, Provide
from litestar.types import Scope

import statemachine as sm
from statemachine.client.rpc.client import Caller
from statemachine.model.cluster.users import Role, UserInfo
from transports.link import Identity


@dataclass(eq=False)
class Visitor:
    """A caller who has logged in, with a client that has that caller's access and no more.

    The role only tells a page which actions to offer. The gateway decides what is allowed.
    """

    caller: Caller
    cluster: sm.AsyncCluster
    user: UserInfo
    can_log_out: bool
    open_requests: int = 0

    @classmethod
    def of(cls, caller: Caller, user: UserInfo, *, can_log_out: bool) -> Self:
        return cls(caller, sm.AsyncCluster(caller), user, can_log_out)

    @property
    def name(self) -> str:
        """The user's name, or an empty string for the owner of a node's data directory."""
        return self.user.name

    @property
    def role(self) -> Role:
        return Role(self.user.role)

    @property
    def has_prefixes(self) -> bool:
        return bool(self.user.prefixes or self.user.read_prefixes)


Client = NamedDependency[sm.AsyncCluster]
"""The type of a handler's parameter `cluster`."""
CurrentVisitor = NamedDependency[Visitor]
"""The type of a handler's parameter `visitor`."""


def visitor_of(scope: Scope) -> Visitor:
    """Return the visitor that the guard has admitted."""
    return cast(Visitor, scope["state"]["visitor"])


async def _visitor(scope: Scope) -> Visitor:
    return visitor_of(scope)


async def _cluster(scope: Scope) -> sm.AsyncCluster:
    return visitor_of(scope).cluster


DEPENDENCIES = {"visitor": Provide(_visitor), "cluster": Provide(_cluster)}


class LoginCookie:
    """A cookie whose value is encrypted and signed, so that it shows no token and cannot be made by anyone else.

    It is valid under one path, which `login_path.py` explains.
    """

    def __init__(self, key: bytes, *, is_secure: bool, lifetime: int | None) -> None:
        self._cipher, self._is_secure, self._lifetime = Fernet(base64.urlsafe_b64encode(key)), is_secure, lifetime
        self.name = "__Secure-raftctl" if is_secure else "raftctl"

    def sealed(self, subject: str, path: str) -> Cookie:
        return self._cookie(self._cipher.encrypt(subject.encode()).decode().rstrip("="), path, self._lifetime)

    def cleared(self, path: str) -> Cookie:
        return self._cookie("", path, 0)

    def subject_of(self, value: str) -> str | None:
        """Return what was sealed in a cookie, or None if the cookie is forged or has expired."""
        try:
            return self._cipher.decrypt(value.encode() + b"=" * (-len(value) % 4), self._lifetime).decode()
        except InvalidToken:
            return None

    def _cookie(self, value: str, path: str, max_age: int | None) -> Cookie:
        return Cookie(
            self.name, f"{path}/", value, max_age=max_age, secure=self._is_secure, httponly=True, samesite="lax"
        )


class Logins(Protocol):
    """How one kind of server recognises its callers. A subject is the text by which it knows a caller again."""

    cookie: LoginCookie
    takes_user_tokens: bool
    """Whether a user's token logs in. If not, only the one-time token in the URL that `raftctl ui` prints does."""

    def serves_host(self, host: str) -> bool:
        """Return whether a request may name this host, which is in lower case and has no port."""

    def subject_of(self, token: str) -> str | None:
        """Return the subject for which a token may stand, or None if it cannot be valid."""

    def visit(self, subject: str | Identity) -> AbstractAsyncContextManager[Visitor]:
        """Give the visitor for a subject or a client certificate during a block. Raises `Denied` if it is not valid."""
