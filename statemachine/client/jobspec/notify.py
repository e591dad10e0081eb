"""Compiles a job's `notify` into its stored rules, and finds the scripts that those rules run."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from statemachine.client.jobspec import shipping
from statemachine.client.jobspec.job import Job, Notify
from statemachine.model.alerts.rules import DEFAULT_EVENTS, EVENTS, Rule
from statemachine.model.jobs.spec import BadField, stays_inside


def rules(job: Job, arguments: Callable[[Sequence[str] | str], tuple[str, ...]]) -> tuple[Rule, ...]:
    """Return the job's rules. `arguments` turns a command as it was typed into its arguments."""

    def rule(entry: Notify) -> Rule:
        on, webhook = entry.get("on", DEFAULT_EVENTS), entry.get("webhook")
        wanted = tuple(event for event in EVENTS if event in ([on] if isinstance(on, str) else on))
        url, secret = (None, webhook["secret"]) if isinstance(webhook, dict) else (webhook, None)
        return Rule(wanted, url, secret, arguments(entry.get("command", ())))

    return tuple(map(rule, job.notify))


def scripts(job: Job, folder: Path, shipped: Sequence[shipping.LocalFile]) -> Iterator[shipping.LocalFile]:
    """Yield the scripts, such as `./page.sh`, that the rules' commands begin with and the job does not ship yet.

    A missing script is an error now, because it would otherwise go unnoticed until the job fails.
    """
    paths = {local.shipped.path for local in shipped}
    for number, path in script_paths(job):
        if path not in paths:
            if not os.path.isfile(folder / path):
                cause = f"the command runs ./{path[:200]}, and there is no such file"
                raise BadField(f"notify.{number}.command", cause)
            paths.add(path)
            yield from shipping.find_as(folder / path, path)


def script_paths(job: Job) -> Iterator[tuple[int, str]]:
    """Yield the number of each rule whose command begins with a local script, and that script's path."""
    for number, entry in enumerate(() if job.image else job.notify):
        command = entry.get("command", ())
        first = next(iter(command.split() if isinstance(command, str) else command), "").rstrip(";")
        if first.startswith("./") and stays_inside(path := first[2:]):
            yield number, path
