"""The statistics that Nomad shows for a device, under the names of HashiCorp's plugin."""

from typing import NamedTuple

from nomad_gpu.core.offers.inventory import Offer
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import EXCLUSIVE
from nomad_gpu.model import Readings

SUMMARY = ""  # the name of a device's line in `nomad node status`
_CORRECTED = "Corrected in {} since the driver loaded"


class Stat(NamedTuple):
    value: int | str | None
    unit: str
    description: str
    total: int | None = None
    reading: str = ""  # the field of Readings that the value is


def stats_of(
    offer: Offer, now: Readings, usage: Usage | None, budgets_known: bool
) -> dict[str, Stat]:
    def read(field: str, unit: str, description: str, total: int | None = None) -> Stat:
        return Stat(getattr(now, field), unit, description, total, field)

    device = offer.device
    card = "the whole card" if device.mig else "the card"
    memory = read("memory_used_mib", "MiB", "Memory used / total", device.memory_mib)
    stats = {
        SUMMARY: memory,
        "Memory state": memory,
        "GPU utilization": read("gpu_percent", "%", "Time spent running kernels"),
    }
    if not offer.share_mode.unit_mib:  # a card has hundreds of memory units
        stats |= {
            "BAR1 buffer state": read("bar1_used_mib", "MiB", "BAR1 used / total", now.bar1_mib),
            "Power usage": read(
                "power_w", "W", f"Draw / limit of {card}", device.gpu.power_limit_w
            ),
            "Temperature": read("temperature_c", "C", f"Temperature of {card}"),
            "Memory utilization": read("memory_percent", "%", "Time spent on memory access"),
            "Encoder utilization": read("encoder_percent", "%", "Time spent encoding video"),
            "Decoder utilization": read("decoder_percent", "%", "Time spent decoding video"),
            "ECC L1 errors": read("ecc_l1", "#", _CORRECTED.format("L1")),
            "ECC L2 errors": read("ecc_l2", "#", _CORRECTED.format("L2")),
            "ECC memory errors": read("ecc_memory", "#", _CORRECTED.format("DRAM")),
        }
    if offer.share_mode.type != EXCLUSIVE and budgets_known:
        stats[SUMMARY] = stats["Memory budget"] = _budget(offer, usage)
    if offer.unavailable:
        # Nomad shows health nowhere else. Its CLI splits its columns at "|".
        stats[SUMMARY] = Stat(offer.unavailable.replace("|", "/"), "", "Why it takes no new work")
    return stats


def _budget(offer: Offer, usage: Usage | None) -> Stat:
    """For a share: its holder's use of the device, against all that it holds there."""
    if usage is None:
        return Stat(0, "MiB", "Not held / worth", offer.share_mode.worth_mib(offer.device))
    return Stat(usage.used_mib, "MiB", "Used by the allocation / its budget", usage.budget_mib)
