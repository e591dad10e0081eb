"""The blocking faces of the parts of a client that are imported on first use."""

from statemachine.client.api.config import AsyncConfig
from statemachine.client.api.disks import AsyncDisks
from statemachine.client.api.images import AsyncImages
from statemachine.client.api.jobs import AsyncJobs
from statemachine.client.api.nodes import AsyncNodes
from statemachine.client.api.registry import AsyncRegistry
from statemachine.client.api.secrets import AsyncSecrets
from statemachine.client.api.users import AsyncUsers
from statemachine.client.sync import Blocking, blocking, blocking_iterator


class Jobs(Blocking[AsyncJobs]):
    submit = blocking(AsyncJobs.submit)
    plan = blocking(AsyncJobs.plan)
    apply = blocking(AsyncJobs.apply)
    rerun = blocking(AsyncJobs.rerun)
    why = blocking(AsyncJobs.why)
    rollback = blocking(AsyncJobs.rollback)
    addresses = blocking(AsyncJobs.addresses)
    watch_addresses = blocking_iterator(AsyncJobs.watch_addresses)
    retention = blocking(AsyncJobs.retention)
    fetch = blocking(AsyncJobs.fetch)
    inspect = blocking(AsyncJobs.inspect)
    list = blocking(AsyncJobs.list)
    stop = blocking(AsyncJobs.stop)
    remove = blocking(AsyncJobs.remove)
    wait = blocking(AsyncJobs.wait)
    tasks = blocking(AsyncJobs.tasks)
    inspect_task = blocking(AsyncJobs.inspect_task)
    watch = blocking_iterator(AsyncJobs.watch)
    results = blocking_iterator(AsyncJobs.results)
    output = blocking_iterator(AsyncJobs.output)


class Disks(Blocking[AsyncDisks]):
    create = blocking(AsyncDisks.create)
    list = blocking(AsyncDisks.list)
    inspect = blocking(AsyncDisks.inspect)
    move = blocking(AsyncDisks.move)
    cancel_move = blocking(AsyncDisks.cancel_move)
    remove = blocking(AsyncDisks.remove)


class Nodes(Blocking[AsyncNodes]):
    list = blocking(AsyncNodes.list)
    inspect = blocking(AsyncNodes.inspect)
    invite = blocking(AsyncNodes.invite)
    cordon = blocking(AsyncNodes.cordon)
    uncordon = blocking(AsyncNodes.uncordon)
    label = blocking(AsyncNodes.label)
    drain = blocking(AsyncNodes.drain)
    wait_drained = blocking(AsyncNodes.wait_drained)
    promote = blocking(AsyncNodes.promote)
    demote = blocking(AsyncNodes.demote)
    remove = blocking(AsyncNodes.remove)


class Registry(Blocking[AsyncRegistry]):
    enable = blocking(AsyncRegistry.enable)
    login = blocking(AsyncRegistry.login)
    logout = blocking(AsyncRegistry.logout)


class Images(Blocking[AsyncImages]):
    push = blocking(AsyncImages.push)
    list = blocking(AsyncImages.list)


class Secrets(Blocking[AsyncSecrets]):
    put = blocking(AsyncSecrets.put)
    list = blocking(AsyncSecrets.list)
    remove = blocking(AsyncSecrets.remove)


class Users(Blocking[AsyncUsers]):
    add = blocking(AsyncUsers.add)
    list = blocking(AsyncUsers.list)
    remove = blocking(AsyncUsers.remove)


class Config(Blocking[AsyncConfig]):
    list = blocking(AsyncConfig.list)
    set = blocking(AsyncConfig.set)
