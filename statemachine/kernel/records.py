"""Immutable records, and their one canonical encoding."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, dataclass_transform

import msgspec
from msgspec import inspect

encode = msgspec.msgpack.Encoder(order="sorted").encode
"""Equal values give equal bytes, whatever the order of their fields, keys or set members."""


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A value in a table. A field at its default is not stored, so adding one changes no stored bytes.

    What is frozen all the way down is in no cycle, so the garbage collector never has to walk a large state.
    """


_COLLECTIONS = (tuple, frozenset, list, set, dict)
_CONTAINERS = (msgspec.Struct, *_COLLECTIONS)


def lost_class(given: object, decoded: object) -> str | None:
    """The name of a struct's class in `given`, if it was decoded as another, whose defaults may differ."""
    if given == decoded:
        return None
    return min((kind.__name__ for kind in Counter(_classes(given)) - Counter(_classes(decoded))), default=None)


def _classes(value: object) -> Iterator[type]:
    if isinstance(value, msgspec.Struct):
        yield type(value)
        value = msgspec.structs.astuple(value)
    if isinstance(value, _COLLECTIONS):
        for part in value.values() if isinstance(value, dict) else value:
            if isinstance(part, _CONTAINERS):
                yield from _classes(part)


def share_defaults(value: object, *, decoded: bool = False) -> None:
    """Within `value`, make each field that equals its default be that very object.

    msgspec omits a default by identity, and whether two equal constants are one object is up to the interpreter.
    Whatever enters the state passes through here first, so that its bytes depend on its value alone. What has just been
    `decoded` is known to have the right types, so most of its fields need no look.
    """
    if isinstance(value, msgspec.Struct):
        for name, default in (_doubtful_defaults if decoded else _defaults)(type(value)):
            if (part := getattr(value, name)) is default:
                continue
            if default is not msgspec.NODEFAULT and part == default:
                msgspec.structs.force_setattr(value, name, default)
            elif isinstance(part, _CONTAINERS):
                share_defaults(part, decoded=decoded)
    elif isinstance(value, _COLLECTIONS):
        for part in value.values() if isinstance(value, dict) else value:
            if isinstance(part, _CONTAINERS):
                share_defaults(part, decoded=decoded)


@cache
def _defaults(kind: type[msgspec.Struct]) -> list[tuple[str, object]]:
    """Each field, with the default that is left out of its encoding, or `NODEFAULT`."""
    defaults = kind.__struct_defaults__ if kind.__struct_config__.omit_defaults else ()
    padding = (msgspec.NODEFAULT,) * (len(kind.__struct_fields__) - len(defaults))
    return list(zip(kind.__struct_fields__, padding + defaults, strict=True))


@cache
def _doubtful_defaults(kind: type[msgspec.Struct]) -> list[tuple[str, object]]:
    """The fields that may come from the decoder with a mere equal of their default, or that hold such fields."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    return [
        (name, default)
        for name, default in _defaults(kind)
        if not _decodes_as_itself(default, types[name]) or may_hold_doubt(types[name], within=(kind,))
    ]


def _decodes_as_itself(default: object, kind: Any) -> bool:
    if default is None or default is msgspec.NODEFAULT:
        return True
    if not isinstance(inspect.type_info(kind), _WITHOUT_EQUALS):
        return False
    try:
        return msgspec.msgpack.decode(encode(default), type=kind) is default
    except (msgspec.MsgspecError, TypeError):
        return False


def may_hold_doubt(kind: Any, within: tuple[type, ...] = ()) -> bool:
    """Whether a decoded value of this type may need `share_defaults`."""
    pending = [inspect.type_info(kind)]
    while pending:
        match info := pending.pop():
            case inspect.StructType(cls=cls, fields=fields):
                types = {field.name: field.type for field in msgspec.structs.fields(cls)}
                if cls in within or not all(_decodes_as_itself(value, types[name]) for name, value in _defaults(cls)):
                    return True
                if any(may_hold_doubt(types[field.name], (*within, cls)) for field in fields):
                    return True
            case inspect.UnionType(types=parts) | inspect.TupleType(item_types=parts):
                pending += parts
            case inspect.VarTupleType(item_type=part) | inspect.Metadata(type=part):
                pending.append(part)
            case _ if not isinstance(info, _SCALARS):
                return True
    return False


_WITHOUT_EQUALS = inspect.BoolType, inspect.IntType, inspect.StrType, inspect.EnumType, inspect.VarTupleType
"""Unlike `int | float`, none of these decodes to two values that are equal and of different types."""
_SCALARS = (
    inspect.BoolType,
    inspect.BytesType,
    inspect.DateTimeType,
    inspect.DateType,
    inspect.DecimalType,
    inspect.EnumType,
    inspect.FloatType,
    inspect.IntType,
    inspect.LiteralType,
    inspect.NoneType,
    inspect.StrType,
    inspect.TimeDeltaType,
    inspect.TimeType,
    inspect.UUIDType,
)


def mutable_part(kind: Any) -> str | None:
    """The path of a field of `kind` that could be changed in place, or None if it is frozen all the way down."""
    pending = [(getattr(kind, "__name__", str(kind)), inspect.type_info(kind))]
    seen: set[type] = set()
    while pending:
        path, info = pending.pop()
        match info:
            case inspect.StructType(cls=cls, fields=fields) if cls.__struct_config__.frozen:
                if cls not in seen:
                    seen.add(cls)
                    pending += [(f"{path}.{field.name}", field.type) for field in fields]
            case inspect.UnionType(types=parts) | inspect.TupleType(item_types=parts):
                pending += [(path, part) for part in parts]
            case inspect.VarTupleType(item_type=part) | inspect.FrozenSetType(item_type=part):
                pending.append((path, part))
            case inspect.Metadata(type=part):
                pending.append((path, part))
            case _ if not isinstance(info, _SCALARS):
                return path
    return None
