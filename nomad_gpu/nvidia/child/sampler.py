"""One GPU's readings, taken with as few driver calls as possible."""

import time
from typing import Any

import pynvml

from nomad_gpu.core.usage.stuck import Evidence, StuckCheck
from nomad_gpu.model import MIB, UNKNOWN_ERROR, Device, Gpu, Readings
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.child.calls import Handle, Queries
from nomad_gpu.nvidia.child.counters import Counters
from nomad_gpu.nvidia.child.gpm import Activity, Gpm
from nomad_gpu.nvidia.child.process_lists import has_process
from nomad_gpu.nvidia.requests import PlainReadings

_ACTIVITY_PERIOD = 4.5  # of the temperature, and a whole card's video engines
_SLOW_PERIOD = 9.5  # of what is costly to read or rarely moves, and a whole card's GPM
_CORRECTED = (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC)
_ECC_LOCATIONS = {
    "ecc_l1": pynvml.NVML_MEMORY_LOCATION_L1_CACHE,
    "ecc_l2": pynvml.NVML_MEMORY_LOCATION_L2_CACHE,
    "ecc_memory": pynvml.NVML_MEMORY_LOCATION_DEVICE_MEMORY,
}
_VIDEO_QUERIES = ("EncoderUtilization", "DecoderUtilization")
# What a whole GPU, or each slice of an instance, can show as used with no process on it. Real cards
# show up to 4 and 12 MiB, and a CUDA context takes several times more.
_EMPTY_MIB = 16
_NO_EVIDENCE = Evidence()


