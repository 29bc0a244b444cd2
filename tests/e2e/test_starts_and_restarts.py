"""Starts, crashes and restarts under a real agent."""

import os
import signal

import pytest
from support.cluster import A100, HALVES, device, granted, job
from support.processes import children, is_running

from nomad_gpu.errors import RefusedError
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code


def test_jobs_keep_their_devices_through_crashes_and_agent_restarts(cluster):
    node = cluster.node("a100", "a100", mig={1: HALVES})
    (first,) = cluster.run(job("first", device(name=f"nvidia/gpu/{A100}")))
    task = cluster.environment(first)["PID"]

    plugin = cluster.plugin_pid(node)
    (child,) = children(plugin)
    os.kill(plugin, signal.SIGKILL)
    wait_until("the NVML child to end", lambda: not is_running(child))
    wait_until("a new plugin", lambda: cluster.plugin_pid(node) != plugin)
    cluster.run(job("after-crash", device()))

    for how in (signal.SIGKILL, signal.SIGINT):
        plugin = cluster.plugin_pid(node)
        family = [plugin, *wait_until("NVML", lambda plugin=plugin: children(plugin))]
        node.stop(how)
        wait_until("the plugin to end", lambda family=family: not any(map(is_running, family)))
        cluster.start_client(node)

    cluster.run(job("after-restart", device()))
    assert not cluster.can_place(job("one-too-many", device()))
    assert is_running(task)
    assert [each["ID"] for each in cluster.allocations("first")] == [first["ID"]]


def test_a_held_gpu_that_the_driver_renames_is_not_given_to_a_second_job(cluster):
    """Nomad counts use by the group's name, so under a new name it takes the GPU for free."""
    node = cluster.node("h100", start=False)
    gpu = node.gpus.uuid(0)
    node.gpus.change(0, name="NVIDIA H100 PCIe")
    cluster.start_client(node)
    (first,) = cluster.run(job("first", device(name="nvidia/gpu/NVIDIA H100 PCIe")))
    # Already waiting, so that it would take the GPU if that were offered for only a moment.
    cluster.submit(job("second", device()))
    cluster.wait_until_blocked("second")

    node.stop()
    node.gpus.change(0, name="NVIDIA H100")
    cluster.start_client(node)
    wait_until("the new name", lambda: "NVIDIA H100" in cluster.groups(node))
    assert not cluster.instances(node)[gpu]["Healthy"]
    assert not cluster.can_place(job("second", device()))
    cluster.wait_until_blocked("second")
    assert cluster.allocations("second") == []
    assert cluster.untouched(first)

    cluster.stop("first")
    (second,) = cluster.running("second")
    assert granted(second) == [gpu]
    assert [each["ID"] for each in cluster.allocations("second")] == [second["ID"]]


def test_hashicorps_config_and_job_work_under_its_name(cluster):
    node = cluster.node("a100", "a100", start=False)
    (node.plugin_dir / "nomad-gpu").unlink()
    (node.config_dir / "gpu.json").unlink()
    (node.plugin_dir / "nomad-device-nvidia").write_text("the binary")
    (node.config_dir / "nvidia.hcl").write_text(f"""
        plugin "nomad-device-nvidia" {{
          config {{
            enabled            = true
            ignored_gpu_ids    = ["{node.gpus.uuid(0)}", "GPU-fef8089b"]
            fingerprint_period = "1m"
            state_dir          = "{node.folder}/state"  # only so that the test stays in its folder
          }}
        }}""")
    cluster.command(node, "install", "--name", "nomad-device-nvidia", "--force")
    cluster.start_client(node)

    (allocation,) = cluster.run(job("old", device(name=f"nvidia/gpu/{A100}")))
    assert granted(allocation) == [node.gpus.uuid(1)]
    assert cluster.environment(allocation)["NVIDIA_VISIBLE_DEVICES"] == node.gpus.uuid(1)
    lines = node.log.read_text().splitlines()
    assert [line for line in lines if "[WARN]" in line and "GPU-fef8089b" in line]
    assert [line for line in lines if "[INFO]" in line and "offering 1 device of" in line]

    # Use is counted by these four, so they are what carries allocations across a swap.
    (grant,) = allocation["AllocatedResources"]["Tasks"]["main"]["Devices"]
    assert grant == {
        "Vendor": "nvidia",
        "Type": "gpu",
        "Name": A100,
        "DeviceIDs": granted(allocation),
    }


def test_a_bad_value_stops_the_agent_and_names_the_key(cluster):
    with pytest.raises(RefusedError, match='device_delivery = "cdi": must be "runtime" or "nodes"'):
        cluster.node("l4", device_delivery="cdi")


def test_a_waiting_job_starts_when_the_driver_appears(cluster):
    node = cluster.node("l4", start=False)
    with node.gpus.edit() as machine:
        machine.start_error = Code.DRIVER_NOT_LOADED
    cluster.start_client(node)
    cluster.submit(job("early", device()))
    assert cluster.groups(node) == {}

    with node.gpus.edit() as machine:
        machine.start_error = 0
    assert granted(cluster.running("early")[0]) == [node.gpus.uuid(0)]
    assert node.log.read_text().count("kernel module is not loaded") == 1
