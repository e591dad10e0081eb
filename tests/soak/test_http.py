"""A long run of Schemathesis against the HTTP API."""

import pytest

from tests.system.http.schema import check_against_document


@pytest.mark.timeout(1800)
def test_many_generated_requests_cause_no_server_error_and_match_the_document(cluster, tmp_path):
    node = cluster.add("--http", "http://127.0.0.1:0")

    check_against_document(node, tmp_path, "--seed", "2", "--phases", "coverage,fuzzing", "--max-examples", "40")
