"""One GPU's readings, taken with as few driver calls as possible."""

import time

import pynvml

from nomad_gpu.model import MIB, Gpu, Readings
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.child.calls import Handle, Queries

_ECC_PERIOD = 9.5  # these counters are slow to read and rarely move
_SLOW_PERIOD = 4.5
_CORRECTED = (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC)
_ECC_LOCATIONS = (
    pynvml.NVML_MEMORY_LOCATION_L1_CACHE,
    pynvml.NVML_MEMORY_LOCATION_L2_CACHE,
    pynvml.NVML_MEMORY_LOCATION_DEVICE_MEMORY,
)


class Sampler:
    """The source of one GPU's readings. Some are read only every few seconds, and kept."""

    def __init__(self, gpu: Gpu, handle: Handle, mig_handles: dict[str, Handle]) -> None:
        self._whole = not gpu.mig_enabled
        self._card = Queries(handle)
        migs = {uuid: Queries(mig) for uuid, mig in mig_handles.items()}
        self._devices = {gpu.uuid: self._card} if self._whole else migs
        self._slow: dict[str, Readings] = {}
        self._slow_due = self._ecc_due = 0.0
        self._ecc: list[int | None] = [None] * len(_ECC_LOCATIONS)

    def sample(self) -> dict[str, Readings]:
        """Readings by device UUID. MIG instances share their card's power and temperature."""
        card = self._card
        power_mw = card.get("PowerUsage")
        temperature = card.get("TemperatureV", pynvml.NVML_TEMPERATURE_GPU)
        if temperature is None:
            temperature = card.get("Temperature", pynvml.NVML_TEMPERATURE_GPU)
        busy = card.get("UtilizationRates") if self._whole else None
        if (now := time.monotonic()) >= self._slow_due:
            self._slow_due = now + _SLOW_PERIOD
            self._slow = {
                uuid: self._read_slow(device, now) for uuid, device in self._devices.items()
            }
        return {
            uuid: self._slow[uuid]._replace(
                memory_used_mib=self._used_mib(device),
                power_w=power_mw and power_mw // 1000,
                temperature_c=temperature,
                gpu_percent=busy and busy.gpu,
                memory_percent=busy and busy.memory,
            )
            for uuid, device in self._devices.items()
        }

    def _used_mib(self, device: Queries) -> int | None:
        if memory := device.get("MemoryInfo"):
            return int(memory.used) // MIB
        if self._whole and device.lacks("MemoryInfo"):  # it has unified memory
            return driver_files.system_memory_mib()[1]
        return None

    def _read_slow(self, device: Queries, now: float) -> Readings:
        bar1 = device.get("BAR1MemoryInfo")
        encoder = decoder = None
        if self._whole:
            encoder, decoder = device.get("EncoderUtilization"), device.get("DecoderUtilization")
            if now >= self._ecc_due:
                self._ecc_due = now + _ECC_PERIOD
                self._ecc = [
                    device.get("MemoryErrorCounter", *_CORRECTED, place) for place in _ECC_LOCATIONS
                ]
        return Readings(
            bar1_used_mib=bar1 and bar1.bar1Used // MIB,
            bar1_mib=bar1 and bar1.bar1Total // MIB,
            encoder_percent=encoder and encoder[0],
            decoder_percent=decoder and decoder[0],
            ecc_l1=self._ecc[0],
            ecc_l2=self._ecc[1],
            ecc_memory=self._ecc[2],
        )
