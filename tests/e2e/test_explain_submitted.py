"""`explain` on jobs that Nomad already has, and `devices --cluster` beside them."""

import json
import re

from support.cluster import A100, HALVES, device, job, only, rule
from support.drivers import needs_root, with_exec
from support.explaining import explain, start_fleet
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until


def test_jobs_are_explained_by_id_and_only_live_ones_count_in_the_cluster_s_sum(cluster):
    start_fleet(cluster)
    assert "nothing left to place" in explain(cluster, "holder", status=0)
    failing = job("failing", device(rule("model", "regexp", "RTX")), script="exit 1")
    failing["TaskGroups"][0]["RestartPolicy"] = {"Attempts": 0, "Mode": "fail"}
    failing["TaskGroups"][0]["ReschedulePolicy"] = {"Delay": 3000 * 10**9}
    cluster.submit(failing)
    wait_until("it to fail", cluster.failures)
    cluster.run(job("usurper", device(rule("model", "regexp", "RTX"))))
    assert "held by usurper" in explain(cluster, "failing")  # though Nomad's plan has no failure
    cluster.stop("usurper")
    wait_until("it to end", lambda: cluster.allocations("usurper")[0]["ClientStatus"] == "complete")
    assert 'did you mean "holder"' in explain(cluster, "holdr")
    cluster.submit(job("pending", device(rule("memory", ">=", "16384"))))
    answer = json.loads(explain(cluster, "pending", "--json"))
    assert not answer["placeable"]
    assert "16384 MiB" in answer["groups"][0]["devices"][0]["problems"][0]["fix"]

    summed = nomad_gpu("devices", "--cluster", "--json", env=cluster.env).stdout
    keys = ("used", "free", "out_of_service")
    assert {row["name"]: [row[key] for key in keys] for row in json.loads(summed)["capacity"]} == {
        A100: [1, 0, 1],
        f"{A100} MIG 3g.20gb": [0, 2, 0],
        "NVIDIA GeForce RTX 3090 Ti": [0, 1, 0],
        "NVIDIA L4": [0, 4, 0],
        "NVIDIA L40S": [16384, 24576, 0],
    }
    assert "nvidia/gpu-memory, in GiB" in nomad_gpu("devices", "--cluster", env=cluster.env).stdout


def test_a_canary_waits_for_the_device_of_the_allocation_that_it_replaces(cluster):
    node = cluster.node("a100")
    cluster.run(job("holder", device(only(node.gpus.uuid(0)))))
    canary = job("holder", device(only(node.gpus.uuid(0))), script="sleep 99")
    canary["TaskGroups"][0]["Update"] = {"Canary": 1, "MaxParallel": 1}
    cluster.submit(canary)
    assert "held by holder.main[0]" in explain(cluster, "holder")


def test_the_advised_layout_starts_a_job_that_had_too_few_instances(cluster):
    node = cluster.node("a100", "a100", mig={0: HALVES})
    cluster.submit(job("third", device(rule("mig_profile", "=", "3g.20gb")), count=3))
    first_two = cluster.running("third", 2)
    (command,) = re.findall(r"`nomad-gpu (mig apply .*?)`", explain(cluster, "third"))
    cluster.command(node, *command.split(), "--yes")
    cluster.running("third", 3)
    assert all(map(cluster.untouched, first_two))


@needs_root
def test_an_env_block_cannot_pass_on_the_plugin_s_variables_and_a_template_can(cluster):
    node = cluster.node("l4", "l4", settings=with_exec())
    by_env, by_template = (job(name, device(), driver="exec") for name in ("by-env", "by-template"))
    for spec in (by_env, by_template):
        spec["TaskGroups"][0]["Tasks"][0]["KillTimeout"] = 1
    by_env["TaskGroups"][0]["Tasks"][0]["Env"] = {"CUDA_VISIBLE_DEVICES": "${NOMAD_GPU_UUIDS}"}
    text = 'CUDA_VISIBLE_DEVICES={{ env "NOMAD_GPU_UUIDS" }}'
    template = {"EmbeddedTmpl": text, "DestPath": "local/env", "Envvars": True}
    by_template["TaskGroups"][0]["Tasks"][0]["Templates"] = [template]

    def visible(spec):
        (allocation,) = cluster.run(spec)
        return cluster.environment(allocation)["CUDA_VISIBLE_DEVICES"]

    assert visible(by_env) == "${NOMAD_GPU_UUIDS}"
    assert "stays as it is written" in explain(cluster, "by-env", status=0)
    assert visible(by_template) in (node.gpus.uuid(0), node.gpus.uuid(1))
    assert "Warning" not in explain(cluster, "by-template", status=0)


def test_a_system_job_can_be_placed_though_most_nodes_are_full(cluster):
    cluster.node("l4")
    cluster.run(job("holder", device()))
    everywhere = job("everywhere", device(), Type="system")
    assert "cannot be placed" in explain(cluster, spec=everywhere)
    cluster.node("l4")
    assert 'Job "everywhere" can be placed.' in explain(cluster, spec=everywhere, status=0)
    cluster.run(everywhere)
