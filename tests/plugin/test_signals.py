"""A GPU that would fail its job is not offered, and a good one is never faulted."""

import json
import subprocess
import time

import pytest
from support.cluster import HALVES
from support.gpus import set_machine, stalled
from support.processes import is_running, nomad_gpu
from support.timers import set_timers

from nomad_gpu.nvidia.session import DriverTimers
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code
from nomad_gpu.state.store import Store

pytestmark = pytest.mark.usefixtures("config_file")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ({"kernel_error": Code.RESET_REQUIRED}, "NVML error 16"),
        ({"errors": {"nvmlDeviceGetMigMode": 16, "nvmlDeviceGetMemoryInfo": 16}}, "NVML error 16"),
        ({"kernel_error": Code.UNKNOWN}, "keep failing (NVML error 999)"),
        ({"kernel_error": Code.GPU_IS_LOST}, "GPU is lost"),
    ],
)
def test_errors_of_an_old_driver_are_faults(simulate, launch, damage, reason):
    gpus = simulate("h100", "h100")
    set_machine(gpus, driver_version="535.183.01")
    plugin = launch(gpus)
    plugin.devices()
    gpus.change(0, **damage)
    assert reason in plugin.reason(gpus.uuid(0))
    assert list(plugin.groups()) == ["NVIDIA H100 80GB HBM3"]
    assert "FAULTY" in nomad_gpu("health", status=1).stdout
    assert not plugin.was_ever_unhealthy(gpus.uuid(1))


def test_a_gpu_that_needs_a_reset_from_the_start_can_be_reset(simulate, launch):
    gpus = simulate("h100")
    gpus.change(0, kernel_error=Code.RESET_REQUIRED)
    plugin = launch(gpus)
    assert plugin.healthy() == set()
    nomad_gpu("reset", "0", "--force")
    plugin.wait_for_healthy([gpus.uuid(0)])


def test_a_stall_holds_up_no_other_fault_and_leaves_nothing_unstored(simulate, launch, tmp_path):
    gpus = simulate("l4", "l4")
    set_timers(gpus, DriverTimers(query=600))  # so that it lasts, however slow this test is
    plugin = launch(gpus)
    plugin.stats()

    def is_stuck():
        return plugin.stats()[gpus.uuid(0)].timestamp.ToMilliseconds() / 1000 < time.time() - 1.5

    gpus.change(0, hung=True)
    wait_until("the monitor to meet the stall", is_stuck)
    gpus.xid(1, 48)
    plugin.wait_for_healthy([gpus.uuid(0)])
    assert plugin.reserve(gpus.uuid(0)).envs
    stored = Store(tmp_path / "state").read_observed
    wait_until("the reservation to be stored", lambda: gpus.uuid(0) in stored().handovers)
    assert "FAULTY" in nomad_gpu("health", status=1).stdout
    assert is_stuck()
    plugin.process.kill()
    plugin.process.wait()
    gpus.change(0, hung=False)
    assert launch(gpus).healthy() == {gpus.uuid(0)}


def test_a_stall_of_6_seconds_costs_nothing(simulate, launch, history):
    gpus = simulate("l4", "l4")
    plugin = launch(gpus)
    plugin.stats()
    with stalled(gpus, 0, seconds=6):
        gpus.xid(1, 48)
    plugin.wait_for_healthy([gpus.uuid(0)])
    gpus.change(0, kernel_error=Code.UNKNOWN)  # as the driver answers once it has given up
    plugin.await_samples(3)
    gpus.change(0, kernel_error=0)
    plugin.await_samples(12)
    assert not plugin.was_ever_unhealthy(gpus.uuid(0))
    assert len(history("fault")) == 1


def test_an_ecc_count_from_before_the_first_look_is_a_baseline(simulate, launch):
    gpus = simulate("h100")
    gpus.change(0, uncorrectable_errors=3)
    plugin = launch(gpus)
    assert plugin.healthy() == {gpus.uuid(0)}
    gpus.change(0, uncorrectable_errors=4)
    assert "uncorrectable ECC error" in plugin.reason(gpus.uuid(0))


def test_a_fabric_that_stays_unregistered(simulate, launch):
    gpus = simulate("h100", "h100", "h100")
    for index, state in enumerate((1, 2, 0)):
        gpus.change(index, fabric_state=state)
    plugin = launch(gpus)
    assert len(plugin.healthy()) == 3
    plugin.wait_for_healthy([gpus.uuid(2)])
    assert "nvidia-fabricmanager" in nomad_gpu("health", status=1).stdout
    gpus.change(0, fabric_state=3)
    plugin.wait_for_healthy([gpus.uuid(0), gpus.uuid(2)])
    plugin.close()
    assert len(launch(gpus, health={"ignore_signals": ["fabric"]}).healthy()) == 3


def test_an_a100_board_whose_fabric_manager_is_down(simulate, launch):
    gpus = simulate("a100")
    gpus.change(0, fabric_state=1)  # which an A100 shows to CUDA, but not to NVML
    (gpus.root / "proc/driver/nvidia-nvswitch/devices/0000:c4:00.0").mkdir(parents=True)
    plugin = launch(gpus)
    assert len(plugin.healthy()) == 1
    plugin.wait_for_healthy([])
    assert "nvidia-fabricmanager" in nomad_gpu("health", status=1).stdout
    gpus.change(0, fabric_state=3)
    with subprocess.Popen(["/usr/bin/nv-fabricmanager"], executable="cat", stdin=subprocess.PIPE):
        plugin.wait_for_healthy([gpus.uuid(0)])


