"""One manager's part in the cluster, wired together. It knows no feature: those are apps."""

import asyncio
import contextlib
from collections.abc import Iterable
from functools import partial

from statemachine.kernel.app import App, combine
from statemachine.kernel.errors import Error
from statemachine.kernel.hooks import Hook
from statemachine.model import builtin
from statemachine.raft.engine import Engine
from statemachine.replica.api.admission import Admissions
from statemachine.replica.api.gateway import Gateway
from statemachine.replica.api.handlers import Desk
from statemachine.replica.api.leader_handlers import LeaderDesk
from statemachine.replica.api.status import Health
from statemachine.replica.config import Host, Profile
from statemachine.replica.consensus.commit_notify import Notices
from statemachine.replica.consensus.consistency import Auditor
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.membership import Membership
from statemachine.replica.consensus.peers import Peers
from statemachine.replica.consensus.proposer import Proposer
from statemachine.replica.consensus.router import Router
from statemachine.replica.consensus.version_gate import Vocabulary
from statemachine.replica.dispatcher.batcher import Courier
from statemachine.replica.dispatcher.probe import Reach
from statemachine.replica.dispatcher.sessions import Roster
from statemachine.replica.leader.event_log import keep_chronicle
from statemachine.replica.leader.hooks import run_hooks
from statemachine.replica.leader.schedules import keep_time
from statemachine.runtime.concurrency import race, running


class Member:
    """Make one, `await member.engine.restore()`, then `run` it and hand its links to its gateway."""

    def __init__(self, profile: Profile, host: Host, apps: Iterable[App] = ()) -> None:
        self.profile, self.host = profile, host
        self._apps = tuple(apps)
        self.store = Store(builtin.combined_with(self._apps))
        self.peers = Peers(profile, host, self.store)
        self.engine = Engine(profile.voter, host.storage, self.store, self.peers.send, host.settings, host.random)
        self.vocabulary = Vocabulary(self.store, profile.id)
        self.proposer = Proposer(self.engine, self.store, self.vocabulary, host.wall_clock)
        self.membership = Membership(self.engine, self.store, self.proposer)
        self.auditor = Auditor(self.engine, self.store, self.peers)
        self.leader_desk = LeaderDesk(self.engine, self.store, self.proposer, self.membership)
        self.router = Router(self.engine, self.store, self.peers, self.leader_desk.answer)
        self.reach = Reach(profile, host, self.peers)
        self._courier = Courier(self.store, self.router)
        self.roster = Roster(profile, self.store, self.router, self._courier, self.reach, self.peers)
        self.health = Health(profile, self.engine, self.store, self.router, self.auditor, self.reach)
        desk = Desk(self)
        admissions = Admissions(profile, host, self.store, self.router, self.reach.trouble, self._apps)
        self.gateway = Gateway(self, desk, admissions)
        self.engine.notice_delay = Notices(self.store).delay
        self.peers.wire(self.engine, desk.answer_manager)

    async def run(self) -> None:
        """Runs until it is cancelled, or raises why this node must stop."""
        own: list[Hook] = [
            partial(keep_chronicle, self.profile.name, self.engine),
            self.membership.follow_managers,
            self.membership.leave_slow_disk,
            partial(self.reach.call_on_runners, self.roster.is_linked),
            partial(keep_time, self.store, self.host.wall_clock),
            *combine(builtin.APPS).hooks,
        ]
        # A user's hook that is slow to stop must not hold up the built-in ones in the next term.
        groups = own, combine(self._apps).hooks
        async with running(self.vocabulary.declare(self.router)):
            await race(
                self.gateway.run(),
                self.engine.run(),
                self.proposer.run(),
                self.peers.run(),
                self.router.run(),
                self._courier.carry_calls(),
                self._courier.gather_renewals(),
                self.auditor.run(),
                *(run_hooks(hooks, self.engine, self.store, self.proposer) for hooks in groups),
            )

    async def await_place(self) -> None:
        """Wait until this node votes, and the cluster knows which commands it has."""
        engine = self.engine
        await self.vocabulary.declared.wait()
        await engine.stepped.until(lambda: engine.me in engine.voters and engine.voters_settled)
        with contextlib.suppress(Error):
            await self.router.barrier()

    async def step_aside(self, patience: float) -> None:
        """Before a manager stops, it lets its runners move on, and tries to spare the others an election."""
        await self.roster.await_hand_off(patience)
        if self.engine.leading:
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(patience):
                    await self.membership.hand_over(None)
