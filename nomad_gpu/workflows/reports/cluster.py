"""The report that `top --cluster` and `ui` keep up to date: the nodes, the queue and the teams."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.node import Node
from nomad_gpu.core.offers.status import Status
from nomad_gpu.errors import ForbiddenError, NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.isolation import is_silence
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.nomad.running import RunningReader
from nomad_gpu.workflows.cluster.fleet import survey, survey_in_full
from nomad_gpu.workflows.reports.fleet import NodeRow, node_rows
from nomad_gpu.workflows.reports.queue import QueueReport, read_queue
from nomad_gpu.workflows.reports.queue_findings import AlreadyRead

REST = 10  # times as long as a reading took, before a live view makes the next


class ClusterReport(Struct):
    """The nodes in sum, and the queue."""

    nodes: list[NodeRow]
    warnings: list[str]
    queue: QueueReport | None  # None for only some of the nodes, or if it cannot be read


class ClusterReading(NamedTuple):
    """A report, and the nodes that it is of, in the same order."""

    report: ClusterReport
    nodes: list[Node]


class GpuTotals(NamedTuple):
    """How the GPUs of some nodes stand."""

    nodes: int
    nodes_down: int
    gpus: int
    in_use: int
    idle: int  # holders
    troubled: dict[Status, int]  # the worst first


class ClusterReader:
    """Reads the cluster, again and again. A job is read anew only when it may have changed.

    With `opens_quickly`, the first reading leaves out who is in the way and what is half placed.
    """

    def __init__(self, http: NomadHttp, targets: Targets, opens_quickly: bool = False) -> None:
        self._http, self._targets, self._is_in_a_hurry = http, targets, opens_quickly
        self._waiting, self._holders = QueueReader(http), RunningReader(http)

    def read(self) -> ClusterReading:
        http, in_full = self._http, self._needs_all_allocations()
        found = survey_in_full(http) if in_full else survey(http, self._targets)
        rows = node_rows(found)
        report = ClusterReport(rows.nodes, rows.warnings, None)
        if not self._targets:
            known = AlreadyRead(found.nodes, self._holders if in_full else None)
            try:
                report.queue = read_queue(http, None, self._waiting, True, known)
                report.warnings += report.queue.warnings
            except NomadError as error:
                if is_silence(error):
                    raise
                report.warnings.append(f"the queue is not shown: {error}")
        self._is_in_a_hurry = False
        return ClusterReading(report, found.nodes)

    def _needs_all_allocations(self) -> bool:
        """Whether a job waits, and so all that runs must be read, which is slower than holders."""
        if self._targets or self._is_in_a_hurry:
            return False
        with suppress(ForbiddenError):
            return bool(self._waiting.read())
        return False


def totals_of(nodes: Sequence[Node]) -> GpuTotals:
    """The totals of those nodes, without the GPUs that are ignored."""
    cards = [card for node in nodes for card in node.cards if card.gpu.status is not Status.IGNORED]
    statuses = Counter(card.gpu.status for card in cards if card.gpu.trouble)
    return GpuTotals(
        nodes=len(nodes),
        nodes_down=sum(node.status != "ready" for node in nodes),
        gpus=len(cards),
        in_use=sum(any(i.holder for device in card.devices for i in device.ids) for card in cards),
        idle=sum(len(node.idlers) for node in nodes),
        troubled={status: statuses[status] for status in Status if statuses[status]},
    )
