"""Reads job files. The type annotations of `Job` decide what each field accepts, here and in the JSON Schema."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from statemachine.client.jobspec import compose, notify, requirements, text_files, yaml
from statemachine.client.jobspec.compile import FieldTooLarge, Packed, pack
from statemachine.client.jobspec.job import Job
from statemachine.client.jobspec.yaml import YamlError, YamlNode
from statemachine.client.suggestions import intended
from statemachine.kernel.errors import Invalid, TooLarge
from statemachine.kernel.steps import finish
from statemachine.model.jobs import dependencies
from statemachine.model.jobs.spec import BadField, attribute_to_field

MAX_BYTES = 4 * 2**20
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,17}(\.0*)?")
_DECIMAL = re.compile(r"[-+]?([0-9]{1,15}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_ARGUMENT = re.compile(r"(command|^args)\.[0-9]+$")
_JOB = inspect.type_info(Job)
_SYNONYMS = {
    **dict.fromkeys(("cmd", "run", "script"), "command"),
    **dict.fromkeys(("environment", "variables", "vars"), "env"),
    **dict.fromkeys(("retry", "max_retries", "backoff_limit"), "retries"),
    **dict.fromkeys(("needs", "depends", "depends_on", "dependencies", "requires"), "after"),
    **dict.fromkeys(("node", "node_selector"), "constraints"),
    **dict.fromkeys(("artifacts", "results"), "outputs"),
    **dict.fromkeys(("requirements", "packages"), "pip"),
    **dict.fromkeys(("alerts", "notifications", "mailto"), "notify"),
    "arguments": "args",
    "cron": "schedule",
    "tz": "timezone",
    "parallelism": "concurrency",
    "concurrency_policy": "overlap",
    "items": "each",
    "fail_fast": "max_failures",
    **dict.fromkeys(("csv", "rows"), "each_row"),
    **dict.fromkeys(("grid", "params", "parameters", "sweep"), "matrix"),
    "type": "kind",
    "published": "publish",
    "failure_action": "on_failure",
    "pids": "processes",
}
"""Other tools' names for fields. They are only suggested."""
_UNAMBIGUOUS_PARENTS = "resources", "stop"
"""The fields whose inner names, such as `memory`, can mean nothing else at the top of a job. `interval` could."""


def read(source: text_files.Source) -> list[Packed]:
    """Read and check the jobs of a job file, with the files that they name.

    Those files are relative to the job file, or to the current directory if `source` is an open file.
    """
    try:
        name, text = text_files.read_text(source, MAX_BYTES)
        folder = Path(source).parent if isinstance(source, str | os.PathLike) else Path()
        return [packed for packed, _ in _jobs(text, folder)]
    except YamlError as error:
        raise Invalid(f"{name}, line {error.line}: {error}") from None
    except TooLarge as error:
        raise Invalid(str(error)) from None


def read_self_contained(content: bytes) -> list[Job]:
    """Read and check a job file that another machine has sent. No file of this machine is read, or even looked for."""
    if len(content) > MAX_BYTES:
        raise TooLarge(f"the job file is over the limit of {MAX_BYTES // 2**20} MiB")
    try:
        return [reader.job for _, reader in _jobs(text_files.decode(content, "the job file"), None)]
    except YamlError as error:
        raise Invalid(f"the job file, line {error.line}: {error}") from None


def schema() -> dict[str, Any]:
    """Return the JSON Schema of one YAML document of a job file, for editors."""
    (job,), definitions = msgspec.json.schema_components([Job], ref_template="#/$defs/{name}")
    for definition in definitions.values():
        definition |= {"patternProperties": {"^x-": {}}, "additionalProperties": False}
    fields = definitions["Job"]["properties"]
    fields["env"] = {"description": fields["env"].pop("description"), "anyOf": [fields["env"], compose.VARIABLE_LIST]}
    fields |= compose.schema_properties()
    entry = {"anyOf": [job, {"type": "object", "minProperties": 1, "propertyNames": {"pattern": "^x-"}}]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "raftctl job file",
        "anyOf": [entry, {"type": "array", "items": entry}],
        "$defs": json.loads(json.dumps(definitions), object_hook=_widen),
    }


