"""Hooks run while their replica leads, in each of their four forms."""

import asyncio
import threading

import statemachine as sm
from tests.system.harness import TIMEOUT, eventually

FORMS = ["async generator", "coroutine", "function", "generator"]


def app_with_every_form(started, stopped):
    app = sm.App("hooks")

    @app.command
    def echo(tx: sm.Transaction, word: str) -> str:
        return word

    @app.while_leader
    def generator(leader):
        started.append(leader.call(echo, "generator"))
        yield
        stopped.append("generator")

    @app.while_leader
    def function(leader):
        started.append(leader.call(echo, "function"))
        leader.lost.wait()
        stopped.append("function")

    @app.while_leader
    async def async_generator(leader):
        started.append(await leader.call(echo, "async generator"))
        yield
        stopped.append("async generator")

    @app.while_leader
    async def coroutine(leader):
        started.append(await leader.call(echo, "coroutine"))
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append("coroutine")

    return app


def test_hooks_of_every_form_follow_the_leadership(replicas):
    started, stopped, started_there, stopped_there = [], [], [], []
    first = replicas.bootstrap("a", app_with_every_form(started, stopped))
    second = replicas.join(first, "b", app_with_every_form(started_there, stopped_there))
    eventually(lambda: sorted(started) == FORMS)
    assert stopped == started_there == []

    first.transfer_leadership("b")

    eventually(lambda: sorted(stopped) == sorted(started_there) == FORMS)
    second.close()
    assert sorted(stopped_there) == FORMS


def test_a_hook_that_blocks_stalls_no_write(replicas):
    app, blocked, released = sm.App("stuck"), threading.Event(), threading.Event()

    @app.while_leader
    def stuck():
        blocked.set()
        released.wait()

    node = replicas.bootstrap(app=app)
    replicas.callback(released.set)
    assert blocked.wait(TIMEOUT)

    node.kv.put("rate", "10")

    assert node.kv.get("rate").value == b"10"
