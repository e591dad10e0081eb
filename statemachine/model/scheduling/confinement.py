"""Keeps operators' tasks away from the managers' files, which would make an operator an admin.

A task that runs as a manager's Unix user can read the CA's key, and can use the manager's socket. So each stored spec
records whether an operator wrote it or started it, and a manager takes a task of such a spec only if the task is
isolated: it runs in a container, or as an unprivileged user under a daemon that runs as root. The setting
`operators-on-managers` turns this rule off.

The rule has two parts. `for_placement` clears the spec's mark if the cluster's state makes it harmless, and
`eligibility.mismatch` applies the mark to one node. Code that forgets the first part therefore places too few tasks,
and never too many. The node checks what only it can know of the user (`raftctl/runner/confinement.py`).
"""

from msgspec.structs import replace

from statemachine.kernel import App, Record, Transaction, View
from statemachine.kernel.errors import Conflict, Invalid
from statemachine.model.cluster import nodes, record as cluster, upgrades, users
from statemachine.model.cluster.nodes import Node
from statemachine.model.disks import records as disks
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.jobs.spec import JobSpec

app = App("raftctl.confinement")

CHOICES = (
    "Add a runner, have an admin submit the job, or have one run `raftctl config set operators-on-managers true`. "
    "A manager whose daemon is root also takes a job with an `image` or with `user: nobody`"
)


class Marker(Record):
    """A row whose presence is all that matters."""


setting = app.table("operators_on_managers", Marker)
approved_disks = app.table("approved_disks", Marker)
"""The shared disks that an admin created, keyed by name. An operator could give a shared disk any path on a manager."""
exposed_runners = app.table("exposed_runners", Marker)
"""The runners on which an operator's task may have had access to the node's key, keyed by node ID."""


def is_off(view: View) -> bool:
    """Return whether the setting `operators-on-managers` is true."""
    return view.get(setting, "") is not None


def turn_off(tx: Transaction, is_wanted: float) -> None:
    if not isinstance(is_wanted, bool):
        raise Invalid("operators-on-managers is true or false")
    if is_wanted:
        tx.put(setting, "", Marker())
    else:
        tx.delete(setting, "")
    replan(tx)


def replan(tx: Transaction) -> None:
    """Have the planner look at every waiting job again, because other nodes may now take operators' tasks."""
    if upgrades.is_done(tx):
        totals = cluster.get(tx)
        cluster.put(tx, replace(totals, node_changes=totals.node_changes + 1))


def is_operator(tx: Transaction) -> bool:
    """Return whether the command was called by a remote user who is not an admin."""
    return names_operator(tx, tx.caller)


def names_operator(view: View, caller: str | None) -> bool:
    """Return whether a value of `tx.caller` stands for a remote user who is not an admin."""
    if caller is None or not caller.startswith("user:"):
        return False
    user = view.get(users.users, caller.removeprefix("user:"))
    return user is None or user.role is not users.Role.ADMIN


def for_placement(view: View, spec: JobSpec) -> JobSpec:
    """Return the spec without its mark if its tasks may go on any manager, and otherwise unchanged."""
    if spec.operator_role and (is_off(view) or _is_contained(view, spec)):
        return replace(spec, operator_role=None)
    return spec


def spec_to_place(view: View, job: jobs.JobRecord) -> JobSpec:
    return for_placement(view, jobs.current_spec(view, job))


def _is_contained(view: View, spec: JobSpec) -> bool:
    """Return whether a job runs in a container that mounts no host path of an operator's choosing."""
    used = (view.get(disks.disks, name) for name in spec.disk_names)
    shared = (disk.name for disk in used if disk and disk.spec.kind == "shared")
    return spec.container is not None and all(view.get(approved_disks, name) for name in shared)


def note_placement(tx: Transaction, node: Node, spec: JobSpec) -> None:
    """Remember that a runner is given an operator's task outside a container. `spec` is from `for_placement`."""
    if spec.operator_role and node.role == nodes.RUNNER and tx.get(exposed_runners, node.id) is None:
        tx.put(exposed_runners, node.id, Marker())


def check_promotion(view: View, node: Node) -> None:
    """Raise `Conflict` if an operator could have taken this runner's key, or left a program running on it."""
    if view.get(exposed_runners, node.id) and not is_off(view):
        raise Conflict(
            f"{node.name} has run operators' tasks, so promoting it could give those operators the cluster.\n"
            "Join a clean machine as a manager, or use --force if you trust them.",
            code="node_ran_operators_tasks",
        )


@app.query(name="is_confined", role="runner")
def is_confined(view: View, task_id: str) -> bool:
    """Return whether this is an operator's task on a manager, which must run as a user with no privileges."""
    task = tasks.resolve(view, task_id)
    spec = for_placement(view, jobs.spec_of(view, task.job, task.iteration))
    return spec.operator_role is not None and nodes.require(view, task.node or "").role == nodes.MANAGER
