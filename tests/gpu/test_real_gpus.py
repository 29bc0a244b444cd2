"""Compares our view with nvidia-smi's. It only reads. Run it with `scripts/test -m gpu`."""

import json
import re
import subprocess

import pytest
from support.processes import nomad_gpu
from support.reports import assert_replays

from nomad_gpu.nvidia.scan import scan_once

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("config_file")]

UNREAD = object()  # a GPU with MIG on and no instances has no readings
FIELDS = {
    "uuid": lambda gpu: gpu.uuid,
    "name": lambda gpu: gpu.name,
    "pci.bus_id": lambda gpu: gpu.pci_bus_id,
    "driver_version": lambda gpu: gpu.driver_version,
    "memory.total": lambda gpu: gpu.memory_mib,
    "power.limit": lambda gpu: gpu.power_limit_w,
    "clocks.max.graphics": lambda gpu: gpu.cores_clock_mhz,
    "clocks.max.memory": lambda gpu: gpu.memory_clock_mhz,
    "compute_cap": lambda gpu: gpu.compute_capability,
    "persistence_mode": lambda gpu: "Enabled" if gpu.persistence else "Disabled",
    "mig.mode.current": lambda gpu: "Enabled" if gpu.mig_enabled else "Disabled",
}


def smi(*arguments):
    return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=60)


def assert_agrees(field, ours, tolerance=0):
    """Where nvidia-smi has no answer, such as [N/A], there is nothing to compare."""
    theirs = smi(f"--query-gpu={field}", "--format=csv,noheader,nounits").splitlines()
    for mine, text in zip(ours, theirs, strict=True):
        if isinstance(mine, int) and text[0].isdigit():
            assert mine == pytest.approx(float(text), abs=tolerance or 0.999), field
        elif mine is not UNREAD and not text.startswith(("[", "N/A")):
            assert str(mine) == text.strip(), field


@pytest.fixture(scope="module")
def gpus():
    scan = scan_once()
    assert scan.gpus, scan.outage
    assert not scan.failures
    return scan.gpus


@pytest.mark.parametrize("field", FIELDS)
def test_each_gpu_is_as_nvidia_smi_describes_it(gpus, field):
    assert_agrees(field, list(map(FIELDS[field], gpus)))


def test_nomad_is_offered_the_devices_that_nvidia_smi_lists(gpus, launch):
    listing = smi("-L")
    listed = re.findall(r"MIG (\S+) +Device +(\d+): \(UUID: (\S+)\)", listing)
    migs = [mig for gpu in gpus for mig in gpu.mig_devices]
    assert [(str(mig.slot), mig.uuid) for mig in migs] == [each[1:] for each in listed]
    assert all(mig.profile.startswith(each[0]) for mig, each in zip(migs, listed, strict=True))
    parents = {gpu.uuid for gpu in gpus if gpu.mig_enabled}
    plugin = launch(None)
    assert set(plugin.devices()) == set(re.findall(r"UUID: (\S+)\)", listing)) - parents
    assert set(plugin.stats()) == set(plugin.devices())


def test_readings_are_near_nvidia_smi_s(gpus):
    described = json.loads(nomad_gpu("devices", "--json").stdout)["gpus"]
    firsts = [gpu["devices"][0]["readings"] if gpu["devices"] else {} for gpu in described]
    assert_agrees("temperature.gpu", [each.get("temperature_c", UNREAD) for each in firsts], 10)


def test_this_machine_s_report_replays(gpus, tmp_path, monkeypatch):
    nomad_gpu("doctor", "--report", file := tmp_path / "report.json", status=None)
    uuids = [each.uuid for gpu in gpus for each in (gpu, *gpu.mig_devices)]
    assert not any(uuid[4:] in file.read_text() for uuid in uuids)
    assert len(assert_replays(file, tmp_path / "replayed", monkeypatch)[1].gpus) == len(gpus)
