"""The page on errors lists every specific code that the source raises."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def raised():
    """Each code that is given to an error's constructor."""
    for package in ("raftctl", "statemachine", "transports"):
        for path in (ROOT / package).rglob("*.py"):
            for call in ast.walk(ast.parse(path.read_text())):
                is_event = isinstance(call, ast.Call) and ast.unparse(call.func) in ("events.record", "record")
                for keyword in call.keywords if isinstance(call, ast.Call) and not is_event else ():
                    if keyword.arg == "code" and isinstance(keyword.value, ast.Constant) and keyword.value.value:
                        yield keyword.value.value


def test_the_page_on_errors_lists_exactly_the_codes_that_are_raised():
    section = (ROOT / "docs/errors.md").read_text().partition("## Specific codes")[2]
    listed = {code for row in section.splitlines() for code in re.findall(r"`(\w+)`", row.partition(" | ")[0])}

    assert listed == set(raised())
