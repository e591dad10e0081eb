"""The protobuf messages of etcd's v3 API, as far as raftctl serves or sends them. This module needs the extra `etcd`.

The names, numbers and types are those that etcd publishes. The classes are built at import, in a descriptor pool of
their own, so they need no compiler and do not clash with an etcd client in the same process.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

_PACKAGE = "etcd"

_ENUMS = {
    "AlarmAction": "GET ACTIVATE DEACTIVATE",
    "AlarmType": "NONE NOSPACE CORRUPT",
    "CompareResult": "EQUAL GREATER LESS NOT_EQUAL",
    "CompareTarget": "VERSION CREATE MOD VALUE LEASE",
    "EventType": "PUT DELETE",
    "FilterType": "NOPUT NODELETE",
    "ServingStatus": "UNKNOWN SERVING NOT_SERVING",
    "SortOrder": "NONE ASCEND DESCEND",
    "SortTarget": "KEY VERSION CREATE MOD VALUE",
}
"""The values of each enum, which are numbered from 0."""


class _Field(NamedTuple):
    number: int
    type: str
    is_repeated: bool = False
    is_choice: bool = False
    """Whether the field belongs to its message's `oneof`, which is called `choice`."""


def _many(number: int, type_: str) -> _Field:
    return _Field(number, type_, is_repeated=True)


def _choice(number: int, type_: str) -> _Field:
    return _Field(number, type_, is_choice=True)


_HEADER = {"header": (1, "ResponseHeader")}
_SPAN = {"key": (1, "bytes"), "range_end": (2, "bytes")}

_MESSAGES: dict[str, Mapping[str, tuple[Any, ...]]] = {
    "Empty": {},
    "ResponseHeader": {
        "cluster_id": (1, "uint64"),
        "member_id": (2, "uint64"),
        "revision": (3, "int64"),
        "raft_term": (4, "uint64"),
    },
    "HeaderResponse": _HEADER,  # Stands for each response that has no other field.
    "KeyValue": {
        "key": (1, "bytes"),
        "create_revision": (2, "int64"),
        "mod_revision": (3, "int64"),
        "version": (4, "int64"),
        "value": (5, "bytes"),
        "lease": (6, "int64"),
    },
    # KV
    "RangeRequest": {
        **_SPAN,
        "limit": (3, "int64"),
        "revision": (4, "int64"),
        "sort_order": (5, "SortOrder"),
        "sort_target": (6, "SortTarget"),
        "serializable": (7, "bool"),
        "keys_only": (8, "bool"),
        "count_only": (9, "bool"),
        "min_mod_revision": (10, "int64"),
        "max_mod_revision": (11, "int64"),
        "min_create_revision": (12, "int64"),
        "max_create_revision": (13, "int64"),
    },
    "RangeResponse": {**_HEADER, "kvs": _many(2, "KeyValue"), "more": (3, "bool"), "count": (4, "int64")},
    "PutRequest": {
        "key": (1, "bytes"),
        "value": (2, "bytes"),
        "lease": (3, "int64"),
        "prev_kv": (4, "bool"),
        "ignore_value": (5, "bool"),
        "ignore_lease": (6, "bool"),
    },
    "PutResponse": {**_HEADER, "prev_kv": (2, "KeyValue")},
    "DeleteRangeRequest": {**_SPAN, "prev_kv": (3, "bool")},
    "DeleteRangeResponse": {**_HEADER, "deleted": (2, "int64"), "prev_kvs": _many(3, "KeyValue")},
    "RequestOp": {
        "request_range": _choice(1, "RangeRequest"),
        "request_put": _choice(2, "PutRequest"),
        "request_delete_range": _choice(3, "DeleteRangeRequest"),
        "request_txn": _choice(4, "TxnRequest"),
    },
    "ResponseOp": {
        "response_range": _choice(1, "RangeResponse"),
        "response_put": _choice(2, "PutResponse"),
        "response_delete_range": _choice(3, "DeleteRangeResponse"),
        "response_txn": _choice(4, "TxnResponse"),
    },
    "Compare": {
        "result": (1, "CompareResult"),
        "target": (2, "CompareTarget"),
        "key": (3, "bytes"),
        "version": _choice(4, "int64"),
        "create_revision": _choice(5, "int64"),
        "mod_revision": _choice(6, "int64"),
        "value": _choice(7, "bytes"),
        "lease": _choice(8, "int64"),
        "range_end": (64, "bytes"),
    },
    "TxnRequest": {"compare": _many(1, "Compare"), "success": _many(2, "RequestOp"), "failure": _many(3, "RequestOp")},
    "TxnResponse": {**_HEADER, "succeeded": (2, "bool"), "responses": _many(3, "ResponseOp")},
    "CompactionRequest": {"revision": (1, "int64"), "physical": (2, "bool")},
    # Watch
    "Event": {"type": (1, "EventType"), "kv": (2, "KeyValue"), "prev_kv": (3, "KeyValue")},
    "WatchRequest": {
        "create_request": _choice(1, "WatchCreateRequest"),
        "cancel_request": _choice(2, "WatchCancelRequest"),
        "progress_request": _choice(3, "Empty"),
    },
    "WatchCreateRequest": {
        **_SPAN,
        "start_revision": (3, "int64"),
        "progress_notify": (4, "bool"),
        "filters": _many(5, "FilterType"),
        "prev_kv": (6, "bool"),
        "watch_id": (7, "int64"),
        "fragment": (8, "bool"),
    },
    "WatchCancelRequest": {"watch_id": (1, "int64")},
    "WatchResponse": {
        **_HEADER,
        "watch_id": (2, "int64"),
        "created": (3, "bool"),
        "canceled": (4, "bool"),
        "compact_revision": (5, "int64"),
        "cancel_reason": (6, "string"),
        "fragment": (7, "bool"),
        "events": _many(11, "Event"),
    },
    # Lease
    "LeaseGrantRequest": {"TTL": (1, "int64"), "ID": (2, "int64")},
    "LeaseReference": {"ID": (1, "int64")},  # The request to revoke or keep alive, and an item of the list.
    "LeaseResponse": {**_HEADER, "ID": (2, "int64"), "TTL": (3, "int64")},  # The answer to a grant or a keep-alive.
    "LeaseTimeToLiveRequest": {"ID": (1, "int64"), "keys": (2, "bool")},
    "LeaseTimeToLiveResponse": {
        **_HEADER,
        "ID": (2, "int64"),
        "TTL": (3, "int64"),
        "grantedTTL": (4, "int64"),
        "keys": _many(5, "bytes"),
    },
    "LeaseLeasesResponse": {**_HEADER, "leases": _many(2, "LeaseReference")},
    # Lock and Election
    "LockRequest": {"name": (1, "bytes"), "lease": (2, "int64")},
    "LockResponse": {**_HEADER, "key": (2, "bytes")},
    "UnlockRequest": {"key": (1, "bytes")},
    "CampaignRequest": {"name": (1, "bytes"), "lease": (2, "int64"), "value": (3, "bytes")},
    "CampaignResponse": {**_HEADER, "leader": (2, "LeaderKey")},
    "LeaderKey": {"name": (1, "bytes"), "key": (2, "bytes"), "rev": (3, "int64"), "lease": (4, "int64")},
    "LeaderRequest": {"name": (1, "bytes")},
    "LeaderResponse": {**_HEADER, "kv": (2, "KeyValue")},
    "ProclaimRequest": {"leader": (1, "LeaderKey"), "value": (2, "bytes")},
    "ResignRequest": {"leader": (1, "LeaderKey")},
    # Cluster and Maintenance
    "Member": {
        "ID": (1, "uint64"),
        "name": (2, "string"),
        "peerURLs": _many(3, "string"),
        "clientURLs": _many(4, "string"),
        "isLearner": (5, "bool"),
    },
    "MemberListRequest": {"linearizable": (1, "bool")},
    "MemberListResponse": {**_HEADER, "members": _many(2, "Member")},
    "StatusResponse": {
        **_HEADER,
        "version": (2, "string"),
        "dbSize": (3, "int64"),
        "leader": (4, "uint64"),
        "raftIndex": (5, "uint64"),
        "raftTerm": (6, "uint64"),
        "raftAppliedIndex": (7, "uint64"),
        "errors": _many(8, "string"),
        "dbSizeInUse": (9, "int64"),
        "isLearner": (10, "bool"),
        "dbSizeQuota": (12, "int64"),
    },
    "AlarmRequest": {"action": (1, "AlarmAction"), "memberID": (2, "uint64"), "alarm": (3, "AlarmType")},
    "AlarmMember": {"memberID": (1, "uint64"), "alarm": (2, "AlarmType")},
    "AlarmResponse": {**_HEADER, "alarms": _many(2, "AlarmMember")},
    "MoveLeaderRequest": {"targetID": (1, "uint64")},
    # Auth
    "AuthenticateRequest": {"name": (1, "string"), "password": (2, "string")},
    "AuthenticateResponse": {**_HEADER, "token": (2, "string")},
    "AuthStatusResponse": {**_HEADER, "enabled": (2, "bool"), "authRevision": (3, "uint64")},
    # gRPC's own health service
    "HealthCheckResponse": {"status": (1, "ServingStatus")},
}


