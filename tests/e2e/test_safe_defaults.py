"""With no settings, no Docker string names another job's GPU, and on demand takes nothing."""

import json

import pytest
from support.cluster import device, granted, job, only, place_of, rule
from support.drivers import needs_root, with_exec
from support.on_demand import ON_DEMAND, assert_no_harm, instance, layouts, wait_for_state

from nomad_gpu.sim.nomad.agent import wait_until


def string_of(cluster, allocation):
    return cluster.environment(allocation)["NOMAD_GPU_DOCKER_DEVICE"]


@needs_root
def test_mig_apply_first_moves_only_the_tasks_that_could_use_an_index_which_shifts(cluster):
    node = cluster.node("h100", mig={0: {0: "1g.10gb", 1: "1g.10gb"}}, settings=with_exec())
    first, second = node.gpus.mig_uuids(0)
    confined = job("confined", device(only(first)), driver="exec")
    confined["TaskGroups"][0]["Tasks"][0]["KillTimeout"] = 1
    (confined,) = cluster.run(confined)
    (script,) = cluster.run(job("script", device(only(second))))
    assert string_of(cluster, script) == "device=0:1"

    change = ["--gpu", "0", "--layout", "3g.40gb,1g.10gb:2"]
    (plan,) = json.loads(cluster.command(node, "mig", "plan", *change, "--json").stdout)["gpus"]
    assert plan["kept"] == sorted([first, second])
    assert [(each["job"], each["destination"]) for each in plan["moves"]] == [
        ("script", "new_layout")
    ]
    assert "Add --yes" in cluster.command(node, "mig", "apply", *change, status=1).stderr
    assert layouts(node) == [["1g.10gb"] * 2]

    cluster.command(node, "mig", "apply", *change, "--yes")
    assert cluster.refreshed(script)["ClientStatus"] == "complete"
    (moved,) = cluster.running("script", besides=[script])
    assert (granted(moved), place_of(node.gpus, second)) == ([second], (0, 2))
    assert string_of(cluster, moved) == "device=0:2"
    assert cluster.untouched(confined)
    assert cluster.failures() == []


@pytest.mark.long
def test_an_empty_on_demand_block_is_safe_for_strings_plain_jobs_and_other_layouts(cluster):
    theirs = {0: "2g.20gb"}
    node = cluster.node("h100", "h100", mig={1: theirs}, **ON_DEMAND)
    (small,) = cluster.run(job("small", instance("1g.10gb")))
    (large,) = cluster.run(job("large", instance("3g.40gb")))
    (fixed,) = cluster.run(job("fixed", instance("2g.20gb")))
    for allocation in (small, large):
        assert string_of(cluster, allocation) == f"device={granted(allocation)[0]}"
    assert string_of(cluster, fixed) == "device=1:0"
    cluster.stop("fixed")

    # Jobs from before the block was added take no instance, and are told of the edit.
    edit = 'change device "nvidia/gpu" to device "nvidia/gpu-mig"'
    cluster.submit(job("plain", device()))
    cluster.submit(job("old", device(rule("mig_profile", "=", "2g.20gb"))))
    cluster.submit(job("sized", device(rule("memory", ">=", "9 GiB"))))
    wait_for_state(cluster, node, "plain", "no_room")
    wait_for_state(cluster, node, "old", "unsuited")
    wait_for_state(cluster, node, "sized", "no_room")
    assert " ".join(cluster.command(node, "queue").stdout.split()).count(edit) == 2
    assert edit in " ".join(cluster.command(node, "explain", "old", status=1).stdout.split())
    assert "was not made on demand" in " ".join(cluster.command(node, "doctor").stdout.split())
    cluster.stop("old")
    cluster.stop("sized")

    # A job for a whole GPU waits beside the idle layout, until that is handed over.
    cluster.restart(node, **ON_DEMAND)
    cluster.stop("small")
    cluster.stop("large")
    assert granted(cluster.running("plain")[0]) == [node.gpus.uuid(0)]
    assert layouts(node) == [None, ["2g.20gb"]]
    cluster.command(node, "mig", "apply", "--gpu", "1", "--layout", "off")
    cluster.submit(job("next", instance("1g.10gb")))
    wait_until("the card to follow the queue", lambda: layouts(node)[1] == ["1g.10gb"])
    assert_no_harm(cluster)


def test_a_card_goes_on_being_reshaped_beside_a_job_that_has_the_old_type(cluster):
    node = cluster.node("h100", mig_device_type="gpu", **ON_DEMAND)
    (old,) = cluster.run(job("old", device(rule("mig_profile", "=", "1g.10gb"))))
    cluster.restart(node, **ON_DEMAND)
    (new,) = cluster.run(job("new", instance("1g.10gb")))
    assert granted(new) != granted(old)
    assert cluster.untouched(old)
    assert_no_harm(cluster)
