"""A node's encryption key: reading its file, remembering where that is, and bringing the log into line with it.

The log itself says which key it is encrypted with, if any. `encryption.json` says where the key that it should have is
found and, until a change of key is complete, where the former one is. That file is written before the log is converted,
so that a plain `raftctl start` finishes a conversion that a crash has interrupted.
"""

import base64
import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from statemachine.kernel.errors import Error, Invalid
from statemachine.model.cluster import nodes
from statemachine.node.block_files import DiskBlocks
from statemachine.node.directory import DataDirectory, Document, read_document, write_document
from statemachine.protocol.encryption import Key
from statemachine.protocol.types import HealthCheck
from statemachine.raft.storage import conversion
from statemachine.raft.storage.disk import unlock
from statemachine.runtime import files

_DOCUMENT = "encryption.json"
_KEY_BYTES, _MAX_FILE_BYTES = 32, 4096
_MIN_VARIETY = 12
"""The fewest different bytes in a key. 32 random bytes have about 30."""


class KeyFile(msgspec.Struct, frozen=True):
    """Where a key is kept."""

    path: bytes
    is_credential: bool = False
    """Whether the file is a systemd credential, whose directory may be another at each start."""

    @classmethod
    def at(cls, given: str | os.PathLike[str]) -> Self:
        path, credentials = os.path.abspath(given), os.environ.get("CREDENTIALS_DIRECTORY")
        return cls(os.fsencode(path), bool(credentials and os.path.abspath(credentials) == os.path.dirname(path)))

    def read(self, directory: DataDirectory) -> Key:
        """Return the key. The file's owner and mode are not checked, since those of a credential are systemd's."""
        path = Path(os.fsdecode(self.path))
        if self.is_credential and (credentials := os.environ.get("CREDENTIALS_DIRECTORY")):
            path = Path(credentials, path.name)
        try:
            with path.open("rb") as file:
                content = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            hint = " It is a systemd credential, which only the service is given." * self.is_credential
            name = "that file" if _could_be_key(path) else path  # A key given in place of its file is not repeated.
            raise Invalid(
                f"cannot read the encryption key in {name}: {error.strerror}.{hint} Nothing was changed.\n"
                "Put the file there, or say where it is with --encryption-key.",
                code="encryption_key_missing",
            ) from None
        try:
            if path.resolve().is_relative_to(directory.path.resolve()):
                raise ValueError("it is inside the data directory, so every copy of the data would have it")
            material = parse_key(content)
            check = functools.partial(_check_unchanged, path, material) if path.is_file() else lambda: None
            return Key(material, str(path), check_source=check)
        except ValueError as error:
            raise Invalid(
                f"{path} cannot be used as an encryption key: {error}.\n"
                "Make one outside the data directory with `(umask 077; openssl rand -hex 32 > FILE)`.",
                code="bad_encryption_key",
            ) from None


class KeyFiles(Document, frozen=True):
    """The content of `encryption.json`, which a node that has no key lacks."""

    key: KeyFile | None = None
    former: KeyFile | None = None


@dataclass(frozen=True)
class EncryptionOptions:
    """What a user has asked for at one start. By default, the node keeps its remembered key, or stays unencrypted."""

    key_file: str | os.PathLike[str] | None = None
    old_key_file: str | os.PathLike[str] | None = None
    """The key that the log has now, if it is to be changed."""
    decrypt: bool = False
    """Whether to store the log unencrypted from now on, and to forget the key."""


def parse_key(content: bytes) -> bytes:
    """Return the key in a file, which may be raw, hex or base64. Raises `ValueError` unless it looks like a random one.

    The same key gives the same result in each of these forms, with or without line breaks.
    """
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"it is longer than {_MAX_FILE_BYTES:,} bytes")
    text = None
    with contextlib.suppress(UnicodeDecodeError):
        text = "".join(line.strip() for line in content.decode("utf-8-sig").splitlines())
    if text is not None and text.isprintable():
        key = _decode(text)
    else:  # A raw key may itself end in a line break, so one is dropped only after a whole number of blocks.
        key = content.removesuffix(b"\n") if len(content) % 16 == 1 else content
    if len(key) < _KEY_BYTES:
        raise ValueError(f"it holds {len(key)} bytes, and a key needs {_KEY_BYTES}" if key else "it is empty")
    if len(set(key)) < _MIN_VARIETY:
        raise ValueError("it is not random")
    return key


