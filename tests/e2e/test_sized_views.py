"""What the commands, Nomad's stats and the metrics say of sized devices, under real Nomad."""

import json
import re

import pytest
from support.cluster import granted, job, quick, rule
from support.explaining import explain
from support.on_demand import ON_DEMAND, batch, sized, wait_for_state
from support.processes import nomad_gpu
from support.prometheus import scrape, values

from nomad_gpu.core.allocations import uuid_in
from nomad_gpu.sim.nomad.agent import free_port, wait_until

SHARES = [{"match": ["NVIDIA L4"], "memory_unit": "1GiB", "on_demand": True}]
ON_L4 = rule("model", "regexp", "L4")


def said(cluster, node, *arguments, **options):
    result = cluster.command(node, *arguments, **options)
    return " ".join((result.stdout + result.stderr).split())


def test_with_no_on_demand_card_queue_and_explain_give_a_block_that_works(cluster):
    node = cluster.node("l4")
    names = {"sized": "10GB", "typo": "10G", "long": "10GB@\x1b[2J" + "x" * 5000}
    for name, text in names.items():
        cluster.submit(batch(name, sized(text)))
    for name in names:
        status = wait_for_state(cluster, node, name, "unsuited")["status"]
        for text in (status, explain(cluster, name)):
            assert 'device "nvidia/gpu" with the constraint' in text and '>= "9536 MiB"' in text
            assert "on_demand = true" in text and ("misspelt" in text) == (name != "sized")
            assert len(text) < 1500 and text.isprintable()
    assert "\x1b" not in said(cluster, node, "queue")
    cluster.run(batch("sized", sized("gpu", rule("memory", ">=", "9536 MiB"))))


@pytest.mark.long
def test_sized_devices_are_shown_counted_drained_and_moved_off_a_fault(cluster):
    port = free_port()
    config = {"health": {"on_fault": "evict"}, "metrics_address": f"127.0.0.1:{port}"}
    node = cluster.node("l4", "l4", "h100", share=SHARES, idle_after="5s", **ON_DEMAND, **config)
    cluster.submit(job("web", sized("11GiB@secret", ON_L4), group=quick()))
    cluster.submit(job("gone", sized("2GiB@left", ON_L4)))
    cluster.submit(job("slice", sized("20GB", rule("isolation", "=", "mig"))))
    cluster.submit(batch("huge", sized("100GB")))
    (web,), _, (piece,) = (cluster.running(name) for name in ("web", "gone", "slice"))
    card = uuid_in(granted(web)[0])
    first = [node.gpus.uuid(0), node.gpus.uuid(1)].index(card)
    cluster.on_gpu(web, 12000)
    cluster.stop("gone")

    status = wait_for_state(cluster, node, "huge", "unsuited")["status"]
    assert "the largest on-demand device" in status and "NVIDIA H100" in status
    assert "the largest on-demand device" in explain(cluster, "huge")
    another = explain(cluster, spec=job("pair", sized("4GiB", count=2)), status=0)
    assert "once its devices have been made" in another and "Warning" not in another

    for where in ([], ["--node", node.name]):
        text = "0 GiB free and 11 GiB spare, of 22 GiB"
        wait_until(text, lambda: text in said(cluster, node, "devices", *where))  # noqa: B023
        shown = said(cluster, node, "devices", *where)
        assert "spare, and offered as 2GiB@left" in shown and "11GiB@secret" in shown
        assert "? MiB" not in shown
    assert "12000/11264 MiB OVER" in said(cluster, node, "devices")
    (row,) = json.loads(cluster.command(node, "nodes", "--json").stdout)["nodes"]
    assert [row[key]["memory_mib"] for key in ("used", "free", "spare")] == [11264, 0, 11264]
    cluster.wait_for_status(node, "2048 MiB spare")
    assert "9216 MiB" in cluster.cli("node", "status", "-stats", node.node_id)
    assert values(port, "allocation_gpus", job_id="web") == [0.5]
    assert values(port, "allocation_memory_budget_bytes", job_id="web") == [11 << 30]
    assert "secret" not in str(scrape(port))
    usage = json.loads(nomad_gpu("usage", "--by", "job", "--json", env=cluster.env).stdout)
    assert {each["job"] for each in usage["usage"]} == {"web", "gone", "slice"}
    assert usage["warnings"] == []
    warned_of = set(re.findall(r"\bwarn (\S+)", said(cluster, node, "doctor")))
    assert warned_of == (set() if cluster.keeps_batch_jobs() else {"nomad"})

    assert "a device would be made for it" in said(cluster, node, "drain", str(first), "--yes")
    (moved,) = cluster.running("web", besides=[web])
    assert granted(moved) == [granted(web)[0].replace(card, node.gpus.uuid(1 - first))]
    made = [each for each in cluster.history(node, "on-demand") if "11GiB@secret" in each.reason]
    assert made[-1].time < cluster.history(node, "stop")[0].time

    cluster.command(node, "uncordon", str(first))
    node.gpus.xid(1 - first, 48)
    (back,) = cluster.running("web", besides=[web, moved])
    assert granted(back) == granted(web)
    health = json.loads(cluster.command(node, "health", "--cluster", "--json", status=1).stdout)
    assert [(each["index"], each["faulty"]) for each in health["gpus"]] == [(1 - first, True)]
    (row,) = json.loads(cluster.command(node, "nodes", "--json").stdout)["nodes"]
    assert row["out_of_service"]["memory_mib"] == 22528
    assert "slice" in [each["job"] for each in row["idle"]]

    assert "holds a sized or labelled device" in said(cluster, node, "uninstall", status=1)
    cluster.command(node, "mig", "apply", "--gpu", "2", "--layout", "1g.20gb:4", "--yes")
    assert cluster.untouched(piece) and cluster.failures() == []
