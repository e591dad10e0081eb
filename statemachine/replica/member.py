"""One manager's part in the cluster, wired together. It knows no feature: those are apps."""

from collections.abc import Iterable

from statemachine.concurrency import race
from statemachine.kernel.app import App, combine
from statemachine.model import builtin
from statemachine.raft.engine import Engine
from statemachine.replica.audit import Auditor
from statemachine.replica.gateway import Gateway
from statemachine.replica.health import Health
from statemachine.replica.hooks import run_hooks
from statemachine.replica.membership import Membership
from statemachine.replica.peers import Peers
from statemachine.replica.profile import Host, Profile
from statemachine.replica.proposer import Proposer
from statemachine.replica.router import Router
from statemachine.replica.store import Store


class Member:
    """Make one, `await member.engine.restore()`, then `run` it and hand its links to its gateway."""

    def __init__(self, profile: Profile, host: Host, apps: Iterable[App] = ()) -> None:
        self.profile = profile
        self.store = Store(combine([*builtin.APPS, *apps]))
        self.peers = Peers(profile, host, self.store)
        self.engine = Engine(profile.id, host.storage, self.store, self.peers.send, host.settings, host.random)
        self.proposer = Proposer(self.engine, self.store, host.wall_clock)
        self.membership = Membership(self.engine, self.store, self.proposer)
        self.auditor = Auditor(self.engine, self.store, self.peers)
        self.gateway = Gateway(self)
        self.router = Router(self.engine, self.store, self.peers, self.gateway.lead)
        self.health = Health(profile, self.engine, self.store, self.router, self.auditor)
        self.peers.wire(self.engine, self.gateway.answer_manager)

    async def run(self) -> None:
        """Runs until it is cancelled, or raises why this node must stop."""
        hooks = [self.membership.follow_managers, *self.store.app.hooks]
        await race(
            self.engine.run(),
            self.proposer.run(),
            self.peers.run(),
            self.router.run(),
            self.auditor.run(),
            run_hooks(hooks, self.engine, self.store, self.proposer),
        )
