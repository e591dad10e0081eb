import pytest

import statemachine as sm


@pytest.mark.thorough
def test_the_quota_refuses_growth_and_survives_a_restart_while_deletes_go_on(cluster):
    node = cluster.add("--quota", "2MiB")
    value = b"x" * 2**20
    node.run("kv", "put", "first", "-", input=value, text=False)
    node.stop()
    node.start()

    refused = node.run("kv", "put", "second", "-", input=value, text=False, code=1)

    assert b"quota of 2097152 bytes" in refused.stderr
    assert node.is_healthy()
    with sm.connect(node.data_dir) as client:
        assert client.kv.delete("first")
        assert client.kv.put("second", value)
