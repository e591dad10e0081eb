"""CoreDNS, which reads a range of keys for each query."""

import json
import sys

_RESOLVE = """
import sys, dns.message, dns.query
reply = dns.query.udp(dns.message.make_query(sys.argv[1], "A"), "127.0.0.1", port=1053, timeout=2)
print(*sorted(record.address for records in reply.answer for record in records))
"""


def test_coredns_answers_from_the_keys_through_kills_of_the_leader(installed, programs, managers):
    def add_address(number):
        with managers.cluster.leader().connect() as client:
            client.kv.put(f"/skydns/test/web/{number}", json.dumps({"host": f"192.0.2.{number}"}).encode())
        addresses.append(f"192.0.2.{number}")

    def is_current():
        return programs.run(sys.executable, "-c", _RESOLVE, "web.test", code=None).stdout.split() == addresses

    addresses = []
    add_address(1)
    corefile = f"test:1053 {{\n bind 127.0.0.1\n errors\n etcd {{\n  endpoint {' '.join(managers.urls)}\n }}\n}}\n"
    (programs.home / "Corefile").write_text(corefile)
    coredns = programs.start("coredns", installed / "coredns")
    coredns.until(is_current)

    for number in managers.leader_kills():
        add_address(2 + number)
        coredns.until(is_current)