class Sampler:
    """The source of one GPU's readings. Most are read only every few seconds, and kept."""

    def __init__(self, gpu: Gpu, handle: Handle, mig_handles: dict[str, Handle]) -> None:
        self._gpu, self._whole = gpu, not gpu.mig_enabled
        self._card = Queries(handle)
        migs = {uuid: Queries(mig) for uuid, mig in mig_handles.items()}
        self._devices = {gpu.uuid: self._card} if self._whole else migs
        self._counters, self._gpm = Counters(gpu, self._card), Gpm(gpu, handle)
        self._kept = dict.fromkeys(self._devices, Readings())
        self._stuck_checks = {uuid: StuckCheck() for uuid in self._devices}
        self._temperature: int | None = None
        self._slow_due = self._activity_due = self._extras_due = 0.0
        self._gpm_samples = 0
        self._is_video_known = False
        self._activities: dict[int | None, Activity] = {}  # the latest from GPM

    def sample(self) -> dict[str, PlainReadings]:
        """Readings by device UUID. MIG instances share the figures that only their card has."""
        card, now = self._card, time.monotonic()
        if now >= self._slow_due:
            self._slow_due = now + _SLOW_PERIOD
            self._read_slow()
        if now >= self._activity_due:
            self._activity_due = now + _ACTIVITY_PERIOD
            self._temperature = card.get("Temperature", pynvml.NVML_TEMPERATURE_GPU)
            if self._whole:
                self._read_video()
        power_mw = card.get("PowerUsage")
        power_w = power_mw and power_mw // 1000
        shared: dict[str, Any] = {"temperature_c": self._temperature, "power_w": power_w}
        if self._whole:
            shared |= self._load()
        samples: dict[str, PlainReadings] = {}
        for uuid, device in self._devices.items():
            readings = self._kept[uuid]._replace(memory_used_mib=self._used_mib(device), **shared)
            evidence = self._evidence(uuid, readings) if readings.busy_percent else _NO_EVIDENCE
            samples[uuid] = tuple(self._stuck_checks[uuid].checked(readings, evidence, now))
        return samples

    def refusals(self) -> dict[str, int]:
        """NVML's code for each of the card's queries that has failed, by name. GPM is one."""
        found = dict(self._card.refusals)
        for name in filter(self._card.lacks, (*_VIDEO_QUERIES, "MemoryInfo")):
            del found[name]  # it has no such engine, or its memory is the system's
        if any(each.sm_clock_mhz is not None for each in self._kept.values()):
            found.pop("ClockInfo", None)  # memory that is the system's has no clock here
        if any(each.throttled_by_heat_ms is None for each in self._kept.values()):
            found.setdefault("FieldValues", pynvml.NVML_ERROR_NOT_SUPPORTED)
        if not self._whole and any(each.gpu_percent is None for each in self._kept.values()):
            is_failing = self._gpm.is_supported
            found["Gpm"] = UNKNOWN_ERROR if is_failing else pynvml.NVML_ERROR_NOT_SUPPORTED
        return found

    def prepare_gpm(self) -> bool:
        return self._gpm.prepare()

    def read_extras(self) -> None:
        """Renews the readings from GPM and the counters. Calls must be over 100 ms apart."""
        if is_slow_due := (now := time.monotonic()) >= self._extras_due:
            self._extras_due = now + _SLOW_PERIOD
            self._read_counters()
        if is_slow_due or not self._whole or self._gpm_samples < 2:
            self._gpm_samples += 1
            self._read_gpm()

    def _used_mib(self, device: Queries) -> int | None:
        if memory := device.get("MemoryInfo"):
            return int(memory.used) // MIB
        if self._whole and device.lacks("MemoryInfo"):  # it has unified memory
            return driver_files.system_memory_mib()[1]
        return None

    def _evidence(self, uuid: str, readings: Readings) -> Evidence:
        """What else shows whether a device is in use. Listing its processes is slow, so is last."""
        gpu, used_mib = self._gpu, readings.memory_used_mib
        instance = next((mig.gpu_instance_id for mig in gpu.mig_devices if mig.uuid == uuid), None)
        # The compute instances of a GPU instance have its memory and its figures in common.
        migs = [mig for mig in gpu.mig_devices if mig.gpu_instance_id == instance]
        if self._whole:
            empty_mib = (gpu.reserved_mib or 0) + _EMPTY_MIB
        else:
            empty_mib = _EMPTY_MIB * sum(mig.compute_slices or 1 for mig in migs)
        is_memory_known = used_mib is not None and not self._devices[uuid].lacks("MemoryInfo")
        if is_memory_known and (used_mib or 0) > empty_mib:
            return Evidence(has_memory_in_use=True)
        handles = [self._devices[mig.uuid].handle for mig in migs] or [self._card.handle]
        by_gpm = self._activities.get(instance, Activity()).engines_may_have_run
        return Evidence(
            has_memory_in_use=False if is_memory_known else None,
            has_process=has_process(handles, gpu.driver_version),
            engines_may_have_run=by_gpm or (self._whole and not self._is_video_known),
        )

    def _load(self) -> dict[str, Any]:
        """How busy a whole card is at this moment, by the fields of its readings."""
        kept, busy = self._kept[self._gpu.uuid], self._card.get("UtilizationRates")
        working = None
        if kept.working or kept.encoder_percent or kept.decoder_percent or (busy and busy.gpu):
            working = True
        elif busy and self._is_video_known:
            working = False
        gpu, memory = (busy.gpu, busy.memory) if busy else (None, None)
        return {"gpu_percent": gpu, "memory_percent": memory, "working": working}

    def _keep(self, uuid: str, **readings: int | None) -> None:
        self._kept[uuid] = self._kept[uuid]._replace(**readings)  # type: ignore[arg-type]

    def _read_counters(self) -> None:
        of_card = self._counters.read()
        for uuid in self._devices:
            self._keep(uuid, **of_card)

    def _read_slow(self) -> None:
        errors = {}
        if self._whole:
            for field, place in _ECC_LOCATIONS.items():
                errors[field] = self._card.get("MemoryErrorCounter", *_CORRECTED, place)
        for uuid, device in self._devices.items():
            bar1 = device.get("BAR1MemoryInfo")
            used, total = bar1 and bar1.bar1Used // MIB, bar1 and bar1.bar1Total // MIB
            self._keep(uuid, bar1_used_mib=used, bar1_mib=total, **errors)

    def _read_video(self) -> None:
        answers = {name: self._card.get(name) for name in _VIDEO_QUERIES}
        self._is_video_known = all(answers[name] or self._card.lacks(name) for name in answers)
        encoder, decoder = (answer and answer[0] for answer in answers.values())
        self._keep(self._gpu.uuid, encoder_percent=encoder, decoder_percent=decoder)

    def _read_gpm(self) -> None:
        by_instance = self._gpm.read()
        if by_instance == self._activities:  # as on an idle card, or one without GPM
            return
        self._activities = by_instance
        if self._whole:
            self._keep(self._gpu.uuid, **_of_any_device(by_instance[None]))
            return
        for mig in self._gpu.mig_devices:
            activity = by_instance.get(mig.gpu_instance_id, Activity())
            if activity.working and Device(self._gpu, mig).has_siblings:
                activity = activity._replace(working=None)  # it may be another compute instance
            self._keep(
                mig.uuid,
                gpu_percent=activity.gpu,
                encoder_percent=activity.encoder,
                decoder_percent=activity.decoder,
                **_of_any_device(activity),
            )


def _of_any_device(activity: Activity) -> dict[str, int | None]:
    """The readings that come from GPM on a whole card too, by their fields."""
    return {
        "sm_percent": activity.sm,
        "tensor_percent": activity.tensor,
        "bandwidth_percent": activity.bandwidth,
        "working": activity.working,
    }
