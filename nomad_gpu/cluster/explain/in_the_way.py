"""Says who is in a waiting job's way, and the next step. The fields are JSON output."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from nomad_gpu.cluster.explain.finding import some
from nomad_gpu.cluster.job import Job
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.room.advice import Advice, Blocker, Fate
from nomad_gpu.cluster.room.clearing import Move
from nomad_gpu.core.allocations import with_namespace
from nomad_gpu.core.job_terms import MOVABLE
from nomad_gpu.text import plural, span


@dataclass(frozen=True)
class HolderInTheWay:
    """An allocation that has to leave before a job can start."""

    allocation: str  # its id
    name: str
    namespace: str
    job: str
    type: str  # of its job
    node: str  # its name
    gpus: Sequence[str]  # their indexes, where those are known
    fate: Fate
    would_be_down: bool  # it is a service with no other allocation up
    idle: bool
    seconds: int  # since it was placed
    destination: str | None  # of its replacement, if `make-room` can move it
    description: str  # all that in a sentence


@dataclass(frozen=True)
class InTheWay:
    """The cheapest set of holders without which a job would have room."""

    allocations: int  # how many of the job's would then have a place that they lack now
    holders: Sequence[HolderInTheWay]
    hidden: int  # how many more there are, of teams that the token cannot see
    next_step: str
    command: str | None = None  # that takes that step, if one does


def described(advice: Advice, now: float, has_planner: bool, sees_all: bool) -> InTheWay | None:
    """The advice in words, or None if nobody is in the way."""
    if not advice.blockers:
        return None
    seen = [_holder(advice, each, now) for each in advice.blockers if each.allocation.namespace]
    seen.sort(key=lambda each: (each.node, each.gpus, each.namespace, each.name))
    step, command = _next_step(advice, has_planner, sees_all)
    return InTheWay(len(advice.ways), seen, len(advice.blockers) - len(seen), step, command)


def command_for(name: str, job: Job) -> str:
    """The command of ours that takes a job's id."""
    namespace = [] if job.namespace == "default" else ["--namespace", job.namespace]
    argument = [*namespace, "--", job.id] if job.id.startswith("-") else [job.id, *namespace]
    return shlex.join(["nomad-gpu", name, *argument])


def _cards_of(blocker: Blocker) -> list[Card]:
    def uuids(card: Card) -> set[str]:
        offered = {each.uuid for each in card.devices}
        return offered | {each.uuid for each in card.report.devices} | {card.gpu.uuid}

    return [card for card in blocker.node.cards if blocker.allocation.uses(uuids(card))]


def _holder(advice: Advice, blocker: Blocker, now: float) -> HolderInTheWay:
    own, node, gpus = blocker.allocation, blocker.node.name, [c.name for c in _cards_of(blocker)]
    is_down = own.kind == "service" and not advice.holders.others_up(own)
    is_idle, seconds = advice.holders.is_idle(own), max(round(now - own.created_at), 0)
    destination = _destination(blocker.move) if blocker.move else None
    what = _what(advice, blocker, destination, is_down, seconds)
    where = f"GPU {', '.join(gpus)} of {node}" if gpus else node
    text = f"{own} on {where}: {what}{'; it is idle' if is_idle else ''}"
    names = own.id, own.name, own.namespace, own.job, own.kind
    return HolderInTheWay(
        *names, node, gpus, blocker.fate, is_down, is_idle, seconds, destination, text
    )


def _destination(move: Move) -> str:
    return some(str(card) for card, _ in move.placement.steps) or move.placement.node.name


def _what(advice: Advice, blocker: Blocker, to: str | None, is_down: bool, seconds: int) -> str:
    if blocker.fate is Fate.ENDING:
        return "it has been stopped, and is yet to exit"
    if blocker.fate is Fate.FINISHES:
        terms = advice.holders.running.terms_of(blocker.allocation)
        text = f"batch work that has run for {span(seconds)}"
        return f'{text}, and has {MOVABLE} = "false"' if terms and terms.movable is False else text
    if blocker.fate is Fate.STAYS:
        return f"it cannot be moved, since it {blocker.why_it_stays}"
    meanwhile = "would be DOWN meanwhile" if is_down else "stays up"
    if blocker.fate is Fate.NEEDS_DRAIN:
        return f"a service that only a drain can move, and that {meanwhile}"
    return f"a service that can move{f' to {to}' if to else ''}, and {meanwhile}"


def _next_step(advice: Advice, has_planner: bool, sees_all: bool) -> tuple[str, str | None]:
    """The one thing to do next, and its command."""
    run = "run" if sees_all else "have an operator run"
    if staying := advice.with_fate(Fate.STAYS):
        jobs = (each.allocation.group_key[:2] for each in staying if each.allocation.namespace)
        names = some((with_namespace(*each) for each in jobs), 3)
        return f"have {names or 'that work'} stopped or changed by its owner, or add a GPU", None
    if fixed := advice.with_fate(Fate.NEEDS_DRAIN):
        node = fixed[0].node
        gpus = dict.fromkeys(c.name for b in fixed if b.node is node for c in _cards_of(b))
        command = shlex.join(["nomad-gpu", "drain", *gpus, "--node", node.name])
        return f"{run} `{command}`, and then uncordon what it has drained", command
    hidden, moving = advice.with_fate(Fate.HIDDEN), advice.with_fate(Fate.MOVES)
    if hidden and not all(each.node.report for each in hidden):
        command = command_for("explain", advice.job)
        return f"have an operator run `{command}`, which names them", command
    if (hidden or moving) and not has_planner:
        command = "nomad-gpu doctor"
        return f"{run} `{command}` on an on-demand node, as only a planner moves them", command
    if hidden or advice.is_doable:
        command = command_for("make-room", advice.job)
        return f"{run} `{command}`", command
    if batch := advice.with_fate(Fate.FINISHES):
        return f"wait for {plural(len(batch), 'batch allocation')} to finish", None
    return "wait for the work that was stopped to exit", None
