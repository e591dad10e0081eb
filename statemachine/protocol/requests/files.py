"""The requests with which clients upload stored files, nodes read them, and managers copy them from each other."""

from typing import Annotated, TypeVar

import msgspec

from statemachine.model.files.manifest import MAX_BLOCK, Address
from statemachine.protocol.rpc import Request

MAX_ADDRESSES = 1024
_InBlock = Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOCK)]
T = TypeVar("T")


class UploadRequest(Request[T], tag="Request", kw_only=True):
    """The base of the requests that make up an upload."""

    required_role = "operator"
    manager: str | None = None
    """The voter ID of the manager to which the gateway passes the request on. With None, the gateway answers."""


class ListOtherStores(Request[list[str]], tag="ListOtherStores"):
    """Returns the voter IDs of the other managers that answer the gateway, for an upload that it cannot store."""

    required_role = "operator"


class FindMissingBlocks(UploadRequest[list[str]], tag="FindMissingBlocks"):
    """Returns those of the addresses whose blocks the manager lacks."""

    addresses: Annotated[list[Address], msgspec.Meta(max_length=MAX_ADDRESSES)]


class CheckRoom(UploadRequest[None], tag="CheckRoom"):
    """Raises `TooLarge` unless the gateway's store has room for this many more bytes."""

    size: int


class WriteBlock(UploadRequest[int], tag="WriteBlock"):
    """Sends a piece of a block of an announced set, and returns how many bytes of the block the gateway now has.

    The gateway keeps the pieces in memory, under the ID `transfer`, and writes the block once it has `size` bytes.
    The client continues from the answer, which is 0 if its gateway has changed.
    """

    manifest: Address
    address: Address
    size: _InBlock
    transfer: Annotated[str, msgspec.Meta(max_length=64)]
    offset: _InBlock
    data: Annotated[bytes, msgspec.Meta(max_length=MAX_BLOCK)]


class Replication(msgspec.Struct):
    """How far the managers have got with copying a set."""

    is_accepted: bool
    copied: int = 0
    """The bytes that a majority has."""
    needs_upload: bool = False
    """Whether the gateway lacks a block that no other manager can give it."""


class AwaitReplication(UploadRequest[Replication], tag="AwaitReplication"):
    """Waits briefly for a majority to hold an announced set, and accepts the set once one does."""

    manifest: Address


class ReadBlock(Request[bytes], tag="ReadBlock"):
    """Returns a range of a block of a job's stored files. It is shorter than `size` only at the block's end."""

    required_role = "runner"
    job: str
    iteration: int
    page: Address | None
    """The page that lists the block, or None if the block is the manifest or a page."""
    address: Address
    offset: _InBlock
    size: _InBlock


class ReadOwnBlock(Request[bytes], tag="ReadOwnBlock"):
    """Asks another manager for a range of a block on its own disk."""

    address: Address
    offset: _InBlock
    size: _InBlock


class CopyProgress(msgspec.Struct):
    """How far one manager has got with copying a set."""

    copied: int = 0
    error: str | None = None
    """Why the manager cannot write to its store, if so."""
    is_full: bool = False


class GetCopyProgress(Request[CopyProgress], tag="GetCopyProgress"):
    """Asks another manager how far it has got with copying a set."""

    manifest: Address


AboutFiles = (
    ListOtherStores
    | FindMissingBlocks
    | CheckRoom
    | WriteBlock
    | AwaitReplication
    | ReadBlock
    | ReadOwnBlock
    | GetCopyProgress
)
