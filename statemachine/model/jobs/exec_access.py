"""Decides who may run a command in a task, and records that they did.

The command has all that the task has, including its secrets. So an operator may enter only a task that the operator
could have started on that node, as `scheduling/confinement.py` defines that. An operator's own job can use any secret.
The command's words never enter the log, because they may hold a secret.
"""

from statemachine.kernel import App, Transaction, costs
from statemachine.kernel.errors import Conflict, Denied
from statemachine.model import events
from statemachine.model.cluster import nodes, upgrades
from statemachine.model.jobs import records as jobs, tasks
from statemachine.model.scheduling import confinement

app = App("raftctl.exec_access")

NOT_CONFINED = (
    "the task runs on a manager and is not confined, so a command in it could take over the cluster.\n"
    "Have an admin run the command."
)


@costs.estimate(100)
@app.command(name="admit", quota=False)
def admit(tx: Transaction, task_id: str, node_id: str, caller: str, has_terminal: bool) -> bool:
    """Record that `caller` runs a command in a task, or raise why not. Only a gateway calls this.

    Return whether the node must check that it started the task confined. The spec cannot show that, because it may have
    been edited in place since, and the node may have been promoted.
    """
    upgrades.require(tx, "running a command in a task")
    task = tasks.resolve(tx, task_id)
    if (task.id, task.node, task.state) != (task_id, node_id, tasks.TaskState.RUNNING) or task.stop:
        raise not_running(task)
    node, spec = nodes.require(tx, node_id), jobs.spec_of(tx, task.job, task.iteration)
    must_be_confined = False
    if confinement.names_operator(tx, caller):
        if spec.is_registry or spec.delivery:
            raise Denied(f"job {task.job} is one of the cluster's own, so only an admin may run a command in it")
        as_operator = confinement.for_placement(tx, spec.written_by(operator=True))
        must_be_confined = as_operator.operator_role is not None and node.role == nodes.MANAGER
        if must_be_confined and not (spec.operator_role and spec.user):
            raise Denied(NOT_CONFINED, code="operator_on_manager")
        confinement.note_placement(tx, node, as_operator)
    message = f"had a command run in task {task.id[:8]} on {node.name}{', with a terminal' * has_terminal}"
    events.record(tx, "job", task.job, message, caller.removeprefix("user:"), code="task_exec")
    return must_be_confined


def not_running(task: tasks.Task) -> Conflict:
    state = "stopping" if task.stop and not task.state.is_final else task.state
    return Conflict(f"task {task.id[:8]} is not running: it is {state}", code="task_not_running")
