"""Says why a sized or labelled `device` block can never be served, whatever work ends.

The planner, `queue` and `explain` all give this one answer. Where it cannot be sure, it gives none.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain import repairs
from nomad_gpu.cluster.explain.finding import Finding, quoted, some, use
from nomad_gpu.cluster.explain.labels import label_for, lacks_label
from nomad_gpu.cluster.explain.names import hardware_in, pins
from nomad_gpu.cluster.explain.partitioning import known_profiles, named_mib
from nomad_gpu.cluster.explain.sized_advice import ISOLATION, unsized
from nomad_gpu.cluster.explain.sized_spelling import is_meant_as_sized, misspelling
from nomad_gpu.cluster.job import Ask, Constraint, DeviceRequest, Task, device_name
from nomad_gpu.cluster.node import Card, Node, has_unread_cards
from nomad_gpu.cluster.scheduling.constraints import EQUALS, GROUP_NAME, IDS
from nomad_gpu.cluster.scheduling.kinds import fit_of, groups_by_kind, suits_card
from nomad_gpu.cluster.scheduling.matching import Exclusions
from nomad_gpu.cluster.scheduling.mps_limits import as_it_is_made, barred_from_mps
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.on_demand.messages import CardModel
from nomad_gpu.core.sized_types import SizedType
from nomad_gpu.errors import Problem
from nomad_gpu.text import cut_short, plural, printable

_LONGEST = 500  # characters of a cause or a fix, which can quote a user's constraints
_MIG_BLOCK = "`mig_on_demand {}`"
_SHARE_BLOCK = 'a share block with memory_unit = "1GiB" and on_demand = true'
_FOR_ISOLATION = {
    "mig": f"add {_MIG_BLOCK} to the plugin's config on a node whose cards have MIG",
    "mps": "set mps = true in an on-demand share block with a memory_unit",
    "none": f"add {_SHARE_BLOCK} to a node's plugin config",
}


def why_never_served(ask: Ask, nodes: Sequence[Node]) -> Problem | None:
    """The cause and the fix for the first of an ask's blocks that can never be served, if any."""
    for task in ask.group.tasks:
        for request in task.requests:
            if finding := never_served(request, task, ask, nodes):
                cause, fix = (
                    text[:1].lower() + text[1:] for text in (finding.problem, finding.fix)
                )
                return Problem(cause.removesuffix("."), fix.removesuffix("."))
    return None


def never_served(
    request: DeviceRequest, task: Task, ask: Ask, nodes: Sequence[Node]
) -> Finding | None:
    """The finding on one block of one of the ask's tasks, if it can never be served."""
    if any(node.report and node.report.queue_only for node in nodes):
        excluded = Exclusions(ask.job, ask.group)
        if unlabelled := lacks_label(request, ask.job, [n for n in nodes if not excluded[n]]):
            return unlabelled
    if not is_meant_as_sized(request):
        return None
    supply = _Supply(ask, task, nodes)
    finding = misspelling(request, supply.groups)
    if finding is None:
        finding = supply.lacks(request)
    elif (meant := finding.request) and meant.sized and (lack := supply.lacks(meant)):
        fix = lack.fix if lack.request else f"{finding.fix}. {lack.fix}"
        finding = replace(lack, problem=f"{finding.problem} {lack.problem}", fix=fix)
    if finding is None:
        return None
    problem, fix = (cut_short(printable(t), _LONGEST) for t in (finding.problem, finding.fix))
    return replace(finding, problem=problem, fix=fix)


def groups_to_make(request: DeviceRequest, nodes: Sequence[Node]) -> list[DeviceGroup]:
    """The groups that the nodes' on-demand cards could have under the request's type."""
    sized = str(request.sized or "")
    alike = {(c.node, c.model, c.report.whole, c.report.sliced): c for c in _cards_of(nodes)}
    return [
        replace(group, node=card.node.name)
        for card in alike.values()
        for at, kind in enumerate(card.model.kinds)
        if kind.can_be_made or not any(each.can_be_made for each in card.model.kinds)
        for group in groups_by_kind(card.model, card.report.place_of(kind), sized)[at]
        if group.type == request.parts[1]
    ]


