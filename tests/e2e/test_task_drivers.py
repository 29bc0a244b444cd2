"""Under an empty config, each task gets its own GPUs in the way that its task driver needs."""

import os
import re
import signal
from contextlib import suppress

import pytest
from support.cluster import HALVES, REPORT, device, granted, job, only
from support.drivers import needs_root, with_exec

from nomad_gpu.config import NomadAccess
from nomad_gpu.errors import NomadGpuError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.processes import all_pids, allocation_of, parent_of
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.workflows.task_lookup import find_task

LIST_NODES = f"ls /dev /dev/nvidia-caps; {REPORT}"


def with_blocks(spec, *more):
    (task,) = spec["TaskGroups"][0]["Tasks"]
    task["Resources"]["Devices"] += more
    task["KillTimeout"] = 1  # as process 1, sleep ignores SIGTERM
    return spec


def cards_and_caps(cluster, allocation):
    listed = cluster.output(allocation, "DONE=1")
    return set(re.findall(r"^nvidia(?:-cap)?\d+$", listed, re.MULTILINE))


@needs_root
def test_with_no_token_each_driver_s_task_gets_the_gpus_of_both_its_blocks(secured, docker):
    cluster, settings = secured, with_exec() | {"plugin": docker.settings["plugin"]}
    settings["client"]["options"]["driver.allowlist"] += ",docker"
    node = cluster.node(*["a100"] * 4, mig={3: HALVES}, settings=settings)
    cards, halves = [node.gpus.uuid(index) for index in range(3)], node.gpus.mig_uuids(3)

    def run(driver, first, second, config=None):
        spec = job(driver, device(only(first)), 1, driver, LIST_NODES, config)
        (allocation,) = cluster.run(with_blocks(spec, device(only(second))))
        return allocation, cluster.environment(allocation)

    def end(allocation):
        cluster.stop(allocation["JobID"])

    raw, env = run("raw_exec", cards[2], cards[1])
    assert env["CUDA_VISIBLE_DEVICES"] == env["NOMAD_GPU_UUIDS"] == ",".join(cards[1:])
    assert env["NOMAD_GPU_DOCKER_DEVICE"] == "device=1,2"

    chrooted, env = run("exec", cards[0], halves[1])
    assert cards_and_caps(cluster, chrooted) == {
        "nvidia3",
        "nvidia0",
        "nvidia-cap21",
        "nvidia-cap22",
    }
    assert "CUDA_VISIBLE_DEVICES" not in env

    end(raw)  # so that the container has a GPU whose earlier task had another driver
    container, env = run(
        "docker", halves[0], cards[2], {"image": docker.image, "network_mode": "none"}
    )
    assert env["NVIDIA_VISIBLE_DEVICES"] == f"{cards[2]},{halves[0]}"
    assert env["NOMAD_GPU_DOCKER_DEVICE"] == "device=2,3:0"
    assert "CUDA_VISIBLE_DEVICES" not in env
    assert cards_and_caps(cluster, container) == set()

    cluster.wait_for_log(node, "no allocation can be moved off a GPU")  # it never had the API
    assert "what any task driver may need" not in node.log.read_text()


def test_tasks_are_found_while_the_agent_is_busy_storing_many_others(cluster):
    node = cluster.node("l4", "l4", share=[{"replicas": 20}], nomad={"address": "unix:///no/api"})
    shares = device(name="nvidia/gpu-shared")
    running = cluster.run(with_blocks(job("many", shares, 20), shares))
    for allocation in running:
        uuids = {each.partition("::")[0] for each in granted(allocation)}
        env = cluster.environment(allocation)
        assert set(env["CUDA_VISIBLE_DEVICES"].split(",")) == uuids
        assert int(env["NOMAD_GPU_MEMORY_MIB"]) == 1128 * 2 // len(uuids)
    assert "what any task driver may need" not in node.log.read_text()


def test_without_the_agent_s_database_the_api_says_whose_the_ids_are(cluster):
    node = cluster.node("l4", "l4")
    (allocation,) = cluster.run(with_blocks(job("two", device()), device()))
    first, second = granted(allocation)
    api = NomadNode(NomadHttp(NomadAccess(address=node.address), os.environ))
    task = find_task([second], api)  # no agent launched this process
    assert (task.driver, task.ids) == ("raw_exec", [first, second])
    with pytest.raises(NomadGpuError, match="the API does not list it"):
        find_task(["GPU-other"], api)


def exec_job(name, wants, **more):
    return with_blocks(job(name, wants, 1, "exec", LIST_NODES, **more))


def with_second_task(spec):
    tasks = spec["TaskGroups"][0]["Tasks"]
    tasks.append(tasks[0] | {"Name": "second"})
    return spec


@needs_root
def test_exec_tasks_that_a_new_agent_restarts_get_their_gpus_back(cluster):
    config = {"share": [{"match": ["0"], "replicas": 2, "mps": True}]}
    node = cluster.node(*["l4"] * 8, settings=with_exec(), **config)
    specs = [
        exec_job("mps", device(name="nvidia/gpu-shared")),
        exec_job("system", device(), Type="system"),
        with_second_task(exec_job("pair", device())),
        with_second_task(exec_job("at-work", device(), Type="batch")),
        exec_job("bystander", device()),
        job("raw", device()),
    ]
    old = {spec["ID"]: cluster.run(spec)[0] for spec in specs}
    for allocation in old.values():
        cluster.output(allocation, "DONE=1")

    node.stop()
    for pid in [each for each in all_pids() if allocation_of(each) == old["system"]["ID"]]:
        executor = [each for each in [parent_of(pid)] if each in cluster.processes()]
        for each in (*executor, pid):  # as in a reboot
            with suppress(ProcessLookupError):
                os.kill(each, signal.SIGKILL)
    cluster.start_client(node)
    for name in ("raw", "at-work", "mps", "pair"):
        cluster.cli("alloc", "restart", "-task", "main", old[name]["ID"])

    for name in ("mps", "system", "pair"):
        (new,) = cluster.running(name, besides=[old[name]])
        assert cards_and_caps(cluster, new)
    (report,) = wait_until("the report", lambda: cluster.history(node, "stranded"))
    assert "at-work" in report.subject and "a stop would lose work" in report.reason
    stops = cluster.history(node, "stop")
    assert len(stops) == 3 and all("without /dev/nvidia" in each.reason for each in stops)


def test_at_a_first_start_a_holder_with_no_process_keeps_its_gpu_from_being_shared(cluster):
    no_api = {"nomad": {"address": "unix:///no/api"}}
    node = cluster.node("l4", "l4", **no_api)
    cluster.run(job("holds", device(only(node.gpus.uuid(0)))))
    cluster.submit(job("ends", device(only(node.gpus.uuid(1))), script="true", Type="batch"))
    cluster.wait_until_complete("ends", 1)
    fresh = str(node.folder / "no-state")  # as after HashiCorp's plugin
    cluster.restart(node, state_dir=fresh, share=[{"replicas": 2}], **no_api)
    cluster.wait_for_healthy(node, [f"{node.gpus.uuid(1)}::{n}-of-2" for n in (1, 2)])
