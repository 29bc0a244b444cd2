"""Shares and MPS with no Nomad API in reach."""

import os
import signal
import subprocess

import grpc
import pytest
from support.cluster import HALVES
from support.gpus import set_machine
from support.processes import is_running, nomad_gpu

from nomad_gpu.nvidia.mps_control import LARGEST_LOG, Daemon
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code

HALF = [{"replicas": 2}]
MPS = [{"replicas": 2, "mps": True}]


def halves(uuid, prefix=""):
    return [f"{uuid}::{prefix}{number}-of-2" for number in (1, 2)]


def test_ids_are_stable_and_a_change_waits_for_uncordon(simulate, launch, config_file):
    gpus = simulate("l4")
    for _ in range(2):
        plugin = launch(gpus, share=HALF)
        assert plugin.healthy() == set(halves(gpus.uuid(0)))
        nomad_gpu("uncordon", "0")
        plugin.close()

    config_file()
    plugin = launch(gpus)
    assert "had it as 2 replicas" in plugin.devices()[gpus.uuid(0)].health_description
    for refused in (gpus.uuid(0), halves(gpus.uuid(0))[0]):
        with pytest.raises(grpc.RpcError):
            plugin.reserve(refused)
    assert "Uncordoned GPU 0" in nomad_gpu("uncordon", "0").stdout
    plugin.wait_for_healthy([gpus.uuid(0)])
    plugin.close()
    assert launch(gpus, share=HALF).healthy() == set()  # that uncordon is used up


def test_an_allocation_from_another_plugin_holds_back_the_shares(simulate, launch):
    gpus = simulate("l4", "l4")
    env = {"NOMAD_ALLOC_ID": "5456bd7a-9fc0-c0dd-6131-cbee77f57577"}
    with subprocess.Popen(["/bin/sleep", "600"], env=env) as task:
        gpus.start_process(0, task.pid, 100)
        healthy = launch(gpus, share=HALF).healthy()
        task.kill()
    assert healthy == set(halves(gpus.uuid(1)))


def test_hints_can_be_turned_off_and_plain_shares_mount_nothing(simulate, launch):
    gpus = simulate("l4", "t4")
    plugin = launch(
        gpus, share=[{"match": ["*l4"], "replicas": 2, "framework_hints": False}, *HALF]
    )
    quiet, hinted = (plugin.reserve(halves(gpus.uuid(index))[0]) for index in (0, 1))
    assert set(hinted.envs) - set(quiet.envs) == {
        f"NOMAD_GPU_UUID_{gpus.uuid(1).replace('-', '_')}",
        "TF_FORCE_GPU_ALLOW_GROWTH",
        "XLA_PYTHON_CLIENT_PREALLOCATE",
    }
    assert not hinted.mounts


@pytest.fixture
def with_mps(open_folder, launch, config_file):
    """The folder comes first, so that it is removed only once the plugins have ended."""

    def start(gpus, share=MPS):
        config = {"state_dir": str(open_folder), "share": share}
        config_file(**config)
        return launch(gpus, **config)

    return start


def pid_of(folder, uuid):
    return int((Daemon(str(folder), uuid).pipes / "nvidia-cuda-mps-control.pid").read_text())


def test_mps_sets_limits_and_refuses_what_it_cannot_serve(simulate, with_mps, open_folder):
    gpus = simulate("l4", "l4", "t4")
    plugin = with_mps(gpus, [{"match": ["2"], "memory_unit": "256MiB", "mps": True}, *MPS])
    wait_until("the daemons", lambda: len(plugin.healthy()) == len(plugin.devices()))
    first, second = (halves(gpus.uuid(index), "mps-")[0] for index in (0, 1))
    env = plugin.reserve(first).envs
    assert env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "50"
    assert env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=11282M"
    log = (Daemon(str(open_folder), gpus.uuid(0)).folder / "log/control.log").read_text()
    assert "set_default_device_pinned_mem_limit 0 11282M" in log
    assert [card.compute_mode for card in gpus.read().cards] == [3, 3, 3]

    with pytest.raises(grpc.RpcError, match="only one device under MPS"):
        plugin.reserve(first, second)
    with pytest.raises(grpc.RpcError, match="256 MiB is too little"):
        plugin.reserve(f"{gpus.uuid(2)}::mps-256mib-1")


def test_a_dead_daemon_makes_its_shares_unhealthy_until_it_is_back(simulate, with_mps, open_folder):
    gpus = simulate("a100", mig={0: HALVES})
    first, second = gpus.mig_uuids(0)
    plugin = with_mps(gpus)
    plugin.wait_for_healthy(halves(first, "mps-") + halves(second, "mps-"))
    program = gpus.root / "usr/bin/nvidia-cuda-mps-control"
    working = program.read_text()
    program.write_text(working.replace("exec ", '[ "$1" = -d ] && exit 1\nexec '))
    os.kill(pid_of(open_folder, first), signal.SIGKILL)
    plugin.wait_for_healthy(halves(second, "mps-"))
    wait_until("the reason", lambda: plugin.logged("MPS cannot start"))

    program.write_text(working)
    plugin.wait_for_healthy(halves(first, "mps-") + halves(second, "mps-"))


