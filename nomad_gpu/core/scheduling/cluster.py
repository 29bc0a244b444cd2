"""The cluster's GPUs as the servers have them, and their sum."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from nomad_gpu.core.allocations import SHARE_SEPARATOR, Allocation, Amounts
from nomad_gpu.core.offers.groups import hardware_name, model_in, profile_in
from nomad_gpu.core.offers.inventory import VENDOR, Attribute
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, share_mode_in


@dataclass(frozen=True)
class Slot:
    """One device id."""

    id: str
    unavailable: str | None = None
    holder: Allocation | None = None
    pci_bus_id: str = ""

    @property
    def uuid(self) -> str:
        return self.id.partition(SHARE_SEPARATOR)[0]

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

    @cached_property
    def ids(self) -> str:
        return ",".join(slot.id for slot in self.slots)

    @property
    def model(self) -> str:
        return self.text("model") or model_in(self.name)

    @property
    def profile(self) -> str:
        return self.text("mig_profile") or profile_in(self.name)

    @property
    def kind(self) -> str:
        """The hardware, without what makes each group of shares unique."""
        if self.type == EXCLUSIVE:
            return self.name
        return hardware_name(self.model, self.profile)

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

    @property
    def id(self) -> str:
        return self.facts["node.unique.id"]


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


def capacities(hosts: Sequence[Host]) -> list[Capacity]:
    """The sum for each kind of device. An id that is held counts as used, whatever its health."""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    nodes = defaultdict(set)
    for host in hosts:
        for pool in host.pools:
            nodes[key := (pool.type, pool.kind)].add(host)
            for slot in pool.slots:
                idle = "out" if slot.unavailable or host.closed else "free"
                counts[key]["used" if slot.holder else idle] += share_mode_in(slot.id).unit_mib or 1
    units = {EXCLUSIVE: "devices", MEMORY: "MiB"}
    return [
        Capacity(
            *key, units.get(key[0], "replicas"), len(nodes[key]), n["used"], n["free"], n["out"]
        )
        for key, n in sorted(counts.items())
    ]
