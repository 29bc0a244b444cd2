"""Shows the entries of a history as a table."""

from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.core.requests import Source
from nomad_gpu.workflows.reports.history import HistoryRow


def with_sender(reason: str, evidence: Mapping[str, str]) -> str:
    """The reason, with who asked if that was from another machine."""
    if evidence.get("asked_by") != Source.REMOTE.value:
        return reason
    return f"{reason} (remote, from {evidence.get('sender', '?')})"


def history_lines(entries: Sequence[HistoryRow], with_nodes: bool) -> Iterator[Text]:
    rows = []
    for entry in entries:
        reason = entry.reason
        if lifted := entry.evidence.get("lifted"):
            reason += f"; lifted: {lifted}"
        cells = {"TIME": str(entry.time)} | ({"NODE": str(entry.node)} if with_nodes else {})
        cells |= {"ACTION": entry.action, "SUBJECT": entry.subject}
        rows.append(Row(cells | {"REASON": with_sender(reason, entry.evidence)}))
    yield from table(rows, to_spill=["SUBJECT"])
