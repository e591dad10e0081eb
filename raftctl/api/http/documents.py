"""The parts of requests and responses that several nouns share."""

from typing import Annotated

import msgspec

import statemachine as sm
from statemachine.client.jobspec.quantities import parse_duration

Duration = Annotated[float | str, msgspec.Meta(description="Seconds, or a text such as 10m.")]
_MAX_SECONDS = 1e9


class Removed(msgspec.Struct):
    """The name of what was removed."""

    name: str


def seconds(duration: float | str) -> float:
    try:
        found = parse_duration(duration) if isinstance(duration, str) else duration
    except ValueError as error:
        raise sm.Invalid(str(error)) from None
    if not 0 <= found < _MAX_SECONDS:
        raise sm.Invalid("a duration is from 0 seconds to 30 years")
    return found
