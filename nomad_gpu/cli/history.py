"""The `history` command, which lists what was stopped or changed on this node."""

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import print_json, print_table, say
from nomad_gpu.state.history import Entry
from nomad_gpu.state.stops import OpenStop
from nomad_gpu.text import timestamp


@click.command()
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Only the newest N entries.")
@json_option
@pass_context
def history(context: Context, last: int | None, as_json: bool) -> None:
    """Show what was stopped, cordoned or changed here, and why. --json adds the evidence.

    \b
    Example:
      nomad-gpu history --last 20
    """
    store = context.local.store
    entries = store.history.entries() + [_as_entry(stop) for stop in store.stops.unconfirmed()]
    if last:
        entries = entries[-last:]
    if as_json:
        print_json([_as_json(entry) for entry in entries])
    elif entries:
        rows = [(timestamp(e.time), e.action, e.subject, e.reason) for e in entries]
        print_table(("TIME", "ACTION", "SUBJECT", "REASON"), rows)
    else:
        say("Nothing has been stopped or changed.")


def _as_entry(stop: OpenStop) -> Entry:
    reason = f"{stop.reason}; Nomad has not confirmed this yet"
    return Entry(stop.sent_at, "stop", stop.subject, reason, stop.evidence | {"confirmed": "false"})


def _as_json(entry: Entry) -> dict[str, object]:
    return {
        "time": timestamp(entry.time),
        "action": entry.action,
        "subject": entry.subject,
        "reason": entry.reason,
        "evidence": entry.evidence,
    }
