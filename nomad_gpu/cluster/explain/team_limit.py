"""Says whether a team's gpu_limit holds a job back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nomad_gpu.cluster.explain.finding import Finding
from nomad_gpu.cluster.explain.report import GroupVerdict, TaskWarning
from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.wording import over_limit
from nomad_gpu.cluster.teams.cards import HAIR, CardCounter
from nomad_gpu.cluster.teams.settings import LIMIT, Team
from nomad_gpu.core.on_demand.messages import Standing, State
from nomad_gpu.errors import Problem


class OverLimit(NamedTuple):
    """How many of a task group's allocations its team may have, and why no more."""

    allowed: int
    problem: Problem


def limits_on(asks: Sequence[Ask], team: Team, nodes: Sequence[Node]) -> dict[str, OverLimit]:
    """By task group, what a team's limit says against the asks of one of its jobs."""
    if team.limit is None or not asks:
        return {}
    name, counter, found = asks[0].job.namespace, CardCounter(nodes), {}
    held = sum(counter.held(a) for node in nodes for a in node.allocations if a.namespace == name)
    together = sum(ask.count * counter.wanted(ask.group) for ask in asks if ask.is_all_or_nothing)
    for ask in asks:
        room = team.limit + HAIR - held + sum(map(counter.held, ask.replaces))
        # The least that starts at once, and how many times.
        cards, times = counter.wanted(ask.group), ask.count
        if ask.is_all_or_nothing:
            cards, times = together, 1
        if cards and room < cards:
            standing = Standing(name, held, 0.0, 0.0, team.weight, team.limit)
            found[ask.group.name] = OverLimit(0, over_limit(standing, team, cards))
        elif cards and (allowed := int(room / cards)) < times:
            limit = f"its namespace's {LIMIT} of {team.limit:g}"
            cause = f"{limit} leaves room for only {allowed} of its {times} allocations"
            found[ask.group.name] = OverLimit(allowed, Problem(cause))
    return found


def is_held_back(ask: Ask, limits: Mapping[str, OverLimit]) -> bool:
    """Whether not one of its allocations may start."""
    return ask.group.name in limits and not limits[ask.group.name].allowed


def under_limit(group: GroupVerdict, over: OverLimit | None) -> GroupVerdict:
    """A group's verdict in view of its team's limit."""
    if over is None:
        return group
    if group.on_demand is None or group.on_demand.state is State.UNSUITED:
        problem = f"Nomad may give it a device that is on offer, although {over.problem.cause}."
        return replace(group, warnings=[*group.warnings, TaskWarning(problem)])
    if over.allowed and not group.on_demand.serves_all:  # it is short of room as well
        warning = TaskWarning(Finding.of(over.problem).problem)
        return replace(group, warnings=[*group.warnings, warning])
    word = replace(group.on_demand, state=State.NO_ROOM, status=str(over.problem), serves_all=False)
    if over.allowed:
        return replace(group, on_demand=word)
    # No holder's end would help it, and so it is not told to wait for one.
    blocks = [replace(each, problems=_with_edits(each.problems)) for each in group.devices]
    return replace(group, devices=blocks, problems=_with_edits(group.problems), on_demand=word)


def _with_edits(findings: Sequence[Finding]) -> list[Finding]:
    return [each for each in findings if each.request]
