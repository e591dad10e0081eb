"""Commands and queries: functions whose arguments and results are encoded, and checked against their annotations."""

import inspect
import typing
from collections.abc import Callable
from functools import cached_property, update_wrapper
from hashlib import blake2b
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import msgspec
from msgspec.structs import asdict, astuple

from statemachine.kernel.errors import Error, Invalid, TooLarge
from statemachine.kernel.records import check_classes, check_sets, encode, share_defaults
from statemachine.kernel.roles import RoleName, resolve_role
from statemachine.kernel.signatures import Signature, signature_of
from statemachine.kernel.steps import Steps, finish
from statemachine.kernel.transaction import Transaction, mark, roll_back
from statemachine.kernel.views import View

P = ParamSpec("P")
T = TypeVar("T")
V = TypeVar("V", bound=View)

MAX_COMMAND = 8 * 2**20 - 16 * 2**10
"""The limit on a call's encoded arguments: one network frame, less room for the messages that wrap the call."""
MAX_RESULT = 2 * 2**20
MAX_ANSWER = 3 * MAX_RESULT
"""The most bytes in a query's result, as `MAX_RESULT` is for a command's."""

_NOT_PLAIN = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


class StoredAs(NamedTuple):
    """An annotation that gives a renamed parameter of a command its old name: `Annotated[int, StoredAs("old_name")]`.

    Managers compare the names of a command's parameters, so the released name has to stay in the comparison.
    """

    name: str


class Procedure(Generic[V, P, T]):
    """The base of `Command` and `Query`: a named function, with the encoding of its arguments and its result."""

    _refused_flags = _NOT_PLAIN
    _least_role: RoleName = "reader"

    def __init__(self, name: str, function: Callable[Concatenate[V, P], T], role: RoleName | None = None) -> None:
        self.name = name
        self.role = resolve_role(name, role, self._least_role)
        """The role that a remote peer needs. None means that only a manager's owner may use this."""
        self.function = function
        self.__doc__ = function.__doc__
        code = inspect.unwrap(function).__code__
        if code.co_flags & self._refused_flags or code.co_posonlyargcount > 1 or not code.co_argcount:
            raise Invalid(f"{name} must be a plain function of a transaction or view, and of named arguments")
        self._takes_keywords = bool(code.co_kwonlyargcount) or hasattr(function, "__wrapped__")

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name}>"

    def __call__(self, view: V, /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function directly, as part of another command or query."""
        return self.function(view, *args, **kwargs)

    def pack(self, *args: P.args, **kwargs: P.kwargs) -> msgspec.Raw:
        """Encode a call's arguments, defaults included, and check that they will decode."""
        try:
            packed = encode(given := self._arguments(*args, **kwargs))
            decoded = self._decode_arguments(packed)
        except (TypeError, ValueError, OverflowError, NameError, RecursionError, msgspec.MsgspecError) as error:
            raise self._bad_arguments(error) from None
        if len(packed) > MAX_COMMAND:
            raise TooLarge(f"the arguments of {self.name} take {len(packed)} bytes; the limit is 8 MiB")
        if decoded != given:
            check_classes(given, decoded)
        return msgspec.Raw(packed)

    def unpack(self, arguments: msgspec.Raw) -> Any:
        """Decode a call's arguments into a struct with one attribute for each parameter."""
        try:
            return self._decode_arguments(arguments)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._bad_arguments(error) from None

    def run(self, view: V, arguments: msgspec.Struct) -> bytes:
        """Call the function with unpacked arguments, and return its encoded result."""
        function: Callable[..., T] = self.function
        result = function(view, **asdict(arguments)) if self._takes_keywords else function(view, *astuple(arguments))
        if type(result) is not int:
            self._make_canonical(result)
        return encode(result)

    def _make_canonical(self, result: T) -> None:
        share_defaults(result)

    def unpack_result(self, result: bytes) -> T:
        """Decode a result as the function's return annotation says."""
        try:
            return self._decode_result(result)
        except (msgspec.DecodeError, TypeError) as error:
            raise Error(f"{self.name} ran, but its result does not fit its return annotation: {error}") from None

    @cached_property
    def signature(self) -> Signature:
        """The description of the parameters that managers compare, to check that they all decode a call alike."""
        try:
            return signature_of(self._arguments)
        except (TypeError, NameError) as error:
            raise Invalid(f"the parameters of {self.name} cannot be encoded: {error}") from None

    @cached_property
    def _decode_result(self) -> Callable[[bytes], T]:
        decode: Callable[[bytes], T] = msgspec.msgpack.Decoder(self._hints.get("return", Any)).decode
        return decode

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self.function, include_extras=True)

    @cached_property
    def _arguments(self) -> type[msgspec.Struct]:
        """The struct that holds the arguments, encoded by position. Defaults are filled in before a call is packed."""
        fields = [
            (p.name, self._hints.get(p.name, Any), msgspec.NODEFAULT if p.default is p.empty else p.default)
            for p in list(inspect.signature(self.function).parameters.values())[1:]
        ]
        stored = {
            name: mark.name
            for name, hint in self._hints.items()
            for mark in getattr(hint, "__metadata__", ())
            if isinstance(mark, StoredAs)
        }
        return msgspec.defstruct("Arguments", fields, array_like=True, forbid_unknown_fields=True, rename=stored)

    @cached_property
    def _decode_arguments(self) -> Callable[[bytes | msgspec.Raw], msgspec.Struct]:
        return msgspec.msgpack.Decoder(self._arguments).decode

    def _bad_arguments(self, error: Exception) -> Invalid:
        """Return the error for arguments that do not fit, with each one's position replaced by its name."""
        message = str(error)
        for position, name in enumerate(self._arguments.__struct_fields__):
            message = message.replace(f"`$[{position}]", f"`{name}")
        return Invalid(f"bad arguments for {self.name}: {message}", code="bad_arguments")


