"""Replays a node's log when it starts, and checks that each entry still does what it did the first time.

The state is not stored as such: it is rebuilt from the last snapshot and the entries after it. If a command has been
edited since, the rebuilt state would differ from the one that clients were told about. So the engine records the
state's digest after each entry that it applies, and a replay that arrives at another digest is refused.
"""

import asyncio
from collections.abc import Mapping

from statemachine.kernel.errors import Diverged
from statemachine.raft.fsm import Fsm
from statemachine.raft.log import Log
from statemachine.raft.storage.interface import payload_of
from statemachine.runtime.concurrency import exact_clock

APPLY_SLICE = 0.01
"""The most seconds spent applying log entries before the event loop is allowed to do other work."""

_REJOIN = "run `raftctl node rm` for this node on another manager, delete this data directory, and join again"


async def replay(log: Log, machine: Fsm, recorded: Mapping[int, str], through: int) -> None:
    """Apply the entries up to `through`. Raises `Diverged` at the first digest that is not the recorded one."""
    clock = exact_clock()
    verified, pause_at = machine.index, clock() + APPLY_SLICE
    while True:
        if expected := recorded.get(machine.index):
            if machine.digest != expected:
                raise _refusal(log, machine, verified)
            verified = machine.index
        if machine.index >= through:
            return
        machine.apply(payload_of(log.read(machine.index + 1)))
        if clock() > pause_at:
            await asyncio.sleep(0)
            pause_at = clock() + APPLY_SLICE


def _refusal(log: Log, machine: Fsm, verified: int) -> Diverged:
    payloads = list(filter(None, map(payload_of, map(log.read, range(verified + 1, machine.index + 1)))))
    if not payloads:
        return Diverged(
            f"this node's snapshot differs from the other managers' state.\nTo repair it, {_REJOIN}.",
            code="snapshot_diverged",
        )
    return Diverged(
        f"{machine.describe(payloads)} now gives another result than the one that was acknowledged, by the log's entry "
        f"{machine.index}. Nothing was changed.\n"
        "Put the earlier code back, and make the edit in a new version of the command. If the code has not changed, "
        f"{_REJOIN}. With no other manager, `raftctl recover --accept-new-results` keeps what the code gives now.",
        code="replay_mismatch",
    )
