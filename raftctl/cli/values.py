"""Durations, sizes, pairs and addresses, as people type them."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import click

from raftctl.daemon.apps import AppSource
from transports.address import Address, ListenAddress

_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_SECONDS = 10 * 366 * 86400


def parse_duration(text: str) -> float:
    """`90s`, `5m`, `1h30m` or plain seconds."""
    compact = text.strip().lower()
    part = rf"({_NUMBER}) ?(ms|[smhd]) ?"
    if re.fullmatch(_NUMBER, compact):
        seconds = float(compact)
    elif re.fullmatch(f"(?:{part})+", compact):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, compact))
    else:
        raise ValueError(f"{text!r} is not a duration such as 90s, 5m or 1h30m")
    if seconds > _MAX_SECONDS:
        raise ValueError(f"{text!r} is over the limit of ten years")
    return seconds


def parse_size(text: str) -> int:
    """`512MiB` and `512Mi` count in 1024s, `2G` and `2GB` in 1000s. A plain number is bytes."""
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 512MiB or 2G")
    number, prefix, binary = match.groups()
    size = int(Fraction(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
    if size >= 2**60:
        raise ValueError(f"{text!r} is more than any machine has")
    return size


def parse_cores(text: str) -> float:
    if not re.fullmatch(_NUMBER, text.strip()) or float(text) > 1e6:
        raise ValueError(f"{text!r} is not a number of cores such as 0.5 or 4")
    return float(text)


def parse_pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError("it must have the form KEY=VALUE")  # The text may be a secret.
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not valid UTF-8") from None
    return key, value


def parse_label_change(text: str) -> tuple[str, str | None]:
    if text.endswith("-") and "=" not in text:
        return parse_pair(f"{text[:-1]}=")[0], None
    return parse_pair(text)


def parse_peers(text: str) -> list[Address]:
    return [Address.parse(part) for part in text.split(",") if part.strip()] or [Address.parse(text)]


def _type(label: str, parse: Callable[[str], object]) -> Any:
    def convert(value: object) -> object:
        try:
            return parse(value) if isinstance(value, str) else value
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    convert.__name__ = label
    return click.types.convert_type(convert)


DURATION = _type("duration", parse_duration)
SIZE = _type("size", parse_size)
CORES = _type("cores", parse_cores)
PAIR = _type("key=value", parse_pair)
LABEL_CHANGE = _type("label", parse_label_change)
ADDRESS = _type("host:port", Address.parse)
PEERS = _type("a,b,c", parse_peers)
APP = _type("module:name", AppSource.parse)
LISTEN_ADDRESS = _type("host:port", ListenAddress.parse)
