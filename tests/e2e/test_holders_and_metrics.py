"""Who holds what, in `devices`, `top` and the metrics, and the alerts on those metrics."""

import json
import re
import socket
import subprocess

from support.cluster import HALVES, device, job, only
from support.manual import assert_shown
from support.prometheus import MONITORING, RULE_FILES, scrape, values

from nomad_gpu.daemon.metrics import HELP
from nomad_gpu.sim.nomad.agent import free_port, wait_until
from nomad_gpu.state.store import Store

SHARE = [{"match": ["NVIDIA L4"], "replicas": 2}]


def test_who_holds_what_in_devices_and_in_metrics(private_cluster):
    cluster, port = private_cluster, free_port()
    with socket.create_server(("127.0.0.1", port)):
        node = cluster.node(
            "l4", "a100", "t4", mig={1: HALVES}, share=SHARE, metrics_address=f"127.0.0.1:{port}"
        )
        cluster.wait_for_log(node, "change metrics_address")
    node.gpus.change(2, retired_pages=62)  # a fault after which the GPU is still read
    (sharer,) = cluster.run(job("web", device(name="nvidia/gpu-shared")))
    (trainer,) = cluster.run(job("train", device(only(node.gpus.mig_uuids(1)[1]))))
    node.gpus.set_load(cluster.on_gpu(sharer, 12000), gpu=40)
    cluster.on_gpu(trainer, 5000)
    wait_until("the fault", lambda: Store(node.folder / "state").read_observed().health.faults)

    top = cluster.command(node, "top", env={"COLUMNS": "80"}).stdout
    assert_shown("docs/fleet.md", "nomad-gpu top", top)
    assert f"train.main[0] ({trainer['ID'][:8]})" in top

    shown = cluster.command(node, "devices").stdout
    assert "shared as 2 replicas: 1 of 2 free" in shown
    assert f"({sharer['ID'][:8]})  1 replica  12000/11282 MiB OVER" in shown
    (l4, _, _) = json.loads(cluster.command(node, "devices", "--json").stdout)["gpus"]
    assert [each["id"] for each in l4["devices"][0]["allocations"]] == [sharer["ID"]]
    cluster.submit(job('odd"\\x', device(name="nvidia/gpu-shared")))  # a label must escape this

    def wait_for(expected, name, **labels):
        def probe():
            try:
                return values(port, name, **labels) == expected
            except OSError:
                return False

        wait_until(f"{name} to be {expected}", probe)

    labels = {"namespace": "default", "job_id": "web", "alloc_id": sharer["ID"]}
    wait_for([12000 << 20], "allocation_memory_used_bytes", **labels)
    wait_for([11282 << 20], "allocation_memory_budget_bytes", **labels)
    wait_for([1], "allocation_ids", job_id="train", device="1:1", mig_profile="3g.20gb")
    wait_for([5000 << 20], "device_memory_used_bytes", device="1:1")
    wait_for([1], "allocation_ids", job_id='odd"\\x')
    wait_for([1], "api_usable")
    cluster.command(node, "drain", "1", "--yes", "--deadline", "1h")
    wait_for([0, 1, 0], "cordoned")
    wait_for([1], "evictions_total", cause="drain")

    node.gpus.change(0, hung=True)
    wait_for([1], "fault", gpu="0", signal="silence")
    wait_for([0, 1, 0], "healthy")
    cluster.server.stop()
    wait_for([0], "api_usable")


def test_promtool_accepts_the_metrics_and_the_rules(simulate, launch, prometheus_bin):
    port, promtool = free_port(), prometheus_bin / "promtool"
    plugin = launch(simulate("l4", "a100", mig={1: HALVES}), metrics_address=f"127.0.0.1:{port}")
    plugin.devices(), plugin.stats()
    wait_until("the port", lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
    assert values(port, "power_watts") == [10, 60]
    subprocess.run([promtool, "check", "metrics"], input=scrape(port), text=True, check=True)
    for command in (["check", "rules", *RULE_FILES], ["test", "rules", "alerts.test.yml"]):
        subprocess.run([promtool, *command], cwd=MONITORING, check=True)
    for file in MONITORING.iterdir():
        assert set(re.findall(r"(?<!:)nomad_gpu_(\w+)", file.read_text())) <= set(HELP), file
