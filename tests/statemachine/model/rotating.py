"""Plays the leader's hook and the nodes in a rotation of the CA, with stand-ins for keys and signatures."""

from statemachine.model.cluster import nodes, rotation, trust
from statemachine.model.cluster.record import StoredAuthority
from statemachine.model.cluster.rotation import Action


def propose(world, action):
    if action is Action.STAGE:
        number = trust.current(world.view).generation + 1
        world.call(rotation.stage, StoredAuthority(b"ca %d" % number, b"key %d" % number))
    elif action is Action.FINISH:
        world.call(rotation.finish, StoredAuthority(b"registry", b"registry key"))
    else:
        world.call(rotation.advance)


def act(world):
    """Propose what the hook would, and return whether there was anything."""
    if action := rotation.next_action(world.view):
        propose(world, action)
    return action is not None


def follow_as(world, node_id):
    """Sign and confirm as this node would."""
    key = world.node(node_id).key
    for signed in rotation.unsigned_by(world.view, key):
        world.call(rotation.endorse, signed.trust.fingerprint, trust.Endorsement(key, b"", b""))
    if (current := trust.current(world.view)) and current.step > rotation.step_of(world.view, node_id):
        world.call(rotation.confirm, node_id, current.step)


def settle(world, idle=(), until=None):
    """Go on until nothing is left to do, or the hook's next action is `until`. The nodes in `idle` do nothing."""
    while True:
        for node in world.view.values(nodes.nodes):
            if node.id not in idle:
                follow_as(world, node.id)
        if rotation.next_action(world.view) in (None, until):
            return
        act(world)
