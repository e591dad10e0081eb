"""Runs Schemathesis, which makes requests from the OpenAPI document and checks the responses against it."""

import subprocess
import sys
from pathlib import Path

from tests.system.http.client import Api, new_token

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,"
    "response_schema_conformance,ignored_auth"
)
# A stream has no end, so none is asked for. Some reads are given a job and a task that exist.
_CONFIG = """
hooks = "{hooks}"

[parameters]
"query.follow" = false

[[operations]]
include-operation-id = ["get_job", "explain_job", "list_iterations", "export_job", "list_addresses", "wait_for_job",
    "list_tasks_of_job", "list_results", "get_job_logs", "get_job_files"]
parameters = {{ "path.job" = "{job}" }}

[[operations]]
include-operation-id = ["get_task", "get_task_logs", "list_task_files"]
parameters = {{ "path.task" = "{task}" }}
"""


def check_against_document(node, folder, *options):
    """Require that Schemathesis finds no fault. The only node stays cordoned, so that no generated job is run."""
    token = new_token(node)[1]
    with Api.of(node, token) as api:
        job = api.run_job(command="echo out | tee file", outputs=["file"])
        (task,) = api.ok("GET", f"/v1/jobs/{job}/tasks")
        api.ok("POST", f"/v1/nodes/{node.name}/cordon")
        url = f"{api.base_url}/v1/openapi.json"
    (folder / "schemathesis.toml").write_text(
        _CONFIG.format(hooks=Path(__file__).with_name("schema_hooks.py"), job=job, task=task["id"])
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", url, "--header", f"Authorization: Bearer {token}"]
    command += ["--checks", CHECKS, "--generation-database", "none", "--suppress-health-check", "all", "--no-color"]
    command += ["--exclude-operation-id", "uncordon_node", "--no-shrink"]
    done = subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "reports a fault" not in node.log()