@pytest.mark.parametrize("running", [True, False])
def test_a_drain_stops_mps_and_restores_the_mode_it_found(simulate, with_mps, open_folder, running):
    gpus = simulate("l4")
    with gpus.edit() as machine:
        machine.cards[0].compute_mode = 2
    plugin = with_mps(gpus)
    plugin.wait_for_healthy(halves(gpus.uuid(0), "mps-"))
    daemon = pid_of(open_folder, gpus.uuid(0))
    if not running:
        plugin.close()
    assert "allocations may remain" in nomad_gpu("drain", "all", "--force", status=1).stderr
    assert not is_running(daemon)
    assert not gpus.is_open("driver")
    assert gpus.read().cards[0].compute_mode == 2


def test_mps_says_when_tasks_could_not_reach_it(simulate, with_mps, open_folder):
    open_folder.chmod(0o700)
    plugin = with_mps(simulate("l4"))
    plugin.devices()
    wait_until("the reason", lambda: plugin.logged(f"chmod o+x {open_folder}"))
    assert plugin.healthy() == set()


@pytest.mark.parametrize("driver", ["535.261.03", "550.163.01", "555.58.02"])
def test_mps_runs_on_older_drivers_and_bounds_its_log(simulate, with_mps, open_folder, driver):
    gpus = simulate("l4")
    set_machine(gpus, driver_version=driver)
    plugin = with_mps(gpus)
    plugin.wait_for_healthy(halves(gpus.uuid(0), "mps-"))
    assert bool(plugin.logged("different users at once needs driver R555")) == (driver < "555")
    plugin.close()

    log = Daemon(str(open_folder), gpus.uuid(0)).folder / "log/control.log"
    with log.open("a") as file:
        file.write("x" * 2 * LARGEST_LOG)
    assert with_mps(gpus).healthy() == set(halves(gpus.uuid(0), "mps-"))
    wait_until("the log to be cut", lambda: log.stat().st_size < LARGEST_LOG)


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("refused limit", "refused a limit of 11282 MiB"),
        ("old driver", "needs driver R495 or newer, and this is 470.256.02"),
        ("failed start", 'failed with "no room"'),
    ],
)
def test_mps_that_cannot_start_says_why_and_leaves_the_mode(simulate, with_mps, trouble, reason):
    gpus = simulate("l4")
    if trouble == "failed start":
        program = gpus.root / "usr/bin/nvidia-cuda-mps-control"
        program.write_text("#!/bin/sh\necho no room >&2; exit 1")
    elif trouble == "old driver":
        set_machine(gpus, driver_version="470.256.02")
    else:
        set_machine(gpus, mps_refuses_limits=True)
    plugin = with_mps(gpus)
    wait_until("the reason", lambda: reason in plugin.reason(halves(gpus.uuid(0), "mps-")[0]))
    assert gpus.read().cards[0].compute_mode == 0


def test_mps_follows_the_compute_mode_through_a_reset(simulate, with_mps):
    gpus = simulate("l4")
    shares, plugin = halves(gpus.uuid(0), "mps-"), with_mps(gpus)
    plugin.wait_for_healthy(shares)
    gpus.change(0, compute_mode=2)
    assert "PROHIBITED" in plugin.reason(shares[0])
    gpus.change(0, compute_mode=3)
    gpus.crash_firmware(0)
    nomad_gpu("reset", "0", "--force")
    plugin.wait_for_healthy(shares)
    nomad_gpu("drain", "0", "--force", status=1)
    assert gpus.read().cards[0].compute_mode == 0


def test_a_gpu_that_was_lost_as_mps_ended_gets_its_mode_back_later(simulate, with_mps):
    gpus = simulate("l4")
    plugin = with_mps(gpus)
    plugin.wait_for_healthy(halves(gpus.uuid(0), "mps-"))
    gpus.change(0, errors={"*": Code.GPU_IS_LOST})
    wait_until("the fault", lambda: not plugin.healthy())
    plugin.close()

    plugin = with_mps(gpus, share=HALF)
    plugin.devices()
    nomad_gpu("uncordon", "0")
    wait_until("the daemon's end", lambda: plugin.logged("mps-stop"))
    gpus.change(0, errors={})
    wait_until("the earlier mode", lambda: gpus.read().cards[0].compute_mode == 0, 40)
    plugin.wait_for_healthy(halves(gpus.uuid(0)))
