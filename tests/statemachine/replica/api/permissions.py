"""Lists who may do what from another machine. `python -m tests.statemachine.replica.api.permissions` writes the list.

It tries every command, query, request and watch as each kind of peer. What no peer may do has no line.

The lines that begin with "with prefixes" are all that is open to a user who has prefixes. Each names the arguments,
since a new argument may need a check in the rule for it.
"""

import typing
from pathlib import Path

import msgspec

import statemachine as sm
from statemachine.kernel.batch import Call, Proposal
from statemachine.model import builtin
from statemachine.model.cluster import nodes, users
from statemachine.protocol.requests import cluster as requests, store as store_requests
from statemachine.protocol.requests.inputs import Selection
from statemachine.protocol.requests.runner_commands import LEGACY_REQUESTS, RunnerCommand
from statemachine.replica.api import authorization
from tests.statemachine.model.world import World
from transports.link import Identity

LIST = Path(__file__).with_name("permissions.txt")
PEERS = {str(role): Identity(str(role), users.USER, "key") for role in users.Role} | {
    "runner": Identity("r", nodes.RUNNER, "r-key"),
    "manager": Identity("a", nodes.MANAGER, "a-key"),
    "unknown-user": Identity("nobody", users.USER, "key"),
    "unknown-runner": Identity("nobody", nodes.RUNNER, "key"),
    "wrong-key": Identity("admin", users.USER, "another key"),
}
WITH_PREFIXES = {
    str(role): Identity(f"team-{role}", users.USER, "key") for role in (users.Role.READER, users.Role.WRITER)
}

shop = sm.App("shop")
orders = shop.table("orders", sm.Record)


@shop.command
def buy(tx: sm.Transaction) -> None: ...


@shop.query
def price(view: sm.View) -> None: ...


def world_with_peers():
    world = World()
    world.join("r", role=nodes.RUNNER)
    for role in users.Role:
        world.call(users.add, users.User(str(role), role, "key"))
    for role, peer in WITH_PREFIXES.items():
        world.call(users.add_with_prefixes, users.User(peer.name, users.Role(role), "key"), users.Prefixes(("team/",)))
    return world


def allowed_peers(world, app, request):
    def may(peer):
        try:
            authorization.check(app, world.view, peer, request)
        except sm.Denied:
            return False
        return True

    return [name for name, peer in PEERS.items() if may(peer)]


def roles_with_prefixes(world, app, request):
    """The roles for which a request gets as far as a rule that looks at its arguments."""

    def has_rule(peer):
        try:
            authorization.check(app, world.view, peer, request)
        except sm.Error as error:
            assert error.code in ("denied", "outside_prefixes", "bad_arguments"), error
            return error.code != "denied"
        return True

    return [role for role, peer in WITH_PREFIXES.items() if has_rule(peer)]


def arguments_of(app, what, request):
    name = what.split()[1].rstrip(",")
    procedure = app.commands.get(name) or app.queries.get(name)
    return (procedure._arguments if procedure else type(request)).__struct_fields__


def submit(*names):
    return store_requests.Submit(Proposal([Call(name, b"") for name in names]))


def every_request(app):
    for name in [*app.commands, "raftctl.unknown@1", "shop.unknown@1"]:
        yield f"command {name}", submit(name)
    for name in [*app.queries, "raftctl.unknown", "shop.unknown"]:
        yield f"query {name}", store_requests.Read(name, b"")
        yield f"query {name}, in a batch", store_requests.Reads([store_requests.Read(name, b"")])
    for name, table in app.tables.items():
        for index in (None, *table._indexes):
            for whose, value in (("the runner's ID", "r"), ("another value", "a")):
                yield f"watch {name} by {index or 'key'}, {whose}", store_requests.Watch(name, index, value)
    yield "request Submit, empty", submit()
    yield "request Reads, empty", store_requests.Reads([])
    yield "request OpenRegistry, to push", requests.OpenRegistry((), push=True)
    for kind in (*typing.get_args(requests.AnyRequest), RunnerCommand, *LEGACY_REQUESTS):
        if kind not in (store_requests.Submit, store_requests.Read, store_requests.Reads, store_requests.Watch):
            required = {field.name: "" for field in msgspec.structs.fields(kind) if field.required}
            required |= {"selection": Selection("", 0, "", ())} if "selection" in required else {}
            yield f"request {kind.__struct_config__.tag}", kind(**required)


def lines():
    world, app = world_with_peers(), builtin.combined_with([shop])
    found = []
    for what, request in every_request(app):
        found.append((what, allowed_peers(world, app, request)))
        if roles := roles_with_prefixes(world, app, request):
            found.append((f"with prefixes, {what} ({' '.join(arguments_of(app, what, request))})", roles))
    return sorted(f"{what}: {' '.join(peers)}" for what, peers in found if peers)


if __name__ == "__main__":
    LIST.write_text("\n".join(lines()) + "\n")
