import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mutations.table import MUTATIONS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.test)
def test_without_its_fix_the_test_fails(mutation, tmp_path):
    for part in ("raftctl", "statemachine", "transports", "tests"):
        shutil.copytree(ROOT / part, tmp_path / part)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    source = tmp_path / "statemachine" / mutation.source
    assert mutation.fix in source.read_text()
    source.write_text(source.read_text().replace(mutation.fix, mutation.without))
    (file,) = [path for path in tmp_path.glob("tests/**/test_*.py") if f"def {mutation.test}(" in path.read_text()]

    env = os.environ | {"PYTHONPATH": str(tmp_path)}  # The daemons that a test starts must run the edited copy too.
    run = subprocess.run([sys.executable, "-m", "pytest", "-x", f"{file}::{mutation.test}"], cwd=tmp_path, env=env)

    assert run.returncode == pytest.ExitCode.TESTS_FAILED
