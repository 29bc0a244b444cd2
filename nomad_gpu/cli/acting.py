"""Runs a command on this node or, with --node or --node-pool, on others."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout

import click

from nomad_gpu.cli import rollout
from nomad_gpu.cli.answer import agrees_to_stop, answered, with_outcome
from nomad_gpu.cli.options import Invocation
from nomad_gpu.cli.views.output import print_json, say, warn
from nomad_gpu.cli.views.plan import show_moves, show_plan
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.previews import Move, Preview
from nomad_gpu.core.requests import Source
from nomad_gpu.errors import RefusedError
from nomad_gpu.workflows.commands.perform import perform
from nomad_gpu.workflows.commands.preview import preview
from nomad_gpu.workflows.commands.selection import select_gpus
from nomad_gpu.workflows.execution import Hooks
from nomad_gpu.workflows.remote.rollout import NodeResult, Part, parts_for
from nomad_gpu.workflows.reports.commands import node_preview, preview_report, rollout_report
from nomad_gpu.workflows.reports.fleet import NodeList


def act(call: Invocation, command: Command, yes: bool = False) -> None:
    if call.targets:
        parts: list[Part] = []
        with answered(call.as_json, lambda error: rollout_report(parts, error)):
            rollout.roll_out(call, command, yes, parts)
        return
    hooks = hooks_for(yes, shows_plan=command.action is Action.APPLY)
    with with_outcome(call.as_json) as outcome:
        local = call.context.local
        perform(local, select_gpus(local, command), Source.OPERATOR, hooks, outcome)


def hooks_for(yes: bool, shows_plan: bool) -> Hooks:
    """Those of an operator at this terminal. A plan has the moves, so they are not shown again."""

    def confirm(moves: Sequence[Move]) -> None:
        if not shows_plan:
            show_moves(moves)
        if not (yes or agrees_to_stop(moves)):
            raise click.Abort

    return Hooks(show_plan, confirm)


def one_preview(call: Invocation, command: Command) -> Preview:
    """The preview of this node, or of the one other that is named."""
    if not call.targets:
        with redirect_stdout(sys.stderr):  # what it says while it waits is no part of the answer
            return preview(call.context.local, command)
    parts = parts_for(call.context.operator, call.targets)
    if len(parts) > 1:
        raise RefusedError(f"that is {len(parts)} nodes", fix="name only one")
    rollout.plan(call.context, command, parts)
    if parts[0].preview is None:
        raise RefusedError(f"{parts[0].name}: {parts[0].error}")
    return parts[0].preview


def show_previews(
    call: Invocation, command: Command, show: Callable[[Preview], None]
) -> list[Preview]:
    """Prints what the command would do, here or on each node. Raises if a node cannot say."""
    if not call.targets:
        result = one_preview(call, command)
        if call.as_json:
            print_json(preview_report(result))
        else:
            show(result)
        return [result]
    parts = parts_for(call.context.operator, call.targets)
    rollout.plan(call.context, command, parts)
    if call.as_json:
        print_json(NodeList(list(map(node_preview, parts)), []))
    for part in parts:
        if part.preview and not call.as_json:
            say(part.name, "bold underline")
            show(part.preview)
    previews = [part.preview for part in parts if part.preview]
    left_out = [part for part in parts if part.preview is None]
    lines = [f"{part.name}: {part.error}" for part in left_out]
    if not previews or any(part.result is not NodeResult.NO_MATCH for part in left_out):
        raise RefusedError("\n".join(lines))
    for line in lines:
        warn(line)
    return previews
