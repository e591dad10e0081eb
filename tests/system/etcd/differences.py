"""Everything that the differential test does not hold raftctl to, each with its reason.

The test translates revisions and the lease IDs that a server picks (see `pair.py`). Apart from that and from what is in
this file, the two answers must be equal. raftctl reports version 3.5.21, and the etcd that the test runs may be 3.4.
Where those two differ, the rule here says so, and 3.5's behaviour is required.

These are never sent, as the generator has no such case:

- A transaction of more than 128 operations. etcd refuses it by default, and raftctl takes 1,000 parts.
- An enum's number that has no name. raftctl refuses it. etcd 3.5.21 can crash on such a sort, and takes such a
  comparison to be true.
- A key of over 4 KiB, a transaction or deletion whose answer is over 2 MiB, or one that covers more keys than raftctl
  takes at once. These are raftctl's own limits, and it refuses such a request.
- A write within 8 KiB of the limit of 1.5 MiB. etcd counts its own framing, and raftctl takes a value of the full size.
- A wait for a lease to expire, or for a periodic progress notice. Both depend on each server's own timers.
- A request for progress on a stream without watches. raftctl and etcd 3.4 answer it, and etcd 3.5.21 does not.
- A campaign whose lease is revoked while it waits. etcd tells the caller that it has won, and raftctl refuses it.
"""

import itertools

from tests.system.etcd.random_requests import CHOSEN_LEASES, TO_THE_END, Relation, SortOrder, SortTarget

_SORTED_FIELDS = {
    SortTarget.VERSION: "version",
    SortTarget.CREATE: "create_revision",
    SortTarget.MOD: "mod_revision",
    SortTarget.VALUE: "value",
}


def avoid(method, request):
    """Change a random request so that it is none of the cases in which the two sides may differ."""
    parts = list(_parts(method, request))
    deletes_to_the_end = any(kind == "DeleteRange" and part.get("range_end") == TO_THE_END for kind, part in parts)
    for kind, part in parts:
        # With a limit and a sort target but no order, etcd cuts the range before it sorts. raftctl sorts first.
        if kind == "Range" and part.get("limit") and part.get("sort_target") and not part.get("sort_order"):
            part["sort_order"] = SortOrder.ASCEND
        # etcd crashes if a transaction deletes a key and then puts it, keeping its value or lease. raftctl refuses.
        if kind == "Put" and deletes_to_the_end:
            part["ignore_value"] = part["ignore_lease"] = False
        # The IDs that a server picks for its leases have no order that a client could rely on.
        is_ordered = part.get("result") in (Relation.GREATER, Relation.LESS)
        if kind == "Compare" and is_ordered and part.get("lease", 0) not in (0, *CHOSEN_LEASES):
            part["result"] = Relation.NOT_EQUAL
        # raftctl refuses a negative start as compacted. etcd 3.5.21 creates the watch, and may then cancel it.
        if kind == "Watch" and part.get("start_revision", 0) < 0:
            del part["start_revision"]
    return request


def _parts(method, request):
    yield method, request
    if method == "Txn":
        yield from (("Compare", compare) for compare in request["compare"])
        for operation in request["success"] + request["failure"]:
            for name, part in operation.items():
                yield from _parts(_method_of(name), part)


def _method_of(field):
    return field.partition("_")[2].title().replace("_", "")


def normalise(method, request, answer, *, seconds_run):
    """Remove from one side's answer what may differ, in place."""
    # Each server has its own IDs and terms. They must still be present in the same places.
    header = answer.get("header", {})
    header.update({name: type(header[name]) for name in ("cluster_id", "member_id", "raft_term") if name in header})
    match method:
        case "Range" if request.get("sort_target") and "kvs" in answer:
            answer["kvs"] = _without_order_of_ties(request, answer)
        case "Txn":
            operations = request["success" if answer.get("succeeded") else "failure"]
            for operation, response in zip(operations, answer.get("responses", ()), strict=False):
                for (name, part), each in zip(operation.items(), response.values(), strict=True):
                    normalise(_method_of(name), part, each, seconds_run=seconds_run)
        case "LeaseLeases":  # etcd promises no order.
            answer.get("leases", []).sort(key=lambda lease: lease["ID"])
        case "LeaseTimeToLive":  # Nor does it for a lease's keys. The time left depends on when each side was asked.
            answer.get("keys", []).sort()
            if "grantedTTL" in answer and 0 <= int(answer["grantedTTL"]) - int(answer["TTL"]) <= seconds_run + 2:
                answer["TTL"] = "most of the granted TTL"
        case "Campaign" if header:  # etcd's is the revision at which the caller joined the queue. Ours, when it won.
            del header["revision"]


def _without_order_of_ties(request, answer):
    """etcd's sort is not stable. So keys that tie may be in any order, and a limit may keep any of the last tie."""
    field = _SORTED_FIELDS[request["sort_target"]]
    ties = [list(tie) for _, tie in itertools.groupby(answer["kvs"], lambda entry: entry.get(field))]
    ties = [sorted(tie, key=lambda entry: entry["key"]) for tie in ties]
    if answer.get("more"):
        ties[-1] = [entry.get(field) for entry in ties[-1]]
    return ties


def comparable_events(theirs, ours, compacted):
    """Return what must be equal of the events of a watch that was created when `compacted` was the last compaction.

    Only the sequences are compared, since a server may put any number of whole transactions in one response.
    """

    def is_at_compaction(event):
        return int(event["kv"]["mod_revision"]) == compacted

    # etcd 3.4.23 loses the deletions at the compacted revision. 3.5.21 and raftctl keep them (test_edge_cases.py).
    theirs, ours = ([e for e in events if not (is_at_compaction(e) and "type" in e)] for events in (theirs, ours))
    for their_event, event in zip(theirs, ours, strict=False):
        # If a transaction puts a key and then deletes it, our previous value is the one put. etcd's is the one before.
        is_put_and_deleted = event.get("prev_kv", {}).get("mod_revision") == event["kv"]["mod_revision"]
        # etcd has dropped the values that the compacted revision replaced. raftctl still has them.
        if is_put_and_deleted or is_at_compaction(event):
            their_event.pop("prev_kv", None)
            event.pop("prev_kv", None)
    return theirs, ours


def as_in_etcd_3_5(answer):
    """Correct one of etcd's answers, in place. For FailedPrecondition, 3.4's gateway has HTTP 412, and 3.5's 400."""
    if answer.get("http_status") == 412:
        answer["http_status"] = 400


def is_right_for_a_waiter_without_a_lease(answer):
    """Judge our answer to a Lock whose lease was revoked while it waited. etcd 3.4 grants it, and 3.5 says this."""
    return (answer.get("code"), answer.get("error")) == (2, "mutex: session is expired")
