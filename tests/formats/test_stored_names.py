"""A name that is stored or sent never changes because Python code was renamed or moved."""

import ast
from pathlib import Path

import statemachine as sm
from statemachine import testing
from tests.formats import stored_names

SOURCES = sorted(Path(sm.__file__).parent.rglob("*.py"))


def test_the_stored_names_are_as_listed():
    """A line may be added, or gain a name at its end. If one has changed otherwise, give the old name explicitly."""
    assert stored_names.lines() == stored_names.LIST.read_text().splitlines()


def test_every_built_in_command_and_query_is_named_explicitly():
    nodes = (node for path in SOURCES if "testing" not in path.parts[-4:] for node in ast.parse(path.read_text()).body)
    decorators = [ast.unparse(each) for node in nodes for each in getattr(node, "decorator_list", ())]
    declarations = [each for each in decorators if each.partition("(")[0].endswith((".command", "query"))]

    assert len(declarations) > 100
    assert [each for each in declarations if "name=" not in each] == []


def test_public_classes_report_the_package_that_exports_them():
    for package in (sm, testing):
        exports = [getattr(package, name) for name in package.__all__]

        assert {each.__module__ for each in exports if isinstance(each, type)} == {package.__name__}
