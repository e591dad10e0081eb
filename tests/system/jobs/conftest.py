"""Job files for the shared cluster."""

import json
import secrets

import pytest


@pytest.fixture
def name():
    """For a job or a secret. No other test has it."""
    return f"job-{secrets.token_hex(4)}"


@pytest.fixture
def client(node):
    with node.connect() as connected:
        yield connected


@pytest.fixture
def job_file(tmp_path):
    """Writes these jobs, each a dict, into the test's one job file."""

    def write(*jobs):
        (tmp_path / "jobs.json").write_text(json.dumps(jobs, indent=2))
        return tmp_path / "jobs.json"

    return write
