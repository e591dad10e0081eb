"""Turns orders into a plan for opening the node, and remembers those that are the daemon's own."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator

import psutil
from msgspec.structs import asdict, replace

from raftctl.daemon.config import DaemonConfig, Options
from raftctl.runner.gc import TaskRetention
from statemachine.kernel.app import App
from statemachine.model.resources import Resources
from statemachine.node.directory import DataDirectory, read_document, write_document
from statemachine.node.endpoint import Endpoint
from statemachine.node.startup import Bootstrap, Join, StartupPlan
from statemachine.protocol.join_code import JoinCode
from statemachine.replica.api.shared_secret import StaticCluster

_FILE = "options.json"


def plan(orders: DaemonConfig, apps: tuple[App, ...], on_discovery: Callable[[], None]) -> StartupPlan:
    origin: Bootstrap | Join | StaticCluster | None = None
    if orders.peer:
        origin = Join(orders.peer, JoinCode(*orders.code) if orders.code else None, orders.request_timeout)
    elif orders.peers:
        origin = StaticCluster.of(orders.peers, orders.secret)
    elif orders.action == "bootstrap":
        origin = Bootstrap(orders.node_ttl, orders.quota)
    names = tuple(app.name for app in apps)
    return StartupPlan(origin, orders.listen, orders.advertise, orders.name, apps=names, on_discovery=on_discovery)


@contextlib.contextmanager
def options(directory: DataDirectory, given: Options) -> Iterator[tuple[Options, socket.socket | None]]:
    """Those given over those remembered, and the socket for metrics. It is bound first, before a join code is used."""
    before = read_document(directory.path / _FILE, Options) or Options()
    merged = replace(before, **{name: value for name, value in asdict(given).items() if value is not None})
    if merged.metrics is None:
        yield merged, None
        return
    port = merged.metrics.port or (before.metrics.port if before.metrics else 0)
    endpoint = Endpoint.bind(replace(merged.metrics, port=port), None, option="--metrics")
    with endpoint.socket:
        yield replace(merged, metrics=endpoint.listen), endpoint.socket


def remember_options(directory: DataDirectory, options: Options) -> None:
    if options != (read_document(directory.path / _FILE, Options) or Options()):
        write_document(directory.path / _FILE, options)


def capacity(options: Options) -> Resources:
    cpu = len(os.sched_getaffinity(0)) if options.cpu is None else options.cpu
    return Resources(round(cpu * 1000), psutil.virtual_memory().total if options.memory is None else options.memory)


def retention(options: Options) -> TaskRetention:
    given = options.keep_tasks, options.keep_tasks_for
    count, seconds = (usual if value is None else value for value, usual in zip(given, TaskRetention(), strict=True))
    return TaskRetention(int(count), seconds)
