"""`cluster.config`: the cluster's settings."""

from collections.abc import Callable

from statemachine.client.api.base import Api
from statemachine.client.jobspec.quantities import parse_duration, parse_size
from statemachine.client.sync import Blocking, blocking
from statemachine.kernel.errors import Invalid
from statemachine.model.cluster import config
from statemachine.model.cluster.config import Setting

_PARSERS: dict[config.Unit, Callable[[str], float]] = {"seconds": parse_duration, "bytes": parse_size}


def parse(name: str, value: float | str) -> float:
    """Return a setting's value as a number in the setting's unit. Text such as `30s` or `2GiB` is parsed."""
    if not isinstance(name, str) or not isinstance(value, int | float | str) or isinstance(value, bool):
        raise Invalid("a setting's name is text, and its value a number or text")
    unit = config.definition_of(name).unit
    try:
        return _PARSERS[unit](value) if isinstance(value, str) else value
    except ValueError as error:
        raise Invalid(f"cannot set {name}: {error}") from None


class AsyncConfig(Api):
    """Lists and changes the cluster's settings while it runs."""

    async def list(self) -> list[Setting]:
        """Return every setting, with its current value."""
        return await self._caller.read(config.listing)

    async def set(self, name: str, value: float | str) -> bool:
        """Set a setting to a number in its unit, or to text such as `30s` or `2GiB`. Returns whether it changed."""
        return await self._caller.call(config.change, name, parse(name, value))


class Config(Blocking[AsyncConfig]):
    """The blocking form of `AsyncConfig`."""

    list = blocking(AsyncConfig.list)
    set = blocking(AsyncConfig.set)
