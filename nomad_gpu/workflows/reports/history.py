"""The report of what was stopped or changed, on this node or on others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.remote import paths
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.cluster import read_moved
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.state.history import ROUTINE, Entry
from nomad_gpu.text import Timestamp
from nomad_gpu.workflows.remote.history import read_reported

_MOVED = "Nomad was asked to move it, and keeps no reason"
_USUAL_ROUTINE = 20  # entries in a table for which no length is asked


class HistoryRow(Struct, omit_defaults=True):
    """An entry of a history, with its node unless that is this machine."""

    time: Timestamp
    action: str
    subject: str
    reason: str
    evidence: dict[str, str]
    node: str | None = None
    node_id: str | None = None


def history_row(entry: Entry, node: Node | None = None) -> HistoryRow:
    what = entry.action, entry.subject, entry.reason, entry.evidence
    return HistoryRow(Timestamp(entry.time), *what, *((node.name, node.id) if node else ()))


def rows_for_table(rows: Sequence[HistoryRow], last: int | None) -> tuple[list[HistoryRow], int]:
    """The rows that a table shows, and how many routine ones it skips to make room for others.

    Of the `last` rows, routine ones take more than half only if there are too few others.
    """
    routine = [at for at, row in enumerate(rows) if row.action in ROUTINE]
    others = [at for at, row in enumerate(rows) if row.action not in ROUTINE]
    most_routine = _USUAL_ROUTINE if last is None else max((last + 1) // 2, last - len(others))
    shown = sorted(others + routine[-most_routine:])[-(last or len(rows)) :]
    oldest = shown[0] if last and shown else 0
    return [rows[at] for at in shown], len(rows) - oldest - len(shown)


def read_fleet_history(
    http: NomadHttp, nodes: Sequence[Node]
) -> tuple[list[HistoryRow], list[str]]:
    """The entries of those nodes, the oldest first, and warnings of what is left out.

    Each node that reports its history takes a request. Of the others, Nomad itself knows a little.
    """
    rows, silent, gaps = [], {}, defaultdict(list)
    for node in nodes:
        report, why = None, "its plugin does not have remote_control = true"
        try:
            if node.has_opted_in:
                why = "it has not reported its history"
                report = read_reported(Variables(http), paths.history(node.id))
        except ForbiddenError:
            why = "the token lacks the policy from `nomad-gpu policy viewer`"
        if report is None:
            silent[node.id] = node
            gaps[f"only what Nomad itself knows is shown, as {why}"].append(node.name)
        elif not report.is_whole:
            rest = f"only {len(report.entries)} of its newest entries are shown; it keeps more"
            gaps[rest].append(node.name)
        rows += [history_row(e, node) for e in (report.entries if report else _troubles(node))]
    for each in read_moved(http, list(silent.values())):
        evidence = {"allocation": each.id, "namespace": each.namespace, "job": each.job}
        entry = Entry(each.changed_at, "stop", str(each), _MOVED, evidence)
        rows.append(history_row(entry, silent[each.node]))
    warnings = [f"{', '.join(names)}: {gap}" for gap, names in gaps.items()]
    return sorted(rows, key=lambda row: row.time), warnings


def _troubles(node: Node) -> Iterator[Entry]:
    """The beginnings of the faults and cordons that still stand."""
    for card, trouble in node.troubles:
        if trouble.since:
            action, subject = "fault" if card.gpu.status.is_fault else "cordon", f"GPU {card.name}"
            yield Entry(trouble.since, action, subject, trouble.reason, {"gpu": card.gpu.uuid})
