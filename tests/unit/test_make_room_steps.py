"""`make-room` and `queue` on a stand-in: each way out of a run, and what `queue` costs."""

from dataclasses import replace

import msgspec
import pytest
from support.small_cluster import SmallCluster
from support.stand_in import DENIED, NO_LEADER, NomadStandIn, Refusal, answers

from nomad_gpu.cluster.explain.in_the_way import described
from nomad_gpu.cluster.room.advice import advise
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.room.verdicts import Holders
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.teams.cards import CardCounter
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.on_demand.messages import (
    BOARD,
    FORMAT,
    REPORTS,
    ROOM_REQUESTS,
    Board,
    NodeReport,
    Note,
    RoomRequest,
    Standing,
    State,
)
from nomad_gpu.errors import RefusedError
from nomad_gpu.nomad.jobs import fetch
from nomad_gpu.nomad.variables import ROOT, Variables, decoded
from nomad_gpu.workflows.cluster.board import PlannerNews
from nomad_gpu.workflows.cluster.room_plan import RoomPlan, why_nothing_moves
from nomad_gpu.workflows.make_room import RoomMaker, RoomOutcome, require_right_to_ask
from nomad_gpu.workflows.reports.queue import read_queue


class Run:
    """A plan to move `web` for `big`. Each pause takes a minute, and calls the next of `steps`."""

    def __init__(self, with_batch=False):
        cluster = SmallCluster(1, 1)
        cluster.start("web", "10GB@web", on=0, kind="service")
        cluster.start("db", "10GB@db", on=1, kind="service", meta={"gpu_movable": "false"})
        if with_batch:
            cluster.start("work", "10GB@work", on=0)
        cluster.submit("big", "gpu@big")
        nodes, jobs = cluster.nodes(), cluster.jobs.values()
        running = Running({a.key[:2]: a.job.terms for a in jobs}, {a.key: a for a in jobs})
        holders = Holders(nodes, running, CardCounter(nodes), 0.0)
        advice = advise(Draft(nodes), [cluster.jobs["big"]], nodes, holders, 64)
        self.plan = RoomPlan(advice, described(advice, 0.0, True, True), None, [])
        (self.old,) = cluster.of("web")
        self.nomad, self.now, self.said, self.asked = NomadStandIn(), 0.0, [], []
        self.variables, self.outcome = Variables(self.nomad.http), RoomOutcome("big", "default")
        self.nomad.running = [self.old]
        self.nomad.serve("GET /v1/job/big", {"ID": "big"})
        self.nomad.serve("GET /v1/job/big/summary", {"Summary": {"main": {"Queued": 1}}})

    def go(self, *steps):
        left = list(steps)

        def pause(seconds):
            self.now += 60
            self.asked += self.requests()
            if left:
                left.pop(0)()

        more = self.said.append, lambda: self.now, pause
        RoomMaker(self.nomad.http, self.plan, self.outcome, *more).run()

    def requests(self):
        names = self.variables.under(ROOM_REQUESTS)
        return [decoded(self.variables.read(ROOM_REQUESTS + n), RoomRequest) for n in names]

    def stop(self):
        self.nomad.change(self.old.id, moved=True, alive=False)

    def replace(self):
        self.nomad.running.append(replace(self.old, id="new", created_at=self.old.created_at + 1))

    def start(self):
        self.nomad.running.append(Allocation("big0", "default", "big", "main", "big[0]", "batch"))


def test_it_asks_until_the_job_and_the_replacement_run_and_outlasts_an_election():
    run = Run()
    run.go(lambda: run.nomad.fail("PUT /v1/var/*", NO_LEADER), run.stop, run.start, run.replace)
    assert run.asked == [RoomRequest("default", "big", (run.old.id,))] * 4
    assert (run.outcome.moved, run.outcome.running, run.requests()) == ([run.old.id], True, [])
    assert run.said[-1].endswith("is replaced by new, which runs")


@pytest.mark.parametrize(("with_batch", "said"), [(True, "batch work"), (False, "not started")])
def test_it_ends_when_the_moves_are_done(with_batch, said):
    run = Run(with_batch)
    run.go(run.stop, run.replace)
    assert (said in run.said[-1], run.outcome.running, run.requests()) == (True, False, [])


def decline(run):
    run.variables.write(REPORTS + "n0", NodeReport(FORMAT, "", 0, (), (), declined=(run.old.id,)))


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (decline, "n0 has declined to move"),
        (lambda run: None, "nothing has moved in 5m"),
        (Run.stop, "has made no progress"),
        (lambda run: run.nomad.serve("GET /v1/job/big", {"Stop": True}), "has been stopped"),
    ],
)
def test_each_failure_is_named_and_leaves_no_request(step, said):
    run = Run()
    with pytest.raises(RefusedError, match=said):
        run.go(lambda: step(run))
    assert (run.requests(), run.outcome.changed) == ([], True)


def test_ctrl_c_removes_the_request_and_one_that_a_killed_command_left_but_not_a_live_one():
    run, theirs = Run(), RoomRequest("ml", "other", ())
    run.variables.write(ROOM_REQUESTS + "killed", RoomRequest("ml", "old", ()))
    run.nomad.variables.by_path[f"{ROOT}{ROOM_REQUESTS}killed"]["ModifyTime"] -= 120 * 10**9
    run.variables.write(ROOM_REQUESTS + "live", theirs)

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.go(interrupt)
    assert run.requests() == [theirs]


