"""Checks that this node's GPUs can follow the queue, and says why nothing changes if not."""

from collections.abc import Iterator

from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.core.on_demand.messages import REPORTS
from nomad_gpu.core.records import PluginStatus
from nomad_gpu.core.sharing.modes import MIG_TYPE
from nomad_gpu.errors import ForbiddenError, NomadError, Problem
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.text import plural
from nomad_gpu.waiting import wait_for
from nomad_gpu.workflows.cluster.board import read_board
from nomad_gpu.workflows.cluster.card_reports import read_report
from nomad_gpu.workflows.doctor.check import Check, Result, failed
from nomad_gpu.workflows.local_node import LocalNode

_NAME = "demand"
_NOTHING_CHANGES = "what exists is served, but nothing changes"
_POLICY = "run `nomad-gpu policy | nomad acl policy apply nomad-gpu -`"
_START_WAIT = 10.0  # for a plugin that has only just started


def check_on_demand(local: LocalNode, status: PluginStatus | None) -> Iterator[Check]:
    config = local.config
    if not (config.has_on_demand and config.enabled):
        return
    if config.mig_on_demand and config.mig_device_type != MIG_TYPE:
        finding = 'a plain "nvidia/gpu" job can take an instance that was made for another job'
        yield Check(_NAME, Result.WARN, finding, "remove mig_device_type from the config")
    if status is None:
        yield Check(_NAME, Result.SKIP, "nothing changes while the plugin is not running")
        return
    if status.api_problem:
        finding = f"{_NOTHING_CHANGES}, as the plugin cannot see every job through Nomad's API"
        yield Check(_NAME, Result.FAIL, finding, "put right what is said of the API or the token")
        return
    try:
        yield from _check_reports(local)
    except (NomadError, UnjudgedError) as error:
        problem = error.problem
        if isinstance(error, ForbiddenError):
            problem = Problem("the token lacks the variables for on-demand GPUs", _POLICY)
        yield failed(_NAME, problem.within(_NOTHING_CHANGES), "check that the agent is up")


def _check_reports(local: LocalNode) -> Iterator[Check]:
    node, variables = NomadNode(local.http), Variables(local.http)
    wait_for(
        lambda: bool(variables.read(REPORTS + node.id) and read_board(local.http).board),
        _START_WAIT,
        0.5,
    )
    report, planner = read_report(local.http, node.id), read_board(local.http)
    look = "look for the reason in Nomad's log"
    if report is None:
        yield Check(_NAME, Result.FAIL, f"{_NOTHING_CHANGES}: the node has sent no report", look)
        return
    if planner.board is None:
        cause = planner.problem.cause if planner.problem else "no planner has been elected"
        yield Check(_NAME, Result.FAIL, f"{_NOTHING_CHANGES}: {cause}", look)
    else:
        gpus = plural(len(report.cards), "GPU")
        finding = f"the planner runs on {planner.board.node}, and has {gpus} here"
        yield Check(_NAME, Result.OK, finding)
    for card in report.cards:
        if why := card.obstacle or card.limit:
            yield Check(_NAME, Result.WARN, f"GPU {card.index} {why}")
