import subprocess

import pytest
from support.cluster import A100, HALVES
from support.processes import nomad_gpu

from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.nvidia.scan import scan_once
from nomad_gpu.sim.catalog import MODELS
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code
from nomad_gpu.state.store import Store


def attributes(group):
    return {
        name: (getattr(each, each.WhichOneof("value")), each.unit)
        for name, each in group.attributes.items()
    }


def test_attributes_of_an_instance(simulate, launch):
    plugin = launch(simulate("a100", mig={0: HALVES}))
    group = plugin.groups()[f"{A100} MIG 3g.20gb"]
    found = attributes(group)
    assert '"layout":"3g.20gb:2"' in found.pop("unique.nomad_gpu")[0]
    assert found == {
        "memory": (19968, "MiB"),
        "power": (400, "W"),
        "bar1": (65536, "MiB"),
        "cores_clock": (1410, "MHz"),
        "memory_clock": (1215, "MHz"),
        "pci_bandwidth": (32768, "MB/s"),
        "driver_version": ("580.95.05", ""),
        "display_state": ("Disabled", ""),
        "persistence_mode": ("Enabled", ""),
        "model": (A100, ""),
        "compute_capability": (8.0, ""),
        "mig": (True, ""),
        "mig_profile": ("3g.20gb", ""),
        "nvlink": (False, ""),
        "healthy_devices": (2, ""),
        "cuda_visible_devices": (True, ""),
        "device_nodes": (True, ""),
    }
    assert {each.hw_locality.pci_bus_id for each in group.devices} == {"00000000:07:00.0"}


def test_bus_ids_match_sysfs_as_nomad_enterprise_compares_them(simulate, launch):
    gpus = simulate(*["l4"] * 5)
    in_sysfs = {f"{card.address}.0" for card in gpus.read().cards}
    (group,) = launch(gpus).groups().values()

    sent = {each.hw_locality.pci_bus_id for each in group.devices}
    assert "0000:0a:00.0" in in_sysfs
    assert {each.lstrip("0") for each in sent} == {each.lstrip("0") for each in in_sysfs}


def test_every_simulated_model_is_offered_with_stats(simulate, launch):
    gpus = simulate(*MODELS)
    plugin = launch(gpus)
    assert set(plugin.groups()) == {model.name for model in MODELS.values()}
    assert set(plugin.stats()) == set(plugin.devices())

    unified = attributes(plugin.groups()["NVIDIA GB10"])
    assert unified["memory"] == (131072, "MiB")
    assert not {"bar1", "memory_clock", "power"} & set(unified)
    stats = plugin.stats()[gpus.uuid(list(MODELS).index("gb10"))]
    assert stats.summary.int_numerator_val.value == 16384
    assert stats.stats.attributes["BAR1 buffer state"].string_val.value == "N/A"


def test_mixed_profiles_and_compute_instances(simulate, launch):
    mig = {0: {0: "1c.3g.20gb", 4: "2g.10gb", 6: "1g.5gb+me"}, 1: {0: "2g.12gb", 2: "1g.6gb"}}
    plugin = launch(simulate("a100", "a30", "t4", mig=mig))
    assert {name: len(group.devices) for name, group in plugin.groups().items()} == {
        f"{A100} MIG 1c.3g.20gb": 3,
        f"{A100} MIG 2g.10gb": 1,
        f"{A100} MIG 1g.5gb+me": 1,
        "NVIDIA A30 MIG 2g.12gb": 1,
        "NVIDIA A30 MIG 1g.6gb": 1,
        "Tesla T4": 1,
    }


def test_mig_without_instances_offers_nothing_and_says_why(simulate, launch):
    plugin = launch(simulate("h100", mig={0: {}}))
    assert plugin.devices() == {}
    assert plugin.logged("GPU 0 has MIG on but no instances")[0]["@level"] == "warn"


def test_ignoring_a_parent_an_instance_and_nothing(simulate, launch):
    gpus = simulate("a100", "a100", mig={0: HALVES, 1: HALVES})
    first, second = gpus.mig_uuids(1)
    plugin = launch(gpus, ignored_gpu_ids=[gpus.uuid(0), first, "GPU-typo"])
    assert set(plugin.devices()) == {second}
    assert len(plugin.logged("matches nothing")) == len(plugin.logged("GPU-typo")) == 1


