"""The dashboard over long ranges, on a real Prometheus that has been given some of the past."""

import json
import time
from collections import defaultdict
from contextlib import closing

import pytest
from click.testing import CliRunner
from pytest import approx
from support.grafana import PANELS, interval_of, node_choices, queries_of
from support.prometheus import Prometheus, rules_in, series_name

from nomad_gpu.cli.main import main
from nomad_gpu.text import timestamp

MINUTE, HOUR, DAY = 60, 3600, 86400
START = int(time.time()) // DAY * DAY - 2 * DAY
END = START + 6 * HOUR
RANGES = [30 * DAY, 6 * HOUR, 7 * DAY, 365 * DAY]
ODD_NAME = 'a "b"} \\ (é|$node'
NODES = ["a:9835", "b:9835", "old:9835"]
# The minutes at which each job starts and ends. Only the first spans a multiple of 20 minutes.
JOBS = {"on-a-step": (38, 43), "between-steps": (63, 68), "long": (100, 340), "last": (353, 358)}


def six_hours():
    """Prometheus is down for a quarter of the fourth hour, and each card draws 1 kW.

    Node a is scraped twice and restarts every two hours, the first time with a new card. It has no
    name at first, and then two. Node b is gone after two hours, and the third never has a name.
    """
    series = defaultdict(list)
    for second in range(7, 6 * HOUR, 15):
        minute, hour = second / MINUTE, second // HOUR

        def add(name, node, value, second=second, **labels):
            for job in ("gpu", "again") if node == "a" else ("gpu",):
                key = series_name(f"nomad_gpu_{name}", job=job, instance=f"{node}:9835", **labels)
                series[key].append((START + second, value))

        if 200 <= minute < 215:
            continue
        for node in ("a", "b", "old") if hour < 2 else ("a", "old"):
            card = {"gpu": "0", "gpu_uuid": f"{node}{min(hour // 2, 1)}", "model": "L4"}
            for name in ("build_info", "api_usable", "idle_after_seconds"):
                add(name, node, 1)
            add("healthy", node, 1, **card)
            add("power_watts", node, 1000, **card)
            add("energy_joules_total", node, second % (2 * HOUR) * 1000, **card)
        add("evictions_total", "a", 3 * (minute % 120 > 20), cause="fault")
        if hour > 0:
            add("node_info", "a", 1, nomad_node="first" if hour < 3 else ODD_NAME)
        if hour < 2:
            add("node_info", "b", 1, nomad_node="gone")
        for job, (began, ended) in JOBS.items():
            labels = {"namespace": "ml", "job_id": job, "alloc_id": job, "model": "L4", "uuid": job}
            # A backfill cannot mark a series as ended, as a scrape does, so it ends with zeros.
            if began <= minute < ended + 1:
                add("allocation_gpus", "a", int(minute < ended), **labels)
            if began + 2 <= minute < ended + 1:
                add("allocation_used_gpus", "a", (minute < ended) / 2, **labels)
    return series


@pytest.fixture
def server(prometheus_bin, tmp_path):
    with closing(Prometheus(prometheus_bin, tmp_path)) as server:
        server.backfill(six_hours())
        server.start()
        yield server


@pytest.mark.parametrize("evaluation_interval", [15, 60])
def test_gpu_hours_are_those_of_usage_over_any_range(server, evaluation_interval):
    rules = rules_in("recording-rules.yml")
    while_up = [(START + 11, START + 200 * MINUTE), (START + 215 * MINUTE + 11, END)]
    for of_other_rules in (False, True):
        some = [rule for rule in rules if (":nomad_gpu" in rule["expr"]) == of_other_rules]
        server.record(some, while_up, evaluation_interval)
    seconds = {job: (ended - began) * MINUTE for job, (began, ended) in JOBS.items()}
    seconds["long"] -= 15 * MINUTE
    for length in RANGES:
        held, used, use, unmeasured = (
            server.query(query, "job_id", time=END)
            for query in queries_of("GPU-hours by job", length)
        )
        assert held == approx({job: each / HOUR for job, each in seconds.items()})
        assert used == approx({job: (each - 120) / 2 / HOUR for job, each in seconds.items()})
        assert use == dict.fromkeys(JOBS, 0.5)
        assert unmeasured == approx(dict.fromkeys(JOBS, 120 / HOUR))

    arguments = ["usage", "--prometheus", server.address, "--until", timestamp(END), "--by", "job"]
    rows = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)["usage"]
    for column, name in ((held, "hours_held"), (used, "hours_used")):
        assert {row["job"]: row[name] for row in rows} == approx(column, abs=MINUTE / HOUR)


@pytest.mark.parametrize("is_federated", [False, True])
def test_gpu_hours_go_by_the_samples_that_are_stored(server, is_federated):
    """The interval's own rule was not loaded yet, or only some of the samples were federated."""
    rules = [rule for rule in rules_in("recording-rules.yml") if ":nomad_gpu" not in rule["expr"]]
    if is_federated:
        rules.append({"record": "rules:nomad_gpu_evaluation_interval:seconds", "expr": "15"})
    server.record(rules, [(START + 11, START + 200 * MINUTE), (START + 215 * MINUTE + 11, END)], 60)
    minutes = {"on-a-step": 5, "between-steps": 5, "long": 225, "last": 5}
    for length in (6 * HOUR, 7 * DAY, 30 * DAY):
        held = server.query(queries_of("GPU-hours by job", length)[0], "job_id", time=END)
        assert held == approx({job: each / 60 for job, each in minutes.items()})


def test_counters_and_names_outlast_restarts_and_changes(server):
    def graph(title, length):
        step, (query,) = interval_of(PANELS[title], length), queries_of(title, length, NODES)
        return server.api("query_range", query=query, start=START, end=END, step=step)["result"]

    names = dict(zip(NODES, [ODD_NAME, "gone", "old:9835"], strict=True))
    for length in RANGES:
        assert node_choices(server, length, time=END) == names
        (query,) = queries_of("Energy", length, NODES)
        kwh = server.query(query, "nomad_node", time=END)
        assert kwh == approx({ODD_NAME: 6, "gone": 2, "old:9835": 6}, abs=0.02)

    (stops,) = graph("Allocations stopped", 40 * DAY)
    assert [count for _, count in stops["values"]] == ["3", "3", "3"]
    (stops,) = graph("Allocations stopped", 6 * HOUR)
    assert {count for _, count in stops["values"]} == {"0", "3"}

    lines = [each for each in graph("Power", 6 * HOUR) if each["metric"]["job"] == "again"]
    assert {each["metric"]["nomad_node"] for each in lines} == {"a:9835", "first", ODD_NAME}
    points = [(each["metric"]["gpu_uuid"], *point) for each in lines for point in each["values"]]
    assert len(points) == len(set(points)) and {watts for *_, watts in points} == {"1000"}
