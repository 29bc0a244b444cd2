"""What nodes and the planner tell a team's token, and how the queue is shown."""

import random
import time
from dataclasses import replace

import msgspec
import pytest
from support.controllers import Bench, allocation
from support.processes import nomad_gpu
from support.sized import BOTH, machine
from support.stand_in import NomadStandIn
from support.stand_in.routes import DENIED, NO_LEADER

from nomad_gpu.cluster.planner.order import positions
from nomad_gpu.core.allocations import Amounts, Grant
from nomad_gpu.core.held import HELD, Held, held_by, hidden_in
from nomad_gpu.core.on_demand.messages import BOARD, BOARDS, FORMAT, LOCK, Board, Note, State
from nomad_gpu.core.records import Observed
from nomad_gpu.daemon.controllers.held_report import HeldReportController
from nomad_gpu.nomad.variables import Variables, decoded
from nomad_gpu.workflows.cluster import snapshot
from nomad_gpu.workflows.cluster.board import read_board, read_board_for
from nomad_gpu.workflows.cluster.board_writer import BoardWriter
from nomad_gpu.workflows.reports.queue import WaitingGroup, WantedDevices
from nomad_gpu.workflows.reports.sweeps import Sweep, folded

WRITE, READ_BOARD = "PUT /v1/var/*", f"GET /v1/var/nomad-gpu/{BOARD}"


def with_acls(nomad):
    nomad.serve("GET /v1/acl/token/self", {"AccessorID": "a", "Type": "client"})
    return nomad


def holder(number, **more):
    made = allocation(f"job-{number}", Grant("gpu", "A100", f"GPU-{number}"), **more)
    return replace(made, id=f"{number:08}-rest-of-the-id")


def note(namespace, job, group="g", text=""):
    return Note(namespace, job, group, 1, 0.0, State.NO_ROOM, text)


def as_a_team(nomad, *namespaces):
    nomad.fail(READ_BOARD, DENIED)
    return read_board_for(nomad.http, namespaces)


@pytest.mark.parametrize(
    "arguments",
    [["user"], ["viewer", "ml"], ["user", "ml", "--node-write"]]
    + [["user", name] for name in ("", "*", "ml-*", 'a" {}', "${x}", "ml\n", "a/b", "é", "a" * 64)],
)
def test_a_policy_is_for_one_namespace_as_nomad_names_them(arguments):
    result = nomad_gpu("policy", *arguments, status=2)
    assert result.stdout == "" and "Traceback" not in result.stderr


def test_a_hidden_allocation_keeps_all_but_its_names():
    theirs = holder(1, kind="batch", amounts=Amounts(1, 2, 3), ports=frozenset([80]))
    ours, ended = holder(2), holder(3, alive=False)
    sent = msgspec.json.encode(held_by([theirs, ours, ended]))
    assert b"job-" not in sent and b"default" not in sent
    (hidden,) = hidden_in(msgspec.json.decode(sent, type=Held), [ours], "node")
    kept = ("grants", "kind", "amounts", "ports")
    assert [getattr(hidden, each) for each in kept] == [getattr(theirs, each) for each in kept]
    assert str(hidden) == "another team (00000001)"


def test_a_device_that_has_changed_hands_has_only_its_new_holder():
    successor = replace(holder(2), grants=holder(1).grants)
    assert hidden_in(held_by([holder(1)]), [successor], "node") == []


def test_a_node_writes_only_changes_and_leaves_nothing_when_empty(tmp_path):
    bench = Bench(tmp_path, HeldReportController)
    variables = Variables(with_acls(bench.nomad).http)
    bench.nomad.running = [holder(1)]
    bench.run(100)
    bench.nomad.running = [holder(1, judged=False)]
    bench.run(100)
    assert len(bench.nomad.asked(WRITE)) == 1
    assert decoded(variables.read(HELD + "node"), Held) == held_by([holder(1)])
    bench.nomad.running = []
    bench.step()
    assert variables.under(HELD) == {}
    assert [fact.reports_held for fact in bench.facts] == [True]


def test_a_node_that_cannot_keep_its_variable_current_says_so(tmp_path):
    bench = Bench(tmp_path, HeldReportController, Observed(reports_held=True))
    with_acls(bench.nomad).running = [holder(1)]
    bench.nomad.fail(WRITE, NO_LEADER)
    bench.run(10)
    assert bench.facts == []
    bench.nomad.running = [holder(2)]
    bench.nomad.fail(WRITE, DENIED)
    bench.step()
    assert [fact.reports_held for fact in bench.facts] == [False]
    bench.run(100)
    bench.problem = "the token cannot read every namespace"
    bench.step()
    assert [fact.reports_held for fact in bench.facts] == [False, True, False]


def test_a_token_that_may_not_tell_what_is_held_causes_no_warning(tmp_path, caplog):
    caplog.set_level("INFO")
    bench = Bench(tmp_path, HeldReportController)
    with_acls(bench.nomad).running = [holder(1)]
    bench.nomad.fail(WRITE, *[DENIED] * 100)
    bench.run(600)
    assert [each.levelname for each in caplog.records] == ["INFO"]


