"""The table of readings. One row puts a reading in Nomad's stats, in `top` and in the metrics.

A figure that the driver does not report is None, and each output leaves it out. The statistics
that HashiCorp's plugin also has say N/A instead, since programs may expect them to be there.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nomad_gpu.model import MIB, Readings


@dataclass(frozen=True)
class Reading:
    """One figure of a device, and how each output shows it."""

    name: str  # its field in Readings
    stat: str  # its name in Nomad's stats
    unit: str
    description: str
    metric: str  # after `nomad_gpu_`. One that begins with `device_` is labelled by device
    labels: Mapping[str, str] = field(default_factory=dict)
    scale: float = 1  # from `unit` to the metric's base unit
    brief: str = ""  # in `top`, unless it is 0. Without this, `top` draws it in a place of its own
    brief_scale: float = 1
    is_hashicorps: bool = False

    @property
    def is_of_card(self) -> bool:
        """Whether it is the whole card's, so that all of a card's MIG instances have the same."""
        return not self.metric.startswith("device_")

    def of(self, readings: Readings) -> int | None:
        value: int | None = getattr(readings, self.name)
        return value


def _engine(name: str, stat: str, description: str, brief: str, is_new: bool = False) -> Reading:
    return Reading(
        f"{name}_percent",
        stat,
        "%",
        description,
        "device_utilization_ratio",
        {"engine": name},
        scale=0.01,
        brief=brief,
        is_hashicorps=not is_new,
    )


def _corrected(place: str, stat: str, in_words: str) -> Reading:
    return Reading(
        f"ecc_{place}",
        stat,
        "#",
        f"Corrected in {in_words} since the driver loaded",
        "device_corrected_errors_total",
        {"location": place},
        brief=f"{in_words} errors corrected {{}}",
        is_hashicorps=True,
    )


def _clock(name: str, in_words: str) -> Reading:
    return Reading(
        f"{name}_clock_mhz",
        f"{in_words[0].upper()}{in_words[1:]} clock",
        "MHz",
        f"The card's {in_words} clock",
        "clock_hertz",
        {"clock": name},
        scale=10**6,
        brief=f"{in_words} clock {{}} MHz",
    )


def _throttled(cause: str, in_words: str) -> Reading:
    return Reading(
        f"throttled_by_{cause}_ms",
        f"Throttled by {in_words}",
        "ms",
        f"Time for which {in_words} has held the card's clocks back",
        "throttled_seconds_total",
        {"cause": cause},
        scale=0.001,
        brief=f"throttled by {in_words} {{:.0f}} s",
        brief_scale=0.001,
    )


def _link_errors(name: str, link: str, stat: str, description: str, brief: str) -> Reading:
    return Reading(name, stat, "#", description, "link_errors_total", {"link": link}, brief=brief)


MEMORY = Reading(
    "memory_used_mib",
    "Memory state",
    "MiB",
    "Memory used / total",
    "device_memory_used_bytes",
    scale=MIB,
    is_hashicorps=True,
)
BUSY = _engine("gpu", "GPU utilization", "Time spent running kernels", "")
BAR1 = Reading(
    "bar1_used_mib",
    "BAR1 buffer state",
    "MiB",
    "BAR1 used / total",
    "device_bar1_used_bytes",
    scale=MIB,
    is_hashicorps=True,
)
POWER = Reading(
    "power_w", "Power usage", "W", "Draw / limit of the card", "power_watts", is_hashicorps=True
)

READINGS = (
    MEMORY,
    BUSY,
    BAR1,
    POWER,
    Reading(
        "temperature_c",
        "Temperature",
        "C",
        "Temperature of the card",
        "temperature_celsius",
        is_hashicorps=True,
    ),
    _engine("sm", "SM activity", "The SMs that were busy", "SM {}%", is_new=True),
    _engine("tensor", "Tensor activity", "Time spent in tensor cores", "tensor {}%", is_new=True),
    _engine("bandwidth", "Memory activity", "Memory bandwidth used", "bandwidth {}%", is_new=True),
    _engine("memory", "Memory utilization", "Time spent on memory access", "memory access {}%"),
    _engine("encoder", "Encoder utilization", "Time spent encoding video", "encoder {}%"),
    _engine("decoder", "Decoder utilization", "Time spent decoding video", "decoder {}%"),
    _clock("sm", "SM"),
    _clock("memory", "memory"),
    Reading(
        "memory_temperature_c",
        "Memory temperature",
        "C",
        "Temperature of the card's memory",
        "memory_temperature_celsius",
        brief="memory at {} C",
    ),
    Reading(
        "energy_j",
        "Energy",
        "J",
        "Drawn by the card since the driver loaded",
        "energy_joules_total",
        brief="{:.1f} kWh",
        brief_scale=1 / 3_600_000,
    ),
    _throttled("power", "power"),
    _throttled("heat", "heat"),
    _throttled("brake", "the power brake"),
    _link_errors(
        "nvlink_errors", "nvlink", "NVLink errors", "On all the card's links", "NVLink errors {}"
    ),
    _link_errors("pcie_replays", "pcie", "PCIe replays", "Packets sent again", "PCIe replays {}"),
    _corrected("l1", "ECC L1 errors", "L1"),
    _corrected("l2", "ECC L2 errors", "L2"),
    _corrected("memory", "ECC memory errors", "DRAM"),
)


def in_brief(readings: Readings, of_card: bool) -> list[str]:
    """The card's or the device's figures that are worth a mention, such as `tensor 40%`."""
    return [
        row.brief.format(value * row.brief_scale)
        for row in READINGS
        if row.brief and row.is_of_card == of_card and (value := row.of(readings))
    ]


def xids_in_brief(counts: Mapping[int, int]) -> str:
    """How often a GPU has reported each Xid, such as `13 (5 times), 31`."""
    return ", ".join(
        str(xid) if count == 1 else f"{xid} ({count} times)"
        for xid, count in sorted(counts.items())
    )
