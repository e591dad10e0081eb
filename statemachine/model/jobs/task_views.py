"""What became of one task, and where its output is."""

import msgspec

from statemachine.kernel.app import App
from statemachine.kernel.errors import NotFound
from statemachine.kernel.views import View
from statemachine.model.cluster import nodes
from statemachine.model.jobs import records as jobs, tasks, views as job_views
from statemachine.model.jobs.tasks import Task
from statemachine.model.texts import quoted

app = App("raftctl.stories")


class Story(msgspec.Struct, frozen=True):
    task: job_views.TaskInfo
    command: list[str]
    steps: list[tuple[float, str]]


class TaskLocation(msgspec.Struct, frozen=True):
    task: str
    is_live: bool
    node: str | None
    node_name: str
    node_state: str | None
    """None if the node has been removed."""


@app.query(name="story", role="reader")
def story(view: View, reference: str) -> Story:
    task = tasks.resolve(view, reference)
    info, spec = job_views.describe(view, task), jobs.spec_of(view, task.job, task.iteration)
    attempts = {each.attempt: each for _, each in view.find(tasks.by_slot, task.job, task.iteration, task.slot)}
    made = f"made for slot {task.slot} of job {task.job}"
    if before := attempts.get(task.attempt - 1):
        made += f", after task {before.id[:8]} ({_ending(before)})"
    steps = [
        (task.created_at, made),
        (task.placed_at, f"placed on {info.node}"),
        (task.started_at, f"started, as process {task.pid}" if task.pid else None),
        (task.stop_asked_at, "told to stop"),
        (task.ended_at, _ending(task)),
        *((task.ended_at, note) for note in task.notes),
    ]
    if after := attempts.get(task.attempt + 1):
        steps.append((after.created_at, f"replaced by task {after.id[:8]}"))
    command = spec.arguments(spec.item(view, task.slot))
    return Story(info, command, [(time, words) for time, words in steps if time is not None and words])


@app.query(name="whereabouts", role="reader")
def task_location(view: View, reference: str, sidecar: str | None) -> TaskLocation:
    task = tasks.resolve(view, reference)
    if sidecar and all(each.name != sidecar for each in jobs.spec_of(view, task.job, task.iteration).sidecars):
        raise NotFound(f"job {task.job} has no sidecar called {quoted(sidecar)}")
    node = view.get(nodes.nodes, task.node or "")
    state = node.state if node and not node.leaving else None
    return TaskLocation(task.id, not task.state.is_final, task.node, nodes.name_of(view, task.node or ""), state)


def _ending(task: Task) -> str:
    return f"{task.state}: {task.reason}" if task.reason and task.reason != task.state else task.state.value
