"""IP addresses and ranges, for commands. What `ipaddress` accepts, and how it prints that, varies with the Python."""

import re
from collections.abc import Iterator
from typing import NamedTuple, Self

_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = re.compile(r"\.".join([_OCTET] * 4))
_RANGE = re.compile(rf"{_IPV4.pattern}/(3[0-2]|[12]?[0-9])")
_HEXTET = re.compile(r"[0-9a-f]{1,4}")


def is_ip(text: str) -> bool:
    """IPv4, or IPv6 in lower case and with no zone."""
    head, gap, tail = text.partition("::")
    groups = [group for part in (head, tail) if part for group in part.split(":")]
    is_ipv6 = (len(groups) < 8 if gap else len(groups) == 8) and all(map(_HEXTET.fullmatch, groups))
    return is_ipv6 or _IPV4.fullmatch(text) is not None


class Range(NamedTuple):
    """Of IPv4 addresses."""

    start: int
    prefix: int

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.start.to_bytes(4)))}/{self.prefix}"

    @classmethod
    def parse(cls, cidr: str) -> Self | None:
        if (found := _RANGE.fullmatch(cidr)) is None:
            return None
        *octets, prefix = map(int, found.groups())
        start = int.from_bytes(octets)
        return None if start % _size(prefix) else cls(start, prefix)

    def split(self, prefix: int) -> Iterator["Range"]:
        return (Range(start, prefix) for start in range(self.start, self.start + _size(self.prefix), _size(prefix)))


def _size(prefix: int) -> int:
    return 1 << (32 - prefix)
