"""The docs and the table of mutations name only what exists."""

import re
from pathlib import Path

import pytest

from tests.mutations.table import MUTATIONS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TESTS = {name for path in ROOT.glob("tests/**/test_*.py") for name in re.findall(r"def (test_\w+)", path.read_text())}


def test_each_guarantee_names_tests_that_exist():
    rows = [line for line in (ROOT / "docs/guarantees.md").read_text().splitlines() if line.endswith("` |")]
    named = {f"test_{name}" for row in rows for name in re.findall(r"`(\w+)`", row.split(" | ")[-1])}

    assert len(named) > 20
    assert named - TESTS == set()


def test_each_mutation_still_finds_its_fix_and_its_test():
    stale = [m for m in MUTATIONS if m.test not in TESTS or m.fix not in (ROOT / "statemachine" / m.source).read_text()]

    assert stale == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https://)([^)#]+)[^)]*\)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []
