"""Teams' shares and limits, under three racing servers."""

import json

import pytest
from support.cluster import granted
from support.on_demand import NO_RETRY, ON_DEMAND, batch, sized, wait_for_state

from nomad_gpu.sim.nomad.agent import wait_until

LIVE = 'DesiredStatus == "run" and (ClientStatus == "running" or ClientStatus == "pending")'


class Teams:
    """Sweeps whose allocations each run until the test lets them finish."""

    def __init__(self, cluster, folder, **metas):
        self.cluster, self.folder = cluster, folder
        for name, meta in metas.items():
            self.set_meta(name, meta)

    def set_meta(self, name, meta):
        self.cluster.api.write(f"/v1/namespace/{name}", {"Name": name, "Meta": meta})

    def sweep(self, team, jobs, wants):
        script = f"until [ -e {self.folder}/$NOMAD_ALLOC_ID ]; do sleep 0.3; done"
        more = {"script": script, "group": NO_RETRY, "Namespace": team, "ParameterizedJob": {}}
        self.cluster.submit(batch(f"sweep-{team}", sized(wants), **more))
        for _ in range(jobs):
            self.cluster.api.write(f"/v1/job/sweep-{team}/dispatch", {}, namespace=team)

    def live(self, team):
        query = {"namespace": team, "resources": "true", "filter": LIVE}
        return self.cluster.api.get("/v1/allocations", list, **query)

    def running(self, team):
        return [each for each in self.live(team) if each["ClientStatus"] == "running"]

    def finish_one(self, team):
        done = self.running(team)[0]
        (self.folder / done["ID"]).touch()
        wait_until("its end", lambda: done["ID"] not in [each["ID"] for each in self.live(team)])

    def wait_for(self, limits=None, **counts):
        def reached():
            for team, most in (limits or {}).items():
                assert len({granted(each)[0] for each in self.live(team)}) <= most
            return all(len(self.running(team)) == count for team, count in counts.items())

        wait_until(f"the teams to run {counts}", reached, 120)


@pytest.mark.long
def test_an_idle_cluster_is_lent_and_changes_hands_within_each_limit(three_servers, tmp_path):
    cluster, limits = three_servers, {"small": 1}
    cluster.skip_unless_it_keeps_batch_jobs()
    teams = Teams(cluster, tmp_path, big={}, small={"gpu_limit": "1"})
    node, _ = (cluster.node("h100", "h100", queue_only=True, **ON_DEMAND) for _ in range(2))
    teams.sweep("big", 10, "gpu@big")
    teams.wait_for(big=4)

    def is_kept_for_small():
        paths = (f"/v1/var/nomad-gpu/on-demand/orders/{c.node_id}" for c in cluster.clients)
        return all("small/" in json.dumps(cluster.api.get(path, dict)) for path in paths)

    teams.sweep("small", 4, "gpu@small")
    wait_until("the orders", is_kept_for_small)
    teams.finish_one("big")
    teams.wait_for(limits, big=3, small=1)
    for team in ("big", "small"):
        teams.finish_one(team)
    teams.wait_for(limits, big=3, small=1)

    cluster.submit(batch("one-more", sized("10GB@other"), Namespace="small", Priority=90))
    assert "gpu_limit of 1" in wait_for_state(cluster, node, "one-more", "no_room")["status"]
    assert all(cluster.history(client, "stop") == [] for client in cluster.clients)


@pytest.mark.long
def test_a_team_takes_its_share_back_where_nodes_may_preempt(three_servers, tmp_path):
    cluster = three_servers
    cluster.skip_unless_it_keeps_batch_jobs()
    teams = Teams(cluster, tmp_path, first={}, second={"gpu_weight": "3"})
    for _ in range(2):
        cluster.node("h100", "h100", make_room="preempt", min_run_time="1s", **ON_DEMAND)
    teams.sweep("first", 6, "gpu@first")
    teams.wait_for(first=4)
    teams.sweep("second", 6, "gpu@second")
    teams.wait_for(first=1, second=3)
    stops = [entry for client in cluster.clients for entry in cluster.history(client, "stop")]
    assert [entry.evidence["namespace"] for entry in stops] == ["first"] * 3
    assert all("holds more than its share" in entry.reason for entry in stops)
