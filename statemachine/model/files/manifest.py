"""The format of a file set: all the files that one job ships through the file store.

Everything is stored as blocks of up to 1 MiB, each addressed by a hash of its content. A large file is cut into blocks,
and small files share one. The list of files is cut into pages, which are blocks too, and the manifest is the block that
lists the pages. So one address names a whole set, and a task reads only the pages that its slot needs.

An address is not the content's plain SHA-256, which is often published. Only someone who has the content, or has been
given the manifest, can name a block.
"""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import groupby
from typing import Annotated, TypeVar

import msgspec
from msgspec.structs import replace

from statemachine.kernel import Record
from statemachine.kernel.errors import Invalid
from statemachine.model.jobs.spec import FilePart, ShippedFile

FORMAT = 1
MAX_BLOCK = 2**20
MAX_STORED_FILES = 250_000
MAX_STORED_BYTES = 2**40
SHARED = -1
"""Stands for the slot of a file that every task gets."""

Address = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
T = TypeVar("T")


class PageRef(Record):
    """The address of a page, and the lowest and highest slot of its entries."""

    address: Address
    first_slot: int
    last_slot: int

    def is_needed_by(self, slot: int) -> bool:
        return self.first_slot == SHARED or self.first_slot <= slot <= self.last_slot


class _Versioned(msgspec.Struct):
    """The field that every format of the manifest has."""

    format: int


class Manifest(Record):
    format: int
    pages: tuple[PageRef, ...]


class Page(Record):
    """Consecutive entries of a file set. A file with many parts has several entries in a row, with the same path."""

    files: tuple[ShippedFile, ...]

    def parts_by_block(self) -> dict[str, list[FilePart]]:
        """Return the page's parts, grouped by the address of their block, in order of first use."""
        blocks: dict[str, list[FilePart]] = {}
        for file in self.files:
            for part in file.parts:
                blocks.setdefault(part.block, []).append(part)
        return blocks


def hashes(block: bytes) -> tuple[str, str]:
    """Return a block's address and its plain SHA-256, from one pass over the content."""
    hashed = sha256(block)
    digest = hashed.hexdigest()
    hashed.update(b"raftctl block")
    return hashed.hexdigest(), digest


def address_of(block: bytes) -> str:
    return hashes(block)[0]


def decode_manifest(block: bytes) -> Manifest:
    if (found := _decode(block, _Versioned).format) > FORMAT:
        problem = f"the list of stored files has format {found}, and this release reads {FORMAT}. Upgrade raftctl."
        raise Invalid(problem, code="format_too_new")
    return _decode(block, Manifest)


def decode_page(block: bytes) -> Page:
    page = _decode(block, Page)
    _decode(msgspec.msgpack.encode([part.block for file in page.files for part in file.parts]), list[Address])
    return page


def check_parts(block: bytes, digest: str, parts: Iterable[FilePart]) -> None:
    """Raise `Invalid` unless each part has its stated hash. `digest` is the SHA-256 of the whole block.

    Nodes cache parts by that hash, so a false one would give a task another job's file.
    """
    for part in parts:
        content = memoryview(block)[part.offset : part.offset + part.size]
        actual = digest if len(content) == len(block) else sha256(content).hexdigest()
        if part.offset < 0 or (len(content), actual) != (part.size, part.digest):
            raise Invalid("the list of stored files does not match their content", code="bad_manifest")


def files_of(pages: Iterable[Page], slot: int) -> Iterator[ShippedFile]:
    """Yield the files that a slot's task gets from these pages, each as one entry."""
    entries = (file for page in pages for file in page.files if file.slot in (None, slot))
    for _, (first, *others) in groupby(entries, lambda file: (file.path, file.slot)):
        yield replace(first, parts=tuple(part for file in (first, *others) for part in file.parts)) if others else first


def _decode(block: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(block, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Invalid(f"the list of stored files is malformed: {error}", code="bad_manifest") from None
