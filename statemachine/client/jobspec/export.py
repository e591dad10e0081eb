"""Writes a stored spec as a job file. This is the inverse of `compile.py`, and leaves out what has its default."""

import glob
import io
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from statemachine.client.jobspec.job import Job
from statemachine.kernel.errors import TooLarge
from statemachine.kernel.public import public
from statemachine.model import parameters
from statemachine.model.alerts.rules import DEFAULT_EVENTS, Rule
from statemachine.model.jobs import spec as specs
from statemachine.model.jobs.queries.exports import HIDDEN_URL
from statemachine.model.jobs.queries.why import format_size
from statemachine.model.jobs.spec import JobSpec

_PLAIN = JobSpec("", ())
_DEFAULTS = msgspec.structs.asdict(Job(name=""))
_UNKNOWN_FILES = "FILES-OF-THE-JOB"
_NAMES_LISTED = 10


@public
class JobExport(msgspec.Struct, frozen=True):
    """A job as the text of a job file. `warnings`, which the text also begins with, say what that cannot hold."""

    name: str
    text: str
    warnings: list[str]


def check_size(name: str, size: int) -> None:
    """Raise `TooLarge` if a job file of this many bytes could not be applied."""
    from statemachine.client.jobspec.file import MAX_BYTES

    if size > MAX_BYTES:
        raise TooLarge(f"job {name} has more items than fit in a job file, whose limit is 4 MiB")


def export(spec: JobSpec, items: Sequence[str]) -> JobExport:
    """Return the job file that compiles to this spec, given its items and, beside the file, the files that it ships."""
    from ruamel.yaml import YAML  # It is slow to import.

    fields = {name: value for name, value in _fields(spec, items) if value not in (_DEFAULTS[name], [], {})}
    warnings, text = list(_warnings(spec)), io.StringIO()
    text.writelines(f"# {warning}\n" for warning in warnings)
    writer = YAML()
    writer.width = 2**30
    writer.dump(_with_escapes(fields), text)
    check_size(spec.name, len(text.getvalue().encode()))
    return JobExport(spec.name, text.getvalue(), warnings)


def _with_escapes(value: object) -> object:
    """Put unprintable text in double quotes, where YAML escapes every control character and line break."""
    from ruamel.yaml.scalarstring import DoubleQuotedScalarString

    if isinstance(value, dict):
        return {_with_escapes(key): _with_escapes(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_with_escapes, value))
    return DoubleQuotedScalarString(value) if isinstance(value, str) and not value.isprintable() else value


def _warnings(spec: JobSpec) -> Iterator[str]:
    if spec.has_files:
        yield f"This is not the whole job: it lacks the shipped files, {_describe_files(spec)}."
        yield "No user can download those from a cluster. Copy them from where the job was submitted, beside this file."
        if spec.stored_files and spec.stored_files.shared_summary:
            yield f"Write the names of those that every task gets in place of {_UNKNOWN_FILES}."
        if not spec.is_one_off:
            yield "They are the same files if `raftctl plan -f` finds this file unchanged on the job's own cluster."
    if spec.is_one_off:
        yield "This job runs once. Applying this file makes it a stage, which runs again with the jobs in its inputs."
    if secrets := sorted(spec.secret_names):
        yield f"Secrets are not exported. Another cluster needs `raftctl secret put` for {_listed(secrets)}."
    if any(rule.url == HIDDEN_URL for rule in spec.notify):
        yield f"A webhook's URL is not shown. Write it in place of {HIDDEN_URL}, or have an admin export the job."
    if spec.python and spec.python.constraints_file:
        constraints = ", ".join(spec.python.constraints_file.splitlines())
        yield f"Put these pip constraints in constraints.txt beside this file, one on each line: {constraints!r}"


def _describe_files(spec: JobSpec) -> str:
    if stored := spec.stored_files:
        return f"of which the file store has {stored.count:,}, with {format_size(stored.size)}"
    return f"which are {_listed([file.path for file in spec.files])}"


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(map(repr, names[:_NAMES_LISTED])) + f" and {more:,} more" * (more > 0)


def _fields(spec: JobSpec, items: Sequence[str]) -> Iterator[tuple[str, object]]:
    yield "name", spec.name
    yield "kind", "service" if spec.service else "batch"
    yield "mode", spec.mode
    if spec.container:
        yield "image", spec.container.image
    if spec.container and spec.container.keeps_entrypoint:
        yield "args", list(spec.written_command)
    else:
        yield "command", _command(spec.written_command)
    if spec.service:
        yield from _service(spec, spec.service)
    else:
        yield from _batch(spec, items)
    yield "env", dict(spec.env)
    yield "secrets", dict(spec.secrets)
    shared = list(dict.fromkeys(file.path.partition("/")[0] for file in spec.files if file.slot is None))
    yield "files", [_UNKNOWN_FILES] if spec.stored_files and spec.stored_files.shared_summary else shared
    if spec.python:
        yield "pip", spec.python.requirements.splitlines() + ["-c constraints.txt"] * bool(spec.python.constraints_file)
        yield "python", spec.python.version
    yield "uses", list(spec.uses)
    yield "user", spec.user
    yield "resources", _resources(spec)
    yield "priority", spec.priority
    yield "constraints", dict(spec.constraints)
    yield "disks", [{"name": disk.name, "mount": disk.path} if disk.path else disk.name for disk in spec.disks]
    names_signal = not spec.container.keeps_signal if spec.container else spec.stop_signal != _PLAIN.stop_signal
    grace = _duration(spec.grace, _PLAIN.grace)
    yield "stop", _given(signal=spec.stop_signal if names_signal else None, grace=grace, scope=spec.stop_scope)
    yield "sidecars", [{"name": each.name, "command": _command(each.command)} for each in spec.sidecars]
    yield "notify", list(map(_notify, spec.notify))


