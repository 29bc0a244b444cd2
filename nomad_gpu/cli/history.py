"""nomad-gpu history"""

from dataclasses import asdict

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import print_json, print_table, say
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
    entries = context.local.store.history.entries()[-(last or 0) :]
    if as_json:
        fields = ("action", "subject", "reason", "evidence")
        print_json(
            [{"time": timestamp(e.time)} | {key: asdict(e)[key] for key in fields} for e in entries]
        )
    elif entries:
        rows = [(timestamp(e.time), e.action, e.subject, e.reason) for e in entries]
        print_table(("TIME", "ACTION", "SUBJECT", "REASON"), rows)
    else:
        say("Nothing has been stopped or changed.")
