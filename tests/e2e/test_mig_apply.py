"""`mig apply` while the plugin and its jobs run."""

import json
import os

from support.cluster import HALVES, device, granted, job, only
from support.processes import is_running

from nomad_gpu.sim.nomad.agent import wait_until


def test_an_a100_goes_to_mig_and_back_and_its_job_follows(cluster):
    node = cluster.node("a100")
    (first,) = cluster.run(job("web", device()))
    cluster.on_gpu(first)
    switch = ["--gpu", "0", "--layout", "3g.20gb:2"]
    plan = cluster.command(node, "mig", "plan", *switch).stdout
    assert f"Moves web.main[0] ({first['ID'][:8]})" in plan
    assert "Add --yes" in cluster.command(node, "mig", "apply", *switch, status=1).stderr

    cluster.command(node, "mig", "apply", *switch, "--yes")
    (second,) = cluster.running("web", besides=[first])
    assert granted(second)[0] in node.gpus.mig_uuids(0)

    cluster.command(node, "mig", "apply", "--gpu", "0", "--layout", "off", "--yes")
    assert granted(cluster.running("web", besides=[second])[0]) == [node.gpus.uuid(0)]
    assert not cluster.failures()


def test_a_kept_instance_keeps_its_job_even_when_apply_is_killed(cluster):
    node = cluster.node("a100", mig={0: HALVES})
    kept = node.gpus.mig_uuids(0)[0]
    (keeper,) = cluster.run(job("keeper", device(only(kept))))
    pid = cluster.on_gpu(keeper)
    switch = ["--gpu", "0", "--layout", "3g.20gb,1g.5gb:3"]
    (plan,) = json.loads(cluster.command(node, "mig", "plan", *switch, "--json").stdout)["gpus"]
    assert (plan["kept"], plan["moves"]) == ([kept], [])

    with node.gpus.edit() as machine:
        machine.hanging_write = 5
    with cluster.spawn(node, "mig", "apply", *switch) as first:
        wait_until("half of the work", lambda: node.gpus.read().writes == 5)
        first.kill()
    assert cluster.healthy(node) == {kept}

    cluster.command(node, "mig", "apply", *switch)
    assert len(node.gpus.mig_uuids(0)) == 4
    cluster.wait_for_healthy(node, node.gpus.mig_uuids(0))
    assert is_running(pid)
    assert cluster.untouched(keeper)


def test_what_could_cost_a_job_is_named_before_anything_stops(cluster):
    node = cluster.node("a100", mig={0: HALVES}, device_id_strategy="index")
    (web,) = cluster.run(job("web", device(only(node.gpus.mig_uuids(0)[1]))))
    shrink = cluster.command(node, "mig", "apply", "--gpu", "0", "--layout", "3g.20gb", status=1)
    assert "its instance may get another index" in shrink.stdout
    assert "Add --yes" in shrink.stderr

    held = os.open(node.gpus.root / "dev/nvidia0", os.O_PATH)
    off = cluster.command(node, "mig", "apply", "--gpu", "0", "--layout", "off", "--yes", status=1)
    os.close(held)
    assert f"(pid {os.getpid()})" in off.stderr
    assert cluster.untouched(web)
