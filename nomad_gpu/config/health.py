"""The `health` block."""

from dataclasses import dataclass

from nomad_gpu.config.schema import Value, list_of, one_of, setting, whole_number
from nomad_gpu.errors import ConfigError

_XIDS = Value(
    "list(number)",
    "a list of numbers up to 999, such as [13, 31]",
    list_of(whole_number(1, 999).convert),
)


@dataclass(frozen=True)
class HealthPolicy:
    on_fault: str = setting(one_of("cordon", "evict", "report"), "cordon")
    ignore_xids: tuple[int, ...] = setting(_XIDS, ())
    fatal_xids: tuple[int, ...] = setting(_XIDS, ())

    def __post_init__(self) -> None:
        if both := set(self.ignore_xids) & set(self.fatal_xids):
            raise ConfigError(f"Xid {min(both)} is in health.ignore_xids and fatal_xids; keep one")
