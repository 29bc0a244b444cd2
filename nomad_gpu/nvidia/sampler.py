"""Takes one GPU's readings, with as few driver calls as it can. Runs in the child."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pynvml

from nomad_gpu.model import Gpu, Readings
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.calls import ABSENT, MIB, Handle

_ECC_PERIOD = 10.0  # these counters are slow to read and rarely move
_ECC_LOCATIONS = (
    pynvml.NVML_MEMORY_LOCATION_L1_CACHE,
    pynvml.NVML_MEMORY_LOCATION_L2_CACHE,
    pynvml.NVML_MEMORY_LOCATION_DEVICE_MEMORY,
)


class _Queries:
    """Asks one handle, and never repeats a question that the driver does not support."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._absent: set[tuple[str, tuple[int, ...]]] = set()

    def lacks(self, name: str, *arguments: int) -> bool:
        return (name, arguments) in self._absent

    def get(self, name: str, *arguments: int) -> Any:
        if self.lacks(name, *arguments):
            return None
        query: Callable[..., Any] | None = getattr(pynvml, f"nvmlDeviceGet{name}", None)
        try:
            return query and query(self._handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise
            if error.value in ABSENT:
                self._absent.add((name, arguments))
            return None


class Sampler:
    def __init__(self, gpu: Gpu, handle: Handle, mig_handles: dict[str, Handle]) -> None:
        self._gpu = gpu
        self._card = _Queries(handle)
        self._migs = {uuid: _Queries(mig) for uuid, mig in mig_handles.items()}
        self._ecc: list[int | None] = []
        self._ecc_due = 0.0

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
        encoder = self._card.get("EncoderUtilization")
        decoder = self._card.get("DecoderUtilization")
        ecc_l1, ecc_l2, ecc_memory = self._corrected_errors()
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

    def _corrected_errors(self) -> list[int | None]:
        if time.monotonic() >= self._ecc_due:
            kind = (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC)
            self._ecc = [self._card.get("MemoryErrorCounter", *kind, at) for at in _ECC_LOCATIONS]
            self._ecc_due = time.monotonic() + _ECC_PERIOD
        return self._ecc


def _with_memory(readings: Readings, device: _Queries) -> Readings:
    memory, bar1 = device.get("MemoryInfo"), device.get("BAR1MemoryInfo")
    return replace(
        readings,
        memory_used_mib=memory and memory.used // MIB,
        bar1_used_mib=bar1 and bar1.bar1Used // MIB,
        bar1_mib=bar1 and bar1.bar1Total // MIB,
    )
