"""What the planner is compared with: first fit, the best fixed layout, and an ideal pool."""

import heapq
import itertools
import math
import random
from collections import deque

from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.core.on_demand.messages import CardDevice, CardOrder, Orders, places
from nomad_gpu.core.sharing.naming import NO_NAMES, DeviceName, Naming
from replay.cluster import STARTING
from replay.nodes import MODEL, sized_type_of
from replay.workloads import SIZES


def first_fit(sites, demands, now, *_):
    """A policy: the first card and the first start, oldest job first. What is idle is removed.

    A job for several GPUs gets them on the first node that has them all free.
    """
    held = {grant.uuid for site in sites for each in site.allocations for grant in each.grants}
    cards = [card for site in sites for card in site.described_cards]
    wanted = {card: [p for p in card.report.devices if p.uuid in held] for card in cards}
    full = set()
    for demand in demands:
        (request,) = demand.group.requests
        places_to_try = [cards] if request.count == 1 else [s.described_cards for s in sites]
        for _ in range(demand.count):
            if request in full or not any(_take(request, own, wanted) for own in places_to_try):
                full.add(request)
    orders = {site.id: Orders(cards={}) for site in sites}
    for card in cards:
        present = card.report.devices
        whole = [p for p in present if p.kind == 0 and not p.naming.names] or [CardDevice(0, 0)]
        pieces = wanted[card] or whole
        remove = tuple(piece for piece in present if piece not in pieces)
        make = tuple(piece for piece in pieces if piece not in present)
        if remove or make:
            orders[card.node.id].cards[card.key] = CardOrder(remove, make)
    return orders


def _region(piece, model=MODEL):
    return places(piece.start, model.kinds[piece.kind].profile.size)


def _take(request, cards, wanted):
    """Adds all of a request's devices to those that are wanted, or none. Those there go first."""
    fits = {card: fit for card in cards if (fit := fit_of(request, card.model))}
    present = [
        (card, piece)
        for card, fit in fits.items()
        for piece in card.report.devices
        if (piece.kind, sized_type_of(piece)) == (fit.make, fit.name)
    ]
    new = (
        (card, CardDevice(fit.make, at, naming=_naming(fit.name, at)))
        for card, fit in fits.items()
        for at in card.model.kinds[fit.make].profile.starts
    )
    taken = {}
    for card, piece in itertools.chain(present, new):
        region = _region(piece, card.model)
        if card not in taken and not any(region & _region(p, card.model) for p in wanted[card]):
            taken[card] = piece
            if len(taken) == request.count:
                for each, its in taken.items():
                    wanted[each].append(its)
                return True
    return False


def _naming(sized_type, start):
    return Naming((DeviceName(sized_type, start + 1),)) if sized_type else NO_NAMES


def ideal_pool(tasks, gpus):
    """The mean wait where memory is one pool, with no placement rules and no delays."""
    free, ends, waiting, total = gpus * SIZES[-1], [], [], 0.0
    arrivals = deque(tasks)
    while arrivals or waiting:
        if arrivals and (not ends or arrivals[0].arrives < ends[0][0]):
            waiting.append(arrivals.popleft())
            now = waiting[-1].arrives
        else:
            now, size = heapq.heappop(ends)
            free += size
        for task in list(waiting):
            if task.size <= free:
                free -= task.size
                total += now - task.arrives
                waiting.remove(task)
                heapq.heappush(ends, (now + task.runs, task.size))
    return total / len(tasks)


def _layouts(requests):
    """How many devices of each size one card can have at most, of the forms that the jobs get."""
    forms = [fit_of(requests[size], MODEL).make for size in SIZES]
    options = [
        (n, CardDevice(f, at)) for n, f in enumerate(forms) for at in MODEL.kinds[f].profile.starts
    ]
    found, seen = set(), {(0, (0,) * len(SIZES))}
    stack = list(seen)
    while stack:
        taken, counts = stack.pop()
        found.add(counts)
        for number, piece in options:
            more = tuple(count + (at == number) for at, count in enumerate(counts))
            if not taken & _region(piece) and (state := (taken | _region(piece), more)) not in seen:
                seen.add(state)
                stack.append(state)
    return sorted(
        a for a in found if not any(a != b and min(map(int.__sub__, b, a)) >= 0 for b in found)
    )


