"""The sentences in which the planner says what it does for a waiting job, or why it cannot."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, product

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain.finding import some
from nomad_gpu.cluster.explain.labels import label_fix
from nomad_gpu.cluster.explain.never_served import can_give, why_never_served
from nomad_gpu.cluster.explain.other_types import least_mib
from nomad_gpu.cluster.explain.sized_spelling import is_meant_as_sized
from nomad_gpu.cluster.job import Ask, DeviceRequest, Phase, TaskGroup, device_name
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.cluster.planner.memory import WaitRecord
from nomad_gpu.cluster.room.clearing import Clearing
from nomad_gpu.cluster.scheduling.draft import Draft, Placement
from nomad_gpu.cluster.scheduling.kinds import fit_of, is_pinned
from nomad_gpu.cluster.scheduling.matching import Exclusions, large_enough
from nomad_gpu.cluster.scheduling.mps_limits import requests_to_make
from nomad_gpu.cluster.scheduling.node_draft import Lack, Refusal
from nomad_gpu.cluster.scheduling.packing import Step
from nomad_gpu.cluster.teams.cards import HAIR
from nomad_gpu.cluster.teams.settings import LIMIT, Team
from nomad_gpu.core.allocations import nomad_command
from nomad_gpu.core.on_demand.messages import CardModel, Grounds, Standing, State
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MIG_TYPE, SHARED, UNSHARED_TYPES
from nomad_gpu.errors import Problem
from nomad_gpu.text import plural, timestamp

_MOST_NAMED = 3
_MOST_TRIED = 50  # nodes, for one edit of a job


def served(ask: Ask, placements: Sequence[Placement], held_back: str = "") -> str:
    """What an ask is getting. `held_back` says why the rest wait, if not for lack of room."""
    steps = [step for each in placements for step in each.steps]
    if new := [(card, choice) for card, choice in steps if choice.cost.step]:
        text = f"making {_devices(new)}"
    else:
        nodes = some((each.node.name for each in placements), _MOST_NAMED)
        text = f"waiting for Nomad to place it on {_devices(steps) or nodes}"
    if held_back:
        text += f"; the other {ask.count - len(placements)} wait, as {held_back}"
    elif len(placements) < ask.count:
        text += f"; there is no room yet for the other {ask.count - len(placements)}"
    if ask.phase is Phase.RETRYING:
        text += "; it has failed, and its retry is not due yet"
    if ask.phase is Phase.PENDING:
        text += "; Nomad has not passed it to a scheduler yet"
    return text


def _devices(steps: Sequence[Step]) -> str:
    """The names of the steps' devices, such as `3 of 1g.10gb on GPU 0 of gpu-07`."""
    devices = dict.fromkeys((card, each.kind, each.name, each.region) for card, each in steps)
    counts = Counter(
        f"{card.model.kinds[kind].described(name.type if name else '')} on {card}"
        for card, kind, name, _ in devices
    )
    return some((name if n == 1 else f"{n} of {name}" for name, n in counts.items()), _MOST_NAMED)


def keeping_room(steps: Sequence[Step]) -> str:
    cards = some((str(card) for card, _ in steps), _MOST_NAMED)
    return f"keeping room on {cards}, where batch work is left to finish"


def clearing(clearings: Sequence[Clearing]) -> str:
    """What is being stopped or moved for a job. It names no allocation, as any team may read it."""
    cards = some((str(card) for each in clearings for card in each.way.regions), _MOST_NAMED)
    grounds = Counter({a.id: why for each in clearings for a, why in each.victims}.values())
    doing = []
    if moves := grounds[Grounds.MOVE] + grounds[Grounds.REQUEST]:
        verb = "moving" if all(each.is_ready for each in clearings) else "making new places for"
        doing.append(f"{verb} {plural(moves, 'allocation')} of services")
    if count := grounds[Grounds.PRIORITY]:
        doing.append(f"preempting {plural(count, 'allocation')} of lower priority")
    if count := grounds[Grounds.SHARE]:
        doing.append(f"preempting {plural(count, 'allocation')} of a team that is over its share")
    return f"making room on {cards}: {' and '.join(doing) or 'waiting for the work there to exit'}"


def over_limit(standing: Standing, team: Team, cards: float) -> Problem:
    """Why a team's limit holds back a job that needs that many cards."""
    if team.limit_problem:
        return team.limit_problem
    limit = f"its namespace's {LIMIT} of {standing.limit:g}"
    if cards > (standing.limit or 0.0) + HAIR:
        needed = "1 GPU" if cards == 1 else f"{cards:.3g} GPUs"
        cause = f"it needs {needed}, which is more than {limit}"
        return Problem(cause, "ask for less, or have the limit raised")
    return Problem(f"{limit} is taken up")


