"""The plugin's `config` block. This one definition gives the HCL spec, checks and defaults.

Only what is wrong on any hardware is an error here, because an error stops the Nomad agent.
"""

import re
from dataclasses import dataclass, replace

from nomad_gpu.config import schema
from nomad_gpu.config.address import ADDRESS
from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.config.mig_on_demand import MigOnDemand
from nomad_gpu.config.schema import (
    DURATION,
    FLAG,
    TEXT,
    TEXTS,
    BlockKind,
    one_of,
    setting,
    text_that,
)
from nomad_gpu.config.share import Share


def host_and_port(text: str) -> tuple[str, int] | None:
    """The parts of an address to listen on, or None. With no host, it is every interface."""
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]*)):([0-9]{1,5})", text)
    if not match or not 0 < int(match[3]) < 65536:
        return None
    return match[1] or match[2] or "0.0.0.0", int(match[3])


_LISTEN = text_that(
    'a host and port such as "127.0.0.1:9835"', lambda text: not text or host_and_port(text)
)
_PATH = text_that("an absolute path", lambda text: text.startswith("/"))
_OPTIONAL_PATH = text_that("an absolute path", lambda text: not text or text.startswith("/"))
_TOKEN_PATH = replace(
    _OPTIONAL_PATH, allowed="an absolute path, of a file that holds the token", may_be_secret=True
)


@dataclass(frozen=True)
class NomadAccess:
    """The `nomad` block: how to reach this node's agent.

    An empty value falls back on its NOMAD_* variable.
    """

    address: str = setting(ADDRESS, "")
    token_file: str = setting(_TOKEN_PATH, "")
    ca_file: str = setting(_OPTIONAL_PATH, "")
    cert_file: str = setting(_OPTIONAL_PATH, "")
    key_file: str = setting(_OPTIONAL_PATH, "")
    tls_server_name: str = setting(TEXT, "")


@dataclass(frozen=True)
class Config:
    """The plugin's settings, with one field for each key of the `config` block."""

    enabled: bool = setting(FLAG, True)
    ignored_gpu_ids: tuple[str, ...] = setting(TEXTS, ())
    fingerprint_period: float = setting(DURATION, 60.0)
    state_dir: str = setting(_PATH, "/var/lib/nomad-gpu")
    device_id_strategy: str = setting(one_of("uuid", "index"), "uuid")
    device_delivery: str = setting(one_of("runtime", "nodes", "both"), "runtime")
    set_cuda_visible_devices: bool = setting(FLAG, False)
    cdi: bool = setting(FLAG, False)
    on_mig_change: str = setting(one_of("evict", "drain_node", "ignore"), "evict")
    mig_restore: bool = setting(FLAG, True)
    mig_from_meta: bool = setting(FLAG, False)
    mig_device_type: str = setting(one_of("gpu", "gpu-mig"), "")  # see __post_init__
    group_by: str = setting(one_of("model", "nvlink", "numa"), "model")
    make_room: str = setting(one_of("wait", "move", "preempt"), "wait")
    make_room_after: float = setting(DURATION, 300.0)
    min_run_time: float = setting(DURATION, 300.0)
    queue_only: bool = setting(FLAG, False)
    idle_after: float = setting(DURATION, 1800.0)
    remote_control: bool = setting(FLAG, False)
    drain_deadline: float | None = setting(DURATION, None)  # see drain_seconds
    metrics_address: str = setting(_LISTEN, "")
    nomad: NomadAccess = setting(BlockKind(NomadAccess), NomadAccess())
    share: tuple[Share, ...] = setting(BlockKind(Share, repeatable=True), ())
    mig_on_demand: tuple[MigOnDemand, ...] = setting(BlockKind(MigOnDemand, repeatable=True), ())
    health: HealthPolicy = setting(BlockKind(HealthPolicy), HealthPolicy())

    def __post_init__(self) -> None:
        if not self.mig_device_type:
            # Or else a job for a whole GPU could take an instance that was made for another job.
            object.__setattr__(self, "mig_device_type", "gpu-mig" if self.mig_on_demand else "gpu")

    @property
    def drain_seconds(self) -> float:
        """How long a drain may take. Only a `drain_deadline` that is set stops sound work."""
        return 600.0 if self.drain_deadline is None else self.drain_deadline

    @property
    def has_on_demand(self) -> bool:
        return bool(self.mig_on_demand) or any(rule.on_demand for rule in self.share)

    @property
    def has_own_names(self) -> bool:
        """Whether a device may have another type, group or id than under HashiCorp's plugin."""
        is_divided = bool(self.share) or self.has_on_demand
        return is_divided or self.mig_device_type != "gpu" or self.group_by != "model"

    @property
    def containers_need_dev_files(self) -> bool:
        """Whether containers too are given /dev nodes, by Nomad or through CDI."""
        return self.device_delivery != "runtime" or self.cdi

    @property
    def hands_out_indexes(self) -> bool:
        return self.device_id_strategy == "index" and self.device_delivery != "nodes"


def parse_config(given: object) -> Config:
    return schema.parse(Config, given)