def test_cuda_is_tried_again_where_nothing_else_shows_that_the_fabric_is_up(simulate, launch):
    gpus = simulate("a100")
    set_timers(gpus, DriverTimers(cuda_again=1))
    gpus.change(0, fabric_state=1)
    (gpus.root / "proc/driver/nvidia-nvswitch/devices/0000:c4:00.0").mkdir(parents=True)
    plugin = launch(gpus, fingerprint_period="1h")
    plugin.wait_for_healthy([])
    gpus.change(0, fabric_state=3)  # as by a Fabric Manager whose process the plugin cannot see
    plugin.wait_for_healthy([gpus.uuid(0)])


def test_a_compute_mode_that_rules_out_the_work(simulate, launch):
    gpus = simulate("l4", "l4", "l4")
    for index, mode in enumerate((2, 3, 3)):
        gpus.change(index, compute_mode=mode)
    share = [{"match": ["2"], "replicas": 2}]
    plugin = launch(gpus, share=share)
    assert plugin.healthy() == {gpus.uuid(1)}
    assert "PROHIBITED" in plugin.reason(gpus.uuid(0))
    assert "nvidia-smi -i 2 -c DEFAULT" in nomad_gpu("health", status=1).stdout
    gpus.change(0, compute_mode=0)
    plugin.wait_for_healthy([gpus.uuid(0), gpus.uuid(1)])
    plugin.close()
    ignoring = launch(gpus, share=share, health={"ignore_signals": ["compute_mode"]})
    assert len(ignoring.healthy()) == 4


def test_a_foreign_process_that_fills_a_free_device_is_named(simulate, launch, sleeper):
    gpus = simulate("a100", "l4", "l4", mig={0: HALVES})
    gpus.start_process(0, sleeper.pid, 15000, slot=1)
    gpus.start_process(1, sleeper.pid, 5000)
    env = {"NOMAD_ALLOC_ID": "5456bd7a-9fc0-c0dd-6131-cbee77f57577"}
    with subprocess.Popen(["/bin/sleep", "600"], env=env) as task:
        gpus.start_process(2, task.pid, 20000)
        try:
            assert "holds most of its memory" in nomad_gpu("health", status=1).stdout
            ignoring = launch(gpus, health={"ignore_signals": ["foreign_process"]})
            assert len(ignoring.healthy()) == 4
            ignoring.close()
            plugin = launch(gpus)
            assert plugin.healthy() == {gpus.mig_uuids(0)[0], gpus.uuid(1), gpus.uuid(2)}
        finally:
            task.kill()
    assert f"sleep (pid {sleeper.pid})" in plugin.reason(gpus.mig_uuids(0)[1])
    assert is_running(sleeper.pid)
    sleeper.kill()
    wait_until("it to return", lambda: len(plugin.healthy()) == 4)


def test_what_only_slows_a_gpu_is_a_warning(simulate, launch):
    gpus = simulate("h100", "a100", "l4", mig={1: HALVES})
    gpus.change(1, remap_pending=True)
    gpus.change(2, vgpu_licensed=False, persistence=False)
    plugin = launch(gpus)
    plugin.devices()
    gpus.change(0, power_brake=True)
    wait_until("the warning", lambda: plugin.logged("GPU 0 is slowed down by its power brake"))
    assert len(plugin.healthy()) == 4
    described = json.loads(nomad_gpu("health", "--json").stdout)["gpus"]
    for gpu, words in zip(described, ("power brake", "row remap", "licence"), strict=True):
        assert words in gpu["warnings"][0]
    checks = json.loads(nomad_gpu("doctor", "--json", status=1).stdout)["checks"]
    warnings = [check for check in checks if (check["name"], check["result"]) == ("gpus", "warn")]
    assert len(warnings) == 4
    assert "persistence mode is off on GPU 2" in warnings[-1]["finding"]


@pytest.mark.parametrize(
    ("driver", "errors", "reason"),
    [
        ("580.95.05", {"nvmlDeviceGetComputeRunningProcesses_v3": 4}, "does not list"),
        ("535.54.03", {}, "garbles process lists"),
        ("470.256.02", {}, None),
    ],
)
def test_budgets_that_cannot_be_checked_are_named(
    simulate, launch, config_file, driver, errors, reason
):
    gpus = simulate("t4")
    set_machine(gpus, driver_version=driver)
    gpus.change(0, errors=errors)
    config_file(share=[{"replicas": 2}])
    plugin = launch(gpus, share=[{"replicas": 2}])
    assert len(plugin.healthy()) == 2
    said = [line["@message"] for line in plugin.logged("are not checked")]
    assert [reason in each for each in said] == ([True] if reason else [])
    assert ("are not checked" in nomad_gpu("doctor", "--json", status=1).stdout) == bool(reason)


def test_a_gpu_with_no_dev_node_is_not_offered_by_nodes(simulate, launch, config_file):
    gpus = simulate("3090ti")
    gpus.change(0, errors={"nvmlDeviceGetMinorNumber": Code.NOT_SUPPORTED})  # as on WSL2
    config_file(device_delivery="nodes")
    assert 'device_delivery = "runtime"' in nomad_gpu("doctor", status=1).stdout
    assert "gives no /dev node" in launch(gpus, device_delivery="nodes").reason(gpus.uuid(0))
