"""The state of a simulated machine, and the rules that its GPUs enforce."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path

from nomad_gpu.core.mig.profiles import device_profile, without_suffix
from nomad_gpu.sim.catalog import MODELS, CatalogProfile, ComputeProfile, Model
from nomad_gpu.sim.nvml.codes import CallRefused, Code, require

ECC_EVENT, XID_EVENT, MIG_EVENT, UNAVAILABLE_EVENT = 0x2, 0x8, 0x100, 0x4000


@dataclass
class Compute:
    """A compute instance."""

    profile: ComputeProfile
    start: int

    @property
    def slots(self) -> set[int]:
        return set(range(self.start, self.start + self.profile.size))


@dataclass
class SimulatedInstance:
    """A GPU instance."""

    id: int
    profile: str
    start: int
    compute: dict[int, Compute] = field(default_factory=dict)  # by id


@dataclass
class SimulatedProcess:
    """A real process that counts as running on a simulated GPU."""

    pid: int
    memory_mib: int
    gpu_instance: int | None = None
    compute_instance: int = 0
    mps_client: bool = False
    gpu_percent: float = 90  # of the time, in which it runs kernels
    encoder_percent: int = 0
    decoder_percent: int = 0


@dataclass
class SimulatedCard:
    """One simulated GPU: its MIG layout, its processes, and whatever is wrong with it."""

    kind: str
    uuid: str
    minor: int
    mig: bool = False
    mig_pending: bool = False
    instances: list[SimulatedInstance] = field(default_factory=list)
    processes: list[SimulatedProcess] = field(default_factory=list)
    errors: dict[str, int] = field(default_factory=dict)  # by C symbol; "*" is every call
    # The code of every call that reaches the kernel. The library answers the rest from memory.
    kernel_error: int = 0
    hung: bool = False
    hanging_calls: list[str] = field(default_factory=list)  # by C symbol, while the rest answer
    off_the_bus: bool = False  # the kernel still lists it, but it cannot be opened
    fails_to_start: bool = False  # likewise, though it answers on PCI
    kernel_driver: str = "nvidia"  # or another, such as vfio-pci, or nothing if its probe failed
    told_uuid: str = ""  # what it reports in place of its own
    persistence: bool = True
    wake_seconds: float = 0.0  # without persistence mode, for the first process that opens it
    wakes: int = 0
    resets: int = 0
    reset_cures: bool = True  # whether a reset ends its kernel error and recovery action
    compute_mode: int = 0
    recovery_action: int = 0
    corrected_errors: int = 0
    uncorrectable_errors: int = 0
    remap_failed: bool = False
    remap_pending: bool = False
    retired_pages: int = 0
    fabric_state: int = 3  # 0 no fabric, 1 not started, 2 in progress, 3 completed
    fabric_error: int = 0
    fabric_health: int = 0  # NVML's mask
    fabric_summary: int = 0  # 1 healthy, 2 unhealthy, 3 of limited capacity
    power_brake: bool = False
    stuck_percent: int = 0  # the least utilization that it and its instances report
    energy_j: int = 7_200_000
    throttled_seconds: dict[str, float] = field(default_factory=dict)  # power, heat or brake
    errors_per_link: int = 0
    pcie_replays: int = 0
    vgpu_licensed: bool | None = None  # None unless it is a vGPU
    passthrough: bool = False  # in a VM, where the driver cannot reset it
    name: str = ""  # overrides the model's
    bus: int = 7  # on PCI. The driver numbers GPUs in this order
    links: list[str] = field(default_factory=list)  # the far end of each NVLink: a UUID, or SWITCH
    link_state: int = 1  # 0 down, 1 up, 2 asleep
    dead_links: int = 0  # how many of them, from the first, are down whatever that says
    numa_node: int = -1
    cluster_uuid: str = ""  # of a multi-node fabric, with the next
    clique: int = 0

    @property
    def model(self) -> Model:
        return MODELS[self.kind]

    @property
    def address(self) -> str:
        """Its PCI address, as the kernel writes it in an Xid."""
        return f"0000:{self.bus:02x}:00"

    def instance(self, instance_id: int) -> SimulatedInstance:
        found = [instance for instance in self.instances if instance.id == instance_id]
        require(found, Code.NOT_FOUND)
        return found[0]

    def name_of_hold(self, instance_id: int) -> str:
        """What a query opens while it holds a GPU instance."""
        return f"{self.uuid}-gi{instance_id}"

    def running(self) -> list[SimulatedProcess]:
        return [process for process in self.processes if Path(f"/proc/{process.pid}/exe").exists()]

    def slots(self) -> list[tuple[int, int]]:
        """GPU and compute instance ids, in the order of the MIG indexes of a new session."""
        return sorted((gi.id, ci) for gi in self.instances for ci in gi.compute)

    def device_profile(self, gpu_instance: int, compute_instance: int) -> str:
        """The profile in a MIG device's name, which never has a suffix such as +me."""
        instance = self.instance(gpu_instance)
        slices = instance.compute[compute_instance].profile.slices
        return device_profile(without_suffix(instance.profile), slices)

    def mig_uuid(self, gpu_instance: int, compute_instance: int) -> str:
        """A MIG device's UUID.

        As with the driver, it does not depend on the profile, so it can return as another profile.
        """
        seed = f"{self.uuid}/{gpu_instance}/{compute_instance}"
        return f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, seed)}"

    def add_instance(self, profile: CatalogProfile, start: int) -> SimulatedInstance:
        require(self.mig, Code.NOT_SUPPORTED)
        require(start in profile.starts, Code.INVALID_ARGUMENT)
        placed = [(other.start, self.model.profile(other.profile)) for other in self.instances]
        free = all(start + profile.size <= at or at + other.size <= start for at, other in placed)
        same = [other for _, other in placed if other == profile]
        require(free and len(same) < profile.most, Code.INSUFFICIENT_RESOURCES)
        names = [profile.name, *(other.name for _, other in placed)]
        with_media = [name for name in names if not name.endswith("-me")]
        takes_all = any(name.endswith("+me.all") for name in names)
        require(not takes_all or len(with_media) == 1, Code.INSUFFICIENT_RESOURCES)
        require(sum("+me" in name for name in names) <= 1, Code.INSUFFICIENT_RESOURCES)
        instance_id = self.model.units // profile.size - 1 + start // profile.size
        self.instances.append(SimulatedInstance(instance_id, profile.name, start))
        return self.instances[-1]

    def add_compute(
        self, instance: SimulatedInstance, profile_id: int, start: int | None = None
    ) -> int:
        """Makes a compute instance there, or else in the lowest free place. Returns its id."""
        profile = self.model.compute_profiles(instance.profile).get(profile_id)
        if profile is None:
            raise CallRefused(Code.NOT_SUPPORTED)
        taken = {slot for other in instance.compute.values() for slot in other.slots}
        choices = [Compute(profile, at) for at in profile.starts if start in (None, at)]
        free = [each for each in choices if taken.isdisjoint(each.slots)]
        require(free, Code.INSUFFICIENT_RESOURCES)
        compute_id = min(set(range(8)) - set(instance.compute))
        instance.compute[compute_id] = free[0]
        return compute_id


