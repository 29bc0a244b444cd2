"""What is read of each kind of GPU, and what is left out."""

import json
import socket

import pytest
from support.gpus import set_machine
from support.processes import nomad_gpu
from support.prometheus import values

from nomad_gpu.sim.nomad.agent import free_port, wait_until
from nomad_gpu.sim.nvml.codes import Code

pytestmark = pytest.mark.usefixtures("config_file")


def readings():
    gpus = json.loads(nomad_gpu("devices", "--json").stdout)["gpus"]
    return [device["readings"] for gpu in gpus for device in gpu["devices"]]


def test_a_reading_reaches_the_stats_the_metrics_and_top(simulate, launch, sleeper):
    gpus = simulate("h100", "a100", mig={0: {0: "3g.40gb", 4: "3g.40gb"}, 1: {0: "3g.20gb"}})
    gpus.start_process(0, sleeper.pid, 700, slot=1)
    gpus.change(0, throttled_seconds={"heat": 12.5}, pcie_replays=3)
    plugin = launch(gpus, metrics_address=f"127.0.0.1:{(port := free_port())}")
    (quiet, busy), (ampere,) = gpus.mig_uuids(0), gpus.mig_uuids(1)

    def stats(uuid):
        found = plugin.stats()[uuid].stats.attributes.items()
        return {name: each.string_val.value or each.int_numerator_val.value for name, each in found}

    plugin.devices()
    gpus.xid(0, 13), gpus.xid(0, 13), gpus.xid(0, 31)
    wait_until("the Xids", lambda: stats(quiet).get("Xids") == "13 (2 times), 31")
    wait_until("GPM's second sample", lambda: stats(busy)["GPU utilization"] == 90)
    expected = {"SM activity": 80, "Tensor activity": 50, "Memory activity": 30}
    assert stats(busy).items() >= expected.items()
    of_card = {
        "SM clock": 1980,
        "Energy": 7_200_000,
        "Throttled by heat": 12_500,
        "PCIe replays": 3,
    }
    assert stats(quiet).items() >= of_card.items() and "Energy" not in stats(busy)
    assert stats(quiet)["GPU utilization"] == 0
    assert stats(ampere)["GPU utilization"] == "N/A" and "SM activity" not in stats(ampere)

    wait_until("the port", lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
    assert values(port, "device_utilization_ratio", engine="gpu") == [0, 0.9]
    assert values(port, "device_utilization_ratio", uuid=ampere) == []
    assert values(port, "throttled_seconds_total", gpu="0", cause="heat") == [12.5]
    assert values(port, "clock_hertz", gpu="0", clock="sm") == [1_980_000_000]
    assert values(port, "link_errors_total", gpu="0") == [3]
    assert values(port, "xids_total", xid="13") == [2]

    top = nomad_gpu("top").stdout
    for text in ("90%", "0:1  SM 80%", "2.0 kWh", "throttled by heat 12 s", "13 (2 times), 31"):
        assert text in top

    plugin.close()
    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))
    plugin = launch(gpus)
    assert stats(quiet)["Xids"] == "13 (2 times), 31"


def test_work_that_is_too_little_to_show_or_is_video_counts(simulate, sleeper):
    gpus = simulate("l4", "h100", "rtxpro6000", mig={1: {0: "1g.10gb"}, 2: {0: "1g.24gb"}})
    for index, slot in enumerate([None, 0, 0]):
        gpus.start_process(index, sleeper.pid, 700, slot)
    for load, working in [
        ({}, [False, False, False]),
        ({"gpu": 0.2}, [False, True, True]),  # without GPM, that shows only by process
        ({"decoder": 7}, [True, True, True]),
        ({"encoder": 7}, [True, False, True]),  # an H100 has no encoder
    ]:
        gpus.set_load(sleeper.pid, **load)
        assert [each["working"] for each in readings()] == working, load


def test_what_fails_is_unknown_and_takes_nothing_out_of_service(simulate, sleeper):
    layouts = {0: {0: "1g.10gb"}, 2: {0: "1c.2g.20gb"}}
    gpus = simulate("h100", "l4", "h100", mig=layouts)
    # NVIDIA's library can say that it supports GPM, and then give these two errors.
    gpus.change(0, errors={"nvmlGpmMigSampleGet": Code.INVALID_ARGUMENT})
    gpus.change(1, errors={"nvmlDeviceGetEncoderUtilization": Code.UNKNOWN})
    gpus.start_process(2, sleeper.pid, 700, slot=0)
    no_gpm, no_encoder, *of_one_gpu_instance = readings()
    assert (no_gpm["gpu_percent"], no_gpm["working"]) == (None, None)
    assert (no_encoder["gpu_percent"], no_encoder["working"]) == (0, None)
    assert [(each["gpu_percent"], each["working"]) for each in of_one_gpu_instance] == [
        (90, None)
    ] * 2


def test_an_older_driver_has_other_counters(simulate):
    gpus = simulate("pairs")
    gpus.change(0, throttled_seconds={"heat": 9, "brake": 1}, errors_per_link=2)
    with gpus.edit() as machine:
        machine.driver_version = "535.183.01"
    first = readings()[0]
    assert (first["throttled_by_heat_ms"], first["throttled_by_brake_ms"]) == (9000, None)
    assert first["nvlink_errors"] == 2 * len(gpus.read().cards[0].links) > 0


def test_the_slow_first_gpm_samples_of_a_full_card_are_no_hang(simulate, launch):
    gpus = simulate("h100", mig={0: dict.fromkeys(range(7), "1g.10gb")})
    set_machine(gpus, latency=0.0013)
    plugin = launch(gpus)
    plugin.devices()

    def measured():
        assert not plugin.logged("left out for an hour")
        return sum("SM activity" in each.stats.attributes for each in plugin.stats().values())

    assert wait_until("the first GPM readings", measured) < 7  # the stats go on meanwhile
    wait_until("them all", lambda: measured() == 7)


@pytest.mark.parametrize("layout", [None, {0: "7g.80gb"}])
def test_an_extra_reading_that_hangs_costs_only_itself(simulate, launch, layout):
    gpus = simulate("h100", "h100", mig={0: layout})
    gpus.change(0, hanging_calls=["nvmlGpmSampleGet", "nvmlGpmMigSampleGet"])
    (hanging,) = gpus.mig_uuids(0) or [gpus.uuid(0)]
    plugin = launch(gpus)
    plugin.devices()

    def has_readings():
        first, second = (plugin.stats()[uuid] for uuid in (hanging, gpus.uuid(1)))
        return (
            first.summary.HasField("int_numerator_val") and "SM activity" in second.stats.attributes
        )

    wait_until("the other readings", has_readings)
    assert "SM activity" not in plugin.stats()[hanging].stats.attributes
    assert plugin.logged("left out for an hour") and not plugin.was_ever_unhealthy(hanging)


def test_56_slices_take_under_250_calls_for_each_sample(simulate, launch):
    gpus = simulate(*["h100"] * 8, mig=dict.fromkeys(range(8), dict.fromkeys(range(7), "1g.10gb")))
    gpus.tally.touch()
    plugin = launch(gpus)
    plugin.devices(), plugin.await_samples(2)
    calls, samples = gpus.tally.stat().st_size, len(plugin.received("Stats"))
    plugin.await_samples(10)
    samples = len(plugin.received("Stats")) - samples
    assert 56 < (gpus.tally.stat().st_size - calls) / samples < 250
