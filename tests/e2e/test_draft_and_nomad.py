"""The draft and the queue's reader, held to what Nomad's own scheduler does."""

import random
from collections import Counter

from support.cluster import HALVES, device, job, rule

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.node_draft import Lack
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.cluster import read_gpu_nodes
from nomad_gpu.nomad.job_spec import translated
from nomad_gpu.nomad.node_filters import with_verdicts
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.sim.nomad.agent import wait_until

APART = {"Operand": "distinct_hosts", "RTarget": "true"}
# No two of these match the same group, since Nomad picks at random among the groups that do.
BLOCKS = [
    device(name="nvidia/gpu/NVIDIA L4"),
    device(name="nvidia/gpu/NVIDIA L4", count=2),
    device(rule("mig_profile", "=", "3g.20gb")),
    device(rule("mig", "=", "true"), rule("memory", "<", "10 GiB")),
    device(rule("mig_profile", "=", "1g.5gb"), count=3),
    device(rule("memory", ">", "100 GiB")),
]
HOOKS = [{"Hook": hook, "Sidecar": s} for hook in ("prestart", "poststart") for s in (False, True)]


def with_task(spec, memory, lifecycle, **resources):
    tasks = spec["TaskGroups"][0]["Tasks"]
    own = {"Name": f"more-{len(tasks)}", "Lifecycle": lifecycle}
    own["Config"] = {"command": "/bin/true"}
    tasks.append(tasks[0] | own | {"Resources": {"CPU": 20, "MemoryMB": memory, **resources}})
    return spec


def with_memory(spec, memory):
    spec["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = memory
    return spec


def port(number):
    return {
        "Networks": [{"ReservedPorts": [{"Label": "http", "Value": number, "HostNetwork": "one"}]}]
    }


def generated(chance, name):
    group = chance.choice([{}, {}, port(18090), port(18091), {"Constraints": [APART]}])
    spec = job(name, chance.choice(BLOCKS), chance.randint(1, 5), group=group)
    with_memory(spec, chance.choice([50, 200, 450, 700]))
    for _ in range(chance.choice([0, 1, 2])):
        lifecycle = chance.choice([*HOOKS, {"Hook": "poststop"}, None])
        devices = [chance.choice(BLOCKS)] if chance.random() < 0.2 else None
        with_task(spec, chance.choice([50, 300, 600]), lifecycle, Devices=devices)
    if chance.random() < 0.3:
        operator = chance.choice(["=", "!=", ">="])
        spec["Constraints"] = [{"LTarget": "${meta.rack}", "Operand": operator, "RTarget": "2"}]
    return spec


def test_the_draft_places_as_many_of_a_job_as_nomad_s_plan_does(cluster):
    cards = {"1": ("l4", "l4", "l4", "a100"), "2": ("a100", "l4", "l4", "a100")}
    layouts = {"1": {3: HALVES}, "2": {0: HALVES, 3: dict.fromkeys(range(7), "1g.5gb")}}
    for rack, models in cards.items():
        # With several addresses, Nomad can give a static port once on each. A draft counts one.
        client = {"memory_total_mb": 1500, "meta": {"rack": rack}}
        client["host_network"] = {"one": {"cidr": "127.0.0.1/32"}}
        cluster.node(*models, mig=layouts[rack], settings={"client": client})
    download = with_memory(job("download", BLOCKS[3], group=port(18090)), 400)
    cluster.run(with_task(download, 600, {"Hook": "prestart"}))
    cluster.run(with_memory(job("plain", BLOCKS[0]), 300))

    chance, nodes, seen = random.Random(28), read_gpu_nodes(cluster.api), Counter()
    counts_poststart = cluster.version() >= (1, 9, 2)  # an older Nomad leaves such tasks out
    for number in range(150):
        spec = generated(chance, f"job-{number}")
        ours = translated(spec)
        (group,) = ours.groups
        draft = Draft(with_verdicts(cluster.api, nodes, group.constraints))
        found, refusal = draft.place(Ask(ours, group, group.count))
        placed = jobs.plan(cluster.api, spec).placements["main"]
        if counts_poststart or "poststart" not in str(spec):
            assert len(found) == placed, (spec, refusal)
        else:
            assert len(found) <= placed, (spec, refusal)
        seen[refusal and refusal.lack] += 1
    assert seen.keys() == {None, *Lack} - {Lack.ALL_DEVICES, Lack.VOLUME}


def test_the_queue_has_pending_jobs_and_the_newest_version_of_a_blocked_one(private_cluster):
    """Nomad's batch queue leaves a job's evaluation pending, as a paused broker does."""
    cluster, reader = private_cluster, QueueReader(private_cluster.api)

    def waiting():
        return {(a.job.id, a.phase, a.count, a.group.requests[0].count) for a in reader.read()}

    cluster.submit(job("web", device()))
    wait_until("it to block", lambda: waiting() == {("web", Phase.BLOCKED, 1, 1)})
    cluster.cli("operator", "scheduler", "set-config", "-pause-eval-broker=true")
    cluster.submit(job("web", device(count=2)))  # so it still waits by its old evaluation
    cluster.submit(job("train", device(), 3, Type="batch"))
    assert waiting() == {("web", Phase.BLOCKED, 1, 2), ("train", Phase.PENDING, 3, 1)}
    cluster.cli("operator", "scheduler", "set-config", "-pause-eval-broker=false")
    both = {("web", Phase.BLOCKED, 1, 2), ("train", Phase.BLOCKED, 3, 1)}
    wait_until("both to block", lambda: waiting() == both)
