"""Chooses the request that starts a wish soonest without wasting a card.

For some memory, it takes the first of these that there is:

1. A free device of the right size, which is near the least that any card could give.
2. A device of that size which an on-demand card can make now.
3. The smallest free device that is larger. Where part of a card would do, that is no whole card.
4. The same, once batch jobs have ended.
5. Where services hold all of those, a whole card that is free, or else a wait for the services.

What an on-demand card is to make is asked for under a label, since the planner can steer a device
only by its name. Whole GPUs are the exception where fixed ones would suit too, as a request without
a label draws on both.

Each request is tried on a draft, so CPU, memory, ports and nodes that take no work all count.
A job that is printed may be run at any time, so it gets the request with which it would wait.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nomad_gpu.cluster.explain.never_served import can_give
from nomad_gpu.cluster.job import Constraint, DeviceRequest
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.run.nodes import Where, where_to_run
from nomad_gpu.cluster.run.sources import Source, is_model, sources_on
from nomad_gpu.cluster.run.wish import Choice, Wish
from nomad_gpu.cluster.scheduling.constraints import ATTRIBUTE, MEMORY_SIZE, MIG, MODEL
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.node_draft import Lack
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY
from nomad_gpu.core.sized_types import WHOLE_GPU, SizedType
from nomad_gpu.errors import RefusedError
from nomad_gpu.text import parse_mebibytes, plural, size

_RIGHT_SIZE = 1.5  # times the least that would serve
_FOR_GPU_JOBS = 0.8  # of a node's CPU and memory; the rest is left for jobs that have no GPU
_SCALES = (1.0, 0.5, 0.25)  # of its part of those, with which a job would rather start than wait
_LEAST_MHZ, _LEAST_MIB = 100, 300  # what Nomad gives a task that does not say
_NOT_UNDER_MPS = Constraint(f"{ATTRIBUTE}mps}}", "!=", "true")  # an unshared GPU does not say


class _Option(NamedTuple):
    """A request, with the sources that could meet it."""

    request: DeviceRequest
    sources: Sequence[Source]
    mib: int = 0  # that the job needs of one
    cost: int = 0  # the most memory that it would keep from others
    cards: int = 1


def choose(wish: Wish, gpu_nodes: Sequence[Node], may_make: bool = True) -> Choice:
    """Raises RefusedError if nothing could ever serve the wish.

    Without `may_make`, the free space of on-demand cards is known to be for other jobs.
    """
    where = where_to_run(wish, gpu_nodes)
    try:
        choice = _choose(wish, where, may_make)
        _require_enough_nodes(wish, choice, where)
        return choice
    except RefusedError as error:
        if len(where.nodes) == len(gpu_nodes):
            raise
        some = f"{len(where.nodes)} of {len(gpu_nodes)} GPU nodes"
        needs = f'node pool "{where.node_pool}", the {where.driver} driver and its other flags'
        raise error.within(f"on the {some} that suit the job's {needs}") from None


def choose_again(
    wish: Wish, before: Choice, gpu_nodes: Sequence[Node], may_make: bool = True
) -> Choice | None:
    """A better choice for a job that has no place yet, if there is one.

    A change loses the job its place in the queue, and any device that is being made for it. So
    there is one only if the free device that it was after has gone, or if only that lets it start.
    """

    def could_start(choice: Choice, may_make: bool) -> bool:
        found = Draft(gpu_nodes).place(choice.ask(wish)).found
        return any(may_make or each.is_on_offer for each in found)

    if wish.nodes > 1:  # it has only one request, and some of its parts may have a place
        return None
    if could_start(before, may_make and not before.is_for_free_device):
        return None
    try:
        choice = choose(wish, gpu_nodes, may_make)
    except RefusedError:  # its nodes may come back
        return None
    helps = before.is_for_free_device or could_start(choice, may_make)
    return choice if helps and choice != before else None


def _choose(wish: Wish, where: Where, may_make: bool) -> Choice:
    everything = list(sources_on(where.nodes))
    if wish.nodes > 1:
        everything = _for_parts(wish, everything)
    elif wish.has_gpu_limit:  # Nomad would give it a free device, whatever its team holds
        everything = [replace(each, needs_label=each.takes_names) for each in everything]
    sources, trial = _of_model(wish.model, everything), _Trial(wish, where)
    if wish.gpus or (not wish.memory and any(each.is_whole for each in sources)):
        options = _whole_gpus(wish.gpus or 1, wish.label, sources, everything)
        return _for_whole_gpus(options, trial)

    rules: tuple[Constraint, ...] = ()
    if wish.host_volumes and any(each.is_under_mps for each in sources):
        sources, rules = _outside_mps(sources), (_NOT_UNDER_MPS,)
    most = max(each.most_mib for each in sources)
    mib = parse_mebibytes(wish.memory) if wish.memory else most
    if mib > most or not most:
        cause = f"no GPU can give a job {wish.memory or 'a known amount of memory'}"
        fix = f"the most is {size(most)}. For several whole GPUs, use --gpus"
        raise RefusedError(cause, fix=fix)
    large = [each for each in everything if each.most_mib >= mib]
    sources = [each for each in sources if each.most_mib >= mib]
    if wish.idle_limit:
        sources = _measured(sources)
    rules += _only_models(sources, large)
    return _for_memory(wish.memory or size(mib), sources, rules, trial, may_make)


def _for_parts(wish: Wish, sources: Sequence[Source]) -> list[Source]:
    """The sources for a job on several nodes. Only the planner can give it all or nothing."""
    if found := [replace(each, needs_label=True) for each in sources if each.takes_names]:
        return found
    raise RefusedError(
        f"--nodes {wish.nodes} needs on-demand GPUs, since only those are given all at once, and "
        "there are none",
        fix="add `mig_on_demand {}`, or a share block with on_demand = true, to the plugin's "
        "config on those nodes",
    )


def _require_enough_nodes(wish: Wish, choice: Choice, where: Where) -> None:
    """Raises RefusedError if too few nodes have the cards for a part, whatever is free."""
    if wish.nodes < 2:
        return
    request, able = choice.request, 0
    for node in where.nodes:
        cards = (card for card in node.cards if card.model.kinds and can_give(request, card.model))
        able += max(Counter(card.model.name for card in cards).values(), default=0) >= request.count
    if able < wish.nodes:
        cause = f"--nodes {wish.nodes} is too many, as the on-demand GPUs that one part asks for"
        fix = "lower --nodes, or ask for less on each"
        raise RefusedError(f"{cause} are on only {plural(able, 'node')}", fix=fix)


def _for_whole_gpus(options: Sequence[_Option], trial: "_Trial") -> Choice:
    awaited = [
        option
        for option in options
        if option.request.sized or not all(each.takes_names for each in option.sources)
    ]
    widest = trial.choice(max(awaited, key=lambda option: len(option.sources)))
    if trial.wish.only_print:
        return widest
    now = Draft(trial.where.nodes)
    return trial.first(options, now, on_offer=True) or trial.first(awaited, now) or widest


def _for_memory(
    memory: str,
    sources: Sequence[Source],
    rules: tuple[Constraint, ...],
    trial: "_Trial",
    may_make: bool,
) -> Choice:
    mib, nodes = parse_mebibytes(memory), trial.where.nodes
    right = _RIGHT_SIZE * min(each.cost_for(mib) for each in sources)
    parts = [each.cost_for(mib) for each in sources if not each.is_whole]
    fair = max(right, *parts) if parts else max(each.cost_for(mib) for each in sources)
    unlabelled = [each for each in sources if not each.needs_label]
    options = sorted(_exact(mib, unlabelled, rules), key=lambda option: option.cost)
    makers = [each for each in sources if each.takes_names and each.cost_for(mib) <= fair]
    if not makers:  # a card that needs a label cannot serve by any other request
        makers = [each for each in sources if each.needs_label]
    sized = list(_sized(SizedType(memory, trial.wish.label), makers, rules, nodes))
    if trial.wish.nodes > 1:
        sized = sized[:1]
    # The more devices a request can draw on, the less it matters who else wants one of them.
    widest = sorted(options, key=lambda option: -len(option.sources))
    parts_first = sorted(widest, key=lambda option: any(e.is_whole for e in option.sources))
    fitting = [each for each in (*sized, *parts_first) if each.cost <= right]
    larger = [each for each in options if right < each.cost <= fair]
    awaited = [*sized[:1], *(each for each in widest if each.cost <= fair)]
    if trial.wish.only_print:
        return trial.choice(awaited[0])
    now = Draft(nodes)
    return (
        trial.first(fitting, now, on_offer=True)
        or trial.first([*sized[:1], *fitting] if may_make else [], now)
        or trial.first(larger, now, on_offer=True)
        or trial.first(awaited, _without_batch(now))
        or trial.first(options, now)
        or trial.choice(awaited[0])
    )


def _of_model(glob: str, sources: Sequence[Source]) -> list[Source]:
    if found := [each for each in sources if not glob or is_model(glob, each.model)]:
        return found
    if not sources:
        raise RefusedError("no node offers a GPU", fix="see `nomad-gpu nodes`")
    models = ", ".join(sorted({each.model for each in sources}))
    raise RefusedError(f'no GPU is of the model "{glob}"', fix=f"there are: {models}")


def _outside_mps(sources: Sequence[Source]) -> list[Source]:
    if found := [each for each in sources if not each.is_under_mps]:
        return found
    cause = "a task under MPS cannot mount a host volume, and all of these GPUs are under MPS"
    raise RefusedError(cause, fix="give --image, and mount the volume's path on the node instead")


def _measured(sources: Sequence[Source]) -> list[Source]:
    """The sources of those models on which a job's idleness would always show."""
    blind = {each.model for each in sources if not each.shows_idleness}
    if found := [each for each in sources if each.model not in blind]:
        return found
    cause = f"the driver does not say whether a MIG instance of an {min(blind)} is idle"
    raise RefusedError(cause, fix="use --time in place of --idle-limit, or take it whole by --gpus")


