"""The Prometheus metrics and the health endpoint that `--metrics` serves.

No label's values grow with the number of nodes or tasks. Only schedules are labelled by job, up to `MAX_SCHEDULES`.
"""

import asyncio
import concurrent.futures
import contextlib
import io
import shutil
import socket
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import msgspec
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from raftctl.daemon.roles import RoleManager, RunnerRole
from raftctl.runner.runner import Runner
from statemachine.kernel import View
from statemachine.kernel.errors import Error
from statemachine.model.alerts import records as alerts, views as alert_views
from statemachine.model.cluster import gateways, nodes
from statemachine.model.jobs import records as jobs
from statemachine.protocol.types import HealthCheck
from statemachine.replica.member import Member
from transports.address import ListenAddress

MAX_SCHEDULES = 500
_BUCKETS = 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5
_NODE_STATES = *(state.value for state in nodes.NodeState), "cordoned", "draining"
MAX_CONNECTIONS = 16
"""The limit on open connections. A connection over the limit closes the oldest one."""
_TIMEOUT = 5.0

T = TypeVar("T")


@contextlib.contextmanager
def serving(listener: socket.socket, roles: RoleManager, runner: Runner) -> Iterator[None]:
    """Serve `/metrics` and `/health` on `listener` for the duration of the `with` block."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Gauges(roles, runner))
    help_text = "From appending an entry until it is applied, while this node leads."
    roles.on_commit.append(Histogram("raftctl_commit_seconds", help_text, buckets=_BUCKETS, registry=registry).observe)
    address = ListenAddress(*listener.getsockname()[:2])
    roles.local_checks.append(lambda: HealthCheck("metrics", True, f"served at http://{address}/metrics"))

    async def collect() -> list[Metric]:
        return list(registry.collect())

    async def failing_checks() -> list[str]:
        try:
            return [check.name for check in (await roles.status()).checks if not check.ok]
        except Error:
            return ["daemon"]

    with serving_pages(listener, collect, failing_checks):
        yield


@contextlib.contextmanager
def serving_pages(
    listener: socket.socket,
    collect: Callable[[], Coroutine[Any, Any, list[Metric]]],
    failing_checks: Callable[[], Coroutine[Any, Any, list[str]]],
) -> Iterator[None]:
    """Serve both pages on threads, so that a slow client never blocks the event loop, on which their data is read."""
    loop, registry, failing = asyncio.get_running_loop(), CollectorRegistry(), _OnLoop(failing_checks)
    registry.register(_LoopCollector(_OnLoop(collect)))
    metrics = make_wsgi_app(registry)

    def route(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            start_response("405 Method Not Allowed", [("Allow", "GET, HEAD")])
            return []
        if environ["PATH_INFO"] == "/metrics":
            body = b"".join(metrics(environ | {"REQUEST_METHOD": "GET", "QUERY_STRING": ""}, start_response))
        elif environ["PATH_INFO"] == "/health":  # It is unauthenticated, so it names no node or address.
            names = failing.result()
            start_response("503 Service Unavailable" if names else "200 OK", [("Content-Type", "application/json")])
            body = msgspec.json.encode({"healthy": not names, "failing": names}) + b"\n"
        else:
            start_response("404 Not Found", [("Content-Type", "text/plain")])
            body = b"Try /metrics or /health.\n"
        return [body] if environ["REQUEST_METHOD"] == "GET" else iter([b""])  # A list would get a length of 0.

    loop.add_reader(listener, _BoundedServer(listener, route).handle_request)
    try:
        yield
    finally:
        loop.remove_reader(listener)


class _OnLoop(Generic[T]):
    """Runs a coroutine function on the event loop for other threads. Concurrent callers share one run."""

    def __init__(self, function: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._function, self._loop, self._lock = function, asyncio.get_running_loop(), threading.Lock()
        self._run: concurrent.futures.Future[T] | None = None

    def result(self) -> T:
        with self._lock:
            if (run := self._run) is None or run.done():
                run = self._run = asyncio.run_coroutine_threadsafe(self._function(), self._loop)
        return run.result(_TIMEOUT)


class _LoopCollector(Collector):
    def __init__(self, metrics: _OnLoop[list[Metric]]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics.result()


class _QuietHandler(WSGIRequestHandler):
    timeout = _TIMEOUT

    def log_message(self, *_: object) -> None:
        """Log nothing, because a line for each scrape would flood the daemon's log."""

    def get_stderr(self) -> io.StringIO:
        return io.StringIO()


