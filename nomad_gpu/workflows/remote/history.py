"""The copy of its newest history that a node keeps in Nomad's variables."""

from collections.abc import Sequence

import msgspec

from nomad_gpu.cluster.remote import paths
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.variables import TooLargeError, Variables, decoded
from nomad_gpu.state.history import Entry

_FORMAT = 1
_MOST_ENTRIES = 300
_LONGEST_TEXT = 2000


class PublishedHistory(msgspec.Struct):
    """The newest entries. Other releases read this: give each new field a default."""

    format: int
    entries: list[Entry]
    is_whole: bool


def publish(variables: Variables, path: str, entries: Sequence[Entry]) -> None:
    """Writes the newest entries, as many as fit. Routine ones displace no others."""
    routine = [at for at, entry in enumerate(entries) if entry.is_routine]
    others = [at for at, entry in enumerate(entries) if not entry.is_routine]
    routine, others = routine[-_MOST_ENTRIES:], others[-_MOST_ENTRIES:]
    while True:
        newest = [_cut_short(entries[at]) for at in sorted(routine + others)]
        report = PublishedHistory(_FORMAT, newest, len(newest) == len(entries))
        try:
            return variables.write(path, report)
        except TooLargeError:
            fewer = routine or others
            del fewer[: len(fewer) // 2 + 1]


def _cut_short(entry: Entry) -> Entry:
    evidence = {name: value[:_LONGEST_TEXT] for name, value in entry.evidence.items()}
    return Entry(entry.time, entry.action, entry.subject, entry.reason[:_LONGEST_TEXT], evidence)


def read_reported(variables: Variables, path: str) -> PublishedHistory | None:
    """What a node has published at that path. None if there is nothing that can be read."""
    report = decoded(variables.read(path, stale=True), PublishedHistory)
    return report if report and report.format == _FORMAT else None


def read_stops(http: NomadHttp, namespace: str, node_id: str) -> list[Entry]:
    """The stops in one namespace that a node has reported."""
    report = read_reported(Variables(http), paths.stops(namespace, node_id))
    return report.entries if report else []
