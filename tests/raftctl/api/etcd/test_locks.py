"""The Lock service, when the front end cannot go on with a call."""

import asyncio
from types import SimpleNamespace

import pytest

import statemachine as sm
from raftctl.api.etcd.services import locks, subscriptions
from statemachine.protocol.etcd import pb


async def test_a_caller_that_is_refused_a_watch_leaves_the_queue(tmp_path, monkeypatch):
    monkeypatch.setattr(subscriptions, "_MAX_LINKS", 0)
    async with sm.AsyncReplica.bootstrap(tmp_path / "a", listen="127.0.0.1:0") as node:
        session = SimpleNamespace(caller=node._caller, shared=lambda kind: kind(session))
        await node.kv.put("it/holder", "")

        with pytest.raises(sm.TooLarge):
            await locks.lock(None, session, pb.LockRequest(name=b"it"))

        async with asyncio.timeout(10):
            while await node.kv.count("it/") > 1:
                await asyncio.sleep(0.01)
        assert await node.kv.get("it/holder")
