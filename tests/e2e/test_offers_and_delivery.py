"""What a node offers, how jobs choose among it, and what their tasks are given."""

import re

from support.cluster import A100, HALVES, device, granted, job, only, rule
from support.drivers import needs_root, with_exec
from support.processes import REPOSITORY

from nomad_gpu.sim.nomad.agent import wait_until

MIG_GROUP = f"{A100} MIG 3g.20gb"


def test_a_node_offers_three_gpus_and_two_instances_and_hands_out_the_right_ones(cluster):
    node = cluster.node(*["a100"] * 4, mig={3: HALVES})
    gpus, halves = [node.gpus.uuid(index) for index in range(3)], node.gpus.mig_uuids(3)

    groups = cluster.groups(node)
    offered = {name: [each["ID"] for each in group["Instances"]] for name, group in groups.items()}
    assert offered == {A100: gpus, MIG_GROUP: halves}
    assert {(group["Vendor"], group["Type"]) for group in groups.values()} == {("nvidia", "gpu")}

    (second,) = cluster.run(job("second-half", device(only(halves[1]))))
    env = cluster.environment(second)
    assert env["NVIDIA_VISIBLE_DEVICES"] == env["NOMAD_GPU_UUIDS"] == halves[1]
    assert env["NOMAD_GPU_DOCKER_DEVICE"] == "device=3:1"
    assert env["CUDA_VISIBLE_DEVICES"] == halves[1]

    (three,) = cluster.run(job("three", device(name=f"nvidia/gpu/{A100}", count=3)))
    assert cluster.environment(three)["NOMAD_GPU_DOCKER_DEVICE"] == "device=0,1,2"
    assert not cluster.can_place(job("parent", device(rule("mig", "=", "false"))))

    status = cluster.wait_for_status(node, "0 / 19968 MiB")
    assert re.search(rf"{A100}\[{gpus[0]}\] +518 / 40960 MiB", status)
    details = cluster.wait_for_status(node, "Power usage", "-stats")
    assert len(re.findall(r"Power usage += 60 / 400 W", details)) == 5
    assert len(re.findall(r"GPU utilization += N/A", details)) == 2
    line = re.compile(rf"{MIG_GROUP}\[{halves[1]}\] +0 / 19968 MiB")
    wait_until("alloc stats", lambda: line.search(cluster.cli("alloc", "status", second["ID"])))
    assert "Memory state" in cluster.cli("alloc", "status", "-stats", second["ID"])


def test_constraints_and_affinities_work_on_every_attribute(cluster):
    node = cluster.node("a100", "t4", "h100", mig={2: {0: "1g.10gb+me", 4: "1c.3g.40gb"}})
    fits = [
        ("memory", ">=", "40 GiB"),
        ("power", "=", "70 W"),
        ("bar1", ">", "1 GiB"),
        ("cores_clock", ">", "1.9 GHz"),
        ("memory_clock", "=", "5001 MHz"),
        ("pci_bandwidth", ">=", "32768 MB/s"),
        ("driver_version", "version", ">= 580.0"),
        ("display_state", "=", "Disabled"),
        ("persistence_mode", "=", "Enabled"),
        ("compute_capability", ">=", "9"),
        ("compute_capability", "<", "7.6"),
        ("mig", "=", "true"),
        ("mig_profile", "=", "1g.10gb+me"),
        ("mig_profile", "=", "1c.3g.40gb"),
        ("healthy_devices", "=", "3"),
    ]
    misses = [("memory", ">", "40 GiB"), ("compute_capability", ">", "9.0"), ("power", "<", "70 W")]
    for constraint in fits + misses:
        placed = cluster.can_place(job("probe", device(rule(*constraint))))
        assert placed == (constraint in fits), constraint

    by_model = {**rule("memory", "=", "Tesla T4", Weight=100), "LTarget": "${device.attr.model}"}
    (preferred,) = cluster.run(job("t4", device(affinities=[by_model])))
    assert granted(preferred) == [node.gpus.uuid(1)]
    (avoided,) = cluster.run(
        job("whole", device(affinities=[rule("mig", "=", "true", Weight=-100)]))
    )
    assert granted(avoided) == [node.gpus.uuid(0)]


def test_the_index_strategy_gives_indexes_and_the_cuda_variable_gives_uuids(cluster):
    config = {"device_id_strategy": "index"}
    node = cluster.node("l4", "a100", mig={1: HALVES}, **config)
    (both,) = cluster.run(job("both", device(name=f"nvidia/gpu/{MIG_GROUP}", count=2)))
    env = cluster.environment(both)
    assert env["NVIDIA_VISIBLE_DEVICES"] == "1:0,1:1"
    assert env["CUDA_VISIBLE_DEVICES"] == ",".join(node.gpus.mig_uuids(1))


@needs_root
def test_exec_task_can_open_the_nodes_of_its_instance_and_has_no_others(cluster):
    node = cluster.node(*["a100"] * 4, mig={3: HALVES}, settings=with_exec())
    script = "ls /dev/nvidia* ; (: </dev/nvidia0) 2>&1; env; echo DONE=1; sleep 3600"
    second = device(only(node.gpus.mig_uuids(3)[1]))
    (allocation,) = cluster.run(job("exec", second, driver="exec", script=script))

    output = cluster.output(allocation, "DONE=1")
    listed = set(re.findall(r"^(?:/dev/)?(nvidia[\w-]*)$", output, re.MULTILINE))
    # GPU 3 has minor 0, and its second half is GPU instance 2.
    caps = {"nvidia-cap21", "nvidia-cap22"}
    assert listed == {"nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", *caps}
    # The open got past the cgroup, to find no driver behind a simulated node.
    # Before 1.8.1, Nomad's own cgroup bars a plugin's nodes.
    assert ("No such device" if cluster.version() >= (1, 8, 1) else "not permitted") in output
    assert "CUDA_VISIBLE_DEVICES" not in output
    assert ("let an exec task" in cluster.command(node, "doctor").stdout) == (
        cluster.version() < (1, 8, 1)
    )

    cluster.cli(
        "job", "run", "-detach", str(REPOSITORY / "example-jobs/exec-mig-profile.nomad.hcl")
    )
    (example,) = wait_until("the example", lambda: cluster.allocations("exec-mig-profile"))
    assert "device=3:0" in cluster.output(example, "nvidiactl")

    (node.gpus.root / "dev/nvidia-uvm").unlink()
    said = " ".join(cluster.command(node, "doctor").stdout.split())
    assert "exec its tasks are refused: /dev/nvidia-uvm does not exist" in said
    cluster.submit(job("refused", device(), driver="exec"))
    wait_until("the refusal", lambda: "refused.main[0]" in cluster.failures())
