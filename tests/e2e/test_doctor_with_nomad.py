"""`doctor` beside a running agent."""

from support.docker import docker_engine
from support.processes import is_running

from nomad_gpu.sim.nomad.agent import wait_until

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


def test_it_passes_with_a_config_for_a_mixed_fleet_until_the_agent_stops(cluster):
    others = {"match": ["NVIDIA H100*"]}
    ignored = ["GPU-11111111-2222-3333-4444-555555555555"]
    config = {"mig_on_demand": [others], "share": [others | {"replicas": 2}]}
    node = cluster.node("l4", ignored_gpu_ids=ignored, **config)
    assert "warn matches" in cluster.command(node, "doctor").stdout
    plugin = cluster.plugin_pid(node)
    node.stop()
    wait_until("the plugin to end", lambda: not is_running(plugin))
    assert "FAIL agent" in cluster.command(node, "doctor", status=1).stdout


def test_it_reads_the_runtimes_of_a_real_docker(docker, cluster):
    node = cluster.node("l4", settings=docker.settings)
    assert 'it has the "nvidia" runtime' in cluster.command(node, "doctor", env=docker.env).stdout
    with docker_engine({"default-runtime": "nvidia"}) as generous:
        node.configure("more", generous.settings)
        said = cluster.command(node, "doctor", env=generous.env, status=1).stdout
        assert 'its default runtime is "nvidia"' in said
    assert (
        "it does not answer" in cluster.command(node, "doctor", env=generous.env, status=1).stdout
    )
