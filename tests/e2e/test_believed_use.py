"""What holders are charged on a driver with stuck figures, retired calls and renumbered fields."""

from pytest import approx
from support.cluster import device, job, only
from support.gpus import set_machine
from support.prometheus import values

from nomad_gpu.sim.nomad.agent import free_port, wait_until

IDLE, USED = "allocation_idle_seconds", "allocation_used_gpus"
RETIRED = ("Temperature", "CurrentClocksThrottleReasons", "ProcessUtilization")


def test_only_real_use_is_charged_and_only_real_rest_is_idle(cluster):
    node = cluster.node(
        *("b200", "l4", "h100", "t4", "l40s", "a100"),
        mig={2: {0: "1g.10gb", 1: "1g.10gb"}, 5: {0: "1g.5gb"}},
        share=[{"match": ["NVIDIA L4", "NVIDIA L40S"], "replicas": 2}],
        idle_after="6s",
        metrics_address=f"127.0.0.1:{(port := free_port())}",
        start=False,
    )
    gpus = node.gpus
    retired = [f"nvmlDeviceGet{query}" for query in RETIRED]
    set_machine(gpus, driver_version="580.65.06", retired_symbols=retired)
    gpus.change(0, stuck_percent=100, throttled_seconds={"heat": 9, "brake": 1})
    gpus.change(1, stuck_percent=37)
    gpus.change(2, stuck_percent=100)
    unlisted = {"nvmlDeviceGetComputeRunningProcesses_v3": 4}
    gpus.change(3, stuck_percent=100, errors=unlisted)
    cluster.start_client(node)

    def share_of(model, number):
        return device(name=f"nvidia/gpu-shared/NVIDIA {model} replica {number} of 2")

    wants = {
        "whole": device(only(gpus.uuid(0))),
        "share": share_of("L4", 1),
        "slice": device(only(gpus.mig_uuids(2)[0])),
        "busy-slice": device(only(gpus.mig_uuids(2)[1])),
        "unlisted": device(only(gpus.uuid(3))),
        "busy-share": share_of("L40S", 1),
        "quiet-share": share_of("L40S", 2),
    }
    for name, wanted in wants.items():
        cluster.submit(job(name, wanted))
    for name, load in {"busy-slice": 100, "busy-share": 20, "quiet-share": 0}.items():
        gpus.set_load(cluster.on_gpu(*cluster.running(name)), gpu=load)

    def of_jobs(metric):
        return {name: found[0] for name in wants if (found := values(port, metric, job_id=name))}

    idle = {"whole", "share", "slice", "quiet-share"}
    use = dict.fromkeys(idle, 0) | {"busy-slice": 1, "busy-share": 0.2}
    wait_until("the idle jobs", lambda: idle == {n for n, s in of_jobs(IDLE).items() if s >= 6})
    wait_until("their use", lambda: of_jobs("allocation_utilization_ratio") == approx(use))
    assert of_jobs(USED) == approx(use | {"busy-slice": 1 / 7})
    assert values(port, "device_utilization_ratio", device="0", engine="gpu") == [0]
    assert values(port, "temperature_celsius", gpu="0") == [34]
    for cause, seconds in {"heat": 9, "brake": 1}.items():
        assert values(port, "throttled_seconds_total", gpu="0", cause=cause) == [seconds]
    assert values(port, "healthy") == [1] * 6

    shown = cluster.command(node, "devices").stdout
    assert shown.count("IDLE") == len(idle) and shown.count("100% busy") == 1
    said = " ".join(cluster.command(node, "doctor").stdout.split())
    assert "ok readings GPU 0, 2, 3: utilization is 100% with no process in sight" in said
    assert "GPU 5: no utilization of MIG instances" in said

    gpus.set_load(cluster.on_gpu(*cluster.running("whole")), gpu=100)
    wait_until("the work to be charged", lambda: of_jobs(USED).get("whole") == 1)
    assert of_jobs(IDLE)["whole"] == 0
