"""Writes the blocking client's methods from the async client's, which are the one source of signatures and docstrings.

Editors read source code, so each blocking method has to be spelled out. `python -m tests.surface.blocking` rewrites
the end of each blocking class, from `MARK` on. That part gets each public coroutine and async generator of the async
class, except those that the blocking class defines above the mark or inherits.
"""

import ast
import inspect
import subprocess
import sys
import textwrap
from pathlib import Path

import statemachine

PACKAGE = Path(statemachine.__file__).parent
MARK = "    # `python -m tests.surface.blocking` writes the rest of this class from `{}`."


def sources():
    """Yield the path of each module that has a blocking class, with the text that it should have."""
    for path in sorted(PACKAGE.rglob("*.py")):
        if MARK.partition("{")[0] in (text := path.read_text(encoding="utf-8")):
            yield path, _rewritten(text)


def _rewritten(text):
    lines = text.splitlines()
    for node in reversed([each for each in ast.parse(text).body if isinstance(each, ast.ClassDef)]):
        twin = f"Async{node.name}"
        if MARK.format(twin) in lines:
            start = lines.index(MARK.format(twin)) + 1
            own = {each.name for each in node.body if isinstance(each, ast.FunctionDef) and each.lineno < start}
            own |= {name for base in node.bases for name in dir(getattr(statemachine, ast.unparse(base), None))}
            lines[start : node.end_lineno] = _methods(getattr(statemachine, twin), own)
    return "\n".join(lines) + "\n"


def _methods(twin, own):
    for name, member in vars(twin).items():
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function) and not name.startswith("_") and name not in own:
            yield ""
            yield from _method(textwrap.dedent(inspect.getsource(function))).splitlines()


def _method(source):
    (node,) = ast.parse(source).body
    given = [each.arg for each in node.args.posonlyargs + node.args.args if each.arg != "self"]
    given += [f"*{node.args.vararg.arg}"] if node.args.vararg else []
    given += [f"{each.arg}={each.arg}" for each in node.args.kwonlyargs]
    call, returns, decorator = f"{node.name}({', '.join(given)})", ast.unparse(node.returns), ""
    if returns == "Opening":
        decorator, returns, body = "@staticmethod\n", '"Replica"', f"_open(AsyncReplica.{call})"
    elif returns.startswith("AsyncGenerator["):
        returns, body = f"{returns.removeprefix('Async')[:-1]}, None]", f"iterate(self._runner, self._inner.{call})"
    elif isinstance(node, ast.AsyncFunctionDef) and not node.decorator_list and "Async" not in returns:
        body = f"self._runner.run(lambda: self._inner.{call})"
    else:
        raise ValueError(f"the blocking form of {node.name} must be written by hand, above the mark")
    docstring = f"    {ast.get_source_segment(source, node.body[0])}\n" if ast.get_docstring(node) else ""
    header = f"{decorator}def {node.name}({ast.unparse(node.args)}) -> {returns}:\n"
    return textwrap.indent(f"{header}{docstring}    return {body}", "    ")


def formatted(path, text):
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(path)]
    return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout


if __name__ == "__main__":
    for path, text in list(sources()):
        path.write_text(formatted(path, text), encoding="utf-8")