@pytest.mark.parametrize("route", ["PUT /v1/var/*", "DELETE /v1/var/*"])
def test_a_token_that_may_not_ask_is_refused_with_the_policy(route):
    nomad = NomadStandIn()
    nomad.fail(route, DENIED)
    with pytest.raises(RefusedError, match="policy operator"):
        require_right_to_ask(nomad.http)
    assert not nomad.variables.by_path


def test_it_needs_a_planner_that_moves_work():
    plan, note = Run().plan, Note("default", "big", "main", 1, 0.0, State.NO_ROOM, "")
    old = Board(FORMAT, "n0", (note,))
    new = Board(FORMAT, "n0", (note,), revision=1)
    found = [
        why_nothing_moves(plan.advice, plan.in_the_way, PlannerNews(b)) for b in (None, old, new)
    ]
    assert ("no planner" in found[0].cause, "upgrade" in found[1].fix, found[2]) == (
        True,
        True,
        None,
    )


def test_queue_reads_no_node_while_nothing_waits_in_a_lone_namespace():
    nomad = NomadStandIn()
    assert read_queue(nomad.http, with_findings=True).teams == []
    assert not nomad.asked("GET /v1/nodes") + nomad.asked("GET /v1/allocations")


def test_queue_shows_a_team_with_settings_while_nothing_waits():
    nomad = NomadStandIn()
    nomad.serve("GET /v1/namespaces", [{"Name": "ml", "Meta": {"gpu_limit": "two"}}])
    report = read_queue(nomad.http, with_findings=True)
    assert [(each.namespace, each.limit) for each in report.teams] == [("ml", 0)]
    assert 'gpu_limit = "two"' in report.warnings[0] and "no effect" in report.warnings[1]


def crowded(jobs):
    """One held GPU, and a waiting job for each namespace and id."""
    nomad, grant = NomadStandIn(), Grant("gpu", "L4", "GPU-0")
    nomad.offered = {grant}
    nomad.running = [Allocation("a", "default", "holder", "main", "holder[0]", "batch", (grant,))]
    waiting = {
        name: Allocation("", space, name, "main", "", "batch", (grant,)) for space, name in jobs
    }
    blocked = [
        {"ID": name, "Namespace": a.namespace, "JobID": name, "Priority": 50, "CreateIndex": n}
        for n, (name, a) in enumerate(waiting.items())
    ]
    blocked = [each | {"Status": "blocked", "CreateTime": each["CreateIndex"]} for each in blocked]
    nomad.serve("GET /v1/evaluations", lambda r: blocked * (r.query["status"] == "blocked"))
    everything = waiting | {"holder": nomad.running[0]}
    nomad.serve(
        "GET /v1/job/*",
        lambda r, name: answers.job_of([everything.get(name, nomad.running[0])], lambda _: 1),
    )
    nomad.serve("GET /v1/job/*/summary", {"Summary": {"main": {"Queued": 1}}})
    nomad.serve("GET /v1/jobs", [])
    return nomad


def test_queue_names_holders_for_the_first_few_different_jobs_only():
    nomad = crowded([(f"team-{n // 50}", f"job-{n}") for n in range(1000)])
    report = read_queue(nomad.http, with_findings=True)
    advised = [each.job for each in report.waiting if each.in_the_way]
    assert advised == ["job-0", "job-50", "job-100", "job-150", "job-200"]
    assert (len(nomad.asked("GET /v1/nodes")), len(nomad.asked("GET /v1/job/holder"))) == (1, 1)


@pytest.mark.parametrize("noted", [4, 1])
def test_queue_has_the_planners_order_and_names_nobody_for_a_job_that_is_served(noted):
    nomad = crowded([("a", "a1"), ("a", "a2"), ("b", "b1"), ("b", "b2")])
    in_order = ["b1", "a1", "b2", "a2"]
    states = [State.MAKING, *[State.NO_ROOM] * 3]
    notes = [Note(n[0], n, "main", 1, 0.0, s, "") for n, s in zip(in_order, states, strict=True)]
    teams = Standing("a", 0.5, 2, 0.25), Standing("b", 0, 2, 0.75)
    Variables(nomad.http).write(BOARD, Board(FORMAT, "node", tuple(notes[:noted]), 1, teams))
    report = read_queue(nomad.http, with_findings=True)
    assert [each.job for each in report.waiting] == in_order
    assert [each.job for each in report.waiting if each.in_the_way] == ["a1", "b2"]
    assert [(t.namespace, t.share) for t in report.teams][:2] == [("a", 0.25), ("b", 0.75)]
    assert sum("a label of its own" in each for each in report.warnings) == (noted == 4)


def test_queue_names_nobody_for_a_job_for_which_the_planner_is_preempting():
    cluster = SmallCluster(1, make_room="preempt", min_run_time="1s")
    cluster.start("low", "gpu@low", priority=10)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.submit("later", "gpu@later", priority=10)
    cluster.step()
    notes = tuple(msgspec.structs.replace(each, group="main") for each in cluster.plan.notes)
    nomad = crowded([("default", "urgent"), ("default", "later")])
    Variables(nomad.http).write(BOARD, Board(FORMAT, "node", notes, 1))
    report = read_queue(nomad.http, with_findings=True)
    assert [each.job for each in report.waiting if each.in_the_way] == ["later"]


def test_a_token_that_may_not_list_jobs_is_told_how_to_name_one():
    nomad = NomadStandIn()
    nomad.fail("GET /v1/jobs", DENIED)
    nomad.fail("GET /v1/job/train", Refusal(404, "job not found"))
    with pytest.raises(RefusedError, match="its namespace by --namespace"):
        fetch(nomad.http, "train", "default")
