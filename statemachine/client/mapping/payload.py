"""The caller's side of a map's pickles: writes the function and its inputs to files, and unpickles the results.

Nothing here talks to the cluster. `execution.py` runs the files as a job, in which each slot runs `worker.py` on one
chunk of the inputs. Inputs and results pass through a temporary folder, so neither has to fit in memory.
"""

import contextlib
import linecache
import py_compile
import re
import shutil
import sys
import types
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from statemachine.client.mapping import local_modules, worker
from statemachine.client.mapping.temporary_folder import temporary_folder
from statemachine.kernel.errors import Error, Invalid, TooLarge

SHARED_FOLDER = "raftctl-map"
MAX_CHUNKS = 100_000
_MAX_CHOSEN_CHUNKS = 5000
"""The most chunks of a map that has no `chunksize`."""
_CHUNKS_PER_TASK_AT_ONCE = 8
"""How many chunks there are for each task that can run at once.

More chunks even out slow inputs, and each costs a start of Python, so this many cost under a second.
"""
_CHUNK_BYTES = 32 * 2**20
_FRAME_WITHOUT_SOURCE = re.compile(r'^( +)File "(.+)", line (\d+), in .*\n(?!\1 )', re.MULTILINE)
_STEPS = {
    "function": "the function could not be loaded",
    "input": "input {} could not be unpickled",
    "result": "the result for input {} could not be pickled",
    "call": "input {} raised an exception that cannot be raised here",
}


class Batch(NamedTuple):
    """Consecutive frames of one task's stdout, of which the first is for the input with the number `first`."""

    first: int
    frames: list[tuple[bytes, bytes]]
    origin: str
    """The task, its node and its job, as words for a message."""


class RemoteTraceback(Exception):
    """The cause of an exception that a task raised. Its text is the traceback from the task."""


class _Recorder(worker.Codec):
    """A codec that learns which classes must be sent by value, and which modules the task has to import."""

    def __init__(self) -> None:
        super().__init__([])
        self.modules = set[str]()

    def notice(self, value: object, reduced: object) -> None:
        if isinstance(value, types.CodeType):
            self.modules.update(local_modules.imported_by(value))
        elif isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif reduced is NotImplemented:
            if callable(value) and isinstance(module := getattr(value, "__module__", None), str):
                self.modules.add(module)
        elif isinstance(value, type) and id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.classes)
            self.classes.append(value)


class _FunctionPickler(worker.CodePickler):
    """Pickles classes by value as cloudpickle does, and tells `recorder` what it meets."""

    recorder: _Recorder

    def reducer_override(self, value: object) -> object:
        self.recorder.notice(value, reduced := super().reducer_override(value))
        return reduced