def idle_devices_count(standing: Standing) -> Problem:
    """Why a team waits a moment, though it would be within its limit."""
    return Problem(
        "idle devices that its team's jobs could take must first lose their names, to keep to its "
        f"namespace's {LIMIT} of {standing.limit:g}"
    )


def with_parts(asks: Sequence[Ask], state: State, cause: str) -> str:
    """Why there is no room, for asks that may be the parts of a job that is all or nothing."""
    parts = sum(ask.count for ask in asks)
    if state is State.NO_ROOM and asks[0].is_all_or_nothing and parts > 1:
        return f"it needs all its {parts} parts at once, and for at least one, {cause}"
    return cause


def too_many_sizes(most: int) -> str:
    return f"the jobs before it ask for {most} other sizes, which is as many as are planned at once"


def backed_off(wait: WaitRecord) -> str:
    until = timestamp(wait.ignored_until)
    return f"it did not take what was made for it, so it is left alone until {until}"


def held_by_predecessor(draft: Draft, ask: Ask) -> Problem | None:
    """The problem of an update whose next allocation has a place only once the old one has gone."""
    if not ask.replaces:
        return None
    old, one, draft = ask.replaces[0], replace(ask, count=1, phase=Phase.PROPOSED), draft.fork()
    if draft.place(one).found:
        return None
    draft.remove(old)
    if not draft.place(replace(one, replaces=())).found:
        return None
    stop = nomad_command("alloc stop", old.namespace, old.id[:8])
    return Problem(
        f"its new device can be made only where {old} runs, and Nomad ends that allocation only "
        "once its successor has a device",
        f"with the new version submitted, run `{stop}`",
    )