class Command(Procedure[Transaction, P, T]):
    """A named, versioned, deterministic function that every replica applies in log order."""

    _least_role = "writer"
    cost: int | Callable[[View, Any], int] | None = None
    """The estimate of how long the command takes to apply, if `costs.estimate` has given it one."""

    def __init__(
        self,
        name: str,
        function: Callable[Concatenate[Transaction, P], T],
        role: RoleName | None = None,
        *,
        quota: bool,
    ) -> None:
        super().__init__(name, function, role)
        self.quota = quota
        """Whether the command is refused when it would grow the state past the quota."""

    def __call__(self, tx: Transaction, /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the command directly, as part of another. If it raises, only its own writes are rolled back."""
        before = mark(tx)
        try:
            return self.function(tx, *args, **kwargs)
        except BaseException:
            roll_back(tx, before)
            raise

    def _make_canonical(self, result: T) -> None:
        check_sets(result)  # The result is stored in the state, to answer a retry.
        share_defaults(result)

    def fingerprint(self, arguments: msgspec.Raw) -> str:
        """Return a short hash of a call, which two calls share only if their commands and arguments are equal."""
        share_defaults(unpacked := self.unpack(arguments))
        return blake2b(encode((self.name, unpacked)), digest_size=8).hexdigest()


class Query(Procedure[View, P, T]):
    """A function that one replica runs over its state, to answer a client."""


class LongQuery(Query[P, T]):
    """A query that is a generator. A replica runs it on the state as it was at one moment, and pauses at its yields."""

    _refused_flags = _NOT_PLAIN & ~inspect.CO_GENERATOR

    def __init__(
        self, name: str, steps: Callable[Concatenate[View, P], Steps[T]], role: RoleName | None = None
    ) -> None:
        def run_to_end(view: View, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return finish(steps(view, *args, **kwargs))

        super().__init__(name, update_wrapper(run_to_end, steps), role)
        self._steps: Callable[..., Steps[T]] = steps

    def run_in_steps(self, view: View, arguments: msgspec.Struct) -> Steps[bytes]:
        """Run the query with unpacked arguments, yielding where it yields, and return its encoded result."""
        result = yield from self._steps(view, **asdict(arguments))
        for part in result if isinstance(result, list) else (result,):
            share_defaults(part)
            yield
        return encode(result)

    @cached_property
    def _hints(self) -> dict[str, Any]:
        hints = typing.get_type_hints(self._steps, include_extras=True)
        return hints | {"return": typing.get_args(hints["return"])[-1]}
