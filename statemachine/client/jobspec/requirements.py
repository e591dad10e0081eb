"""Reads a job's `pip` field: requirements, and requirements files in pip's format.

Files are read here, with those that they include, because a node has none of them. The result is normalised, so two
spellings of one set of requirements share an environment.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from statemachine.client.jobspec import text_files
from statemachine.kernel.errors import Invalid, TooLarge
from statemachine.model.jobs.spec import MAX_REQUIREMENTS_BYTES

_FILE_SUFFIXES = ".txt", ".in", ".lock", ".pip"
_ARCHIVE_SUFFIXES = ".whl", ".zip", ".tar.gz"
_MAX_INCLUDED = 100
_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(r"(-[a-z]|--[a-z-]+)[\s=]*(.*)")
_HASH = re.compile(r"\s+--hash[\s=]+(\w+:[0-9a-fA-F]+)(?!\S)")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://\S+|\$\{\w+\}\S*")
_PASSWORD = re.compile(r"://[^/\s:@]*:(?!\$\{\w+\}@|@)[^/\s]*@")
_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
_LOCATIONS = "--index-url", "--extra-index-url", "--find-links"
_OTHER_OPTIONS = "--no-index", "--pre", "--require-hashes", "--only-binary", "--no-binary", "--trusted-host"
_HINTS = "--prefer-binary", "--use-feature"
"""The options of pip that uv lacks, and that change no requirement. They are dropped."""


def relative_to(folder: Path, given: Sequence[str] | str) -> list[str]:
    """Return a `pip` field as a list of lines, in which each file is included by its path in `folder`."""

    def line(entry: str) -> str:
        option, value = _split_option(entry)
        if option in ("--requirement", "--constraint"):
            return f"{option} {shlex.quote(str(folder / _unquoted(value)))}" if "://" not in value else entry
        is_file = not option and (_names_file(entry) or (isinstance(given, str) and os.path.isfile(folder / entry)))
        return f"--requirement {shlex.quote(str(folder / entry))}" if is_file else entry

    return [line(entry.strip()) for entry in ([given] if isinstance(given, str) else given)]


def includes_file(given: list[str]) -> bool:
    """Return whether `read` would open a file for these entries. This looks for no file itself."""
    try:
        lines = [line for entry in relative_to(Path(), given) for _, line in _logical_lines(entry)]
    except Invalid:  # Only the path of an included file is unquoted.
        return True
    return any(_split_option(line)[0] in ("--requirement", "--constraint") for line in lines)


def read(given: Sequence[str] | str) -> tuple[str, str]:
    """Return the requirements and the constraints of a `pip` field, each as the text of a file that includes none."""
    reader = _Reader()
    for entry in relative_to(Path(), given):
        for _, line in _logical_lines(entry):
            reader.add(line, Path(), is_constraint=False)
    requirements = [*reader.options, *sorted(reader.requirements)] if reader.requirements else []
    return "\n".join(requirements), "\n".join(sorted(reader.constraints) if requirements else ())


class _Reader:
    """Collects the options, requirements and constraints of some lines, and of the files that those include."""

    def __init__(self) -> None:
        self.options: dict[str, None] = {}
        self.requirements, self.constraints = set[str](), set[str]()
        self._included = set[tuple[str, bool]]()

    def add(self, line: str, folder: Path, *, is_constraint: bool) -> None:
        if _PASSWORD.search(line):
            raise Invalid(
                "a URL holds a password, which every reader of the job could see.\n"
                "Write ${NAME} in its place, and give the job a secret for the variable NAME."
            )
        option, value = _split_option(line)
        if option in ("--requirement", "--constraint"):
            if "://" in value:
                raise Invalid(f"{option} takes a file on this machine, and not a URL")
            self._include(folder / _unquoted(value), is_constraint or option == "--constraint")
        elif option in (None, "--editable"):  # An environment never changes, so an editable install is a plain one.
            (self.constraints if is_constraint else self.requirements).add(_normalised(value))
        elif option in _LOCATIONS:
            self.options[f"{option} {_on_node(_unquoted(value))}"] = None
        elif option in _OTHER_OPTIONS:
            self.options[f"{option} {value}".strip()] = None
        elif option not in _HINTS:
            raise Invalid(f"{option[:80]} is not an option of a requirements file")

    def _include(self, path: Path, is_constraint: bool) -> None:
        if (key := (os.path.realpath(path), is_constraint)) in self._included:
            return
        self._included.add(key)
        if len(self._included) > _MAX_INCLUDED:
            raise TooLarge(f"the requirements are in more than {_MAX_INCLUDED} files")
        name, text = text_files.read_text(path, 8 * MAX_REQUIREMENTS_BYTES)
        for number, line in _logical_lines(text):
            try:
                self.add(line, path.parent, is_constraint=is_constraint)
            except Invalid as error:
                raise Invalid(f"{name}, line {number}: {error}") from None


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that says something, joined with its continuation lines."""
    parts: list[str] = []
    for number, line in enumerate([*text_files.lines(text), ""], 1):
        line = _COMMENT.sub("", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := "".join(parts).strip():
                yield number + 1 - len(parts), joined
            parts = []


def _split_option(line: str) -> tuple[str | None, str]:
    """Return the long name of the option that a line begins with, if it has one, and the rest of the line."""
    found = _OPTION.fullmatch(line)
    return (_LONG_NAMES.get(found[1], found[1]), found[2]) if found else (None, line)


def _unquoted(value: str) -> str:
    try:
        return shlex.split(value)[0] if value.startswith(("'", '"')) else value
    except ValueError:
        raise Invalid(f"{value[:80]} has no closing quotation mark") from None


def _names_file(entry: str) -> bool:
    if re.search(r"://|[@;#\n]", entry) or entry.endswith(_ARCHIVE_SUFFIXES):
        return False
    return entry.lower().endswith(_FILE_SUFFIXES) or "/" in entry


def _normalised(line: str) -> str:
    """Check a requirement, and return it in a standard spelling, with its hashes."""
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    hashes = "".join(f" --hash={digest}" for digest in sorted(set(_HASH.findall(line))))
    text = _HASH.sub("", line)
    if _URL.match(text) or text.startswith((".", "/", "~")) or ("@" not in text and text.endswith(_ARCHIVE_SUFFIXES)):
        return _on_node(text) + hashes
    try:
        requirement = Requirement(text)
    except InvalidRequirement as error:
        raise Invalid(f"{text[:80]!r} is not a requirement: {str(error).splitlines()[0]}") from None
    requirement.name = canonicalize_name(requirement.name)
    if requirement.url:
        _on_node(requirement.url)
    return f"{requirement}{hashes}"


def _on_node(location: str) -> str:
    """Return a URL or a path, unless it depends on a folder of this machine."""
    if not (_URL.match(location) or location.startswith("/")):
        raise Invalid(
            f"{location[:80]!r} is a path on this machine, which the nodes lack.\n"
            "Give a URL or an absolute path that every node has, or ship the code with `files`."
        )
    return location
