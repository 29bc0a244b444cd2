"""Jobs on shared GPUs: replicas, memory units, budgets and MPS."""

import os
import signal
from collections import Counter

from support.cluster import HALVES, REPORT, device, granted, job, rule
from support.drivers import needs_root, with_exec
from support.processes import is_running, processes_with

from nomad_gpu.nvidia.mps_control import Daemon
from nomad_gpu.sim.nomad.agent import wait_until

REPLICA = device(name="nvidia/gpu-shared")


def units(count, *constraints):
    return device(*constraints, name="nvidia/gpu-memory", count=count)


def uuids(cluster, allocation):
    return cluster.environment(allocation)["NOMAD_GPU_UUIDS"].split(",")


def test_two_services_get_half_a_gpu_each_beside_an_exclusive_card(cluster):
    node = cluster.node("l40s", "l4", share=[{"match": ["NVIDIA L40S"], "replicas": 2}])
    halves = cluster.run(job("halves", REPLICA, count=2))
    for half in halves:
        env = cluster.environment(half)
        assert env["NVIDIA_VISIBLE_DEVICES"] == node.gpus.uuid(0)
        assert (env["NOMAD_GPU_MEMORY_MIB"], env["NOMAD_GPU_MEMORY_FRACTION"]) == (
            "22729",
            "0.4933",
        )
    assert not cluster.can_place(job("third", REPLICA))
    assert granted(cluster.run(job("plain", device()))[0]) == [node.gpus.uuid(1)]
    assert not cluster.can_place(job("another", device()))

    cluster.on_gpu(halves[0], 9000)
    cluster.wait_for_status(node, "9000 / 22729 MiB")
    cluster.wait_for_status(node, "Memory budget", "-stats")
    cluster.command(node, "drain", "0", "--force", "--yes")
    assert all(cluster.refreshed(half)["ClientStatus"] == "complete" for half in halves)


def test_half_an_instance_bursts_onto_half_an_l4_and_a_switch_covers_every_share(cluster):
    share = [{"match": ["1g.20gb", "NVIDIA L4"], "replicas": 2}]
    node = cluster.node("h100", "l4", mig={0: {0: "1g.20gb", 4: "3g.40gb"}}, share=share)
    instance, l4 = node.gpus.mig_uuids(0)[1], node.gpus.uuid(1)
    old = cluster.run_example("share-replicas", 3)
    got = [cluster.environment(each) for each in old]
    assert Counter((e["NVIDIA_VISIBLE_DEVICES"], e["NOMAD_GPU_DOCKER_DEVICE"]) for e in got) == {
        (instance, "device=0:1"): 2,
        (l4, "device=1"): 1,
    }

    node.gpus.partition(0, {4: "3g.40gb"})
    wait_until("both halves to stop", lambda: len(cluster.history(node, "stop")) == 2)
    assert [cluster.untouched(each) for each in old] == [uuids(cluster, a) == [l4] for a in old]
    assert not cluster.failures()


def test_two_replicas_are_always_two_gpus(cluster):
    node = cluster.node("t4", "t4", share=[{"replicas": 4}])
    pair = device(name="nvidia/gpu-shared", count=2)
    (example,) = cluster.run_example("share-two-gpus", 1)
    assert granted(example)[0].endswith(("3-of-4", "4-of-4"))
    for allocation in [example, *cluster.run(job("ci", pair, count=2))]:
        assert uuids(cluster, allocation) == [node.gpus.uuid(0), node.gpus.uuid(1)]

    cluster.command(node, "cordon", "1")
    wait_until("the cordon", lambda: len(cluster.healthy(node)) == 4)
    cluster.stop("ci")
    cluster.submit(job("waits", pair))
    cluster.wait_until_blocked("waits")
    cluster.command(node, "uncordon", "1")
    assert len(uuids(cluster, cluster.running("waits")[0])) == 2
    assert not cluster.failures()


