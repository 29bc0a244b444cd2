"""When the allocation watch asks, whom it asks, and what it makes of errors."""

from dataclasses import replace

import msgspec
import pytest
from support.controllers import WHOLE, Bench, allocation
from support.stand_in import TIMEOUT, NomadStandIn, answers

from nomad_gpu.core.records import ActiveMode, LastReservation
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.daemon import allocation_watch
from nomad_gpu.daemon.signal import Signal


@pytest.fixture
def bench(tmp_path):
    """Its node has 5.5 MB of allocations, which change all the time."""
    bench = Bench(tmp_path, lambda tools: None)
    bench.watch = allocation_watch.AllocationWatch(bench.local, Signal(), lambda: bench.now)
    bench.step, bench.asked = lambda: bench.watch.step(bench.snapshot), []

    ended = answers.listed(allocation("old", alive=False)) | {"Meta": ""}
    ended["Meta"] = "x" * (5_500_000 - len(msgspec.json.encode([ended])))
    large = msgspec.Raw(msgspec.json.encode([ended]))

    def allocations(request):
        bench.asked.append((bench.now - 1000, "any" if "stale" in request.query else "leader"))
        return large

    bench.nomad.serve(bench.nomad.ALLOCATIONS, allocations)
    token = {"CreateTime": "2020-01-01T00:00:00Z", "ExpirationTime": "2020-01-02T00:00:00Z"}
    bench.nomad.serve("GET /v1/acl/token/self", token | {"Type": "management"})
    bench.sees(WHOLE)
    return bench


def observes(bench, **more):
    bench.snapshot = replace(bench.snapshot, observed=replace(bench.observed, **more))


def test_a_large_list_is_read_seldom_unless_a_task_is_given_a_gpu(bench):
    bench.run(230)
    observes(bench, handovers={"GPU-0": LastReservation(1.0, None, None)})
    bench.run(1)
    assert bench.asked == [(0, "leader"), (110, "any"), (220, "any"), (230, "leader")]


def test_only_the_leader_can_say_that_old_holders_are_gone(bench):
    observes(bench, schemes={"GPU-0": ActiveMode(ShareMode(), outdated_since=1.0)})
    bench.run(300)
    assert {whom for _, whom in bench.asked} == {"leader"}


@pytest.mark.parametrize("route", ["GET /v1/job/-", NomadStandIn.ALLOCATIONS])
def test_one_network_error_is_no_problem_and_hides_nothing_for_long(bench, route):
    bench.nomad.fail(route, TIMEOUT)
    bench.step()
    assert bench.watch.view.is_awaited
    bench.run(2)
    assert bench.watch.view.all_visible


@pytest.mark.parametrize("may", [[], ["alloc-lifecycle"]])
def test_limits_are_kept_only_with_a_token_that_may_signal_tasks(bench, may):
    rules = {"Namespaces": [{"Name": "*", "Capabilities": ["read-job", *may]}]}
    bench.nomad.serve("GET /v1/acl/token/self", {"Type": "client"})
    bench.nomad.serve("GET /v1/acl/policies", [{"Name": "node"}])
    bench.nomad.serve("GET /v1/acl/policy/node", {"RulesJSON": rules})
    bench.step()
    assert (bench.watch.view.all_visible, bench.watch.view.keeps_limits) == (True, bool(may))


def test_a_token_that_is_about_to_expire_is_warned_of_once(bench, caplog):
    caplog.set_level("WARNING")
    bench.run(2000)
    assert caplog.text.count("the Nomad token expires at") == 1
