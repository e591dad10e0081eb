"""Turns orders into a plan for opening the node, and remembers those that are the daemon's own."""

import os
from collections.abc import Callable

import msgspec
import psutil

from raftctl.daemon import apps
from raftctl.daemon.orders import Offer, Orders
from statemachine.directory import DataDirectory, read_document, write_document
from statemachine.model.resources import Resources
from statemachine.protocol.join_code import JoinCode
from statemachine.replica.opening import Found, Join, Plan
from statemachine.replica.shared_secret import Pact


def plan(orders: Orders, directory: DataDirectory, on_forming: Callable[[], None]) -> Plan:
    origin: Found | Join | Pact | None = None
    if orders.peer and orders.code:
        origin = Join(orders.peer, JoinCode(*orders.code), orders.request_timeout)
    elif orders.peers:
        origin = Pact.of(orders.peers, orders.secret)
    elif orders.action == "bootstrap":
        origin = Found(orders.node_ttl, orders.quota)
    return Plan(origin, orders.listen, orders.advertise, orders.name, apps.load(directory, orders.app), on_forming)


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