def _only_models(wanted: Sequence[Source], others: Sequence[Source]) -> tuple[Constraint, ...]:
    """The constraint, if any is needed, that keeps a request off the others' models."""
    models = {each.model for each in wanted}
    if models >= {each.model for each in others}:
        return ()
    operator = "=" if len(models) == 1 else "set_contains_any"
    return (Constraint(MODEL, operator, ",".join(sorted(models))),)


def _whole_gpus(
    count: int, label: str, sources: Sequence[Source], others: Sequence[Source]
) -> list[_Option]:
    """The plain request and the labelled one, where each is of use.

    Nomad takes the GPUs from one device group, and so of one model on one node.
    """
    by_card = {each.card: each for each in sources if each.is_whole}
    alike = Counter((card.node, each.model) for card, each in by_card.items())
    if (most := max(alike.values(), default=0)) < count:
        cause = f"no node has {plural(count, 'whole GPU')} of one model"
        fix = f"the most is {most}" if most else "ask for part of one, with --memory"
        raise RefusedError(cause, fix=fix)
    enough = [each for card, each in by_card.items() if alike[card.node, each.model] >= count]
    rules = Constraint(MIG, "=", "false"), *_only_models(sources, others)
    by_type = {
        EXCLUSIVE: [each for each in enough if not each.needs_label],
        str(SizedType(WHOLE_GPU, label)): [each for each in enough if each.takes_names],
    }
    return [
        _Option(DeviceRequest(f"{VENDOR}/{kind}", count, rules), own, cards=count)
        for kind, own in by_type.items()
        if own
    ]


