"""Describes an app's own subclass of `Rejected` in one line of JSON, and rebuilds it in the caller.

The line follows the error's message, which the state does not hold, so it is in no digest. A class is looked up among
those that the caller has already defined, and nothing is imported. Its constructor is not called, because it may take
anything: the new error is given the old one's arguments and attributes.
"""

import contextlib
import typing
from collections.abc import Iterator
from typing import Any

import msgspec

from statemachine.kernel.errors import Error, Rejected, number_of
from statemachine.kernel.interop import models
from statemachine.kernel.redaction import redact

_MAX_BYTES = 4096
"""The limit on the arguments and attributes of one error. Those that do not fit are left out."""
_SCRIPTS = ("__main__", "__mp_main__")
_ARGS = "args"
_RESTORED: dict[str, type] = {kind.__name__: kind for kind in (bytes, tuple, set, frozenset)}
"""The built-in types that JSON lacks. An attribute gets one back even if it has no annotation."""


class _Description(msgspec.Struct, omit_defaults=True):
    classes: list[tuple[str, str]]
    """The module and the name of the error's class, and of each of its bases that belongs to the app."""
    attributes: dict[str, msgspec.Raw] = {}
    types: dict[str, str] = {}


def describe(error: Error, classes: list[type], message: str) -> str:
    """Return the line that describes an error, whose `classes` belong to an app."""
    description, room = _Description([(kind.__module__, kind.__qualname__) for kind in classes]), _MAX_BYTES
    slots = [name for kind in classes for name in vars(kind).get("__slots__", ())]
    for name in dict.fromkeys([*vars(error), *slots, _ARGS]):
        with contextlib.suppress(Exception):  # An attribute may be anything, and a refusal must not stop a replica.
            value = getattr(error, name)
            if name.startswith("__") or (name == _ARGS and value == (message,)):
                continue
            encoded = msgspec.json.encode(value, enc_hook=models.to_plain)
            if (size := len(name) + len(encoded)) <= room and redact(text := encoded.decode()) == text:
                description.attributes[name], room = msgspec.Raw(encoded), room - size
                if type(value) in _RESTORED.values():
                    description.types[name] = type(value).__name__
    return msgspec.json.encode(description).decode()


def rebuild(line: str, built_in: Error) -> Error:
    """Return the error that `line` describes, as the nearest class that this process has, or else `built_in`."""
    try:
        description = msgspec.json.decode(line, type=_Description)
    except msgspec.DecodeError:
        return built_in
    for module, name in description.classes:
        if (kind := _find(module, name)) and number_of(kind) == number_of(type(built_in)):
            with contextlib.suppress(Exception):  # The class cannot be made or shown without what was left out.
                return _instance(kind, description, built_in)
    return built_in


def _find(module: str, name: str) -> type[Rejected] | None:
    """Return the latest class of this name. A module has another name in the process that runs it as a script."""
    named = [kind for kind in _subclasses(Rejected) if kind.__qualname__ == name]
    if exact := [kind for kind in named if kind.__module__ == module]:
        return exact[-1]
    renamed = {kind for kind in named if module in _SCRIPTS or kind.__module__ in _SCRIPTS}
    return renamed.pop() if len(renamed) == 1 else None


def _subclasses(base: type[Rejected]) -> Iterator[type[Rejected]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def _instance(kind: type[Rejected], description: _Description, built_in: Error) -> Error:
    error, hints = BaseException.__new__(kind), _hints(kind)
    object.__setattr__(error, _ARGS, built_in.args)
    if built_in.code != error.code:
        object.__setattr__(error, "code", built_in.code)
    for name, encoded in description.attributes.items():
        if not name.startswith("__"):
            kinds = [hints.get(name), _RESTORED.get(description.types.get(name, ""))]
            object.__setattr__(error, name, _decode(encoded, kinds))
    if str(error) != str(built_in) and kind.__str__ is Exception.__str__:
        object.__setattr__(error, _ARGS, built_in.args)
    return error


def _hints(kind: type) -> dict[str, Any]:
    """Return the types of an error's attributes, from its annotations or those of its constructor's parameters."""
    hints: dict[str, Any] = {}
    for annotated in (kind.__init__, kind):  # type: ignore[misc]
        with contextlib.suppress(NameError):
            hints |= typing.get_type_hints(annotated)
    hints.pop(_ARGS, None)
    return hints


def _decode(encoded: msgspec.Raw, kinds: list[Any]) -> object:
    for kind in filter(None, kinds):
        with contextlib.suppress(TypeError, msgspec.ValidationError):
            return msgspec.json.decode(encoded, type=kind, dec_hook=models.from_plain)
    return msgspec.json.decode(encoded)