def _batch(spec: JobSpec, items: Sequence[str]) -> Iterator[tuple[str, object]]:
    has_files_of_slots = spec.stored_files.slots_summary if spec.stored_files else any(map(_is_of_slot, spec.files))
    if spec.columns:
        yield "each_row", [parameters.by_name(spec.columns, item) for item in items]
    elif has_files_of_slots:
        yield "each_file", list(map(_pattern_for, items))
    elif items:
        yield "each", list(items)
    elif spec.slots != 1 and spec.mode != "global":
        yield "completions", spec.slots
    for name in ("concurrency", "retries", "max_failures", "on_lost", "keep_runs"):
        yield name, getattr(spec, name)
    yield "lost_after", _duration(spec.lost_after, _PLAIN.lost_after)
    yield "timeout", _duration(spec.timeout, None)
    yield "outputs", list(spec.outputs)
    yield "inputs", list(map(_input, spec.inputs))
    implied = tuple(dict.fromkeys(each.job for each in spec.inputs))
    yield "after", [] if spec.after == implied else list(spec.after)
    if spec.schedule:
        yield "schedule", spec.schedule.cron
        yield "timezone", None if spec.schedule.timezone == "UTC" else spec.schedule.timezone
        yield "overlap", spec.schedule.overlap


def _is_of_slot(file: specs.ShippedFile) -> bool:
    return file.slot is not None


def _pattern_for(item: str) -> str:
    """Return a pattern that matches only this path. A match keeps its folders only from the first wildcard on."""
    path = item.removeprefix("./")
    is_plain = "/" not in path and path[0] != "~"
    return glob.escape(path) if is_plain or path[0] in "*?[" else f"[{path[0]}]{glob.escape(path[1:])}"


def _service(spec: JobSpec, service: specs.Service) -> Iterator[tuple[str, object]]:
    yield "replicas", spec.slots if spec.mode == "replicated" else None
    published = {name: number for number, name in service.published}
    yield "ports", {port.name: _given(target=port.target, publish=published.get(port.name)) for port in service.ports}
    health, plain = service.health, specs.HealthSpec()
    yield (
        "health",
        _given(
            http=health.path,
            command=_command(health.command) if health.command else None,
            port=health.port,
            interval=_duration(health.interval, plain.interval),
            timeout=_duration(health.timeout, plain.timeout),
            failures=None if health.failures == plain.failures else health.failures,
            restart_after=_duration(health.restart_after, plain.restart_after),
        ),
    )
    update, usual = service.update, specs.UpdateSpec()
    is_exclusive = spec.disks or spec.gpus or spec.counted  # The default order is another then.
    yield (
        "update",
        _given(
            parallelism=None if update.parallelism == usual.parallelism else update.parallelism,
            order=update.order if is_exclusive or update.order != usual.order else None,
            timeout=_duration(update.timeout, usual.timeout),
            on_failure=None if update.on_failure == usual.on_failure else update.on_failure,
        ),
    )


def _resources(spec: JobSpec) -> dict[str, object]:
    return _given(
        cpu=spec.limits.millicores / 1000 or None,
        memory=_size(spec.needs.memory),
        disk_space=_size(spec.needs.disk_space),
        processes=spec.limits.processes or None,
        gpus=spec.gpus or None,
        custom=dict(spec.counted) or None,
    )


def _input(each: specs.Input) -> object:
    details = _given(files=list(each.patterns) or None, slots="same" if each.is_same_slot else None)
    return {"job": each.job, **details} if details else each.job


def _notify(rule: Rule) -> dict[str, object]:
    return _given(
        on=None if rule.on == DEFAULT_EVENTS else list(rule.on),
        webhook={"secret": rule.secret} if rule.secret else rule.url,
        command=_command(rule.command) if rule.command else None,
    )


def _command(words: tuple[str, ...]) -> str | list[str]:
    return words[2] if len(words) == 3 and words[:2] == ("/bin/sh", "-c") and words[2].strip() else list(words)


def _duration(seconds: float | None, default: float | None) -> str | float | None:
    if seconds is None or seconds == default:
        return None
    units = ("d", 86400), ("h", 3600), ("m", 60), ("s", 1)
    return next(
        (f"{seconds // length:.0f}{unit}" for unit, length in units if seconds % length == 0 < seconds), seconds
    )


def _size(size: int) -> str | int | None:
    units = ("GiB", 2**30), ("MiB", 2**20)
    return next((f"{size // length}{unit}" for unit, length in units if size % length == 0), size) if size else None


def _given(**fields: Any) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}
