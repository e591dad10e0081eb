"""Why a job's slots are waiting, or why it has ended, in plain words."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from statemachine.kernel.transaction import SECOND
from statemachine.kernel.views import View, is_full
from statemachine.model.cluster import disk_space, nodes
from statemachine.model.cluster.nodes import Node
from statemachine.model.disks import queue as disk_queue
from statemachine.model.jobs import dependencies, records as jobs, schedules, tasks
from statemachine.model.jobs.records import JobRecord, JobState
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.scheduling.eligibility import Refusal, demands, mismatch, refusal
from statemachine.model.scheduling.ready_gate import allowance
from statemachine.model.services import diff as service_diff, reconciler as services

_EXAMPLES = 5


def obstacles(view: View, job: JobRecord, known: dict[object, str | None] | None = None) -> Iterator[str]:
    """What keeps a job from getting on, beyond the turn of its slots.

    A caller that asks about many jobs in one state passes the same `known` each time, so the nodes are read less often.
    """
    if job.state.is_final:
        return
    spec = jobs.current_spec(view, job)
    if job.asleep:
        yield _timetable(view, job) or "it waits for its schedule"
    elif job.blocked:
        states = [f"{each.name} is {each.state}" for each in dependencies.unmet_upstream(view, job.name)] or [
            "they just have"
        ]
        yield f"it starts when the jobs that it comes after have succeeded: {', '.join(states)}"
    elif job.outgoing:
        yield f"it starts when {_some(job.outgoing, 'task')} of its last iteration {_have(job.outgoing)} stopped"
    elif is_full(view) and not job.queued and job.ended + job.live < job.slots:
        yield "the cluster's state has reached its quota. Remove jobs or keys, or use `raftctl config set quota`"
    if job.disks and allowance(view, job) and (words := disk_queue.obstacle(view, job)):
        yield words
    elif job.is_waiting or allowance(view, job) or (spec.mode == "global" and not job.slots):
        known = {} if known is None else known
        question = demands(spec), job.is_waiting, job.disks, job.name if spec.mode == "global" else None
        if question not in known:
            known[question] = never_fits(view, spec) or (None if job.is_waiting else _lack_of_nodes(view, job, spec))
        if words := known[question]:
            yield words


def _lack_of_nodes(view: View, job: JobRecord, spec: JobSpec) -> str | None:
    candidates = _candidates(view, job, spec)
    if not candidates or not all(_refusal(view, node, spec) for node in candidates):
        return None
    which = "no node can take a task"
    if disk_queue.home_of(view, job.disks):
        which = f"it must run with its disks, on {candidates[0].name}"
    return f"{which}: {_tell(view, candidates, spec)}"


def outcome(job: JobRecord) -> str | None:
    if job.rollout:
        undone = job.rollout.rolled_back and f"its last update was rolled back, because {job.rollout.rolled_back}"
        return "it was stopped" if job.state.is_final else undone
    if job.passed_over_for:
        return f"it never started, because it comes after {job.passed_over_for}, which did not succeed"
    if job.state is JobState.FAILED:
        return f"{job.failed} of {job.slots} slots failed"
    return f"stopped after {job.completed} of {job.slots} slots" if job.state is JobState.STOPPED else None


def everything(view: View, job: JobRecord) -> list[str]:
    spec, found = jobs.current_spec(view, job), [*filter(None, [outcome(job)]), *obstacles(view, job)]
    if job.rollout:
        return found + ([] if job.state.is_final else _of_service(view, job, job.rollout))
    limit, unplaced = jobs.concurrency(view, spec), job.slots - job.ended - job.running - job.delayed
    if not job.state.is_final and unplaced > 0 and job.running >= limit:
        source = "" if spec.concurrency else ", which is the cores of the ready nodes"
        source = ", because a disk has one writer" if spec.disks else source
        found.append(f"{_some(unplaced, 'slot')} must wait for its concurrency of {limit}{source}")
    if job.delayed:
        waiting = (task for _, task in view.find(tasks.unstopped, job.name, job.iteration) if task.not_before)
        found += (_back_off(view, task) for task in islice(waiting, _EXAMPLES))
    if job.failed:
        ended = (task for _, task in view.find(tasks.by_ordinal, job.name, job.iteration))
        failures = islice((task for task in ended if is_failure(task.state, job.state)), min(job.failed, _EXAMPLES))
        found += (f"slot {task.slot} {task.state}, at attempt {task.attempt}: {task.reason}" for task in failures)
    if not job.asleep and (words := _timetable(view, job)):
        found.append(words)
    return found


def is_failure(last_attempt: tasks.TaskState, job: JobState) -> bool:
    """Whether a slot that ended so is worth naming. One that was stopped with its job is not."""
    if last_attempt is tasks.TaskState.STOPPED:
        return job is not JobState.STOPPED
    return last_attempt is not tasks.TaskState.SUCCEEDED


def _of_service(view: View, job: JobRecord, rollout: jobs.Rollout) -> list[str]:
    needed = service_diff.compute_diff(view, job).needed
    found = list(islice(filter(None, map(services.error_of, needed)), _EXAMPLES))
    if rollout.is_updating:
        how = "has stalled" if rollout.phase is jobs.Phase.STALLED else "is under way"
        found.insert(0, f"an update {how}: {sum(each.is_up for each in needed)} of {len(needed)} replicas are new")
        if any(each.outdated and each.current and not each.current.node for each in needed):
            found.append("if its tasks can't fit beside the old ones, use `update: {order: stop-first}`")
    return found


def last_failure(view: View, job: JobRecord) -> tasks.Task | None:
    """The task whose output is likeliest to say what is wrong."""
    if job.rollout:
        failing = (
            each for each in service_diff.compute_diff(view, job).needed if each.current and each.current.failures
        )
        return next((each.ended[-1] for each in failing if each.ended and not each.is_up), None)
    ended = (task for _, task in view.find(tasks.by_ordinal, job.name, job.iteration)) if job.failed else ()
    return next((task for task in ended if task.state is tasks.TaskState.FAILED), None)


def never_fits(view: View, spec: JobSpec) -> str | None:
    if home := view.get(nodes.nodes, disk_queue.home_of(view, spec.disk_names) or ""):
        objection = mismatch(home, spec) and _tell(view, [home], spec, ever=True)
        return objection and f"its disks are on {home.name}, which could never take a task: {objection}"
    if any(mismatch(node, spec) is None for node in view.values(nodes.nodes)):
        return None
    return f"no node could ever take a task: {_tell(view, view.values(nodes.nodes), spec, ever=True)}"


def format_size(size: int) -> str:
    power = min(max(0, size.bit_length() - 1) // 10, 4)
    return f"{size / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _candidates(view: View, job: JobRecord, spec: JobSpec) -> list[Node]:
    if home := disk_queue.home_of(view, job.disks):
        return [nodes.require(view, home)]
    if spec.mode == "global" and job.slots:
        pinned = (task.only_on or "" for _, task in view.find(tasks.placeable, job.name, job.iteration))
        return [node for node_id in pinned if (node := view.get(nodes.nodes, node_id))]
    return list(view.values(nodes.nodes))


def _refusal(view: View, node: Node, spec: JobSpec) -> Refusal | None:
    return refusal(node, spec, view.get(disk_space.by_node, node.id))


def _tell(view: View, candidates: Iterable[Node], spec: JobSpec, *, ever: bool = False) -> str:
    """Such as "2 nodes lack 4 GiB; 1 is cordoned"."""
    counts = Counter(
        _objection(node, spec, mismatch(node, spec) if ever else _refusal(view, node, spec)) for node in candidates
    )
    parts: list[str] = []
    for (verb, rest), number in counts.most_common():
        conjugated = {"be": ("is", "are"), "lack": ("lacks", "lack")}[verb][number > 1]
        parts.append(f"{number if parts else _some(number, 'node')} {conjugated} {rest}")
    return "; ".join(parts)


def _objection(node: Node, spec: JobSpec, why: Refusal | None) -> tuple[str, str]:
    if node.embedded:
        return "be", "embedded in another program"
    match why:
        case Refusal.NOT_READY:
            return "be", "being removed" if node.leaving else node.state.value
        case Refusal.NO_MATCH:
            offered = node.labels | {"node": node.name}
            key, value = next((key, value) for key, value in spec.constraints if offered.get(key) != value)
            return ("be", f"not called {value}") if key == "node" else ("lack", f"the label {key}={value}")
        case Refusal.NOT_ROOT:
            return "be", f"not run as root, which it takes to run a task as {spec.user}"
        case Refusal.NO_DRIVER | Refusal.DRIVER_FAILING:
            return "be", f"unable to run a {spec.driver}, because {node.driver_status(spec.driver).why}"
        case Refusal.DRIVER_STARTING:
            return "be", f"getting ready to run a {spec.driver}"
        case Refusal.NO_DISK_SPACE:
            return "lack", f"{format_size(spec.needs.disk_space)} of free disk space"
        case Refusal.TOO_SMALL | Refusal.NO_ROOM:
            room = node.capacity if why is Refusal.TOO_SMALL else node.free
            cores = f"{spec.needs.millicores / 1000:g} core{'s' * (spec.needs.millicores != 1000)}"
            wanted = format_size(spec.needs.memory) if spec.needs.memory > room.memory else cores
            return "lack", wanted if why is Refusal.TOO_SMALL else f"{wanted} that other tasks have taken"
    return "be", str(why)


def _back_off(view: View, task: tasks.Task) -> str:
    last = next(view.find(tasks.by_slot, task.job, task.iteration, task.slot, task.attempt - 1), None)
    seconds = max(0, (task.not_before or 0) - view.clock) / SECOND
    return f"slot {task.slot} is retried in {seconds:.0f}s" + (f", after: {last[1].reason}" if last else "")


def _timetable(view: View, job: JobRecord) -> str | None:
    if (schedule_state := view.get(schedules.schedule_states, job.name)) is None:
        return f"its schedule was stopped. `raftctl job rerun {job.name}` resumes it" if job.is_scheduled else None
    if schedule_state.queued:
        return "its next run is queued behind this one"
    if schedule_state.due is None:
        return None
    return f"its next run is due at {schedule_state.due.text}" if schedule_state.due.at else schedule_state.due.text


def _some(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _have(number: int) -> str:
    return "has" if number == 1 else "have"