QUERIES = """Name MinorNumber PciInfo_v3 MemoryInfo BAR1MemoryInfo PowerManagementLimit PowerUsage
    MaxClockInfo MaxPcieLinkWidth MaxPcieLinkGeneration CudaComputeCapability DisplayMode
    PersistenceMode Temperature TemperatureV UtilizationRates EncoderUtilization DecoderUtilization
    MemoryErrorCounter GpuInstanceId ComputeInstanceId Attributes_v2 GpuInstanceProfileInfoV
    GpuInstanceById"""


@pytest.mark.parametrize("code", [Code.NOT_SUPPORTED, Code.NO_PERMISSION, Code.UNKNOWN])
def test_only_the_uuid_is_required(simulate, launch, code):
    gpus = simulate("a100", "a100", mig={1: HALVES})
    with gpus.edit() as machine:
        machine.missing_symbols = ["nvmlSystemGetDriverVersion"]
        for card in machine.cards:
            card.errors = {f"nvmlDeviceGet{query}": code for query in QUERIES.split()}
    plugin = launch(gpus)
    assert plugin.healthy() == set(plugin.stats()) == {gpus.uuid(0), *gpus.mig_uuids(1)}


def test_a_failing_mode_query_never_offers_a_mig_parent(simulate, launch):
    gpus = simulate("a100", "a100", "a100", mig={1: HALVES, 2: HALVES})
    with gpus.edit() as machine:
        for card in machine.cards:
            card.errors["nvmlDeviceGetMigMode"] = Code.UNKNOWN
        machine.cards[2].errors["nvmlDeviceGetMaxMigDeviceCount"] = Code.UNKNOWN
    assert set(launch(gpus).devices()) == {gpus.uuid(0), *gpus.mig_uuids(1)}


def test_an_older_driver_still_gives_the_temperature(simulate, launch):
    gpus = simulate("t4")
    with gpus.edit() as machine:
        machine.missing_symbols = ["nvmlDeviceGetTemperatureV", "nvmlDeviceGetMigMode"]
    details = launch(gpus).stats()[gpus.uuid(0)].stats.attributes
    assert details["Temperature"].int_numerator_val.value == 34


def test_a_passing_query_failure_sends_no_new_fingerprint(simulate, launch):
    gpus = simulate("l4")
    plugin = launch(gpus, fingerprint_period="1s")
    plugin.devices()
    with gpus.edit() as machine:
        machine.cards[0].errors["nvmlDeviceGetName"] = Code.UNKNOWN
    seen = len(plugin.received("Stats"))
    wait_until("several rescans", lambda: len(plugin.received("Stats")) > seen + 3)
    assert len(plugin.received("Fingerprint")) == 1


def test_an_instance_with_a_suffix_has_a_group_of_its_own(simulate, launch):
    gpus = simulate("a30", mig={0: {0: "1g.6gb", 1: "1g.6gb+me", 2: "1c.2g.12gb"}})
    plugin = launch(gpus, fingerprint_period="1s")
    assert {name: attributes(group)["mig_profile"] for name, group in plugin.groups().items()} == {
        f"NVIDIA A30 MIG {profile}": (profile, "")
        for profile in ("1g.6gb", "1g.6gb+me", "1c.2g.12gb")
    }

    starts = gpus.read().starts  # only the list of instances tells the suffix
    gpus.change(0, errors={"nvmlDeviceGetGpuInstances": Code.UNKNOWN})
    wait_until("a rescan", lambda: gpus.read().starts > starts)
    plugin.await_samples(2)
    assert "NVIDIA A30 MIG 1g.6gb+me" in plugin.groups()


@pytest.mark.parametrize("evidence", ["a process", "a stored name"])
def test_without_nomad_an_instance_that_is_held_under_its_old_name_waits(
    simulate, launch, config_file, tmp_path, evidence
):
    gpus = simulate("h100", mig={0: {0: "1g.10gb+me", 1: "1g.10gb"}})
    media, plain = gpus.mig_uuids(0)
    env = {"NOMAD_ALLOC_ID": "5456bd7a-9fc0-c0dd-6131-cbee77f57577"}
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=env) as task:
        if evidence == "a process":
            gpus.start_process(0, task.pid, 100, slot=0)
        else:
            names = dict.fromkeys([media, plain], "NVIDIA H100 80GB HBM3 MIG 1g.10gb")
            observed = Observed(names=names).with_scan(scan_once(), Intent(), 0)
            Store(tmp_path / "state").write_observed(observed)
        plugin = launch(gpus)
        assert "under the old name" in plugin.devices()[media].health_description
        plugin.await_samples(2)
    assert plugin.healthy() == {plain}
    nomad_gpu("uncordon", "0")
    plugin.wait_for_healthy([media, plain])
