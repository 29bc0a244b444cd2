"""What the driver says about the hardware, as frozen values.

None means that the driver did not say: only a device's UUID and index are certain. The UUID is
what a GPU is. Its index is only what nvidia-smi and Docker call it at the moment.

`Gpu`, `MigDevice`, `Partition`, `Vitals` and `Epoch` are part of the disk format: they are stored
in state_dir under their field names. Never rename a field of theirs or change its type, and give
each new field a default. The same holds for `Profile`, which nodes send to other releases.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from nomad_gpu.errors import Problem

MIB = 1 << 20
GPM_INTERVAL = 0.15  # the seconds between a session's first sample and its first GPM readings
UNNAMED = "N/A"  # the group name that HashiCorp's plugin uses for a GPU without one
SWITCH, UNTOLD = "switch", ""  # the far end of an NVLink, where that is not a PCI address
UUID_PATTERN = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # after a device's GPU- or MIG-
GPU_IS_LOST, RESET_REQUIRED, IN_USE, UNKNOWN_ERROR = 15, 16, 19, 999  # NVML's error codes
NOT_SUPPORTED, FUNCTION_NOT_FOUND, DEPRECATED = 3, 13, 26  # and those for a query that it lacks
DEFAULT_MODE, PROHIBITED, EXCLUSIVE_PROCESS = 0, 2, 3  # NVML's compute modes
DRAIN_P2P, DRAIN_AND_RESET, RECOVER_IMEX = 3, 4, 5  # the recovery actions that let work go on
CUDA_STARTS, CUDA_NOT_READY, CUDA_UNTOLD = 0, 802, -1  # what cuInit answers, or that it did not


@dataclass(frozen=True)
class MigDevice:
    """One compute instance: the unit that CUDA, Docker and Nomad see."""

    uuid: str
    slot: int
    name: str | None = None
    profile: str | None = None
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    compute_slices: int | None = None
    memory_mib: int | None = None
    # The slots that it takes in its GPU instance. They are read only if it does not fill that.
    compute_slots: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Profile:
    """A kind of GPU instance that a card can have."""

    name: str
    id: int
    slices: int
    most: int
    starts: tuple[int, ...]
    size: int  # in placement units, like `starts`
    memory_mib: int
    # The driver would not say while MIG was off, so `memory_mib` is the least that it can be.
    memory_is_estimate: bool = False


@dataclass(frozen=True, order=True)
class Partition:
    """A GPU instance, present or planned."""

    start: int
    size: int
    profile_id: int
    compute: tuple[int, ...]  # the slices of each compute instance in it, largest first
    profile: str = field(compare=False)
    id: int | None = field(default=None, compare=False)


# MIG off is None. An empty tuple is MIG on with no instances.
Layout = tuple[Partition, ...] | None


@dataclass(frozen=True)
class Process:
    """A process that runs work on a device."""

    pid: int
    memory_mib: int | None
    device: str  # its UUID


class ProcessWork(NamedTuple):
    """A process that has lately done work on a GPU."""

    pid: int
    percent: int  # of the time, on the busiest of the compute, encoding and decoding engines


@dataclass(frozen=True)
class Vitals:
    """Signs of a fault. They change only when something has happened."""

    recovery_action: int | None = None
    uncorrectable_errors: int | None = None  # since the last reset
    remap_failed: bool | None = None
    retired_pages: int | None = None
    fabric_error: int | None = None  # an NVML code
    fabric_pending: bool | None = None  # it has a fabric, and is not registered with it yet
    compute_mode: int | None = None
    remap_pending: bool | None = None
    power_brake: bool | None = None
    unlicensed: bool | None = None  # a vGPU without a licence
    passed_through: bool = False  # to a VM, where the driver may be unable to reset it
    # The results of a few queries that reach the GPU itself.
    reset_required: bool = False  # one gave NVML error 16
    answering: tuple[str, ...] = ()  # these succeeded
    erring: tuple[str, ...] = ()  # these gave NVML error 999
    # What the fabric says of its own health, once the GPU is registered.
    fabric_unhealthy: bool | None = None
    fabric_misconfigured: bool | None = None
    fabric_degraded: bool | None = None  # in bandwidth
    cuda_start: int | None = None  # what came of trying cuInit, which is done while it is pending


@dataclass(frozen=True)
class Gpu:
    """One physical card."""

    uuid: str
    index: int
    name: str | None = None
    driver_version: str | None = None
    minor: int | None = None
    pci_bus_id: str | None = None
    pci_device_id: int | None = None
    pci_subsystem_id: int | None = None
    memory_mib: int | None = None
    reserved_mib: int | None = None  # the driver's own part of that
    bar1_mib: int | None = None
    power_limit_w: int | None = None
    cores_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    pci_bandwidth_mb_s: int | None = None
    compute_capability: float | None = None
    display: bool | None = None
    persistence: bool | None = None
    mig_capable: bool = False
    mig_enabled: bool = False
    mig_pending: bool = False  # the other mode was asked for, and waits for a reset
    mig_devices: tuple[MigDevice, ...] = ()
    partitions: tuple[Partition, ...] = ()
    partitions_known: bool = True  # only root may list them
    vitals: Vitals = Vitals()
    mode_guessed: bool = False  # the MIG mode query failed
    described: bool = True  # False if it has only ever told its UUID
    sends_xids: bool | None = None  # whether the driver agreed to report its Xids as events
    process_problem: str = ""  # why its processes cannot be listed
    links: tuple[str, ...] | None = None  # the far end of each NVLink that is up or asleep
    numa_node: int | None = None
    clique: str | None = None  # its part of a multi-node NVLink fabric; empty if it is in none
    slices: int | None = None  # how many compute slices MIG can cut it into

    @property
    def driver_branch(self) -> int | None:
        """The first part of the driver's version, such as 535."""
        major = (self.driver_version or "").partition(".")[0]
        return int(major) if major.isdecimal() else None

    @property
    def is_ampere(self) -> bool:
        """Whether it is an A100 or A30, where a new MIG mode needs a reset and outlasts reboots."""
        return self.compute_capability == 8.0

    @property
    def switches_mode_only_at_a_boot(self) -> bool:
        """Whether it is such a card in a VM, which cannot reset it."""
        return self.is_ampere and self.vitals.passed_through

    @property
    def may_have_gpm(self) -> bool:
        """Whether it is Hopper or later, which can say how busy each MIG instance is."""
        return (self.compute_capability or 9.0) >= 9.0

    @property
    def layout(self) -> Layout:
        return self.partitions if self.mig_enabled else None

    @property
    def devices(self) -> tuple[Device, ...]:
        """What can run work: the card itself, or with MIG on only its instances."""
        if not self.described:
            return ()
        if self.mig_enabled:
            return tuple(Device(self, mig) for mig in self.mig_devices)
        return (Device(self),)


