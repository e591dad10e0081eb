"""The requests by which a node copies a task's inputs from the nodes that made them."""

from typing import Annotated

import msgspec

from statemachine.protocol.rpc import Request

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Selection(msgspec.Struct, frozen=True):
    """The files of one result that a task's input names. The gateway checks every field against the task's spec."""

    consumer: str
    """The ID of the task that is to get the files."""
    entry: int
    """The position of the input in that task's `inputs`."""
    result: str
    """The ID of the task that made the files."""
    patterns: tuple[str, ...]


class ResultFile(msgspec.Struct, frozen=True, array_like=True):
    """One result file, as it was when its task ended."""

    path: bytes
    size: _Count
    digest: str
    """The SHA-256 digest, in hexadecimal."""
    executable: bool
    refusal: str | None = None
    """Why the file cannot be sent, such as that it is a link."""


class ResultListing(msgspec.Struct):
    """One page of the files in a selection. `resume` is the `start` of the next page, or None after the last."""

    files: list[ResultFile]
    resume: int | None


class ListResult(Request[ResultListing], tag="ListResult"):
    """Returns a page of the selected files. Raises `NotFound` if the result is gone from its node."""

    required_role = "runner"
    node: str
    selection: Selection
    start: _Count


class ReadResult(Request[bytes], tag="ReadResult"):
    """Returns up to `size` bytes of a selected file, or none at its end. Raises `NotFound` if the file is gone."""

    required_role = "runner"
    node: str
    selection: Selection
    path: bytes
    offset: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    size: Annotated[int, msgspec.Meta(ge=1, le=2**20)]


ForInputs = ListResult | ReadResult