def test_the_worker_that_takes_a_whole_card_is_stopped_once_and_then_named(cluster, sleeper):
    node = cluster.node(*["3090ti"] * 4, share=[{"replicas": 4, "over_budget": "stop"}])
    workers = cluster.run(job("workers", REPLICA, count=10))
    assert {cluster.environment(each)["TF_FORCE_GPU_ALLOW_GROWTH"] for each in workers} == {"true"}
    hog, *modest = workers
    pids = [cluster.on_gpu(each, 1000) for each in modest]
    index = int(cluster.environment(modest[0])["NOMAD_GPU_DOCKER_DEVICE"][-1])
    node.gpus.start_process(index, sleeper.pid, 12000)  # nobody's
    cluster.on_gpu(hog, 8000)

    (replacement,) = cluster.running("workers", 1, besides=workers)
    cluster.on_gpu(replacement, 8000)
    (named,) = wait_until("its name", lambda: cluster.history(node, "over-budget"))
    assert named.evidence["allocation"] == replacement["ID"]
    assert "predecessor was stopped" in named.reason
    (stop,) = cluster.history(node, "stop")
    assert stop.evidence["allocation"] == hog["ID"]
    assert "8000 MiB" in stop.reason
    assert all(map(is_running, [*pids, sleeper.pid]))


def test_memory_is_counted_on_one_device_and_can_be_pinned(cluster):
    node = cluster.node("l4", "a100", mig={1: {0: "2g.10gb"}}, share=[{"memory_unit": "1GiB"}])
    assert sorted(len(group["Instances"]) for group in cluster.groups(node).values()) == [9, 22]
    (ten,) = cluster.run_example("share-by-memory", 1)
    assert uuids(cluster, ten) == [node.gpus.uuid(0)]
    assert cluster.environment(ten)["NOMAD_GPU_MEMORY_MIB"] == "10240"
    assert not cluster.can_place(job("too-much", units(13)))
    assert cluster.can_place(job("by-index", units(12, rule("index", "=", "0"))))
    assert not cluster.can_place(job("by-index", units(12, rule("index", "=", "1:0"))))
    (instance,) = node.gpus.mig_uuids(1)
    (pinned,) = cluster.run(
        job("pinned", units(2, rule("uuid", "=", instance), rule("index", "=", "1:0")))
    )
    assert uuids(cluster, pinned) == [instance]

    cluster.on_gpu(pinned, 3000)
    cluster.wait_for_log(node, "3000 MiB of GPU 1:0, over its budget of 2048 MiB")
    assert "3000 / 2048 MiB" in cluster.cli("alloc", "status", pinned["ID"])
    assert cluster.untouched(pinned)


def test_a_config_change_stops_nothing_and_books_nothing_twice(cluster):
    node = cluster.node("l4", "l4")
    (old,) = cluster.run(job("old", device()))
    (taken,) = granted(old)
    (free,) = {node.gpus.uuid(0), node.gpus.uuid(1)} - {taken}
    cluster.restart(node, share=[{"replicas": 2}])
    cluster.wait_for_healthy(node, [f"{free}::1-of-2", f"{free}::2-of-2"])
    assert "still waits for old.main[0]" in cluster.command(node, "uncordon", "all").stderr

    cluster.run(job("new", REPLICA, count=3), count=2)
    cluster.wait_for_status(node, "sharing changed")
    assert cluster.untouched(old)
    cluster.stop("old")
    cluster.running("new", 3)
    assert not cluster.history(node, "stop")


def daemon_pid(node, uuid):
    pipes = Daemon(str(node.folder / "state"), uuid).pipes
    return int((pipes / "nvidia-cuda-mps-control.pid").read_text())