class Payload:
    """The files of one map. Call `write` first, and `close` at the end."""

    def __init__(self, function: Callable[..., object], iterables: Sequence[Iterable[object]]) -> None:
        if not callable(function) or not iterables:
            raise Invalid("`map` takes a function, and then one iterable for each of its arguments")
        self._function, self._iterables, self._codec = function, iterables, _Recorder()
        self._temporary = contextlib.ExitStack()
        self.folder, self.arity = self._temporary.enter_context(temporary_folder()), len(iterables)
        self.name: str = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self._offsets = array("q", [0])

    @property
    def count(self) -> int:
        """The number of inputs."""
        return len(self._offsets) - 1

    def close(self) -> None:
        self._temporary.close()

    def write(self) -> None:
        """Read the iterables to their end, and pickle the inputs and the function."""
        inputs = self._iterables[0] if self.arity == 1 else zip(*self._iterables, strict=False)
        with (self.folder / "inputs").open("wb") as file:
            for number, value in enumerate(inputs):
                try:
                    frame = self._codec.frame(worker.VALUE, value)
                except Exception as error:
                    raise Invalid(f"input {number} cannot be pickled: {error}", code="not_picklable") from error
                self._offsets.append(self._offsets[-1] + file.write(frame))
        shared = self.folder / SHARED_FOLDER
        shutil.copytree(cloudpickle.__path__[0], shared / "cloudpickle", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copyfile(worker.__file__, shared / "worker.py")
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH  # Compiling would take much of a short task's time.
        for source in (shared / "cloudpickle").glob("*.py"):
            compiled = source.parent / "__pycache__" / f"{source.stem}.{sys.implementation.cache_tag}.pyc"
            py_compile.compile(str(source), str(compiled), source.name, optimize=0, invalidation_mode=unchecked)
        self._write_function(shared / worker.FUNCTION_FILE)
        local_modules.copy(self._codec.modules, shared / worker.MODULES_FOLDER)

    def split(self, chunksize: int | None, tasks_at_once: int) -> list[tuple[Path, range]]:
        """Write the inputs to a file for each chunk, and return each file with the numbers of its inputs."""
        chunks = []
        with (self.folder / "inputs").open("rb") as source:
            for inputs in plan_chunks(self._offsets, chunksize, tasks_at_once):
                chunks.append((path := self.folder / f"inputs-{inputs[0]}-{inputs[-1]}", inputs))
                with path.open("wb") as file:
                    for at in range(self._offsets[inputs.start], end := self._offsets[inputs.stop], 2**20):
                        file.write(source.read(min(2**20, end - at)))
        (self.folder / "inputs").unlink()
        return chunks

    def results(self, batch: Batch) -> Iterator[Any]:
        """Yield a batch's results, and raise the exception that it ends with, if any."""
        for number, (kind, data) in enumerate(batch.frames, batch.first):
            try:
                value = self._codec.loads(data)
            except Exception as error:
                message = f"the result for input {number} cannot be unpickled here: {error!r}"
                raise Error(message, code="map_failed") from error
            if kind == worker.FAILURE:
                raise self._exception(number, batch.origin, *value)
            yield value

    def _write_function(self, path: Path) -> None:
        with path.open("wb") as file:
            pickler, classes, written = _FunctionPickler(file), self._codec.classes, 0
            pickler.recorder = self._codec
            try:
                pickler.dump(self._function)
                while more := classes[written:]:  # Pickling a class may bring further ones to light.
                    written = len(classes)
                    pickler.dump(more)
            except Exception as error:
                message = f"the function, or something that it refers to, cannot be pickled: {error}"
                raise Invalid(message, code="not_picklable") from error
            pickler.dump([])

    def _exception(self, number: int, origin: str, step: str, summary: str, text: str, forms: list[bytes]) -> Exception:
        """Return the exception that the function raised, or an `Error` that describes any other failure."""
        error = self._rebuilt(forms, summary) if step == "call" else None
        if error is None:
            is_missing = step != "call" and summary.startswith("ModuleNotFoundError")
            advice = "\nName its package in `pip=`, or ship it with `files=`." * is_missing
            error = Error(f"{_STEPS[step].format(number)}, in {origin}: {summary}{advice}", code="map_failed")
        with_source = _FRAME_WITHOUT_SOURCE.sub(_add_source, text)
        error.__cause__ = RemoteTraceback(f"input {number}, in {origin}\n{with_source.rstrip()}")
        return error

    def _rebuilt(self, forms: list[bytes], summary: str) -> Exception | None:
        """Return the first form of an exception that loads and has its message, or else the first that loads.

        An exception that would end the program, such as `SystemExit`, is not rebuilt.
        """
        loaded = []
        for form in forms:
            with contextlib.suppress(Exception):
                if isinstance(error := self._codec.loads(form), tuple):
                    kind, args, attributes = error
                    error = kind.__new__(kind)
                    error.args = args
                    vars(error).update(attributes)
                if isinstance(error, Exception):
                    if f": {error}\n" in f"{summary}\n":
                        return error
                    loaded.append(error)
        return next(iter(loaded), None)


def plan_chunks(offsets: Sequence[int], chunksize: int | None, tasks_at_once: int) -> list[range]:
    """Divide the inputs into chunks. `offsets` says at which byte each input starts, and where the last one ends.

    Without `chunksize`, few inputs get a task each, and many are divided evenly. Large ones make a chunk end early.
    """
    count = len(offsets) - 1
    if chunksize is not None:
        if count > chunksize * MAX_CHUNKS:
            raise TooLarge(f"a map may have {MAX_CHUNKS:,} chunks.\nPass a `chunksize` of {-(-count // MAX_CHUNKS):,}.")
        return [range(first, min(first + chunksize, count)) for first in range(0, count, chunksize)]
    size = -(-count // min(_CHUNKS_PER_TASK_AT_ONCE * tasks_at_once, _MAX_CHOSEN_CHUNKS // 2))
    room, chunks, first = max(_CHUNK_BYTES, 4 * offsets[-1] // _MAX_CHOSEN_CHUNKS), [], 0
    while first < count:
        end = bisect_left(offsets, offsets[first] + room, first + 1, min(first + size, count))
        chunks.append(range(first, end))
        first = end
    return chunks


def _add_source(frame: re.Match[str]) -> str:
    """Add its line of source to a frame of a script or a notebook, whose text only the caller has."""
    line = linecache.getline(frame[2], int(frame[3])).strip()
    return f"{frame[0]}{frame[1]}  {line}\n" if line else frame[0]
