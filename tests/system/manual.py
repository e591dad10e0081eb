"""The blocks of the manual's pages, and a shell to run them in."""

import re
import subprocess
from pathlib import Path

from tests.system.harness import TIMEOUT

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """For each of its sessions, what is typed."""
    return [re.findall(r"^[$#] (.*)", block, re.MULTILINE) for block in blocks(page, "console")]


class Reader:
    """Types a page's commands in order. Leaving it requires that none is left."""

    def __init__(self, page, folder):
        self._left = [line for session in commands(ROOT / page) for line in session]
        self._folder = folder

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        assert kind or self._left == []

    def type(self, node, count=1, placeholders=()):
        """The next commands, on that node. Returns what the last has printed."""
        for _ in range(count):
            line = self._left.pop(0)
            for placeholder, value in dict(placeholders).items():
                line = line.replace(placeholder, str(value))
            env = node.env | {"RAFTCTL_DATA_DIR": str(node.data_dir), "no_proxy": "*"}
            shell = *node.prefix, "bash", "-c", line
            options = {"cwd": self._folder, "env": env, "stdin": subprocess.DEVNULL, "timeout": TIMEOUT}
            done = subprocess.run(shell, capture_output=True, text=True, **options)
            assert done.returncode == 0, f"{line}\n{done.stderr}"
        return done.stdout

    def skip(self, *beginnings):
        for beginning in beginnings:
            assert self._left.pop(0).startswith(beginning)
