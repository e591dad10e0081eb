"""The mutations of shipped files, inputs and `cluster.map`."""

from tests.mutations.mutation import Mutation

MUTATIONS = [
    Mutation(
        "test_a_job_is_accepted_only_once_a_majority_has_synced_its_files",
        "replica/files/replicator.py",
        "await self._own.storage.sync()",
        "pass",
    ),
    Mutation(
        "test_a_full_store_refuses_the_job_and_frees_what_was_uploaded",
        "model/files/sets.py",
        "2 * len(staying.intersection(known.holders)) > len(staying)",
        "bool(known.holders)",
    ),
    Mutation(
        "test_the_last_copy_is_not_given_up_with_its_manager",
        "model/files/views.py",
        "others.isdisjoint(known.holders)",
        "False",
    ),
    Mutation(
        "test_a_runner_reads_only_the_files_of_jobs_that_are_placed_on_it",
        "replica/files/handlers.py",
        "if address != root:",
        "if False:",
    ),
    Mutation(
        "test_a_set_that_lies_about_a_hash_is_refused",
        "replica/files/replicator.py",
        "manifest.check_parts(block.data, block.digest, wanted.parts)",
        "pass",
    ),
    Mutation("test_a_retried_task_repeats_no_result", "client/mapping/execution.py", "passed > skip or", "True or"),
    Mutation("test_inputs_that_would_mix_two_runs_fail_the_job", "model/inputs/gate.py", "if self._mix:", "if False:"),
    Mutation(
        "test_a_report_never_mixes_two_versions_of_a_recomputed_result",
        "model/inputs/versions.py",
        " and task.fingerprint == earlier.fingerprint",
        "",
    ),
    Mutation(
        "test_a_task_that_was_released_before_the_change_is_not_given_the_new_files",
        "model/inputs/queries.py",
        " and result.version <= task.inputs_version",
        "",
    ),
    Mutation(
        "test_a_node_that_is_briefly_away_is_waited_for",
        "model/inputs/results.py",
        "node is None or outages.has_given_up(view, node, job)",
        "True",
    ),
    Mutation(
        "test_a_node_reads_only_what_a_task_that_is_placed_on_it_names",
        "model/inputs/queries.py",
        "result is None or task.node != node_id or",
        "result is None or",
    ),
]
