"""The types of options and arguments, such as durations, sizes and addresses."""

import contextlib
import csv
import io
import re
import sys
from collections.abc import Callable
from typing import Any

import click

from raftctl.daemon.apps import AppSource
from statemachine import Invalid
from statemachine.client.jobspec.quantities import parse_cores, parse_duration, parse_size
from statemachine.model import devices
from transports.address import Address, ListenAddress, ListenUrl

_GPU = re.compile(r"(0|[1-9][0-9]{0,3})(:[0-9]{1,4})?|(GPU|MIG)-[A-Za-z0-9/-]{1,80}")


def parse_pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError("it must have the form KEY=VALUE")  # The text may be a secret.
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not valid UTF-8") from None
    return key, value


def parse_axis(text: str) -> tuple[str, list[str]]:
    """Parse `KEY=A,B`. A value that holds a comma is in double quotes, as in CSV, or has a backslash before that."""
    key, listed = parse_pair(text)
    listed = listed.replace("\\,", "\0")  # No argument can hold a NUL, so that can stand for an escaped comma.
    if listed.endswith(","):
        raise ValueError(f'{text!r} ends with a comma. Put no space after a comma, and write an empty value as ""')
    try:
        (found,) = csv.reader([listed], strict=True)
    except csv.Error:
        raise ValueError("a value that begins with a quote must end with one, and a line break needs quotes") from None
    return key, [value.replace("\0", ",") for value in found]


def parse_label_change(text: str) -> tuple[str, str | None]:
    """Parse `KEY=VALUE`, or `KEY-`, which removes a label and gives None as its value."""
    if text.endswith("-") and "=" not in text:
        return parse_pair(f"{text[:-1]}=")[0], None
    return parse_pair(text)


def parse_amount(text: str) -> tuple[str, int]:
    """Parse the `NAME=N` of a counted resource."""
    name, _, count = text.partition("=")
    if not (count.isascii() and count.isdecimal()):
        raise ValueError(f"{text!r} must have the form NAME=N, with a whole number")
    try:
        devices.check_counts(((name, int(count)),))
    except Invalid as error:
        raise ValueError(str(error)) from None
    return name, int(count)


def parse_gpus(text: str) -> int | tuple[str, ...] | str:
    """Parse a node's GPUs: `auto`, a count, or a list of indexes or UUIDs. A single index needs a comma after it."""
    if text == "auto":
        return text
    if text.isascii() and text.isdecimal() and int(text) <= devices.MAX_GPUS:
        return int(text)
    listed = tuple(each.strip() for each in text.removesuffix(",").split(","))
    if text.isdecimal() or not all(map(_GPU.fullmatch, listed)) or len(listed) > devices.MAX_GPUS:
        raise ValueError(
            f"{text!r} is not `auto`, a count of up to {devices.MAX_GPUS}, or a list of indexes such as `0,2` or `3,`"
        )
    if len(set(listed)) < len(listed):
        raise ValueError("it names a GPU twice")
    return listed


def parse_timeout(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("it must be above zero")
    return seconds


def parse_peers(text: str) -> list[Address]:
    return [Address.parse(part) for part in text.split(",") if part.strip()] or [Address.parse(text)]


def path_or_stdin(path: str, limit: int) -> str | io.BytesIO:
    """Return `path`, or for `-` the content of stdin as a file in memory, since the library never reads stdin.

    One byte more than `limit` is read, so that the library can refuse input that is too large.
    """
    if path != "-":
        return path
    try:
        content = io.BytesIO(sys.stdin.buffer.read(limit + 1))
    except OSError as error:
        raise Invalid(f"cannot read standard input: {error.strerror}") from None
    content.name = "standard input"
    return content


def _type(label: str, parse: Callable[[str], object]) -> Any:
    """Return a click type that is shown as `label`, and that reports a `ValueError` from `parse` as a usage error."""

    def convert(value: object) -> object:
        try:
            return parse(value) if isinstance(value, str) else value
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    convert.__name__ = label
    return click.types.convert_type(convert)


def whole(least: int, most: int | None = None) -> Any:
    """Return a click type for a whole number from `least` to `most`."""

    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= (number := int(text)) and (most is None or number <= most):
                return number
        bounds = f"of {least} or more" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{text!r} is not a whole number {bounds}")

    return _type("n", parse)


PATH = click.Path(readable=False)
"""The click type for a path, which a shell completes. Click does not check it: the code that opens it does."""
DURATION = _type("duration", parse_duration)
TIMEOUT = _type("duration", parse_timeout)
SIZE = _type("size", parse_size)
CORES = _type("cores", parse_cores)
PAIR = _type("key=value", parse_pair)
AXIS = _type("key=a,b", parse_axis)
AMOUNT = _type("name=n", parse_amount)
GPUS = _type("n|list", parse_gpus)
LABEL_CHANGE = _type("label", parse_label_change)
ADDRESS = _type("host:port", Address.parse)
PEERS = _type("a,b,c", parse_peers)
APP = _type("module:name", AppSource.parse)
ETCD_URL = _type("url", lambda text: text and ListenUrl.parse(text, default_port=2379))
HTTP_URL = _type("url", lambda text: text and ListenUrl.parse(text, default_port=7480))
LISTEN_ADDRESS = _type("host:port", ListenAddress.parse)
