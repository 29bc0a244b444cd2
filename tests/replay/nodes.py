"""The nodes of a replay: what is on their cards, and how the planner sees that."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, lru_cache

import msgspec
from support.planning import gpu, host, report

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.scheduling.kinds import would_be_groups
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.offers.groups import named_group_name
from nomad_gpu.core.on_demand.messages import CardDevice, CardOrder, CardReport, NodeReport
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.model import Device, Gpu

NO_ORDER = CardOrder()


@cache
def one_card(kind):
    """A card of a simulated model, and the report of a node that has just that."""
    card = gpu("GPU-0", kind=kind, layout={})
    return card, report([card])


(MODEL,) = one_card("h100")[1].models


def sized_type_of(piece):
    """The sized type of a device, if it has one."""
    return piece.naming.names[0].type if piece.naming.names else ""


@lru_cache(maxsize=4096)
def grant_of(model, piece):
    """A device's type, group and id, as Nomad has them."""
    kind = model.kinds[piece.kind]
    if not piece.naming.names:
        return Grant(kind.type, kind.name, piece.uuid)
    device, (name,) = Device(Gpu(piece.uuid, 0, kind.name)), piece.naming.names
    group = named_group_name(device, ShareMode(), name, "")
    return Grant(name.type, group, ShareMode().named_id(device, name))


@lru_cache(maxsize=4096)
def _attributes(model, kind, sized_type):
    return would_be_groups(model.kinds[kind], sized=sized_type)[0].attributes


@dataclass
class Card:
    uuid: str
    index: int
    devices: tuple
    order: CardOrder = NO_ORDER
    is_changing: bool = False


@dataclass(eq=False)
class Node:
    name: str
    gpu: Gpu  # any one of its cards
    template: NodeReport  # its model of card, and its settings
    cards: list
    offered: list  # the pieces that the servers place work on
    withdrawn: dict = field(default_factory=dict)  # by device: from when that is final, or None
    holders: dict = field(default_factory=dict)  # the runs, by device
    evictions: tuple = ()
    is_update_due: bool = False
    site: object = None  # as the planner sees it, until anything changes

    @classmethod
    def idle(cls, name, kind, count, **settings):
        uuids = [f"GPU-{name}-{index}" for index in range(count)]
        cards = [Card(uuid, index, (CardDevice(0, 0, uuid),)) for index, uuid in enumerate(uuids)]
        one, template = one_card(kind)
        template = msgspec.structs.replace(template, **settings)
        return cls(name, one, template, cards, [card.devices[0] for card in cards])

    @property
    def model(self):
        return self.template.models[0]

    @property
    def runs(self):
        return list(dict.fromkeys(self.holders.values()))

    def report_of(self, card):
        withdrawn = tuple(piece.uuid for piece in card.devices if piece.uuid in self.withdrawn)
        return CardReport(card.uuid, card.index, 0, card.devices, withdrawn)

    def as_seen(self):
        if self.site is None:
            own = msgspec.structs.replace(
                self.template, cards=tuple(map(self.report_of, self.cards))
            )
            allocations = [run.allocation for run in self.runs]
            self.site = host(self.name, allocations, self._groups(), report=own)
        return self.site

    def _groups(self):
        ids, attributes = defaultdict(list), {}
        for piece in self.offered:
            grant, run = grant_of(self.model, piece), self.holders.get(piece.uuid)
            key = grant.type, grant.group
            ids[key].append(DeviceId(grant.id, holder=run and run.allocation))
            attributes[key] = _attributes(self.model, piece.kind, sized_type_of(piece))
        return [DeviceGroup(self.name, *key, attributes[key], tuple(ids[key])) for key in ids]
