"""The stored form of a job's `notify`, and the rules that a valid one follows."""

import re
from collections.abc import Iterator
from typing import Literal, get_args

import msgspec

from statemachine.kernel import Record
from statemachine.model.names import is_name

MAX_RULES = 8
MAX_URL = 2048
MAX_COMMAND = 16 * 2**10
WEBHOOK_VARIABLE = "RAFTCTL_WEBHOOK"

Event = Literal["failed", "recovered", "succeeded", "skipped", "overdue", "crash_loop", "rolled_back", "stalled"]
EVENTS: tuple[Event, ...] = get_args(Event)
DEFAULT_EVENTS = tuple(event for event in EVENTS if event != "succeeded")
_SERVICE_FAILURES = "crash_loop", "rolled_back", "stalled"
_URL = re.compile(r"https?://(?![/?#])[!-~]+")


class Rule(Record):
    """One entry of `notify`. It has one of a URL, the name of a secret that holds a URL, and a command."""

    on: tuple[Event, ...] = DEFAULT_EVENTS
    url: str | None = None
    secret: str | None = None
    command: tuple[str, ...] = msgspec.field(name="notify_command", default=())
    """The stored name is one that no call of release 0.1 contains, which is how a call's new fields are recognised."""

    def __repr__(self) -> str:
        """Leave out the URL, which lets anybody post to the channel."""
        return f"Rule(on={self.on}, {self.target})"

    @property
    def target(self) -> str:
        """A description of who is told, which any reader may see."""
        return "command" if self.command else f"webhook in the secret {self.secret}" if self.secret else "webhook"

    def wants(self, event: Event, *, is_service: bool) -> bool:
        """Return whether an event matches. `failed` covers a service's failures, and `succeeded` a run's recovery."""
        if event == "recovered" and not is_service and "succeeded" in self.on:
            return True
        return event in self.on or (event in _SERVICE_FAILURES and "failed" in self.on)


class Delivery(Record):
    """Marks the spec of a job that delivers an alert. With no command in the spec, the node posts to a webhook."""

    alert: str
    url: str | None = None
    """The webhook's URL, unless it is in a secret."""

    def __repr__(self) -> str:
        return f"Delivery({self.alert})"


def conditions(rules: tuple[Rule, ...], *, is_service: bool) -> Iterator[tuple[str, object, str]]:
    """Yield each condition on `notify` as its field, whether it holds, and the error if not. None quotes a URL."""
    yield "notify", len(rules) <= MAX_RULES, f"a job may list {MAX_RULES} entries in `notify`"
    possible = ("failed", "recovered", *(_SERVICE_FAILURES if is_service else ("succeeded", "skipped", "overdue")))
    for number, rule in enumerate(rules):
        field, targets = f"notify.{number}", (rule.url is not None) + (rule.secret is not None) + bool(rule.command)
        yield field, targets == 1, "an entry of `notify` takes either `webhook` or `command`"
        can_happen = len(rule.on) <= len(EVENTS) and any(event in possible for event in rule.on)
        yield f"{field}.on", can_happen, f"`on` needs an event that this job can have: {', '.join(possible)}"
        is_url = rule.url is None or (len(rule.url) <= MAX_URL and _URL.fullmatch(rule.url))
        advice = f"of up to {MAX_URL:,} ASCII characters with no space, or {{secret: NAME}}"
        yield f"{field}.webhook", is_url, f"`webhook` takes an http or https URL {advice}"
        is_secret = rule.secret is None or is_name(rule.secret)
        yield f"{field}.webhook", is_secret, "`secret` takes the name of a secret, and never its value"
        size = len(rule.command) + sum(map(len, rule.command[:MAX_COMMAND]))
        yield f"{field}.command", size <= MAX_COMMAND, "a command in `notify` may have 16 KiB"
        yield (
            f"{field}.command",
            not any("\0" in word for word in rule.command),
            "a command cannot hold a NUL character",
        )
