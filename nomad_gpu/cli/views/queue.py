"""Shows the queue and the teams, as `queue` and `top --cluster` do."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from nomad_gpu.cli.views.room import in_the_way_lines
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.core.allocations import with_namespace
from nomad_gpu.core.on_demand.messages import State
from nomad_gpu.text import age, cards
from nomad_gpu.workflows.cluster.teams import TeamReport
from nomad_gpu.workflows.reports.queue import QueueReport
from nomad_gpu.workflows.reports.sweeps import Sweep

_MOST_HOLDERS = 5
_STYLES = {State.MAKING: "green", State.UNSUITED: "red", State.BACKED_OFF: "red"}


def queue_table(sweeps: Sequence[Sweep], now: float) -> Iterator[Text]:
    return table([_row(each, now) for each in sweeps], to_spill=["NEEDS", "GROUP", "JOB"])


def holders_in_the_way(report: QueueReport) -> Iterator[Text]:
    """A paragraph for each job that has any, after an empty line."""
    for each in report.waiting:
        if each.in_the_way:
            yield Text()
            name = with_namespace(each.namespace, each.job)
            yield from in_the_way_lines(name, each.in_the_way, _MOST_HOLDERS)


def teams_table(teams: Sequence[TeamReport]) -> Iterator[Text]:
    """The table after an empty line, or nothing if there are no teams."""
    if teams:
        yield Text()
        yield from table(list(map(_team_row, teams)))


def _team_row(team: TeamReport) -> Row:
    return Row(
        {
            "TEAM": team.namespace,
            "GPUS HELD": cards(team.held),
            "WAITING FOR": cards(team.waiting),
            "SHARE": "?" if team.share is None else cards(team.share),
            "LIMIT": "-" if team.limit is None else f"{team.limit:g}",
            "WEIGHT": f"{team.weight:g}",
        }
    )


def _row(sweep: Sweep, now: float) -> Row:
    first = sweep.first
    cells = {
        "POS": sweep.positions,
        "JOB": with_namespace(first.namespace, sweep.job),
        "GROUP": first.group,
        "PRIORITY": str(first.priority),
        "QUEUED": str(sweep.queued),
        "WAITED": age(now - sweep.since),
        "NEEDS": sweep.needs,
        "STATUS": sweep.status,
    }
    return Row(cells, _STYLES.get(first.state, "yellow"))
