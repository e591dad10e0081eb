"""`cluster.registry`: the cluster's own registry, and the logins for other registries."""

import contextlib

from statemachine.client.api.disks import AsyncDisks
from statemachine.client.api.jobs import AsyncJobs
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.retry import after_a_change
from statemachine.kernel.errors import Conflict, Invalid, Timeout
from statemachine.model.cluster import record as cluster
from statemachine.model.containers import registries
from statemachine.model.containers.image_names import CLUSTER_HOST

_START_TIMEOUT = 30.0


class AsyncRegistry:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def enable(self, *, disk: str | None = None, node: str | None = None) -> bool:
        """Run the registry as the service `cluster-registry`, and wait until it is healthy.

        It keeps its images on `disk`. With none, a dir disk of its own is made, on `node`. Returns whether anything
        has changed.
        """
        from transports.certificates import Authority

        if disk is not None and node is not None:
            raise Invalid("the registry runs where its disk is, so give a disk or a node, not both")
        own, jobs = self._caller.anew(), AsyncJobs(self._caller)
        disk = disk or await own.read(registries.disk_of_registry) or registries.JOB
        known = [each.name for each in await AsyncDisks(own).list()]
        if node is not None or (disk == registries.JOB and disk not in known):
            await AsyncDisks(own).create(disk, node=node)
        changed = await own.call(registries.enable, disk, cluster.StoredAuthority(*Authority.create(CLUSTER_HOST)))
        with after_a_change():
            if hopeless := (await jobs.why(registries.JOB)).warning:
                raise Conflict(f"the registry is enabled, but {hopeless}")
            with contextlib.suppress(Timeout):
                await jobs.wait(registries.JOB, _START_TIMEOUT)
            if not (found := await jobs.inspect(registries.JOB)).healthy:
                raise Conflict(f"the registry is enabled, but is not healthy yet: {found.reason}")
        return changed

    async def login(
        self, host: str, *, username: str = "", password: str = "", ca: str = "", plain_http: bool = False
    ) -> bool:
        """Say how nodes pull from another registry. `ca` is a certificate in PEM. Returns whether that is new."""
        if ca and "-----BEGIN CERTIFICATE-----" not in ca:
            raise Invalid("a registry's CA must be a certificate in PEM")
        return await self._caller.call(registries.log_in, host, registries.Login(username, password, ca, plain_http))

    async def logout(self, host: str) -> None:
        await self._caller.call(registries.log_out, host)
