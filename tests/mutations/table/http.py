"""The mutations of the HTTP API."""

from tests.mutations.mutation import Mutation

MUTATIONS = [
    Mutation(
        "test_requests_with_a_key_take_effect_once_through_races_and_a_leader_kill",
        "../raftctl/api/http/idempotency.py",
        "if command.name in _ALWAYS_SENT:",
        "if True:",
    ),
    Mutation(
        "test_a_field_that_names_a_local_file_is_refused",
        "client/jobspec/file.py",
        "for field in _fields_with_files(Job(**fields)):",
        "for field in ():",
    ),
]
