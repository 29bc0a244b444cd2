"""The cluster's GPUs as the servers have them, and their sum."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from nomad_gpu.cluster.job import Constraint
from nomad_gpu.core.allocations import Allocation, Amounts, uuid_in
from nomad_gpu.core.offers.groups import hardware_name, model_in, profile_in, set_in, without_set
from nomad_gpu.core.offers.inventory import VENDOR, Attribute
from nomad_gpu.core.offers.summary import summary_in
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, MIG_TYPE, UNSHARED_TYPES, share_mode_in
from nomad_gpu.core.topology.sets import NUMA


@dataclass(frozen=True, slots=True)
class Slot:
    """One device id."""

    id: str
    unavailable: str | None = None
    holder: Allocation | None = None
    pci_bus_id: str = ""

    @property
    def uuid(self) -> str:
        return uuid_in(self.id)

    @property
    def is_free(self) -> bool:
        return not (self.unavailable or self.holder)


@dataclass(frozen=True, eq=False)
class Pool:
    """A device group on one node. Nomad fills a request from one of these."""

    node: str
    type: str
    name: str
    attributes: Mapping[str, Attribute]
    slots: tuple[Slot, ...]

    @property
    def full_name(self) -> str:
        return f"{VENDOR}/{self.type}/{self.name}"

    @property
    def is_shared(self) -> bool:
        return self.type not in UNSHARED_TYPES

    @cached_property
    def ids(self) -> str:
        return ",".join(slot.id for slot in self.slots)

    @cached_property
    def unit_mib(self) -> int:
        """What one id stands for, in a group of memory units. Otherwise 0."""
        return share_mode_in(self.slots[0].id).unit_mib if self.slots else 0

    @property
    def worth_mib(self) -> int:
        """The memory that one of the group's ids stands for, or 0 if the driver does not say."""
        memory = self.attributes.get("memory")
        return memory.value if memory and isinstance(memory.value, int) else 0

    @property
    def model(self) -> str:
        return self.text("model") or model_in(self.name)

    @property
    def profile(self) -> str:
        return self.text("mig_profile") or profile_in(self.name)

    @property
    def kind(self) -> str:
        """The hardware, without what makes each set, or each group of shares, unique."""
        if not self.is_shared:
            return without_set(self.name)
        return hardware_name(self.model, self.profile)

    @property
    def set_name(self) -> str:
        """What `group_by` has added to its name, such as `island 2`."""
        return set_in(self.name)

    @property
    def group_by(self) -> str:
        """For a group that has a set's name, the setting that made it, as a config has it."""
        return 'group_by = "numa"' if self.set_name.startswith(NUMA) else 'group_by = "nvlink"'

    def text(self, attribute: str) -> str:
        return str(self.attributes[attribute].value) if attribute in self.attributes else ""


@dataclass(frozen=True, eq=False)
class Host:
    """A Nomad node that has GPUs."""

    name: str
    pools: tuple[Pool, ...]
    closed: str = ""  # why it takes no work at all
    drivers: frozenset[str] = frozenset()
    facts: Mapping[str, str] = field(default_factory=dict)  # node.class, attr.x, meta.x and so on
    amounts: Amounts = field(default_factory=Amounts)  # all that it has for allocations
    volumes: frozenset[str] = frozenset()  # the names of its host volumes
    tenants: tuple[Allocation, ...] = ()  # its live allocations, with devices or without
    # Whether it meets each rule about its attributes or meta, where `facts` lacks those.
    verdicts: Mapping[Constraint, bool] = field(default_factory=dict)
    status: str = "ready"
    core_mhz: int = 0  # what a task takes of the CPU for each core that it reserves
    summary: str = ""  # what its plugin says of it, as core/offers/summary.py writes it
    is_unreadable: bool = False  # only its names are known, and `closed` says why

    @property
    def id(self) -> str:
        return self.facts["node.unique.id"]

    @property
    def has_on_demand(self) -> bool:
        """Whether its plugin says that it has GPUs which follow the queue."""
        summary = summary_in(self.summary)
        return summary is not None and summary.on_demand


def unreadable_nodes(hosts: Sequence[Host]) -> list[str]:
    """A warning for each of those nodes that cannot be read."""
    return [f"node {h.name} was not judged, as it {h.closed}" for h in hosts if h.is_unreadable]


def with_tenants(hosts: Sequence[Host], allocations: Iterable[Allocation]) -> list[Host]:
    """The hosts with those live allocations on them, each holding its ids."""
    tenants = defaultdict(list)
    for allocation in allocations:
        tenants[allocation.node].append(allocation)
    return [_with_tenants(host, tenants[host.id]) for host in hosts]


def _with_tenants(host: Host, tenants: Sequence[Allocation]) -> Host:
    holders = {(g.type, g.group, g.id): each for each in tenants for g in each.grants}
    pools = []
    for pool in host.pools:
        slots = tuple(
            Slot(s.id, s.unavailable, holders.get((pool.type, pool.name, s.id)), s.pci_bus_id)
            for s in pool.slots
        )
        pools.append(replace(pool, slots=slots))
    return replace(host, pools=tuple(pools), tenants=tuple(tenants))


@dataclass(frozen=True)
class Capacity:
    """The cluster's sum for one kind of device. Its field names are JSON output."""

    type: str
    name: str
    unit: str
    nodes: int
    used: int
    free: int
    out_of_service: int
    out_of_service_in_use: int  # the part of that which jobs still hold


def capacities(hosts: Sequence[Host]) -> list[Capacity]:
    """The sum for each kind of device. Each id is used, free or out of service, and only one."""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    nodes = defaultdict(set)
    for host in hosts:
        for pool in host.pools:
            nodes[key := (pool.type, pool.kind)].add(host)
            for slot in pool.slots:
                counts[key][_use_of(slot, host)] += pool.unit_mib or 1
    units = {EXCLUSIVE: "devices", MIG_TYPE: "devices", MEMORY: "MiB"}
    return [
        Capacity(
            *key,
            unit=units.get(key[0], "replicas"),
            nodes=len(nodes[key]),
            used=n["used"],
            free=n["free"],
            out_of_service=n["out"] + n["out, in use"],
            out_of_service_in_use=n["out, in use"],
        )
        for key, n in sorted(counts.items())
    ]


def _use_of(slot: Slot, host: Host) -> str:
    if slot.holder:
        return "out, in use" if slot.unavailable else "used"
    return "out" if slot.unavailable or host.closed else "free"
