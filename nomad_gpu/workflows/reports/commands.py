"""The reports of what a command would do, and of what it did."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict

from nomad_gpu.cluster.remote.previews import GpuName, LayoutChange, MigTable, Move, Preview
from nomad_gpu.core.mig.layout import device_counts, most_that_fit, room_beside
from nomad_gpu.model import Layout
from nomad_gpu.workflows.remote.rollout import NodeResult, Part


class InstanceReport(Struct):
    """A GPU instance, present or planned."""

    profile: str
    start: int
    size: int
    compute_slices: tuple[int, ...]


class LayoutReport(Struct):
    """A GPU's MIG mode and instances."""

    mig: bool
    instances: list[InstanceReport]


class LayoutPlan(Struct):
    """What `mig apply` would do to one GPU."""

    index: int
    uuid: str
    changes: bool
    before: LayoutReport
    after: LayoutReport
    kept: list[str]
    moves: list[Move]
    may_move: list[Move]
    in_the_way: list[str]


class ProfileRoom(Struct):
    """How many instances of a profile a GPU has, could add to those, and could have at most."""

    name: str
    memory_mib: int
    memory_is_estimate: bool
    present: int
    free: int
    max: int


class GpuProfiles(Struct):
    """One GPU's MIG profiles."""

    index: int
    uuid: str
    name: str | None
    profiles: list[ProfileRoom]


class PreviewReport(Struct):
    """What a command would do on one node."""

    gpus: list[LayoutPlan | GpuProfiles]
    moves: list[Move]
    warnings: list[str]
    nomad_problem: str | None


class NodePreview(PreviewReport):
    """What a command would do on another node, or why that node cannot say."""

    name: str
    id: str
    error: str | None


class NodeOutcome(Struct):
    """What a command did on another node."""

    name: str
    id: str
    result: NodeResult
    changed: bool
    error: str | None
    gpus: list[GpuName]


class OutcomeReport(Struct, omit_defaults=True):
    """What a command did, either to this machine's GPUs or on other nodes."""

    changed: bool
    error: str | None
    gpus: list[GpuName] | None = None
    nodes: list[NodeOutcome] | None = None


def preview_report(plan: Preview) -> PreviewReport:
    layouts, tables = map(_layout_plan, plan.layouts), map(gpu_profiles, plan.tables)
    warnings = [each.warning for each in plan.moves if each.warning]
    return PreviewReport([*layouts, *tables], plan.moves, warnings, plan.nomad_problem or None)


def node_preview(part: Part) -> NodePreview:
    report = preview_report(part.preview or Preview([]))
    return NodePreview(**asdict(report), name=part.name, id=part.node.id, error=part.error or None)


def _layout_plan(change: LayoutChange) -> LayoutPlan:
    before, after = _layout_report(change.before), _layout_report(change.after)
    effects = change.kept, change.moves, change.may_move, change.in_the_way
    return LayoutPlan(change.gpu.index, change.gpu.uuid, change.changes, before, after, *effects)


def _layout_report(layout: Layout) -> LayoutReport:
    instances = [InstanceReport(p.profile, p.start, p.size, p.compute) for p in layout or ()]
    return LayoutReport(layout is not None, instances)


def gpu_profiles(table: MigTable) -> GpuProfiles:
    gpu, rows = table.gpu, []
    for each in table.profiles:
        present = device_counts(gpu.partitions)[each.name]
        free = room_beside(gpu.partitions, table.profiles, each)
        counts = present, free, most_that_fit(table.profiles, Counter(), each.name)
        rows.append(ProfileRoom(each.name, each.memory_mib, each.memory_is_estimate, *counts))
    return GpuProfiles(gpu.index, gpu.uuid, gpu.name, rows)


def rollout_report(parts: Sequence[Part], error: str | None) -> OutcomeReport:
    nodes = []
    for part in parts:
        outcome = part.result, part.changed, part.error or None
        gpus = part.preview.gpus if part.preview else []
        nodes.append(NodeOutcome(part.name, part.node.id, *outcome, gpus))
    return OutcomeReport(any(part.changed for part in parts), error, nodes=nodes)
