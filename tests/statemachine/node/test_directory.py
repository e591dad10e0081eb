"""What `node.json` says of the cluster."""

from hashlib import blake2b

from msgspec.structs import replace

from raftctl.runner.drivers.containers.paths import ContainerPaths
from statemachine.node.directory import DataDirectory, NodeFile, write_document
from statemachine.node.endpoint import Endpoint
from statemachine.node.local import NodeContext
from transports.address import ListenAddress


def test_the_network_names_are_those_of_release_0_1_and_outlive_the_ca(tmp_path):
    directory, endpoint = DataDirectory(tmp_path), Endpoint.bind(ListenAddress("127.0.0.1", 0), None)
    released = NodeFile("0123456789abcdef", "a", "key", "the first CA", "incarnation", None, ListenAddress())
    write_document(directory.node_file, released)
    with endpoint.socket:
        NodeContext(directory, released, endpoint)
    rotated = replace(directory.node(), authority="the second CA")

    tag = blake2b(b"the first CA", digest_size=3).hexdigest()
    for node in (released, rotated):
        paths = ContainerPaths(directory, node)
        assert (paths.cluster_tag, paths.tunnel, paths.bridge) == (tag, f"rc{tag}vx", f"rc{tag}0123456")
