"""`doctor` beside a running agent."""

SHARE = [{"match": ["NVIDIA L4"], "replicas": 2}]


def test_doctor_compares_the_servers_with_the_plugin(cluster):
    node = cluster.node("l4", "l4")
    cluster.command(node, "cordon", "1")
    assert "they list what the plugin sees: 2 ids, 1 in" in cluster.command(node, "doctor").stdout

    node.configure_plugin({"share": SHARE})
    assert (
        "restart Nomad if the config has changed"
        in cluster.command(node, "doctor", status=1).stdout
    )
    node.configure_plugin({"nomad": {"address": cluster.env["NOMAD_ADDR"]}})
    assert "is not a client" in cluster.command(node, "doctor", status=1).stdout