def _widen(part: dict[str, Any]) -> dict[str, Any]:
    """Let a `Text` field of the schema accept any scalar. An annotation cannot, as msgspec keeps its own `type`."""
    return part | {"type": ["string", "number", "boolean", "null"]} if part.pop("as_typed", False) else part


def _jobs(text: str, folder: Path | None) -> list[tuple[Packed, "_JobReader"]]:
    documents = yaml.parse("\n".join(text_files.lines(text)))
    nodes = [each for top in documents if not top.is_null for each in (top.children if top.kind == "list" else [top])]
    nodes = [compose.rewrite(node) for node in nodes if not compose.holds_no_job(node)]
    if not nodes:
        raise YamlError(1, "there is no job in it")
    found: dict[str, tuple[Packed, _JobReader]] = {}
    for node in nodes:
        reader = _JobReader(node)
        packed = reader.pack(folder)
        if earlier := found.get(packed.spec.name):
            cause = f"there is a job called {packed.spec.name} on line {earlier[1].line_of('name')} too"
            raise YamlError(reader.line_of("name"), cause)
        found[packed.spec.name] = packed, reader
    graph = {name: list(packed.spec.after) for name, (packed, _) in found.items()}
    if looped := finish(dependencies.find_cycle(graph)):
        raise YamlError(
            found[looped][1].line_of("after"), f"`after` makes a cycle: {looped} would have to come after itself"
        )
    return list(found.values())


class _JobReader:
    """Converts one job's YAML node into a packed job, and remembers each field's line for error messages."""

    def __init__(self, node: YamlNode) -> None:
        self._node, self._lines = node, {"": node.line}

    def pack(self, folder: Path | None) -> Packed:
        """Check and pack the job. Its files are in `folder`, and with None it may have none."""
        fields = self._value(self._node, _JOB, "")
        if folder is None:
            if isinstance(fields.get("pip"), str):  # On its own, a requirement is first looked for as a file.
                fields["pip"] = [fields["pip"]]
            for field in _fields_with_files(Job(**fields)):
                cause = f"`{field}` names a local file, which a job that is sent over HTTP cannot have"
                raise YamlError(self.line_of(field), f"{cause}. Give the values themselves, or use `raftctl apply`")
            folder = Path()
        fields["files"] = [folder / path for path in fields.get("files", ())]
        for field in ("each", "each_row"):
            if isinstance(fields.get(field), str):
                fields[field] = (folder / fields[field]).absolute()
        try:
            with attribute_to_field("pip"):
                fields["pip"] = requirements.relative_to(folder, fields.get("pip", ()))
            self.job = Job(**fields)
            return pack(self.job, folder)
        except (Invalid, TooLarge) as error:
            field = error.field if isinstance(error, BadField | FieldTooLarge) else ""
            raise YamlError(self.line_of(field), str(error)) from None

    def line_of(self, field: str) -> int:
        """Return the line of a dotted field name, or of its nearest parent that the file has."""
        while field not in self._lines:
            field = field.rpartition(".")[0]
        return self._lines[field]

    def _value(self, node: YamlNode, kind: inspect.Type, field: str) -> Any:
        options = _options(kind)
        if node.is_null and any(isinstance(option, inspect.NoneType) for option in options):
            return None
        for option in options:
            match node.kind, option:
                case "mapping", inspect.StructType() | inspect.TypedDictType():
                    return self._record(node, option.fields, field)
                case "mapping", inspect.DictType(value_type=inner):
                    return {key.text: self._part(key, value, inner, field, key.text) for key, value in node.pairs()}
                case "list", inspect.CollectionType(item_type=inner):
                    return [self._part(item, item, inner, field, str(n)) for n, item in enumerate(node.children)]
                case "mapping", inspect.StrType() if _ARGUMENT.search(field) and (text := _placeholder(node)):
                    return text
                case "text", _ if (scalar := _scalar(node.text, option)) is not None:
                    return scalar
        wanted = " or ".join(dict.fromkeys(filter(None, map(_describe, options))))
        got = f"a {node.kind}" if node.kind != "text" else repr(node.text[:80]) if node.text else "nothing"
        if field.startswith("notify") and "/" in node.text:  # A webhook's URL is a secret.
            got = "a URL or a path"
        advice = ". If it is text, put it in quotes" if node.kind == "mapping" and wanted == "text" else ""
        raise YamlError(node.line, f"{f'`{field}`' if field else 'a job'} takes {wanted}, not {got}{advice}")

    def _part(self, label: YamlNode, node: YamlNode, kind: inspect.Type, parent: str, name: str) -> Any:
        field = f"{parent}.{name}".removeprefix(".")
        self._lines[field] = label.line
        return self._value(node, kind, field)

    def _record(self, node: YamlNode, fields: tuple[inspect.Field, ...], parent: str) -> dict[str, Any]:
        known, found = {each.name: each for each in fields}, dict[str, Any]()
        for key, value in node.pairs():
            name = key.text.lower()
            if compose.is_extension(name):
                continue
            if name not in known:
                where, advice = f" in `{parent}`" if parent else "", _advice(name, fields, parent)
                raise YamlError(key.line, f"unknown field {key.text.partition('://')[0][:80]!r}{where}. {advice}")
            if name in found:
                raise YamlError(key.line, f"duplicate key {key.text!r}")
            if not value.is_null:
                found[name] = self._part(key, value, known[name].type, parent, name)
        for name in (each.name for each in fields if each.required and each.name not in found):
            raise YamlError(node.line, f"{f'`{parent}`' if parent else 'a job'} needs `{name}`")
        return found


