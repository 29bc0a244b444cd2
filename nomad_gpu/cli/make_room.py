"""The `make-room` command, which moves services out of a waiting job's way."""

import signal
from dataclasses import replace

import click

from nomad_gpu.cli.answer import agrees_to, answered
from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.signals import ending_signals
from nomad_gpu.cli.views.output import say, say_all, warn
from nomad_gpu.cli.views.room import holder_lines
from nomad_gpu.cluster.room.advice import Fate
from nomad_gpu.errors import RefusedError
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.job_spec import translated
from nomad_gpu.text import plural
from nomad_gpu.workflows.cluster.room_plan import RoomPlan, plan_room
from nomad_gpu.workflows.make_room import RoomMaker, RoomOutcome, require_right_to_ask


@click.command("make-room")
@click.argument("job")
@click.option(
    "--namespace", envvar="NOMAD_NAMESPACE", help="[default: NOMAD_NAMESPACE, or default]"
)
@click.option("--dry-run", is_flag=True, help="Only say what would move, and where to.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before moving allocations.")
@json_option
@pass_context
def make_room(
    context: Context, job: str, namespace: str | None, dry_run: bool, yes: bool, as_json: bool
) -> None:
    """Move the fewest services that let a waiting job start on on-demand GPUs.

    Each gets its new device first, and moves at the pace of its migrate block. Nothing is moved
    unless every one has somewhere to go, and batch work is never stopped. If this is interrupted,
    what has not moved stays where it is.

    \b
    Examples:
      nomad-gpu make-room train --dry-run
      nomad-gpu make-room train --namespace research --yes
    """
    outcome = RoomOutcome(job, namespace or "default")
    with answered(as_json, lambda error: replace(outcome, error=error)):
        http = context.operator
        plan = plan_room(http, translated(jobs.fetch(http, job, outcome.namespace, "")))
        outcome.in_the_way, outcome.warnings = plan.in_the_way, plan.warnings
        _show(plan)
        if plan.refusal:
            raise RefusedError(f"nothing is moved, as {plan.refusal.cause}", fix=plan.refusal.fix)
        if dry_run:
            return
        require_right_to_ask(http)
        names = [str(each.allocation) for each in plan.advice.with_fate(Fate.MOVES)]
        if not (yes or agrees_to("move", names)):
            raise click.Abort
        with ending_signals(signal.default_int_handler):
            RoomMaker(http, plan, outcome, say).run()


def _show(plan: RoomPlan) -> None:
    job = f'job "{plan.advice.job.id}"'
    if plan.refusal:
        say(f"In the way of {job}:")
    else:
        moves = plural(len(plan.advice.with_fate(Fate.MOVES)), "allocation")
        wait = ", and wait for batch work" if plan.advice.with_fate(Fate.FINISHES) else ""
        say(f"Making room for {job} would move {moves}{wait}.")
    say_all(holder_lines(plan.in_the_way))
    for warning in plan.warnings:
        warn(warning)
