"""One on-demand node, its planner and a scheduler, with no cluster and no delays."""

import msgspec

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.scheduling.matching import free_ids, matching
from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.on_demand.following import change_for, in_the_way
from nomad_gpu.core.on_demand.messages import NodeReport
from nomad_gpu.core.on_demand.recording import note_done
from nomad_gpu.core.on_demand.reporting import report_of
from nomad_gpu.core.records import AppliedLayout, Intent, Observed, OnDemand
from nomad_gpu.model import Epoch, Scan
from support.planning import ON_DEMAND, demand, gpu, host, limits_of

UNITS = {"memory_unit": "1GiB", "on_demand": True}
SMALL_CARDS = [{"match": ["*L4*"], **UNITS}]
H100, A100, L4 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "NVIDIA L4"


class Machine:
    """A node that follows its orders at once, and a scheduler that takes the first free ids."""

    def __init__(self, *kinds, name="n", **config):
        self.name, self.kinds, self.config = name, kinds, parse_config(ON_DEMAND | config)
        self.layouts, self.intent = [None] * len(kinds), Intent()
        self.held, self.withdrawn, self.memory = {}, [], PlannerMemory()

    def gpus(self):
        pairs = enumerate(zip(self.kinds, self.layouts, strict=True))
        return tuple(gpu(f"GPU-{self.name}{n}", n, kind, layout) for n, (kind, layout) in pairs)

    def look(self):
        made = {each.uuid: AppliedLayout(each.partitions, Epoch()) for each in self.gpus()}
        stored = Observed(on_demand=OnDemand(frozenset(made), made=made))
        self.observed = advance(
            stored, self.intent, News(Scan(self.gpus())), self.config, 0
        ).observed
        inventory = build_inventory(self.observed, self.config, self.intent)
        limits = limits_of(self.gpus())
        report = report_of(self.observed, self.intent, inventory, self.config, limits, "life")
        groups = [
            DeviceGroup("", g.type, g.name, g.attributes, tuple(DeviceId(o.id) for o in g.offers))
            for g in inventory.groups
        ]
        sent = msgspec.json.decode(msgspec.json.encode(report), type=NodeReport)
        return host(self.name, (), groups, report=sent).running(list(self.held.values()))

    def follow(self, planned):
        report, self.withdrawn = self.look().report, []
        orders = planned.orders[self.name].cards if self.name in planned.orders else {}
        for card in (card for card in report.cards if card.uuid in orders):
            before, model = self.gpus()[card.index], report.models[card.model]
            order = orders[card.uuid]
            change = change_for(before, card, model, order)
            assert change or not (order.make or order.remove), "the node refuses its order"
            if change:
                assert not in_the_way(change, self.observed, list(self.held.values()))
                self.withdrawn += change.to_withdraw
                layout = {part.start: part.profile for part in change.target or ()}
                self.layouts[card.index] = None if change.target is None else layout
                note_done(self.intent, change, before, self.gpus()[card.index], "", self.config)

    def place(self, job, request):
        for group in matching(self.look().device_groups, request):
            if len(free := free_ids(group, request)) >= request.count:
                grants = tuple(Grant(group.type, group.name, i.id) for i in free[: request.count])
                self.held[job] = Allocation(job, "default", job, "main", job, "batch", grants)
                return group.name
        return None

    def run(self, job, request):
        """The name of the group that a job gets, if it gets one."""
        self.withdrawn = []
        if found := self.place(job, request):
            return found
        self.follow(plan([self.look()], [demand(job, request)], PlannerMemory(), 0))
        return self.place(job, request)

    def rest(self, *times):
        for now in times:
            planned = plan([self.look()], [], self.memory, now)
            self.memory = planned.memory
            self.follow(planned)

    def types(self):
        return sorted(g.type for g in self.look().device_groups for _ in g.ids)