def _fields_with_files(job: Job) -> Iterator[str]:
    """Yield the fields for which packing a job would use this machine's files."""
    yield from ["files"] * bool(job.files) + ["each_file"] * (job.each_file is not None)
    yield from (field for field in ("each", "each_row") if isinstance(getattr(job, field), str))
    if requirements.includes_file(list(map(str, job.pip if isinstance(job.pip, list) else ()))):
        yield "pip"
    yield from (f"notify.{number}.command" for number, _ in notify.script_paths(job))


def _placeholder(node: YamlNode) -> str | None:
    """Return the `{}` or `{column}` that YAML has read as a mapping because it has no quotes, if the node is one."""
    match node.children:
        case []:
            return "{}"
        case [YamlNode(kind="text", is_plain=True) as key, YamlNode(is_plain=True, text="")]:
            return f"{{{key.text}}}"
    return None


def _advice(name: str, fields: tuple[inspect.Field, ...], parent: str) -> str:
    """Name the field that an unknown one stands for, which may be one level deeper, or else say where to look."""
    own = {each.name: each.name for each in fields}
    synonyms = {word: meant for word, meant in _SYNONYMS.items() if meant in own}
    nested = {
        spelling: f"{outer.name}: {{{inner.name}: ...}}"
        for outer in fields
        for option in _options(outer.type)
        if isinstance(option, inspect.TypedDictType)
        for inner in option.fields
        for spelling in [f"{outer.name}_{inner.name}", *[inner.name] * (outer.name in _UNAMBIGUOUS_PARENTS)]
    }
    for names in (own, synonyms, nested):
        if found := intended(name[:80].replace(".", "_"), names):
            return f"The nearest is `{names[found]}`"
    if parent:
        return f"Its fields are {', '.join(sorted(own))}"
    return "`raftctl job schema` lists the fields, and a key that starts with `x-` is ignored"


def _options(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _options(kind.type)
    return [each for part in kind.types for each in _options(part)] if isinstance(kind, inspect.UnionType) else [kind]


def _scalar(text: str, kind: inspect.Type) -> object:
    match kind:
        case inspect.StrType():
            return text
        case inspect.IntType() if _INTEGER.fullmatch(text):
            return int(text.partition(".")[0].replace("_", ""))
        case inspect.FloatType() if _DECIMAL.fullmatch(text):
            return float(text)
        case inspect.LiteralType(values=allowed) if text.lower() in allowed:
            return text.lower()
    return None


def _describe(kind: inspect.Type) -> str | None:
    match kind:
        case inspect.LiteralType(values=allowed):
            return " or ".join(map(str, allowed))
        case inspect.StructType() | inspect.TypedDictType() | inspect.DictType():
            return "a mapping"
        case inspect.CollectionType():
            return "a list"
    words: dict[type, str] = {inspect.StrType: "text", inspect.IntType: "a whole number", inspect.FloatType: "a number"}
    return words.get(type(kind))
