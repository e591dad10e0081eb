"""What a job asks for, as it is stored: checked, with its large inputs in blobs."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

from statemachine.kernel import blobs
from statemachine.kernel.errors import Invalid, TooLarge
from statemachine.kernel.records import Record
from statemachine.kernel.views import View
from statemachine.model.names import check_name
from statemachine.model.resources import Resources

MAX_SLOTS = 1_000_000
MAX_RETRIES = 1000
MAX_FILES = 10_000
MAX_FILE_BYTES = 64 * 2**20
MAX_ITEM = 64 * 2**10
PLACEHOLDER = "{}"

_SHELLS = {"sh", "ash", "bash", "dash", "fish", "ksh", "zsh"}
_SHELL_OPTION_WITH_VALUE = re.compile(r"[-+][A-Za-z]*[oO][A-Za-z]*|--rcfile|--init-file")


class ShippedFile(Record):
    path: str
    """Relative to the task's working directory."""
    chunks: tuple[str, ...] = ()
    executable: bool = False


class ItemChunk(Record):
    """A blob of items separated by NULs, for the slots from `first_slot` on."""

    first_slot: int
    address: str


class JobSpec(Record):
    name: str
    command: tuple[str, ...]
    slots: int = 1
    items: tuple[ItemChunk, ...] = ()
    concurrency: int | None = None
    """None means the cores of the READY nodes."""
    retries: int = 0
    on_lost: Literal["retry", "fail"] = "retry"
    timeout: float | None = None
    env: tuple[tuple[str, str], ...] = ()
    files: tuple[ShippedFile, ...] = ()
    needs: Resources = Resources(millicores=100)
    constraints: tuple[tuple[str, str], ...] = ()

    def chunks(self) -> Iterator[str]:
        yield from (chunk.address for chunk in self.items)
        yield from (address for file in self.files for address in file.chunks)

    def item(self, view: View, slot: int) -> str | None:
        if not self.items:
            return None
        chunk = self.items[bisect_right(self.items, slot, key=lambda chunk: chunk.first_slot) - 1]
        position = slot - chunk.first_slot
        items = blobs.read(view, chunk.address).split(b"\0", position + 1)
        return items[position].decode(errors="replace") if 0 <= position < len(items) else ""

    def arguments(self, item: str | None) -> list[str]:
        """The command for one slot. An item stays within the argument that holds the placeholder."""
        return [argument if item is None else argument.replace(PLACEHOLDER, item) for argument in self.command]


def check(spec: JobSpec, *, has_items: bool) -> None:
    check_name("job", spec.name)
    if not spec.command or not spec.command[0]:
        raise Invalid("a job needs a command")
    if spec.slots > MAX_SLOTS:
        raise TooLarge(f"the job has more slots than the limit of {MAX_SLOTS:,}")
    if spec.slots < 0 or (spec.concurrency is not None and spec.concurrency < 1):
        raise Invalid("completions cannot be negative, and concurrency must be at least 1")
    if not 0 <= spec.retries <= MAX_RETRIES:
        raise Invalid(f"retries must be from 0 to {MAX_RETRIES}")
    if spec.timeout is not None and not 0 < spec.timeout < 1e9:
        raise Invalid("a timeout must be above zero and below 30 years")
    if spec.needs.millicores < 1 or spec.needs.memory < 0:
        raise Invalid("a task needs at least 0.001 cpu, and its memory cannot be negative")
    if any("\0" in text for text in (*spec.command, *(value for _, value in spec.env))):
        raise Invalid("a command or a variable cannot hold a NUL character")
    for name, _ in spec.env:
        if not name or "=" in name or "\0" in name:
            raise Invalid(f"{name[:80]!r} cannot name an environment variable")
    if has_items and any(PLACEHOLDER in script for script in _shell_scripts(spec.command)):
        raise Invalid('{} in a shell string would run each item as shell code.\nWrite "$RAFTCTL_ITEM" there instead.')
    _check_files(spec.files)


def _check_files(files: tuple[ShippedFile, ...]) -> None:
    if len(files) > MAX_FILES:
        raise TooLarge(f"the job ships more files than the limit of {MAX_FILES:,}")
    for file in files:
        if "\0" in file.path or {"", ".", ".."} & set(file.path.split("/")):
            raise Invalid(f"the shipped path {file.path[:200]!r} must stay inside the task's directory")
    # In this order, a file comes just before another of its name, or before what a folder of its name holds.
    for first, second in pairwise(sorted(f"{file.path}/" for file in files)):
        if second.startswith(first):
            raise Invalid(f"two shipped files would both be called {first[:-1][:200]!r}")


def _shell_scripts(command: tuple[str, ...]) -> Iterator[str]:
    """The arguments that a shell would run as code, also behind a wrapper such as `env` or `timeout`."""
    for position, program in enumerate(command):
        if program.rpartition("/")[2] not in _SHELLS:
            continue
        runs_string = False
        arguments = iter(command[position + 1 :])
        for argument in arguments:
            if not argument.startswith(("-", "+")):
                if runs_string:
                    yield argument
                break
            yield argument  # It may only look like an option: `--command=...`, or a script after `--`.
            runs_string = runs_string or bool(re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*|--command", argument))
            if _SHELL_OPTION_WITH_VALUE.fullmatch(argument):
                next(arguments, None)
