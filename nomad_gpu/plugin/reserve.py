"""The answer to Reserve: the variables, /dev nodes and mounts with which a task reaches its GPUs.

Nomad calls Reserve once for each of a task's device blocks. It keeps the last value of each
variable, and all the nodes and mounts, of which a duplicate fails Docker. So every call answers
with the variables of the whole task, and only the first block's with its nodes and mounts.
"""

import logging
import os
import time
from collections.abc import Sequence

from nomad_gpu import installation
from nomad_gpu.config import Config
from nomad_gpu.core.allocations import uuid_in
from nomad_gpu.core.offers import reservation
from nomad_gpu.core.offers.tasks import DeviceTask, is_confined
from nomad_gpu.daemon.background import Background
from nomad_gpu.daemon.facts import Reserved
from nomad_gpu.errors import NomadGpuError, RefusedError
from nomad_gpu.model import Device
from nomad_gpu.nvidia.device_nodes import CDI_FOLDERS, device_nodes
from nomad_gpu.nvidia.mps_control import PIPE_VARIABLE, Daemon
from nomad_gpu.paths import on_host
from nomad_gpu.plugin import messages
from nomad_gpu.plugin.wire import device_pb2
from nomad_gpu.processes import process_identity
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.booked_twice import WHY_BOOKED_TWICE
from nomad_gpu.workflows.on_demand.turn_away import WHY_TURNED_AWAY, turn_away
from nomad_gpu.workflows.task_lookup import find_task

log = logging.getLogger(__name__)


class TurnedAwayError(RefusedError):
    """The task's allocation has been queued again. That is routine, and in the history."""


def reserve(ids: list[str], background: Background, config: Config) -> device_pb2.ReserveResponse:
    """The answer for one device block. Raises RefusedError if the task cannot have its devices."""
    if not ids:
        return messages.reservation({}, [], {})
    if _is_turned_away(ids, background, config):
        raise TurnedAwayError(WHY_TURNED_AWAY)
    task = _task_with(ids, background)
    if background.double_bookings.turns_away(ids, task, background.nomad_view().node):
        raise TurnedAwayError(WHY_BOOKED_TWICE)
    snapshot = background.snapshot()
    observed, intent = snapshot.observed, snapshot.intent
    offers = reservation.claim(task, snapshot.inventory)
    devices = reservation.devices_of(offers)
    env = reservation.variables(offers, task, observed, intent, config)
    nodes, mounts = _dev_files_for(task, devices, config), {}
    if offers[0].share_mode.mps:
        daemon = Daemon(config.state_dir, devices[0].uuid)
        env[PIPE_VARIABLE], mounts = str(daemon.pipes), daemon.mounts()

    usable = () if is_confined(task.driver) else devices
    indexed = {d.uuid for d in usable if reservation.keeps_its_index(d, observed, intent)}
    if _docker_may_mistake([each for each in devices if each.uuid in indexed]):
        env[reservation.DOCKER_VARIABLE], indexed = f"device={env['NOMAD_GPU_UUIDS']}", set()
    by_index = reservation.is_visible_by_index(devices, intent, config)
    needed, agent = reservation.needed_path(task, nodes, mounts, config), os.getppid()
    background.post(
        Reserved(offers, time.time(), by_index, indexed, needed, process_identity(agent))
    )
    if background.cdi_spec:
        background.cdi_spec.add(offers)
    if set(ids) != set(task.blocks[0]):
        return messages.reservation(env, [], {})
    return messages.reservation(env, nodes, mounts)


def _docker_may_mistake(devices: Sequence[Device]) -> bool:
    """Whether the toolkit's CDI spec, which Docker 29.2 reads first, has another at an index."""
    instances = [each for each in devices if each.mig]
    if not (instances and any(on_host(folder).exists() for folder in CDI_FOLDERS)):
        return False
    if installation.is_replaced():  # the module would be another version's
        return True
    from nomad_gpu.nvidia import cdi  # late, so that other nodes do not pay for a YAML parser

    return cdi.has_others_at_indexes_of(instances)


def _is_turned_away(ids: list[str], background: Background, config: Config) -> bool:
    snapshot = background.snapshot()
    if not any(uuid_in(each) in snapshot.rooms.since for each in ids):
        return False
    withdrawn = {offer.id for offer in snapshot.inventory.offers.values() if offer.out_of_service}
    history = Store(config.state_dir).history
    return turn_away(ids, snapshot.rooms, withdrawn, lambda: background.nomad_view().node, history)


def _task_with(ids: list[str], background: Background) -> DeviceTask:
    """The task that has these ids or, if it cannot be found, one of no known driver."""
    try:
        return find_task(ids, background.nomad_view().node)
    except NomadGpuError as error:
        log.warning("giving the task with %s what any task driver may need: %s", ids[0], error)
        return DeviceTask([ids])


def _dev_files_for(task: DeviceTask, devices: Sequence[Device], config: Config) -> list[str]:
    if reservation.needs_dev_files(task, config):
        return device_nodes(devices)
    try:
        return device_nodes(devices) if reservation.may_need_dev_files(task) else []
    except RefusedError as error:  # which must not fail a task that can do without them
        log.warning("a task gets no /dev nodes: %s", error)
        return []
