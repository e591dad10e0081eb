"""Parsers for durations, sizes and numbers of cores as people type them. Each raises `ValueError` for bad text."""

import re

_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_SECONDS = 10 * 366 * 86400


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `90s`, `5m` or `1h30m`. A plain number is seconds."""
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
    """Return the bytes in a size. `512MiB` and `512Mi` count in 1024s, `2G` and `2GB` in 1000s, and `9` is bytes."""
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 512MiB or 2G")
    number, prefix, binary = match.groups()
    whole, _, decimals = number.partition(".")
    size: int = (
        int(whole + decimals) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ") // 10 ** len(decimals)
    )
    if size >= 2**60:
        raise ValueError(f"{text!r} is more than any machine has")
    return size


def parse_cores(text: str) -> float:
    if not re.fullmatch(_NUMBER, text.strip()) or float(text) > 1e6:
        raise ValueError(f"{text!r} is not a number of cores such as 0.5 or 4")
    return float(text)
