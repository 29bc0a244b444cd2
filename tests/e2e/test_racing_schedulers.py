"""Several schedulers race for the same devices, and Nomad now and then gives one out twice."""

import os
from collections import Counter
from itertools import cycle

import pytest
from support.cluster import device, job, only

from nomad_gpu.sim.nomad.agent import wait_until

ROUNDS = int(os.environ.get("ROUNDS", "2"))  # Nomad errs in about one of twenty
LIVE = 'ClientStatus == "running" or ClientStatus == "pending"'
GROUPS = {"batch": {"ReschedulePolicy": {"Attempts": 0, "Unlimited": False}}, "service": {}}


@pytest.mark.long
def test_no_device_has_two_tasks_and_each_job_without_one_still_waits(three_servers, tmp_path):
    cluster = three_servers
    node = cluster.node(*["l4"] * 8)
    uuids = [card.uuid for card in node.gpus.read().cards]
    eligibility = f"/v1/node/{cluster.api.get('/v1/nodes', list)[0]['ID']}/eligibility"

    def states():
        """How many allocations run, are about to, and are queued."""
        jobs = cluster.api.get("/v1/jobs", list, filter='Status != "dead"')
        counts = sum((Counter(each["JobSummary"]["Summary"]["main"]) for each in jobs), Counter())
        return counts["Running"], counts["Starting"], counts["Queued"]

    def is_settled():
        for state in ("ineligible", "eligible"):  # which wakes the jobs that have lost a race
            cluster.api.write(eligibility, {"Eligibility": state})
        return wait_until("the starts", lambda: not states()[1]) and states() == (8, 0, 16)

    # Before 1.11.1, Nomad places a job that pins a busy id, and gives it no device.
    can_pin = cluster.version() >= (1, 11, 1)
    blocks = [device(only(uuid)) if can_pin else device() for uuid in uuids]
    # Before 1.10.3, the second batch task is not turned away, but waits for the first to end.
    kinds = cycle(("batch", "service") if cluster.keeps_batch_jobs() else ("service",))
    for number in range(ROUNDS):
        kind, starts = next(kinds), tmp_path / str(number)
        script = f"echo $NOMAD_GPU_UUIDS >> {starts}; exec sleep 3600"
        wants = {f"job-{number}-{n}": block for n, block in enumerate(blocks * 3)}
        cluster.api.write(eligibility, {"Eligibility": "ineligible"})
        for name in sorted(wants, key=lambda name: str(wants[name])):
            cluster.submit(job(name, wants[name], script=script, group=GROUPS[kind], Type=kind))
        wait_until("8 jobs to run and 16 to wait", is_settled)
        wait_until("them to say so", lambda f=starts: f.exists() and f.read_text().count("GPU") > 7)
        assert sorted(starts.read_text().split()) == sorted(uuids)
        assert all(each["Status"] != "failed" for each in cluster.api.get("/v1/deployments", list))
        assert cluster.failures() == []
        cluster.api.write(eligibility, {"Eligibility": "ineligible"})
        for name in wants:
            cluster.stop(name)
        wait_until("the end", lambda: not cluster.api.get("/v1/allocations", list, filter=LIVE))
    print([entry.subject for entry in cluster.history(node, "turned-away")], "were turned away")
