"""Each fix, the edit that takes it out, and the test that must notice."""

from typing import NamedTuple


class Mutation(NamedTuple):
    test: str
    source: str
    fix: str
    without: str


ENGINE, RULES, LOG, SEAMS = "raft/engine.py", "raft/core.py", "raft/log.py", "raft/pysyncobj_adapter.py"
COMPACTION, MEMBERSHIP, RING = "raft/compaction.py", "replica/consensus/membership.py", "model/cluster/gateways.py"
LEASES, OUTAGES = "model/disks/leases.py", "model/jobs/outages.py"
HISTORY, ITERATIONS = "model/jobs/history.py", "model/jobs/iterations.py"
SUPERVISOR, TASK_GC = "../raftctl/runner/supervisor/main.py", "../raftctl/runner/gc.py"

MUTATIONS = [
    Mutation(
        "test_damage_that_sqlite_cannot_see_is_refused", "raft/storage/sqlite.py", " or row != _row(*row[:3])", ""
    ),
    Mutation(
        "test_acknowledged_saves_that_are_torn_off_are_refused_at_every_start",
        "raft/storage/sqlite.py",
        "saves > self._saves",
        "False",
    ),
    Mutation(
        "test_what_is_loaded_after_a_crash_no_longer_depends_on_a_write_ahead_log_that_may_be_unsynced",
        "raft/storage/sqlite.py",
        "PRAGMA wal_checkpoint",
        "",
    ),
    Mutation(
        "test_writes_that_trickle_in_do_not_put_off_a_cut_off_leaders_stepping_down",
        ENGINE,
        "min(self._core.heartbeat_due, self._quorum_check_due)",
        "self._core.heartbeat_due",
    ),
    Mutation(
        "test_a_manager_in_the_minority_stops_and_the_others_go_on",
        "replica/consensus/consistency.py",
        "elif majority_digest:",
        "elif False:",
    ),
    Mutation("test_the_state_may_fill_its_quota_exactly", "kernel/machine.py", "if command.quota and", "if False and"),
    Mutation(
        "test_a_job_begins_no_slot_while_the_state_is_full_and_says_so",
        "model/jobs/reconciler.py",
        " or is_full(view)",
        "",
    ),
    Mutation(
        "test_a_holder_that_is_cut_off_has_lost_before_the_next_is_granted",
        "client/api/sessions.py",
        "1 - MARGIN",
        "1 + MARGIN",
    ),
    Mutation(
        "test_a_new_command_is_refused_until_every_manager_has_it",
        "replica/consensus/version_gate.py",
        "call.command in self._supported_by_all",
        "True",
    ),
    Mutation(
        "test_a_follower_with_a_slow_disk_applies_what_has_committed_and_acknowledges_only_what_it_has_synced",
        RULES,
        "replace(answer, index=log.synced_index)",
        "answer",
    ),
    Mutation(
        "test_entries_that_are_replaced_during_their_save_are_not_taken_as_synced",
        LOG,
        "min(self._saving_index, index)",
        "self._saving_index",
    ),
    Mutation(
        "test_a_follower_whose_disk_hangs_takes_only_so_many_entries",
        RULES,
        "log.unsaved <= self._settings.unsaved_bytes",
        "True",
    ),
    Mutation(
        "test_the_former_snapshot_is_kept_until_the_slow_log_names_the_new_one",
        COMPACTION,
        "lambda: self._log.snapshot_is_synced",
        "lambda: True",
    ),
    Mutation(
        "test_a_result_is_acknowledged_only_once_a_replay_can_be_checked_against_it",
        ENGINE,
        "self._machine.ran_user_code and index in self._results",
        "False",
    ),
    Mutation(
        "test_a_replica_that_diverged_under_an_edit_reopens_once_that_is_undone",
        ENGINE,
        "self._writer.record(index, digest)",
        "pass",
    ),
    Mutation(
        "test_a_follower_stops_at_an_append_that_contradicts_a_committed_entry",
        RULES,
        "self._require_agreement(leader, message)",
        "pass",
    ),
    Mutation(
        "test_managers_whose_disks_are_all_slow_elect_a_leader_and_tell_of_no_vote_before_it_is_synced",
        RULES,
        "if not log.term_is_synced:",
        "if False:",
    ),
    Mutation(
        "test_a_write_waits_for_a_slow_disk_that_the_quorum_needs_and_reads_do_not",
        RULES,
        "log.synced_index if voter == self.me",
        "log.last_index if voter == self.me",
    ),
    Mutation(
        "test_a_restarted_node_does_not_vote_twice_in_a_term",
        SEAMS,
        "setCurrentTerm(log.term, log.vote)",
        "setCurrentTerm(log.term, None)",
    ),
    Mutation(
        "test_power_lost_at_any_step_of_a_compaction_loses_no_acknowledged_write",
        LOG,
        "if self.term_at(snapshot.index) == snapshot.term:",
        "if False:",
    ),
    Mutation(
        "test_a_compacted_cluster_comes_back_whole",
        COMPACTION,
        "self._machine.adopt(await snapshots.read_own(self._storage, index, self._machine.loader()), index)",
        "self._machine.adopt([], index)",
    ),
    Mutation(
        "test_a_write_in_flight_when_its_leader_is_deposed_is_reported_as_unknown",
        ENGINE,
        "settle(result, OutcomeUnknown(",
        "settle(result, Unavailable(",
    ),
    Mutation(
        "test_a_caller_that_raises_or_gives_up_does_not_make_its_entry_apply_twice",
        ENGINE,
        "settle(waiter, result)",
        "waiter.set_result(result)",
    ),
    Mutation("test_a_repeated_append_truncates_nothing", RULES, " and log.term_at(entry[1]) != entry[2]", ""),
    Mutation(
        "test_an_acknowledgement_never_makes_the_leader_send_entries_again",
        RULES,
        "max(core.next_index[peer], answer.index + 1)",
        "answer.index + 1",
    ),
    Mutation(
        "test_a_follower_commits_and_acknowledges_only_what_a_message_proved",
        RULES,
        "min(message.commit, matched)",
        "message.commit",
    ),
    Mutation(
        "test_a_follower_commits_and_acknowledges_only_what_a_message_proved",
        RULES,
        "message.round, accepted, matched)",
        "message.round, accepted, log.last_index)",
    ),
    Mutation(
        "test_a_follower_with_a_long_divergent_tail_catches_up",
        RULES,
        "if accepted else log.commit",
        "if accepted else log.last_index",
    ),
    Mutation(
        "test_many_rejections_of_one_broadcast_cause_one_rewind", RULES, "answer.round > progress.rewound", "True"
    ),
    Mutation(
        "test_an_acknowledgement_from_an_earlier_term_commits_nothing",
        RULES,
        "if message.term < self.log.term:",
        "if message.term < self.log.term and not isinstance(message, Appended):",
    ),
    Mutation("test_a_write_does_not_wait_for_a_heartbeat", ENGINE, "self._raft.has_updates() or ", ""),
    Mutation(
        "test_a_leader_without_a_quorum_logs_only_a_few_entries",
        ENGINE,
        " and in_flight < self.settings.max_uncommitted",
        "",
    ),
    Mutation(
        "test_a_leader_with_no_quorum_queues_only_so_much",
        "replica/consensus/proposer.py",
        "self._queue.queued_bytes + size > MAX_QUEUED_BYTES",
        "False",
    ),
    Mutation(
        "test_a_follower_that_does_not_answer_is_sent_no_more_than_a_window",
        RULES,
        " and self._progress[peer].in_flight < self._settings.window_bytes",
        "",
    ),
    Mutation("test_a_large_entry_travels_whole_and_alone", SEAMS, "SizeBytes=2**62", "SizeBytes=2**16"),
    Mutation(
        "test_a_vote_that_arrives_twice_counts_once", RULES, "if self._is_quorum(self._votes | {self.me}):", "if True:"
    ),
    Mutation(
        "test_a_vote_from_a_node_that_is_no_voter_does_not_count",
        RULES,
        "if self._is_quorum(self._votes | {self.me}):",
        "if True:",
    ),
    Mutation(
        "test_a_node_that_comes_back_does_not_depose_a_healthy_leader",
        RULES,
        " and (core.told_to_campaign or self._is_quorum(self._pre_votes))",
        "",
    ),
    Mutation("test_a_node_that_has_lost_only_the_leader_cannot_start_an_election", RULES, "not has_leader and ", ""),
    Mutation("test_a_leader_that_hears_no_quorum_steps_down", SEAMS, "=settings.quorum_timeout", "=30"),
    Mutation(
        "test_a_deposed_leader_that_does_not_know_it_confirms_no_read",
        ENGINE,
        "self._raft.confirmed_round()",
        "self._core.round",
    ),
    Mutation("test_answers_given_before_a_read_began_do_not_confirm_it", ENGINE, "_core.round + 1", "_core.round"),
    Mutation(
        "test_a_read_at_a_lagging_follower_waits_for_what_was_acknowledged",
        "replica/consensus/router.py",
        "self._store.reach(index,",
        "self._store.reach(0,",
    ),
    Mutation(
        "test_a_new_leader_serves_only_once_it_has_applied_what_earlier_terms_committed",
        ENGINE,
        " and self._machine.index >= self._core.term_start",
        "",
    ),
    Mutation(
        "test_a_leader_that_shuts_down_says_that_it_no_longer_leads",
        ENGINE,
        "            self._end_leadership()\n            self.role_changed.fire()",
        "",
    ),
    Mutation(
        "test_a_second_change_is_refused_until_the_first_has_committed", ENGINE, "not self.voters_settled", "False"
    ),
    Mutation(
        "test_a_restart_forgets_no_change",
        LOG,
        "        self.synced_index = self.last_index\n",
        "        self.synced_index = self.last_index\n        del self._changes[1:]\n",
    ),
    Mutation("test_a_change_that_is_rolled_back_does_not_come_back_from_a_snapshot", LOG, " if at <= index", ""),
    Mutation(
        "test_applying_an_earlier_change_does_not_undo_a_later_one",
        LOG,
        "return self._changes[-1][1]",
        "return [voters for at, voters in self._changes if at <= self.commit][-1]",
    ),
    Mutation(
        "test_a_learner_counts_toward_no_quorum", RULES, "voters, self.connected - voters", "self.connected, set()"
    ),
    Mutation(
        "test_a_dropped_voter_that_alone_knows_of_it_does_not_block_the_election",
        RULES,
        " or self.me in self.log.former_voters",
        "",
    ),
    Mutation(
        "test_a_dropped_voter_does_not_count_its_own_vote",
        RULES,
        "if self._is_quorum(self._votes | {self.me}):",
        "if True:",
    ),
    Mutation(
        "test_a_dropped_voter_that_leads_does_not_count_its_own_log_and_steps_down_without_a_quorum",
        RULES,
        "index = min(index, self._synced_on_quorum())",
        "pass",
    ),
    Mutation("test_a_learner_never_stands", RULES, "self._is_eligible() and ", ""),
    Mutation(
        "test_a_joiner_votes_only_once_it_has_caught_up",
        MEMBERSHIP,
        "engine.responsive().get(node.voter, 0) >= recent_commit and ",
        "",
    ),
    Mutation(
        "test_a_joiner_that_dies_never_costs_the_quorum",
        MEMBERSHIP,
        " and node.voter in await engine.confirm_members()",
        "",
    ),
    Mutation("test_the_leader_can_be_removed", MEMBERSHIP, "await self.hand_over(None)", "return"),
    Mutation(
        "test_a_dead_node_can_be_removed_and_is_told_when_it_comes_back",
        "replica/consensus/peers.py",
        "self._store.view.get(nodes.removed, nodes.id_of(voter))",
        "False",
    ),
    Mutation(
        "test_a_follower_that_needs_a_snapshot_commits_none_of_its_own_tail",
        RULES,
        "min(message.commit, matched)",
        "min(message.commit, matched) if accepted else message.commit",
    ),
    Mutation(
        "test_a_damaged_snapshot_is_refused_and_the_leader_makes_a_new_one",
        COMPACTION,
        "self._unreadable == log.snapshot.index",
        "False",
    ),
    Mutation("test_a_stale_snapshot_rolls_nothing_back", COMPACTION, "self._log.commit", "0"),
    Mutation(
        "test_a_repeated_chunk_does_not_spoil_a_transfer",
        COMPACTION,
        "(chunk.index > index and chunk.offset == 0)",
        "chunk.offset == 0",
    ),
    Mutation(
        "test_a_leader_keeps_its_snapshot_while_a_slow_follower_fetches_it",
        COMPACTION,
        "_MAX_GROWTH = 3",
        "_MAX_GROWTH = 1",
    ),
    Mutation(
        "test_a_write_whose_leader_dies_before_answering_takes_effect_once",
        "kernel/dedup.py",
        "elif call.sequence in kept:",
        "elif False:",
    ),
    Mutation(
        "test_a_command_that_raises_fails_for_its_caller_and_the_cluster_goes_on",
        "kernel/machine.py",
        "except BaseException as error:",
        "except KeyError as error:",
    ),
    Mutation(
        "test_what_a_signal_handler_raises_in_a_command_stops_the_replica_instead_of_diverging",
        "kernel/machine.py",
        "_require_repeatable(error, command, call, Transaction(state, now, caller))",
        "pass",
    ),
    Mutation(
        "test_a_manager_that_slept_through_a_demotion_and_a_promotion_drops_its_old_log",
        "model/cluster/nodes.py",
        'f"{node_id}.{tenure}" if tenure else node_id',
        "node_id",
    ),
    Mutation(
        "test_a_manager_that_was_demoted_never_votes_under_an_earlier_id",
        "model/cluster/roles.py",
        ", tenure=node.tenure + 1",
        "",
    ),
    Mutation(
        "test_an_assignment_from_before_its_demotion_does_not_promote_a_runner",
        "protocol/requests/cluster.py",
        " and self.tenure >= tenure",
        "",
    ),
    Mutation(
        "test_a_demoted_managers_old_certificate_is_good_for_nothing",
        "replica/api/authorization.py",
        "(node.role, node.voter) == (peer.role, peer.name)",
        "node.role == peer.role",
    ),
    Mutation(
        "test_only_a_runner_itself_may_speak_for_it",
        "replica/api/gateway.py",
        "(link.peer.name, link.peer.role) != (hello.runner, nodes.RUNNER)",
        "link.peer.role != nodes.RUNNER",
    ),
    Mutation("test_a_runner_cannot_speak_raft", "replica/consensus/peers.py", " or peer.role != nodes.MANAGER", ""),
    Mutation(
        "test_a_runner_cannot_report_on_another_nodes_task",
        "model/jobs/reconciler.py",
        "task.node not in (None, node_id)",
        "False",
    ),
    Mutation(
        "test_no_gateway_is_given_more_than_its_share", RING, "len(gateways) < runners", "len(gateways) <= runners"
    ),
    Mutation(
        "test_a_gateway_that_is_leaving_takes_no_runners_and_counts_in_no_share",
        RING,
        " and not node.gives_up_vote",
        "",
    ),
    Mutation(
        "test_a_node_is_not_ready_until_its_address_has_been_reached",
        "replica/dispatcher/probe.py",
        "link.key not in keys",
        "False",
    ),
    Mutation(
        "test_a_gateway_that_fails_takes_none_of_its_runners_down",
        "node/heartbeat.py",
        "self._on_silence(asked_at)",
        "pass",
    ),
    Mutation(
        "test_a_lone_manager_with_a_new_address_calls_on_its_runners",
        "replica/dispatcher/probe.py",
        "if runner.address:",
        "if False:",
    ),
    Mutation(
        "test_a_retry_is_not_placed_before_its_back_off_is_over",
        "model/scheduling/ready_gate.py",
        " and not task.not_before",
        "",
    ),
    Mutation(
        "test_nothing_is_retried_once_the_total_is_met",
        "model/jobs/reconciler.py",
        " or job.ended + job.live >= job.slots",
        "",
    ),
    Mutation(
        "test_a_slot_waits_for_room_on_its_own_node",
        "model/scheduling/ready_gate.py",
        " or task.only_on not in (None, node_id)",
        "",
    ),
    Mutation(
        "test_a_changed_job_starts_only_when_its_last_iteration_has_stopped",
        "model/jobs/reconciler.py",
        "job.is_waiting or job.outgoing",
        "job.is_waiting",
    ),
    Mutation(
        "test_a_scheduled_job_runs_only_when_it_comes_due_and_once_for_each_time",
        "model/jobs/schedules.py",
        "name) != seen",
        "name) is None",
    ),
    Mutation(
        "test_a_value_goes_only_to_the_node_of_a_live_task_that_uses_it",
        "model/jobs/secrets.py",
        " or task.node != node_id",
        "",
    ),
    Mutation(
        "test_outputs_that_nobody_has_fetched_are_never_collected_by_count",
        "model/jobs/records.py",
        " and not job.unfetched",
        "",
    ),
    Mutation(
        "test_a_large_task_is_not_starved_by_a_job_of_small_ones",
        "model/scheduling/scheduler.py",
        "must_yield and",
        "False and",
    ),
    Mutation(
        "test_the_gate_refuses_a_second_holder_and_one_that_jumps_the_line",
        "model/scheduling/ready_gate.py",
        "disk_queue.obstacle(tx, job) or ",
        "",
    ),
    Mutation(
        "test_a_lease_is_released_only_once_its_task_has_ended_and_the_unmount_is_confirmed",
        LEASES,
        "is not LeaseState.RELEASING",
        "is None",
    ),
    Mutation(
        "test_a_repeated_report_of_an_unmount_does_not_free_the_next_lease", LEASES, " or lease.token != token", ""
    ),
    Mutation("test_a_renewal_extends_a_term_and_none_shortens_it", LEASES, "max(deadline.at, ", "max(0, "),
    Mutation(
        "test_removing_a_node_does_not_free_the_shared_disk_that_it_may_still_be_writing",
        "model/disks/provisioning.py",
        'if lease.spec.kind != "shared"',
        "if True",
    ),
    Mutation(
        "test_a_request_id_serves_no_other_write_than_its_own",
        "client/rpc/retry.py",
        "parts[3] != fingerprint",
        "False",
    ),
    Mutation(
        "test_a_row_that_is_moved_ahead_while_its_index_is_walked_is_not_met_again",
        "kernel/transaction.py",
        "place not in added",
        "True",
    ),
    Mutation(
        "test_rows_are_found_again_and_come_back_from_a_dump_of_any_moment",
        "kernel/state.py",
        "key in self.records[table]",
        "False",
    ),
    Mutation(
        "test_a_recovery_forgets_a_move_and_has_neither_copy_deleted",
        "model/cluster/restore.py",
        "migration.forget_all(tx)",
        "pass",
    ),
    Mutation(
        "test_a_volume_is_read_only_by_the_target_of_its_move_and_only_while_nobody_holds_it",
        "model/disks/migration.py",
        "== (reader, ",
        "== (volume.node, ",
    ),
    Mutation(
        "test_a_holder_that_is_lost_has_stopped_before_its_disk_is_taken_over",
        "node/lease_renewer.py",
        "1 - MARGIN",
        "2 + MARGIN",
    ),
    Mutation(
        "test_no_job_of_a_scheduled_run_starts_on_the_success_of_the_last_run",
        "model/jobs/dependencies.py",
        " and not change_record.current(tx)",
        "",
    ),
    Mutation(
        "test_waiting_for_a_job_does_not_report_a_failure_that_a_rerun_is_undoing",
        "client/api/iterations.py",
        "if last.is_over:",
        "if False:",
    ),
    Mutation(
        "test_heavy_commands_that_are_sent_together_are_spread_over_entries",
        "replica/api/leader_handlers.py",
        "submit_in_parts",
        "submit",
    ),
    Mutation(
        "test_a_large_apply_whose_last_job_is_refused_changes_nothing",
        "model/jobs/large_changes.py",
        "yield from _check_storage(view, changed)",
        "pass",
    ),
    Mutation(
        "test_files_whose_references_are_yet_to_be_counted_are_not_collected",
        "kernel/blobs.py",
        "() if _is_on_hold(tx) else due",
        "due",
    ),
    Mutation(
        "test_a_slot_fails_when_its_node_has_died_under_it_three_times",
        "model/jobs/reconciler.py",
        "deaths < losses.MAX_DEATHS",
        "True",
    ),
    Mutation(
        "test_a_loss_that_an_operator_caused_does_not_count",
        "model/jobs/reconciler.py",
        " and losses.died_under(tx, node.id, task.placed_at or 0)",
        "",
    ),
    Mutation(
        "test_a_service_is_replaced_when_its_node_is_down_and_a_batch_task_only_after_lost_after",
        OUTAGES,
        "_deadline(view, node, outage, job) <= view.clock",
        "node.is_gone",
    ),
    Mutation(
        "test_a_service_is_replaced_when_its_node_is_down_and_a_batch_task_only_after_lost_after",
        OUTAGES,
        " or job.rollout:\n        return node.is_gone",
        ":\n        return node.is_gone",
    ),
    Mutation(
        "test_why_names_the_node_and_the_time_left_and_removing_the_node_ends_the_wait",
        OUTAGES,
        "outage is None or node.leaving or",
        "outage is None or",
    ),
    Mutation(
        "test_stopping_a_job_gives_up_its_tasks_on_a_node_that_is_down",
        OUTAGES,
        "node.is_gone and job.state is JobState.STOPPED",
        "False",
    ),
    Mutation(
        "test_the_deadline_of_a_drain_ends_the_wait",
        OUTAGES,
        " or (task.evicted and node.is_gone)",
        "",
    ),
    Mutation(
        "test_a_global_jobs_slot_fails_only_after_lost_after",
        OUTAGES,
        "must_replan = True",
        "pass",
    ),
    Mutation(
        "test_lost_after_also_holds_for_a_node_that_was_stopped",
        "model/cluster/heartbeats.py",
        "losses.record_stop(tx, node_id)",
        "pass",
    ),
    Mutation(
        "test_a_node_that_returns_in_time_reports_what_ended_and_keeps_the_rest",
        "model/cluster/heartbeats.py",
        "losses.record_return(tx, node_id)",
        "pass",
    ),
    Mutation(
        "test_tasks_on_a_silent_node_count_only_against_a_concurrency_that_the_job_states",
        "model/jobs/records.py",
        " + losses.tasks_away(view, spec.name)",
        "",
    ),
    Mutation(
        "test_a_slot_fails_when_its_node_has_rebooted_under_it_three_times",
        "model/jobs/losses.py",
        "placed_at <= death.at and ",
        "False and ",
    ),
    Mutation(
        "test_a_task_keeps_its_disk_through_an_outage",
        LEASES,
        "job and job.rollout is None and",
        "False and",
    ),
    Mutation(
        "test_the_quota_is_rolled_back_with_its_transaction",
        "kernel/transaction.py",
        "tx._state.counter, tx._state.quota = to",
        "tx._state.counter, _ = to",
    ),
    Mutation(
        "test_the_upgrade_waits_for_the_last_manager", "model/cluster/upgrades.py", " and not outdated_managers(tx)", ""
    ),
    Mutation(
        "test_a_copy_of_a_running_voter_is_refused_before_it_acknowledges_anything",
        "replica/consensus/peer_instances.py",
        "await self._require_ended(name, channel, instance)",
        "pass",
    ),
    Mutation(
        "test_of_copies_of_a_voter_that_start_with_the_whole_cluster_exactly_one_ever_votes",
        "replica/consensus/peers.py",
        "instance is not None and not instance.in_place",
        "False",
    ),
    Mutation(
        "test_a_copy_that_lacks_what_the_voter_acknowledged_is_refused_even_if_the_original_is_dead",
        "replica/consensus/peer_instances.py",
        " or position[1] < durable.committed",
        "",
    ),
    Mutation(
        "test_a_node_that_comes_back_after_its_copy_took_over_is_refused",
        "model/cluster/identity.py",
        "holder.instance in instance.earlier",
        "True",
    ),
    Mutation(
        "test_a_gateway_refuses_a_copy_of_a_running_runner_and_leaves_the_firsts_link_alone",
        "replica/dispatcher/sessions.py",
        "if may_be_copy and ",
        "if False and ",
    ),
    Mutation(
        "test_the_main_process_gets_the_signal_first_unless_it_is_a_shell",
        SUPERVISOR,
        'self._scope(leader) == "main"',
        "False",
    ),
    Mutation(
        "test_the_main_process_gets_the_signal_first_unless_it_is_a_shell",
        SUPERVISOR,
        "self._signals.main_is_shell(leader)",
        "False",
    ),
    Mutation(
        "test_the_processes_that_the_main_one_leaves_get_only_the_rest_of_its_grace",
        SUPERVISOR,
        "not roots(), grace_ends)",
        'not roots(), time.monotonic() + self._launch["grace"])',
    ),
    Mutation(
        "test_a_result_passes_the_limit_that_stderr_and_sidecars_are_held_to",
        SUPERVISOR,
        'launch.get("stdout_is_result")',
        "False",
    ),
    Mutation(
        "test_a_task_whose_stdout_finds_no_room_in_time_fails_and_says_so",
        SUPERVISOR,
        "(error := self._stdout.pending_error)",
        "(error := self._stdout.error)",
    ),
    Mutation(
        "test_a_task_that_ends_on_a_full_disk_succeeds_once_its_stdout_is_stored",
        SUPERVISOR,
        "self._await_stdout()",
        "pass",
    ),
    Mutation(
        "test_by_default_only_a_task_that_a_restored_cluster_does_not_know_is_collected_for_its_age",
        TASK_GC,
        "seconds: float | None = None",
        "seconds: float | None = 7 * 86400",
    ),
    Mutation(
        "test_a_failed_task_is_kept_until_both_of_its_streams_have_been_read",
        "../raftctl/runner/state.py",
        " | has_stderr << 1",
        "",
    ),
    Mutation(
        "test_a_short_disk_takes_the_working_files_of_an_unread_failure_unless_they_are_results",
        TASK_GC,
        " and not launch.outputs",
        "",
    ),
    Mutation(
        "test_a_job_with_a_stop_scope_waits_for_a_node_that_can_read_it",
        "model/scheduling/eligibility.py",
        "spec.stop_scope is not None",
        "False",
    ),
    Mutation(
        "test_unfetched_results_are_kept_besides_until_they_are_fetched_or_removed",
        HISTORY,
        "iteration.is_unfetched or _is_last",
        "_is_last",
    ),
    Mutation(
        "test_the_last_failure_is_kept_besides_until_the_retention_period_ends",
        HISTORY,
        " or _is_last_failure(view, iteration)",
        "",
    ),
    Mutation(
        "test_a_very_large_iteration_is_reduced_to_its_counts_and_failures_once_fetched",
        HISTORY,
        "iteration.is_unfetched or iteration.is_being",
        "iteration.is_being",
    ),
    Mutation(
        "test_an_edit_during_a_scheduled_run_reaches_no_stage_until_the_next_run",
        ITERATIONS,
        "if is_later and (edited",
        "if (edited",
    ),
    Mutation(
        "test_unfetched_results_of_an_earlier_iteration_keep_their_job",
        "model/jobs/retention.py",
        " and not iterations.has_unfetched(tx, name)",
        "",
    ),
    Mutation(
        "test_a_fetch_of_an_earlier_result_does_not_cover_a_slots_later_one",
        "model/jobs/fetches.py",
        "ran_in <= self.iteration",
        "self.iteration",
    ),
    Mutation(
        "test_a_job_that_ships_a_link_or_an_empty_folder_waits_for_a_node_that_can_read_it",
        "model/scheduling/eligibility.py",
        "not spec.files[-1].is_regular",
        "False",
    ),
    Mutation(
        "test_the_cluster_refuses_a_spec_that_writes_through_a_link_and_so_does_the_node",
        "model/jobs/spec.py",
        "second.startswith(first)",
        "False",
    ),
    Mutation(
        "test_a_task_that_a_shutdown_stops_gets_one_signal_and_is_rerun_without_using_a_retry",
        "../raftctl/runner/task.py",
        "is_shutdown and report.state is TaskState.STOPPED",
        "False",
    ),
    Mutation(
        "test_a_task_past_its_memory_limit_is_killed_without_a_cgroup",
        "../raftctl/runner/supervisor/memory.py",
        "self._kill_largest(sizes)",
        "pass",
    ),
    Mutation(
        "test_memory_that_a_cgroup_would_not_count_gets_no_task_killed",
        "../raftctl/runner/supervisor/memory.py",
        "if _may_be_in_vfork(pid):",
        "if False:",
    ),
    Mutation(
        "test_memory_that_a_cgroup_would_not_count_gets_no_task_killed",
        "../raftctl/runner/supervisor/memory.py",
        "resident if share is None else share",
        "resident",
    ),
    Mutation(
        "test_a_node_offers_what_its_cgroups_allow_and_follows_a_change",
        "node/heartbeat.py",
        "self.description != registered",
        "False",
    ),
]