def _exact(mib: int, sources: Sequence[Source], rules: tuple[Constraint, ...]) -> Iterator[_Option]:
    """For each type and size of device, the request that Nomad meets with none that is larger."""
    by_type = defaultdict(list)
    for each in sources:
        by_type[each.type].append(each)
    for kind, of_type in by_type.items():
        for id_mib, first in {each.id_mib: each for each in of_type}.items():
            least = id_mib if kind == MEMORY else mib
            own = [each for each in of_type if least <= each.id_mib <= id_mib]
            bounds = [Constraint(MEMORY_SIZE, "=", f"{id_mib} MiB")]
            if kind != MEMORY:
                bounds = [Constraint(MEMORY_SIZE, ">=", f"{mib} MiB")]
                if len(own) < len(of_type):
                    bounds.append(Constraint(MEMORY_SIZE, "<=", f"{id_mib} MiB"))
            request = DeviceRequest(f"{VENDOR}/{kind}", first.count_for(mib), (*bounds, *rules))
            yield _Option(request, own, mib, first.cost_for(mib))


def _sized(
    wanted: SizedType,
    makers: Sequence[Source],
    rules: tuple[Constraint, ...],
    nodes: Sequence[Node],
) -> Iterator[_Option]:
    """The request for a device that is made to order, and then those for others' that would do."""
    mib = wanted.mib
    if not makers:
        return
    cost = min(each.cost_for(mib) for each in makers)
    yield _Option(DeviceRequest(f"{VENDOR}/{wanted}", 1, rules), makers, mib, cost)
    labels = {wanted.label} if all(each.needs_label for each in makers) else {wanted.label, ""}
    costs: dict[str, int] = defaultdict(int)
    for group in (group for node in nodes for group in node.device_groups):
        if (made := group.sized) and made.label in labels and made.mib >= mib:
            costs[group.type] = max(costs[group.type], group.worth_mib)
    for name in sorted(costs, key=costs.__getitem__):
        yield _Option(DeviceRequest(f"{VENDOR}/{name}", 1, rules), makers, mib, costs[name])


