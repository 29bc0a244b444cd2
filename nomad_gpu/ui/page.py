"""Picks what one viewer's page shows of a reading: what suits the filters, and as much as fits."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlencode

from nomad_gpu.cluster.explain.in_the_way import InTheWay
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.usage.hours import Account, UsageRow, by_namespace
from nomad_gpu.core.offers.status import Status
from nomad_gpu.nomad.readings import NO_STATS, NodeStats
from nomad_gpu.ui.drawing import TeamMark, team_marks
from nomad_gpu.workflows.cluster.fleet import FleetSurvey
from nomad_gpu.workflows.cluster.teams import TeamReport
from nomad_gpu.workflows.reports.cluster import ClusterReading, GpuTotals, totals_of
from nomad_gpu.workflows.reports.fleet import NodeRow, TroubledGpu, fleet_health, node_row
from nomad_gpu.workflows.reports.gpus import DeviceReport, GpuReport, NodeGpus, node_gpus
from nomad_gpu.workflows.reports.queue import QueueReport
from nomad_gpu.workflows.reports.sweeps import Sweep, count_jobs, folded

MOST_DRAWN = 64  # nodes; more get a summary


@dataclass(frozen=True)
class Selection:
    """The query of a page's address. A filter suits the names that contain it, in any case."""

    node: str = ""
    team: str = ""
    job: str = ""
    on: str = ""  # the id of the chosen device's node
    device: str = ""  # its UUID

    @property
    def is_filtered(self) -> bool:
        return bool(self.node or self.team or self.job)

    def suits(self, namespace: str, job: str) -> bool:
        return _contains(namespace, self.team) and _contains(job, self.job)

    def link(self, **changes: str) -> str:
        """The address of the same page with those changes."""
        return "?" + urlencode(
            {key: text for key, text in (asdict(self) | changes).items() if text}
        )

    def only(self, **names: str) -> str:
        """The address of the page for exactly that node or team."""
        return self.link(**{key: f'"{name}"' for key, name in names.items()})


class ChosenDevice(NamedTuple):
    """The device whose details are shown."""

    node: NodeGpus
    gpu: GpuReport
    device: DeviceReport


class TeamRow(NamedTuple):
    """One team. It may have only hours, or none yet."""

    name: str
    standing: TeamReport | None
    hours: UsageRow | None


class Page:
    """What the templates draw."""

    def __init__(
        self,
        reading: ClusterReading,
        selection: Selection,
        hours: Account | None,
        advice: QueueReport | None,
    ) -> None:
        self.all_nodes, self.warnings, self.queue = reading
        self.selection, self.hours = selection, hours
        self.nodes = [node for node in reading.nodes if self._suits(node)]
        self.is_summary = len(self.nodes) > MOST_DRAWN
        self._advice = [each for each in (advice.waiting if advice else ()) if each.in_the_way]

    @cached_property
    def totals(self) -> GpuTotals:
        return totals_of(self.nodes)

    @cached_property
    def troubled(self) -> list[TroubledGpu]:
        """The GPUs that are in trouble on the worst nodes, the worst first."""
        gpus = fleet_health(FleetSurvey([node for node, _ in self.tiles[:MOST_DRAWN]], [])).gpus
        return sorted(gpus, key=lambda each: list(Status).index(each.status))

    @cached_property
    def remedies(self) -> dict[tuple[str, str | None, int | None], str | None]:
        """By the node's id, and the GPU's UUID and index, since either may be unknown."""
        return {(each.node_id, each.uuid, each.index): each.remedy for each in self.troubled}

    @property
    def closed(self) -> list[Node]:
        """The nodes that take no work."""
        return [node for node in self.nodes if node.closed or not node.device_groups]

    @property
    def drawn(self) -> list[tuple[NodeRow, NodeGpus]]:
        return [(node_row(node), node_gpus(node)) for node in self.nodes]

    @cached_property
    def tiles(self) -> list[tuple[Node, GpuTotals]]:
        """Each node in sum, those in trouble first."""
        tiles = [(node, totals_of([node])) for node in self.nodes]
        return sorted(
            tiles, key=lambda t: (not t[1].has_faults, not (t[1].troubled or t[0].closed))
        )

    def in_the_way(self, sweep: Sweep) -> InTheWay | None:
        """Who was found in a row's way, unless the job's state has changed or one of them left."""
        states = {(each.namespace, each.job, each.group, each.state) for each in sweep.groups}
        for each in self._advice:
            way = each.in_the_way
            if way and (each.namespace, each.job, each.group, each.state) in states:
                return way if all(h.allocation in self._holder_ids for h in way.holders) else None
        return None

    @cached_property
    def _holder_ids(self) -> set[str]:
        return {each.id for node in self.all_nodes for each in node.allocations}

    @cached_property
    def sweeps(self) -> list[Sweep]:
        waiting = self.queue.waiting if self.queue else []
        return folded([each for each in waiting if self.selection.suits(each.namespace, each.job)])

    @property
    def waiting_jobs(self) -> int:
        return count_jobs(each for sweep in self.sweeps for each in sweep.groups)

    @cached_property
    def most_cards(self) -> float:
        """The full length of a team's meter. A limit far beyond any holding is not drawn."""
        standings = [each.standing for each in self.teams if each.standing]
        most = max([1.0, *(max(each.held, each.share or 0) for each in standings)])
        return max([most, *(s.limit for s in standings if s.limit and s.limit <= 4 * most)])

    @cached_property
    def teams(self) -> list[TeamRow]:
        standings = {each.namespace: each for each in (self.queue.teams if self.queue else ())}
        hours = by_namespace(self.hours.usage) if self.hours else {}
        names = (n for n in sorted({*standings, *hours}) if _contains(n, self.selection.team))
        return [TeamRow(name, standings.get(name), hours.get(name)) for name in names]

    @cached_property
    def marks(self) -> dict[str, TeamMark]:
        """By namespace. They are the same whatever the filters."""
        names = {a.namespace for node in self.all_nodes for a in node.allocations if a.grants}
        names |= {each.namespace for each in (self.queue.teams if self.queue else ())}
        names |= {each.namespace for each in (self.hours.usage if self.hours else ())}
        return defaultdict(lambda: TeamMark(-1, "?"), team_marks(names))

    @cached_property
    def chosen_node(self) -> Node | None:
        return next((node for node in self.all_nodes if node.id == self.selection.on), None)

    def chosen(self, stats: NodeStats | None) -> ChosenDevice | None:
        """The chosen device, unless there is none or it is gone."""
        if self.chosen_node is None:
            return None
        node = node_gpus(self.chosen_node, stats or NO_STATS)
        found = (ChosenDevice(node, gpu, device) for gpu in node.gpus for device in gpu.devices)
        return next((each for each in found if each.device.uuid == self.selection.device), None)

    def _suits(self, node: Node) -> bool:
        """Whether a node's name suits, and one of its holders if there is a filter for those."""
        wanted = self.selection
        if not _contains(node.name, wanted.node):
            return False
        holders = (each for each in node.allocations if each.grants)
        return not (wanted.team or wanted.job) or any(
            wanted.suits(each.namespace, each.job) for each in holders
        )


def _contains(name: str, part: str) -> bool:
    """Whether a name suits a filter. One in double quotes has to be the whole name."""
    if len(part) > 2 and part[0] == part[-1] == '"':
        return name == part[1:-1]
    return part.casefold() in name.casefold()
