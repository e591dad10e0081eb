"""Commands and queries: functions whose arguments and results travel as bytes, checked against their annotations."""

import inspect
import typing
from collections.abc import Callable
from functools import cached_property
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import msgspec

from statemachine.kernel.errors import Invalid, TooLarge
from statemachine.kernel.records import encode, share_defaults
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View

P = ParamSpec("P")
T = TypeVar("T")
V = TypeVar("V", bound=View)

MAX_COMMAND = 8 * 2**20 - 16 * 2**10
"""One frame, less room for the envelopes around a command."""


class Procedure(Generic[V, P, T]):
    def __init__(self, name: str, function: Callable[Concatenate[V, P], T]) -> None:
        self.name = name
        self._function = function
        self.__doc__ = function.__doc__

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name}>"

    def __call__(self, view: V, /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run here and now, as part of another command or query."""
        return self._function(view, *args, **kwargs)

    def pack(self, *args: P.args, **kwargs: P.kwargs) -> msgspec.Raw:
        """Encode a call's arguments, defaults included, and check that they will decode."""
        try:
            packed = encode(self._arguments(*args, **kwargs))
            self._decode_arguments(packed)
        except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
            raise Invalid(f"bad arguments for {self.name}: {self._name_argument(str(error))}") from None
        if len(packed) > MAX_COMMAND:
            raise TooLarge(f"the arguments of {self.name} take {len(packed)} bytes; the limit is 8 MiB")
        return msgspec.Raw(packed)

    def run(self, view: V, arguments: msgspec.Raw) -> bytes:
        """Call the function with packed arguments, and return its encoded result."""
        function: Callable[..., T] = self._function
        result = function(view, **msgspec.structs.asdict(self._decode_arguments(arguments)))
        share_defaults(result)  # A command's result is kept in the state, for a retry.
        return encode(result)

    @cached_property
    def unpack_result(self) -> Callable[[bytes], T]:
        decode: Callable[[bytes], T] = msgspec.msgpack.Decoder(self._hints.get("return", Any)).decode
        return decode

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self._function, include_extras=True)

    @cached_property
    def _arguments(self) -> type[msgspec.Struct]:
        fields = [
            (p.name, self._hints.get(p.name, Any), msgspec.NODEFAULT if p.default is p.empty else p.default)
            for p in list(inspect.signature(self._function).parameters.values())[1:]
        ]
        return msgspec.defstruct("Arguments", fields, array_like=True, forbid_unknown_fields=True)

    @cached_property
    def _decode_arguments(self) -> Callable[[bytes | msgspec.Raw], msgspec.Struct]:
        return msgspec.msgpack.Decoder(self._arguments).decode

    def _name_argument(self, message: str) -> str:
        for position, name in enumerate(self._arguments.__struct_fields__):
            message = message.replace(f"`$[{position}]", f"`{name}")
        return message


class Command(Procedure[Transaction, P, T]):
    """A named, versioned, deterministic function that every replica applies in log order."""

    def __init__(self, name: str, function: Callable[Concatenate[Transaction, P], T], *, quota: bool) -> None:
        super().__init__(name, function)
        self.quota = quota
        """Whether it is refused when it would grow the state past the quota."""


class Query(Procedure[View, P, T]):
    """A function that one replica runs over its state, to answer a client."""
