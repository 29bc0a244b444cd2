"""Simulated NVML: events. A process gets only those that happen after it starts to listen."""

import time
from typing import Any

from nomad_gpu.sim.hardware import ECC_EVENT, MIG_EVENT, UNAVAILABLE_EVENT, XID_EVENT
from nomad_gpu.sim.nvml.abi import Handle, Kind, Library, Pointer, Target, fill, pointee, symbol
from nomad_gpu.sim.nvml.codes import Code, require

_NO_INSTANCE = 0xFFFFFFFF


@symbol("nvmlEventSetCreate")
def _create(library: Library, out: Pointer) -> None:
    library.put_handle(out, Handle(Kind.EVENT_SET, ""))
    library.last_event = max((event.number for event in library.node.read().events), default=0)


def _supported(target: Target) -> int:
    machine, types = target.library.node.read(), XID_EVENT
    if target.card.model.has_ecc:
        types |= ECC_EVENT
    even_with_mig_off = target.card.model.profiles and machine.branch >= 535
    if machine.mig_events and (target.card.mig or even_with_mig_off):
        types |= MIG_EVENT
    if machine.branch >= 570:
        types |= UNAVAILABLE_EVENT
    return types


@symbol("nvmlDeviceRegisterEvents", Kind.GPU)
def _register(target: Target, types: int, event_set: Any) -> None:
    require(not types & ~_supported(target), Code.NOT_SUPPORTED)
    wanted = target.library.wanted_events
    wanted[target.handle.gpu] = wanted.get(target.handle.gpu, 0) | types


@symbol("nvmlEventSetWait_v2")
def _wait(library: Library, event_set: Any, out: Pointer, milliseconds: int) -> None:
    deadline = time.monotonic() + milliseconds / 1000
    while True:
        for event in library.node.read().events:
            if event.number <= library.last_event:
                continue
            library.last_event = event.number
            if library.wanted_events.get(event.gpu, 0) & event.type:
                device = library.address_of(Handle(Kind.GPU, event.gpu), pointee(out).device)
                instance = _NO_INSTANCE if event.gpu_instance is None else event.gpu_instance
                fill(out, device=device, eventType=event.type, eventData=event.data)
                fill(out, gpuInstanceId=instance, computeInstanceId=_NO_INSTANCE)
                if event.type == MIG_EVENT:
                    fill(out, gpuInstanceId=0, computeInstanceId=0)
                return
        # As documented, any lost GPU that is open fails the wait.
        opened = [card for card in library.node.read().cards if card.uuid in library.gpus]
        require(all("*" not in card.errors for card in opened), Code.GPU_IS_LOST)
        left = deadline - time.monotonic()
        require(left > 0, Code.TIMEOUT)
        time.sleep(min(left, 0.05))