@dataclass
class SimulatedEvent:
    """An NVML event, numbered so that each listener can tell which ones it has seen."""

    number: int
    gpu: str  # its UUID
    type: int
    data: int = 0
    gpu_instance: int | None = None


@dataclass
class Machine:
    """A simulated machine: its GPUs, and how its driver behaves. It is stored as machine.json."""

    cards: list[SimulatedCard]
    driver_version: str = "580.95.05"
    start_error: int = 0  # what nvmlInit answers
    missing_symbols: list[str] = field(default_factory=list)  # as with an older driver
    retired_symbols: list[str] = field(default_factory=list)  # they answer "deprecated"
    mig_events: bool = True  # whether the driver reports MIG changes as events
    proc_tree: bool = True  # whether it lists MIG instances under /proc
    makes_caps_nodes: bool = True  # whether its library makes their nodes as it lists them
    proc_gpus: bool = True  # whether it lists its GPUs there
    uvm_major: int = 61  # of the nvidia-uvm module, which can get another at each load
    mps_refuses_limits: bool = False
    starts: int = 0  # of the library, in any process
    events: list[SimulatedEvent] = field(default_factory=list)
    writes: int = 0  # MIG changes asked for so far
    failing_writes: list[int] = field(default_factory=list)  # by that count
    hanging_write: int | None = None
    hanging_start: bool = False
    cpus: dict[int, str] = field(default_factory=dict)  # by NUMA node
    hides_processes: bool = False  # as from a reader in another pid namespace
    hides_far_ends: bool = False  # as a VM can, which gives a link no PCI address
    cuda_needs_fabric: bool = True  # in some virtual machines, it starts without
    hanging_cuda: bool = False
    latency: float = 0.0  # seconds, of each call about a GPU, during which it holds its instance

    @property
    def branch(self) -> int:
        """The driver's branch, such as 535."""
        return int(self.driver_version.partition(".")[0])

    def card(self, uuid: str) -> SimulatedCard:
        found = [card for card in self.cards if card.uuid == uuid]
        require(found, Code.GPU_IS_LOST)
        return found[0]

    def emit(self, index: int, kind: int, data: int = 0, gpu_instance: int | None = None) -> None:
        number = self.events[-1].number + 1 if self.events else 1
        event = SimulatedEvent(number, self.cards[index].uuid, kind, data, gpu_instance)
        self.events = [*self.events[-63:], event]
