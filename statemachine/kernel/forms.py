"""A description of a command's arguments, by which a leader can tell that another manager's code will decode a call."""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import inspect

from statemachine.kernel.records import Record


class Form(Record):
    required: str
    """A hash of all but the optional fields of records."""
    optional: tuple[tuple[str, str], ...] = ()
    """Each of those by its name, with a hash of its place and type."""

    def agrees_with(self, other: "Form", arguments: msgspec.Raw) -> bool:
        """Whether code with either form reads these arguments alike. A field that one lacks must be left out."""
        if self == other:
            return True
        disputed = {name for name, _ in set(self.optional) ^ set(other.optional)}
        return self.required == other.required and disputed.isdisjoint(_keys(msgspec.msgpack.decode(arguments)))


def form_of(arguments: type[msgspec.Struct]) -> Form:
    optional: set[tuple[str, str]] = set()

    def describe(part: Any, path: str, within: tuple[type, ...]) -> str:
        if isinstance(part, tuple):
            return f"({','.join(describe(item, f'{path}[{n}]', within) for n, item in enumerate(part))})"
        if not isinstance(part, inspect.Type):
            return repr(part)
        if isinstance(part, inspect.EnumType):
            return repr(sorted(repr(member.value) for member in part.cls))
        details = {name: value for name, value in msgspec.structs.asdict(part).items() if value is not None}
        if (cls := details.pop("cls", None)) in within:
            return "itself"
        by_position = isinstance(part, inspect.NamedTupleType) or details.get("array_like")
        texts = []
        for field in details.pop("fields", ()):
            place = f"{path}.{field.encode_name}"
            text = f"{place}:{describe(field.type, place, (*within, cls))}"
            if field.required or by_position:
                texts.append(text)
            else:
                optional.add((field.encode_name, _hash(text)))
        texts += [f"{name}={describe(value, path, within)}" for name, value in details.items()]
        return f"{type(part).__name__}({','.join(texts if by_position else sorted(texts))})"

    return Form(_hash(describe(inspect.type_info(arguments), "", ())), tuple(sorted(optional)))


def _hash(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


def _keys(value: object) -> Iterator[object]:
    pending = [value]
    while pending:
        if isinstance(part := pending.pop(), dict):
            yield from part
            pending += part.values()
        elif isinstance(part, list):
            pending += part