@dataclass(frozen=True)
class Device:
    """A whole GPU, or one of its MIG instances."""

    gpu: Gpu
    mig: MigDevice | None = None

    @property
    def uuid(self) -> str:
        return (self.mig or self.gpu).uuid

    @property
    def name(self) -> str:
        """The driver's name for it, with any suffix of its profile, which the driver leaves out."""
        if self.mig is None:
            return self.gpu.name or UNNAMED
        if not self.mig.name:
            return f"{self.gpu.name or UNNAMED} MIG {self.mig.profile or UNNAMED}"
        model, _, named_profile = self.mig.name.partition(" MIG ")
        if named_profile and (self.mig.profile or "").startswith(named_profile):
            return f"{model} MIG {self.mig.profile}"
        return self.mig.name

    @property
    def profile(self) -> str | None:
        return self.mig.profile if self.mig else None

    @property
    def memory_mib(self) -> int | None:
        return (self.mig or self.gpu).memory_mib

    @property
    def has_siblings(self) -> bool:
        """Whether it is one of several compute instances in a GPU instance."""
        instances = [mig.gpu_instance_id for mig in self.gpu.mig_devices]
        return self.mig is not None and instances.count(self.mig.gpu_instance_id) > 1

    @property
    def selector(self) -> str:
        """The index as Docker and the container toolkit write it: `3`, or `3:0` for MIG."""
        return f"{self.gpu.index}:{self.mig.slot}" if self.mig else str(self.gpu.index)


