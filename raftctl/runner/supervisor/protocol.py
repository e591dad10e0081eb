"""The files and socket messages through which a daemon and a supervisor communicate.

A supervisor outlives an upgrade of its daemon, so an incompatible change here needs a new `VERSION`. Each side ignores
lines and fields that it does not know, so adding one is compatible.

The daemon writes the file `launch`. The supervisor creates the file `claim`, atomically and durably, before it starts
anything. The claim has three lines of JSON, whose space is allocated in advance: which supervisor claimed the task, how
the payload ended, and the final state of the task's other processes and of its output.

On the socket, the supervisor first sends its version. The daemon sends `PROVE` and a nonce, and receives a proof that
only a reader of `launch` could compute. After that it may send `STOP`, `FILLING_DISK`, or `UNTIL` and a later deadline
for the task's fence, in milliseconds. It may also send `EXEC` with four descriptors, which `exec_command.py` describes.
"""

from functools import cache
from hashlib import blake2b

VERSION = 1
"""The value of the field `version` in `launch`, in the first line of `claim`, and in a supervisor's first message."""
KNOWN_VERSIONS = (1,)
"""The versions of the supervisor protocol that a daemon accepts.

Every released version stays in the list, because its supervisors may still be running.
"""

LAUNCH, CLAIM, CRASH, SOCKET, WORK = "launch", "claim", "crash", "socket", "work"
SECRETS = "secrets"
"""The file of secret environment variables, separated by NULs. The supervisor deletes it as soon as it has read it."""
ROOTFS, BUNDLE, STARTED, RUNTIME_LOG = "rootfs", "bundle", "started", "runc.log"
"""The names of a container's files in its task's directory.

`ROOTFS` is the root file system and `BUNDLE` is runc's bundle. Both are mounted only in the task's mount namespaces.
runc writes `STARTED`, which is its PID file, and `RUNTIME_LOG`, which is its log.
"""
PAYLOAD = "payload"
"""The ID under which runc knows the task's main container, as opposed to its sidecars."""
STREAMS = ("stdout", "stderr")
CLAIM_LINES = {"supervisor": (0, 512), "exit": (512, 1536), "final_state": (2048, 2048)}
"""The offset and the size of each line of the claim file."""

PROVE, STOP, UNTIL, FILLING_DISK = b"prove ", b"stop", b"until ", b"filling disk"
EXEC = b"exec"
EXITED, IDLE = b"exited", b"idle"
"""A supervisor's messages on its channel: its task's processes are gone, and it can take another. See `forking.py`."""
STOPPED, TIMED_OUT, FENCED, DISOWNED, TERMINATED = "stopped", "timed out", "fenced", "disowned", "terminated"
"""The reasons for which a supervisor ends its task's command, stored as `ending` in the claim file.

`STOPPED`: the daemon asked. `TIMED_OUT`: the task's timeout passed. `FENCED`: a disk's lease was about to expire.
`DISOWNED`: the launch file was gone. `TERMINATED`: the supervisor got SIGTERM.
"""
FILLED_DISK, OVER_DISK_LIMIT = "out of disk space", "out of disk space: over its limit"
"""The reasons for which a supervisor ends a task for its disk use, stored as `ending` in the claim file.

`FILLED_DISK`: the task was filling the node's disk. `OVER_DISK_LIMIT`: it passed its own limit. In both cases the task
is killed at once, if it has not exited yet, and its working files are deleted.
"""
STDOUT_LOST = "its stdout could not be stored"
"""The `ending` of a batch task that was stopped or failed because a part of its stdout could not be written."""

LINEAGE = "RAFTCTL_LINEAGE"
"""An environment variable with a random value, by which a task's processes are found if its supervisor is killed."""

SEGMENTS = 8
"""The most files that one log is stored in, each named by its offset. The first and the newest are kept."""


@cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def proof(secret: str, nonce: bytes, task: str, boot: str) -> str:
    """Compute the answer to a `PROVE` message, which shows that a supervisor belongs to this task and this boot."""
    return blake2b(b" ".join((nonce, task.encode(), boot.encode())), key=secret.encode(), digest_size=32).hexdigest()


def sidecar_stream(name: str) -> str:
    return f"sidecar-{name}"


def segment_name(stream: str, offset: int) -> str:
    return f"{stream}.{offset}"
