"""`doctor` beside a running agent."""

import json
import re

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


def test_it_judges_the_settings_that_decide_who_gets_a_gpu(private_cluster):
    cluster = private_cluster
    divided = cluster.node("h100", mig_on_demand=[{}])
    fixed = cluster.node("l4", make_room="move", queue_only=True)

    def findings(node):
        checks = json.loads(cluster.command(node, "doctor", "--json", status=None).stdout)["checks"]
        return "\n".join(each["finding"] for each in checks)

    assert not re.search("preemption|gpu_limit|no effect", findings(divided))
    cluster.cli("operator", "scheduler", "set-config", "-preempt-batch-scheduler=true")
    meta = {"gpu_limit": "2", "gpu_weight": "heavy"}
    cluster.api.write("/v1/namespace/ml", {"Name": "ml", "Meta": meta})
    said = findings(divided)
    assert "preemption is on for batch jobs" in said and 'gpu_weight = "heavy"' in said
    assert "the gpu_limit of ml can be bypassed here, as Nomad gives idle cards" in said
    said = findings(fixed)
    assert "make_room has no effect" in said and "queue_only has no effect" in said
    assert "not on demand: GPU 0" in said and "preemption" not in said
