"""Matches a command to this node's GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nomad_gpu.cluster.deadline import Deadline
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.previews import GpuName
from nomad_gpu.core.mig import parted
from nomad_gpu.core.mig.layout import LayoutRequest, parse_request
from nomad_gpu.core.records import Observed
from nomad_gpu.core.selection import ALL, select, select_known, words_of
from nomad_gpu.errors import ConfigError
from nomad_gpu.model import Gpu
from nomad_gpu.workflows.execution import broken_devices
from nomad_gpu.workflows.local_node import LocalNode


@dataclass(frozen=True)
class Selection:
    """A command with the GPUs that it means, and the node as it was then."""

    command: Command
    observed: Observed
    gpus: list[Gpu]
    layouts: dict[str, LayoutRequest] = field(default_factory=dict)  # by UUID

    @property
    def names(self) -> list[GpuName]:
        return [GpuName(gpu.index, gpu.uuid) for gpu in self.gpus]


def select_gpus(local: LocalNode, command: Command) -> Selection:
    observed = local.current_gpus()
    if command.action is Action.APPLY:
        layouts = choose_layouts(local, command, observed.listed)
        gpus = [gpu for gpu in observed.listed if gpu.uuid in layouts]
        return Selection(command, observed, gpus, layouts)
    gpus = select_known(observed, command.gpus)
    if command.action is Action.RESET and ALL in words_of(command.gpus):
        gpus = _not_ignored(local, observed.listed) or gpus
    return Selection(command, observed, gpus)


def deadline_of(local: LocalNode, command: Command, observed: Observed) -> Deadline:
    """The command's own deadline, or else the node's."""
    chosen = 0.0 if command.force else command.deadline
    if chosen is None:
        chosen = local.config.drain_deadline
    if chosen is None:
        return Deadline(local.config.drain_seconds, broken=broken_devices(local, observed))
    return Deadline(chosen, is_chosen=True)


def _not_ignored(local: LocalNode, gpus: list[Gpu]) -> list[Gpu]:
    return [gpu for gpu in gpus if gpu.uuid not in local.config.ignored_gpu_ids]


def choose_layouts(
    local: LocalNode, command: Command, gpus: Sequence[Gpu]
) -> dict[str, LayoutRequest]:
    """The layout that a `mig` command asks of each GPU that it means, by UUID."""
    if command.action is Action.PROFILES or command.layout is not None:
        request = () if command.layout is None else parse_request(command.layout)
        chosen = select(gpus, command.gpus)
        if ALL in words_of(command.gpus):
            chosen = [gpu for gpu in _not_ignored(local, chosen) if gpu.mig_capable]
        return {gpu.uuid: request for gpu in chosen}
    usable = _not_ignored(local, select(gpus, command.gpus))
    try:
        layouts = parted.requests_for(command.entries, usable)
    except ConfigError as error:
        raise error.within(command.file) from None
    if left := [str(gpu.index) for gpu in usable if gpu.mig_capable and gpu.uuid not in layouts]:
        local.warn(
            f"no entry in {command.file} matches GPU {', '.join(left)}, which is left as it is"
        )
    return layouts
