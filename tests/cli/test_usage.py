"""`usage --prometheus`, on a real Prometheus that has been given two days of the past."""

import csv
import json
import time
from collections import defaultdict
from contextlib import closing

import pytest
from click.testing import CliRunner
from pytest import approx
from support.manual import PAGE_WIDTH, assert_shown
from support.prometheus import Prometheus
from support.released import lost_shapes, shape_of

from nomad_gpu.cli.main import main
from nomad_gpu.sim.nomad.agent import free_port
from nomad_gpu.text import timestamp

HOUR = 3600
START = int(time.time()) // HOUR * HOUR - 60 * HOUR
H100 = "NVIDIA H100 80GB HBM3"
FORMULA = '=cmd|"x",\x1b[31m'


def two_days():
    """Prometheus is down for hours 10 and 11, node b for hour 20, and b's token fails for hour 30.

    Node b is scraped twice, and node c has a release that does not count GPUs.
    """
    series = defaultdict(list)
    for second in range(0, 48 * HOUR, 30):
        hour = second // HOUR

        def add(name, node, value, second=second, **labels):
            for job in ("gpu", 'again"') if node == "b" else ("gpu",):
                pairs = {"job": job, "instance": f"gpu-{node}", **labels}.items()
                text = ",".join(f'{k}="{v.replace(chr(34), chr(92) + chr(34))}"' for k, v in pairs)
                series[f"{name}{{{text}}}"].append((START + second + 7, value))

        def holds(node, namespace, job, gpus, used):
            labels = {"namespace": namespace, "job_id": job, "model": H100, "uuid": job}
            add("nomad_gpu_allocation_gpus", node, gpus, **labels)
            if used is not None:
                add("nomad_gpu_allocation_used_gpus", node, used, **labels)

        if hour in (10, 11):
            continue
        for node in "abc" if hour < 2 else "ab":
            is_up = (node, hour) != ("b", 20)
            add("up", node, int(is_up))
            if is_up:
                add("nomad_gpu_api_usable", node, int((node, hour) != ("b", 30)))
            if is_up and node != "c":
                add("nomad_gpu_idle_after_seconds", node, 1800)
        for node in "ab" if hour != 20 else "a":
            add("nomad_gpu_healthy", node, 1, model=H100, gpu_uuid=node)
        if hour < 24:
            add("nomad_gpu_waiting_by_request", "b", 0, request="other")
        if 5 <= hour < 8:
            add("nomad_gpu_waiting_by_request", "b", 2, request="4 gpu")
        holds("a", "ml", "train", 1, 0.5 if hour < 24 else None)
        if hour < 4:
            holds("a", "ml", FORMULA, 0.25, None)
        if hour not in (20, 30):
            holds("b", "web", f"serve/periodic-{hour // 24}", 0.5, 0)
    return series


@pytest.fixture
def server(prometheus_bin, tmp_path):
    with closing(Prometheus(prometheus_bin, tmp_path)) as server:
        server.backfill(two_days())
        server.start()
        yield server


