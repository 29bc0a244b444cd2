"""Takes one GPU's readings, with as few driver calls as it can. Runs in the child."""

import time

import pynvml

from nomad_gpu.model import MIB, Gpu, Readings
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.child.calls import Handle, Queries

Fields = tuple[int | None, ...]  # of Readings: a plain tuple pickles several times faster

_FIRST_SLOW = Readings._fields.index("bar1_used_mib")
_ECC_PERIOD = 9.5  # these counters are slow to read and rarely move
_SLOW_PERIOD = 4.5
_CORRECTED = (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC)
_ECC_LOCATIONS = (
    pynvml.NVML_MEMORY_LOCATION_L1_CACHE,
    pynvml.NVML_MEMORY_LOCATION_L2_CACHE,
    pynvml.NVML_MEMORY_LOCATION_DEVICE_MEMORY,
)


class Sampler:
    def __init__(self, gpu: Gpu, handle: Handle, mig_handles: dict[str, Handle]) -> None:
        self._whole = not gpu.mig_enabled
        self._card = Queries(handle)
        migs = {uuid: Queries(mig) for uuid, mig in mig_handles.items()}
        self._devices = {gpu.uuid: self._card} if self._whole else migs
        self._slow: dict[str, Fields] = {}
        self._slow_due = self._ecc_due = 0.0
        self._ecc: list[int | None] = [None] * len(_ECC_LOCATIONS)

    def sample(self) -> dict[str, Fields]:
        """Readings by device UUID. MIG instances share their card's power and temperature."""
        card = self._card
        power_mw = card.get("PowerUsage")
        temperature = card.get("TemperatureV", pynvml.NVML_TEMPERATURE_GPU)
        if temperature is None:
            temperature = card.get("Temperature", pynvml.NVML_TEMPERATURE_GPU)
        busy = card.get("UtilizationRates") if self._whole else None
        common = (
            power_mw and power_mw // 1000,
            temperature,
            busy and busy.gpu,
            busy and busy.memory,
        )
        if (now := time.monotonic()) >= self._slow_due:
            self._slow_due = now + _SLOW_PERIOD
            self._slow = {
                uuid: self._read_slow(device, now)[_FIRST_SLOW:]
                for uuid, device in self._devices.items()
            }
        return {
            uuid: (self._used_mib(device), *common, *self._slow[uuid])
            for uuid, device in self._devices.items()
        }

    def _used_mib(self, device: Queries) -> int | None:
        if memory := device.get("MemoryInfo"):
            return int(memory.used) // MIB
        return (
            driver_files.system_memory_mib()[1]
            if self._whole and device.lacks("MemoryInfo")
            else None
        )

    def _read_slow(self, device: Queries, now: float) -> Readings:
        bar1, encoder, decoder = device.get("BAR1MemoryInfo"), None, None
        if self._whole:
            encoder, decoder = device.get("EncoderUtilization"), device.get("DecoderUtilization")
            if now >= self._ecc_due:
                self._ecc_due = now + _ECC_PERIOD
                self._ecc = [
                    device.get("MemoryErrorCounter", *_CORRECTED, p) for p in _ECC_LOCATIONS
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
