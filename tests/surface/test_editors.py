"""What `help`, a type checker and an editor show of the public names."""

import ast
import contextlib
import functools
import inspect
import json
import pydoc
import subprocess
import sys
import textwrap
import typing
from pathlib import Path

import jedi
import msgspec
import pytest

import statemachine as sm
from statemachine import testing
from tests.surface import blocking
from tests.surface.describing import OPAQUE

ROOT = Path(sm.__file__).parent.parent
EXPORTS = {f"{module.__name__}.{name}": getattr(module, name) for module in (sm, testing) for name in module.__all__}
BLOCKING = sorted({name for name in sm.__all__ if f"Async{name}" in sm.__all__} - {"Leadership", "Lost"})
"""The classes that have an async twin with the same methods."""
_MADE_BY_USERS = sm.App, testing.LocalCluster, testing.AsyncLocalCluster
_PROTOCOL_METHODS = {"__enter__", "__aenter__", "__next__", "__anext__", "__getitem__", "__await__"}


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] in ("statemachine", "transports")


@functools.cache
def namespace(module):
    """The names that a type checker sees in a module."""
    names = dict(vars(sys.modules[module]))
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            for statement in node.body:
                with contextlib.suppress(ImportError):  # Some libraries have names only in their stubs.
                    exec(ast.unparse(statement), names)
    return names


def annotations_of(thing):
    """Yield each annotation of a public function, or of a class's public members, with where it is."""
    if getattr(thing, "__name__", None) in OPAQUE:
        return
    if inspect.isfunction(thing):
        for hint in typing.get_type_hints(thing, namespace(thing.__module__)).values():
            yield thing.__qualname__, hint
    elif isinstance(thing, type) and issubclass(thing, msgspec.Struct):
        fields = msgspec.structs.fields(thing)
        yield from ((f"{thing.__name__}.{each.name}", each.type) for each in fields if not each.name.startswith("_"))
    for kind in filter(is_ours, getattr(thing, "__mro__", ())):
        for name, member in vars(kind).items():
            if not name.startswith("_") or name in _PROTOCOL_METHODS or (name == "__init__" and kind in _MADE_BY_USERS):
                member = getattr(member, "fget", None) or getattr(member, "__func__", member)
                if inspect.isfunction(member):
                    yield from annotations_of(member)


def classes_in(hint):
    if isinstance(origin := typing.get_origin(hint) or hint, type):
        yield origin
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(part)


def test_every_type_in_a_public_signature_is_exported():
    used = {
        kind: where for thing in EXPORTS.values() for where, hint in annotations_of(thing) for kind in classes_in(hint)
    }
    for client in (sm.connect("unused"), sm.connect_async("unused")):
        parts = {name: getattr(client, name) for name in dir(client) if not name.startswith("_")}
        used |= {type(part): name for name, part in parts.items()}

    missing = {kind: where for kind, where in used.items() if is_ours(kind) and kind not in EXPORTS.values()}
    assert sorted(f"{kind.__module__}.{kind.__name__} in {where}" for kind, where in missing.items()) == []


def test_the_blocking_methods_are_those_of_the_async_classes():
    """If this fails, run `python -m tests.surface.blocking`."""
    stale = [
        path.name
        for path, text in blocking.sources()
        if ast.dump(ast.parse(text)) != ast.dump(ast.parse(path.read_text(encoding="utf-8")))
    ]

    assert stale == []


@pytest.mark.parametrize("name", BLOCKING)
def test_help_shows_a_blocking_class_with_the_parameters_of_its_async_twin_and_nothing_async(name):
    kind, twin = getattr(sm, name), getattr(sm, f"Async{name}")

    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, inspect.isfunction(each.default) or each.default) for each in listed]

    for member, method in inspect.getmembers(kind, inspect.isfunction):
        if not member.startswith("_"):
            returns = str(inspect.signature(method).return_annotation)
            assert not any(word in returns for word in ("Async", "Coroutine", "Awaitable", "Opening")), member
            assert parameters(method) == parameters(getattr(twin, member)), member
            assert inspect.getdoc(method), member
            assert not inspect.isgeneratorfunction(inspect.unwrap(method)) or inspect.isgeneratorfunction(method), (
                member
            )
    assert "|  async " not in pydoc.plain(pydoc.render_doc(kind))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("callee", "method", "returns"),
    [
        ("sm.connect().kv.put", "AsyncKv.put", "int"),
        ("sm.connect().jobs.wait", "AsyncJobs.wait", "JobInfo"),
        ("sm.connect().events", "AsyncCluster.events", "Generator[Event, None, None]"),
        ("sm.Replica.open", "AsyncReplica.open", '"Replica"'),
        ("sm.Replica.open('a').nodes.invite", "AsyncNodes.invite", "Invite"),
    ],
)
def test_jedi_shows_the_signature_and_the_docstring(callee, method, returns, tmp_path, monkeypatch):
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    source = functools.reduce(getattr, method.split("."), sm)
    script = jedi.Script(
        f"import statemachine as sm\n{callee}(", project=jedi.Project(ROOT), environment=jedi.InterpreterEnvironment()
    )

    (signature,) = script.get_signatures()

    assert [each.name for each in signature.params] == [n for n in inspect.signature(source).parameters if n != "self"]
    assert signature.to_string().endswith(f" -> {returns}")
    assert signature.docstring(raw=True) == inspect.getdoc(source)


PROGRAM = """
    from collections.abc import Generator
    from typing import assert_type

    import statemachine as sm

    app = sm.App("app")

    @app.command
    def add(tx: sm.Transaction, amount: int) -> int:
        return amount

    with sm.Replica.open("data", app) as node:
        assert_type(node, sm.Replica)
        assert_type(node.jobs, sm.Jobs)
        assert_type(node.jobs.wait("a"), sm.JobInfo)
        assert_type(node.kv.get("a"), sm.Entry | None)
        assert_type(node.events(), Generator[sm.Event, None, None])
        assert_type(node.call(add, 1), int)
        with node.session() as session:
            assert_type(session, sm.Session)
        node.call(add, "one")  # wrong
        node.jobs.wait("a", timeout="soon")  # wrong
        sm.Replica.open("data", lisen="a")  # wrong
"""


@pytest.mark.thorough
def test_pyright_knows_the_types_and_finds_the_wrong_calls(tmp_path):
    (tmp_path / "program.py").write_text(program := textwrap.dedent(PROGRAM))
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"typeCheckingMode": "strict", "extraPaths": [str(ROOT)]}))
    command = [sys.executable, "-m", "basedpyright", "--outputjson", "--pythonpath", sys.executable]

    report = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120).stdout)

    flagged = {each["range"]["start"]["line"] for each in report["generalDiagnostics"]}
    assert flagged == {n for n, line in enumerate(program.splitlines()) if line.endswith("# wrong")}, report
