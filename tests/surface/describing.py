"""The public surface, a line for each thing that a program may rely on.

`python -m tests.surface.describing` writes the lists anew. A line may be added, or gain an optional parameter or a
field. Whatever else changes in them breaks someone's program.
"""

import ast
import inspect
import textwrap
from pathlib import Path

import click
import msgspec

import statemachine as sm
from raftctl.cli.root import root
from statemachine import testing
from statemachine.client.api.sessions import AsyncLost, Lost

HERE = Path(__file__).parent
PARTS = ["kv", "jobs", "nodes", "disks", "registry", "images", "secrets", "users", "config"]
OPAQUE = "Command", "Query"
"""The classes that programs name in annotations and pass around, but whose members are not public."""
_MADE_BY_USERS = sm.App, sm.OutcomeUnknown, testing.LocalCluster, testing.AsyncLocalCluster


def python():
    for prefix, module in (("sm", sm), ("testing", testing)):
        for name in module.__all__:
            yield from _describe(f"{prefix}.{name}", getattr(module, name))
    with sm.connect("unused") as cluster:
        for name, client in (("Cluster", cluster), ("AsyncCluster", sm.connect_async("unused"))):
            for part in PARTS:
                yield from members(f"sm.{name}.{part}", type(getattr(client, part)))
    yield from members("sm.Session.lost", Lost)
    yield from members("sm.AsyncSession.lost", AsyncLost)


def command_line():
    common = {parameter.name for parameter in root.params}
    yield from (f"raftctl {_parameter(parameter)}" for parameter in root.params)
    for path, command in commands():
        yield f"raftctl {path}"
        yield from (f"raftctl {path} {_parameter(each)}" for each in command.params if each.name not in common)


def commands(group=root, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        if isinstance(command := group.get_command(context, name), click.Group):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def members(name, kind):
    """Its own and those that it inherits from a class that has no lines of its own."""
    described = [base for base in kind.__mro__[1:] if _is_described(base)]
    ours = [base for base in kind.__mro__ if base.__module__.startswith("statemachine")]
    for member in sorted(_public(ours) - _public(base for each in described for base in each.__mro__)):
        found = getattr(kind, member, None)
        yield f"{name}.{member}{_signature(found) if inspect.isfunction(found) else ''}"


def _is_described(base):
    """Whether a subclass's lines leave out what it inherits from `base`. A base that is only for annotations is not."""
    return getattr(sm, base.__name__, None) is base and not base.__name__.startswith("Base")


def _describe(name, thing):
    if not isinstance(thing, type):
        yield f"{name}{_signature(thing)}"
        return
    if thing.__name__ in OPAQUE:
        yield name
        return
    if issubclass(thing, msgspec.Struct):
        yield name
        yield from _fields(name, msgspec.inspect.type_info(thing), with_defaults=thing is sm.Job)
        return
    bases = [base for base in thing.__mro__[1:] if _is_described(base) or base is TimeoutError]
    made = _signature(thing.__init__) if thing in _MADE_BY_USERS else ""
    yield " < ".join([name + made, *(base.__name__ for base in bases)])
    yield from members(name, thing)


def _public(classes):
    names = set()
    for kind in classes:
        names |= {*vars(kind), *inspect.get_annotations(kind)}
        if inspect.isfunction(constructor := vars(kind).get("__init__")):
            names |= _set_by(constructor)
    return {name for name in names if not name.startswith("_")}


def _set_by(method):
    if method.__code__.co_filename.startswith("<") or not method.__module__.startswith("statemachine"):
        return set()
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method))))
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in stores if ast.unparse(node.value) == "self"}


def _signature(function):
    def bare(parameter):
        default = parameter.default
        is_plain = default is parameter.empty or isinstance(default, str | int | float | tuple | None)
        return parameter.replace(annotation=parameter.empty, default=default if is_plain else ...)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(each) for each in parameters if each.name != "self"])).replace("Ellipsis", "...")


def _fields(name, info, with_defaults):
    for part in _parts(info):
        for field in getattr(part, "fields", ()):
            has_default = with_defaults and field.default is not msgspec.NODEFAULT
            yield f"{name}.{field.name}: {_kind(field.type)}" + f" = {field.default!r}" * has_default
            yield from _fields(f"{name}.{field.name}", field.type, with_defaults)


def _parts(info):
    """It, and what it is a union or a collection of."""
    yield info
    within = (getattr(info, attribute, None) for attribute in ("type", "item_type", "value_type"))
    for part in (*getattr(info, "types", ()), *filter(None, within)):
        yield from _parts(part)


def _kind(info):
    kinds = msgspec.inspect
    match info:
        case kinds.Metadata():
            return _kind(info.type)
        case kinds.UnionType():
            return " | ".join(map(_kind, info.types))
        case kinds.LiteralType():
            return " | ".join(map(repr, sorted(info.values)))
        case kinds.EnumType():
            return " | ".join(repr(value) for value in sorted(member.value for member in info.cls))
        case kinds.CollectionType():
            return f"[{_kind(info.item_type)}]"
        case kinds.DictType():
            return f"{{{_kind(info.key_type)}: {_kind(info.value_type)}}}"
        case kinds.StructType() | kinds.TypedDictType():
            return "{…}"
    return type(info).__name__.removesuffix("Type").lower()


def _parameter(parameter):
    if isinstance(parameter, click.Argument):
        name = parameter.name.upper() + "…" * (parameter.nargs < 0)
        return name if parameter.required else f"[{name}]"
    choices = "|".join(getattr(parameter.type, "choices", ()))
    value = "" if parameter.is_flag else f" {choices or 'VALUE'}{'…' * parameter.multiple}"
    default = f" = {parameter.default}" * (type(parameter.default) in (str, int, float) and parameter.default != "")
    return f"{'|'.join(parameter.opts)}{value}{default}{' (required)' * parameter.required}"


LISTS = {"python.txt": python, "command-line.txt": command_line}

if __name__ == "__main__":
    for file, lines in LISTS.items():
        (HERE / file).write_text("".join(f"{line}\n" for line in lines()), encoding="utf-8")
