"""Simulated NVML: changing MIG mode and instances."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from nomad_gpu.sim.hardware import MIG_EVENT, SimulatedCard
from nomad_gpu.sim.nvml.abi import Handle, Kind, Pointer, Target, pointee, put, symbol
from nomad_gpu.sim.nvml.codes import Code, require
from nomad_gpu.sim.nvml.mig_calls import profile_by_id


@contextmanager
def _changing(target: Target, sends_event: bool = True) -> Iterator[SimulatedCard]:
    node, uuid = target.library.node, target.handle.gpu
    with node.edit() as machine:
        machine.writes += 1
        number = machine.writes
    while node.read().hanging_write == number:
        time.sleep(0.05)
    require(number not in node.read().failing_writes, Code.UNKNOWN)
    with node.edit() as machine:
        yield (card := machine.card(uuid))
        if sends_event:
            machine.emit(machine.cards.index(card), MIG_EVENT)


def _is_open_elsewhere(target: Target) -> bool:
    library, uuid = target.library, target.handle.gpu
    library.handles_open[uuid].close()
    is_open = library.node.is_open(uuid)
    library.handles_open[uuid] = library.node.open_handle(uuid)
    return is_open


def _is_held(target: Target) -> bool:
    return target.library.node.is_open(target.card.name_of_hold(target.handle.gpu_instance))


@symbol("nvmlDeviceSetMigMode", Kind.GPU)
def _set_mode(target: Target, mode: int, activation: Pointer) -> None:
    require(target.card.model.profiles, Code.NOT_SUPPORTED)
    with _changing(target, sends_event=False) as card:
        require(mode or not card.instances, Code.IN_USE)
        card.mig_pending = bool(mode)
        if card.mig == card.mig_pending:
            put(activation, 0)
        elif card.running() or (card.model.is_ampere and _is_open_elsewhere(target)):
            put(activation, Code.IN_USE)
        elif card.model.is_ampere and card.passthrough:
            put(activation, Code.RESET_REQUIRED)
        else:
            put(activation, 0)
            card.mig = card.mig_pending


@symbol("nvmlDeviceCreateGpuInstanceWithPlacement", Kind.GPU)
def _create_instance(target: Target, profile_id: int, placement: Pointer, out: Pointer) -> None:
    profile = profile_by_id(target, profile_id)
    require(pointee(placement).size == profile.size, Code.INVALID_ARGUMENT)
    with _changing(target) as card:
        instance = card.add_instance(profile, pointee(placement).start)
    target.library.put_handle(out, Handle(Kind.GPU_INSTANCE, target.handle.gpu, instance.id))


@symbol("nvmlGpuInstanceDestroy", Kind.GPU_INSTANCE)
def _destroy_instance(target: Target) -> None:
    with _changing(target) as card:
        instance = card.instance(target.handle.gpu_instance)
        require(not instance.compute and not _is_held(target), Code.IN_USE)
        card.instances.remove(instance)
    target.library.profile_ids.pop(target.handle, None)


@symbol("nvmlGpuInstanceCreateComputeInstance", Kind.GPU_INSTANCE)
def _create_compute(target: Target, profile_id: int, out: Pointer, at: int | None = None) -> None:
    uuid, instance_id = target.handle.gpu, target.handle.gpu_instance
    require((uuid, profile_id) in target.library.compute_profiles_asked, Code.NOT_SUPPORTED)
    with _changing(target) as card:
        compute_id = card.add_compute(card.instance(instance_id), profile_id, at)
    target.library.put_handle(out, Handle(Kind.COMPUTE_INSTANCE, uuid, instance_id, compute_id))


@symbol("nvmlGpuInstanceCreateComputeInstanceWithPlacement", Kind.GPU_INSTANCE)
def _place_compute(target: Target, profile_id: int, placement: Pointer, out: Pointer) -> None:
    _create_compute(target, profile_id, out, pointee(placement).start)


@symbol("nvmlComputeInstanceDestroy", Kind.COMPUTE_INSTANCE)
def _destroy_compute(target: Target) -> None:
    place = (target.handle.gpu_instance, target.handle.compute_instance)
    with _changing(target) as card:
        users = [(process.gpu_instance, process.compute_instance) for process in card.running()]
        require(place not in users and not _is_held(target), Code.IN_USE)
        require(card.instance(place[0]).compute.pop(place[1], None), Code.NOT_FOUND)
    slots = target.library.slots.get(target.handle.gpu, {})
    target.library.slots[target.handle.gpu] = {at: ids for at, ids in slots.items() if ids != place}
