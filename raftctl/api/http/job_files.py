"""Reads a job file that has come in a request."""

from statemachine import Job
from statemachine.client.jobspec import file as job_file
from statemachine.runtime.concurrency import off_loop


async def parse(content: bytes) -> list[Job]:
    """Return the checked jobs of a job file in YAML or JSON. A job that names a file on this machine is refused."""
    return await off_loop(job_file.read_self_contained, content)
