"""What a task's directory says became of it, in the words of a report."""

import signal
from collections import deque

from msgspec.structs import replace

from raftctl.runner.supervisor import protocol
from raftctl.runner.task_directory import Exit, FinalState, Launch, TaskDirectory
from statemachine.model.jobs.tasks import Report, TaskState
from statemachine.model.jobs.why import format_size

_LOSSES = {
    protocol.FENCED: "its lease could not be renewed",
    protocol.TERMINATED: "its supervisor got SIGTERM, as when the machine shuts down",
}


_NODE_OUT_OF_MEMORY = "out of memory: the kernel killed it, because its node had none left"


class SharedOomKills:
    """Gives each kill on a shared counter to one task, so that a plain SIGKILL soon after is not taken for another."""

    def __init__(self) -> None:
        self._explained: deque[tuple[str | None, int]] = deque(maxlen=1024)

    def explain(self, directory: TaskDirectory, ending: Report) -> Report:
        if ending.exit_code == 128 + signal.SIGKILL and (exit_ := directory.exit()) and (launch := directory.launch()):
            before, after = exit_.shared_oom_kills
            for number in range(after, before, -1):
                if (launch.shared_oom_counter, number) not in self._explained:
                    self._explained.append((launch.shared_oom_counter, number))
                    return replace(ending, reason=_NODE_OUT_OF_MEMORY)
        return ending


def ending(directory: TaskDirectory, pid: int | None, why_lost: str | None = None) -> Report:
    task, exit_, launch = directory.path.name, directory.exit(), directory.launch()
    if exit_ is None or exit_.ending == protocol.DISOWNED:
        cause = directory.crash() or "it was killed, or the machine restarted"
        return Report(task, TaskState.LOST, pid, reason=why_lost or f"its supervisor left no result: {cause}")
    if exit_.ending in _LOSSES:
        return Report(task, TaskState.LOST, exit_.pid, reason=f"it was stopped, because {_LOSSES[exit_.ending]}")
    if exit_.ending == protocol.STOPPED:
        state = TaskState.STOPPED
    else:
        state = TaskState.FAILED if exit_.exit_code or exit_.ending or exit_.error else TaskState.SUCCEEDED
    reason = exit_.error or _explain(exit_, launch)
    notes = _notes(exit_, directory.rest(), launch)
    return Report(task, state, exit_.pid, exit_.exit_code, reason, exit_.started_at, exit_.ended_at, notes)


def _explain(exit_: Exit, launch: Launch | None) -> str | None:
    if exit_.ending == protocol.FILLED_DISK:
        return "out of disk space: it was filling its node's disk"
    if exit_.ending == protocol.OVER_DISK_LIMIT and launch and launch.storage:
        return f"out of disk space: it passed its limit of {format_size(launch.storage.limit)}"
    if exit_.ending or not (code := exit_.exit_code):
        return exit_.ending
    if exit_.oom_kills and launch and launch.memory_limit:
        return f"out of memory: killed at its limit of {launch.memory_limit / 2**20:.4g} MiB"
    if exit_.oom_kills:
        return _NODE_OUT_OF_MEMORY
    if exit_.reported_no_space:
        return f"out of disk space: it said that no space was left, and ended with exit code {code}"
    if code - 128 in tuple(signal.Signals):
        return f"exit code {code} ({signal.Signals(code - 128).name})"
    return f"exit code {code}"


def _notes(exit_: Exit, rest: FinalState | None, launch: Launch | None) -> tuple[str, ...]:
    notes = []
    if launch and launch.unenforced:
        notes.append(f"its node could not enforce its limits of {', '.join(launch.unenforced)}")
    if exit_.oom_kills and not exit_.exit_code:
        notes.append(f"{exit_.oom_kills} of its processes ran out of memory, and were killed")
    if exit_.files_deleted:
        notes.append("its working files were deleted, and all but the end of any long output")
    if rest is None:
        return (
            *notes,
            "its supervisor was killed after the payload had ended, so the end of its output may be missing",
        )
    if rest.left_behind:
        notes.append(f"it left {rest.left_behind} process{'es' * (rest.left_behind > 1)} behind, to be stopped")
    for name, times in rest.restarts.items():
        notes.append(f"sidecar {name} failed, and was restarted {'once' if times == 1 else f'{times} times'}")
    return tuple(notes)