def test_a_node_that_starts_removes_what_nodes_that_are_long_gone_have_left(tmp_path, monkeypatch):
    bench = Bench(tmp_path, HeldReportController)
    variables, now = Variables(with_acls(bench.nomad).http), time.time_ns()
    for node, hours in {"destroyed": 25, "restarting": 1}.items():
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda hours=hours: now - hours * 3600 * 10**9)
            variables.write(HELD + node, held_by([holder(2)]))
    bench.nomad.running = [holder(1)]
    bench.step()
    assert variables.under(HELD).keys() == {"node", "restarting"}


@pytest.mark.parametrize("may_read", [True, False])
def test_a_token_is_not_blamed_for_a_report_that_no_node_has_written(monkeypatch, may_read):
    nomad, node = NomadStandIn(), replace(machine("node", ["l4"], BOTH).node, report=None)
    monkeypatch.setattr(snapshot, "read_gpu_nodes", lambda *_, **__: [node])
    if not may_read:
        nomad.fail("GET /v1/var/*", DENIED)
    found = snapshot.read_cluster(nomad.http, [])
    (warning,) = found.warnings
    assert found.lacks_reports == ("policy user" in warning) == (not may_read)


def test_without_acls_nothing_is_written_for_teams(tmp_path):
    bench = Bench(tmp_path, HeldReportController)
    bench.nomad.running = [holder(1)]
    bench.step()
    BoardWriter(bench.nomad.http, "planner").show([note("ml", "a")], 0)
    assert (list(Variables(bench.nomad.http).under("")), bench.facts) == ([BOARD], [])


def test_the_groups_of_a_job_share_its_position():
    keys = [("a", "x", "1"), ("b", "x", "1"), ("a", "x", "2"), ("a", "y", "1")]
    assert list(positions(keys).values()) == [1, 2, 1, 3]


def test_one_teams_backlog_pushes_no_other_teams_note_off_a_board():
    nomad, noise = with_acls(NomadStandIn()), random.Random(0)
    backlog = [note("big", f"job-{n}", text=noise.randbytes(30).hex()) for n in range(5000)]
    BoardWriter(nomad.http, "planner").show([*backlog, note("small", "last")], 0)
    whole, own = read_board(nomad.http).board, as_a_team(nomad, "small").board
    assert 100 < len(whole.notes) < len(backlog)
    assert [(each.job, each.position) for each in own.notes] == [("last", 5001)]
    assert (whole.notes[-1], whole.notes[0].position) == (own.notes[0], 1)


def test_the_teams_boards_are_written_a_few_at_a_time_and_removed_when_empty():
    nomad = with_acls(NomadStandIn())
    variables = Variables(nomad.http)
    variables.write(BOARDS + "left-by-another", Board(FORMAT, "old", (note("x", "y"),)))
    writer, notes = BoardWriter(nomad.http, "planner"), [note(f"n{n}", "a") for n in range(25)]
    writer.show(notes, 0)
    assert len(variables.under(BOARDS)) <= 11
    for second in (1, 2):
        writer.show(notes, second)
    assert variables.under(BOARDS).keys() == {each.namespace for each in notes}
    nomad.requests.clear()
    writer.show(notes, 3)
    assert nomad.requests == []
    for second in (4, 5, 6):
        writer.show([], second)
    assert variables.under(BOARDS) == {}


def test_a_team_is_not_told_that_an_older_planner_is_none():
    nomad = with_acls(NomadStandIn())
    assert not as_a_team(nomad, "ml").is_hidden
    BoardWriter(nomad.http, "new").show([note("ml", "a")], 0)
    Variables(nomad.http).lock(LOCK, "the claim of an older planner")
    Variables(nomad.http).write(BOARD, Board(FORMAT, "old", (note("x", "b"), note("ml", "a"))))
    news = as_a_team(nomad, "ml")
    assert (news.board, news.is_hidden) == (None, True)
    assert [each.position for each in read_board(nomad.http).board.notes] == [1, 2]


def test_only_children_of_one_parent_that_wait_for_the_same_are_folded():
    def waiting(job, parent, namespace="ml", priority=50, count=1):
        needs = [WantedDevices("t", "nvidia/gpu", count, [], "")]
        return WaitingGroup(
            namespace, job, "g", priority, 1, 0, needs, State.NO_ROOM, "", 1, parent
        )

    apart = [
        waiting("s", None),
        waiting("other/dispatch-1", "other"),
        waiting("s/dispatch-2", "s", namespace="web"),
        waiting("s/dispatch-3", "s", priority=60),
        waiting("s/dispatch-4", "s", count=2),
    ]
    first, last = waiting("s/dispatch-1", "s"), waiting("s/dispatch-5", "s")
    rows = [sweep.groups for sweep in folded([first, *apart, last])]
    assert rows == [[first, last], *([each] for each in apart)]


@pytest.mark.parametrize(
    ("places", "shown"),
    [([3], "3"), ([3, 4, 9], "3-9"), ([3, None, 9], "3-?"), ([None, 3], "3-?"), ([None] * 2, "?")],
)
def test_a_sweep_has_no_last_position_while_any_is_unknown(places, shown):
    sweep = [WaitingGroup("ml", "s", "g", 50, 1, 0, [], State.NO_ROOM, "", each) for each in places]
    assert Sweep(sweep).positions == shown
