"""Increments, under a lock and for ever, a counter that is kept at the other end of its stdin and stdout."""

import contextlib
import sys

import statemachine as sm


def increment(held):
    value = input(f"read {held.token}\n")
    if value == "refused" or input(f"write {held.token} {int(value) + 1}\n") == "refused":
        input(f"{'knew' if held.lost.is_set() else 'surprised'} {held.token}\n")


with sm.connect(credentials=sys.argv[1]) as cluster:
    while True:
        with (
            contextlib.suppress(sm.LockLost, sm.Unavailable, sm.OutcomeUnknown),
            cluster.lock("counter", ttl=1) as held,
        ):
            increment(held)