@dataclass(frozen=True)
class Epoch:
    """One life of the kernel module. MIG instances do not outlast it."""

    boot: str = ""
    driver_load: int = 0


class EventType(IntEnum):
    """The kinds of event that the driver is asked to report, by NVML's bit for each."""

    UNCORRECTABLE_ERROR = 0x2
    XID = 0x8
    MIG_CHANGE = 0x100
    UNAVAILABLE = 0x4000
    RECOVERY_ACTION = 0x8000


@dataclass(frozen=True)
class Event:
    """A report from the driver, or a line of the kernel log."""

    gpu: str
    type: int
    data: int = 0
    gpu_instance_id: int | None = None
    epoch: Epoch | None = None  # set for the kernel log, which also speaks of closed GPUs
    log_number: int | None = None  # its place in that log
    replayed: bool = False  # it was logged while nobody read, so a reset may have followed it
    says_fatal: bool = False  # its line in that log has the word "Fatal"
    is_repeat: bool = False  # the same Xid has already come as an event, which lacks that word


@dataclass(frozen=True)
class Failure:
    """A GPU that the driver counts, and that could not be read."""

    index: int
    why: str
    code: int | None = None
    hung: bool = False
    uuid: str | None = None  # None if it would not even say that
    minor: int | None = None

    @property
    def is_silence(self) -> bool:
        """Whether the GPU is lost or hung."""
        return self.hung or self.code == GPU_IS_LOST


@dataclass(frozen=True)
class HostCard:
    """An NVIDIA GPU that the kernel has, whether or not the driver can start it."""

    address: str  # on PCI
    uuid: str | None = None
    has_driver: bool = True  # the NVIDIA kernel module has taken it
    may_open: bool = True  # this process has access to its /dev node


@dataclass(frozen=True)
class Scan:
    """The result of asking the driver for every GPU. Indexes are in the host's own numbering."""

    gpus: tuple[Gpu, ...] = ()
    failures: tuple[Failure, ...] = ()
    outage: Problem | None = None  # why the driver as a whole did not answer
    # The GPUs that were left closed on purpose, each with its index, or None if it is gone.
    closed: Mapping[str, int | None] = field(default_factory=dict)
    epoch: Epoch = Epoch()
    watched: frozenset[str] = frozenset()  # open ever since the last scan, and so not reset
    kept_open: bool = False  # whether the session that read them stays
    large_processes: tuple[Process, ...] = ()  # those on devices that are over half full
    hiding_problem: str = ""  # what it costs here that a GPU cannot be closed on its own
    host_cards: tuple[HostCard, ...] | None = None  # None unless a session was compared with them
    twins: tuple[Gpu, ...] = ()  # the cards that gave the UUID of one in `gpus`

    @property
    def is_complete(self) -> bool:
        """Whether the driver answered for every GPU that it lists."""
        return not (self.outage or self.failures)


class Readings(NamedTuple):
    """One device's momentary figures. A tuple, since hundreds are made each second.

    core/readings.py says what each means. The field names are JSON output.
    """

    memory_used_mib: int | None = None
    temperature_c: int | None = None
    power_w: int | None = None
    gpu_percent: int | None = None
    memory_percent: int | None = None
    bar1_used_mib: int | None = None
    bar1_mib: int | None = None
    encoder_percent: int | None = None
    decoder_percent: int | None = None
    ecc_l1: int | None = None
    ecc_l2: int | None = None
    ecc_memory: int | None = None
    sm_percent: int | None = None
    tensor_percent: int | None = None
    bandwidth_percent: int | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    memory_temperature_c: int | None = None
    energy_j: int | None = None
    throttled_by_power_ms: int | None = None
    throttled_by_heat_ms: int | None = None
    throttled_by_brake_ms: int | None = None
    nvlink_errors: int | None = None
    pcie_replays: int | None = None
    # Whether it computed, encoded or decoded, however little. None if that is not certain.
    working: bool | None = None
    stuck_percent: int | None = None  # the driver's utilization, where nothing bears it out

    @property
    def busy_percent(self) -> int | None:
        """The utilization of the busiest of the compute, encoding and decoding engines."""
        if self.gpu_percent is None:
            return None
        return max(self.gpu_percent, self.encoder_percent or 0, self.decoder_percent or 0)
