"""One GPU of many is switched, reset or repaired, and no other GPU's job notices."""

import os

from support.cluster import HALVES, device, granted, job, only, quick
from support.gpus import kept_open, needs_hiding
from support.processes import is_running

from nomad_gpu.sim.nomad.agent import wait_until

pytestmark = needs_hiding


def test_one_a100_of_four_goes_to_mig_and_back_beside_a_job(cluster):
    node = cluster.node(*["a100"] * 4)
    gpus = node.gpus
    (web,) = cluster.run(job("web", device(only(gpus.uuid(3)))))
    pid = cluster.on_gpu(web)
    cluster.command(node, "mig", "apply", "--gpu", "1", "--layout", "3g.20gb:2", "--yes")
    (small,) = cluster.run(job("small", device(only(gpus.mig_uuids(1)[1]))))
    assert cluster.environment(small)["NOMAD_GPU_DOCKER_DEVICE"] == "device=1:1"
    cluster.stop("small")
    cluster.command(node, "mig", "apply", "--gpu", "1", "--layout", "off", "--yes")
    cluster.wait_for_healthy(node, map(gpus.uuid, range(4)))
    assert is_running(pid)
    assert cluster.untouched(web)


def test_the_job_beside_a_drained_gpu_that_leaves_the_bus_is_not_stopped(cluster):
    node = cluster.node("l4", "l4", health={"on_fault": "evict"})
    good = node.gpus.uuid(1)
    (web,) = cluster.run(job("web", device(only(good))))
    cluster.command(node, "drain", "0")
    node.gpus.unplug(0)
    cluster.wait_for_status(node, "no longer lists it")
    assert cluster.healthy(node) == {good}
    assert not cluster.history(node, "fault")
    assert cluster.untouched(web)
    cluster.stop("web")
    (second,) = cluster.run(job("second", device()))
    assert cluster.environment(second)["NOMAD_GPU_DOCKER_DEVICE"] == "device=0"


def test_reset_moves_the_job_and_names_a_blocker_first(cluster):
    node = cluster.node("a100", "l4", mig={0: HALVES})
    gpus, instances = node.gpus, node.gpus.mig_uuids(0)
    (witness,) = cluster.run(job("witness", device(only(gpus.uuid(1)))))
    (web,) = cluster.run(job("web", device(only(instances[0]))))
    cluster.on_gpu(web)
    gpus.xid(0, 119)
    with kept_open(gpus, 0):
        assert f"(pid {os.getpid()})" in cluster.command(node, "reset", "0", "-y", status=1).stderr
    (module := gpus.root / "sys/module/nvidia_drm").mkdir()
    assert "nvidia_drm" in cluster.command(node, "reset", "0", "-y", status=1).stderr
    module.rmdir()
    assert "Add --yes" in cluster.command(node, "reset", "0", status=1).stderr
    assert cluster.untouched(web)

    cluster.command(node, "reset", "0", "--yes")
    assert granted(cluster.running("web", besides=[web])[0]) == [instances[0]]
    assert cluster.untouched(witness)
    assert not cluster.failures()


def test_repair_resets_once_for_each_fault_and_then_gives_up(cluster):
    node = cluster.node("h100", "h100", "l4", health={"on_fault": "repair"})
    gpus = node.gpus
    (web,) = cluster.run(job("web", device(only(gpus.uuid(0))), group=quick()))
    gpus.change(1, reset_cures=False)
    gpus.crash_firmware(1)
    gpus.xid(2, 79)  # which no reset cures
    for count in (1, 2, 3):
        gpus.crash_firmware(0)
        wait_until("the repair", lambda n=count: len(cluster.history(node, "repair")) == n, 150)
        if count == 1:
            cluster.running("web", besides=[web])
            cluster.stop("web")
    gpus.crash_firmware(0)
    wait_until("it to give up", lambda: cluster.history(node, "repair-given-up"))
    assert [card.resets for card in gpus.read().cards] == [3, 1, 0]
    cluster.wait_for_healthy(node, [])


def test_repair_waits_for_the_job_on_a_sound_instance(cluster):
    node = cluster.node("a100", mig={0: HALVES}, health={"on_fault": "repair"})
    instances = node.gpus.mig_uuids(0)
    (neighbour,) = cluster.run(job("neighbour", device(only(instances[1]))))
    node.gpus.xid(0, 95, slot=0)
    cluster.wait_for_log(node, "the repair of GPU 0 waits for neighbour")
    assert cluster.untouched(neighbour)
    with kept_open(node.gpus, 0):  # which delays the repair, and does not use it up
        cluster.stop("neighbour")
        cluster.wait_for_log(node, "the repair of GPU 0 has to wait")
    wait_until("the repair", lambda: cluster.history(node, "repair"))
    cluster.wait_for_healthy(node, instances)
    assert not cluster.history(node, "stop")


def test_a_process_that_fills_a_held_gpu_is_its_job_s_own_business(cluster, sleeper):
    node = cluster.node("l4", "l4", health={"on_fault": "evict"})
    gpus = node.gpus
    (web,) = cluster.run(job("web", device(only(gpus.uuid(0)))))
    for index in (0, 1):  # as when a task starts a container of its own
        gpus.start_process(index, sleeper.pid, 20000)
    cluster.wait_for_status(node, f"sleep (pid {sleeper.pid}) holds most of its memory")
    cluster.wait_for_healthy(node, [gpus.uuid(0)])
    assert len(cluster.history(node, "fault")) == 1
    assert cluster.untouched(web)
