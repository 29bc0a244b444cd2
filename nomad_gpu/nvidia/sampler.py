"""Takes one GPU's readings, with as few driver calls as it can. Runs in the child."""

from dataclasses import replace

import pynvml

from nomad_gpu.model import Gpu, Readings
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.calls import MIB, Handle, Queries

_ECC_PERIOD = 10.0  # these counters are slow to read and rarely move
_SLOW_PERIOD = 4.5
_CORRECTED = (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC)
_ECC_LOCATIONS = (
    pynvml.NVML_MEMORY_LOCATION_L1_CACHE,
    pynvml.NVML_MEMORY_LOCATION_L2_CACHE,
    pynvml.NVML_MEMORY_LOCATION_DEVICE_MEMORY,
)


class Sampler:
    def __init__(self, gpu: Gpu, handle: Handle, mig_handles: dict[str, Handle]) -> None:
        self._gpu = gpu
        self._card = Queries(handle)
        self._migs = {uuid: Queries(mig) for uuid, mig in mig_handles.items()}

    def sample(self) -> dict[str, Readings]:
        """Readings by device UUID. MIG instances share their card's power and temperature."""
        power_mw = self._card.get("PowerUsage")
        temperature = self._card.get("TemperatureV", pynvml.NVML_TEMPERATURE_GPU)
        if temperature is None:
            temperature = self._card.get("Temperature", pynvml.NVML_TEMPERATURE_GPU)
        card = Readings(power_w=power_mw and power_mw // 1000, temperature_c=temperature)
        if self._gpu.mig_enabled:
            return {uuid: _with_memory(card, mig) for uuid, mig in self._migs.items()}
        return {self._gpu.uuid: self._whole(card)}

    def _whole(self, card: Readings) -> Readings:
        card = _with_memory(card, self._card)
        if self._card.lacks("MemoryInfo"):
            card = replace(card, memory_used_mib=host.system_memory_mib()[1])
        busy = self._card.get("UtilizationRates")
        encoder = self._card.within(_SLOW_PERIOD, "EncoderUtilization")
        decoder = self._card.within(_SLOW_PERIOD, "DecoderUtilization")
        ecc_l1, ecc_l2, ecc_memory = (
            self._card.within(_ECC_PERIOD, "MemoryErrorCounter", *_CORRECTED, place)
            for place in _ECC_LOCATIONS
        )
        return replace(
            card,
            gpu_percent=busy and busy.gpu,
            memory_percent=busy and busy.memory,
            encoder_percent=encoder and encoder[0],
            decoder_percent=decoder and decoder[0],
            ecc_l1=ecc_l1,
            ecc_l2=ecc_l2,
            ecc_memory=ecc_memory,
        )


def _with_memory(readings: Readings, device: Queries) -> Readings:
    memory, bar1 = device.get("MemoryInfo"), device.within(_SLOW_PERIOD, "BAR1MemoryInfo")
    return replace(
        readings,
        memory_used_mib=memory and memory.used // MIB,
        bar1_used_mib=bar1 and bar1.bar1Used // MIB,
        bar1_mib=bar1 and bar1.bar1Total // MIB,
    )
