"""A session of `task exec` outlasts a manager, and not its client."""

from tests.system.harness import eventually
from tests.system.operations.test_exec import is_gone, start


def test_a_session_survives_the_death_of_the_leader_and_a_killed_client_leaves_no_command(cluster):
    cluster.form(3)
    survivor = cluster.followers()[0]
    with (admin := survivor.as_user("admin")).connect() as remote:
        task = start(remote, survivor)
        with admin.spawn("task", "exec", task.id, "--", "sh", "-c", "echo $$; sleep 600") as doomed:
            abandoned = doomed.stdout.readline()
            doomed.kill()
        with remote.jobs.exec(task.id, ["cat"]) as process:
            process.write(b"before ")
            cluster.leader().kill()
            process.write(b"after")
            process.close_stdin()

            assert b"".join(data for _, data in process.output()) == b"before after"
    eventually(lambda: is_gone(abandoned))
