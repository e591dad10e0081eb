"""Describes the fields of a table's rows, so that later code can read them and can say how its own differ.

A shape lists each place in a row by its path. A path begins with `KEY` or `RECORD`, and goes on with the names of
fields, with `[]` for any item of a tuple or a set, `[0]` for a position, and `<type=tag>` for a tagged record.

*Plain* values are what MessagePack decodes without types: a dict for a record, and a list for a tuple or a set.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import NODEFAULT, inspect

from statemachine.kernel.records import Record, encode

KEY, RECORD = "key", "record"
_ANY_ITEM = "[]"

Path = tuple[str, ...]


class Place(Record):
    """One place in a row."""

    path: Path
    kinds: tuple[str, ...]
    """What may be there: the names of types, and the values of an enum or a literal."""
    default: bytes | None = None
    """The encoded default of a field that has one. A row leaves out a field that is at its default."""


Shape = tuple[Place, ...]


def shape_of(key: Any, record: type[Record]) -> Shape:
    places = [
        *_places(inspect.type_info(key), (KEY,), None, ()),
        *_places(inspect.type_info(record), (RECORD,), None, ()),
    ]
    return tuple(sorted(places, key=lambda place: place.path))


def _places(info: inspect.Type, path: Path, default: bytes | None, within: tuple[type, ...]) -> Iterator[Place]:
    kinds: set[str] = set()
    for part in _alternatives(info):
        match part:
            case inspect.StructType(cls=cls) if cls in within:
                kinds.add("record")
            case inspect.StructType(cls=cls, fields=fields):
                kinds.add("record")
                start = path if part.tag is None else (*path, f"<{part.tag_field}={part.tag}>")
                yield from [Place(start, ("record",))] * (start != path)
                for position, field in enumerate(fields):
                    name = f"[{position + (part.tag is not None)}]" if part.array_like else field.encode_name
                    stored = None if field.default is NODEFAULT else encode(field.default)
                    yield from _places(field.type, (*start, name), stored, (*within, cls))
            case inspect.TupleType(item_types=items):
                kinds.add(f"tuple of {len(items)}")
                for position, item in enumerate(items):
                    yield from _places(item, (*path, f"[{position}]"), None, within)
            case inspect.VarTupleType(item_type=item) | inspect.FrozenSetType(item_type=item):
                kinds.add("tuple" if isinstance(part, inspect.VarTupleType) else "frozenset")
                yield from _places(item, (*path, _ANY_ITEM), None, within)
            case inspect.EnumType(cls=members):
                kinds |= {ascii(member.value) for member in members}
            case inspect.LiteralType(values=values):
                kinds |= set(map(ascii, values))
            case _:
                kinds.add(type(part).__name__.removesuffix("Type").lower())
    yield Place(path, tuple(sorted(kinds)), default)


def _alternatives(info: inspect.Type) -> Iterator[inspect.Type]:
    if isinstance(info, inspect.Metadata):
        yield from _alternatives(info.type)
    elif isinstance(info, inspect.UnionType):
        for part in info.types:
            yield from _alternatives(part)
    else:
        yield info


def difference(stored: Shape, own: Shape, root: str) -> str | None:
    """Describe the first reason why rows of the `stored` shape are not rows of `own` too, in their key or record."""
    before, now = ({place.path: place for place in shape if place.path[0] == root} for shape in (stored, own))
    for path, place in before.items():
        if (found := now.get(path)) is None:
            return f"{name_of(path)} has been removed or renamed"
        if lost := [kind for kind in place.kinds if kind not in found.kinds]:
            return f"{name_of(path)} can no longer be {' or '.join(lost)}"
        if found.default != place.default:
            return f"{name_of(path)} has another default"
    for path, place in now.items():
        parent = before.get(path[:-1])
        if path not in before and parent and "record" in parent.kinds and _is_field(path) and place.default is None:
            return f"{name_of(path)} has been added without a default"
    return None


def name_of(path: Path) -> str:
    inner = "".join(f".{part}" if _is_field((part,)) else part for part in path[1:]).removeprefix(".")
    return f"the field `{inner}`" if inner and path[0] == RECORD else f"the {path[0]}"


def _is_field(path: Path) -> bool:
    return not path[-1].startswith(("[", "<"))


def fields_of(shape: Shape) -> dict[str, Place]:
    """Return the fields of a table's record itself, by name."""
    tags = [place.path for place in _children(shape).get((RECORD,), {}).values() if place.path[-1].startswith("<")]
    return _children(shape).get(tags[0] if tags else (RECORD,), {})


def with_defaults(shape: Shape, plain: Any) -> Any:
    """Return a plain record with every field that was left out, at any depth."""
    return _rebuilt(_children(shape), (RECORD,), plain, is_filling=True)


def without_defaults(shape: Shape, plain: Any) -> Any:
    """Return a plain record as it is stored: without the fields that are at their defaults, at any depth."""
    return _rebuilt(_children(shape), (RECORD,), plain, is_filling=False)


def _rebuilt(children: dict[Path, dict[str, Place]], path: Path, plain: Any, *, is_filling: bool) -> Any:
    places = children.get(path, {})
    if isinstance(plain, list):
        steps = (_ANY_ITEM if _ANY_ITEM in places else f"[{position}]" for position in range(len(plain)))
        return [
            _rebuilt(children, (*path, step), item, is_filling=is_filling)
            for step, item in zip(steps, plain, strict=True)
        ]
    if not isinstance(plain, dict):
        return plain
    tags = (f"<{name}={value}>" for name, value in plain.items() if isinstance(value, str | int))
    if tag := next((each for each in tags if each in places), None):
        path, places = (*path, tag), children.get((*path, tag), {})
    defaults = {name: place.default for name, place in places.items() if place.default is not None}
    if is_filling:
        plain = {name: msgspec.msgpack.decode(default) for name, default in defaults.items()} | plain
    rebuilt = {name: _rebuilt(children, (*path, name), value, is_filling=is_filling) for name, value in plain.items()}
    if is_filling:
        return rebuilt
    return {name: value for name, value in rebuilt.items() if name not in defaults or encode(value) != defaults[name]}


@lru_cache(maxsize=64)
def _children(shape: Shape) -> dict[Path, dict[str, Place]]:
    children: dict[Path, dict[str, Place]] = {}
    for place in shape:
        children.setdefault(place.path[:-1], {})[place.path[-1]] = place
    return children
