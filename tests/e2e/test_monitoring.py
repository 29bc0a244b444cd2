"""A real Prometheus scrapes two nodes: the dashboard, the rules, idleness and `usage`."""

import json
import re
import time
from contextlib import closing

import pytest
from pytest import approx
from support.cluster import device, job, only, rule
from support.grafana import PANELS, VARIABLES, node_choices, queries_of
from support.on_demand import H100, ON_DEMAND
from support.prometheus import Prometheus, rules_in

from nomad_gpu.errors import RefusedError
from nomad_gpu.sim.nomad.agent import free_port, wait_until
from nomad_gpu.text import timestamp

L4, A100 = "NVIDIA L4", "NVIDIA A100-SXM4-40GB"
SEVENTH, TEN_GIB = 1 / 7, 10 / 22  # an L4 has 22 units of 1 GiB
# What each job holds of a card, and how much of that it uses. An A100's instances do not say.
HOLDS = {"train": 3 * SEVENTH, "notebook": SEVENTH, "web": TEN_GIB, "=nap": TEN_GIB, "old": 1 / 7}
USES = {"train": 3 * SEVENTH * 0.9, "notebook": 0, "web": 0.2, "=nap": 0}
IDLE = {"notebook", "=nap"}


class Fleet:
    """Two nodes with a job of each kind, a fault, a failed layout and a job that waits."""

    def __init__(self, cluster, ports):
        self.cluster = cluster
        self.instances = [f"127.0.0.1:{port}" for port in ports]
        self.first = cluster.node(
            *("h100", "l4", "a100"),
            mig={0: {0: "1g.10gb", 1: "1g.10gb", 4: "3g.40gb"}, 2: {0: "1g.5gb"}},
            share=[{"match": [L4], "memory_unit": "1GiB"}],
            mig_from_meta=True,
            idle_after="6s",
            metrics_address=self.instances[0],
        )
        self.second = cluster.node("h100", "h100", metrics_address=self.instances[1], **ON_DEMAND)
        self.names = dict(zip(self.instances, [self.first.name, self.second.name], strict=True))
        self.allocations = {}

    def start_jobs(self):
        cluster, gpus = self.cluster, self.first.gpus
        cluster.api.write("/v1/namespace/team", {"Name": "team"})
        units = device(name="nvidia/gpu-memory", count=10)
        specs = [
            job("train", device(only(gpus.mig_uuids(0)[0])), Namespace="team"),
            job("notebook", device(only(gpus.mig_uuids(0)[1]))),
            job("web", units),
            job("=nap", units),
            job("old", device(only(gpus.mig_uuids(2)[0]))),
            job("brief", device(only(self.second.gpus.uuid(0))), Type="batch", script="sleep 15"),
        ]
        for spec in specs:
            cluster.submit(spec)
        cluster.submit(job("huge", device(rule("memory", ">", "500 GiB"))))
        for name, load in {"train": 90, "notebook": 0, "web": 20, "=nap": 0, "old": 0}.items():
            (self.allocations[name],) = cluster.running(name)
            cluster.on_gpu(self.allocations[name], 1024, gpu_percent=load)

    def make_trouble(self):
        self.cluster.set_meta(self.first, "gpu.mig.layout=no such layout")
        self.first.gpus.xid(1, 13)
        self.second.gpus.xid(1, 48)

    def wear(self):
        """Moves the counters of the first node's H100 on."""
        seconds = time.monotonic()
        throttled = {"heat": seconds, "power": seconds}
        counters = {"energy_j": round(seconds * 500), "pcie_replays": round(seconds)}
        self.first.gpus.change(0, throttled_seconds=throttled, **counters)
        self.first.gpus.change(1, corrected_errors=round(seconds))

    def command(self, *arguments):
        return self.cluster.command(self.first, *arguments).stdout


