"""The `share` block of the plugin's config."""

from dataclasses import dataclass

from nomad_gpu.config.schema import FLAG, ValueKind, one_of, patterns_such_as, setting, whole_number
from nomad_gpu.errors import ConfigError
from nomad_gpu.text import parse_mebibytes

MOST_MPS_CLIENTS = 48
_SMALLEST_UNIT_MIB = 16


def _unit(raw: object) -> int:
    if (mib := parse_mebibytes(str(raw))) < _SMALLEST_UNIT_MIB:
        raise ValueError
    return mib


_UNIT = ValueKind("string", f'a size of {_SMALLEST_UNIT_MIB}MiB or more, such as "1GiB"', _unit)
_MATCH = patterns_such_as('["NVIDIA L4", "1g.20gb"]')


@dataclass(frozen=True)
class Share:
    """One `share` block: which devices are shared, as replicas or as units of memory."""

    match: tuple[str, ...] = setting(_MATCH, ("*",))
    replicas: int = setting(whole_number(1, 256), 0)
    memory_unit: int = setting(_UNIT, 0)  # MiB
    mps: bool = setting(FLAG, False)
    over_budget: str = setting(one_of("warn", "stop"), "warn")
    framework_hints: bool = setting(FLAG, True)
    on_demand: bool = setting(FLAG, False)

    def __post_init__(self) -> None:
        if self.replicas and self.memory_unit:
            raise ConfigError("a share block has both replicas and memory_unit", fix="keep one")
        if not self.replicas and not self.memory_unit:
            raise ConfigError('a share block needs replicas = 2 or memory_unit = "1GiB", say')
        if self.mps and self.replicas > MOST_MPS_CLIENTS:
            raise ConfigError(
                f"share.replicas = {self.replicas}: MPS serves at most {MOST_MPS_CLIENTS} clients "
                "on a device",
                fix="lower it, or set mps = false",
            )
