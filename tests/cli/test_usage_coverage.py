"""`usage --prometheus` on a real Prometheus that has little data, or scrapes seldom."""

import json
import time
from collections import defaultdict
from contextlib import closing

import pytest
from click.testing import CliRunner
from pytest import approx
from support.prometheus import Prometheus, series_name

from nomad_gpu.cli.main import main
from nomad_gpu.text import timestamp

MINUTE, HOUR = 60, 3600
START = int(time.time()) // HOUR * HOUR - 30 * HOUR


class Past:
    """Some nodes' scrapes, and what `usage` makes of them."""

    def __init__(self, server):
        self.server, self.series = server, defaultdict(list)

    def scrape(self, node, seconds, holders, answers=True, job="gpu", with_up=True):
        def add(name, value, **labels):
            key = series_name(name, job=job, instance=node, **labels)
            self.series[key].append((START + seconds + seconds % 7 / 100, value))  # never on time

        if with_up:
            add("up", int(answers))
        if answers:
            add("nomad_gpu_api_usable", 1)
            add("nomad_gpu_idle_after_seconds", 1800)
            for name in holders:
                add("nomad_gpu_allocation_gpus", 1, namespace=name, uuid=name)
                add("nomad_gpu_allocation_used_gpus", 0.5, namespace=name, uuid=name)

    def serve(self):
        self.server.backfill(self.series)
        self.server.start()

    def usage(self, *arguments):
        arguments = ["usage", "--prometheus", self.server.address, *arguments]
        return CliRunner().invoke(main, arguments, catch_exceptions=False).stdout

    def hours_and_gaps(self, first_hour, last_hour):
        since, until = (timestamp(START + hour * HOUR) for hour in (first_hour, last_hour))
        report = json.loads(self.usage("--since", since, "--until", until, "--json"))
        for row in report["usage"]:
            assert row["hours_used"] == approx(row["hours_held"] / 2, abs=1e-5)
        gaps = sorted((gap["node"] or "", gap["seconds"] / HOUR) for gap in report["gaps"])
        return {row["namespace"]: row["hours_held"] for row in report["usage"]}, gaps


@pytest.fixture
def past(prometheus_bin, tmp_path):
    with closing(Prometheus(prometheus_bin, tmp_path)) as server:
        yield Past(server)


def about(hours):
    return approx(hours, abs=0.03)


def test_nine_minutes_of_data_are_not_headed_thirty_days(past):
    for second in range(0, 9 * MINUTE - 30, 15):
        past.scrape("a", second, ["ml"])
    past.serve()
    report = json.loads(past.usage("--json"))
    since, until = report["data_since"], report["data_until"]
    assert report["since"] < timestamp(START - 28 * 24 * HOUR)
    assert timestamp(START - 1) <= since <= timestamp(START + 1)
    assert timestamp(START + 8 * MINUTE) < until < timestamp(START + 9 * MINUTE)
    heading = past.usage().splitlines()[0]
    assert heading.startswith(f"GPU-hours from {since} to {until} (8m")
    assert heading.endswith("s of the 30d asked for)")


def test_a_gap_has_the_node_s_name_unless_its_address_had_several(past):
    for second in range(0, 3 * HOUR, 30):
        past.scrape("a", second, ["ml"])
        for node, name in (("b", "gpu-\x1b[2J"), ("c", f"reused-{second // HOUR}")):
            past.scrape(node, second, [], answers=second // HOUR != 1)
            key = f'nomad_gpu_node_info{{instance="{node}",nomad_node="{name}"}}'
            past.series[key].append((START + second, 1))
    past.serve()
    gaps = json.loads(past.usage("--json"))["gaps"]
    names = {gap["node"]: gap["node_name"] for gap in gaps}
    assert names == {None: None, "b": "gpu-\x1b[2J", "c": None}
    table = past.usage()
    assert "Gap: gpu-\\x1b[2J (b) was silent" in table and "Gap: c was silent" in table


@pytest.mark.parametrize("minutes", [5, 6, 15, 60])
def test_sparse_scrapes_count_in_full_and_hide_no_gap(past, minutes):
    """Prometheus is down for hour 4, and node b for hour 7. Node c is scraped every 30 s."""
    for second in range(0, 12 * HOUR, 30):
        if (hour := second // HOUR) == 4:
            continue
        if second % (minutes * MINUTE) == 0:
            past.scrape("a", second, ["whole", "short"] if hour == 2 else ["whole"], job="slow")
            past.scrape("b", second, ["patchy"], answers=hour != 7, job="slow")
        past.scrape("c", second, ["dense"] if hour == 2 else [])
    past.serve()
    hours, gaps = past.hours_and_gaps(0, 12)
    dense = hours.pop("dense")  # with no mark of its end, Prometheus carries it on for 5 minutes
    assert 1 <= dense < 1.09
    assert hours == {"whole": about(11), "patchy": about(10), "short": about(1)}
    assert sum(each for node, each in gaps if node in ("", "b")) == about(2)
    assert sum(each for node, each in gaps if node in ("", "a")) == about(1)
    assert past.hours_and_gaps(9.2, 9.4) == ({"whole": about(0.2), "patchy": about(0.2)}, [])


def test_an_interval_may_change_and_a_federated_job_has_no_up(past):
    for second in [*range(0, 3 * HOUR, 60), *range(3 * HOUR, 7 * HOUR, 600)]:
        past.scrape("a", second, ["ml"], with_up=False)
    past.serve()
    hours, ((_, at_the_change),) = past.hours_and_gaps(0, 7)
    assert hours["ml"] + at_the_change == about(7) and at_the_change < 600 / HOUR


def test_a_node_that_seldom_answers_is_not_taken_for_one_that_is_seldom_scraped(past):
    for second in range(0, 6 * HOUR, 30):
        past.scrape("a", second, ["ml"], answers=second % (20 * MINUTE) == 0)
    past.serve()
    hours, gaps = past.hours_and_gaps(0, 6)
    assert hours == {"ml": about(1.5)} and len(gaps) == 18
