"""A node's history as other machines have it: what the node reports, or else what Nomad shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.remote import paths
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.cluster import read_moved
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.variables import TooLargeError, Variables, decoded
from nomad_gpu.state.history import Entry

_FORMAT = 1
_MOST_ENTRIES = 300
_LONGEST_TEXT = 2000


class _HistoryReport(msgspec.Struct):
    """The newest entries. Other releases read this: give each new field a default."""

    format: int
    entries: list[Entry]
    is_whole: bool


@dataclass(frozen=True)
class RemoteHistory:
    """What can be known of one node's history."""

    entries: list[Entry]
    gap: str  # what is left out, and why


def publish(variables: Variables, path: str, entries: Sequence[Entry]) -> None:
    """Writes the newest entries, as many as fit. Routine ones displace no others."""
    routine = [at for at, entry in enumerate(entries) if entry.is_routine]
    others = [at for at, entry in enumerate(entries) if not entry.is_routine]
    routine, others = routine[-_MOST_ENTRIES:], others[-_MOST_ENTRIES:]
    while True:
        newest = [_cut_short(entries[at]) for at in sorted(routine + others)]
        report = _HistoryReport(_FORMAT, newest, len(newest) == len(entries))
        try:
            return variables.write(path, report)
        except TooLargeError:
            fewer = routine or others
            del fewer[: len(fewer) // 2 + 1]


def _cut_short(entry: Entry) -> Entry:
    evidence = {name: value[:_LONGEST_TEXT] for name, value in entry.evidence.items()}
    return Entry(entry.time, entry.action, entry.subject, entry.reason[:_LONGEST_TEXT], evidence)


def _read(variables: Variables, path: str) -> _HistoryReport | None:
    report = decoded(variables.read(path, stale=True), _HistoryReport)
    return report if report and report.format == _FORMAT else None


def read_stops(http: NomadHttp, namespace: str, node_id: str) -> list[Entry]:
    """The stops in one namespace that a node has reported."""
    report = _read(Variables(http), paths.stops(namespace, node_id))
    return report.entries if report else []


def read_histories(http: NomadHttp, nodes: Sequence[Node]) -> list[RemoteHistory]:
    """Each node's history, in order. It takes a request for each node that reports one."""
    variables, found = Variables(http), {}
    gap = "only what Nomad itself knows is shown, as {}"
    gaps = dict.fromkeys(nodes, gap.format("its plugin does not have remote_control = true"))
    for node in (each for each in nodes if each.has_opted_in):
        gaps[node] = gap.format("it has not reported its history")
        try:
            if report := _read(variables, paths.history(node.id)):
                rest = f"only {len(report.entries)} of its newest entries are shown; it keeps more"
                found[node] = RemoteHistory(report.entries, "" if report.is_whole else rest)
        except ForbiddenError:
            gaps[node] = gap.format("the token lacks the policy from `nomad-gpu policy viewer`")
    silent = [node for node in nodes if node not in found]
    moved = read_moved(http, silent)
    for node in silent:
        entries = _troubles(node)
        for each in (each for each in moved if each.node == node.id):
            evidence = {"allocation": each.id, "namespace": each.namespace, "job": each.job}
            reason = "Nomad was asked to move it, and keeps no reason"
            entries.append(Entry(each.changed_at, "stop", str(each), reason, evidence))
        found[node] = RemoteHistory(sorted(entries, key=lambda entry: entry.time), gaps[node])
    return [found[node] for node in nodes]


def _troubles(node: Node) -> list[Entry]:
    """The beginnings of the faults and cordons that still stand."""
    entries = []
    for card, trouble in node.troubles:
        gpu = card.gpu
        if trouble.since:
            action, subject = "fault" if gpu.status.is_fault else "cordon", f"GPU {card.name}"
            entries.append(Entry(trouble.since, action, subject, trouble.reason, {"gpu": gpu.uuid}))
    return entries
