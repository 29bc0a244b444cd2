"""When the allocation watch asks, whom it asks, and what it makes of errors."""

from dataclasses import replace

import pytest
from support.controllers import WHOLE, Bench

from nomad_gpu.core.records import ActiveMode, LastReservation
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.daemon import allocation_watch
from nomad_gpu.daemon.signal import Signal
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import Watched


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Its node has 5.5 MB of allocations, which change all the time."""
    bench = Bench(tmp_path, lambda tools: None)
    bench.watch = allocation_watch.AllocationWatch(bench.local, Signal(), lambda: bench.now)
    bench.step, bench.asked = lambda: bench.watch.step(bench.snapshot), []

    def next_allocations(index, seconds, stale):
        bench.node._called("watch")
        bench.asked.append((bench.now - 1000, "any" if stale else "leader"))
        return Watched([], index + 1, 5_500_000)

    bench.node.next_allocations, bench.local.node = next_allocations, lambda observed: bench.node
    monkeypatch.setattr(allocation_watch, "expiry_warning", lambda http, now: "it expires soon")
    monkeypatch.setattr(
        allocation_watch, "require_every_namespace", lambda http: bench.node._called("acl")
    )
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


@pytest.mark.parametrize("request_", ["acl", "watch"])
def test_one_network_error_is_no_problem_and_hides_nothing_for_long(bench, request_):
    bench.node.errors[request_] = [NomadError("connection reset", is_transient=True)]
    bench.step()
    assert bench.watch.view.is_awaited
    bench.run(2)
    assert bench.watch.view.all_visible


def test_a_token_that_is_about_to_expire_is_warned_of_once(bench, caplog):
    caplog.set_level("WARNING")
    bench.run(2000)
    assert caplog.text.count("it expires soon") == 1
