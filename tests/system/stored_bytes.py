"""Searches a node's files for a value, as someone who has stolen them would."""

import base64
import contextlib
import re
import secrets

import zstandard

_ZSTD_FRAME = re.compile(re.escape(zstandard.FRAME_HEADER))
_PIECE = 16


def new_key(path):
    """Write an encryption key to a file, as `openssl rand -hex 32` would."""
    path.write_text(secrets.token_hex(32) + "\n")
    return path


def readable(data):
    """Yield a file's bytes, and the content of every zstd frame in it, since snapshots and backups are compressed."""
    yield data
    for frame in _ZSTD_FRAME.finditer(data):
        with contextlib.suppress(zstandard.ZstdError):
            yield zstandard.ZstdDecompressor().decompressobj().decompress(data[frame.start() :])


def files_holding(root, *values):
    """The names of the files at or under `root` that hold any of `values`.

    SQLite splits a row of `tasks.db` between pages, so the start or the end of a value is enough.
    """
    forms = [form for value in values for form in (value.encode(), base64.b64encode(value.encode()))]
    pieces = [piece for form in forms for piece in (form[:_PIECE], form[-_PIECE:])]
    found = []
    for path in (root, *root.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and any(piece in data for data in readable(path.read_bytes()) for piece in pieces):
                found.append(path.name)
    return sorted(found)
