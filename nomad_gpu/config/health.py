"""The `health` block of the plugin's config."""

from dataclasses import dataclass

from nomad_gpu.config.schema import ValueKind, list_of, one_of, setting, whole_number
from nomad_gpu.errors import ConfigError

_XIDS = ValueKind(
    "list(number)",
    "a list of numbers up to 999, such as [13, 31]",
    list_of(whole_number(1, 999).convert),
)
# The signals that can be wrong on an unusual machine, and so can be turned off.
OPTIONAL_SIGNALS = (
    "fabric",
    "links",
    "compute_mode",
    "foreign_process",
    "query_errors",
    "card_count",
)
_SIGNAL = one_of(*OPTIONAL_SIGNALS)
_SIGNALS = ValueKind("list(string)", f"a list of {_SIGNAL.allowed}", list_of(_SIGNAL.convert))


@dataclass(frozen=True)
class HealthPolicy:
    """The `health` block: what counts as a fault, and what is done about one."""

    on_fault: str = setting(one_of("cordon", "evict", "repair", "report"), "cordon")
    ignore_xids: tuple[int, ...] = setting(_XIDS, ())
    fatal_xids: tuple[int, ...] = setting(_XIDS, ())
    ignore_signals: tuple[str, ...] = setting(_SIGNALS, ())

    @property
    def evicts(self) -> bool:
        """Whether allocations are moved off a faulty device."""
        return self.on_fault in ("evict", "repair")

    def __post_init__(self) -> None:
        if both := set(self.ignore_xids) & set(self.fatal_xids):
            raise ConfigError(
                f"Xid {min(both)} is in health.ignore_xids and fatal_xids", fix="keep one"
            )
