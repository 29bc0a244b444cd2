"""Retired calls, renumbered fields, stuck figures, and what `doctor` says of them."""

import json

import pytest
from support.gpus import set_machine
from support.processes import nomad_gpu

from nomad_gpu.config import parse_config
from nomad_gpu.core.closing import Closing
from nomad_gpu.core.records import Intent
from nomad_gpu.nvidia.scan import scan_once
from nomad_gpu.nvidia.watcher import Watcher
from nomad_gpu.sim.nvml.codes import Code
from nomad_gpu.workflows.doctor.check import Result
from nomad_gpu.workflows.doctor.readings import check_readings

pytestmark = pytest.mark.usefixtures("config_file")


def symbols(queries):
    return [f"nvmlDeviceGet{query}" for query in queries.split()]


OLD = symbols("Temperature CurrentClocksThrottleReasons ProcessUtilization GpuFabricInfo")


def readings():
    gpus = json.loads(nomad_gpu("devices", "--json").stdout)["gpus"]
    return [device["readings"] for gpu in gpus for device in gpu["devices"]]


def doctor_says(**settings):
    (check,) = check_readings(scan_once(), Intent(), parse_config(settings))
    return check.result, check.finding


@pytest.mark.parametrize("how", ["deprecated", "removed", "unsupported"])
def test_a_retired_call_gives_way_to_its_successor(simulate, sleeper, how):
    gpus = simulate("b200")
    gpus.start_process(0, sleeper.pid, 700)
    gpus.change(0, power_brake=True)
    if how == "unsupported":
        gpus.change(0, errors=dict.fromkeys(OLD, Code.NOT_SUPPORTED))
    else:
        set_machine(gpus, **{"retired_symbols" if how == "deprecated" else "missing_symbols": OLD})
    watcher, uuid = Watcher(), gpus.uuid(0)
    try:
        (gpu,) = watcher.rescan([], Closing()).gpus
        assert gpu.vitals.power_brake and "Temperature" in gpu.vitals.answering
        assert watcher.sample()[uuid].temperature_c == 61
        assert watcher.process_work([uuid]) == {uuid: [(sleeper.pid, 90)]}
    finally:
        watcher.close()


def test_a_retired_call_without_a_successor_is_no_fault_and_no_idleness(simulate, launch):
    gpus = simulate("h100", "h100", mig={1: {0: "7g.80gb"}})
    retired = symbols("TemperatureV PowerUsage MemoryInfo EncoderUtilization MigMode DisplayMode")
    set_machine(gpus, retired_symbols=OLD + retired)
    plugin = launch(gpus)
    assert plugin.healthy() == {gpus.uuid(0), *gpus.mig_uuids(1)}
    whole = readings()[0]
    assert (whole["memory_used_mib"], whole["gpu_percent"], whole["working"]) == (None, 0, None)
    assert doctor_says() == (
        Result.WARN,
        "GPU 0: no encoder utilization, because the driver has retired the call, so holders are "
        "never marked idle. "
        "GPU 0: no memory use or temperature or power, because the driver has retired the call. "
        "GPU 1: no temperature or power, because the driver has retired the call",
    )


@pytest.mark.parametrize(
    ("version", "brake_ms"),
    [
        ("570.172.08", None),
        ("575.51.03", 1000),
        ("580.65.06", 1000),
        ("580.82.07", 1000),
        ("580.105.08", 1000),
        ("590.48.01", 1000),
    ],
)
def test_throttled_time_is_read_at_the_driver_s_own_ids(simulate, version, brake_ms):
    gpus = simulate("b200", "h100")
    set_machine(gpus, driver_version=version)
    for index in (0, 1):
        gpus.change(index, throttled_seconds={"heat": 9, "brake": 1})
    found = [(each["throttled_by_heat_ms"], each["throttled_by_brake_ms"]) for each in readings()]
    assert found == [(9000, brake_ms)] * 2


def test_doctor_does_not_warn_of_what_is_normal(simulate):
    simulate("3090ti", "h100", "h100", "gb10", mig={1: {0: "1g.10gb"}})
    assert doctor_says() == (Result.OK, "use and idleness can be measured")


def test_doctor_says_whose_shares_cannot_be_told_apart(simulate):
    gpus = simulate("l4", "t4", "h100", mig={2: {0: "1g.10gb"}})
    # NVIDIA's library can answer this for a GPU with MIG on, as if nothing had run.
    gpus.change(2, errors={"nvmlDeviceGetProcessUtilization": Code.NOT_FOUND})
    share = [{"match": ["*T4"], "replicas": 2, "mps": True}, {"replicas": 2}]
    assert doctor_says(share=share) == (
        Result.OK,
        "GPU 1, 2: no utilization by process, because the driver does not support that here, "
        "so holders of shares cannot be told apart for used hours or idleness",
    )


def test_doctor_tells_instances_that_have_no_figures_from_figures_that_fail(simulate):
    gpus = simulate("a100", "a100", "h100", mig={0: {0: "1g.5gb"}, 1: {0: "1g.5gb"}})
    result, finding = doctor_says()
    assert result is Result.OK
    assert finding.startswith("GPU 0, 1: no utilization of MIG instances, because the driver")
    gpus.partition(2, {0: "1g.10gb"})
    gpus.change(2, errors={"nvmlGpmMigSampleGet": Code.INVALID_ARGUMENT})
    result, finding = doctor_says()
    assert result is Result.WARN
    assert "GPU 2: no utilization of MIG instances, because the driver's query" in finding


@pytest.mark.parametrize("hidden", [False, True])
def test_a_single_look_believes_only_a_figure_that_something_bears_out(simulate, sleeper, hidden):
    layouts = {2: {0: "1g.10gb", 1: "1g.10gb"}}
    gpus = simulate("l4", "l4", "h100", "gb10", mig=layouts)
    set_machine(gpus, hides_processes=hidden)
    for index, slot in [(1, None), (2, 1), (3, None)]:
        gpus.start_process(index, sleeper.pid, 300, slot)
    for index in range(4):
        gpus.change(index, stuck_percent=100)
    of_unified_memory = (None, 100) if hidden else (100, None)
    found = [(each["gpu_percent"], each["stuck_percent"]) for each in readings()]
    assert found[0:2] == [(None, 100), (100, None)]
    assert found[2:] == [(None, 100), (100, None), of_unified_memory]
