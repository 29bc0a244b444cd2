"""Trial placements of a job, in the cluster as it is and as it would be after a fix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cached_property

import msgspec

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain.report import FreeGroup
from nomad_gpu.cluster.job import Ask, DeviceRequest, TaskGroup
from nomad_gpu.cluster.node import Node, has_unread_cards
from nomad_gpu.cluster.scheduling.draft import Draft, Placement, Placements
from nomad_gpu.cluster.scheduling.matching import allowed_ids, free_ids, matching
from nomad_gpu.core.allocations import Allocation, Amounts


class Suppose(Flag):
    """The ways in which a trial's cluster differs from the real one."""

    NOTHING = 0
    OTHERS_END = auto()  # every other job's allocations have ended, except those of system jobs
    IN_SERVICE = auto()  # no card is cordoned or faulty
    BEST = OTHERS_END | IN_SERVICE
    DEVICES_ONLY = auto()  # nothing is made on demand, and the job needs nothing but its devices


def roll_out(draft: Draft, ask: Ask, only_on: Node | None = None) -> Placements:
    """Places an ask as a rolling update does: an old allocation ends as its successor is placed."""
    found: list[Placement] = []
    for old in ask.replaces:
        one = draft.place(replace(ask, count=1, replaces=(old,)), only_on)
        if one.refusal:
            return Placements(found, one.refusal)
        found += one.found
        draft.remove(old)
    rest = draft.place(replace(ask, count=ask.count - len(found), replaces=()), only_on)
    return Placements(found + rest.found, rest.refusal)


class JobDraft:
    """The placing of a job's asks, one after another."""

    def __init__(self, nodes: Sequence[Node], asks: Sequence[Ask], suppose: Suppose) -> None:
        if suppose:
            nodes = [_supposing(node, suppose, asks[0]) for node in nodes]
        if suppose is Suppose.DEVICES_ONLY:
            asks = [replace(ask, group=_devices_only(ask.group)) for ask in asks]
        self.before: dict[str, Draft] = {}  # by group, the draft at its turn
        self.room: dict[str, int] = {}  # by group, how many allocations have a place
        self.is_crowded = False  # a group that fits by itself does not fit beside the others
        groups = [group for node in nodes for group in node.device_groups]

        def choice(ask: Ask) -> int:
            requests = ask.group.requests
            return min(sum(len(free_ids(g, r)) for g in matching(groups, r)) for r in requests)

        first = Draft(nodes)
        draft = first.fork()
        # Those with the least choice go first, or another could take their only device.
        for ask in sorted(asks, key=choice):
            self.before[ask.group.name] = draft.fork()
            found, refusal = roll_out(draft, ask)
            self.room[ask.group.name] = len(found)
            if refusal and not roll_out(first.fork(), ask).refusal:
                self.is_crowded = True


def _supposing(node: Node, suppose: Suppose, ask: Ask) -> Node:
    if Suppose.OTHERS_END in suppose:
        staying = [a for a in node.allocations if a.is_system or a.group_key[:2] == ask.key[:2]]
        node = node.running(staying)
    if Suppose.IN_SERVICE in suppose:
        node = node.with_ids(lambda _, each: replace(each, unavailable=None))
        if report := node.report:
            cards = tuple(msgspec.structs.replace(card, obstacle="") for card in report.cards)
            node = replace(node, report=msgspec.structs.replace(report, cards=cards))
    return replace(node, report=None) if suppose is Suppose.DEVICES_ONLY else node


def _devices_only(group: TaskGroup) -> TaskGroup:
    return replace(group, amounts=Amounts(), cores=0, ports=frozenset(), volumes=frozenset())


@dataclass(frozen=True)
class Trial:
    """One task group's ask, to be placed on forks of the draft as that is at the group's turn."""

    job_draft: Callable[[Suppose], JobDraft]
    ask: Ask
    nodes: Sequence[Node]  # those that the group may use
    running: tuple[Allocation, ...]  # the group's own, in the order in which an update takes them
    is_canary: bool

    def fork(self, suppose: Suppose = Suppose.NOTHING) -> Draft:
        return self.job_draft(suppose).before[self.ask.group.name].fork()

    def place(self, suppose: Suppose = Suppose.NOTHING) -> Placements:
        return roll_out(self.fork(suppose), self.ask)

    @cached_property
    def missing(self) -> int:
        """How many of the allocations have no place, as things are."""
        return self.ask.count - len(self.place().found)

    def works(self, suppose: Suppose) -> bool:
        """Whether every allocation would have a place, with room left for the other groups."""
        return not (self.place(suppose).refusal or self.job_draft(suppose).is_crowded)

    def place_afresh(self, suppose: Suppose = Suppose.NOTHING) -> Placements:
        """Places the whole group, as if the job had been stopped first."""
        draft = self.fork(suppose)
        for each in self.running:
            draft.remove(each)
        return draft.place(replace(self.as_update().ask, replaces=()))

    @property
    def is_hopeless(self) -> bool:
        """Whether not one allocation would have a place, whatever were to end."""
        return not self.place_afresh(Suppose.BEST).found

    @property
    def lacks_reports(self) -> bool:
        """Whether more could be made for the group than the draft knows of."""
        return has_unread_cards(self.nodes) and not self.ask.job.runs_everywhere

    def as_update(self) -> "Trial":
        """The trial of a rolling update of the whole group."""
        count = 1 if self.ask.job.runs_everywhere else self.ask.group.count
        ask = replace(self.ask, count=count, replaces=self.running[:count])
        return replace(self, ask=ask, is_canary=False)

    def edited(self, old: DeviceRequest, new: DeviceRequest | None) -> "Trial":
        """The trial of a new version of the job, with a `device` block changed or left out."""
        trial, tasks = self if self.is_canary else self.as_update(), []
        for task in self.ask.group.tasks:
            requests = (new if each == old else each for each in task.requests)
            tasks.append(replace(task, requests=tuple(filter(None, requests))))
        group = replace(self.ask.group, tasks=tuple(tasks))
        return replace(trial, ask=replace(trial.ask, group=group))

    @cached_property
    def groups(self) -> list[DeviceGroup]:
        return [group for node in self.nodes for group in node.device_groups]

    def fits(self, request: DeviceRequest) -> list[FreeGroup]:
        """The groups that have enough for a block, in ids that are free or that it takes over."""
        found, replaced = [], {each.id for each in self.ask.replaces}
        for group in matching(self.groups, request):
            holders = (each.holder for each in allowed_ids(group, request) if not each.unavailable)
            free = sum(holder is None or holder.id in replaced for holder in holders)
            if free >= request.count > 0:
                in_doubt = any(each.may_be_held for each in group.ids)
                found.append(FreeGroup(group.node, group.full_name, free, len(group.ids), in_doubt))
        return found
