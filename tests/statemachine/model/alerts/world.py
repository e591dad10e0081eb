"""A world in which the test also plays the hooks that deliver alerts, and the nodes that send them."""

import json

from statemachine.kernel.steps import finish
from statemachine.model.alerts import delivery, document, records
from statemachine.model.alerts.rules import Rule
from statemachine.model.jobs.tasks import TaskState
from tests.statemachine.model.world import World

URL = "https://hooks.test/T0/hidden-token"
HOOK = (Rule(url=URL),)


class AlertWorld(World):
    def alerts(self):
        return sorted(self.view.values(records.alerts), key=lambda alert: alert.number)

    def step_alerts(self, after=0):
        """Let time pass, and take every step that is then due."""
        self.pass_time(after)
        self.settle()
        for name, timer in list(self.view.items(records.timers)):
            if timer.due <= self.view.clock:
                self.call(delivery.check_timers, (name,))
        while (first := next(self.view.find(records.by_due), None)) and first[1].due <= self.view.clock:
            self.call(delivery.step, first[0], finish(delivery.choose_variant(self.view, first[0])))
            self.settle()

    def senders(self):
        return [task for task in self.running() if task.job.startswith("alert:")]

    def document(self, task, stderr=b""):
        return json.loads(document.compose(self.view, task.id, stderr))

    def deliver(self, after=0):
        """Let every attempt succeed, until none is due. Return what the receivers got."""
        received = []
        self.step_alerts(after)
        while senders := self.senders():
            for task in senders:
                received.append(self.document(task)["raftctl"])
                self.report(task, TaskState.SUCCEEDED)
            self.step_alerts()
        return received

    def told(self, after=0):
        return [(each["job"], each["event"]) for each in self.deliver(after)]

    def refuse(self, exit_code=11):
        """Let the attempts that are under way fail."""
        for task in self.senders():
            self.report(task, TaskState.FAILED, exit_code=exit_code, reason=f"exit code {exit_code}")
        self.step_alerts()

    def fail(self, name="job", **fields):
        self.start(name, **{"notify": HOOK} | fields)
        self.end(name, TaskState.FAILED)