def test_mps_outlives_restarts_and_ends_after_its_last_holder(cluster):
    config = {"share": [{"replicas": 2, "mps": True}]}
    node = cluster.node("l4", **config)
    (web,) = cluster.run(job("web", REPLICA))
    cluster.on_gpu(web, 500, mps=True)
    daemon = daemon_pid(node, node.gpus.uuid(0))
    os.kill(cluster.plugin_pid(node), signal.SIGKILL)
    cluster.restart(node, **config)
    cluster.wait_for_status(node, "500 / 11282 MiB")
    assert daemon_pid(node, node.gpus.uuid(0)) == daemon

    cluster.restart(node)
    cluster.wait_for_status(node, "had it as 2 replicas under MPS")
    assert is_running(daemon)
    assert cluster.untouched(web)
    cluster.stop("web")
    cluster.wait_for_healthy(node, [node.gpus.uuid(0)])
    assert not is_running(daemon)
    assert node.gpus.read().cards[0].compute_mode == 0


def host_pid(cluster, allocation):
    """A task in its own pid namespace does not know it."""
    mark = f"NOMAD_ALLOC_ID={allocation['ID']}"
    cluster.environment(allocation)
    return wait_until("the task", lambda: processes_with("sleep\x003600", mark))[0]


REACH_MPS = '[ -w "$CUDA_MPS_PIPE_DIRECTORY/control" ] && echo REACHED=1; '


@needs_root
def test_an_exec_task_reaches_mps_unprivileged_and_other_shares_keep_their_volumes(
    cluster, open_folder
):
    (open_folder / "marker").touch()
    settings = with_exec()
    settings["client"]["host_volume"] = [{"data": [{"path": str(open_folder)}]}]
    share = [{"match": ["0:0"], "replicas": 2, "mps": True}, {"replicas": 2}]
    node = cluster.node("a100", mig={0: HALVES}, settings=settings, share=share)
    script = f"{REACH_MPS}[ -e /data/marker ] && echo VOLUME=1; {REPORT}"
    for name, mps in (("limited", "true"), ("sliced", "false"), ("displaced", "true")):
        wants = device(rule("mps", "=", mps), name="nvidia/gpu-shared")
        volumes = {"Volumes": {"data": {"Name": "data", "Type": "host", "Source": "data"}}}
        spec = job(name, wants, driver="exec", script=script, group=volumes)
        mount = {"Volume": "data", "Destination": "/data"}
        spec["TaskGroups"][0]["Tasks"][0] |= {
            "User": "nobody",
            "VolumeMounts": [] if name == "limited" else [mount],
            "KillTimeout": 1,
        }
        cluster.submit(spec)
    (limited,), (sliced,) = cluster.running("limited"), cluster.running("sliced")
    assert "REACHED" in cluster.environment(limited)
    assert "VOLUME" in cluster.environment(sliced)
    wait_until("the refusal", lambda: "displaced.main[0]" in cluster.failures())
    refused = cluster.cli("alloc", "status", cluster.allocations("displaced")[0]["ID"])
    assert "a task under MPS cannot have a volume_mount" in refused
    cluster.stop("displaced")

    node.gpus.start_process(0, host_pid(cluster, limited), 777, slot=0, mps=True)
    cluster.wait_for_status(node, "777 / 9984 MiB")
    cluster.command(node, "mig", "apply", "--gpu", "0", "--layout", "off", "--force", "--yes")
    assert not list((node.folder / "state/mps").iterdir())


def test_a_container_reaches_mps_and_its_memory_is_attributed(docker, cluster):
    share = [{"memory_unit": "2GiB", "mps": True}]
    node = cluster.node("l4", settings=docker.settings, share=share)
    container = {"image": docker.image, "network_mode": "none"}
    spec = job("docker", units(1), 1, "docker", REACH_MPS + REPORT, container)
    # Docker would refuse the mounts if they came with both blocks.
    spec["TaskGroups"][0]["Tasks"][0]["Resources"]["Devices"] *= 2
    spec["TaskGroups"][0]["Tasks"][0] |= {"User": "1000", "KillTimeout": 1}
    (allocation,) = cluster.run(spec)
    env = cluster.environment(allocation)
    assert (env["REACHED"], env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"]) == ("1", "0=4096M")
    node.gpus.start_process(0, host_pid(cluster, allocation), 777, mps=True)
    cluster.wait_for_status(node, "777 / 4096 MiB")
