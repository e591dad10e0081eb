"""The actions on jobs, tasks, nodes and keys. A GET of an action's URL says what it would do, and a POST does it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Annotated, Literal

import msgspec
from litestar import get, post
from litestar.enums import RequestEncodingType
from litestar.params import Body, FromPath, FromQuery
from litestar.response import Redirect

import statemachine as sm
from raftctl.api.dashboard.formats import counted
from raftctl.api.dashboard.pages import Count, Html, Page, exact_parameter, explain, url
from raftctl.api.http import job_files
from raftctl.api.http.access import Client, CurrentVisitor, Visitor
from raftctl.api.http.errors import status_of
from raftctl.api.http.parameters import AnyRequest
from statemachine.model.overview import details, slots

JobAction = Literal["stop", "rerun", "rerun-failed", "scale", "rollback"]
NodeAction = Literal["cordon", "uncordon", "drain"]
_NOTHING_STOPS = "Nothing will be stopped."


@dataclass
class Confirmation:
    """A question for the user. `stops` is the number of tasks that the action stops, and `tasks` has the first few."""

    question: str
    button: str
    effects: list[str]
    stops: int = 0
    tasks: Sequence[sm.TaskInfo] = field(default_factory=list)
    is_destructive: bool = False

    def render(self, request: AnyRequest, back: str) -> Html:
        return Page(request).render("confirm.html", confirmation=self, back=back)


def _go_to(location: str) -> Redirect:
    return Redirect(location, status_code=303)


@get("/jobs/{name:str}/{action:str}")
async def confirm_job_action(
    request: AnyRequest, visitor: CurrentVisitor, name: FromPath[str], action: FromPath[JobAction], replicas: Count = 0
) -> Html:
    job = await visitor.cluster.jobs.inspect(name)
    live = await visitor.cluster.jobs.tasks(job.name, running=True)
    match action:
        case "stop":
            asked = _stopping(job, live, await _later_jobs(visitor, job.name))
        case "rerun" | "rerun-failed":
            asked = _rerunning(job, await _later_jobs(visitor, job.name), only_failed=action == "rerun-failed")
        case "scale":
            surplus = await visitor.caller.read(slots.grid, job.name, replicas, None, None)
            asked = _scaling(job, replicas, [task for task in surplus.listed if not task.state.is_final])
        case "rollback":
            effects = [
                "This undoes the update in progress, or else the last one.",
                "Each task that does not run the earlier version is stopped and replaced, as in any update.",
                f"It has {counted(job.running, 'task')} now.",
            ]
            asked = Confirmation(f"Roll back {job.name}?", "Roll back", effects, is_destructive=True)
    return asked.render(request, url("jobs", job.name))


async def _later_jobs(visitor: Visitor, name: str) -> str:
    pipeline = await visitor.caller.read(details.pipeline, name)
    return ", ".join(later for earlier, later in pipeline.edges if earlier == name)


def _stopping(job: sm.JobInfo, live: list[sm.TaskInfo], later: str) -> Confirmation:
    effects = [_NOTHING_STOPS] * (not job.running)
    if job.pending and job.kind == "batch":
        effects.append(f"{counted(job.pending, 'waiting slot')} will not run.")
    if job.schedule:
        effects.append("Its schedule stops until the job is rerun.")
    if later and not job.state.is_final:
        effects.append(f"The jobs that wait for it will fail without starting: {later}.")
    return Confirmation(f"Stop {job.name}?", "Stop job", effects, job.running, live, is_destructive=True)


def _rerunning(job: sm.JobInfo, later: str, *, only_failed: bool) -> Confirmation:
    effects = [f"This starts a new iteration with {counted(job.slots, 'slot')}.", _NOTHING_STOPS]
    if only_failed:
        again = counted(job.slots - job.completed, "slot")
        effects[0] = f"This runs the {again} that did not succeed again, and keeps the other results."
    elif later and job.schedule:
        effects.append(f"The jobs that come after it then run again too: {later}.")
    return Confirmation(f"Rerun {job.name}?", "Rerun", effects)


def _scaling(job: sm.JobInfo, replicas: int, surplus: list[sm.TaskInfo]) -> Confirmation:
    question = f"Scale {job.name} from {job.slots:,} to {counted(replicas, 'replica')}?"
    if replicas >= job.slots:
        return Confirmation(
            question, "Scale", [f"This starts {counted(replicas - job.slots, 'task')}.", _NOTHING_STOPS]
        )
    return Confirmation(question, "Scale", [], job.slots - replicas, surplus, is_destructive=True)


@post("/jobs/{name:str}/{action:str}")
async def job_action(
    cluster: Client, name: FromPath[str], action: FromPath[JobAction], replicas: FromQuery[int | None] = None
) -> Redirect:
    match action:
        case "stop":
            job = await cluster.jobs.stop(name)
        case "rerun" | "rerun-failed":
            job = await cluster.jobs.rerun(name, failed=action == "rerun-failed")
        case "scale":
            if replicas is None:
                raise sm.Invalid("scaling needs a number of replicas")
            job = await cluster.jobs.scale(name, replicas)
        case "rollback":
            job = await cluster.jobs.rollback(name)
    return _go_to(url("jobs", job.name))


@get("/tasks/{task:str}/restart")
async def confirm_restart(request: AnyRequest, cluster: Client, task: FromPath[str]) -> Html:
    found = await cluster.jobs.inspect_task(task)
    question, effects = f"Restart slot {found.slot} of {found.job}?", ["A new task replaces it, as in an update."]
    asked = Confirmation(question, "Restart task", effects, 1, [found], is_destructive=True)
    return asked.render(request, url("tasks", found.id))


@post("/tasks/{task:str}/restart")
async def restart(cluster: Client, task: FromPath[str]) -> Redirect:
    return _go_to(url("jobs", (await cluster.jobs.restart_task(task)).job))


@get("/nodes/{name:str}/{action:str}")
async def confirm_node_action(
    request: AnyRequest, visitor: CurrentVisitor, name: FromPath[str], action: FromPath[NodeAction]
) -> Html:
    node = await visitor.cluster.nodes.inspect(name)
    asked = Confirmation(f"{action.title()} {node.name}?", action.title(), ["No new task will be placed on it."])
    match action:
        case "cordon":
            asked.effects.append(f"{_NOTHING_STOPS} It keeps its {counted(node.tasks, 'task')}.")
        case "uncordon":
            asked.effects = ["Tasks may be placed on it again, and any drain of it ends.", _NOTHING_STOPS]
        case "drain" if node.tasks:
            asked.effects.append("A service's tasks are replaced on other nodes.")
            asked.effects.append(
                "A batch task may finish until the drain's deadline, and otherwise runs again elsewhere."
            )
            asked.stops, asked.is_destructive = node.tasks, True
            asked.tasks = await visitor.caller.read(details.tasks_on, node.id)
        case "drain":
            asked.effects.append(_NOTHING_STOPS)
    return asked.render(request, url("nodes", node.name))


@post("/nodes/{name:str}/{action:str}")
async def node_action(cluster: Client, name: FromPath[str], action: FromPath[NodeAction]) -> Redirect:
    match action:
        case "cordon":
            node = await cluster.nodes.cordon(name)
        case "uncordon":
            node = await cluster.nodes.uncordon(name)
        case "drain":
            node = await cluster.nodes.drain(name)
    return _go_to(url("nodes", node.name))


@get("/key/delete")
async def confirm_deletion(request: AnyRequest, revision: Count) -> Html:
    key = exact_parameter(request, "key")
    effects = [f"The key is deleted only if it is still at revision {revision}."]
    return Confirmation(f"Delete {key}?", "Delete key", effects, is_destructive=True).render(
        request, url("key", key=key)
    )


@post("/key/delete")
async def delete_key(request: AnyRequest, cluster: Client, revision: Count) -> Redirect:
    key = exact_parameter(request, "key")
    await cluster.kv.delete(key, if_revision=revision)
    return _go_to(url("keys", prefix=key[: key.rfind("/") + 1]))


class JobFile(msgspec.Struct):
    """The form that plans a job file, and then applies it."""

    text: str = ""
    step: Literal["plan", "apply"] = "plan"
    replaced: list[str] | str = ""
    """The jobs of other users that the user has agreed to replace."""


@get("/apply")
async def job_file_form(request: AnyRequest, cluster: Client, job: FromQuery[str] = "") -> Html:
    export = await cluster.jobs.export(job, webhooks=False) if job else None
    text, warnings = (export.text, export.warnings) if export else ("", [])
    return Page(request).render("apply.html", text=text, warnings=warnings, changes=None, error=None)


@post("/apply")
async def plan_or_apply(
    request: AnyRequest,
    cluster: Client,
    data: Annotated[JobFile, Body(media_type=RequestEncodingType.URL_ENCODED)],
) -> Html:
    """Show a job file's plan, or apply it. After any error the form comes back with what the user typed."""
    text, changes, code, message = data.text.replace("\r\n", "\n"), None, int(HTTPStatus.OK), None
    try:
        jobs = await job_files.parse(text.encode())
        if data.step == "apply":
            applied = await cluster.jobs.apply(jobs, force=bool(data.replaced))
            return _go_to(url("jobs", applied[0].name) if len(applied) == 1 else url("jobs"))
        changes = await cluster.jobs.plan(jobs)
    except sm.Error as error:
        code, message = status_of(error), explain(error)
    return Page(request).render("apply.html", code, text=text, warnings=[], changes=changes, error=message)


ROUTES = [
    confirm_job_action,
    job_action,
    confirm_restart,
    restart,
    confirm_node_action,
    node_action,
    confirm_deletion,
    delete_key,
    job_file_form,
    plan_or_apply,
]
