"""`cluster.config`: the cluster's settings."""

from collections.abc import Callable

from statemachine.client.api.base import Api
from statemachine.client.jobspec.quantities import parse_duration, parse_size
from statemachine.client.sync import Blocking
from statemachine.kernel.errors import Invalid
from statemachine.kernel.public import public
from statemachine.model.cluster import config
from statemachine.model.cluster.config import Setting


def _parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("it takes true or false")
    return text.lower() == "true"


_PARSERS: dict[config.Unit, Callable[[str], float]] = {
    "seconds": parse_duration,
    "bytes": parse_size,
    "boolean": _parse_boolean,
}


def parse(name: str, value: float | str) -> float:
    """Return a setting's value as a number in its unit, or a boolean. Text such as `30s` or `2GiB` is parsed."""
    if not isinstance(name, str):
        raise Invalid("a setting's name is text")
    unit = config.definition_of(name).unit
    if not isinstance(value, int | float | str) or (
        not isinstance(value, str) and isinstance(value, bool) != (unit == "boolean")
    ):
        raise Invalid(f"{name} takes text or a {'boolean' if unit == 'boolean' else 'number'}")
    try:
        return _PARSERS[unit](value) if isinstance(value, str) else value
    except ValueError as error:
        raise Invalid(f"cannot set {name}: {error}") from None


@public
class AsyncConfig(Api):
    """Lists and changes the cluster's settings while it runs."""

    async def list(self) -> list[Setting]:
        """Return every setting, with its current value."""
        return await self._caller.read(config.listing)

    async def set(self, name: str, value: float | str) -> bool:
        """Set a setting to a number in its unit, a boolean, or text such as `30s`. Returns whether it changed."""
        return await self._caller.call(config.change, name, parse(name, value))


@public
class Config(Blocking[AsyncConfig]):
    """The blocking form of `AsyncConfig`."""

    # `python -m tests.surface.blocking` writes the rest of this class from `AsyncConfig`.

    def list(self) -> list[Setting]:
        """Return every setting, with its current value."""
        return self._runner.run(lambda: self._inner.list())

    def set(self, name: str, value: float | str) -> bool:
        """Set a setting to a number in its unit, a boolean, or text such as `30s`. Returns whether it changed."""
        return self._runner.run(lambda: self._inner.set(name, value))
