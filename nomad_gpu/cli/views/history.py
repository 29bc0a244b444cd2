"""Shows the entries of a history, as a table or as JSON."""

from collections.abc import Mapping

from nomad_gpu.cli.views.table import Row
from nomad_gpu.core.requests import Source
from nomad_gpu.state.history import Entry
from nomad_gpu.text import timestamp


def with_sender(reason: str, evidence: Mapping[str, str]) -> str:
    """The reason, with who asked if that was from another machine."""
    if evidence.get("asked_by") != Source.REMOTE.value:
        return reason
    return f"{reason} (remote, from {evidence.get('sender', '?')})"


def entry_as_row(entry: Entry, node: str | None = None) -> Row:
    reason = entry.reason
    if lifted := entry.evidence.get("lifted"):
        reason += f"; lifted: {lifted}"
    cells = {"TIME": timestamp(entry.time)} | ({} if node is None else {"NODE": node})
    cells |= {"ACTION": entry.action, "SUBJECT": entry.subject}
    return Row(cells | {"REASON": with_sender(reason, entry.evidence)})


def entry_as_json(entry: Entry) -> dict[str, object]:
    return {
        "time": timestamp(entry.time),
        "action": entry.action,
        "subject": entry.subject,
        "reason": entry.reason,
        "evidence": entry.evidence,
    }