class Reasons:
    """Says why a task group got no place."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._fitting: dict[tuple[DeviceRequest, int], bool] = {}
        self._never: dict[object, Problem | None] = {}
        self._unlike: dict[int, list[Node]] = {}  # by the id of some Exclusions
        self._on_demand_nodes = {node.id: node for node in draft.nodes if node.report}
        self._cards: dict[CardModel, list[Card]] = defaultdict(list)
        self._hindered: dict[CardModel, list[Card]] = defaultdict(list)
        for card in (*draft.shapes, *draft.obstacles):
            self._cards[card.model].append(card)
            if card in draft.obstacles or card.report.limit:
                self._hindered[card.model].append(card)

    def why_not(self, ask: Ask, refusal: Refusal | None) -> tuple[State, Problem]:
        state, problem = self._why_not(ask, refusal)
        excluded, strict = self._draft.exclusions(ask), (m for m in self._cards if m.queue_only)
        usable = [m for m in strict if not all(excluded[card.node] for card in self._cards[m])]
        fix = problem.fix or label_fix(ask.group.requests, ask.job, usable)
        return state, replace(problem, fix=fix)

    def _why_not(self, ask: Ask, refusal: Refusal | None) -> tuple[State, Problem]:
        requests, excluded = ask.group.requests, self._draft.exclusions(ask)
        if any(map(is_meant_as_sized, requests)) and (problem := self._why_never(ask, excluded)):
            return State.UNSUITED, problem
        suiting = [model for model in self._cards if any(fit_of(r, model) for r in requests)]
        if not suiting:
            cause = "no on-demand GPU can be made to suit it"
            if fix := self._other_type(ask, requests):
                return State.UNSUITED, Problem(cause, fix)
            # A card whose layout is not the planner's reports no kinds of device.
            fixed = (c for model, cards in self._hindered.items() if not model.kinds for c in cards)
            reasons = self._hindrances(fixed, excluded)
            return State.UNSUITED, Problem("; ".join([cause, *reasons]))
        usable = [
            model
            for model in suiting
            if not all(excluded[card.node] for card in self._cards[model])
        ]
        if not usable:
            node = self._cards[suiting[0]][0].node
            why = f"{node.name} {excluded[node]}"
            return State.UNSUITED, Problem(f"it cannot run where a GPU would suit it: {why}")
        own = self._on_demand_nodes.get(ask.replaces[0].node) if ask.replaces else None
        if own and (problem := held_by_predecessor(Draft([own]), ask)):
            return State.NO_ROOM, replace(problem, fix=f"{problem.fix}, and it is down meanwhile")
        hindered = (card for model in usable for card in self._hindered[model])
        reasons = self._hindrances(hindered, excluded)
        if any(can_give(request, model) for request in requests for model in usable):
            first = "no GPU that would suit it has room"
            if refusal and refusal.lack is not Lack.DEVICE:
                first = str(refusal)
            # One that asks for a GPU by its memory alone may be glad of an instance.
            by_size = [each for each in requests if each.parts[1] == EXCLUSIVE and least_mib(each)]
            return State.NO_ROOM, Problem(
                "; ".join([first, *reasons]), self._other_type(ask, by_size)
            )
        cause = "; ".join(["what would suit it may not be made", *reasons])
        return State.UNSUITED, Problem(cause, "" if reasons else "see mig_on_demand.profiles")

    def _why_never(self, ask: Ask, excluded: Exclusions) -> Problem | None:
        """`why_never_served`, asked once for a sweep, and of one node of each sort."""
        if (key := (*requests_to_make(ask.group), id(excluded))) not in self._never:
            if id(excluded) not in self._unlike:
                sorts = {(sort, bool(excluded[n])): n for n, sort in reversed(self._sorts.items())}
                chosen = set(sorts.values())
                self._unlike[id(excluded)] = [n for n in self._draft.nodes if n in chosen]
            names_cards = any(map(is_pinned, ask.group.requests))
            nodes = self._draft.nodes if names_cards else self._unlike[id(excluded)]
            self._never[key] = why_never_served(ask, nodes)
        return self._never[key]

    @cached_property
    def _sorts(self) -> dict[Node, int]:
        """A number for each node, which is the same for those of one sort."""
        numbers: dict[object, int] = {}
        return {n: numbers.setdefault(_sort_of(n), len(numbers)) for n in self._draft.nodes}

    def _other_type(self, ask: Ask, requests: Sequence[DeviceRequest]) -> str:
        """The edit for a request that an instance would meet, but for the type that it has here."""
        for request, kind in product(requests, (MIG_TYPE, EXCLUSIVE, SHARED)):
            if request.parts[1] not in UNSHARED_TYPES or request.parts[1] == kind:
                continue
            name = device_name(kind, request.parts[2])
            edited = replace(request, name=name)
            if self._an_instance_suits(edited) and self._fits_an_idle_node(ask, edited):
                return f'for a MIG instance, change device "{request.name}" to device "{name}"'
        return ""

    def _fits_an_idle_node(self, ask: Ask, request: DeviceRequest) -> bool:
        """Whether one of the job's nodes could meet a request, if nothing ran there."""
        excluded = self._draft.exclusions(ask)
        if (key := (request, id(excluded))) not in self._fitting:
            task = replace(ask.group.tasks[0], requests=(request,))
            alone = Ask(ask.job, TaskGroup(ask.group.name, 1, (task,)))
            usable = (node for node in self._on_demand_nodes.values() if not excluded[node])
            drafts = (Draft([node.running([])]) for node in islice(usable, _MOST_TRIED))
            self._fitting[key] = any(draft.place(alone).found for draft in drafts)
        return self._fitting[key]

    def _an_instance_suits(self, request: DeviceRequest) -> bool:
        """Whether an instance suits the request: one that may be made, or one of a fixed layout."""
        for model in self._cards:
            fit = fit_of(request, model)
            if fit and fit.make is not None and not model.kinds[fit.make].is_whole:
                return True
        return bool(large_enough(self._fixed_instances, request))

    @cached_property
    def _fixed_instances(self) -> list[DeviceGroup]:
        """One group of each name, among those of MIG instances that are not on demand."""
        groups = {
            (group.type, group.name): group
            for node in self._draft.nodes
            for group in node.device_groups
            if node.report and group.profile and group.ids
            if group.ids[0].uuid not in node.report.uuids
        }
        return list(groups.values())

    def _hindrances(self, cards: Iterable[Card], excluded: Exclusions) -> list[str]:
        """What keeps the first few of these cards from changing, on nodes where the job may run."""
        named = islice((card for card in cards if not excluded[card.node]), _MOST_NAMED)
        return [f"{card} {self._draft.obstacles.get(card, card.report.limit)}" for card in named]


def _sort_of(node: Node) -> object:
    """What is equal for nodes that could make the same devices, and have the same fixed ones."""
    on_demand = node.report.uuids if node.report else set()
    cards = tuple((card.model, card.report.whole) for card in node.described_cards)
    fixed = (g for g in node.device_groups if g.ids and g.ids[0].uuid not in on_demand)
    return node.has_on_demand, cards, frozenset((g.type, g.kind, len(g.ids)) for g in fixed)