def _sum(layouts):
    return tuple(map(sum, zip(*layouts, strict=True)))


def _peak(tasks):
    """The most that would run at once, if none had to wait."""
    starts = [(task.arrives, 1) for task in tasks]
    ends = [(task.arrives + STARTING + task.runs, -1) for task in tasks]
    return max(itertools.accumulate(step for _, step in sorted(starts + ends)), default=0)


def _wait_of_one_size(tasks, devices):
    if not devices:
        return math.inf if tasks else 0.0
    free_at, total = [0.0] * devices, 0.0
    for task in tasks:
        start = max(free_at[0], task.arrives)
        total += start - task.arrives
        heapq.heapreplace(free_at, start + STARTING + task.runs)
    return total


def _wait_at_least(tasks, counts, limit):
    """The total wait where a job takes any device that is large enough. It stops past `limit`."""
    if any(not sum(counts[SIZES.index(size) :]) for size in {task.size for task in tasks}):
        return math.inf
    chance, free, ends, total = random.Random(1), list(counts), [], 0.0
    queues = [deque() for _ in SIZES]
    for task in (*tasks, None):
        while ends and (task is None or ends[0][0] <= task.arrives):
            now, kind = heapq.heappop(ends)
            if suited := [queue for queue in queues[: kind + 1] if queue]:
                oldest = min(suited, key=lambda queue: queue[0]).popleft()
                total += now - oldest.arrives
                heapq.heappush(ends, (now + STARTING + oldest.runs, kind))
            else:
                free[kind] += 1
        if task is None or total > limit:
            break
        least = SIZES.index(task.size)
        if kinds := [kind for kind in range(least, len(SIZES)) if free[kind]]:
            kind = chance.choice(kinds)
            free[kind] -= 1
            heapq.heappush(ends, (task.arrives + STARTING + task.runs, kind))
        else:
            queues[least].append(task)
    return total


def best_fixed(tasks, requests, gpus, is_at_least):
    """The mean wait on the best fixed layout for these very tasks, and its devices of each size.

    With exact sizes, the sizes do not compete, and every layout is tried. With "at least" ones,
    one card at a time is changed for as long as that helps, from two starting points.
    """
    layouts = _layouts(requests)
    by_size = [[task for task in tasks if task.size == size] for size in SIZES]
    most = list(map(_peak, by_size))  # more devices than this make no difference
    sums = {(0,) * len(SIZES): ()}
    for _ in range(gpus):
        sums = {
            tuple(map(min, _sum([counts, new]), most)): (*cards, new)
            for counts, cards in sums.items()
            for new in layouts
        }
    waits = [[_wait_of_one_size(own, n) for n in range(_peak(own) + 1)] for own in by_size]
    total, counts = min((sum(map(list.__getitem__, waits, each)), each) for each in sums)
    if is_at_least:
        starts = sums[counts], ((0, 0, 0, 1),) * gpus
        total, counts = min(_climb(tasks, list(cards), layouts) for cards in starts)
    return total / len(tasks) + STARTING, counts


def _climb(tasks, cards, layouts):
    best, tried = _wait_at_least(tasks, _sum(cards), math.inf), {_sum(cards)}
    while True:
        before = best
        for old, new in ((old, new) for old in sorted(set(cards)) for new in layouts):
            if old in cards:
                other = list(cards)
                other[other.index(old)] = new
                if _sum(other) not in tried:
                    tried.add(_sum(other))
                    if (wait := _wait_at_least(tasks, _sum(other), best)) < best:
                        best, cards = wait, other
        if best == before:
            return best, _sum(cards)
