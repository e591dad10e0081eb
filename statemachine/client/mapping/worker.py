"""The program that each task of a map runs, and the formats that it shares with the caller.

It is shipped with each job, so it imports only the standard library and the copy of cloudpickle that is shipped too.

A chunk's file holds a frame for each input. The task's stdout holds `MAGIC`, and then a frame for each result, and one
for the exception that ended the task, if any did. Each value is pickled alone, so a function may change its argument,
or return one object repeatedly. What the function prints goes to stderr.

A class that is defined in a script or a notebook cannot be imported, so it is sent once, with the function. Inputs and
results refer to it by number. That keeps them small, and makes a result an instance of the caller's own class.
"""

from __future__ import annotations

import io
import marshal
import os
import pickle
import struct
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import IO, Any

import cloudpickle

MAGIC = b"\0raftctl map 1\n"
HEADER = struct.Struct(">cQ")
"""The start of a frame: its kind, and the length of the pickle that follows."""
VALUE, FAILURE = b"V", b"F"
FAILURE_LINE = "--- cluster.map: this task failed ---\n"
"""The line of stderr that separates what the function printed from its traceback."""
FUNCTION_FILE, MODULES_FOLDER = "function.pickle", "modules"
_FLUSH_INTERVAL, _FLUSH_BYTES = 0.02, 2**20
_PLAIN = frozenset((int, float, bool, str, bytes, type(None)))


def _shared_class(number: int) -> type:
    """Stand for one of the shared classes in a pickle. `Codec` replaces this function when it loads the pickle."""
    raise pickle.UnpicklingError(f"class {number} can be loaded only by its own map")


class Codec:
    """Pickles and unpickles single values, and writes each of `classes` as its number."""

    def __init__(self, classes: list[type]) -> None:
        self.classes = classes
        self.numbers = {id(each): number for number, each in enumerate(classes)}
        self._buffer = io.BytesIO()
        self._pickler = _Pickler(self._buffer, self)

    def frame(self, kind: bytes, value: object) -> bytes:
        data = self.dumps(value)
        return HEADER.pack(kind, len(data)) + data

    def dumps(self, value: object) -> bytes:
        if type(value) in _PLAIN:
            return pickle.dumps(value)
        try:
            self._pickler.dump(value)
            return self._buffer.getvalue()
        finally:
            self._pickler.clear_memo()
            self._buffer.seek(0)
            self._buffer.truncate()

    def loads(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data), self.classes).load() if self.classes else pickle.loads(data)

    def notice(self, value: object, reduced: object) -> None:
        """Take note of a part of a value, and of cloudpickle's own way to pickle it, which may be `NotImplemented`."""


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles as cloudpickle does, but keeps the file names in code, which tracebacks need and cloudpickle drops."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _Pickler(CodePickler):
    def __init__(self, file: IO[bytes], codec: Codec) -> None:
        super().__init__(file)
        self._codec = codec

    def reducer_override(self, value: object) -> object:
        if value is _shared_class:
            return NotImplemented
        if id(value) not in self._codec.numbers:
            self._codec.notice(value, reduced := super().reducer_override(value))
            if id(value) not in self._codec.numbers:
                return reduced
        return _shared_class, (self._codec.numbers[id(value)],)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        is_shared = name == _shared_class.__name__
        return self._classes.__getitem__ if is_shared else super().find_class(module, name)


def frames(file: IO[bytes], end: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield the kind and the pickle of each whole frame, from the file's position up to the offset `end`."""
    at = file.tell()
    while at + HEADER.size <= end:
        kind, size = HEADER.unpack(file.read(HEADER.size))
        if (at := at + HEADER.size + size) > end:
            return
        yield kind, file.read(size)


class _Output:
    """The task's real stdout. Results that come in quick succession are written together."""

    def __init__(self) -> None:
        sys.stdout.flush()
        self._descriptor, self._pending, self._flushed_at = os.dup(1), bytearray(MAGIC), float("-inf")
        os.dup2(2, 1)

    def add(self, frame: bytes) -> None:
        self._pending += frame
        if len(self._pending) >= _FLUSH_BYTES or time.monotonic() - self._flushed_at >= _FLUSH_INTERVAL:
            self.flush()

    def flush(self) -> None:
        with open(self._descriptor, "wb", closefd=False) as file:
            file.write(self._pending)
        self._pending, self._flushed_at = bytearray(), time.monotonic()


def _load_function(path: str) -> tuple[Callable[..., object], list[type]]:
    """Load the function, and the lists of shared classes that follow it, up to an empty one."""
    with open(path, "rb") as file:
        unpickler = pickle.Unpickler(file)
        function, classes = unpickler.load(), []
        while more := unpickler.load():
            classes += more
    return function, classes


def _call(function: Callable[..., object], arguments: object, is_spread: bool) -> object:
    result = function(*arguments) if is_spread else function(arguments)  # type: ignore[misc]
    if isinstance(result, types.CoroutineType):
        import asyncio

        return asyncio.run(result)
    return result


def _failure(codec: Codec, step: str, error: BaseException) -> bytes:
    """Print an exception, and return its frame.

    The frame has the exception whole and in parts, because one whose constructor takes other arguments than its `args`
    cannot be unpickled whole.
    """
    import traceback

    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename == __file__:
        trace = trace.tb_next
    text = "".join(traceback.format_exception(type(error), error, trace))
    summary = "".join(traceback.format_exception_only(type(error), error)).strip()
    sys.stdout.flush()
    os.write(2, (FAILURE_LINE + text).encode(errors="backslashreplace"))
    forms = []
    for form in (error, (type(error), error.args, vars(error)), (type(error), (str(error),), {})):
        try:
            forms.append(codec.dumps(form))
        except Exception:
            continue
    return codec.frame(FAILURE, (step, summary, text, forms))


def main(chunk: str, version: str, retries: int, is_spread: bool) -> int:
    """Call the function on each input of a chunk, and return the task's exit code."""
    output, process, here = _Output(), os.getpid(), os.path.dirname(os.path.abspath(__file__))
    if version != (own := "{}.{}".format(*sys.version_info)):
        print(f"the function is for Python {version}, and this task has Python {own}", file=sys.stderr)
        return 1
    sys.path[:] = os.getcwd(), os.path.join(here, MODULES_FOLDER), *sys.path[1:], here
    codec, step = Codec([]), "function"
    try:
        function, classes = _load_function(os.path.join(here, FUNCTION_FILE))
        codec = Codec(classes)
        with open(chunk, "rb") as file:
            end = os.fstat(file.fileno()).st_size
            for _, data in frames(file, end):
                for left in range(retries, -1, -1):
                    step = "input"
                    arguments, step = codec.loads(data), "call"
                    try:
                        result = _call(function, arguments, is_spread)
                        break
                    except Exception:
                        if not left:
                            raise
                step = "result"
                output.add(codec.frame(VALUE, result))
    except BaseException as error:
        if os.getpid() != process:  # The function has forked, and this is its child, which is exiting.
            raise
        output.add(_failure(codec, step, error))
        output.flush()
        return 1
    output.flush()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4] != "1"))
