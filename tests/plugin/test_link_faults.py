"""The fabric's health, CUDA's word on it, and fatal NVLink Xids, as the plugin reads them."""

import json
import os
import subprocess
import sys

import pytest
from support.gpus import needs_hiding, set_machine
from support.processes import nomad_gpu

from nomad_gpu.model import CUDA_UNTOLD
from nomad_gpu.nvidia.kernel_log import KernelLog
from nomad_gpu.sim import files
from nomad_gpu.sim.hardware import XID_EVENT
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store

pytestmark = pytest.mark.usefixtures("config_file")

FATAL = "NETIR_LINK_EVT  Fatal   XC0 i0 Link 01 (0x00000006 0x00000000)"
ALL_WELL = 0x11AA  # a health mask in which every part is known, and none is bad


def said():
    """What `health` says of each GPU: the reasons of its faults, and its warnings."""
    gpus = json.loads(nomad_gpu("health", "--json", status=None).stdout)["gpus"]
    return [([each["reason"] for each in gpu["faults"]], gpu["warnings"]) for gpu in gpus]


@pytest.mark.parametrize(
    ("driver", "faulty", "warned"),
    [("535.183.01", [], []), ("570.86.15", [1, 2], [3]), ("580.95.05", [1, 2, 4], [3, 5])],
)
def test_the_fabric_s_health_is_read_as_far_as_the_driver_tells(simulate, driver, faulty, warned):
    gpus = simulate(*["b200"] * 7, mig={6: {0: "7g.180gb"}})
    gpus.change(6, fabric_health=0x15A9, fabric_summary=2)  # too few links, as MIG mode shuts them
    set_machine(gpus, driver_version=driver)
    for index, mask in enumerate([ALL_WELL, 0x119A, 0x14AA, 0x11A9]):
        gpus.change(index, fabric_health=mask)
    gpus.change(4, fabric_summary=2)
    gpus.change(5, fabric_summary=3)
    found = said()
    assert [index for index, (faults, _) in enumerate(found) if faults] == faulty
    assert [index for index, (_, warnings) in enumerate(found) if warnings] == warned


def test_health_warns_of_dead_links_at_the_cards_that_they_join(simulate, launch):
    gpus = simulate("pairs")
    launch(gpus).devices()
    gpus.change(2, link_state=0)
    wait_until("the warning", lambda: said()[2] == said()[3] != ([], []))
    found = said()
    assert found[:2] == [([], [])] * 2
    assert not found[2][0]
    assert "NVLink is down between GPU 2 and GPU 3" in found[2][1][0]


WITH_A_LATER_BINDING = """
import pynvml
from nomad_gpu.nvidia.child.reader import read_gpu
from nomad_gpu.paths import simulator_folder
from nomad_gpu.sim.nvml.library import load

for name in ("GpuFabricInfo", "Temperature", "CurrentClocksThrottleReasons"):
    vars(pynvml).pop(f"nvmlDeviceGet{name}", None)
pynvml.nvmlLib = load(simulator_folder())
pynvml.nvmlInit()
print(read_gpu(0, pynvml.nvmlDeviceGetHandleByIndex(0))[0].vitals.fabric_error)
"""


def test_a_binding_may_drop_the_calls_that_nvidia_has_deprecated(simulate):
    command, env = [sys.executable, "-c", WITH_A_LATER_BINDING], os.environ | simulate("h100").env
    assert subprocess.check_output(command, env=env, text=True) == "0\n"


def test_an_unregistered_gpu_is_a_warning_where_cuda_cannot_be_tried(simulate, launch, tmp_path):
    gpus = simulate("h100")
    set_machine(gpus, missing_symbols=["cuInit"])
    gpus.change(0, fabric_state=2)
    plugin = launch(gpus)
    plugin.devices()
    stored = Store(tmp_path / "state").read_observed
    wait_until("the trial", lambda: [g.vitals.cuda_start for g in stored().gpus] == [CUDA_UNTOLD])
    assert plugin.logged("so CUDA may fail to start")
    assert plugin.healthy() == {gpus.uuid(0)}


@needs_hiding
def test_a_trial_of_cuda_that_hangs_holds_up_no_drain(simulate, launch):
    gpus = simulate("h100", "l4")
    set_machine(gpus, hanging_cuda=True)
    gpus.change(0, fabric_state=2)
    plugin = launch(gpus)
    plugin.devices()
    wait_until("the trial", lambda: gpus.is_open("cuda"))
    nomad_gpu("drain", "0", "--force", status=None)
    assert not gpus.is_open(0)
    plugin.wait_for_healthy([gpus.uuid(1)])


@needs_hiding
def test_a_reset_does_not_call_a_card_with_no_links_back_in_service(simulate, launch):
    gpus = simulate("hgx")
    plugin = launch(gpus)
    plugin.devices()
    gpus.change(7, link_state=0)
    wait_until("the fault", lambda: said()[7][0])
    printed = nomad_gpu("reset", "7", "--force", status=1).stdout
    assert "returns to service once its NVLinks work" in printed
    gpus.change(7, link_state=1)
    plugin.wait_for_healthy([gpus.uuid(index) for index in range(8)])


@pytest.mark.parametrize(
    ("text", "is_fatal"),
    [
        (FATAL, True),
        (f"pid=7, name=cache_mgr_main, {FATAL}", True),
        (f"pid=7, name=a, {FATAL}", True),
        ("RLW_REMAP Nonfatal XC0 i0 Link 02", False),
        ("RLW_REMAP Non-Fatal XC0 i0 Link 02", False),
        ("pid=7, name=a, Fatal XC0, RLW_REMAP Nonfatal XC0 i0 Link 02", False),
        ("pid=7, name= Fatal", False),
    ],
)
def test_only_the_driver_s_own_word_makes_an_xid_fatal(simulate, text, is_fatal):
    simulate("b200").xid(0, 149, text=text)
    log = KernelLog()
    assert [each.says_fatal for each in log.read()] == [is_fatal]
    log.close()


def test_a_fatal_line_counts_after_its_event_and_outlasts_a_restart(simulate, launch):
    gpus = simulate("b200")
    plugin = launch(gpus)
    plugin.devices()
    with gpus.edit() as machine:
        machine.emit(0, XID_EVENT, 149)
    wait_until("the event", lambda: plugin.logged("Xid 149"))
    assert plugin.healthy()
    files.log_in_kernel(gpus.root, f"NVRM: Xid (PCI:{machine.cards[0].address}): 149, {FATAL}")
    assert "Xid 149: fatal NVLink error" in plugin.reason(gpus.uuid(0))
    nomad_gpu("uncordon", "all")  # returns once the plugin has stored what it sees
    plugin.close()
    assert not launch(gpus).healthy()
