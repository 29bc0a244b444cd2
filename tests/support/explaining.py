"""A fleet with some of everything, and `explain` run against it."""

import json

from support.cluster import HALVES, device, job, only
from support.processes import nomad_gpu

SHARES = [{"match": ["NVIDIA L4"], "replicas": 2}, {"match": ["*L40S"], "memory_unit": "8GiB"}]
VERSIONS = ["5.15.0-91-generic", "5.14.0-427.13.1.el9_4.x86_64", "1.11.0-beta.1", "1.11.0-beta"]
VERSIONS += ["1.11.0-beta.10", "1.11.0-beta.x", "1.11.0+ent", "1.11.0rc1", "v1.11", "1.11.0.0-a"]
VERSIONS += ["1.11.3", "1.11.0-1", "1.11.0-", "1.11."]


def start_fleet(cluster):
    """Two nodes, with a GPU held, one cordoned, one in halves and three shared."""
    meta = {"client": {"meta": {"rack": "7"} | {f"v{n}": v for n, v in enumerate(VERSIONS)}}}
    first = cluster.node("a100", "a100", "a100", "3090ti", mig={2: HALVES}, settings=meta)
    second = cluster.node("l4", "l4", "l40s", share=SHARES, settings={"datacenter": "east"})
    cluster.run(job("holder", device(only(first.gpus.uuid(0)))))
    cluster.run(job("sharer", device(name="nvidia/gpu-memory", count=2)))
    cluster.command(first, "cordon", "1", "--reason", "loud fan")
    cluster.wait_for_healthy(first, [*map(first.gpus.uuid, (0, 3)), *first.gpus.mig_uuids(2)])
    return first, second


def explain(cluster, *arguments, spec=None, status=1):
    """What `nomad-gpu explain` prints, on one line."""
    stdin = json.dumps({"Job": spec}) if spec else ""
    result = nomad_gpu("explain", *(arguments or "-"), env=cluster.env, stdin=stdin, status=status)
    return " ".join((result.stdout + result.stderr).split())
