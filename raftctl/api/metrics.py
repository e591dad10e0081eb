"""What `--metrics` serves. No label grows with the number of nodes, jobs or tasks."""

import asyncio
import contextlib
import shutil
import socket
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus

import msgspec
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from raftctl.api import http_server
from raftctl.daemon.roles import RoleManager
from raftctl.daemon.runner_role import RunnerRole
from raftctl.runner.runner import Runner
from statemachine.kernel.errors import Error
from statemachine.model.cluster import gateways, nodes
from statemachine.model.jobs import records as jobs
from statemachine.protocol.types import HealthCheck
from statemachine.replica.member import Member
from transports.address import ListenAddress

_BUCKETS = 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5
_NODE_STATES = *(state.value for state in nodes.NodeState), "cordoned", "draining"
_TEXT = "text/plain; version=0.0.4; charset=utf-8"


@contextlib.asynccontextmanager
async def serving(listener: socket.socket, role_manager: RoleManager, runner: Runner) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Gauges(role_manager, runner))
    about = "From appending an entry until it is applied, while this node leads."
    role_manager.on_commit.append(
        Histogram("raftctl_commit_seconds", about, buckets=_BUCKETS, registry=registry).observe
    )
    address = ListenAddress(*listener.getsockname()[:2])
    role_manager.local_checks.append(lambda: HealthCheck("metrics", True, f"served at http://{address}/metrics"))

    async def metrics() -> http_server.Page:
        return http_server.Page(HTTPStatus.OK, _TEXT, generate_latest(registry))

    async def health() -> http_server.Page:
        """Anyone may ask, so it names no node or address."""
        try:
            failing = [check.name for check in (await role_manager.status()).checks if not check.ok]
        except Error:
            failing = ["daemon"]
        body = msgspec.json.encode({"healthy": not failing, "failing": failing}) + b"\n"
        return http_server.Page(HTTPStatus.SERVICE_UNAVAILABLE if failing else HTTPStatus.OK, "application/json", body)

    with http_server.serving(listener, {"/metrics": metrics, "/health": health}, asyncio.get_running_loop()):
        yield


class _Gauges(Collector):
    def __init__(self, role_manager: RoleManager, runner: Runner) -> None:
        self._role_manager, self._runner = role_manager, runner

    def collect(self) -> Iterator[Metric]:
        post = self._role_manager.post
        yield _gauge("is_manager", "Whether this node holds a replica.", self._role_manager.member is not None)
        yield _gauge("local_tasks_running", "Tasks whose supervisors answer here.", self._runner.count_running())
        yield _gauge("disk_free_bytes", "Room for the data directory.", shutil.disk_usage(self._runner.root).free)
        if post and (certificate := post.node_certificates.certificate):
            expiry = certificate.expires.timestamp()
            yield _gauge("certificate_expiry_timestamp_seconds", "When this node's certificate expires.", expiry)
        if isinstance(post, RunnerRole):
            yield _gauge(
                "has_gateway", "Whether this runner is linked to a gateway.", post.gateway_link.gateway is not None
            )
        elif post:
            yield from _of_raft(post.member)
            yield from _of_cluster(post.member)


def _of_raft(member: Member) -> Iterator[Metric]:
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


def _of_cluster(member: Member) -> Iterator[Metric]:
    view = member.store.view
    everyone = list(view.values(nodes.nodes))
    counts = Counter((node.role, node.shown_state) for node in everyone)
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
    yield _gauge("gateway_runners", "Runners that this manager serves.", gateways.load_of(view, member.profile.id))
    yield _gauge("busiest_node_tasks", "The most tasks on one node.", max((n.tasks for n in everyone), default=0))


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"raftctl_{name}", about, value=value)
