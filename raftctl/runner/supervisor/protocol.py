"""What a daemon and a supervisor agree on. A supervisor outlives an upgrade, so a change here is a new `VERSION`.

The daemon writes `launch`. The supervisor creates `claim`, atomically and durably, before it starts anything. That has
three lines of JSON, with their room set aside: who claimed it, how the payload ended, and how all the rest did.

On the socket, the supervisor says its version. The daemon sends `PROVE` and a nonce, and is answered with a proof that
only a reader of `launch` could make. After that it may send `STOP`, `FILLING_DISK`, or `UNTIL` and a later end
for its fence, in milliseconds. Each side ignores lines and fields that it does not know, so adding one is no change.
"""

from functools import cache
from hashlib import blake2b

VERSION = 1
"""It is in `launch`, in the first line of `claim`, and in a supervisor's greeting, as `version`."""
KNOWN_VERSIONS = (1,)
"""Every version that a release has had stays here, because its supervisors may still be running."""

LAUNCH, CLAIM, CRASH, SOCKET, WORK = "launch", "claim", "crash", "socket", "work"
SECRETS = "secrets"
"""More variables, separated by NULs. The supervisor deletes this as it reads it."""
ROOTFS, BUNDLE, STARTED, RUNTIME_LOG = "rootfs", "bundle", "started", "runc.log"
"""For a container. The first two are mounted only where its own processes see them. runc writes the others."""
PAYLOAD = "payload"
"""What runc calls the container that is not a sidecar."""
STREAMS = ("stdout", "stderr")
CLAIM_LINES = {"claimant": (0, 512), "exit": (512, 1536), "rest": (2048, 2048)}
"""The offset and size of each."""

PROVE, STOP, UNTIL, FILLING_DISK = b"prove ", b"stop", b"until ", b"filling disk"
STOPPED, TIMED_OUT, FENCED, DISOWNED, TERMINATED = "stopped", "timed out", "fenced", "disowned", "terminated"
"""Why a supervisor ended its payload."""
FILLED_DISK, OVER_DISK_LIMIT = "out of disk space", "out of disk space: over its limit"
"""With these endings it is killed at once, and its working files are deleted. It may have exited already."""

LINEAGE = "RAFTCTL_LINEAGE"
"""A variable with a random value. It marks what a task has started, should its supervisor be killed."""

SEGMENTS = 8
"""A stream is kept in this many files, each named by its offset. The first stays, and the others are the newest."""


@cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def proof(secret: str, nonce: bytes, task: str, boot: str) -> str:
    return blake2b(b" ".join((nonce, task.encode(), boot.encode())), key=secret.encode(), digest_size=32).hexdigest()


def sidecar_stream(name: str) -> str:
    return f"sidecar-{name}"


def segment_name(stream: str, offset: int) -> str:
    return f"{stream}.{offset}"
