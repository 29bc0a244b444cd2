"""`queue_only` against a real agent: what has no label takes no work, and nothing is harmed."""

import json
from datetime import datetime
from urllib.request import urlopen

import pytest
from support.cluster import device, granted, job
from support.on_demand import ON_DEMAND, batch, planner, sized, wait_for_state
from support.running import User

from nomad_gpu.sim.nomad.agent import free_port, wait_until


def moment(text):
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


@pytest.mark.long
def test_only_labelled_jobs_are_served_and_earlier_work_is_unharmed(cluster):
    node = cluster.node("h100", "h100", **ON_DEMAND)
    (earlier,) = cluster.run(job("earlier", device()))
    cluster.environment(earlier)
    metrics = f"127.0.0.1:{free_port()}"
    cluster.restart(node, queue_only=True, metrics_address=metrics, **ON_DEMAND)
    cluster.wait_for_healthy(node, granted(earlier))
    planner(cluster)

    # An update in place would become a restart on a device that is out of service.
    cluster.submit(job("earlier", device(), Priority=60))
    cluster.submit(batch("plain", device()))
    cluster.submit(batch("unlabelled", sized("20GB")))
    for name, fix in (("plain", "gpu@plain"), ("unlabelled", "20GB@unlabelled")):
        assert f'"nvidia/{fix}"' in wait_for_state(cluster, node, name, "unsuited")["status"]
        assert f'"nvidia/{fix}"' in cluster.command(node, "explain", name, status=None).stdout
    (row,) = json.loads(cluster.command(node, "nodes", "--json").stdout)["nodes"]
    counts = [row[key]["gpus"] for key in ("used", "spare", "set_aside", "out_of_service")]
    assert counts == [1, 1, 0, 0]
    assert cluster.command(node, "health").returncode == 0
    assert "Spare (" in cluster.command(node, "devices").stdout

    script = "--", "/bin/sh", "-c", "echo $NOMAD_GPU_UUIDS"
    out, said = User(cluster).run("--memory 20GB --time 1h", *script)
    assert out.startswith(b"MIG-") and "asks for nvidia/20GB@default" in said
    assert cluster.untouched(earlier) and len(cluster.allocations("earlier")) == 1

    account = json.loads(cluster.command(node, "usage", "--json").stdout)
    (capacity,), waits = account["capacity"], {w["request"]: w for w in account["waits"]}
    covered = (moment(account["data_until"]) - moment(account["data_since"])) / 3600
    assert capacity["hours_capacity"] == pytest.approx(2 * covered, abs=4 / 3600)
    # Each of these has one job that still waits, and the second has that of `run` too.
    assert covered > waits["1 gpu"]["hours_waited"] > 0
    assert waits["20GB"]["hours_waited"] > waits["1 gpu"]["hours_waited"] + 2 / 3600
    with urlopen(f"http://{metrics}/metrics") as answer:
        lines = answer.read().decode().splitlines()
    assert 'nomad_gpu_waiting_by_request{request="1 gpu"} 1.0' in lines

    # Nomad hands the freed card to the job that waits for one, which is turned away.
    cluster.skip_unless_it_keeps_batch_jobs()
    cluster.stop("earlier")
    wait_until("the card to be closed", lambda: granted(earlier)[0] not in cluster.healthy(node))
    out, said = User(cluster).run("--gpus 2", *script)
    assert out.count(b"GPU-") == 2 and "asks for 2 of nvidia/gpu@default" in said
    for each in cluster.allocations("plain") + cluster.allocations("unlabelled"):
        assert not each["TaskStates"] or not any(
            event["Type"] == "Started" for event in each["TaskStates"]["main"]["Events"]
        )
