"""The statistics that Nomad shows for a device, under the names of HashiCorp's plugin."""

from dataclasses import dataclass

from nomad_gpu.core.budgets import Usage
from nomad_gpu.core.inventory import Offer
from nomad_gpu.model import Readings

NOT_AVAILABLE = "N/A"


@dataclass(frozen=True)
class Stat:
    value: int | str
    total: int | None
    unit: str
    description: str


def _stat(value: int | None, unit: str, description: str, total: int | None = None) -> Stat:
    if value is None:
        return Stat(NOT_AVAILABLE, None, unit, description)
    return Stat(value, total, unit, description)


def details(offer: Offer, now: Readings) -> dict[str, Stat]:
    device = offer.device
    card = "the whole card" if device.mig else "the card"
    return {
        "Memory state": _memory(offer, now),
        "BAR1 buffer state": _stat(now.bar1_used_mib, "MiB", "BAR1 used / total", now.bar1_mib),
        "Power usage": _stat(now.power_w, "W", f"Draw / limit of {card}", device.gpu.power_limit_w),
        "Temperature": _stat(now.temperature_c, "C", f"Temperature of {card}"),
        "GPU utilization": _stat(now.gpu_percent, "%", "Time spent running kernels"),
        "Memory utilization": _stat(now.memory_percent, "%", "Time spent on memory access"),
        "Encoder utilization": _stat(now.encoder_percent, "%", "Time spent encoding video"),
        "Decoder utilization": _stat(now.decoder_percent, "%", "Time spent decoding video"),
        "ECC L1 errors": _stat(now.ecc_l1, "#", "Corrected in L1 since the driver loaded"),
        "ECC L2 errors": _stat(now.ecc_l2, "#", "Corrected in L2 since the driver loaded"),
        "ECC memory errors": _stat(
            now.ecc_memory, "#", "Corrected in DRAM since the driver loaded"
        ),
    }


def summary(offer: Offer, now: Readings) -> Stat:
    """The device's line in `nomad node status`, which shows health nowhere else."""
    if offer.unavailable:
        # Nomad's CLI splits its columns at "|".
        return Stat(offer.unavailable.replace("|", "/"), None, "", "Why it takes no new work")
    return _memory(offer, now)


def budget(offer: Offer, usage: Usage | None) -> Stat:
    """For a share: its holder's use of the device, against all that it holds there."""
    if usage is None:
        return _stat(0, "MiB", "Not held / worth", offer.scheme.worth_mib(offer.device))
    return _stat(usage.used_mib, "MiB", "Used by the allocation / its budget", usage.budget_mib)


def _memory(offer: Offer, now: Readings) -> Stat:
    return _stat(now.memory_used_mib, "MiB", "Memory used / total", offer.device.memory_mib)