class _BoundedServer(ThreadingWSGIServer):
    """Prometheus's server, on a socket that is bound already, and with at most `MAX_CONNECTIONS` connections."""

    def __init__(self, listener: socket.socket, app: WSGIApplication) -> None:
        super().__init__(("", 0), _QuietHandler, bind_and_activate=False)
        self.socket.close()
        self.socket, (self.server_name, self.server_port) = listener, listener.getsockname()[:2]
        listener.setblocking(False)
        self.setup_environ()
        self.set_app(app)
        self._connections: dict[socket.socket, None] = {}
        self._lock = threading.Lock()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._lock:
            if len(self._connections) >= MAX_CONNECTIONS:
                del self._connections[oldest := next(iter(self._connections))]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            self._connections[request] = None
        return True

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._connections.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore a failed request, such as one whose client disconnected or timed out."""


class _Gauges(Collector):
    """Reads every gauge from the node's current state at each scrape."""

    def __init__(self, roles: RoleManager, runner: Runner) -> None:
        self._roles, self._runner = roles, runner

    def collect(self) -> Iterator[Metric]:
        role = self._roles.current
        yield _gauge("is_manager", "Whether this node holds a replica.", self._roles.member is not None)
        yield _gauge("local_tasks_running", "Tasks whose supervisors answer here.", self._runner.count_running())
        yield _gauge("disk_free_bytes", "Room for the data directory.", shutil.disk_usage(self._runner.root).free)
        if role and (certificate := role.node_certificates.certificate):
            expiry = certificate.expires.timestamp()
            yield _gauge("certificate_expiry_timestamp_seconds", "When this node's certificate expires.", expiry)
        if isinstance(role, RunnerRole):
            is_linked = role.gateway_link.gateway is not None
            yield _gauge("has_gateway", "Whether this runner is linked to a gateway.", is_linked)
        elif role:
            yield from _raft_metrics(role.member)
            yield from _cluster_metrics(role.member)
            yield from run_metrics(role.member.store.view)


def _raft_metrics(member: Member) -> Iterator[Metric]:
    engine, state = member.engine, member.store.state
    yield _gauge("raft_term", "The latest term that this node knows.", engine.term)
    yield _gauge("raft_is_leader", "Whether this node leads.", engine.leading)
    yield _gauge("raft_has_leader", "Whether this node knows a leader.", engine.leader is not None)
    yield _gauge("raft_voters", "Managers that vote.", len(engine.voters))
    yield _gauge("raft_linked_peers", "Other managers that this node has a link to.", len(member.peers.channels()))
    yield _gauge("raft_commit_index", "The last entry known to be committed.", engine.commit)
    yield _gauge("raft_applied_index", "The last entry applied here.", member.store.index)
    yield _gauge("state_bytes", "The size of the replicated state.", state.size)
    yield _gauge("state_quota_bytes", "How large it may grow.", state.quota)


def _cluster_metrics(member: Member) -> Iterator[Metric]:
    view = member.store.view
    all_nodes = list(view.values(nodes.nodes))
    counts = Counter((node.role, node.shown_state) for node in all_nodes)
    by_state = GaugeMetricFamily("raftctl_nodes", "The cluster's nodes.", labels=["role", "state"])
    for role in (nodes.MANAGER, nodes.RUNNER):
        for state in _NODE_STATES:
            by_state.add_metric([role, state], counts[role, state])
    yield by_state
    active = [job for _, job in view.find(jobs.active)]
    tasks = GaugeMetricFamily("raftctl_tasks", "The cluster's tasks that have not ended.", labels=["state"])
    tasks.add_metric(["pending"], sum(job.queued for job in active))
    tasks.add_metric(["running"], sum(job.running for job in active))
    yield tasks
    yield _gauge("jobs_active", "Jobs that have not ended.", sum(not job.is_over for job in active))
    yield _gauge("gateway_runners", "Runners that this manager serves.", gateways.load_of(view, member.config.id))
    yield _gauge("busiest_node_tasks", "The most tasks on one node.", max((n.tasks for n in all_nodes), default=0))


def run_metrics(view: View) -> Iterator[Metric]:
    """Yield the metrics of runs and alerts. They come from the replicated state, so every manager has the same."""
    for name, help_text in (
        ("runs_failed", "Iterations of batch jobs that ran and failed."),
        ("alerts_delivered", "Alerts that reached their receivers."),
        ("alerts_given_up", "Alerts that were given up."),
    ):
        yield CounterMetricFamily(f"raftctl_{name}", help_text, value=alerts.total(view, name))
    yield _gauge("alerts_pending", "Alerts that are not delivered yet.", alert_views.count_pending(view))
    successes = GaugeMetricFamily(
        "raftctl_schedule_last_success_timestamp_seconds",
        "When a scheduled job's whole pipeline last succeeded, or 0.",
        labels=["job_name"],
    )
    scheduled = view.find(jobs.scheduled)
    for name, _ in islice(scheduled, MAX_SCHEDULES):
        successes.add_metric([name], alerts.outcome_of(view, name).last_success or 0)
    yield successes
    yield _gauge("schedules_omitted", "Schedules past the limit on labels.", sum(1 for _ in scheduled))


def _gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"raftctl_{name}", help_text, value=value)
