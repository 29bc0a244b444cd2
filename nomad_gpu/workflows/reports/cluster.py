"""The report that `top --cluster` and `ui` keep up to date: the nodes, the queue and the teams."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.node import Node
from nomad_gpu.core.offers.status import Status
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.isolation import is_silence
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.workflows.cluster.fleet import FleetSurvey, survey
from nomad_gpu.workflows.reports.fleet import NodeRow, node_rows
from nomad_gpu.workflows.reports.queue import QueueReport, read_queue

REST = 10  # times as long as a reading took, before a live view makes the next


class ClusterReport(Struct):
    """The nodes in sum, and the queue."""

    nodes: list[NodeRow]
    warnings: list[str]
    queue: QueueReport | None  # None for only some of the nodes, or if it cannot be read


class ClusterReading(NamedTuple):
    """One reading of the cluster. Its queue does not say who is in the way."""

    nodes: list[Node]
    warnings: list[str]
    queue: QueueReport | None


class GpuTotals(NamedTuple):
    """How the GPUs of some nodes stand."""

    nodes: int
    nodes_down: int
    gpus: int
    in_use: int
    idle: int  # holders
    troubled: dict[Status, int]  # the worst first

    @property
    def has_faults(self) -> bool:
        return any(status.is_fault for status in self.troubled)


class ClusterReader:
    """Reads the cluster, again and again. A job is read anew only when it may have changed."""

    def __init__(self, http: NomadHttp, targets: Targets) -> None:
        self._http, self._targets, self._waiting = http, targets, QueueReader(http)

    def read(self) -> ClusterReading:
        found = survey(self._http, self._targets)
        if self._targets:
            return ClusterReading(found.nodes, found.warnings, None)
        try:
            queue = read_queue(self._http, None, self._waiting, True, found.nodes)
        except NomadError as error:
            if is_silence(error):
                raise
            warnings = [*found.warnings, f"the queue is not shown: {error}"]
            return ClusterReading(found.nodes, warnings, None)
        return ClusterReading(found.nodes, found.warnings + queue.warnings, queue)


def cluster_report(reading: ClusterReading) -> ClusterReport:
    rows = node_rows(FleetSurvey(reading.nodes, reading.warnings))
    return ClusterReport(rows.nodes, rows.warnings, reading.queue)


def totals_of(nodes: Sequence[Node]) -> GpuTotals:
    """The totals of those nodes, without the GPUs that are ignored."""
    cards = [card for node in nodes for card in node.offered_cards]
    statuses = Counter(card.gpu.status for card in cards if card.gpu.trouble)
    return GpuTotals(
        nodes=len(nodes),
        nodes_down=sum(node.status != "ready" for node in nodes),
        gpus=len(cards),
        in_use=sum(any(i.holder for device in card.devices for i in device.ids) for card in cards),
        idle=sum(len(node.idlers) for node in nodes),
        troubled={status: statuses[status] for status in Status if statuses[status]},
    )
