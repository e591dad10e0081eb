"""The cipher and the file format with which logs, snapshots and backups are encrypted.

Keys. Each log and each backup has a random salt. Its secret is derived from that salt and from the user's key, with
HKDF-SHA256, or from the user's passphrase, with scrypt. A header stores the salt, a check value that tells a wrong key
from a right one, and a CRC-32 that tells a damaged header from a wrong key.

Messages. A message is encrypted with AES-256-GCM and a random nonce. Random nonces cannot be repeated by a crash or by
a restored virtual machine, as a counter's could, but they are safe for only 2**32 messages a key, and a busy log writes
that many in weeks. So messages use a subkey, which is derived from the secret and a random ID, and is replaced at each
start and long before that limit. Each message is authenticated together with its place, so that it cannot be moved.

Files. An encrypted file is the header, a random file ID, and the content as one message for each 16 KiB segment, which
allows reading from any offset. A segment's place is the file ID and its number. The last segment is the only one that
is not full, so a file that is cut short at any point fails to decrypt.
"""

import hmac
import os
import struct
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from statemachine.kernel.errors import Invalid
from statemachine.protocol.types import SNAPSHOT_MAGIC

FORMAT = 2
"""The version of an encrypted file. It is counted with those of plain snapshots, so that 0.1 asks for an upgrade."""
MIN_PASSPHRASE, MAX_PASSPHRASE = 8, 4096
SEGMENT = 16 * 2**10

_START = SNAPSHOT_MAGIC + FORMAT.to_bytes(2)
_FIELDS = struct.Struct(f">{len(_START)}sB32s16s")
"""A header without its CRC-32: the start, scrypt's cost or 0 if the secret comes from a key, the salt and the check."""
HEADER_BYTES = _FIELDS.size + 4
_SCRYPT_COST, _MAX_SCRYPT_COST = 17, 20
"""The base-2 logarithms of scrypt's N for new files, which takes 128 MiB, and of the largest N that is accepted."""
_ID_BYTES, _NONCE_BYTES, _TAG_BYTES = 16, 12, 16
_STORED_SEGMENT = _ID_BYTES + _NONCE_BYTES + SEGMENT + _TAG_BYTES
_MESSAGES_PER_SUBKEY = 2**24

Read = Callable[[int, int], bytes]
"""A function that reads a file, given an offset and a size. It returns fewer bytes only at the end of the file."""


@dataclass(frozen=True)
class Key:
    """What a user gives to encrypt or decrypt: a random key, or a passphrase."""

    material: bytes = field(repr=False)
    source: str
    """Where it came from, for use in messages."""
    is_passphrase: bool = False
    check_source: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)
    """A function that raises `Invalid` if the key's file no longer holds it."""

    @classmethod
    def from_passphrase(cls, passphrase: str | bytes) -> Self:
        """Check a passphrase, and drop what an editor adds to a file: a byte-order mark and final line breaks."""
        if not isinstance(passphrase, str | bytes):
            raise Invalid("a passphrase is given as a string or as bytes")
        encoded = passphrase.encode(errors="surrogatepass") if isinstance(passphrase, str) else passphrase
        material = encoded.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")
        if len(material) < MIN_PASSPHRASE or len(encoded) > MAX_PASSPHRASE:
            raise Invalid(
                f"a passphrase must have from {MIN_PASSPHRASE} to {MAX_PASSPHRASE:,} bytes", code="bad_passphrase"
            )
        return cls(material, "the passphrase", is_passphrase=True)


