"""A world in which the test also plays the runners of services, and the hooks that keep time for them."""

from statemachine.kernel.transaction import SECOND
from statemachine.model.cluster import drains, nodes
from statemachine.model.jobs import commands as job_commands, reconciler, records as jobs
from statemachine.model.jobs.spec import JobSpec, PortSpec, Service, UpdateSpec
from statemachine.model.jobs.tasks import HealthStatus, TaskState, delayed
from statemachine.model.services import endpoints
from tests.statemachine.model.world import World
from transports.address import Address

TIMEOUT = 60


def service(version="1", replicas=3, *, name="web", publish=None, update=None, **fields):
    published = ((publish, "http"),) if publish else ()
    details = Service((PortSpec("http"),), published, update=UpdateSpec(timeout=TIMEOUT, **(update or {})))
    return JobSpec(name, ("serve", version), replicas, service=details, **fields)


class ServiceWorld(World):
    """Three nodes, `a`, `b` and `c`."""

    def __init__(self):
        super().__init__()
        self.join("b")
        self.join("c")

    def do(self, command, *args):
        result = self.call(command, *args)
        self.settle()
        return result

    def ask_for(self, *specs):
        return self.do(job_commands.apply, specs)

    def deploy(self, *specs):
        self.ask_for(*specs)
        self.converge()

    def drain(self, node_id, timeout=600, until_restart=False):
        self.do(drains.begin, node_id, timeout * SECOND, until_restart)

    def tell_health(self, task, healthy=True):
        health_status = HealthStatus(
            healthy, (("http", Address(f"{task.node}.test", 20000 + task.attempt)),), None if healthy else "status 500"
        )
        self.report(task, TaskState.RUNNING, pid=1, health_status=health_status)
        self.settle()

    def end(self, task, state=TaskState.STOPPED, **observed):
        self.report(task, state, **observed)
        self.settle()

    def starting(self):
        return [task for task in self.running() if task.template and not task.stop and not task.is_serving]

    def stopping(self):
        return [task for task in self.running() if task.stop]

    def serving(self):
        return [task for task in self.running() if task.is_serving]

    def versions(self):
        """What each task that is given traffic runs."""
        return sorted(jobs.spec_of(self.view, task.job, task.iteration).command[1] for task in self.serving())

    def converge(self, watch=lambda: None):
        """Let each task that starts turn healthy, and each that is told to stop do so, one at a time."""
        for _ in range(500):
            watch()
            if task := next(iter(self.stopping()), None):
                self.end(task)
            elif task := next(iter(self.starting()), None):
                self.tell_health(task)
            elif next(self.view.find(delayed), None):
                self.wait_out_back_offs()
            else:
                return
        raise AssertionError("the service never comes to rest")

    def elapse(self, seconds):
        self.state.clock += round(seconds * SECOND)
        self.call(reconciler.end_back_offs, tuple(task_id for task_id, _ in self.view.find(delayed)))
        self.call(reconciler.reconcile, tuple(name for name, _ in self.view.find(jobs.by_deadline)))
        for node_id, _ in list(self.view.items(nodes.nodes)):
            self.call(drains.evict_batch_tasks, node_id)
        self.settle()

    def addresses(self, name="web"):
        return endpoints.addresses(self.view, name)

    def why(self, name="web"):
        return super().why(name)