def expected_panels(fleet):
    """For each panel's queries: the labels to go by, and the values or just the series."""
    first, second = fleet.first.name, fleet.second.name
    cards, all_devices = {"0", "1", "2"}, {"0:0", "0:1", "0:2", "1", "2:0"}
    busy = {"0:0": 0.9, "0:1": 0, "0:2": 0}
    held = {H100: 4 * SEVENTH, L4: 2 * TEN_GIB, A100: SEVENTH}
    free = {H100: 1 + SEVENTH, L4: 2 / 22, A100: 0}
    used_jobs = {*USES, "brief"}

    def one(value):
        return [((), {(): value})]

    return {
        "GPUs": one(5),
        "Held": one(sum(HOLDS.values())),
        "Used": one(sum(USES.values())),
        "Idle": one(SEVENTH + TEN_GIB),
        "Free": one(sum(free.values())),
        "Waiting": one(1),
        "Capacity by model": [
            ("model", {H100: 3, L4: 1, A100: 1}),
            ("model", held),
            ("model", free),
        ],
        "Queue": [("job_id", {"huge": 1}), ("job_id", {"huge"})],
        "GPU-hours by job": [
            ("job_id", {*HOLDS, "brief"}),
            *[("job_id", used_jobs)] * 2,
            ("job_id", {*HOLDS, "brief"}),
        ],
        "Idle allocations": [("job_id", IDLE), ("job_id", {job: HOLDS[job] for job in IDLE})],
        "Held by job": [("job_id", HOLDS)],
        "Held and unused by job": [("job_id", {job: HOLDS[job] - USES[job] for job in USES})],
        "Memory against budget": [("job_id", {"web": 0.1, "=nap": 0.1})],
        "Faulty GPUs": one(1),
        "Cordoned GPUs": one(0),
        "Nodes in trouble": one(0),
        "Failed layouts": one(1),
        "Faults": [(("nomad_node", "gpu"), {(second, "1"): 1})],
        "Xids": [(("nomad_node", "xid"), {(first, "13"): 1, (second, "48"): 1})],
        "Throttling": [(("gpu", "cause"), {("0", "heat"), ("0", "power")})],
        "Link and memory errors": [("link", {"pcie"}), (("gpu", "location"), {("1", "memory")})],
        "Allocations stopped": [
            (
                "cause",
                dict.fromkeys(["mig_change", "fault", "over_budget", "drain", "repartition"], 0)
                | {"move": 0, "preemption": 0},
            )
        ],
        "Devices": [
            ("device", dict.fromkeys(all_devices, 1)),
            ("device", busy | {"1": 0.2}),
            ("device", all_devices),
            ("device", all_devices),
        ],
        "Holders": [
            ("job_id", HOLDS),
            ("job_id", {"train": 0.9, "notebook": 0, "web": 0.2, "=nap": 0}),
        ],
        "Busy": [("device", busy | {"1": 0.2})],
        "SM and tensor activity": [
            ("device", busy | {"0:0": 0.8}),
            ("device", busy | {"0:0": 0.5}),
        ],
        "Memory bandwidth and video": [
            (
                ("device", "engine"),
                {(each, engine) for each in busy for engine in ("bandwidth", "decoder")}
                | {("1", "encoder"), ("1", "decoder")},
            )
        ],
        "Memory used": [("device", all_devices)],
        "Power": [("gpu", cards)],
        "Temperature": [("gpu", cards), ("gpu", {"0", "2"})],
        "Clocks": [(("gpu", "clock"), {(gpu, each) for gpu in cards for each in ("sm", "memory")})],
        "Energy": [("gpu", cards)],
    }


def mismatches(server, fleet):
    queries = {title: queries_of(title, 30 * 86400, fleet.instances[:1]) for title in PANELS}
    expected = expected_panels(fleet)
    assert queries.keys() == expected.keys()
    for title in queries:
        for query, (labels, wanted) in zip(queries[title], expected[title], strict=True):
            found = server.query(query, *([labels] if isinstance(labels, str) else labels))
            if (set(found) if isinstance(wanted, set) else approx(found, abs=1e-6)) != wanted:
                yield title, found, wanted
            if re.search(r'"Node"|{{nomad_node}}', json.dumps(PANELS[title])):
                rows = server.api("query", query=query)["result"]
                named = {row["metric"]["instance"]: row["metric"]["nomad_node"] for row in rows}
                assert named.items() <= fleet.names.items(), title


def check_the_dashboard(server, fleet):
    def is_as_expected():
        fleet.wear()
        time.sleep(1)  # between two rounds of all its queries
        return next(mismatches(server, fleet), None) is None

    try:
        wait_until("the dashboard", is_as_expected)
    except RefusedError:
        assert list(mismatches(server, fleet)) == []
    assert node_choices(server, 600) == fleet.names
    query = VARIABLES["namespace"]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
    assert set(server.api(f"label/{label}/values", **{"match[]": metric})) == {"default", "team"}


