"""Network addresses: where a node listens, and where others can dial it.

This module does no I/O, so that replicated records can hold an address.
"""

import ipaddress
import re
from functools import lru_cache
from typing import Self

import msgspec

DEFAULT_PORT = 7444
_HOST_CACHE_SIZE = 8192
"""How many parsed hosts are cached. An address is validated each time that a record containing it is written."""

_LABEL = r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?"
# Resolvers read a name that ends in a number ("0", "0x0", "127.1") as an IPv4 address.
_HOST_NAME = re.compile(rf"({_LABEL}\.)*(?!(0x[0-9a-f]*|[0-9]+)\.?$){_LABEL}\.?")
# `ipaddress` accepts any text as the zone in "fe80::1%eth0", so the zone is checked here.
_IP_WITH_ZONE = re.compile(r"[^%]+(%[A-Za-z0-9_.-]+)?")


class Address(msgspec.Struct, frozen=True):
    """A host and port that can be dialled. The host is never a wildcard, and the port is never 0."""

    host: str
    port: int

    def __post_init__(self) -> None:
        if is_wildcard(self.host):
            raise ValueError(f"{self} names no particular host")
        _check_host(self.host)
        if not 0 < self.port < 65536:
            raise ValueError(f"{self} needs a port from 1 to 65535")

    def __str__(self) -> str:
        return _join(self.host, self.port)

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> Self:
        """Parse `HOST`, `HOST:PORT`, `IPV6` or `[IPV6]:PORT`. Raises `ValueError` for anything else."""
        return cls(*_split(text, default_port))


class ListenAddress(msgspec.Struct, frozen=True):
    """A host and port to listen on. An empty host means every interface, and port 0 means any free port."""

    host: str = ""
    port: int = DEFAULT_PORT

    def __post_init__(self) -> None:
        if self.host:
            _check_host(self.host)
        if not 0 <= self.port < 65536:
            raise ValueError(f"{self} needs a port from 0 to 65535")

    def __str__(self) -> str:
        return _join(self.host, self.port)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*_split(text, DEFAULT_PORT))


class ListenUrl(msgspec.Struct, frozen=True):
    """An address at which to serve HTTP, and whether to use TLS. Without TLS, the address must be on loopback."""

    address: ListenAddress
    has_tls: bool

    def __post_init__(self) -> None:
        if not (self.has_tls or is_loopback(self.address.host)):
            raise ValueError("http:// is not encrypted, so it is only for loopback, such as 127.0.0.1. Use https://")

    def __str__(self) -> str:
        return f"{'https' if self.has_tls else 'http'}://{self.address}"

    @classmethod
    def parse(cls, text: str, default_port: int) -> Self:
        """Parse `http://HOST:PORT` or `https://HOST:PORT`, with or without the port. Raises `ValueError` otherwise."""
        if (parts := re.fullmatch(r"(https?)://([^/@?#,]*)/?", text.strip().lower())) is None:
            raise ValueError("it must be one URL, of the form https://HOST:PORT or http://127.0.0.1:PORT")
        return cls(ListenAddress(*_split(parts[2], default_port)), parts[1] == "https")


@lru_cache(maxsize=_HOST_CACHE_SIZE)
def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse `host` as an IP address, or return None if it is not one. An IPv4-mapped address becomes IPv4."""
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (ip.ipv4_mapped or ip) if isinstance(ip, ipaddress.IPv6Address) else ip


def is_wildcard(host: str) -> bool:
    """Return whether `host` means "every interface": it is empty, `0.0.0.0` or `::`."""
    ip = as_ip(host) if len(host) <= 253 else None
    return not host or (ip is not None and not int(ip))


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address, `localhost`, or a name under `localhost`."""
    ip = as_ip(host)
    return ip.is_loopback if ip else host.rstrip(".").rpartition(".")[2] == "localhost"


def is_host_name(text: str) -> bool:
    return len(text) <= 253 and _HOST_NAME.fullmatch(text) is not None


@lru_cache(maxsize=_HOST_CACHE_SIZE)
def _check_host(host: str) -> None:
    if len(host) > 253 or not (_HOST_NAME if as_ip(host) is None else _IP_WITH_ZONE).fullmatch(host):
        raise ValueError(f"{host!r} is neither an IP address nor a host name")


def _split(text: str, default_port: int) -> tuple[str, int]:
    text = text.strip().lower()
    if bracketed := re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?", text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    else:
        host, port = text, None
    if port is not None and not re.fullmatch(r"[0-9]{1,5}", port):
        raise ValueError(f"{text!r} is not HOST:PORT, because {port!r} is not a port number")
    return str(as_ip(host) or host), default_port if port is None else int(port)


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
