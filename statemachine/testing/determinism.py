"""Detects commands whose result depends on anything other than the replicated state and their arguments.

There are two checks. `guarded` watches a command as it runs, for calls that read a clock, randomness, a file or the
environment. `check_set_order` replays the log in other processes and compares digests, which finds what no single call
reveals.
"""

import datetime
import gc
import importlib
import inspect
import os
import random
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any

import msgspec

from statemachine.kernel import App, Transaction, machine
from statemachine.kernel.app import combine, wrap_commands
from statemachine.kernel.commands import Command, T
from statemachine.kernel.public import public_in_testing
from statemachine.kernel.snapshots import Loader
from statemachine.model import builtin
from statemachine.raft.storage import snapshot_file
from statemachine.raft.storage.interface import payload_of
from statemachine.replica.consensus.fsm import Store
from statemachine.testing.simulator.disk import SimulatedDisk

HASH_SEEDS = ("1", "2", "3", "4")
_CLOCKS = ("time", "monotonic", "perf_counter", "clock_gettime", "gmtime", "localtime", "ctime", "strftime")
_ENVIRONMENT_READS = {getattr(type(os.environ), name).__code__ for name in ("__getitem__", "__iter__", "__len__")}
_EXEMPT = {"logging", "loguru", "structlog", "warnings", "_py_warnings"}
"""The packages that read a clock or the environment only to write a log, which is no part of the state."""
_MAIN = "from statemachine.testing.determinism import _replay_stdin; _replay_stdin()"


@public_in_testing
class NotDeterministic(AssertionError):
    """A command is not deterministic, so replicas that apply it could end up with different states."""


def guarded(app: App, report: Callable[[NotDeterministic], None]) -> App:
    """Return a copy of `app` whose commands call `report` if they read anything but the state and arguments."""
    return wrap_commands(app, lambda command: _GuardedCommand(command, report))


class _GuardedCommand(Command[..., Any]):
    def __init__(self, command: Command[..., Any], report: Callable[[NotDeterministic], None]) -> None:
        super().__init__(command.name, command.function, command.role, quota=command.quota)
        self._report = report

    def unpack(self, arguments: msgspec.Raw) -> Any:
        unpack = partial(super().unpack, arguments)
        return self._watch(unpack) if self._argument_codec.runs_code else unpack()

    def run(self, view: Transaction, arguments: Any) -> bytes:
        return self._watch(partial(super().run, view, arguments))

    def _watch(self, work: Callable[[], T]) -> T:
        def on_profile_event(frame: FrameType, event: str, function: Any) -> None:
            if event == "c_call":
                source, name = _forbidden_source(frame, function), f"{function.__name__}()"
            elif event == "call" and frame.f_code in _ENVIRONMENT_READS:
                source, name = "the environment (pass the value in as an argument)", "os.environ"
            else:
                return
            if source and not _EXEMPT.intersection(map(_package, callers := _frames(frame, top))):
                sys.setprofile(before)
                own = next((each for each in callers if _package(each) not in sys.stdlib_module_names), frame)
                where = f"{name} at {own.f_code.co_filename}:{own.f_lineno}"
                self._report(NotDeterministic(f"the command {self.name} reads {source}: {where}"))

        before, was_collecting, top = sys.getprofile(), gc.isenabled(), sys._getframe()
        gc.disable()  # A collection would run other code's callbacks and finalizers here, and they may read a clock.
        sys.setprofile(on_profile_event)
        try:
            return work()
        finally:
            sys.setprofile(before)
            if was_collecting:
                gc.enable()


def _frames(innermost: FrameType, top: FrameType) -> list[FrameType]:
    """Return a frame and its callers, up to but without `top`."""
    return list(takewhile(lambda frame: frame is not top, (frame for frame, _ in traceback.walk_stack(innermost))))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _forbidden_source(frame: FrameType, function: Any) -> str | None:
    """Describe what this call of a C function reads, if a command may not read it. Otherwise return None."""
    owner, name = getattr(function, "__self__", None), function.__name__
    is_date = isinstance(owner, type) and issubclass(owner, datetime.date)
    if (owner is time and name.startswith(_CLOCKS)) or (is_date and name in ("now", "utcnow", "today")):
        return "the clock (use tx.now or tx.clock)"
    unseeded = name == "seed" and frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None
    if owner is vars(random)["_inst"] or function is os.urandom or unseeded:
        return "randomness (pass it in as an argument)"
    return "a file" if function is open else None


class _Recording(msgspec.Struct):
    """What a subprocess needs to replay a log: where to import the app from, a snapshot, and the later entries."""

    module: str
    name: str
    path: list[str]
    snapshot: bytes
    payloads: list[bytes]


def check_set_order(app: App, disk: SimulatedDisk) -> None:
    """Replay a node's log under other hash seeds, and raise `NotDeterministic` if any digest differs.

    Each replay runs in a subprocess, in which sets of strings iterate in a different order.
    """
    entries = [entry for _, entry in sorted(disk.entries.items())]
    payloads = [payload for entry in entries if (payload := payload_of(entry))]
    own = set(combine([app]).commands)
    commands = [sorted(_commands_in(payload) & own) for payload in payloads]
    if not any(commands):
        return
    if (location := _import_location(app)) is None:
        cause = f"another process cannot import the app {app.name}, so set order was not checked"
        warnings.warn(f"{cause}. Declare it at the top of a module other than __main__.", stacklevel=2)
        return
    recording = _Recording(*location, sys.path, disk.snapshots[disk.head.snapshot.index], payloads)
    expected = _replay(app, recording)
    for seed in HASH_SEEDS:
        replayed = subprocess.run(
            [sys.executable, "-c", _MAIN],
            input=msgspec.msgpack.encode(recording),
            env=os.environ | {"PYTHONHASHSEED": seed},
            stdout=subprocess.PIPE,
            check=True,
        )
        for used, here, there in zip(commands, expected, msgspec.json.decode(replayed.stdout), strict=True):
            if here != there:
                raise NotDeterministic(
                    f"the command {' or '.join(used)} produced a different state in another process. "
                    "It may depend on the order of a set (sort it first), on hash() or id(), or on a global."
                )


def _commands_in(payload: bytes) -> set[str]:
    return {call.command for proposal in machine.decode_batch(payload).proposals for call in proposal.calls}


def _import_location(app: App) -> tuple[str, str] | None:
    """Return the module and the variable name by which another process can import `app`, or None if it cannot."""
    for command in combine([app]).commands.values():
        module = inspect.getmodule(command.function)
        if module and module.__name__ != "__main__" and "<locals>" not in command.function.__qualname__:
            for name, value in vars(module).items():
                if value is app:
                    return module.__name__, name
    return None


def _replay(app: App, recording: _Recording) -> list[str]:
    """Apply the recorded entries to the recorded snapshot, and return the state's digest after each entry."""
    store = Store(builtin.combined_with([app]))
    loader = Loader(store.app)
    _, *pages = snapshot_file.read_pages(lambda offset, size: recording.snapshot[offset : offset + size])
    for page in pages:
        loader.feed(page)
    store.adopt(loader.finish(), 0)
    digests = []
    for payload in recording.payloads:
        store.apply(payload)
        digests.append(store.state.digest)
    return digests


def _replay_stdin() -> None:
    recording = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Recording)
    results, sys.stdout, sys.path[:] = sys.stdout, sys.stderr, recording.path
    app = getattr(importlib.import_module(recording.module), recording.name)
    results.write(msgspec.json.encode(_replay(app, recording)).decode())
