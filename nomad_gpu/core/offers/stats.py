"""The statistics that Nomad shows for a device, under the names of HashiCorp's plugin.

A statistic names the figures that it shows, and does not contain them. It therefore stays the same
from one sample to the next.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nomad_gpu.core.offers.inventory import Offer
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import EXCLUSIVE
from nomad_gpu.model import Readings


class ShareUse(NamedTuple):
    """What the holder of a share uses on its device, and what it may use."""

    used_mib: int
    budget_mib: int | None


# One sample's numbers: Readings by a device's UUID, and ShareUse by a share's id.
Figures = Mapping[str, Readings | ShareUse]
# The name of one of those numbers: its key there, and its field.
Figure = tuple[str, str]

SUMMARY = ""  # the name of a device's line in `nomad node status`
_CORRECTED = "Corrected in {} since the driver loaded"


class Stat(NamedTuple):
    """One line of a device's statistics. A value of None is shown as N/A."""

    value: Figure | int | str | None
    unit: str
    description: str
    total: Figure | int | None = None


def figures_of(readings: Mapping[str, Readings], usages: Iterable[Usage]) -> Figures:
    uses = {id_: ShareUse(each.used_mib, each.budget_mib) for each in usages for id_ in each.ids}
    return {**uses, **readings}


def stats_of(offer: Offer, known: Figures, budgets_known: bool) -> dict[str, Stat]:
    """The statistics of one id, by name. They refer only to figures that are `known`."""
    device = offer.device

    def reading(field: str) -> Figure | None:
        return _if_known((device.uuid, field), known)

    card = "the whole card" if device.mig else "the card"
    memory = Stat(reading("memory_used_mib"), "MiB", "Memory used / total", device.memory_mib)
    stats = {
        SUMMARY: memory,
        "Memory state": memory,
        "GPU utilization": Stat(reading("gpu_percent"), "%", "Time spent running kernels"),
    }
    if not offer.share_mode.unit_mib:  # a card has hundreds of memory units
        stats |= {
            "BAR1 buffer state": Stat(
                reading("bar1_used_mib"), "MiB", "BAR1 used / total", reading("bar1_mib")
            ),
            "Power usage": Stat(
                reading("power_w"), "W", f"Draw / limit of {card}", device.gpu.power_limit_w
            ),
            "Temperature": Stat(reading("temperature_c"), "C", f"Temperature of {card}"),
            "Memory utilization": Stat(
                reading("memory_percent"), "%", "Time spent on memory access"
            ),
            "Encoder utilization": Stat(
                reading("encoder_percent"), "%", "Time spent encoding video"
            ),
            "Decoder utilization": Stat(
                reading("decoder_percent"), "%", "Time spent decoding video"
            ),
            "ECC L1 errors": Stat(reading("ecc_l1"), "#", _CORRECTED.format("L1")),
            "ECC L2 errors": Stat(reading("ecc_l2"), "#", _CORRECTED.format("L2")),
            "ECC memory errors": Stat(reading("ecc_memory"), "#", _CORRECTED.format("DRAM")),
        }
    if offer.share_mode.type != EXCLUSIVE and budgets_known:
        stats[SUMMARY] = stats["Memory budget"] = _budget(offer, known)
    if offer.unavailable:
        # Nomad shows health nowhere else. Its CLI splits its columns at "|".
        stats[SUMMARY] = Stat(offer.unavailable.replace("|", "/"), "", "Why it takes no new work")
    return stats


def _budget(offer: Offer, known: Figures) -> Stat:
    """For a share: its holder's use of the device, against all that it holds there."""
    used = _if_known((offer.id, "used_mib"), known)
    if used is None:
        return Stat(0, "MiB", "Not held / worth", offer.share_mode.worth_mib(offer.device))
    budget = _if_known((offer.id, "budget_mib"), known)
    return Stat(used, "MiB", "Used by the allocation / its budget", budget)


def _if_known(figure: Figure, known: Figures) -> Figure | None:
    key, field = figure
    return figure if key in known and getattr(known[key], field) is not None else None