def usage(*arguments, status=0):
    result = CliRunner(env=PAGE_WIDTH).invoke(main, ["usage", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_hours_and_gaps_in_each_format(server):
    def between(first_hour, last_hour, *more):
        since, until = (timestamp(START + hour * HOUR) for hour in (first_hour, last_hour))
        return usage("--prometheus", server.address, "--since", since, "--until", until, *more)

    def about(hours):
        return approx(hours, abs=0.08)  # a sample stands for two and a half scrapes

    report = json.loads(between(0, 48, "--by", "job", "--json").stdout)
    shapes = {"usage --prometheus URL --by job": shape_of(report)}
    assert lost_shapes(shapes, "0.2.0/prometheus-json-shapes.json") == {}
    figures = {
        row["job"]: (row["hours_held"], row["hours_used"], row["hours_unmeasured"])
        for row in report["usage"]
    }
    assert figures == {
        "train": (about(46), about(11), about(24)),
        "serve": (about(22), 0, 0),
        FORMULA: (about(1), None, about(1)),
    }
    gaps = sorted((gap["node"] or "", gap["seconds"] / HOUR) for gap in report["gaps"])
    assert gaps == [("", about(2)), ("gpu-b", about(1)), ("gpu-b", about(1)), ("gpu-c", about(2))]
    starts = [gap["since"][:13] for gap in report["gaps"] if gap["node"] == "gpu-b"]
    assert starts[0] == timestamp(START + 20 * HOUR)[:13]

    halves = [json.loads(between(*hours, "--json").stdout) for hours in [(0, 5), (5, 48)]]
    assert sum(half["usage"][0]["hours_held"] for half in halves) == about(47)
    assert "job" not in halves[0]["usage"][0]

    result = between(0, 48, "--by", "job", "--csv")
    heading, *rows = csv.reader(result.stdout.splitlines())
    assert heading == ["namespace", "job", "model", "hours_held", "hours_used", "hours_unmeasured"]
    assert (rows[2][1], rows[2][4]) == ('\'=cmd|"x",\\x1b[31m', "")
    assert "Gap: no node reported for 1h59m" in result.stderr

    table = between(0, 48, "--by", "job").stdout
    assert "\x1b" not in table and "Gap: gpu-b was silent or missed allocations for" in table
    assert [line.split()[-3:-1] for line in table.splitlines()[3:5]] == [["0.00", "0%"], ["?", "?"]]

    # The manual's example stands for hours 5 to 29, and for this server's port.
    assert_shown(
        "docs/usage.md",
        "nomad-gpu usage --prometheus http://127.0.0.1:9090 --since 2026-11-02 --until 2026-11-03"
        " --by job",
        between(5, 29, "--by", "job").stdout,
    )

    recent = json.loads(usage("--prometheus", f"{server.address}/", "--json").stdout)
    assert recent["usage"][0]["hours_held"] == about(47)
    assert recent["gaps"][0]["seconds"] > 27 * 24 * HOUR
    for address, since, message in [
        (server.address, "1h", "has no metrics of nomad-gpu"),
        (f"{server.address}/graph", "1d", "did not answer as Prometheus does"),
    ]:
        assert message in usage("--prometheus", address, "--since", since, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--since", "30"], 2, 'give an age such as "30d"'),
        (["--since", "last week"], 2, 'give an age such as "30d"'),
        (["--since", "1M"], 2, 'give a month as "30d"'),
        (["--since", "9999d"], 2, "at most 400 days"),
        (["--since", "1h", "--until", "2h"], 2, "before --until"),
        (["--since", "2999-01-01"], 2, "before now"),
        (["--json", "--csv"], 2, "only one of"),
        (["--prometheus", ""], 1, "is not the address of a Prometheus server"),
        (["--prometheus", "ftp://me:secret@host"], 1, "me:***@host"),
        (["--prometheus", "me:secret@127.0.0.1:{port}", "--since", "1 W"], 1, "Connection refused"),
    ],
)
def test_bad_input_gets_one_message(arguments, status, message):
    result = usage(*(each.format(port=free_port()) for each in arguments), status=status)
    assert message in result.stderr and "secret" not in result.output


def test_capacity_and_waits_are_counted_once_and_each_have_a_table(server):
    source = "--prometheus", server.address, "--since", "70h"
    account = json.loads(usage(*source, "--json").stdout)
    (capacity,), (wait,) = account["capacity"], account["waits"]
    assert capacity["hours_capacity"] == approx(46 + 45, abs=0.2)
    assert capacity["hours_held"] == approx(sum(row["hours_held"] for row in account["usage"]))
    assert wait == {"request": "4 gpu", "hours_waited": approx(6, abs=0.1)}
    for by, row in (("model", capacity), ("request", wait)):
        lines = usage(*source, "--by", by, "--csv").stdout.splitlines()
        assert list(csv.DictReader(lines, quoting=csv.QUOTE_NONNUMERIC)) == [row]
    assert all(word in usage(*source).stdout for word in ("CAPACITY", "WAITED", "4 gpu"))
    later = "--prometheus", server.address, "--since", "20h"
    assert "The hours waited are not known." in usage(*later).stdout