def _without_batch(draft: Draft) -> Draft:
    later = draft.fork()
    for allocation in (each for node in draft.nodes for each in node.allocations if each.is_batch):
        later.remove(allocation)
    return later


class _Trial:
    """Makes choices of options, and tries them on drafts."""

    def __init__(self, wish: Wish, where: Where) -> None:
        self.wish, self.where = wish, where

    def first(
        self, options: Sequence[_Option], draft: Draft, on_offer: bool = False
    ) -> Choice | None:
        """The first that the draft has a place for and, if `on_offer`, that needs nothing made."""
        for option in options:
            for scale in _SCALES:
                choice = self.choice(option, scale)
                found, refusal = draft.fork().place(choice.ask(self.wish))
                if not refusal and (found[0].is_on_offer or not on_offer):
                    return replace(choice, is_for_free_device=found[0].is_on_offer)
                if refusal is None or refusal.lack is not Lack.AMOUNTS:
                    break
        return None

    def choice(self, option: _Option, scale: float = 1.0) -> Choice:
        """The option, with no more than its part of the CPU and memory wherever it runs."""
        wish, where = self.wish, self.where
        parts = [(each.card.node.amounts, each.part_for(option.mib)) for each in option.sources]
        scale *= option.cards * _FOR_GPU_JOBS
        cpu = max(int(scale * min(has.cpu_mhz * part for has, part in parts)), _LEAST_MHZ)
        ram = max(int(scale * min(has.memory_mb * part for has, part in parts)), _LEAST_MIB)
        amounts = 0 if wish.cores else cpu, wish.ram_mib or ram
        rules = (*option.request.constraints, *where.device_rules)
        request = replace(option.request, constraints=rules)
        return Choice(where.driver, where.node_pool, request, *amounts, where.constraints)
