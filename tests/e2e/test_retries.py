"""A job gets the retries that its `reschedule` block promises, and no more."""

import pytest
from support.cluster import REPORT, device, granted, job
from support.on_demand import ON_DEMAND, batch, instance, layouts, queue, wait_for_state

from nomad_gpu.sim.nomad.agent import wait_until

NO_RESTART = {"RestartPolicy": {"Attempts": 0, "Mode": "fail"}}


def failing_once(name, wants, folder, **policy):
    """A batch job that runs until `folder/fail` exists, and then fails. Its retry goes on."""
    first = f"until rm {folder}/fail; do sleep 0.2; done 2>/dev/null; touch {folder}/failed; exit 1"
    script = f"if [ ! -e {folder}/failed ]; then {first}; fi; {REPORT}"
    group = NO_RESTART | ({"ReschedulePolicy": policy} if policy else {})
    return batch(name, wants, script=script, group=group)


def test_a_retry_that_finds_its_gpu_taken_runs_when_that_is_free(cluster, tmp_path):
    node = cluster.node("l4")
    (failed,) = cluster.run(failing_once("train", device(), tmp_path))
    cluster.submit(job("rival", device()))
    cluster.wait_until_blocked("rival")
    (tmp_path / "fail").touch()
    cluster.running("rival")
    if cluster.version() < (1, 11):  # which keeps the retry itself
        cluster.wait_until_blocked("train")
        cluster.stop("rival")
        cluster.running("train")
        assert not cluster.history(node, "retry")
        return
    (entry,) = wait_until("the retry to be got back", lambda: cluster.history(node, "retry"))
    assert entry.evidence["allocation"] == failed["ID"]
    cluster.stop("rival")
    (retry,) = cluster.running("train")
    assert len(retry["RescheduleTracker"]["Events"]) == 1  # it counts as the one attempt
    assert len(cluster.history(node, "retry")) == 1


def test_an_edit_of_the_job_ends_the_wait_for_the_old_version_s_retry(cluster, tmp_path):
    node = cluster.node("l4")
    policy = {"Attempts": 1, "Interval": 3600 * 10**9, "Delay": 59 * 10**9}
    spec = failing_once("train", device(), tmp_path, **policy)
    (failed,) = cluster.run(spec)
    (tmp_path / "fail").touch()
    wait_for_state(cluster, node, "train", "unplanned")
    cluster.submit(spec | {"Meta": {"edited": "yes"}})
    cluster.running("train", besides=[failed])
    assert queue(cluster, node)["waiting"] == []


@pytest.mark.long
def test_an_instance_is_kept_through_the_delay_and_made_again_if_it_was_gone(cluster, tmp_path):
    node = cluster.node("h100", **ON_DEMAND)
    # The delay is longer than an idle instance is kept, and than the planner waits for a job.
    policy = {"Attempts": 1, "Interval": 3600 * 10**9, "Delay": 35 * 10**9}
    (failed,) = cluster.run(failing_once("train", instance("3g.40gb"), tmp_path, **policy))
    (tmp_path / "fail").touch()
    assert "retry is not due yet" in wait_for_state(cluster, node, "train", "making")["status"]
    (retry,) = cluster.running("train", besides=[failed])
    assert granted(retry) == granted(failed)
    assert len(cluster.history(node, "on-demand")) == 1
    assert cluster.history(node, "retry") == []

    # As a slow scheduler would, Nomad places a job on an instance that is no longer there.
    cluster.stop("train")
    wait_until("its end", lambda: cluster.refreshed(retry)["ClientStatus"] == "complete")
    node.gpus.partition(0, None)
    cluster.wait_for_log(node, "and is now off")
    policy["Delay"] = 11 * 10**9  # by then the servers know, as they do after a withdrawal
    cluster.submit(batch("late", instance("3g.40gb"), group={"ReschedulePolicy": policy}))
    (late,) = cluster.running("late")
    (misplaced,) = (each for each in cluster.allocations("late") if each["ID"] != late["ID"])
    assert (misplaced["ClientStatus"], granted(misplaced)) == ("failed", granted(retry))
    assert layouts(node) == [["3g.40gb"]]
