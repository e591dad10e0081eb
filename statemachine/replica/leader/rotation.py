"""The leader hook that carries a rotation of the CA forward. It is outside the model because it generates keys."""

from statemachine.kernel import App, AsyncLeadership
from statemachine.model.cluster import rotation, trust
from statemachine.model.cluster.record import StoredAuthority
from statemachine.model.containers.image_names import CLUSTER_HOST
from transports.certificates import Authority

app = App("raftctl.rotation_hook")


@app.while_leader
async def rotate(leader: AsyncLeadership) -> None:
    """Propose each step of a rotation, and each new trust document, as soon as the state allows it."""
    async for _ in leader.changes(*rotation.INPUTS):
        while action := rotation.next_action(leader.view):
            current = trust.current(leader.view)
            if action is rotation.Action.STAGE and current:
                name = f"{current.cluster} {current.generation + 1}"  # TLS tells two trusted CAs apart by their names.
                await leader.call(rotation.stage, StoredAuthority(*Authority.create(name)))
            elif action is rotation.Action.FINISH:
                await leader.call(rotation.finish, StoredAuthority(*Authority.create(CLUSTER_HOST)))
            else:
                await leader.call(rotation.advance)
