"""The web page's guards, its load on Nomad, and what it shows of a large fleet."""

import re
import socket
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.processes import nomad_gpu
from support.small_cluster import SmallCluster
from support.stand_in import DENIED, NomadStandIn

from nomad_gpu.cli.top import _FleetScreen
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.errors import ForbiddenError, NomadError
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.ui import shared_reads
from nomad_gpu.ui.app import make_app
from nomad_gpu.ui.drawing import team_marks
from nomad_gpu.ui.shared_reads import Pace, SharedRead
from nomad_gpu.workflows.cluster.fleet import FleetSurvey
from nomad_gpu.workflows.reports import cluster as cluster_report


@pytest.fixture(autouse=True)
def _every_request_is_the_callers(monkeypatch):
    monkeypatch.setattr("nomad_gpu.ui.app.is_callers", lambda *ports: True)


def with_holder(name="train"):
    nomad, grant = NomadStandIn(), Grant("gpu", "L4", "GPU-0")
    nomad.offered = {grant}
    nomad.running = [Allocation("a", "ml", name, "main", f"{name}[0]", "batch", (grant,))]
    nomad.serve("GET /v1/client/stats", {})
    return nomad


def view(client, query="", secret=""):
    def once_read():
        response = client.get(f"/view{query}", headers={"X-Nomad-Token": secret})
        return response if response.status_code != 202 else None

    return wait_until("the view", once_read)


@pytest.mark.parametrize(
    ("name", "status"),
    [
        *((each, 200) for each in ("localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:4649")),
        *((each, 421) for each in ("example.com", "localhost.example.com:4649", "127.0.0.1.x", "")),
    ],
)
def test_on_loopback_it_refuses_other_host_names(name, status):
    client = make_app(NomadStandIn().http, "127.0.0.1").test_client()
    assert client.get("/", environ_overrides={"HTTP_HOST": name}).status_code == status


def test_nothing_can_be_posted_and_no_other_host_can_be_loaded_from():
    client = make_app(NomadStandIn().http, "127.0.0.1").test_client()
    assert [client.post(path).status_code for path in ("/", "/view")] == [405, 405]
    assert client.get("/").headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_without_acls_any_address_shows_the_fleet():
    assert "train" in view(make_app(with_holder().http, None).test_client()).text


def test_names_and_filters_stay_text():
    client = make_app(with_holder('"><b>\u202e`x`').http, "localhost").test_client()
    shown = view(client, '?on=node&device=GPU-0&job="><b>').text
    assert "&#34;&gt;&lt;b&gt;\\u202e`x`[0]" in shown
    assert '"><b>\\' not in shown and "\u202e" not in shown
    assert "That device is gone" in view(client, "?on=node&device=other").text


def test_a_token_that_may_not_read_the_queue_or_the_nodes_is_told_so():
    nomad = with_holder()
    nomad.fail("GET /v1/evaluations", DENIED)
    shown = view(make_app(nomad.http, "localhost").test_client()).text
    assert "The queue is not shown" in shown and "train" in shown
    nomad.fail("GET /v1/nodes", DENIED)
    assert view(make_app(nomad.http, "localhost").test_client()).status_code == 401


def test_a_large_fleet_opens_on_a_summary_with_trouble_first(monkeypatch):
    (node,) = SmallCluster(2).nodes()
    nodes = []
    for number in range(70):
        names = {"node.unique.id": f"id-{number}", "node.pool": "", "node.datacenter": ""}
        own = replace(node, name=f"gpu-{number}", attributes=names)
        nodes.append(replace(own, closed="is draining") if number == 40 else own)
    monkeypatch.setattr(cluster_report, "survey", lambda http, targets: FleetSurvey(nodes, []))
    client = make_app(NomadStandIn().http, "localhost").test_client()
    assert re.findall(r'id="(id-\d+)" class="tile', view(client).text)[:2] == ["id-40", "id-0"]
    for query, drawn in (("", 0), ("?node=GPU-1", 11), ('?node="gpu-1"', 1)):
        assert view(client, query).text.count('class="node"') == drawn

    screen = [line.plain for line in _FleetScreen(NomadStandIn().http, Targets()).lines(20)]
    assert len(screen) <= 20 and screen[1].startswith("gpu-40")


