"""What users may see of locks, semaphores and elections. A session's ID is a secret, so nothing here holds one."""

from datetime import UTC, datetime
from itertools import islice

from statemachine.kernel import App, Record, View
from statemachine.kernel.public import public
from statemachine.model.kv import keys, locks

app = App("raftctl.lock_views")

MAX_SHOWN = 1100
"""The most contenders of one lock that are described, which is all its holders and at least 100 waiters."""
_PAGE = 400
"""A page of the listing ends with the lock that takes it to this many contenders."""


@public
class ContenderInfo(Record):
    """A holder of a lock, or a waiter for it. What a client or a manager of release 0.1 did not record is None."""

    token: int | None
    """The fencing token, which a waiter does not have yet."""
    value: str | None
    user: str | None
    """The user's name, or `node:NAME` for a program that connected through that node's data directory."""
    host: str | None
    """The host name, as the client itself reported it. So is `pid`."""
    pid: int | None
    since: datetime | None
    """When a holder was granted the lock, or a waiter asked for it."""
    shared: bool
    """Whether it asked for a shared lock or a semaphore."""
    revoked: bool


@public
class LockInfo(Record):
    """A lock, semaphore or election, with its holders and waiters in the order in which they asked."""

    name: str
    holders: tuple[ContenderInfo, ...]
    waiters: tuple[ContenderInfo, ...]
    limit: int | None
    """The limit of a semaphore, or None for a lock."""


@app.query(name="inspect", role="reader")
def inspect(view: View, name: str) -> LockInfo:
    """Describe a lock. One that is not in use has no holders and no waiters."""
    locks.check_name(name)
    line = [_describe(view, contender) for _, contender in islice(view.find(locks.in_line, name), MAX_SHOWN)]
    sharing = view.get(locks.sharings, name)
    return LockInfo(
        name,
        tuple(each for each in line if each.token is not None),
        tuple(each for each in line if each.token is None),
        sharing.limit if sharing and sharing.limit != locks.SHARED else None,
    )


@app.query(name="page", role="reader")
def page(
    view: View, prefix: str, after: str, within: tuple[str, ...] | None = None
) -> tuple[tuple[LockInfo, ...], bool]:
    """Describe the next locks in use after `after` whose names begin with `prefix`, and say whether there are more.

    With `within`, only the names that are also under one of those prefixes are included.
    """
    found: list[LockInfo] = []
    size = 0
    for part in keys.prefixes_under(prefix, within):
        while first := next(view.find(locks.in_line, start=(max(part, after + "\0"),)), None):
            if not first[1].lock.startswith(part):
                break
            if size >= _PAGE:
                return tuple(found), True
            found.append(info := inspect(view, after := first[1].lock))
            size += len(info.holders) + len(info.waiters)
    return tuple(found), False


def _describe(view: View, contender: locks.Contender) -> ContenderInfo:
    claim = locks.claim_of(view, contender)
    user, is_shared = claim.user and claim.user.removeprefix("user:"), claim.limit is not None
    since = None if claim.since is None else datetime.fromtimestamp(claim.since, UTC)
    return ContenderInfo(contender.token, claim.value, user, claim.host, claim.pid, since, is_shared, claim.is_revoked)
