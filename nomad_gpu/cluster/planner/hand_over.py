"""Picks the held devices that are to change hands when they come free.

Nomad gives a freed device at once to the next job that asks for its name, so a sweep would keep its
devices for as long as it has jobs. Where a job that comes before those could use the space, or the
sweep's team is over its limit, the next allocation there is turned away. Nothing stands idle.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.planner.card_plans import CardPlan
from nomad_gpu.cluster.scheduling.choices import Aim, best_choice
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.kinds import fit_of, suits_card
from nomad_gpu.cluster.scheduling.shapes import PlannedDevice, Use
from nomad_gpu.cluster.teams.ledger import Ledger
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.on_demand.messages import CardModel, Kept, places

_MOST_JOBS = 16  # different ones, for which devices are looked for
_MOST_DEVICES = 64  # for one job; of so many, one is soon free
_MOST_TRIED = 1000  # devices in a pass
_ABOVE_ALL = 1 << 15  # a priority that no job has


def hand_over(
    roomless: Sequence[Ask],
    held_back: Sequence[Ask],
    draft: Draft,
    ledger: Ledger,
    plans: Mapping[Card, CardPlan],
    now: float,
) -> None:
    """Notes such devices on their cards, for the asks that wait for room or for their limit."""
    over_limit = ledger.limits.exceeded
    for card, holder, _, uuid in _batch_holders(draft) if over_limit else ():
        if holder.namespace in over_limit:
            why = "other jobs, as its team is over its limit"
            plans[card].handed_over.setdefault(uuid, Kept(why, _ABOVE_ALL, 0, (uuid,)))
    waiting = sorted([*roomless, *held_back], key=lambda ask: -ask.job.priority)
    if len({(a.job.namespace, a.job.priority, a.group.requests) for a in waiting}) < 2:
        return
    by_type = {r.parts[1]: ask for ask in reversed(waiting) for r in ask.group.requests if r.sized}
    ordinary = {r: ask for ask in reversed(waiting) for r in ask.group.requests if not r.sized}

    @cache
    def taker_of(model: CardModel, kind: int) -> Ask | None:
        """The first waiting job that Nomad could give a device of that kind with no name."""
        fits = ((fit_of(request, model), ask) for request, ask in reversed(ordinary.items()))
        takers = [ask for fit, ask in fits if fit and fit.groups[kind]]
        return min(takers, key=lambda ask: (-ask.job.priority, ask.since), default=None)

    handed_on = []  # the devices that Nomad would pass to a job that waits, each with that job
    for card, holder, device, uuid in _batch_holders(draft):
        if device.names:
            taker = next((by_type[g.type] for g in holder.grants if g.type in by_type), None)
        else:
            taker = taker_of(card.model, device.kind)
        if taker:
            handed_on.append((card, holder, device, uuid, taker))
    tried = 0
    for ask in _different(waiting):
        job, marked, excluded = ask.job, 0, draft.exclusions(ask)
        for card, holder, device, uuid, taker in handed_on:
            if not _comes_before(ask, taker, holder, card, ledger, now) or excluded[card.node]:
                continue
            if not _is_within_limit_without(ask, holder, ledger):
                continue
            if marked >= _MOST_DEVICES or tried >= _MOST_TRIED:
                break
            tried += 1
            if _has_a_place_without(ask, holder, card, device, draft):
                room = Kept(job.name, job.priority, job.index, (uuid,), namespace=job.namespace)
                plans[card].handed_over.setdefault(uuid, room)
                marked += 1


def _batch_holders(draft: Draft) -> Iterator[tuple[Card, Allocation, PlannedDevice, str]]:
    """Each batch allocation with a device that this pass has no other plan for, and its UUID."""
    for node in (node for node in draft.nodes if node.report):
        holders: dict[str, list[Allocation]] = {}
        for each in (each for each in node.allocations if each.is_batch):
            for grant in each.grants:
                holders.setdefault(grant.uuid, []).append(each)
        for card in (card for card in node.described_cards if holders and card in draft.shapes):
            shape = draft.shapes[card]
            uuids = {each.start: each.uuid for each in card.report.devices}
            for device in shape.devices:
                if device.use in (Use.BATCH, Use.LASTING) and not device.region & shape.kept:
                    uuid = uuids[device.start]
                    for holder in {each.id: each for each in holders.get(uuid, ())}.values():
                        yield card, holder, device, uuid


def _different(asks: Sequence[Ask]) -> Iterator[Ask]:
    """The first ask of each team, priority and need, of those for a single device."""
    firsts: dict[object, Ask] = {}
    for ask in asks:
        request, *others = ask.group.requests
        if not others and request.device_count == 1 and not ask.is_all_or_nothing:
            firsts.setdefault((ask.job.namespace, ask.job.priority, request.without_label), ask)
    return islice(firsts.values(), _MOST_JOBS)


def _comes_before(
    ask: Ask, taker: Ask, holder: Allocation, card: Card, ledger: Ledger, now: float
) -> bool:
    """Whether an ask would be served before the device's next taker, once its holder has ended.

    By age alone, that counts only once it has waited for `make_room_after`.
    """
    ours, theirs = ask.job, taker.job
    if ours.priority != theirs.priority:
        return ours.priority > theirs.priority
    if ours.namespace == theirs.namespace:
        report = card.node.report
        is_overdue = report is not None and now - ask.since >= report.make_room_after
        return is_overdue and ask.since < taker.since
    freed = ledger.counter.held(holder) if holder.namespace == theirs.namespace else 0.0
    return ledger.load(ours.namespace) < ledger.load(theirs.namespace, -freed)


def _is_within_limit_without(ask: Ask, holder: Allocation, ledger: Ledger) -> bool:
    """Whether the ask's team may have its allocation, once the holder has ended."""
    team = ask.job.namespace
    if not ledger.limits.applies_to(team):
        return True
    freed = ledger.counter.held(holder) if holder.namespace == team else 0.0
    return ledger.limits.has_room(team, ledger.gain(ask, 0) - freed)


def _has_a_place_without(
    ask: Ask, holder: Allocation, card: Card, device: PlannedDevice, draft: Draft
) -> bool:
    """Whether the holder's end alone gives the ask a place, and Nomad would not give it that."""
    (request,) = ask.group.requests
    fit = fit_of(request, card.model)
    if fit is None or not suits_card(request, card.report, card.model):
        return False
    if fit.make is not None and card.model.kinds[device.kind].ids == 1:  # the quick test first
        shape, profile = draft.shapes[card], card.model.kinds[fit.make].profile
        busy = shape.kept | sum(d.region for d in shape.devices if d.use and d != device)
        if all(places(start, profile.size) & busy for start in profile.starts):
            return False
    choice = best_choice(draft.shape_without(card, holder), fit, Aim.SERVE)
    return bool(choice and choice.cost.step and not draft.lacks_more(ask, card.node, holder))