class Clock:
    """Time that passes only when told, and reads that are made at once."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        fake = SimpleNamespace(Thread=self._thread, Lock=threading.Lock)
        monkeypatch.setattr(shared_reads, "threading", fake)

    def _thread(self, target, args, daemon):
        return SimpleNamespace(start=lambda: target(*args))

    def __call__(self):
        return self.now


def test_more_viewers_take_turns_and_add_no_reads(monkeypatch):
    clock, reads = Clock(monkeypatch), []

    def read(name):
        reads.append(name)
        clock.now += 0.5

    pace = Pace(2.0, 10, clock)
    shared = [SharedRead(lambda name=name: read(name), pace) for name in "abc"]
    while clock.now < 31:
        for each in [shared[0]] * 50 + shared:
            each.latest()
        clock.now += 0.25
    assert sorted(reads[:3]) == sorted(reads[3:]) == list("abc")


def test_a_value_outlasts_an_outage_but_neither_a_refusal_nor_an_absence(monkeypatch):
    clock = Clock(monkeypatch)
    outage, refusal = NomadError("down", is_transient=True), ForbiddenError("no")
    answers = iter(["first", outage, refusal, "second", outage])

    def read():
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    shared, seen = SharedRead(read, Pace(1.0, monotonic=clock)), []
    for pause in (0, 2, 2, 2, 100):
        clock.now += pause
        seen.append(((latest := shared.latest()).value, latest.error))
    assert seen == [
        ("first", None),
        ("first", outage),
        (None, refusal),
        ("second", None),
        (None, outage),
    ]


def test_a_new_viewer_need_not_wait_out_a_long_pause_but_adds_to_it(monkeypatch):
    clock = Clock(monkeypatch)
    pace = Pace(10.0, monotonic=clock)
    shared = [SharedRead(lambda: "read", pace) for _ in range(5)]
    assert [each.latest().value for each in shared] == ["read"] * 4 + [None]
    clock.now = 39
    assert shared[4].latest().value is None
    clock.now = 40
    assert shared[4].latest().value == "read"


def test_a_read_that_hangs_holds_up_no_viewer_and_one_that_crashes_leaves_no_old_value():
    answer, values = threading.Event(), iter(["first"])
    shared = SharedRead(lambda: answer.wait() and next(values), Pace(0.0))
    assert shared.latest().value is None
    answer.set()
    wait_until("the answer", lambda: shared.latest(may_read=False).value)
    assert wait_until("the crash", lambda: shared.latest().error) and not shared.latest().value


def test_an_old_reading_shows_its_age(monkeypatch):
    client = make_app(with_holder().http, "localhost").test_client()
    assert 'id="age"' not in view(client).text
    monkeypatch.setattr(shared_reads.Latest, "age", 75.0)
    assert "as of 1m15s ago" in view(client).text


def test_a_short_window_keeps_the_head_of_the_teams():
    nomad = with_holder()
    teams = [{"Name": f"team-{n:02}", "Meta": {"gpu_limit": "1"}} for n in range(30)]
    nomad.serve("GET /v1/namespaces", teams)
    screen = [line.plain for line in _FleetScreen(nomad.http, Targets()).lines(23)]
    assert len(screen) == 23 and "team-00" in "".join(screen) and "taller" in screen[-1]


def test_teams_have_different_tags_and_the_first_eight_different_colours():
    marks = team_marks(["a", "aa", "ab", "research", "recsys", "re", "r", "", "ml"])
    assert len({m.tag for m in marks.values()}) == len({m.colour for m in marks.values()}) == 8


@pytest.mark.parametrize("address", ["4649", ":4649", "localhost", "::1:80", "a:65536", "a b:1"])
def test_a_bad_address_is_refused_with_an_example(address):
    assert "127.0.0.1:8080" in nomad_gpu("ui", "--listen", address, status=2).stderr


@pytest.mark.own_process
def test_a_port_in_use_and_a_bad_nomad_address_get_one_message():
    assert "NOMAD_ADDR" in nomad_gpu("ui", status=1).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"NOMAD_ADDR": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        said = nomad_gpu("ui", "--listen", listen, env=env, status=1).stderr
    assert "will keep trying" in said and "in use" in said and "--listen" in said
