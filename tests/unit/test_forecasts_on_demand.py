"""Forecasts and moves of services, beside cards whose devices are made on demand."""

from dataclasses import replace
from types import SimpleNamespace

from support.controllers import allocation
from support.planning import WHOLE_GPU, at_least, demand, gpu, instance, offering
from support.pools import ask, rule
from support.stand_in import NomadStandIn, Refusal

from nomad_gpu.cluster.deadline import Deadline
from nomad_gpu.cluster.job import Constraint, Phase
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.scheduling.forecast import Destination, Forecast, forecast
from nomad_gpu.core.on_demand.messages import MOVES
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.workflows.cluster.survey import PlannerSurvey
from nomad_gpu.workflows.service_moves import Policy, ServiceMoves


def moving(name, request):
    wanted = demand(name, request, phase=Phase.PROPOSED, kind="service")
    return replace(wanted, replaces=(allocation(name),))


def test_a_free_device_is_not_cut_up_for_one_service_when_another_needs_it_as_it_is():
    nodes = [offering("a", [gpu("GPU-a", kind="a100-80gb")]), offering("b", [gpu("GPU-b")])]
    whole_a100 = replace(WHOLE_GPU, name=nodes[0].device_groups[0].full_name)
    asks = [moving("small", instance("1g.10gb")), moving("large", whole_a100)]
    found = [
        (each.node and each.node.name, each.needs_making) for each in forecast(asks, nodes, None)
    ]
    assert found == [("b", True), ("a", False)]


def test_an_idle_instance_that_nomad_would_not_give_it_is_no_reason_to_stop_a_service():
    node = offering("a", [gpu("GPU-a", layout={0: "1g.10gb"})])
    avoided = Constraint("${device.ids}", "!=", "MIG-GPU-a-0")
    wants = ask(rule("mig_profile", "=", "1g.10gb"), avoided, name="nvidia/gpu-mig")
    assert not forecast([moving("web", wants)], [node], None)[0].has_place_now


def test_a_service_with_no_place_does_not_queue_for_the_device_of_one_with_a_single_try():
    nomad = NomadStandIn()
    nomad.running = one_try, other = [allocation("one-try"), allocation("other")]
    nomad.deployments = {"one-try": "failed"}
    forecasts = {
        one_try.id: Forecast(one_try, Destination.ELSEWHERE, needs_making=True),
        other.id: Forecast(other, Destination.NOWHERE),
    }
    ordered = []
    forecaster = SimpleNamespace(has_new_layout=False, order_place=ordered.append)
    policy = Policy(forecaster, Deadline(600, is_chosen=True), forecasts)
    ServiceMoves(nomad.node, policy, False, nomad.node.stop, lambda: 0).step(
        nomad.running, False, ()
    )
    assert (ordered, nomad.stopped) == ([one_try], [])


def test_nothing_is_ordered_while_another_service_counts_on_an_idle_card():
    """The planner knows only of what is ordered, and would cut up that very card."""
    nodes = [offering("a", [gpu("GPU-a", kind="a100-80gb")]), offering("b", [gpu("GPU-b")])]
    whole_a100 = replace(WHOLE_GPU, name=nodes[0].device_groups[0].full_name)
    asks = [moving("small", instance("1g.10gb")), moving("large", whole_a100)]
    alone = plan(nodes, [replace(asks[0], phase=Phase.MOVING)], PlannerMemory(), 0)
    assert list(alone.orders) == ["a"]

    nomad, ordered = NomadStandIn(), []
    nomad.running = small, large = [each.replaces[0] for each in asks]
    forecasts = {each.allocation.id: each for each in forecast(asks, nodes, None)}
    forecaster = SimpleNamespace(has_new_layout=False, order_place=ordered.append)
    policy = Policy(forecaster, Deadline(600, is_chosen=True), forecasts)
    moves = ServiceMoves(nomad.node, policy, False, nomad.node.stop, lambda: 0)
    moves.step(nomad.running, False, ())
    assert (ordered, nomad.stopped) == ([], [large.id])
    moves.step(nomad.running, False, ())
    assert ordered == [small]


def test_a_moving_service_s_instance_is_not_withheld_for_ever():
    nodes, small = [offering("a", [gpu("GPU-a")])], demand("small", at_least(9), since=1)
    web = replace(moving("web", at_least(39)), phase=Phase.MOVING)
    for now, is_withheld in ((1, True), (61, False)):
        order = plan(nodes, [web, small], PlannerMemory(), now).orders["a"].cards["GPU-a"]
        assert bool(order.withhold) is is_withheld


def test_a_move_whose_deployment_cannot_be_read_does_not_fail_the_planner_s_look():
    nomad = NomadStandIn()
    nomad.running = (web,) = [allocation("web")]
    Variables(nomad.http).write(f"{MOVES}node/{web.id}", {})
    nomad.fail("GET /v1/job/*/deployments", *[Refusal(500, "it is damaged")] * 9)
    nodes, asks, *_ = PlannerSurvey(nomad.http).look()
    assert (len(nodes), asks) == (1, [])
    assert nomad.asked("GET /v1/job/*/deployments")
