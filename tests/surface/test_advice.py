"""Every command that a message or the manual tells users to run exists."""

import re
from pathlib import Path

from tests.surface.describing import commands

ROOT = Path(__file__).parents[2]


def test_each_command_that_is_named_in_backticks_exists():
    known = [path.split() for path, _ in commands()]
    files = [*ROOT.glob("docs/*.md"), *ROOT.glob("raftctl/**/*.py"), *ROOT.glob("statemachine/**/*.py")]

    unknown = [
        (file.name, named)
        for file in files
        for named in re.findall(r"`raftctl ([a-z][a-z-]*(?: [a-z][a-z-]*)?)", file.read_text())
        if not any(all(word == own for word, own in zip(named.split(), path, strict=False)) for path in known)
    ]

    assert unknown == []
