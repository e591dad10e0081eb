"""`config ls` and `config set`, on running daemons."""

import pytest

import statemachine as sm
from tests.errors import raises_code
from tests.system.harness import eventually


@pytest.mark.thorough
def test_a_shorter_node_ttl_reaches_running_nodes_and_calls_none_down(cluster):
    manager = cluster.add("--node-ttl", "20s")
    runner = cluster.add_runner()

    assert manager.json("config", "set", "node-ttl", "3s") == {"name": "node-ttl", "value": 3, "changed": True}

    eventually(lambda: all(node.log().count("began a session") == 2 for node in (manager, runner)))
    assert "is down" not in manager.run("events").stdout
    runner.kill()
    eventually(lambda: "silent for 3s" in manager.run("events").stdout)


@pytest.mark.thorough
def test_an_admin_raises_the_quota_of_a_full_cluster_and_others_may_only_read_it(cluster, tmp_path):
    node, value = cluster.add("--quota", "2MiB"), bytes(2**20)
    for role in "reader", "operator", "admin":
        node.run("user", "add", role, "--role", role, "--output", tmp_path / role)
    with sm.connect(credentials=tmp_path / "admin") as admin, sm.connect(credentials=tmp_path / "operator") as operator:
        admin.kv.put("first", value)
        with raises_code("quota_exceeded", "config set quota"):
            admin.kv.put("second", value)
        with pytest.raises(sm.Denied):
            operator.config.set("quota", "4MiB")

        assert admin.config.set("quota", "4MiB")
        admin.kv.put("second", value)

    node.fails("invalid", "config", "set", "node-ttl", "soon", exit_code=2, naming=["soon"])
    node.restart()
    with sm.connect(credentials=tmp_path / "reader") as reader:
        assert {each.name: each.value for each in reader.config.list()}["quota"] == 4 * 2**20
    assert "4 MiB" in node.run("config", "ls").stdout
