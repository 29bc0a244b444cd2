"""Services that fit only on a new layout, after another node has lost one of their allocations."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.controllers import allocation
from support.stand_in import NomadStandIn

from nomad_gpu.cluster.deadline import Deadline
from nomad_gpu.cluster.scheduling.forecast import Destination, Forecast
from nomad_gpu.errors import RefusedError
from nomad_gpu.workflows.service_moves import Policy, ServiceMoves


@pytest.mark.parametrize("unattended", [True, False])
def test_only_an_operator_may_stop_the_rest(unattended):
    nomad = NomadStandIn()
    node = nomad.node
    web = allocation("web", node=node.id)
    lost = replace(web, id="lost", name="web.g[1]", node="there", moved=True, alive=False)
    nomad.running, stopped = [web, lost], []
    nomad.counts["web"] = 2
    outlook = {web.id: Forecast(web, Destination.NEW_LAYOUT)}
    lookout = SimpleNamespace(has_new_layout=True, look_again=lambda earlier, movers: earlier)
    policy = Policy(lookout, Deadline(600, is_chosen=not unattended), outlook, unattended)
    moves = ServiceMoves(node, policy, False, stopped.append, lambda: 0)

    waits = moves.step([web], overdue=False, sent=())
    if not unattended:
        assert (waits, stopped) == ([], [web])
        return
    assert waits == [f"web.g[1] to be up, before moving {web}"]
    with pytest.raises(RefusedError, match="has not been replaced"):
        moves.step([web], overdue=True, sent=())
    assert stopped == []
