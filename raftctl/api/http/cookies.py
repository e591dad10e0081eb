"""The browsers that have logged in, each of which holds a random cookie.

The server keeps only a digest of each cookie and its path. Logging out deletes that, so a copy of the cookie ends too.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from litestar.datastructures import Cookie

from statemachine.kernel.errors import StorageError
from statemachine.model.cluster.tokens import digest_of
from statemachine.node.directory import Document, read_document, write_document
from statemachine.runtime.concurrency import off_loop

MAX_PER_SUBJECT = 100
"""How many logins one token may have. A further one ends the oldest."""


class _Login(msgspec.Struct, frozen=True):
    subject: str
    expires_at: float | None

    @property
    def is_valid(self) -> bool:
        return self.expires_at is None or time.time() < self.expires_at


class _LoginsFile(Document, frozen=True):
    logins: dict[str, _Login]


class LoginCookies:
    """Gives out cookies, and recognises them. Each is valid under one path, which `login_path.py` explains.

    With a `file`, the logins outlast the process. If that cannot be read or written, browsers must log in again.
    """

    def __init__(self, file: Path | None = None, *, is_secure: bool = False, lifetime: int | None = None) -> None:
        self._file, self._is_secure, self._lifetime = file, is_secure, lifetime
        self._logins: dict[str, _Login] = {}
        self._saving = asyncio.Lock()
        with contextlib.suppress(StorageError):
            if file and (saved := read_document(file, _LoginsFile)):
                self._logins = saved.logins

    async def begin(self, subject: str, path: str) -> Cookie:
        """Log a browser in, and return its cookie."""
        own = [key for key, login in self._logins.items() if login.subject == subject]
        oldest = own[: 1 - MAX_PER_SUBJECT]
        self._logins = {key: login for key, login in self._logins.items() if login.is_valid and key not in oldest}
        value = secrets.token_urlsafe(32)
        self._logins[digest_of(path + value)] = _Login(subject, self._lifetime and time.time() + self._lifetime)
        await self._save()
        return self._cookie(path, value, self._lifetime)

    def subject_of(self, cookies: Mapping[str, str], path: str) -> str | None:
        """Return the subject for which a request's cookies stand, or None if they hold no valid login."""
        login = self._logins.get(self._key(cookies, path))
        return login.subject if login and login.is_valid else None

    async def end(self, cookies: Mapping[str, str], path: str) -> Cookie:
        """Log a browser out, and return the cookie that clears its own."""
        if self._logins.pop(self._key(cookies, path), None):
            await self._save()
        return self._cookie(path, "", 0)

    def _key(self, cookies: Mapping[str, str], path: str) -> str:
        return digest_of(path + cookies.get(self._name(path), ""))

    def _name(self, path: str) -> str:
        """Return a cookie's name. It includes the path, so a service on another port cannot set one that hides it."""
        return f"{'__Secure-' * self._is_secure}raftctl{path.removeprefix('/')}"

    def _cookie(self, path: str, value: str, max_age: int | None) -> Cookie:
        return Cookie(
            self._name(path), f"{path}/", value, max_age=max_age, secure=self._is_secure, httponly=True, samesite="lax"
        )

    async def _save(self) -> None:
        if self._file:
            async with self._saving:
                await off_loop(_write_or_remove, self._file, _LoginsFile(dict(self._logins)))


def _write_or_remove(file: Path, content: _LoginsFile) -> None:
    """Write the logins. On a full disk the old file is removed, because it may hold a login that has ended."""
    try:
        write_document(file, content)
    except OSError:
        with contextlib.suppress(OSError):
            file.unlink()
