"""Divides the cluster between the teams that want it, and says when one may take from another."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.teams.cards import HAIR, CardCounter
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.core.on_demand.messages import Standing

_HALF_LIFE = 3600.0  # of past use, in seconds
_RECENT_COUNTS = 0.25


def standings_of(
    nodes: Sequence[Node], asks: Sequence[Ask], teams: Mapping[str, Team], counter: CardCounter
) -> dict[str, Standing]:
    """The standing of each namespace that holds GPUs, waits for some, or has settings."""
    held: dict[str, float] = defaultdict(float)
    waiting: dict[str, float] = defaultdict(float)
    for node in nodes:
        for each in node.allocations:
            if each.grants:
                held[each.namespace] += counter.held(each)
    for ask in asks:
        more = 0 if ask.phase is Phase.MOVING else max(ask.count - len(ask.replaces), 0)
        waiting[ask.job.namespace] += more * counter.wanted(ask.group)
    with_settings = (name for name, team in teams.items() if team != Team())
    settings = {n: teams.get(n, Team()) for n in sorted({*held, *waiting, *with_settings})}
    wants = {name: held[name] + waiting[name] for name in settings}
    shares = _divided(counter.capacity, wants, settings)
    return {
        name: Standing(name, held[name], waiting[name], shares[name], team.weight, team.limit)
        for name, team in settings.items()
    }


def _divided(
    capacity: float, wants: Mapping[str, float], teams: Mapping[str, Team]
) -> dict[str, float]:
    """Each team's share by its weight. What one does not want, or may not have, goes to others."""
    most = {n: wants[n] if t.limit is None else min(wants[n], t.limit) for n, t in teams.items()}
    shares, weights = {}, sum(team.weight for team in teams.values())
    for name in sorted(teams, key=lambda name: most[name] / teams[name].weight):
        weight = teams[name].weight
        shares[name] = max(min(most[name], capacity * weight / max(weights, weight)), 0.0)
        capacity, weights = capacity - shares[name], weights - weight
    return shares


def is_within_share(team: Standing, gained: float) -> bool:
    """Whether a team may take that many cards back from others."""
    return team.held + gained <= team.share + HAIR


def can_spare(team: Standing, lost: float) -> bool:
    """Whether a team still has its share without that many cards, so that it takes none back."""
    return team.held - lost >= team.share - HAIR


def load_of(team: Standing, more: float = 0.0) -> float:
    """What a team would hold with `more` cards, and some of its recent use, for each of its weight.

    The team with the least is served first. Recent use counts for less than what is held now, so
    that a team which has had an idle cluster to itself is not shut out afterwards.
    """
    return round((team.held + more + team.recent * _RECENT_COUNTS) / team.weight, 6)


def with_recent_use(
    standings: Mapping[str, Standing], earlier: Mapping[str, Standing], seconds: float | None
) -> dict[str, Standing]:
    """The standings, each with its recent use. `earlier` are those of that many seconds ago.

    With no earlier ones, each team is taken to have held for long what it holds now.
    """
    if seconds is None:
        return {name: replace(each, recent=each.held) for name, each in standings.items()}
    left, found = 0.5 ** (max(seconds, 0.0) / _HALF_LIFE), dict(standings)
    for name, before in earlier.items():
        if (recent := before.recent * left + before.held * (1 - left)) > HAIR:
            found[name] = replace(found.get(name, Standing(name, 0.0, 0.0, 0.0)), recent=recent)
    return found
