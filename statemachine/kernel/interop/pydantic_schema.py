"""Describes a `Record` to pydantic, and so to FastAPI, as a dataclass with the same fields."""

import dataclasses
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import asdict
from pydantic_core import PydanticSerializationUnexpectedValue, core_schema


def schema_of(record: type[msgspec.Struct], handler: Any) -> Any:
    """Return the schema that accepts a record or its fields, and that shows every field, even one at its default."""
    twin = _dataclass_of(record)
    fields = handler.generate_schema(twin)

    def validate(value: object, validate_fields: Any) -> object:
        if isinstance(value, record):
            return value
        return record(**vars(validate_fields(asdict(value) if isinstance(value, msgspec.Struct) else value)))

    def serialize(value: object) -> object:
        if not isinstance(value, record):  # In a union, this makes pydantic try the next member.
            raise PydanticSerializationUnexpectedValue(f"expected a {record.__name__}")
        return twin(**{name: getattr(value, name) for name in record.__struct_fields__})

    serialization = core_schema.plain_serializer_function_ser_schema(serialize, return_schema=fields)
    return core_schema.no_info_wrap_validator_function(validate, fields, serialization=serialization)


@cache
def _dataclass_of(record: type[msgspec.Struct]) -> type:
    fields = []
    for field in msgspec.structs.fields(record):
        given = {"default": field.default, "default_factory": field.default_factory}
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not msgspec.NODEFAULT}
        fields.append((field.name, field.type, dataclasses.field(**options)))
    twin = dataclasses.make_dataclass(record.__name__, fields, kw_only=True)
    twin.__module__, twin.__qualname__, twin.__doc__ = record.__module__, record.__qualname__, record.__doc__
    return twin