class NodeEncryption:
    """The keys for one start of a node, or for one offline command. The caller holds the directory's lock.

    The constructor changes nothing. It raises `Invalid` if a key cannot be read, or if none of them opens the log.
    """

    def __init__(self, directory: DataDirectory, options: EncryptionOptions) -> None:
        self._directory, self._path = directory, directory.path / _DOCUMENT
        self._remembered = remembered = read_document(self._path, KeyFiles) or KeyFiles()
        wanted = remembered.key if options.key_file is None else KeyFile.at(options.key_file)
        former = remembered.former if options.old_key_file is None else KeyFile.at(options.old_key_file)
        if wanted is None and options.old_key_file is not None and not options.decrypt:
            raise Invalid("an old encryption key needs a new one to change to.\nGive that with --encryption-key.")
        read = functools.cache(lambda file: file.read(directory))
        self.key: Key | None = read(wanted) if wanted and not options.decrypt else None
        """The key that the node's log is to have, or None if it is to be unencrypted."""
        candidates = [file for file in (wanted, former) if file]
        self._log_key = self._find_log_key(map(read, candidates))  # A file is read only if it is needed.
        is_changing = self._log_key is not None and self._log_key is not self.key
        former = next(file for file in candidates if read(file) is self._log_key) if is_changing else None
        self._files = KeyFiles(key=wanted if self.key else None, former=former)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Remember the key before the block creates a node, and forget it if the block leaves no node."""
        self._remember(self._files)
        try:
            yield
        finally:
            if not self._directory.node_file.exists():
                self._remember(KeyFiles())
        self._log_key = self._find_log_key(filter(None, [self.key]))  # A join leaves an empty, unencrypted log.

    def apply(self) -> None:
        """Remember the key, and convert the stored files and the log unless that has the key already. This blocks."""
        if self._has_log():
            conversion.clean_up(self._directory.raft)
            self._undo_abandoned_conversion()
            if self._log_key is not self.key:
                self._remember(self._files)
                DiskBlocks(self._directory.stored_files, self.key, filter(None, [self._log_key])).convert()
                conversion.convert(self._directory.raft, self._log_key, self.key)
                self._log_key = self.key
        self._remember(KeyFiles(key=self._files.key))

    def _undo_abandoned_conversion(self) -> None:
        """Give the stored files the log's key again, if an interrupted change to another key has been given up."""
        if (abandoned := self._remembered.key) and abandoned != self._files.key:
            with contextlib.suppress(Invalid):  # Without the key, those files count as damaged and are fetched again.
                DiskBlocks(self._directory.stored_files, self._log_key, [abandoned.read(self._directory)]).convert()

    def _find_log_key(self, keys: Iterable[Key]) -> Key | None:
        """Return which of `keys` the log is encrypted with, or None if it is not encrypted or the node has none."""
        try:
            cipher = unlock(conversion.current(self._directory.raft), keys) if self._has_log() else None
        except Invalid as error:
            if error.code != "encryption_key_wrong":
                raise
            advice = "To change the key, also give the current one to `raftctl start` with --old-encryption-key."
            raise Invalid(f"{error} {advice}", code=error.code) from None
        return cipher.key if cipher else None

    def _has_log(self) -> bool:
        node = self._directory.node()
        return node is not None and node.role == nodes.MANAGER

    def _remember(self, key_files: KeyFiles) -> None:
        if key_files == self._remembered:
            return
        if key_files == KeyFiles():
            self._path.unlink()
            files.sync_directory(self._directory.path)
        else:
            write_document(self._path, key_files)
        self._remembered = key_files


def remembered_key_file(directory: DataDirectory) -> KeyFile | None:
    """Return where a node's key was last found, or None if the node has no key."""
    return (read_document(directory.path / _DOCUMENT, KeyFiles) or KeyFiles()).key


def encryption_checks(directory: DataDirectory) -> list[HealthCheck]:
    """Check that a stopped node's key is there and is the right one. Only its service can read a credential."""
    key_file = remembered_key_file(directory)
    if key_file is None or key_file.is_credential:
        return []
    try:
        NodeEncryption(directory, EncryptionOptions())
    except Error as error:
        return [HealthCheck("encryption", False, str(error).partition("\n")[0])]
    return [HealthCheck("encryption", True, f"its key is in {os.fsdecode(key_file.path)}")]


def running_check(key: Key) -> HealthCheck:
    """Check that a running node could start again with the key that it is using."""
    try:
        key.check_source()
    except Invalid as error:
        return HealthCheck("encryption", False, " ".join(str(error).splitlines()))
    return HealthCheck("encryption", True, f"the log and snapshots have the key in {key.source}")


def _check_unchanged(path: Path, material: bytes) -> None:
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        if parse_key(file.read(_MAX_FILE_BYTES + 1)) == material:
            return
    raise Invalid(
        f"{path} no longer holds the key that this node's data is encrypted with, so the node could not start again.\n"
        "Put the key back. If it is lost, keep the node running, and use `raftctl snapshot save --passphrase-file`.",
        code="encryption_key_missing",
    )


def _could_be_key(path: Path) -> bool:
    """Return whether a path ends in what looks like a key as text. Base64 may contain slashes."""
    return re.search(r"[0-9a-fA-F]{64}$|[\w+/-]{43}=$", str(path)) is not None


def _decode(text: str) -> bytes:
    with contextlib.suppress(ValueError):
        return bytes.fromhex(text)
    standard = text.rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(standard + "=" * (-len(standard) % 4), validate=True)
    except ValueError:
        raise ValueError("it is text, but is neither hex nor base64") from None