class Cipher:
    """Encrypts and decrypts the messages of one log or one backup. Threads may share it."""

    def __init__(self, key: Key, cost: int, salt: bytes) -> None:
        """Derive the secret. With a passphrase, this blocks for about half a second."""
        self.key = key
        material = Scrypt(salt, 32, 2**cost, 8, 1).derive(key.material) if cost else key.material
        self._secret = _derive(material, salt, b"secret")
        fields = _FIELDS.pack(_START, cost, salt, _derive(self._secret, b"", b"check"))
        self.header = fields + zlib.crc32(fields).to_bytes(4)
        """The bytes from which `unlock` makes this cipher again. They are not secret."""
        self._subkeys: dict[bytes, AESGCM] = {}
        self._subkey_id, self._messages = os.urandom(_ID_BYTES), 0

    @classmethod
    def create(cls, key: Key) -> Self:
        """Return a cipher with a new salt."""
        return cls(key, _SCRYPT_COST if key.is_passphrase else 0, os.urandom(32))

    @classmethod
    def unlock(cls, header: bytes, keys: Iterable[Key], name: object) -> Self:
        """Return the cipher that has this header, using whichever of `keys` it was created with.

        Raises `ValueError` if the header is damaged, and `Invalid` about `name` if none of the keys is the right one.
        """
        fields = header[: _FIELDS.size]
        if len(header) != HEADER_BYTES or header != fields + zlib.crc32(fields).to_bytes(4):
            raise ValueError("its encryption header fails its checksum")
        start, cost, salt, _ = _FIELDS.unpack(fields)
        if start != _START or cost > _MAX_SCRYPT_COST:
            raise ValueError("its encryption header is not valid")
        tried = []
        for key in (key for key in keys if key.is_passphrase == bool(cost)):
            if hmac.compare_digest((cipher := cls(key, cost, salt)).header, header):
                return cipher
            tried.append(key)
        raise _passphrase_refusal(name, tried) if cost else _key_refusal(name, tried)

    def encrypt(self, place: bytes, data: bytes) -> bytes:
        """Return a message that `decrypt` turns back into `data`, if it is given the same `place`."""
        if self._messages >= _MESSAGES_PER_SUBKEY:
            self._subkey_id, self._messages = os.urandom(_ID_BYTES), 0
        self._messages += 1
        subkey_id, nonce = self._subkey_id, os.urandom(_NONCE_BYTES)
        return subkey_id + nonce + self._subkey(subkey_id).encrypt(nonce, data, place)

    def decrypt(self, place: bytes, message: bytes) -> bytes:
        """Return a message's content. Raises `ValueError` if the message was changed, or belongs to another place."""
        body = _ID_BYTES + _NONCE_BYTES
        if len(message) < body + _TAG_BYTES:
            raise ValueError("it is cut short")
        try:
            return self._subkey(message[:_ID_BYTES]).decrypt(message[_ID_BYTES:body], message[body:], place)
        except InvalidTag:
            raise ValueError("a part of it fails authentication") from None

    def _subkey(self, subkey_id: bytes) -> AESGCM:
        if (subkey := self._subkeys.get(subkey_id)) is None:
            subkey = self._subkeys[subkey_id] = AESGCM(_derive(self._secret, subkey_id, b"subkey"))
        return subkey


class FileEncryptor:
    """Turns content into the bytes of an encrypted file, a piece at a time."""

    def __init__(self, cipher: Cipher) -> None:
        self._cipher, self._file_id = cipher, os.urandom(_ID_BYTES)
        self._start = cipher.header + self._file_id
        self._segments = 0
        self._unwritten = b""

    def update(self, data: bytes) -> bytes:
        """Take more content, and return the file's next bytes. That is none until a segment is full."""
        data = self._unwritten + data
        end = len(data) - len(data) % SEGMENT
        self._unwritten = data[end:]
        return b"".join(self._encrypt(data[at : at + SEGMENT]) for at in range(0, end, SEGMENT))

    def finish(self) -> bytes:
        """Return the file's last bytes."""
        return self._encrypt(self._unwritten)

    def _encrypt(self, segment: bytes) -> bytes:
        start, self._start = self._start, b""
        self._segments += 1
        return start + self._cipher.encrypt(_place(self._file_id, self._segments - 1), segment)


def is_encrypted(read: Read) -> bool:
    """Return whether a snapshot or a backup says that it is encrypted."""
    return read(0, len(_START)) == _START


def read_decrypted(cipher: Cipher, read: Read, offset: int, size: int) -> bytes:
    """Return `size` bytes of an encrypted file's content from `offset`, or fewer at its end.

    Raises `ValueError` if that part of the file is damaged, or if `offset` is beyond the content's last segment.
    """
    start = read(0, HEADER_BYTES + _ID_BYTES)
    if start[:HEADER_BYTES] != cipher.header:
        raise ValueError("its encryption header is not the expected one")
    segments = []
    for number in range(offset // SEGMENT, (offset + size - 1) // SEGMENT + 1):
        message = read(len(start) + number * _STORED_SEGMENT, _STORED_SEGMENT)
        segments.append(cipher.decrypt(_place(start[HEADER_BYTES:], number), message))
        if len(segments[-1]) < SEGMENT:
            break
    return b"".join(segments)[offset % SEGMENT :][:size]


def _place(file_id: bytes, number: int) -> bytes:
    return b"segment" + file_id + number.to_bytes(8)


def _derive(material: bytes, salt: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), 32, salt, b"raftctl encryption 2 " + purpose).derive(material)


def _key_refusal(name: object, tried: list[Key]) -> Invalid:
    if not tried:
        return Invalid(
            f"{name} is encrypted, and no key was given. Nothing was changed.\n"
            "Give the file of its key with --encryption-key.",
            code="encryption_key_missing",
        )
    return Invalid(
        f"{name} is encrypted with another key than the one in {' or '.join(key.source for key in tried)}. "
        "Nothing was changed.\nGive the file of the right key with --encryption-key.",
        code="encryption_key_wrong",
    )


def _passphrase_refusal(name: object, tried: list[Key]) -> Invalid:
    if not tried:
        return Invalid(
            f"{name} is encrypted with a passphrase. Nothing was changed.\nGive it with --passphrase-file.",
            code="passphrase_missing",
        )
    return Invalid(f"{name} is encrypted with another passphrase. Nothing was changed.", code="passphrase_wrong")
