"""The edit by which a `device` block comes to be served by cards that have `queue_only`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec

from nomad_gpu.cluster.explain.finding import Finding, some, use
from nomad_gpu.cluster.job import DeviceRequest, Job
from nomad_gpu.cluster.node import Node, has_unread_cards
from nomad_gpu.cluster.scheduling.constraints import MEMORY_SIZE
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.matching import large_enough
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.on_demand.messages import CardModel, DeviceKind
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.core.sized_types import WHOLE_GPU, SizedType, as_label
from nomad_gpu.text import size


def label_for(job: Job) -> str:
    """The label to suggest for a job, which a child shares with its parent."""
    return as_label(job.id.partition("/")[0])


def with_label(
    request: DeviceRequest, job: Job, models: Iterable[CardModel]
) -> DeviceRequest | None:
    """The labelled block for what a request lacks only a label to get from one of the models."""
    if request.sized and request.sized.label:
        return None
    label = label_for(job)
    for model in (each for each in models if each.queue_only):
        fit = fit_of(request, msgspec.structs.replace(model, queue_only=False))
        if fit is None:
            continue
        suiting = next(at for at, groups in enumerate(fit.groups) if groups)
        kind = model.kinds[suiting if fit.make is None else fit.make]
        amount = request.sized.size if request.sized else _size_of(kind, fit.ids)
        name, count = f"{VENDOR}/{SizedType(amount, label)}", request.device_count
        unsized = tuple(rule for rule in request.constraints if rule.left != MEMORY_SIZE)
        for rules in (request.constraints, unsized, ()):
            if fit_of(better := replace(request, name=name, count=count, constraints=rules), model):
                return better
    return None


def label_fix(requests: Sequence[DeviceRequest], job: Job, models: Sequence[CardModel]) -> str:
    """The fix for the first of the requests that lacks a label, or nothing."""
    for request in requests:
        if better := with_label(request, job, models):
            edit = use(better, request)
            return f"GPUs with queue_only need a label: {edit[:1].lower()}{edit[1:]}"
    return ""


def lacks_label(request: DeviceRequest, job: Job, nodes: Sequence[Node]) -> Finding | None:
    """The finding on a block that has no label, if only cards that need one could serve it."""
    strict = [node for node in nodes if node.report and node.report.queue_only]
    models = list(dict.fromkeys(m for node in nodes if node.report for m in node.report.models))
    better = with_label(request, job, models) if not job.runs_everywhere else None
    if better is None or has_unread_cards(nodes) or any(fit_of(request, m) for m in models):
        return None
    for node in nodes:
        closed = node.report.uuids if node.report and node.report.queue_only else set()
        groups = [g for g in node.device_groups if any(i.uuid not in closed for i in g.ids)]
        if large_enough(groups, request):
            return None
    problem = (
        "Only GPUs with queue_only would suit it, and those serve only requests that have a label. "
        f"That key is set on {some(node.name for node in strict)}."
    )
    return Finding(problem, use(better, request), request=better)


def _size_of(kind: DeviceKind, ids: int) -> str:
    """The size that stands for that many ids of a kind of device."""
    if kind.is_whole and kind.share_mode == ShareMode():
        return WHOLE_GPU
    if sold_as := kind.share_mode == ShareMode() and re.search(r"(\d+)gb", kind.profile.name):
        return f"{sold_as[1]}GB"
    return size(ids * kind.memory_mib)
