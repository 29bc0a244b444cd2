"""Simulated NVML: events. None from before a process listens is replayed."""

import time
from typing import Any

from nomad_gpu.sim.abi import Handle, Kind, Library, Pointer, Target, fill, pointee, put, symbol
from nomad_gpu.sim.codes import Code, require
from nomad_gpu.sim.hardware import ECC_EVENT, MIG_EVENT, XID_EVENT

_NO_INSTANCE = 0xFFFFFFFF


@symbol("nvmlEventSetCreate")
def _create(library: Library, out: Pointer) -> None:
    library.put_handle(out, Handle(Kind.EVENT_SET, 0))
    library.last_event = max((event.number for event in library.node.read().events), default=0)


def _supported(target: Target) -> int:
    mig = target.card.mig and target.library.node.read().mig_events
    return XID_EVENT | ECC_EVENT * target.card.model.has_ecc | MIG_EVENT * mig


@symbol("nvmlDeviceGetSupportedEventTypes", Kind.GPU)
def _supported_types(target: Target, out: Pointer) -> None:
    put(out, _supported(target))


@symbol("nvmlDeviceRegisterEvents", Kind.GPU)
def _register(target: Target, types: int, event_set: Any) -> None:
    require(not types & ~_supported(target), Code.NOT_SUPPORTED)
    wanted = target.library.wanted_events
    wanted[target.handle.index] = wanted.get(target.handle.index, 0) | types


@symbol("nvmlEventSetWait_v2")
def _wait(library: Library, event_set: Any, out: Pointer, milliseconds: int) -> None:
    deadline = time.monotonic() + milliseconds / 1000
    while True:
        for event in library.node.read().events:
            if event.number <= library.last_event:
                continue
            library.last_event = event.number
            if library.wanted_events.get(event.index, 0) & event.type:
                device = library.address_of(Handle(Kind.GPU, event.index), pointee(out).device)
                instance = _NO_INSTANCE if event.gpu_instance is None else event.gpu_instance
                fill(out, device=device, eventType=event.type, eventData=event.data)
                fill(out, gpuInstanceId=instance, computeInstanceId=_NO_INSTANCE)
                return
        # As documented, any lost GPU fails the wait.
        require(all("*" not in card.errors for card in library.node.read().cards), Code.GPU_IS_LOST)
        left = deadline - time.monotonic()
        require(left > 0, Code.TIMEOUT)
        time.sleep(min(left, 0.05))