def check_the_rules(server):
    """The dashboard has shown the recording rules. alerts.test.yml plays out the slow alerts."""
    rules = [rule for group in server.api("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    for recording in rules_in("recording-rules.yml"):
        assert server.api("query", query=recording["record"])["result"], recording
    assert set(server.query('ALERTS{alertname="NomadGpuIdleAllocation"}', "job_id")) == IDLE
    summaries = [alert["annotations"]["summary"] for alert in server.api("alerts")["alerts"]]
    assert all(re.search(r" on gpu-node-[12] \w", each) for each in summaries), summaries
    raised = {"NomadGpuIdleAllocation", "NomadGpuFault", "NomadGpuLayoutFailed"}
    slowed = {"NomadGpuThrottled", "NomadGpuPowerCapped"}  # once enough of five minutes has passed
    assert (
        raised <= set(server.query("count by (alertname) (ALERTS)", "alertname")) <= raised | slowed
    )
    lowered = {
        rule["alert"]: re.sub(r"> [\d.]+$", "> 0", rule["expr"]) for rule in rules_in("alerts.yml")
    }
    assert set(server.query(lowered["NomadGpuLongWait"], "job_id")) == {"huge"}
    assert set(server.query(lowered["NomadGpuThrottled"], "gpu", "cause")) == {("0", "heat")}
    assert set(server.query(lowered["NomadGpuPowerCapped"], "gpu", "cause")) == {("0", "power")}


def check_the_views(fleet):
    def idle_in_fleet():
        rows = json.loads(fleet.command("nodes", "--json"))["nodes"]
        return {each["job"] for each in rows[0]["idle"]} == IDLE

    wait_until("the servers to hear who is idle", idle_in_fleet)
    for view in (["top"], ["devices"], ["devices", "--node", fleet.first.name]):
        assert set(re.findall(r"(\S+)\.main\[0\].* IDLE \d+[sm]", fleet.command(*view))) == IDLE
    top = fleet.command("top")
    assert re.search(r"train.main\[0\].* 90% busy\n", top)
    assert re.search(r"web.main\[0\].* 20% busy\n", top)
    assert re.search(r"old.main\[0\].* MiB\n", top)
    assert "0:0  SM 80%  tensor 50%  bandwidth 30%" in top and "Xid 13" in top
    cluster_top = fleet.command("top", "--cluster")
    assert "2 idle (z)" in cluster_top and "notebook (idle)" in cluster_top
    assert sorted(re.search(r"\[(...)\]", cluster_top)[1]) == ["#", ".", "z"]
    assert "USED includes what these jobs hold idle" in fleet.command("devices", "--cluster")
    assert all(map(fleet.cluster.untouched, fleet.allocations.values()))


def check_nomads_own_output(fleet):
    cluster = fleet.cluster
    stats = cluster.cli("node", "status", "-stats", fleet.first.node_id).partition("Device Stats")[
        2
    ]
    assert len(re.findall(r"Device += nvidia/gpu-memory", stats)) == 21
    assert len(re.findall(r"Memory budget += 1024 / 10240 MiB", stats)) == 2
    assert re.findall(r"Free += (.*)", stats) == ["2 of 22 units free (2048 MiB)"]
    assert re.search(r"Allocation utilization += 20 %", stats)
    of_task = cluster.cli("alloc", "status", "-stats", fleet.allocations["web"]["ID"])
    first, *others = re.findall(r"^nvidia/gpu-memory.*\] +(.*)", of_task, re.MULTILINE)
    assert first == "1024 / 10240 MiB"
    assert len(others) == 9 and all(each.startswith("counted in 1024mib-") for each in others)


def check_usage(server, fleet):
    """Each job's hours agree with the time for which Nomad says that it ran."""
    (brief,) = fleet.cluster.allocations("brief")
    assert brief["ClientStatus"] == "complete"
    for source in (["--prometheus", server.address], []):
        before = time.time()
        report = json.loads(fleet.command("usage", *source, "--by", "job", "--json"))
        slack = time.time() - before + 6  # for the command itself, a start, and the scrapes
        rows = {row["job"]: row for row in report["usage"]}
        assert set(rows) == {*HOLDS, "brief"}
        assert (rows["train"]["namespace"], rows["train"]["model"]) == ("team", H100)
        assert rows["brief"]["hours_held"] * 3600 == approx(15, abs=6)
        for name, part in HOLDS.items():
            seconds = before - fleet.allocations[name]["CreateTime"] / 1e9
            assert rows[name]["hours_held"] * 3600 / part == approx(seconds, abs=slack), name
        assert rows["old"]["hours_used"] is None
        assert rows["old"]["hours_unmeasured"] == rows["old"]["hours_held"]
        assert rows["notebook"]["hours_used"] < rows["notebook"]["hours_held"] * 0.2
        measured = rows["train"]["hours_held"] - rows["train"]["hours_unmeasured"]
        # It rested until it was loaded, and Nomad's stats are in whole seconds.
        assert measured * 0.4 < rows["train"]["hours_used"] <= measured * 0.9 + 1 / 3600
        assert report["since"] < timestamp(before - 29 * 86400)
        assert timestamp(before - 600) < report["data_since"] < report["data_until"]
        assert re.match(r".* \([\dms]+ of the 30d asked for\)\n", fleet.command("usage", *source))
        if source:
            now = time.time()
            held = server.query(queries_of("GPU-hours by job", 30 * 86400)[0], "job_id")
            in_usage = {name: row["hours_held"] for name, row in rows.items()}
            assert held == approx(in_usage, abs=(now - before + 6) / 3600)
            assert report["gaps"][0]["seconds"] == approx(30 * 86400, abs=600)
        else:
            assert "5 running and 1 ended" in report["coverage"]
            assert rows["brief"]["hours_used"] is None


@pytest.mark.long
def test_prometheus_shows_who_holds_and_who_uses(cluster, prometheus_bin, tmp_path):
    ports = [free_port(), free_port()]
    with closing(Prometheus(prometheus_bin, tmp_path / "prometheus", ports)) as server:
        server.start()
        fleet = Fleet(cluster, ports)
        usable = "sum(nomad_gpu_api_usable)"
        wait_until("both nodes to be scraped", lambda: server.query(usable) == {(): 2})
        fleet.start_jobs()
        fleet.make_trouble()
        check_the_dashboard(server, fleet)
        check_the_rules(server)
        check_the_views(fleet)
        check_nomads_own_output(fleet)
        check_usage(server, fleet)
