"""A job as a user describes it, and how that becomes the spec that the cluster stores."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from statemachine.kernel.blobs import MAX_CHUNK
from statemachine.kernel.errors import Invalid, TooLarge
from statemachine.model import specs
from statemachine.model.resources import Resources
from statemachine.model.specs import ItemChunk, JobSpec, ShippedFile

_ITEMS_PER_CHUNK = 1024
_UPLOADS_AT_ONCE = 16

Upload = Callable[[bytes], Awaitable[str]]


@dataclass(frozen=True, kw_only=True)
class Job:
    """A batch job: `completions` slots, or one for each item of `each`, or else one."""

    name: str
    command: Sequence[str] | str
    """A string runs under `/bin/sh -c`."""
    completions: int | None = None
    each: Sequence[str] | None = None
    """An item replaces `{}` in the arguments, and is in `RAFTCTL_ITEM`."""
    concurrency: int | None = None
    """The most slots that run at once. By default, the cores of the READY nodes."""
    retries: int = 0
    on_lost: Literal["retry", "fail"] = "retry"
    timeout: float | None = None
    """Seconds, for each attempt."""
    env: Mapping[str, str] = field(default_factory=dict)
    files: Sequence[str | os.PathLike[str]] = ()
    """Files and folders to ship into each task's working directory, under their last names."""
    cpu: float = 0.1
    memory: int = 0
    """Bytes. With `cpu`, it is what a task takes of its node's room."""
    constraints: Mapping[str, str] = field(default_factory=dict)
    """Labels that a node must have. `node` matches its name."""


async def prepare(job: Job, upload: Upload) -> JobSpec:
    """Check all of a job, and only then upload its items and files."""
    spec = _outline(job)
    sources = await asyncio.to_thread(_read_files, job.files) if job.files else []
    specs.check(replace(spec, files=tuple(file for file, _ in sources)), has_items=job.each is not None)
    packed = list(_pack_items(job.each or ()))
    pieces = [[data[at : at + MAX_CHUNK] for at in range(0, len(data), MAX_CHUNK)] for _, data in sources]
    addresses = iter(await _upload_all([data for _, data in packed] + [p for file in pieces for p in file], upload))
    return replace(
        spec,
        items=tuple(ItemChunk(first, next(addresses)) for first, _ in packed),
        files=tuple(
            replace(file, chunks=tuple(islice(addresses, len(chunks))))
            for (file, _), chunks in zip(sources, pieces, strict=True)
        ),
    )


def _outline(job: Job) -> JobSpec:
    if job.each is not None and job.completions is not None:
        raise Invalid("a job takes `each` or `completions`, not both")
    if isinstance(job.each, str) or isinstance(job.files, str | os.PathLike):
        raise Invalid("`each` and `files` take a list, not a single string")
    try:
        fields = {
            "name": job.name,
            "command": ["/bin/sh", "-c", job.command] if isinstance(job.command, str) else job.command,
            "slots": len(job.each) if job.each is not None else 1 if job.completions is None else job.completions,
            "concurrency": job.concurrency,
            "retries": job.retries,
            "on_lost": job.on_lost,
            "timeout": job.timeout,
            "env": sorted(job.env.items()),
            "needs": Resources(math.ceil(round(job.cpu * 1000, 6)), job.memory),
            "constraints": sorted(job.constraints.items()),
        }
        return msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=JobSpec)
    except (TypeError, ValueError, AttributeError, OverflowError, msgspec.MsgspecError) as error:
        raise Invalid(f"the job is not valid: {error}") from None


def _pack_items(items: Iterable[str]) -> Iterator[tuple[int, bytes]]:
    """Each chunk's first slot and its bytes."""
    chunk: list[bytes] = []
    first = size = 0
    for slot, item in enumerate(items):
        try:
            data = item.encode()
        except (AttributeError, UnicodeEncodeError):
            raise Invalid(f"item {slot + 1} is not text") from None
        if b"\0" in data:
            raise Invalid(f"item {slot + 1} holds a NUL character")
        if len(data) > specs.MAX_ITEM:
            raise TooLarge(f"item {slot + 1} is over the limit of 64 KiB")
        if len(chunk) == _ITEMS_PER_CHUNK or size + len(data) >= MAX_CHUNK:
            yield first, b"\0".join(chunk)
            chunk, first, size = [], slot, 0
        chunk.append(data)
        size += len(data) + 1
    if chunk:
        yield first, b"\0".join(chunk)


def _read_files(roots: Iterable[str | os.PathLike[str]]) -> list[tuple[ShippedFile, bytes]]:
    found: list[tuple[ShippedFile, bytes]] = []
    room = specs.MAX_FILE_BYTES
    try:
        for root in roots:
            for path, name in _walk(Path(root), Path(os.path.abspath(root)).name):
                with path.open("rb") as file:
                    data = file.read(room + 1)
                room -= len(data)
                if room < 0 or len(found) == specs.MAX_FILES:
                    raise TooLarge(f"the shipped files are over the limit of 64 MiB or {specs.MAX_FILES:,} files")
                found.append((ShippedFile(name, executable=bool(path.stat().st_mode & 0o100)), data))
    except OSError as error:
        raise Invalid(f"cannot ship {error.filename}: {error.strerror}") from None
    return found


def _walk(path: Path, name: str) -> Iterator[tuple[Path, str]]:
    """Links are followed. The system ends a loop of them with an error."""
    path.stat()
    if path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _walk(child, f"{name}/{child.name}")
    elif path.is_file():
        yield path, name
    else:
        raise Invalid(f"cannot ship {path}: it is neither a file nor a folder")


async def _upload_all(chunks: list[bytes], upload: Upload) -> list[str]:
    addresses: list[str] = []
    for start in range(0, len(chunks), _UPLOADS_AT_ONCE):
        addresses += await asyncio.gather(*map(upload, chunks[start : start + _UPLOADS_AT_ONCE]))
    return addresses
