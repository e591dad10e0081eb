"""Turns orders into a data directory that holds a node, and a bound port."""

import os

import msgspec
import psutil

from raftctl.daemon.orders import Offer, Orders
from statemachine.directory import DataDirectory, NodeFile, read_document, write_document
from statemachine.kernel.errors import Conflict
from statemachine.model.resources import Resources
from statemachine.protocol.join_code import JoinCode
from statemachine.replica import genesis, joining
from statemachine.replica.endpoint import Endpoint
from transports.address import ListenAddress


def bind(orders: Orders, node: NodeFile | None) -> Endpoint:
    """Options are remembered. Port 0 picks a port the first time, and keeps it."""
    listen = orders.listen or (node.listen if node else ListenAddress())
    if node and node.address and listen.port == 0:
        listen = ListenAddress(listen.host, node.listen.port)
    return Endpoint.bind(listen, orders.advertise or (node.advertise if node else None))


async def ensure_node(orders: Orders, directory: DataDirectory, endpoint: Endpoint) -> NodeFile:
    if directory.node() is None:
        if orders.peer and orders.code:
            code = JoinCode(*orders.code)
            await joining.join(directory, endpoint, orders.name, orders.peer, code, orders.request_timeout)
        elif orders.action == "bootstrap":
            await genesis.bootstrap(directory, endpoint, orders.name, orders.node_ttl, orders.quota)
    node = directory.require_node()
    if orders.name not in (None, node.name):
        raise Conflict(f"the node in {directory.path} is called {node.name}, and cannot be renamed")
    return node


def remember_offer(directory: DataDirectory, given: Offer) -> Offer:
    path = directory.path / "runner.json"
    before = read_document(path, Offer) or Offer()
    changes = {name: value for name, value in msgspec.structs.asdict(given).items() if value is not None}
    offer = msgspec.structs.replace(before, **changes)
    if offer != before:
        write_document(path, offer)
    return offer


def capacity(offer: Offer) -> Resources:
    cpu = len(os.sched_getaffinity(0)) if offer.cpu is None else offer.cpu
    return Resources(round(cpu * 1000), psutil.virtual_memory().total if offer.memory is None else offer.memory)
