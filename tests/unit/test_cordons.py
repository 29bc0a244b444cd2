"""Cordons that have several reasons, or an unfinished reset beside them."""

import random

from nomad_gpu.core import cordons
from nomad_gpu.core.records import Cordon, Intent, PendingReset
from nomad_gpu.core.requests import Operation, Request, Run, Source
from nomad_gpu.state.upgrade import upgraded_intent

FAILED_RESET = Cordon("its reset failed", 0, True, PendingReset(None, True, failed=True))


def drained(cordon, reason):
    request = Request(Operation.DRAIN, ("GPU-0",), Source.OPERATOR, True, reason=reason)
    return cordons.drained(cordon, Run("run", request), 0)


def test_a_drain_and_an_unfinished_reset_each_outlast_the_other():
    both = drained(FAILED_RESET, "upgrade")
    assert cordons.without_reason(both, "upgrade") == FAILED_RESET
    assert cordons.after_reset(both).reasons == ["upgrade"]
    assert cordons.after_reset(FAILED_RESET) is None
    taken_over = cordons.cordoned(FAILED_RESET, "fan", 0)
    assert cordons.without_reason(taken_over, "fan").reset == FAILED_RESET.reset


def test_a_drain_that_an_earlier_release_stored_outlasts_a_later_one():
    stored = upgraded_intent(Intent(cordons={"GPU-a": Cordon("RMA", 0, released=True)}))
    left = cordons.without_reason(drained(stored.cordons["GPU-a"], "upgrade"), "upgrade")
    assert (left.reasons, left.released) == (["RMA"], True)


def test_each_cordon_and_drain_is_lifted_by_its_own_reason_and_no_other():
    chance = random.Random(12)
    for _ in range(300):
        cordon, in_force, drains = None, set(), set()
        for _ in range(8):
            action, reason = chance.choice(["cordon", "drain", "lift"]), chance.choice("abc")
            if action == "cordon":
                cordon = cordons.cordoned(cordon, reason, 0)
                in_force.add(reason)
            elif action == "drain":
                cordon = drained(cordon, reason)
                in_force.add(reason)
                drains.add(reason)
            elif cordon:
                cordon = cordons.without_reason(cordon, reason)
                in_force.discard(reason)
                drains.discard(reason)
            assert set(cordon.reasons if cordon else ()) == in_force
            assert set(cordon.drained_for if cordon else ()) == drains
