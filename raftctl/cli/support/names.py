"""Argument types for the names of things in the cluster, which shell completion looks up there."""

import contextlib
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import click

import statemachine as sm
from raftctl.cli.support.invocation import Invocation

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_TIMEOUT = 1.0
_MAX_KEYS = 200
_NEEDS_NO_QUOTES = re.compile(r"[\w./@%+-]+", re.ASCII)
"""Matches a name that needs no quoting in a shell.

Only such names are offered as completions. A shell inserts a completion unquoted, so any other could run as code.
"""


class _Name(click.types.StringParamType):
    """A string argument that is completed with the names that `find` gets from the cluster."""

    def __init__(self, noun: str, find: Callable[[sm.Cluster, str], Iterable[str]]) -> None:
        self.name, self._find = noun, find

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        invocation = replace(ctx.find_root().ensure_object(Invocation), request_timeout=_TIMEOUT)
        with contextlib.suppress(sm.Error), invocation.connect() as cluster:
            found = filter(_NEEDS_NO_QUOTES.fullmatch, self._find(cluster, incomplete))
            return [CompletionItem(name) for name in found if name.startswith(incomplete)]
        return []


NODE = _Name("node", lambda cluster, _: (node.name for node in cluster.nodes.list()))
JOB = _Name("job", lambda cluster, _: (job.name for job in cluster.jobs.list()))
TASK = _Name("task", lambda cluster, _: (task.id for task in cluster.jobs.tasks()))
DISK = _Name("disk", lambda cluster, _: (disk.name for disk in cluster.disks.list()))
SECRET = _Name("secret", lambda cluster, _: (secret.name for secret in cluster.secrets.list()))
USER = _Name("user", lambda cluster, _: (user.name for user in cluster.users.list()))
KEY = _Name(
    "key", lambda cluster, prefix: (entry.key for entry in cluster.kv.list(prefix, limit=_MAX_KEYS, keys_only=True))
)
