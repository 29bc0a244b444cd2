"""What a deadline may stop, and services that get one try. tests/e2e has both under real Nomad."""

import base64
import json
import random
import zlib
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
from support.controllers import PARTITIONED, WHOLE, Bench, allocation
from support.released import RELEASED
from support.stand_in import DENIED, NO_LEADER, NomadStandIn

from nomad_gpu.cli.rollout import check_older_nodes
from nomad_gpu.cluster.deadline import Deadline
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.messages import Reply
from nomad_gpu.cluster.scheduling.forecast import Destination, Forecast
from nomad_gpu.daemon.controllers.fault_drain import FaultDrainController
from nomad_gpu.daemon.controllers.mig_change import MigChangeController
from nomad_gpu.errors import ForbiddenError, NomadError, OverdueError, Problem, RefusedError
from nomad_gpu.model import Event, EventType
from nomad_gpu.nomad.deployments import Deployments
from nomad_gpu.workflows import stops
from nomad_gpu.workflows.cluster.forecaster import Forecaster
from nomad_gpu.workflows.remote.rollout import NodeResult, Part
from nomad_gpu.workflows.service_moves import Policy, ServiceMoves

FAILED = Problem(
    "its deployment 1234abcd has failed", "run a changed version of the job, or revert it"
)


def forecasting(monkeypatch, destination_of):
    def look(self, allocations, stale=True):
        return {each.id: Forecast(each, destination_of(each), why="full") for each in allocations}

    monkeypatch.setattr(Forecaster, "look", look)
    monkeypatch.setattr(Forecaster, "look_again", lambda self, earlier, movers: look(self, movers))
    monkeypatch.setattr(stops, "await_scheduler", lambda node, stopped: None)


@pytest.mark.parametrize("seed", range(30))
def test_a_service_is_stopped_without_a_place_only_by_choice_and_if_it_can_wait(monkeypatch, seed):
    """Places come and go, and deployments fail, between any two steps."""
    chance, nomad = random.Random(seed), NomadStandIn()
    node, nomad.running = nomad.node, [allocation(name) for name in "abcd"]
    deadline, places, failed = Deadline(600, is_chosen=seed % 2 == 0), {}, nomad.deployments
    forecasting(monkeypatch, lambda each: places[each.id])

    def stop(each):
        may_wait = deadline.is_chosen and each.id not in failed
        assert places[each.id] is Destination.ELSEWHERE or may_wait
        node.stop(each)

    now = 0.0
    moves = ServiceMoves(node, Policy(Forecaster(node, ()), deadline), False, stop, lambda: now)
    for step in range(12):
        choices = [Destination.ELSEWHERE, Destination.NOWHERE, Destination.UNKNOWN]
        places |= {name: chance.choice(choices[:1] if step > 8 else choices) for name in "abcd"}
        failed |= {name: "failed" for name in "abcd" if chance.random() < 0.2}
        moves.step([each for each in nomad.running if each.stoppable], overdue=False, sent=())
        now += 61
    assert sorted(nomad.stopped) == list("abcd")


def test_a_place_that_is_lost_at_the_very_stop_fails_the_command(monkeypatch):
    nomad = NomadStandIn()
    node, nomad.running, nomad.deployments = nomad.node, [allocation("web")], {"web": "failed"}
    forecasting(monkeypatch, lambda each: Destination.ELSEWHERE)

    def stop(each):
        nomad.running = [replace(each, moved=True, wanted=False)]

    moves = ServiceMoves(node, Policy(Forecaster(node, ()), Deadline(600)), False, stop, lambda: 0)
    with pytest.raises(RefusedError, match=r"will not place it later.*1234abcd.*revert it"):
        moves.step(nomad.running, overdue=False, sent=())


def test_a_forecast_that_the_token_may_not_make_is_no_place(monkeypatch):
    def refuse(self, allocations, stale=True):
        raise ForbiddenError("Permission denied", 403)

    nomad = NomadStandIn()
    node, nomad.running = nomad.node, [allocation("web")]
    monkeypatch.setattr(Forecaster, "look", refuse)
    policy = Policy(Forecaster(node, ()), Deadline(600))
    with pytest.raises(OverdueError, match="Permission denied"):
        ServiceMoves(node, policy, False, node.stop, lambda: 0).step(nomad.running, True, ())
    assert nomad.stopped == []


@pytest.mark.parametrize("kind", [FaultDrainController, MigChangeController])
def test_off_a_broken_device_it_is_stopped_at_last_and_the_history_says_why_it_stays_down(
    tmp_path, monkeypatch, kind
):
    bench = Bench(tmp_path, kind, health={"on_fault": "evict"})
    bench.nomad.running = [allocation("able"), allocation("web")]
    bench.nomad.deployments["web"] = "failed"
    forecasting(monkeypatch, lambda each: Destination.NOWHERE)
    bench.sees(WHOLE)
    if kind is MigChangeController:
        bench.sees(PARTITIONED)
    else:
        bench.sees(WHOLE, events=[Event("GPU-0", EventType.XID, 119)])
    bench.run(590)
    assert bench.nomad.stopped == ["able"]
    bench.run(30)
    assert bench.nomad.stopped == ["able", "web"]
    assert str(FAILED) in bench.history("stop")[1].reason


def test_a_deployment_that_cannot_be_read_counts_as_one_with_a_problem():
    def problem_after(trouble):
        nomad = NomadStandIn()
        nomad.fail("GET /v1/job/web/deployments", trouble)
        return Deployments(nomad.http, "default", "web").problem("main")

    assert "cannot be read" in problem_after(DENIED).cause
    with pytest.raises(NomadError):
        problem_after(NO_LEADER)


def released_preview():
    """A plan with work to do, as a node of 0.2.0 sent it."""
    for line in (RELEASED / "0.2.0/variables.jsonl").read_text().splitlines():
        sent = json.loads(line)
        if sent["path"].startswith("nomad-gpu/replies/"):
            items = sent["body"]["Items"]
            text = items.get("json") or zlib.decompress(base64.b64decode(items["json_zlib_base64"]))
            if (preview := msgspec.json.decode(text, type=Reply).preview) and preview.moves:
                return preview
    raise LookupError


@pytest.mark.parametrize(
    ("command", "is_refused"),
    [
        (Command(Action.DRAIN, ("0",)), True),
        (Command(Action.RESET, ("0",)), True),
        (Command(Action.APPLY, ("0",), layout="off"), True),
        (Command(Action.DRAIN, ("0",), deadline=0.0), False),
        (Command(Action.DRAIN, ("0",), force=True), False),
        (Command(Action.CORDON, ("0",)), False),
    ],
)
def test_a_node_of_the_last_release_drains_only_under_a_chosen_deadline(command, is_refused):
    node, preview = SimpleNamespace(name="gpu-07"), released_preview()
    old, new = Part(node, preview=preview), Part(node, preview=replace(preview, spares_work=True))
    check_older_nodes(command, [old, new])
    assert (old.result is NodeResult.FAILED, "--deadline" in old.error) == (is_refused, is_refused)
    assert new.result is NodeResult.NOT_STARTED