def _describe() -> FileDescriptorProto:
    file = FileDescriptorProto(name=f"{_PACKAGE}.proto", package=_PACKAGE, syntax="proto3")
    for name, values in _ENUMS.items():
        # Each enum is inside a message of its own, because enums that share a scope may not share a value's name.
        enum = file.message_type.add(name=name).enum_type.add(name="Value")
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, parts in fields.items():
            _describe_field(message.field.add(name=field_name), _Field(*parts))
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name="choice")
    return file


def _describe_field(described: FieldDescriptorProto, field: _Field) -> None:
    described.number = field.number
    described.label = described.LABEL_REPEATED if field.is_repeated else described.LABEL_OPTIONAL
    if field.is_choice:
        described.oneof_index = 0
    if field.type in _ENUMS:
        described.type, described.type_name = described.TYPE_ENUM, f".{_PACKAGE}.{field.type}.Value"
    elif field.type in _MESSAGES:
        described.type, described.type_name = described.TYPE_MESSAGE, f".{_PACKAGE}.{field.type}"
    else:
        described.type = described.Type.Value(f"TYPE_{field.type.upper()}")


def _build() -> SimpleNamespace:
    classes = message_factory.GetMessages([_describe()], descriptor_pool.DescriptorPool())
    return SimpleNamespace(**{name.removeprefix(f"{_PACKAGE}."): made for name, made in classes.items()})


pb = _build()
"""The message classes and the enums, by name, as in `pb.RangeRequest` and `pb.SortOrder.DESCEND`."""
Message = Any
"""An instance of one of the classes in `pb`. As they are built at import, a type checker cannot know their fields."""
