"""Services that fit only on a new layout, after another node has lost one of their allocations."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.controllers import Bench, allocation

from nomad_gpu.cluster.deadline import Deadline
from nomad_gpu.cluster.scheduling.forecast import Destination, Forecast
from nomad_gpu.daemon.controllers.open_stops import OpenStopsController
from nomad_gpu.errors import RefusedError
from nomad_gpu.nomad.job_answer import GroupAnswer
from nomad_gpu.workflows.service_moves import Policy, ServiceMoves


@pytest.mark.parametrize("unattended", [True, False])
def test_only_an_operator_may_stop_the_rest(tmp_path, unattended):
    node = Bench(tmp_path, OpenStopsController).node
    web = allocation("web", node=node.id)
    lost = replace(web, id="lost", name="web.g[1]", node="there", moved=True, alive=False)
    node.running, stopped = [web, lost], []
    node.settings_of = lambda member, stale: GroupAnswer("g", Count=2)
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