def can_give(request: DeviceRequest, model: CardModel) -> bool:
    """Whether a suiting device may be made on such a card, or is part of its fixed layout."""
    fit, is_fixed = fit_of(request, model), not any(kind.can_be_made for kind in model.kinds)
    return fit is not None and (fit.make is not None or is_fixed)


def _cards_of(nodes: Sequence[Node]) -> list[Card]:
    """The cards that can offer sized and labelled devices."""
    cards = (card for node in nodes if node.report for card in node.described_cards)
    return [card for card in cards if card.model.takes_names and card.model.kinds]


def _resized(request: DeviceRequest, text: str) -> DeviceRequest:
    kind = SizedType(text, request.sized.label if request.sized else "")
    return replace(request, name=device_name(kind, request.parts[2]))


class _Supply:
    """What the nodes that an ask may use could make for one of its tasks."""

    def __init__(self, ask: Ask, task: Task, nodes: Sequence[Node]) -> None:
        self._ask, self._task, self._all = ask, task, nodes
        self._excluded = Exclusions(ask.job, ask.group)
        self._nodes = [node for node in nodes if not self._excluded[node]]
        self._cards = _cards_of(self._nodes)

    @cached_property
    def groups(self) -> list[DeviceGroup]:
        return [group for node in self._nodes for group in node.device_groups]

    def lacks(self, request: DeviceRequest) -> Finding | None:
        """The finding on a block that is well spelt."""
        if self._ask.job.runs_everywhere:
            problem = "Nothing is made on demand for a system job, so it gets no sized device."
            return self._or_unsized(request, problem, "run it as a service or a batch job")
        if has_unread_cards(self._nodes) or self._most(request) >= request.count > 0:
            return None
        needs_label = self._cards and all(card.model.queue_only for card in self._cards)
        if needs_label and request.sized and not request.sized.label:  # and so does any edit
            kind = SizedType(request.sized.size, label_for(self._ask.job))
            return self.lacks(replace(request, name=device_name(kind, request.parts[2])))
        one = replace(request, count=1)
        if not self._cards:
            finding = self._no_cards(request)
        elif self._most(one):
            finding = self._too_many(request)
        elif self._only_under_mps(one):
            finding = self._barred_from_mps()
        elif self._most(_resized(one, "1MiB")) or not (one.constraints or one.parts[2]):
            finding = self._too_large(request)
        else:
            finding = self._unmet(request)
        return replace(finding, problem=" ".join([finding.problem, *self._left_out(request)]))

    def _suiting(self, request: DeviceRequest, cards: Sequence[Card]) -> list[Card]:
        made = as_it_is_made(request, self._task)
        return [c for c in cards if can_give(made, c.model) and suits_card(made, c.report, c.model)]

    def _most(self, request: DeviceRequest) -> int:
        """The most cards that could each give the request a device, all in one group."""
        groups: Counter[object] = Counter()
        for card in self._suiting(request, self._cards):
            fit = fit_of(as_it_is_made(request, self._task), card.model)
            kind = card.model.kinds[(fit.make if fit else None) or 0]
            in_set = "" if kind.share_mode.unit_mib else card.report.place_of(kind).set_name
            groups[card.node, card.model.name, in_set] += 1
        return max(groups.values(), default=0)

    def _or_unsized(self, request: DeviceRequest, problem: str, other_fix: str) -> Finding:
        """A finding whose fix is a block of the usual types, if one would do, or the other."""
        if today := unsized(request, self.groups):
            return replace(today, problem=problem, fix=f"{today.fix}. Or {other_fix}.")
        return Finding(problem, f"{other_fix[:1].upper()}{other_fix[1:]}.")

    def _edited(
        self, problem: str, request: DeviceRequest, better: DeviceRequest, changes: str = ""
    ) -> Finding:
        """The finding whose fix is a block that would do, with a lower count if it needs one."""
        if not self._most(better) >= better.count > 0:
            fewer = self._too_many(better)
            problem, changes = f"{problem} {fewer.problem}", f"{changes} {fewer.changes}".strip()
            better = fewer.request or replace(better, count=1)
        return Finding(problem, use(better, request), changes=changes, request=better)

    def _left_out(self, request: DeviceRequest) -> list[str]:
        """A sentence on the first on-demand node or card that might serve, but takes no part."""
        for node in self._all:
            is_on_demand = node.report or node.has_on_demand
            if is_on_demand and (why := self._excluded[node]):
                if not node.report or self._suiting(request, _cards_of([node])):
                    return [f"Node {node.name} has on-demand cards, but {why}."]
            elif is_on_demand:
                for card in (card for card in node.described_cards if card.is_on_demand):
                    if not card.model.takes_names and self._cards:
                        return [f"Node {node.name} runs a release that makes no such devices."]
                    if card.report.limit:
                        return [f"{card} {card.report.limit}."]
        return []

    def _no_cards(self, request: DeviceRequest) -> Finding:
        reports = [(node, node.report) for node in self._nodes if node.report]
        if old := some(n.name for n, r in reports if not all(m.takes_names for m in r.models)):
            problem = f"The release of nomad-gpu on {old} makes no sized or labelled devices."
            return self._or_unsized(request, problem, "upgrade nomad-gpu there")
        problem = (
            f"Only an on-demand card can be offered as {quoted(request.parts[1])}, and the nodes "
            "that the job may use have none."
        )
        if not (sizes := self._card_sizes()):
            return Finding(problem, "See the job's datacenters, node pool, driver and constraints.")
        wanted = request.sized.mib if request.sized else 0
        enough = [each for each, mib in sizes.items() if mib >= wanted or not mib]
        if not enough:
            (node, model), mib = max(sizes.items(), key=lambda each: each[1])
            problem += f" It is also larger than any card: the {model} of {node} has {mib} MiB."
            return Finding(problem, "Ask for less, or for several GPUs with count.")
        node, model = max(enough, key=lambda each: bool(known_profiles(each[1])))
        block = _MIG_BLOCK if known_profiles(model) else _SHARE_BLOCK
        fix = f"add {block} to the plugin's config on {node}, for its {model}"
        if any(
            group.profile and (group.node, group.model) == (node, model) for group in self.groups
        ):
            fix += ", and turn MIG off on the cards that are to follow the queue"
        return self._or_unsized(request, problem, fix)

    def _card_sizes(self) -> dict[tuple[str, str], int]:
        """The memory of each model of card, by its node's name and its own. 0 is not known."""
        sizes = {}
        for node in self._nodes:
            for card in (card for card in node.cards if card.devices):
                first = card.devices[0]
                mib = 0 if first.group.profile else first.memory_mib(card.gpu) or 0
                if first.group.profile and (profiles := list(known_profiles(first.group.model))):
                    mib = named_mib(profiles[-1])
                sizes[node.name, first.group.model] = mib
        return sizes

    def _too_many(self, request: DeviceRequest) -> Finding:
        if request.count < 1:
            return Finding("Nomad cannot place count = 0.", "Give a count, or remove the block.")
        most = self._most(request) or 1
        problem = f"With a size or a label, count = {request.count} is that many GPUs of one model"
        if self._most(request):
            problem += f" in one group, and no node has more than {most} on demand that would do."
        else:
            problem += ", and under MPS a task can use only one."
        if today := unsized(request, self.groups):
            return replace(today, problem=problem)
        changes = f"The task then gets {plural(most, 'device')}, not {request.count}."
        fewer = replace(request, count=most)
        return Finding(problem, use(fewer, request), changes=changes, request=fewer)

    def _only_under_mps(self, request: DeviceRequest) -> bool:
        return bool(barred_from_mps(self._task)) and any(
            can_give(request, card.model) and suits_card(request, card.report, card.model)
            for card in self._cards
        )

    def _barred_from_mps(self) -> Finding:
        what = barred_from_mps(self._task)
        problem = f"Only a share under MPS would suit it, and such a task cannot have {what}."
        return Finding(problem, "Remove that, or the constraint that insists on MPS.")

    def _too_large(self, request: DeviceRequest) -> Finding:
        """The finding on a block that would be served if it asked for less."""
        wanted = request.sized.mib if request.sized else 0
        kinds = (kind for model in {card.model for card in self._cards} for kind in model.kinds)
        sizes = {kind.total_mib for kind in kinds}
        for mib in sorted((n for n in sizes if n and (n < wanted or not wanted)), reverse=True):
            less = _resized(request, f"{mib}MiB")
            if cards := self._suiting(replace(less, count=1), self._cards):
                which = " that meets its constraints" if request.constraints else ""
                problem = f"It asks for {wanted} MiB" if wanted else "It asks for a whole GPU"
                problem += (
                    f", and on the nodes that it may use, the largest on-demand device{which} has "
                    f"{mib} MiB, on the {cards[0].model.name} of {cards[0].node.name}."
                )
                if today := unsized(request, self.groups):
                    return replace(today, problem=problem)
                changes = "The task then gets less memory than it asks for."
                return self._edited(problem, request, less, changes)
        problem = f"No on-demand card can be offered as {quoted(request.parts[1])}."
        return self._or_unsized(request, problem, "run `nomad-gpu doctor` on an on-demand node")

    def _unmet(self, request: DeviceRequest) -> Finding:
        """The finding on a block whose constraints, or group name, no device of any size meets."""
        small = DeviceRequest(f"{VENDOR}/{SizedType('1MiB', 'any')}")
        groups = groups_to_make(small, self._nodes)
        if (name := request.parts[2]) and not self._most(
            replace(small, name=f"{small.name}/{name}")
        ):
            bare = replace(request, name=f"{VENDOR}/{request.parts[1]}")
            return self._by_model(request, bare, name, groups)
        for rule in request.constraints:
            if self._most(replace(small, constraints=(rule,))):
                continue
            rest = replace(request, constraints=tuple(r for r in request.constraints if r != rule))
            if rule.left == GROUP_NAME and rule.operator in EQUALS:
                return self._by_model(request, rest, rule.right, groups)
            return self._repaired(request, rest, rule, groups)
        problem = "No device that an on-demand card can make meets all its constraints together."
        return self._or_unsized(request, problem, "remove one of them")

    def _by_model(
        self, request: DeviceRequest, rest: DeviceRequest, name: str, groups: Sequence[DeviceGroup]
    ) -> Finding:
        problem = f"No group of such devices is named {quoted(name)}."
        if hardware := hardware_in(name[:_LONGEST], groups):
            better = replace(rest, constraints=(*rest.constraints, *pins(*hardware, ())))
            if self._most(replace(better, count=1)):
                problem += ' Their names end in a number, as in "NVIDIA L4 share 1".'
                return self._edited(problem, request, better)
        models = some(sorted(group.model for group in groups))
        return self._or_unsized(request, problem, f"ask for a model that is on demand: {models}")

    def _repaired(
        self,
        request: DeviceRequest,
        rest: DeviceRequest,
        rule: Constraint,
        groups: Sequence[DeviceGroup],
    ) -> Finding:
        problem = f"No device that an on-demand card can make meets {cut_short(str(rule), 120)}."
        if rule.left == ISOLATION and rule.operator in EQUALS and rule.right in _FOR_ISOLATION:
            others = some(sorted(group.text("isolation") for group in groups))
            fix = f"{_FOR_ISOLATION[rule.right]}, or allow one of: {others}"
            return self._or_unsized(request, problem, fix)
        if IDS in (rule.left, rule.right):
            problem += " The id of such a device is made with it, and is not its card's UUID."
            return self._or_unsized(request, problem, "choose by node and by model instead")
        found, repaired = repairs.repair(rule, groups)
        better = replace(rest, constraints=(*rest.constraints, repaired)) if repaired else None
        if better and not found.changes and self._most(replace(better, count=1)):
            return self._edited(f"{problem} {found.problem}", request, better)
        if today := unsized(request, self.groups):
            return replace(today, problem=problem)
        fix = found.fix if found.fix and not repaired else "Remove or change that constraint."
        return Finding(f"{problem} {found.problem}".strip(), fix)
